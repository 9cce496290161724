//! A plugin, as the config describes it.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use broker::policy::{Host, Rule, Size};
use serde::{Deserialize, Serialize};
use wire::conversation::PLUGIN_MARK;

use crate::mount::NamedMount;

/// It leaves room for its tools' names in the 64 characters that providers take.
const NAME_BYTES: usize = 24;
const TIMEOUT_SECONDS: u32 = 120;
const RUNNERS: [&str; 5] = ["bunx", "npx", "pipx", "pnpx", "uvx"];
const STATE_BYTES: u64 = 1 << 30;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(pub String);

/// Only those that make sense.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "Keys")]
pub struct Settings(pub Keys);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Keys {
    pub npm: Option<String>,
    pub pip: Option<String>,
    pub folder: Option<PathBuf>,
    pub url: Option<String>,
    pub command: Vec<String>,
    pub arguments: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub headers: BTreeMap<String, String>,
    pub allow: Vec<Rule>,
    pub private: Vec<String>,
    pub secrets: Vec<String>,
    pub mounts: Vec<NamedMount>,
    pub workspace: Option<Workspace>,
    /// With a list, no other of its tools exists.
    pub tools: Option<Vec<String>>,
    pub timeout_seconds: Option<NonZeroU32>,
    pub max_state: Option<Size>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Workspace {
    Read,
    Write,
}

/// Which of the plugins a session has.
#[derive(Debug, Clone, Default)]
pub struct Share {
    /// Sessions with the same one have the same state in a plugin.
    pub owner: Option<String>,
    pub only: Option<Vec<String>>,
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
        let is_clear = !name.contains(PLUGIN_MARK) && !name.ends_with('_');
        if name.starts_with(|c: char| c.is_ascii_alphabetic())
            && is_plain
            && is_clear
            && name.len() <= NAME_BYTES
        {
            return Ok(Self(name));
        }
        Err(format!(
            "a plugin's name starts with a letter, and has up to {NAME_BYTES} letters and digits, with - or _ between them"
        ))
    }
}

impl TryFrom<Keys> for Settings {
    type Error = String;

    fn try_from(keys: Keys) -> Result<Self, String> {
        let Keys { npm, pip, folder, url, command, arguments, env, headers, mounts, workspace, .. } = &keys;
        let has_package = npm.is_some() || pip.is_some();
        let is_local = has_package || folder.is_some() || !command.is_empty();
        let has_local_keys =
            !arguments.is_empty() || !env.is_empty() || !mounts.is_empty() || workspace.is_some();
        let is_url = |url: &String| {
            let is_plain = |url: url::Url| url.scheme().starts_with("http") && !url.authority().contains('@');
            url.parse().is_ok_and(is_plain)
        };
        let faults = [
            (
                url.is_none() && !has_package && command.is_empty(),
                "a plugin needs a `command`, `npm`, `pip` or `url`",
            ),
            (npm.is_some() && pip.is_some(), "a plugin has `npm` or `pip`, not both"),
            (
                url.is_some() && (is_local || has_local_keys),
                "a plugin with a `url` runs nothing here, and has no files or variables",
            ),
            (url.is_none() && !headers.is_empty(), "only a plugin with a `url` has `headers`"),
            (!url.iter().all(is_url), "`url` starts with https:// or http://, and holds no login"),
        ];
        keys.private_hosts()?;
        match faults.iter().find(|(is_at_fault, _)| *is_at_fault) {
            Some((_, fault)) => Err((*fault).into()),
            None => Ok(Self(keys)),
        }
    }
}

impl Keys {
    pub fn private_hosts(&self) -> Result<Vec<Host>, String> {
        self.private.iter().map(|host| Host::parse(host).map_err(Into::into)).collect()
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.map_or(TIMEOUT_SECONDS, NonZeroU32::get).into())
    }

    pub fn state_bytes(&self) -> u64 {
        self.max_state.map_or(STATE_BYTES, |Size(bytes)| bytes)
    }

    pub fn is_downloaded_at_start(&self) -> bool {
        self.command.first().is_some_and(|program| RUNNERS.contains(&name_of(program)))
    }

    /// For a list.
    pub fn source(&self) -> String {
        let packages = [("npm", &self.npm), ("pip", &self.pip)];
        let package =
            packages.iter().find_map(|(tool, package)| Some(format!("{tool} {}", package.as_ref()?)));
        // A query may hold a key.
        let url = self.url.as_ref().and_then(|url| url.split('?').next()).map(str::to_owned);
        url.or(package).unwrap_or_else(|| self.command.join(" "))
    }
}

pub fn name_of(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

/// Fills in each `${NAME}` that is among `variables`. Others stay, for a shell that the command may start.
pub fn expand(text: &str, variables: &[(String, String)]) -> String {
    variables.iter().fold(text.to_owned(), |text, (name, value)| text.replace(&format!("${{{name}}}"), value))
}
