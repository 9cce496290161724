//! Plugins: MCP servers, each in a sandbox of its own or behind a gate of its own. This is one session's set of them.

mod bridge;
mod catalog;
mod client;
mod keeper;
mod local;
mod offer;
mod plugin;
mod remote;
mod scratch;
mod settings;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use broker::policy::Rule;
use diagnostic::{Report, did_you_mean, problem};
use futures_util::future::join_all;
use sandbox::Sandbox;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use wire::checkpoint::Stamp;
use wire::conversation::{Call, LOAD_TOOLS, PLUGIN_MARK, ToolResult, ToolSpec};
use wire::link::{Incoming, Link};

pub use self::catalog::{Catalog, Tool};
use self::offer::{Loaded, Wish};
use self::plugin::Plugin;
pub use self::settings::{Keys, Name, Settings, Share, Workspace};
use crate::config::Config;
use crate::home::Home;
use crate::hooks::Hooks;
use crate::session::{Session, Setting};

/// For a new or changed plugin to list its tools. Then the turn goes on, and they join it when they come.
const LISTING_PATIENCE: Duration = Duration::from_secs(15);
/// A plugin must not fill the log.
const REMARKS: usize = 100;

pub struct Plugins {
    context: Rc<Context>,
    /// For a resident agent: its name.
    agent: Option<String>,
    file: PathBuf,
    /// The file's when it was last read, or none before that.
    stamp: RefCell<Option<Option<Stamp>>>,
    all: RefCell<BTreeMap<String, Rc<Plugin>>>,
    /// Those of them that have not been offered yet.
    new: RefCell<Vec<Rc<Plugin>>>,
    loaded: RefCell<Loaded>,
    /// Starts that nobody waits for, and vendors' doors.
    errands: RefCell<JoinSet<()>>,
}

/// What a session's plugins share.
struct Context {
    home: Home,
    session: store::Session,
    share: Share,
    /// The agent's sandbox, if there is one.
    setting: Option<Setting>,
    deny: Vec<Rule>,
    keepers: RefCell<JoinSet<()>>,
    /// What the user is still to hear, and all that they have been told.
    remarks: RefCell<(Vec<String>, HashSet<String>)>,
}

/// What is kept of a plugin: its package, its state and its catalog.
pub fn folder(home: &Home, name: &str) -> PathBuf {
    home.data.join("plugin-data").join(name)
}

/// A start installs what is missing there.
pub fn packages(home: &Home, name: &str) -> PathBuf {
    folder(home, name).join("packages")
}

pub fn settings_of<'a>(config: &'a Config, name: &str) -> Result<&'a Keys> {
    let found = config.plugins.get(&Name(name.to_owned())).map(|Settings(keys)| keys);
    found.ok_or_else(|| {
        let guess = did_you_mean(name, config.plugins.keys().map(|Name(known)| known.as_str()));
        problem(
            format!("there is no plugin named `{name}`"),
            format!("{guess}`steading plugin ls` lists them"),
        )
    })
}

impl Plugins {
    pub fn new(session: &Session<'_>, config: &Config, setting: Option<&Setting>, deny: &[Rule]) -> Rc<Self> {
        let (home, (keepers, remarks)) = (session.home.clone(), Default::default());
        let (agent, file) = config.resident.clone().unzip();
        let file = file.unwrap_or_else(|| home.config_file());
        let mut share = config.plugin_share.clone();
        if !config.tools.plugins {
            share.only = Some(Vec::new());
        }
        let (session, setting, deny) = (session.summary.clone(), setting.cloned(), deny.to_vec());
        let context = Rc::new(Context { home, session, share, setting, deny, keepers, remarks });
        let (stamp, all, new, loaded, errands) = Default::default();
        Rc::new(Self { context, agent, file, stamp, all, new, loaded, errands })
    }

    pub fn is_empty(&self) -> bool {
        self.reload();
        self.all.borrow().is_empty()
    }

    /// Starts one that need not be in the config. Returns its tools.
    pub async fn try_out(&self, name: &str, keys: Keys, config: Config) -> Result<Vec<Tool>> {
        Plugin::new(name, keys, self.context.clone(), Rc::new(config)).start().await
    }

    /// The tools that the built-in agent's model is shown.
    pub async fn offer(&self) -> Vec<ToolSpec> {
        self.catch_up(Plugin::is_stale).await;
        let all = self.all.borrow();
        let catalogs: Vec<_> =
            all.iter().map(|(name, plugin)| (name.as_str(), plugin.catalog.borrow())).collect();
        self.loaded
            .borrow()
            .offer(catalogs.iter().map(|(name, catalog)| (*name, catalog.tools.as_deref())).collect())
    }

    pub async fn serve(&self, call: &Call) -> ToolResult {
        self.reload();
        let serving = async {
            if call.name == LOAD_TOOLS {
                let wish: Wish = call.parse().map_err(anyhow::Error::msg)?;
                let tools = self.named(&wish.plugin)?.start().await?;
                return Ok(call.result(Ok::<_, String>(self.loaded.borrow_mut().grant(&wish, &tools))));
            }
            let plugin = call.name.split(PLUGIN_MARK).next().unwrap_or_default();
            let plugin =
                self.named(plugin).with_context(|| format!("there is no tool named {:?}", call.name))?;
            let answer = plugin.call(&call.name, call.parse().map_err(anyhow::Error::msg)?).await?;
            // A model that has guessed the arguments gets to see the schema.
            if answer.is_error == Some(true) {
                self.loaded.borrow_mut().add(&call.name);
            }
            Ok(client::result_of(call, answer))
        };
        serving.await.unwrap_or_else(|error: anyhow::Error| call.result(Err(Report::of(&error).summary())))
    }

    /// For a vendor's agent, until the plugins are closed. `hooked` has the agent's sandbox.
    pub fn serve_door(self: &Rc<Self>, (link, incoming): (Link, Incoming), hooked: (Rc<Hooks>, Sandbox)) {
        let serving = bridge::serve(self.clone(), incoming, hooked);
        self.errands.borrow_mut().spawn_local(async move {
            serving.await;
            drop(link);
        });
    }

    pub fn take_remarks(&self) -> Vec<String> {
        std::mem::take(&mut self.context.remarks.borrow_mut().0)
    }

    /// When it returns, none of them runs any more.
    pub async fn close(&self) {
        self.errands.take().shutdown().await;
        self.all.borrow().values().for_each(|plugin| plugin.stop());
        self.context.keepers.take().join_all().await;
    }

    async fn all_tools(&self) -> Vec<ToolSpec> {
        // A vendor's agent has no `load_tools` with which to try a failed one again.
        self.catch_up(|plugin| plugin.is_stale() || plugin.catalog.borrow().tools.is_none()).await;
        let tools = |plugin: &Rc<Plugin>| plugin.catalog.borrow().tools.clone().unwrap_or_default();
        self.all.borrow().values().flat_map(tools).map(|tool| tool.spec).collect()
    }

    fn named(&self, name: &str) -> Result<Rc<Plugin>> {
        let all = self.all.borrow();
        let known = || all.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        all.get(name).cloned().with_context(|| format!("the plugins are: [{}]", known()))
    }

    /// Only a plugin whose tools are not known has to start before it is called.
    async fn catch_up(&self, must_list: fn(&Plugin) -> bool) {
        self.reload();
        let mut due = self.new.take();
        due.retain(|plugin| must_list(plugin));
        due.extend(self.all.borrow().values().filter(|plugin| plugin.has_new_tools()).cloned());
        if due.is_empty() {
            return;
        }
        let ((done, waiting), context) = (oneshot::channel::<()>(), self.context.clone());
        while self.errands.borrow_mut().try_join_next().is_some() {}
        self.errands.borrow_mut().spawn_local(async move {
            for failure in
                join_all(due.iter().map(|plugin| plugin.start())).await.into_iter().filter_map(Result::err)
            {
                context.remark(Report::of(&failure).summary());
            }
            drop(done);
        });
        let _ = tokio::time::timeout(LISTING_PATIENCE, waiting).await;
    }

    /// One whose settings have changed stops, once its calls are done. A broken edit changes nothing.
    fn reload(&self) {
        let stamp = Some(self.file.metadata().ok().map(|found| Stamp::of(&found)));
        if self.stamp.replace(stamp) == stamp {
            return;
        }
        let resident = self.agent.clone().map(|agent| (agent, self.file.clone()));
        let config = match Config::load(&self.file) {
            Ok(mut config) => {
                config.resident = resident;
                Rc::new(config)
            }
            Err(_) if self.all.borrow().is_empty() => return,
            Err(error) => {
                return self
                    .context
                    .remark(format!("the plugins stay as they were: {}", Report::of(&error).summary()));
            }
        };
        let (mut earlier, only) = (self.all.take(), &self.context.share.only);
        for (Name(name), Settings(keys)) in &config.plugins {
            if only.as_ref().is_none_or(|only| only.contains(name)) {
                let plugin =
                    earlier.remove(name).filter(|plugin| plugin.keys == *keys).unwrap_or_else(|| {
                        let plugin =
                            Rc::new(Plugin::new(name, keys.clone(), self.context.clone(), config.clone()));
                        self.new.borrow_mut().push_mut(plugin).clone()
                    });
                self.all.borrow_mut().insert(name.clone(), plugin);
            }
        }
        self.new.borrow_mut().retain(|plugin| Rc::strong_count(plugin) > 1);
    }
}

impl Context {
    fn keep(&self, keeping: impl Future<Output = ()> + 'static) {
        let mut keepers = self.keepers.borrow_mut();
        while keepers.try_join_next().is_some() {}
        keepers.spawn_local(keeping);
    }

    /// Each is made once.
    fn remark(&self, text: String) {
        let (waiting, made) = &mut *self.remarks.borrow_mut();
        if made.len() < REMARKS && made.insert(text.clone()) {
            waiting.push(text);
        }
    }
}
