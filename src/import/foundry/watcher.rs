//! Foundry has a GitHub watcher for each project, and steading has one in all.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use super::{file_within, secret_of, vendor_of};
use crate::import::document::Document;
use crate::import::plan::{Action, Plan, secret_in};
use crate::watcher::Settings;

const TRIGGER: &str = "!ralph";

#[derive(Default)]
pub struct Watch {
    repositories: Vec<String>,
    /// The first watcher's, which others join only if theirs are the same.
    first: Option<First>,
}

struct First {
    origin: String,
    token: Token,
    settings: Value,
}

#[derive(Clone, PartialEq)]
enum Token {
    Value(String),
    Source(Value),
    Missing,
}

impl Watch {
    /// Returns the project's file that holds the token.
    pub fn read(
        &mut self,
        plan: &mut Plan<'_>,
        project: &str,
        source: &Path,
        file: &Document,
        usual: Option<&'static str>,
    ) -> Result<Option<PathBuf>> {
        let named = file.get("github_token_file").text()?;
        let token_file = named.as_ref().and_then(|named| file_within(source, named));
        let watched = file.get("watched_repos");
        let lists = watched.texts()?;
        let repositories: Vec<_> =
            lists.iter().flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()).collect();
        if !file.root().is_given() {
            return Ok(token_file);
        } else if !file.get("enabled").flag(true)? || repositories.is_empty() {
            plan.omit("watcher", project, "it was switched off, or watched nothing");
            return Ok(token_file);
        }
        watched.blame(Settings::default().checked(&repositories))?;

        let variable = file.get("github_token_env");
        let variable = variable.parsed("the name of a variable", |name| {
            broker::policy::Variable::try_from(name.to_owned()).ok()
        })?;
        let token = match (secret_in(&file.get("github_token"))?, &token_file, variable, named) {
            (Some(value), ..) => Token::Value(value),
            (None, Some(file), ..) => Token::Value(secret_of(file)?),
            (None, None, Some(variable), _) => Token::Source(json!({ "env": variable })),
            // Another program may keep that one fresh.
            (None, None, None, Some(named)) if named.starts_with(['/', '~']) => {
                Token::Source(json!({ "file": named }))
            }
            (None, None, None, _) => Token::Missing,
        };
        let wanted = file.get("agent_type").text()?;
        let agent = wanted.as_deref().map_or(usual, vendor_of);
        if let Some(wanted) = wanted.filter(|_| agent.is_none()) {
            plan.omit("agent", &wanted, "the watcher cannot drive it, and takes steading's own agent");
        }
        let settings = json!({
            "trigger": TRIGGER,
            "poll_seconds": file.get("poll_interval").count()?,
            "max_minutes": file.get("ralph_timeout").count()?,
            "post_failures": file.get("post_error_comments").flag(true)?,
            "agent": agent,
        });
        let first = self.first.get_or_insert_with(|| First {
            origin: watched.origin(),
            token: token.clone(),
            settings: settings.clone(),
        });
        if first.token != token {
            plan.omit(
                "watcher",
                project,
                format!("[watch] has one token, and that for {} is another", repositories.join(", ")),
            );
        } else {
            if first.settings != settings {
                plan.omit(
                    "watcher",
                    project,
                    "its repositories are watched, with the settings of the first project's watcher",
                );
            }
            self.repositories.extend(repositories);
        }
        plan.omit_unread(file);
        Ok(token_file)
    }

    pub fn add_to(self, plan: &mut Plan<'_>) -> Result<()> {
        let Some(First { origin, token, mut settings }) = self.first else { return Ok(()) };
        // Its token and its repositories belong together, so nothing is mixed into the user's own.
        if plan.setting(&["watch"])?.is_some() {
            plan.say(
                Action::Keep,
                "setting",
                "watch",
                format!("yours stays; Foundry watched {}", self.repositories.join(", ")),
            );
            return Ok(());
        }
        let name = "watch-token";
        settings["repositories"] = json!(self.repositories);
        settings["token"] = match token {
            Token::Value(value) => {
                plan.store_key(&origin, name, value, "the watcher's token, which no sandbox gets")?
            }
            Token::Source(source) => source,
            // With none, the watcher would take the user's own login.
            Token::Missing => {
                plan.omit(
                    "secret",
                    name,
                    format!(
                        "the watcher's token is not in its project; `steading secret set {name}` stores it"
                    ),
                );
                json!({ "secret": name })
            }
        };
        plan.narrow("watcher", TRIGGER, "it counts only from people who can write to the repository");
        plan.set(&["watch"], settings)
    }
}
