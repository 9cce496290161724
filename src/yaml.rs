//! YAML from files that nobody has vouched for.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::{Yaml, YamlLoader};

/// Each anchor and each alias is a copy of its value, which can make a few lines into gigabytes.
const COPIED_MEBIBYTES: usize = 16;
/// Deep nesting can use up the stack.
const DEPTH: usize = 100;

pub fn load(text: &str) -> Result<Yaml> {
    let (mut parser, mut anchors) = (Parser::new_from_str(text), HashMap::<usize, usize>::new());
    // Each list or table that has not ended: its anchor, and the size of all before it.
    let mut open: Vec<(usize, usize)> = Vec::new();
    let (mut size, mut copied) = (0_usize, 0_usize);
    loop {
        let before = size;
        let (anchor, start) = match parser.next_token().context("it is not YAML")?.0 {
            Event::StreamEnd => break,
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                size += size_of::<Yaml>();
                open.push((anchor, before));
                ensure!(open.len() <= DEPTH, "it nests more than {DEPTH} lists and tables");
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => open.pop().unwrap_or_default(),
            Event::Scalar(value, _, anchor, _) => {
                size += size_of::<Yaml>() + value.len();
                (anchor, before)
            }
            Event::Alias(anchor) => {
                size += anchors.get(&anchor).copied().unwrap_or(size_of::<Yaml>());
                copied += size - before;
                (0, before)
            }
            _ => continue,
        };
        if anchor != 0 {
            anchors.insert(anchor, size - start);
            copied += size - start;
        }
        ensure!(
            copied <= COPIED_MEBIBYTES << 20,
            "its YAML aliases and anchors copy more than {COPIED_MEBIBYTES} MiB"
        );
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
