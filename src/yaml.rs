//! YAML from files that nobody has vouched for.

use anyhow::{Context, Result, ensure};
use yaml_rust2::scanner::{Scanner, TokenType};
use yaml_rust2::{Yaml, YamlLoader};

/// Aliases can make a few lines into gigabytes, and deep nesting can use up the stack.
const ALIASES: usize = 8;
const DEPTH: usize = 100;

pub fn load(text: &str) -> Result<Yaml> {
    use TokenType::{
        Alias, BlockEnd, BlockMappingStart, BlockSequenceStart, FlowMappingEnd, FlowMappingStart,
        FlowSequenceEnd, FlowSequenceStart,
    };
    let (mut aliases, mut depth) = (0, 0_usize);
    for token in Scanner::new(text.chars()) {
        match token.1 {
            Alias(_) => aliases += 1,
            BlockMappingStart | BlockSequenceStart | FlowMappingStart | FlowSequenceStart => depth += 1,
            BlockEnd | FlowMappingEnd | FlowSequenceEnd => depth = depth.saturating_sub(1),
            _ => {}
        }
        ensure!(aliases <= ALIASES, "it has more than {ALIASES} YAML aliases");
        ensure!(depth <= DEPTH, "it nests more than {DEPTH} lists and tables");
    }
    let documents = YamlLoader::load_from_str(text).context("it is not YAML")?;
    Ok(documents.into_iter().next().unwrap_or(Yaml::Null))
}

/// In any letter case.
pub fn field<'a>(fields: &'a Yaml, name: &str) -> &'a Yaml {
    let found = fields.as_hash().and_then(|fields| {
        fields.iter().find(|(key, _)| key.as_str().is_some_and(|key| key.eq_ignore_ascii_case(name)))
    });
    found.map_or(&Yaml::BadValue, |(_, value)| value)
}

/// A plain value, however it was written.
pub fn text(value: &Yaml) -> Option<String> {
    match value {
        Yaml::String(text) | Yaml::Real(text) => Some(text.clone()),
        Yaml::Integer(number) => Some(number.to_string()),
        Yaml::Boolean(truth) => Some(truth.to_string()),
        _ => None,
    }
}
