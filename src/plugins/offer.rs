//! What the model is shown of the plugins' tools. However many there are, the prompt stays small.

use serde::Deserialize;
use serde_json::json;
use wire::conversation::{LOAD_TOOLS, PLUGIN_MARK, ToolSpec};
use wire::limits::RESULT_BYTES;

use super::catalog::Tool;

/// For the plugins that are described from the start.
const DESCRIBED_BYTES: usize = 8000;
/// OpenAI takes 128 tools in all.
const DESCRIBED_TOOLS: usize = 40;
const LOADED_TOOLS: usize = 40;
const LOADED_AT_ONCE: usize = 10;
/// For the names of the others' tools.
const INDEX_BYTES: usize = 2000;
const SUMMARY_CHARACTERS: usize = 100;

/// The tools that the model has asked for, oldest first.
#[derive(Default)]
pub struct Loaded(Vec<String>);

#[derive(Deserialize)]
pub struct Wish {
    pub plugin: String,
    #[serde(default)]
    names: Vec<String>,
    #[serde(default)]
    search: String,
}

impl Loaded {
    /// The tools of a plugin that has never started are not known.
    pub fn offer(&self, mut plugins: Vec<(&str, Option<&[Tool]>)>) -> Vec<ToolSpec> {
        let size = |tools: &[Tool]| tools.iter().map(|tool| bytes(&tool.spec)).sum::<usize>();
        // Those that are too many anyway need not be measured at each step.
        let size = |tools: Option<&[Tool]>| tools.filter(|tools| tools.len() <= DESCRIBED_TOOLS).map(size);
        plugins.sort_by_cached_key(|(_, tools)| size(*tools).unwrap_or(usize::MAX));
        let (mut offered, mut deferred, mut room) = (Vec::new(), Vec::new(), DESCRIBED_BYTES);
        for (name, known) in plugins {
            let tools = known.unwrap_or_default();
            match size(known).and_then(|size| room.checked_sub(size)) {
                Some(left) if offered.len() + tools.len() <= DESCRIBED_TOOLS => {
                    room = left;
                    offered.extend(tools.iter().map(|tool| tool.spec.clone()));
                }
                _ => deferred.push((name, tools)),
            }
        }
        offered.extend((!deferred.is_empty()).then(|| loader(&deferred)));
        let find = |name: &String| {
            deferred.iter().flat_map(|(_, tools)| *tools).find(|tool| tool.spec.name == *name)
        };
        offered.extend(self.0.iter().filter_map(find).map(|tool| tool.spec.clone()));
        offered
    }

    pub fn add(&mut self, name: &str) {
        if !self.0.iter().any(|known| known == name) {
            self.0.push(name.to_owned());
            self.0.drain(..self.0.len().saturating_sub(LOADED_TOOLS));
        }
    }

    /// Loads what fits the wish, unless that is too much. Returns what the model is told.
    pub fn grant(&mut self, Wish { names, search, .. }: &Wish, tools: &[Tool]) -> String {
        let words: Vec<_> = search.split_whitespace().map(str::to_lowercase).collect();
        let score = |tool: &Tool| {
            let text = format!("{} {}", tool.name, tool.spec.description).to_lowercase();
            let is_named = names.iter().any(|name| *name == tool.name || *name == tool.spec.name);
            if is_named { usize::MAX } else { words.iter().filter(|word| text.contains(*word)).count() }
        };
        let mut found: Vec<_> =
            tools.iter().map(|tool| (score(tool), tool)).filter(|(score, _)| *score > 0).collect();
        found.sort_by_key(|(score, _)| std::cmp::Reverse(*score));
        let mut found: Vec<_> = found.into_iter().map(|(_, tool)| tool).collect();
        let is_listing = found.is_empty() && tools.len() > LOADED_AT_ONCE;
        if found.is_empty() {
            found.extend(tools);
        }
        let (loaded, others) = found.split_at(if is_listing { 0 } else { found.len().min(LOADED_AT_ONCE) });
        loaded.iter().for_each(|tool| self.add(&tool.spec.name));

        let line = |tool: &&Tool| {
            let summary =
                tool.spec.description.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
            format!("{}: {:.SUMMARY_CHARACTERS$}\n", tool.spec.name, summary.trim())
        };
        let parts = [
            ("You now have these tools:\n", loaded),
            ("These are not loaded. Name those that you need, or search:\n", others),
        ];
        let parts = parts.into_iter().filter(|(_, tools)| !tools.is_empty());
        let text: String = parts
            .map(|(heading, tools)| heading.to_owned() + &tools.iter().map(line).collect::<String>())
            .collect();
        if text.is_empty() { "It has no tools.".into() } else { broker::model::excerpt(&text, RESULT_BYTES) }
    }
}

fn bytes(spec: &ToolSpec) -> usize {
    serde_json::to_vec(spec).map_or(0, |json| json.len())
}

fn loader(plugins: &[(&str, &[Tool])]) -> ToolSpec {
    let mut description = format!(
        "Load tools of a plugin, by name or by a search, and then call them as PLUGIN{PLUGIN_MARK}TOOL. With neither, list them. The plugins:"
    );
    for (plugin, tools) in plugins {
        let mut room = Some(INDEX_BYTES / plugins.len());
        let names = tools.iter().map(|tool| &tool.spec.name[plugin.len() + PLUGIN_MARK.len()..]);
        let fits = |name: &&str| {
            room = room.and_then(|room| room.checked_sub(name.len() + 1));
            room.is_some()
        };
        let names: Vec<_> = names.take_while(fits).collect();
        let more = tools.len() - names.len();
        description += &format!("\n{plugin}: {}", names.join(" "));
        description.extend((more > 0).then(|| format!(" and {more} more")));
    }
    let properties = json!({
        "plugin": { "type": "string" },
        "names": { "type": "array", "items": { "type": "string" } },
        "search": { "type": "string" },
    });
    ToolSpec::new(LOAD_TOOLS, &description, properties, &["plugin"])
}
