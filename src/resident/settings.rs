//! An agent's settings: its `agent.toml`, laid over the config. The latest that were sound are kept apart, and
//! only those are in force, so a broken edit changes nothing even across a restart.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use broker::Sources;
use diagnostic::problem;
use jiff::tz::TimeZone;
use serde::Deserialize;
use toml::{Table, Value};
use wire::checkpoint::Stamp;

use super::routines::{self, Heartbeat, Routine};
use super::{Agent, mail, visibility};
use crate::cli::Grants;
use crate::config::{self, Config};
use crate::network::Wiring;

pub const FILE: &str = "agent.toml";
const SHARED_KEYS: [&str; 8] =
    ["hooks", "model", "approval", "tools", "limits", "agent", "sandbox", "network"];

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub secrets: Vec<String>,
    /// Without a list, all of the config's.
    pub plugins: Option<Vec<String>>,
    pub executables: Option<Vec<String>>,
    pub timezone: Option<String>,
    pub projects: BTreeMap<String, PathBuf>,
    pub telegram: Option<Service>,
    pub discord: Option<Service>,
    pub cron: Vec<Routine>,
    pub heartbeat: Heartbeat,
    pub visibility: BTreeMap<String, visibility::Settings>,
    /// Only its mounts are taken from here. It and the rest are here so that an error has its line.
    pub sandbox: config::Sandbox,
    model: Option<String>,
    hooks: Vec<crate::hooks::Hook>,
    approval: Option<config::Approval>,
    tools: wire::conversation::Tools,
    limits: config::Limits,
    agent: config::AgentSettings,
    network: crate::project_file::Network,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub token: Sources,
    pub api_url: Option<String>,
    #[serde(default)]
    allow: Vec<UserId>,
    owner: Option<UserId>,
    /// Those of `allow` who are heard only in groups.
    #[serde(default)]
    groups_only: Vec<UserId>,
}

/// Discord shows its ids as text.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
struct UserId(u64);

impl TryFrom<Value> for UserId {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let text = value.as_str().map_or(value.to_string(), str::to_owned);
        text.trim().parse().map(Self).map_err(|_| "expected a user's id, which is a number")
    }
}

impl Service {
    pub fn people(&self) -> impl Iterator<Item = u64> {
        self.allow.iter().map(|id| id.0)
    }

    pub fn hears(&self, user: u64, chat: &str) -> bool {
        self.allow.contains(&UserId(user))
            && (mail::is_group(chat) || !self.groups_only.contains(&UserId(user)))
    }

    pub fn owner(&self) -> Option<u64> {
        self.owner
            .or(self.allow.first().copied())
            .map(|id| id.0)
            .filter(|id| self.people().any(|known| known == *id))
    }
}

impl Settings {
    pub fn in_force(agent: Agent) -> Result<Self> {
        let file = agent.state().join(FILE);
        config::parse(&fs_err::read_to_string(&file)?, &file)
    }

    pub fn service(&self, name: &str) -> Option<&Service> {
        match name {
            "telegram" => self.telegram.as_ref(),
            "discord" => self.discord.as_ref(),
            _ => None,
        }
    }

    /// The owner's own chats, the usual one first.
    pub fn owner_s_chats(&self) -> Vec<String> {
        let direct = |name: &str| Some(format!("{name}:dm:{}", self.service(name)?.owner()?));
        ["telegram", "discord"].into_iter().filter_map(direct).chain([mail::TERMINAL.into()]).collect()
    }

    pub fn zone(&self) -> TimeZone {
        routines::zone(self.timezone.as_deref(), &TimeZone::system()).unwrap_or(TimeZone::UTC)
    }

    /// As far as that needs no other file.
    fn check_alone(&self) -> Result<()> {
        for (name, service) in
            ["telegram", "discord"].into_iter().filter_map(|name| Some((name, self.service(name)?)))
        {
            let is_heard = service.owner.is_none() || service.allow.is_empty() || service.owner().is_some();
            ensure!(is_heard, "{name}.owner is not in {name}.allow");
            service
                .api_url
                .iter()
                .try_for_each(|url| url::Url::parse(url).map(drop))
                .with_context(|| format!("{name}.api_url is not a URL"))?;
        }
        routines::check(self)?;
        for (name, class) in &self.visibility {
            class.check(name).with_context(|| format!("[visibility.{name}] cannot be used"))?;
        }
        Ok(())
    }

    fn check(&self, agent: Agent, config: &Config) -> Result<()> {
        let (home, folder) = (agent.home, agent.folder());
        self.check_alone()?;
        config.model(None, &home.settings)?;
        let classes = self.visibility.values();
        let plugins = self.plugins.iter().flatten().chain(classes.clone().flat_map(|class| &class.plugins));
        plugins.into_iter().try_for_each(|name| crate::plugins::settings_of(config, name).map(drop))?;
        let secrets =
            self.secrets.iter().chain(classes.clone().flat_map(|class| &class.secrets)).cloned().collect();
        Wiring::new(
            home,
            config,
            &folder,
            &Default::default(),
            &Grants { secrets, allow: Vec::new() },
            true,
        )?;
        for mount in self.sandbox.mounts.iter().chain(classes.flat_map(|class| &class.mounts)) {
            mount.resolve(&folder, &folder)?;
        }
        let isolates = config.sandbox.backend.isolates();
        let has_guests =
            [&self.telegram, &self.discord].into_iter().flatten().any(|service| service.allow.len() > 1);
        ensure!(
            isolates || !has_guests,
            problem(
                "the host back end can hide nothing from other people",
                "allow only yourself, or use a sandbox"
            )
        );
        Ok(())
    }
}

/// For an `agent.toml` that is still to be written.
pub fn check_text(text: &str) -> Result<()> {
    config::parse::<Settings>(text, FILE.as_ref())?.check_alone()
}

/// With the agent's own settings in it.
pub fn config_in_force(agent: Agent) -> Result<Config> {
    let file = agent.state().join("config.toml");
    let mut config = Config::load(&file)?;
    config.resident = Some((agent.name.into(), file));
    Ok(config)
}

/// Differs after each edit.
pub fn stamps(agent: Agent) -> [Option<Stamp>; 3] {
    let files =
        [agent.home.config_file(), agent.folder().join(FILE), crate::vault::Vault::of(agent.home).file];
    files.map(|file| file.metadata().ok().map(|found| Stamp::of(&found)))
}

/// Puts the files as they now are in force, if they are sound. Returns whether that has changed anything.
pub fn adopt(agent: Agent) -> Result<bool> {
    let (file, config_file, state) = (agent.folder().join(FILE), agent.home.config_file(), agent.state());
    let text = config::read(&file)?;
    let settings: Settings = config::parse(&text, &file)?;
    agent.home.config().map_err(crate::ending::unmarked)?;
    let mut merged: Table =
        config::parse(&std::fs::read_to_string(&config_file).unwrap_or_default(), &config_file)?;
    let mut own: Table = config::parse(&text, &file)?;
    own.retain(|key, _| SHARED_KEYS.contains(&key));
    // They replace the config's, but their paths start elsewhere, so they come as flags do.
    if let Some(mounts) = own.get_mut("sandbox").and_then(|sandbox| sandbox.get_mut("mounts")) {
        *mounts = Value::Array(Vec::new());
    }
    lay_over(&mut merged, own);
    let files = [("config.toml", merged.to_string()), (FILE, text)];
    if files
        .iter()
        .all(|(name, text)| std::fs::read_to_string(state.join(name)).is_ok_and(|known| known == *text))
    {
        return Ok(false);
    }
    let checked = config::parse(&files[0].1, &file).and_then(|config| settings.check(agent, &config));
    checked.with_context(|| format!("{} cannot be used", file.display()))?;
    files.iter().try_for_each(|(name, text)| replace(&state.join(name), text)).map(|()| true)
}

/// An agent's hooks and rules of denial add to the config's. Any other value replaces it.
fn lay_over(below: &mut Table, above: Table) {
    for (key, value) in above {
        match (below.get_mut(&key), value) {
            (Some(Value::Table(below)), Value::Table(above)) => lay_over(below, above),
            (Some(Value::Array(below)), Value::Array(above)) if key == "deny" || key == "hooks" => {
                below.extend(above)
            }
            (_, value) => drop(below.insert(key, value)),
        }
    }
}

fn replace(file: &Path, text: &str) -> Result<()> {
    let draft = file.with_added_extension("new");
    fs_err::write(&draft, text)?;
    Ok(fs_err::rename(draft, file)?)
}
