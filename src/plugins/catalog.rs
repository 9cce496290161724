//! A plugin's tools as they were last seen. They are kept, so that a session need not start it to offer them,
//! and so that a change can be pointed out.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use broker::model::excerpt;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wire::conversation::{PLUGIN_MARK, ToolSpec};

use crate::screen::text::some_of;

/// The strictest provider's.
const NAME_BYTES: usize = 64;
const DESCRIPTION_BYTES: usize = 4000;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Catalog {
    /// Names the settings and the files that it was last started from.
    pub version: String,
    /// `None` until it has started once.
    pub tools: Option<Vec<Tool>>,
    pub change: Option<(Timestamp, String)>,
    /// Why its latest start failed.
    pub failure: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tool {
    /// As the plugin knows it.
    pub name: String,
    /// As the model does.
    pub spec: ToolSpec,
}

impl Catalog {
    /// One that cannot be read is made again.
    pub fn read(folder: &Path) -> Self {
        workspace::load(&file(folder)).ok().flatten().unwrap_or_default()
    }

    /// Sessions may do this at the same time.
    pub fn write(&self, folder: &Path) -> Result<()> {
        fs_err::create_dir_all(folder)?;
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        fs_err::write(draft.path(), serde_json::to_vec(self)?)?;
        Ok(draft.into_temp_path().persist(file(folder))?)
    }

    /// Returns how they differ from those before.
    pub fn replace(&mut self, tools: Vec<Tool>) -> Option<String> {
        let (earlier, tools) = (self.tools.replace(tools)?, self.tools.as_deref()?);
        let is_in = |all: &[Tool], tool: &Tool| all.iter().any(|other| other.name == tool.name);
        let (changed, new): (Vec<_>, Vec<_>) =
            tools.iter().filter(|tool| !earlier.contains(tool)).partition(|tool| is_in(&earlier, tool));
        let gone = earlier.iter().filter(|tool| !is_in(tools, tool)).collect();
        let describe = |(what, tools): (_, Vec<&Tool>)| {
            let names: Vec<_> = tools.iter().map(|tool| &tool.spec.name).collect();
            (!names.is_empty()).then(|| format!("{what}: {}", some_of(&names)))
        };
        let parts = [("new", new), ("described differently", changed), ("gone", gone)];
        let change =
            parts.into_iter().filter_map(describe).reduce(|first, second| format!("{first}; {second}"))?;
        self.change = Some((Timestamp::now(), change.clone()));
        Some(change)
    }
}

fn file(folder: &Path) -> PathBuf {
    folder.join("catalog.json")
}

/// One tool that a provider refuses would fail every request, so each is brought into a shape that all take.
pub fn tools_of(plugin: &str, listed: Vec<rmcp::model::Tool>) -> Vec<Tool> {
    let mut seen = HashSet::new();
    let distinct = listed.into_iter().filter(|tool| seen.insert(tool.name.clone()));
    let convert = |tool: rmcp::model::Tool| {
        let mut schema = (*tool.input_schema).clone();
        schema
            .retain(|key, _| !["$schema", "oneOf", "anyOf", "allOf", "not", "enum"].contains(&key.as_str()));
        schema.insert("type".into(), json!("object"));
        if !schema.get("properties").is_some_and(Value::is_object) {
            schema.insert("properties".into(), json!({}));
        }
        let description = excerpt(
            tool.description.as_deref().or(tool.title.as_deref()).unwrap_or(&tool.name),
            DESCRIPTION_BYTES,
        );
        let spec = ToolSpec { name: name_for(plugin, &tool.name), description, parameters: schema.into() };
        Tool { name: tool.name.into_owned(), spec }
    };
    distinct.map(convert).collect()
}

/// A name that had to be changed ends in a hash, so that it is no other tool's.
fn name_for(plugin: &str, tool: &str) -> String {
    let whole = format!("{plugin}{PLUGIN_MARK}{tool}");
    let plain = whole.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    if plain == whole && whole.len() <= NAME_BYTES {
        return whole;
    }
    format!("{plain:.55}_{:.8}", blake3::hash(tool.as_bytes()).to_hex())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tools(listed: Value) -> Vec<Tool> {
        tools_of("p", serde_json::from_value(listed).unwrap())
    }

    #[test]
    fn every_tool_gets_a_name_of_its_own_and_a_schema_that_providers_take() {
        let names = ["a_b", "a.b", "a/b", "a_b", "ü", &"x".repeat(99), &"x".repeat(100)];
        let schema = json!({ "$schema": "", "anyOf": [], "properties": null });
        let tools = tools(names.map(|name| json!({ "name": name, "inputSchema": schema })).into());
        let shown: HashSet<_> = tools.iter().map(|tool| tool.spec.name.as_str()).collect();
        assert_eq!((tools.len(), shown.len(), tools[0].spec.name.as_str()), (6, 6, "p__a_b"));
        assert!(shown.iter().all(|name| name.len() <= 64 && name.is_ascii() && !name.contains(['.', '/'])));
        assert_eq!(tools[0].spec.parameters, json!({ "type": "object", "properties": {} }));
    }

    #[test]
    fn a_change_names_what_is_new_different_and_gone_but_not_a_new_order() {
        let tool = |name, description| json!({ "name": name, "description": description, "inputSchema": {} });
        let mut catalog = Catalog::default();
        assert_eq!(catalog.replace(tools(json!([tool("a", "1"), tool("b", "1")]))), None);
        assert_eq!(catalog.replace(tools(json!([tool("b", "1"), tool("a", "1")]))), None);
        let change = catalog.replace(tools(json!([tool("a", "2"), tool("c", "1")])));
        assert_eq!(change.unwrap(), "new: p__c; described differently: p__a; gone: p__b");
    }
}
