//! Providers, under names that leave the user's own alone.

use anyhow::Result;
use broker::model::Api;
use serde_json::{Value, json};

use super::plan::{Action, Holder, Plan};
use super::toml_text;
use crate::resident::{self, SETTINGS_FILE};

/// It plays a file, whatever the config says of it.
const REPLAY: &str = "replay";

pub struct Provider<'a> {
    pub name: &'a str,
    pub api: Api,
    pub url: String,
    pub keys: Vec<Value>,
}

impl Provider<'_> {
    /// Returns the name that it has here.
    pub fn add_to(self, plan: &mut Plan<'_>, origin: &str) -> Result<String> {
        let api_key = match &self.keys[..] {
            [] => Value::Null,
            [only] => only.clone(),
            all => all.into(),
        };
        let url = self.url.trim_end_matches('/');
        let table = json!({ "api": self.api.name(), "base_url": url, "api_key": api_key });
        let table = toml_text::without_nulls(&table).unwrap_or_default();
        let present = plan.setting(&["providers"])?.unwrap_or_default();
        let (name, is_new) =
            plan.name_for("provider", origin, self.name, |plan, name| match present.get(name) {
                Some(present) if *present == table => Holder::Same,
                None if name != REPLAY && !is_in_use(plan, name) => Holder::Nothing,
                _ => Holder::Other,
            })?;
        if is_new {
            toml_text::insert(&mut plan.config_after, &["providers", &name], &table)?;
            // A query may hold a key.
            let place = url.split('?').next().unwrap_or_default();
            plan.say(Action::Create, "provider", &name, format!("the {} API, at {place}", self.api.name()));
        }
        Ok(name)
    }
}

/// An entry of that name would give a built-in provider, on which the user relies, another address or key.
fn is_in_use(plan: &Plan<'_>, provider: &str) -> bool {
    let file = |agent| plan.home.settings.join("agents").join(agent).join(SETTINGS_FILE);
    let own =
        resident::names(plan.home).into_iter().filter_map(|agent| std::fs::read_to_string(file(agent)).ok());
    let model_in = |text: String| Some(text.parse::<toml::Table>().ok()?.get("model")?.as_str()?.to_owned());
    own.filter_map(model_in)
        .chain(plan.config.model.clone())
        .any(|model| model.starts_with(&format!("{provider}/")))
}
