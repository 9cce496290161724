//! One plugin in one session: started when it is needed, and again after a crash or a time-out.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use broker::Gate;
use broker::model::excerpt;
use diagnostic::Report;
use rmcp::ServiceError;
use rmcp::model::{CallToolResult, JsonObject};
use rmcp::service::ClientInitializeError;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::catalog::{Catalog, Tool, tools_of};
use super::client::{Client, Era};
use super::keeper::Keeper;
use super::settings::Keys;
use super::{Context, local, remote};
use crate::config::Config;

/// For its handshake and its list of tools. `npx` may have to download it first.
const LEAST_START_TIMEOUT: Duration = Duration::from_secs(30);
const FAILURE_BYTES: usize = 2000;

pub struct Plugin {
    pub name: String,
    pub keys: Keys,
    pub catalog: RefCell<Catalog>,
    pub(super) context: Rc<Context>,
    pub(super) config: Rc<Config>,
    /// Held while it starts.
    starting: Mutex<()>,
    instance: RefCell<Option<Rc<Instance>>>,
}

/// Dropping it stops it.
pub(super) struct Instance {
    pub(super) client: Client,
    pub(super) gate: Gate,
    /// A remote plugin has none.
    pub(super) keeper: Option<Keeper>,
    pub(super) _door: Option<remote::Door>,
}

impl Plugin {
    pub(super) fn new(name: &str, keys: Keys, context: Rc<Context>, config: Rc<Config>) -> Self {
        let catalog = Catalog::read(&super::folder(&context.home, name)).into();
        Self {
            name: name.to_owned(),
            keys,
            catalog,
            context,
            config,
            starting: Mutex::default(),
            instance: None.into(),
        }
    }

    pub(super) fn folder(&self) -> PathBuf {
        super::folder(&self.context.home, &self.name)
    }

    /// Whether its tools may no longer be those in its catalog.
    pub(super) fn is_stale(&self) -> bool {
        self.catalog.borrow().version != self.version()
    }

    pub(super) fn has_new_tools(&self) -> bool {
        self.instance.borrow().as_ref().is_some_and(|instance| instance.client.has_new_tools())
    }

    pub(super) fn version(&self) -> String {
        let stamp = |file: &PathBuf| file.metadata().ok().map(|found| wire::checkpoint::Stamp::of(&found));
        let stamps: Vec<_> = local::programs(self).iter().map(stamp).collect();
        format!(
            "{:.16}",
            blake3::hash(serde_json::json!([self.keys, stamps]).to_string().as_bytes()).to_hex()
        )
    }

    /// Starts it if need be. Returns its tools.
    pub async fn start(&self) -> Result<Vec<Tool>> {
        self.instance().await.map(|_| self.catalog.borrow().tools.clone().unwrap_or_default())
    }

    /// `name` is the one that the model knows. A call that fails is never made again: it may have had its effect.
    pub(super) async fn call(&self, name: &str, arguments: JsonObject) -> Result<CallToolResult> {
        let instance = self.instance().await?;
        let tool = {
            let catalog = self.catalog.borrow();
            let tools = catalog.tools.iter().flatten();
            let guess = || diagnostic::did_you_mean(name, tools.clone().map(|tool| tool.spec.name.as_str()));
            let found = tools.clone().find(|tool| tool.spec.name == name);
            found.with_context(|| format!("{}there is no tool named {name:?}", guess()))?.name.clone()
        };
        let answer = timeout(self.keys.timeout(), instance.client.call(&tool, arguments)).await;
        instance.gate.remedies().iter().for_each(|remedy| {
            self.context
                .remark(format!("the plugin {} was denied a request. To allow it, run:\n{remedy}", self.name))
        });
        let failure = match answer {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(ServiceError::McpError(error))) => {
                return Err(anyhow!(excerpt(&error.message, FAILURE_BYTES)));
            }
            Ok(Err(error)) => instance.explain(error.into()).await,
            Err(_) => anyhow!("it timed out after {} s", self.keys.timeout().as_secs()),
        };
        self.instance.borrow_mut().take_if(|present| Rc::ptr_eq(present, &instance));
        Err(failure.context(format!("the plugin {} failed, and starts again at the next call", self.name)))
    }

    pub(super) fn stop(&self) {
        self.instance.take().inspect(|instance| instance.client.close());
    }

    async fn instance(&self) -> Result<Rc<Instance>> {
        let _turn = self.starting.lock().await;
        let running = self.instance.borrow().clone().filter(|instance| !instance.client.is_closed());
        if let Some(instance) = running.clone().filter(|instance| !instance.client.has_new_tools()) {
            return Ok(instance);
        }
        self.instance.take();
        let started = self.list(running).await;
        // Another session may have seen it since.
        let mut catalog = Catalog { version: self.version(), failure: None, ..Catalog::read(&self.folder()) };
        match &started {
            Ok((instance, tools)) => {
                self.instance.replace(Some(instance.clone()));
                if let Some(change) = catalog.replace(tools.clone()) {
                    self.context
                        .remark(format!("the tools of the plugin {} have changed ({change})", self.name));
                }
            }
            Err(error) => catalog.failure = Some(excerpt(&Report::of(error).summary(), FAILURE_BYTES)),
        }
        catalog.write(&self.folder())?;
        self.catalog.replace(catalog);
        started
            .map(|(instance, _)| instance)
            .with_context(|| format!("could not start the plugin {}", self.name))
    }

    async fn list(&self, running: Option<Rc<Instance>>) -> Result<(Rc<Instance>, Vec<Tool>)> {
        local::install(self).await?;
        let patience = self.keys.timeout().max(LEAST_START_TIMEOUT);
        let listing = async {
            let instance = match running {
                Some(instance) => instance,
                None => Rc::new(self.launch().await?),
            };
            match instance.client.tools().await {
                Ok(mut tools) => {
                    let is_wanted = |name: &str| {
                        self.keys.tools.as_ref().is_none_or(|only| only.iter().any(|known| known == name))
                    };
                    tools.retain(|tool| is_wanted(&tool.name));
                    Ok((instance, tools_of(&self.name, tools)))
                }
                Err(error) => Err(instance.explain(error).await),
            }
        };
        timeout(patience, listing)
            .await
            .map_err(|_| anyhow!("it timed out after {} s", patience.as_secs()))?
    }

    /// Not the other way round: a server from before the change may never answer a request that it does not know.
    async fn launch(&self) -> Result<Instance> {
        let launch = async |era| match &self.keys.url {
            Some(url) => remote::connect(self, url, era).await,
            None => local::launch(self, era).await,
        };
        let is_refusal = |error: &anyhow::Error| match error.downcast_ref() {
            Some(ClientInitializeError::JsonRpcError(_)) => true,
            Some(ClientInitializeError::TransportError { .. }) => self.keys.url.is_some(),
            _ => false,
        };
        match launch(Era::Handshake).await {
            Err(error) if is_refusal(&error) => {
                launch(Era::Stateless).await.map_err(|_| remote::explain(error))
            }
            launched => launched,
        }
    }
}

impl Instance {
    async fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match &self.keeper {
            Some(keeper) => keeper.explain(error).await,
            None => remote::explain(error),
        }
    }
}
