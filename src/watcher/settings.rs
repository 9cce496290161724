//! `[watch]` in the config.

use std::num::NonZeroU32;

use anyhow::{Context, Result, ensure};
use broker::Sources;
use diagnostic::problem;
use secrecy::SecretString;
use serde::Deserialize;

use crate::cli::{Grants, SandboxFlags};
use crate::config::{Config, Dollars, count};
use crate::home::Home;
use crate::loops::Order;

const API_URL: &str = "https://api.github.com";

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// `OWNER/NAME`, in lower case once checked.
    pub(super) repositories: Vec<String>,
    pub(super) trigger: String,
    /// Without a list, whoever can write to the repository.
    pub(super) people: Option<Vec<String>>,
    pub(super) api_url: String,
    token: Option<Sources>,
    pub(super) poll_seconds: NonZeroU32,
    pub(super) post_failures: bool,
    agent: Option<String>,
    model: Option<String>,
    /// These two are for each request.
    max_cost: Option<Dollars>,
    max_minutes: NonZeroU32,
    /// These three are for the requests that change code.
    check: Option<String>,
    allow: Vec<broker::policy::Rule>,
    secrets: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            repositories: Vec::new(),
            trigger: "!steading".into(),
            people: None,
            api_url: API_URL.into(),
            token: None,
            poll_seconds: count(60),
            post_failures: true,
            agent: None,
            model: None,
            max_cost: None,
            max_minutes: count(120),
            check: None,
            allow: Vec::new(),
            secrets: Vec::new(),
        }
    }
}

impl Settings {
    /// `named` take the place of the config's repositories.
    pub fn checked(mut self, named: &[String]) -> Result<Self> {
        let given = if named.is_empty() { &self.repositories } else { named };
        let mut repositories = given.iter().map(|name| repository(name)).collect::<Result<Vec<_>>>()?;
        repositories.sort();
        repositories.dedup();
        let none = problem(
            "there is no repository to watch",
            "name one, as in `steading watch OWNER/NAME`, or list `repositories` under [watch]",
        );
        ensure!(!repositories.is_empty(), none);
        (self.repositories, self.trigger) = (repositories, self.trigger.trim().to_lowercase());
        ensure!(
            !self.trigger.is_empty() && !self.trigger.contains(char::is_whitespace),
            "watch.trigger must be one word"
        );
        Ok(self)
    }

    /// The token for github.com goes to no other server.
    pub(super) fn token(&self, home: &Home, config: &Config) -> Result<SecretString> {
        match self.token.as_ref().and_then(|sources| sources.0.first()) {
            Some(source) => source.read(&home.settings).context("could not get watch.token"),
            None if self.api_url.trim_end_matches('/') == API_URL => {
                crate::network::own_use_of(home, config, "github")
            }
            None => Err(problem("[watch] has an `api_url` and no `token`", "add token = { env = \"NAME\" }")),
        }
    }

    pub(super) fn order(&self, task: String, changes_code: bool) -> Order {
        let check = self.check.clone().filter(|_| changes_code);
        Order::single(
            task,
            (self.agent.clone(), self.model.clone()),
            check,
            (self.max_cost, self.max_minutes),
        )
    }

    pub(super) fn flags(&self, changes_code: bool) -> SandboxFlags {
        let grants =
            changes_code.then(|| Grants { allow: self.allow.clone(), secrets: self.secrets.clone() });
        SandboxFlags {
            is_offline: !changes_code,
            grants: grants.unwrap_or_default(),
            ..SandboxFlags::default()
        }
    }
}

fn repository(given: &str) -> Result<String> {
    let name =
        given.trim().trim_start_matches("https://github.com/").trim_end_matches('/').trim_end_matches(".git");
    let is_plain = |part: &str| {
        !part.trim_matches('.').is_empty()
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let is_valid = name.split_once('/').is_some_and(|(owner, name)| is_plain(owner) && is_plain(name));
    ensure!(is_valid, problem(format!("`{given}` is not a repository"), "write OWNER/NAME"));
    Ok(name.to_lowercase())
}
