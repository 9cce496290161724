//! A Foundry project's repositories. Each one's key becomes a secret that reaches that repository alone.

use std::path::{Path, PathBuf};

use anyhow::Result;
use broker::policy::{Rule, SecretSettings};
use sandbox::secret_files::without_userinfo;
use serde_json::{Value, json};

use super::{file_within, secret_of};
use crate::import::document::Field;
use crate::import::plan::Plan;
use crate::import::toml_text;
use crate::project_file::{ProjectFile, Repository};
use crate::vault::Stored;

const PUSHED_REFS: &str = "refs/heads/agent/**";

#[derive(Default)]
pub struct Clones {
    pub repositories: Vec<Value>,
    pub secrets: Vec<Value>,
    pub key_files: Vec<PathBuf>,
}

pub fn read(plan: &mut Plan<'_>, project: &str, source: &Path, list: &Field<'_>) -> Result<Clones> {
    let mut clones = Clones::default();
    for entry in list.list()? {
        let given = entry.get("url").needed_text()?;
        let url = without_userinfo(&given);
        let repository =
            json!({ "name": entry.get("name").text()?, "url": url, "branch": entry.get("branch").text()? });
        let name = serde_json::from_value::<Repository>(repository.clone())?.name().to_owned();
        clones.repositories.push(repository);
        let text = toml_text::render(&json!({ "repositories": clones.repositories }))?;
        entry.blame(ProjectFile::parse(&text, source))?;

        let named = entry.get("ssh_key").text()?;
        let key_file = named.as_ref().and_then(|named| file_within(source, named));
        let (value, rules, purpose) = match (ssh_url(&url), &key_file, token_in(&given)) {
            (Some(url), Some(file), _) => (secret_of(file)?, vec![format!("GET,POST {url}")], "a deploy key"),
            (Some(url), None, _) => {
                let flaw = named.map_or("it names no `ssh_key`".into(), |named| {
                    format!("{named} is not a file in the project")
                });
                let remedy = format!(
                    "`steading secret set NAME --allow 'READ {url}' < KEY`, and NAME in `secrets` in its steading.toml"
                );
                plan.omit(
                    "secret",
                    &format!("the key for {name} of {project}"),
                    format!("{flaw}; cloning needs {remedy}"),
                );
                continue;
            }
            (None, _, Some(token)) => {
                let url = url.trim_end_matches('/');
                (
                    token,
                    vec![format!("READ {url}/**"), format!("POST {url}/git-receive-pack")],
                    "the token from its URL",
                )
            }
            (None, _, None) => {
                clones.key_files.extend(key_file);
                continue;
            }
        };
        clones.key_files.extend(key_file);
        // In a rule, a star would stand for other repositories too.
        let allow = rules
            .iter()
            .map(|rule| rule.parse::<Rule>().ok().filter(|_| !url.contains('*')))
            .collect::<Option<Vec<_>>>();
        let allow = allow.ok_or_else(|| entry.get("url").error("is not the address of a repository"))?;
        let wanted = format!("{project}-{name}");
        entry.blame(broker::check_secret_length(&wanted, &value))?;
        let settings = SecretSettings {
            allow: Some(allow),
            push: Some(vec![PUSHED_REFS.into()]),
            ..SecretSettings::default()
        };
        let secret = plan.store_secret(
            &format!("{} {name}", entry.origin()),
            &wanted,
            Stored { value: Some(value), settings },
            purpose,
        )?;
        plan.narrow("secret", &secret, format!("it could push to any branch, and now only to {PUSHED_REFS}"));
        clones.secrets.push(secret.into());
    }
    Ok(clones)
}

/// As a rule spells it. Git also takes `USER@HOST:PATH`.
fn ssh_url(url: &str) -> Option<String> {
    match url.split_once("://") {
        Some((scheme, _)) => scheme.eq_ignore_ascii_case("ssh").then(|| url.to_owned()),
        None => url.split_once(':').map(|(login, path)| format!("ssh://{login}/{}", path.trim_prefix('/'))),
    }
}

fn token_in(url: &str) -> Option<String> {
    let url = url::Url::parse(url).ok()?;
    Some(url.password().unwrap_or(url.username()).to_owned()).filter(|token| !token.is_empty())
}
