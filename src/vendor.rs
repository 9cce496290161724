//! A vendor's agent, as its data file describes it.

mod events;
mod lodging;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use broker::Subscription;
use broker::model::{Api, Endpoint};
use diagnostic::{did_you_mean, problem};
use serde::Deserialize;

use self::events::Picker;
pub use self::events::{Listener, keep_end};
pub use self::lodging::Lodging;
use crate::config::{self, Config};
use crate::ending::bad_usage;
use crate::home::Home;
use crate::named::check_name;

const BUILT_IN: [(&str, &str); 3] = [
    ("claude", include_str!("../vendors/claude.toml")),
    ("codex", include_str!("../vendors/codex.toml")),
    ("gemini", include_str!("../vendors/gemini.toml")),
];
const BLANKS: [&str; 8] = ["plugins", "url", "key", "model", "root", "conversation", "tools", "prompt"];

/// Arguments come in groups. One with a blank that has no value is left out, and so is such a variable.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Description {
    api: Api,
    provider: Option<String>,
    install: Option<String>,
    /// Below the home folder. It holds `files`.
    #[serde(default)]
    folder: String,
    folder_variable: Option<String>,
    #[serde(default)]
    arguments: Vec<Vec<String>>,
    #[serde(default)]
    headless: Vec<Vec<String>>,
    #[serde(default)]
    variables: BTreeMap<String, String>,
    #[serde(default)]
    key_variables: BTreeMap<String, String>,
    #[serde(default)]
    login_variables: BTreeMap<String, String>,
    #[serde(default)]
    files: BTreeMap<String, String>,
    /// Requests that it makes by itself, which are not worth a question.
    #[serde(default)]
    deny: Vec<broker::policy::Rule>,
    #[serde(default)]
    events: Vec<Picker>,
    login: Option<Subscription>,
}

pub struct Vendor {
    /// Also its program's.
    pub name: String,
    description: Description,
}

/// One that has a model.
pub struct Hired {
    pub vendor: Vendor,
    pub endpoint: Arc<Endpoint>,
    /// As the provider knows it. Without one, the program chooses.
    pub model: Option<String>,
    /// The one on the sandbox's PATH, unless the user has given a path.
    pub program: String,
}

/// What the blanks in a description stand for.
struct Values<'a>(Vec<(&'static str, Option<&'a str>)>);

impl Vendor {
    /// The user's own file comes first.
    pub fn find(home: &Home, name: &str) -> Result<Option<Self>> {
        if check_name(name).is_err() {
            return Ok(None);
        }
        let file = home.settings.join("vendors").join(format!("{name}.toml"));
        let text = match BUILT_IN.iter().find(|(known, _)| *known == name) {
            _ if file.exists() => config::read(&file).map_err(|error| bad_usage(error.into()))?,
            Some((_, text)) => (*text).to_owned(),
            None => return Ok(None),
        };
        let description = config::parse(&text, &file).map_err(bad_usage)?;
        Ok(Some(Self { name: name.to_owned(), description }))
    }

    pub fn open(home: &Home, name: &str) -> Result<Self> {
        let name = &name.to_lowercase();
        Self::find(home, name)?.ok_or_else(|| {
            let guess = did_you_mean(name, BUILT_IN.iter().map(|(name, _)| *name).chain(["builtin"]));
            let file = home.settings.join("vendors").join(format!("{name}.toml"));
            bad_usage(problem(
                format!("there is no agent named `{name}`"),
                format!("{guess}{} would describe it; see docs/vendors.md", file.display()),
            ))
        })
    }

    /// Whether it would be given this variable.
    pub fn sets(&self, variable: &str) -> bool {
        let Description { variables, key_variables, login_variables, .. } = &self.description;
        [variables, key_variables, login_variables].iter().any(|all| all.contains_key(variable))
    }

    /// `model` is `PROVIDER/MODEL`. A provider of the config's comes before a subscription.
    pub fn hire(self, home: &Home, config: &Config, model: Option<&str>) -> Result<Hired> {
        let (name, Description { api, provider, login, .. }) = (&self.name, &self.description);
        let subscription =
            || login.as_ref().map_or(Ok(None), |login| Endpoint::subscribed(name, *api, login));
        // A bare name is one of the vendor's own, wherever its models come from.
        let (chosen, bare) =
            (model.filter(|name| name.contains('/')), model.filter(|name| !name.contains('/')));
        let found = config.catalog(&home.settings).endpoint(
            *api,
            provider.as_deref(),
            chosen,
            config.model.as_deref(),
        );
        let endpoint = found.and_then(|found| found.map_or_else(subscription, |found| Ok(Some(found))));
        let none = || {
            let login =
                login.as_ref().map(|_| format!("log in with `{name}` on this machine, ")).unwrap_or_default();
            let hint =
                format!("{login}set its usual key variable, or add a provider whose `api` is {}", api.name());
            problem("there is neither a provider nor a login for it", hint)
        };
        let endpoint = endpoint.and_then(|found| found.ok_or_else(none));
        let endpoint = endpoint.with_context(|| format!("{name} has no model")).map_err(bad_usage)?;
        let model = bare.map(str::to_owned).or(endpoint.model.clone());
        Ok(Hired { program: name.clone(), vendor: self, endpoint: Arc::new(endpoint), model })
    }
}

impl Hired {
    pub fn denials(&self) -> &[broker::policy::Rule] {
        &self.vendor.description.deny
    }

    /// For the log.
    pub fn title(&self) -> String {
        let model = self.model.as_ref().map(|model| format!(" ({model})")).unwrap_or_default();
        format!("{}{model}", self.vendor.name)
    }

    /// The command for one turn with nobody there, and its input.
    pub fn headless<'a>(
        &self,
        prompt: &'a str,
        conversation: Option<&str>,
        tools: Option<&str>,
    ) -> (Vec<String>, &'a str) {
        let groups = &self.vendor.description.headless;
        let values = Values(vec![("prompt", Some(prompt)), ("conversation", conversation), ("tools", tools)]);
        let is_argument = groups.iter().flatten().any(|word| word.contains("{prompt}"));
        (
            [vec![self.vendor.name.clone()], values.words(groups)].concat(),
            if is_argument { "" } else { prompt },
        )
    }

    pub fn listener(&self) -> Listener<'_> {
        Listener::new(&self.vendor.description.events)
    }
}

impl Values<'_> {
    /// In one pass, so that no value is taken for a blank. `{quoted_NAME}` is a string of JSON or TOML.
    fn fill(&self, template: &str) -> Option<String> {
        let mut pieces = template.split('{');
        let mut text = pieces.next()?.to_owned();
        for piece in pieces {
            let (inside, rest) = piece.split_once('}').unwrap_or_default();
            let name = inside.trim_start_matches("quoted_");
            if !BLANKS.contains(&name) {
                text.extend(["{", piece]);
                continue;
            }
            let value = self.0.iter().find(|(known, _)| *known == name)?.1?;
            text +=
                &if name == inside { value.to_owned() } else { serde_json::Value::from(value).to_string() };
            text += rest;
        }
        Some(text)
    }

    fn words(&self, groups: &[Vec<String>]) -> Vec<String> {
        let filled =
            |group: &Vec<String>| group.iter().map(|word| self.fill(word)).collect::<Option<Vec<_>>>();
        groups.iter().filter_map(filled).flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_text_and_a_group_without_its_value_is_left_out() {
        let values = Values(vec![("root", Some("/a \"{key}\"")), ("key", Some("k")), ("model", None)]);
        let groups = [vec!["-c", "p={{quoted_root}={x=1}}"], vec!["-m", "{model}"], vec!["{key}{other}{"]];
        let groups = groups.map(|group| group.into_iter().map(str::to_owned).collect());
        assert_eq!(values.words(&groups), ["-c", r#"p={"/a \"{key}\""={x=1}}"#, "k{other}{"]);
    }
}
