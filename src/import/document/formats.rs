//! Each format's parser, brought to the one shape that a document has.

use std::collections::{BTreeMap, HashMap};

use serde_json::value::RawValue;
use toml::de::{DeTable, DeValue};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::{ScanError, TScalarStyle};

use super::{Node, Value};
use crate::shell_file;

#[derive(Clone, Copy)]
pub enum Format {
    Json,
    Shell,
    Toml,
    Yaml,
}

/// A line, and what is wrong there.
type Flaw = (usize, String);

/// Where each line of a text ends.
struct Lines(Vec<usize>);

impl Lines {
    fn of(text: &str) -> Self {
        Self(text.match_indices('\n').map(|(offset, _)| offset).collect())
    }

    fn at(&self, offset: usize) -> usize {
        self.0.partition_point(|&end| end < offset) + 1
    }
}

impl Format {
    pub(super) fn parse(self, text: &str) -> Result<Node, Flaw> {
        let lines = Lines::of(text);
        match self {
            Self::Json => serde_json::from_str::<serde_json::Value>(text)
                .and_then(|_| json(text.trim(), text, &lines))
                .map_err(|error| (error.line(), without_place(&error.to_string()))),
            Self::Shell => shell(text),
            Self::Toml => match DeTable::parse(text) {
                Ok(table) => Ok(toml(&DeValue::Table(table.into_inner()), 1, &lines)),
                Err(error) => {
                    Err((lines.at(error.span().map_or(0, |span| span.start)), error.message().into()))
                }
            },
            Self::Yaml => yaml(text).map_err(|error| match error.downcast_ref::<ScanError>() {
                Some(error) => (error.marker().line(), error.info().into()),
                None => (1, error.to_string()),
            }),
        }
    }
}

fn without_place(message: &str) -> String {
    message.rsplit_once(" at line ").map_or(message, |(cause, _)| cause).into()
}

/// `part` lies within `whole`, which tells its line.
fn json(part: &str, whole: &str, lines: &Lines) -> serde_json::Result<Node> {
    let inner = |raw: &RawValue| json(raw.get(), whole, lines);
    let value = match part.as_bytes().first() {
        Some(b'{') => {
            let entries = serde_json::from_str::<BTreeMap<String, &RawValue>>(part)?.into_iter();
            Value::Table(entries.map(|(key, raw)| Ok((key, inner(raw)?))).collect::<serde_json::Result<_>>()?)
        }
        Some(b'[') => Value::List(
            serde_json::from_str::<Vec<_>>(part)?.into_iter().map(inner).collect::<Result<_, _>>()?,
        ),
        Some(b'"') => Value::Text(serde_json::from_str(part)?),
        Some(b'n') => Value::Nothing,
        _ => Value::Text(part.into()),
    };
    Ok(Node::new(lines.at(part.as_ptr().addr() - whole.as_ptr().addr()), value))
}

fn toml(value: &DeValue<'_>, line: usize, lines: &Lines) -> Node {
    let inner =
        |value: &toml::Spanned<DeValue<'_>>| toml(value.get_ref(), lines.at(value.span().start), lines);
    let value = match value {
        DeValue::String(text) => Value::Text(text.to_string()),
        DeValue::Integer(number) => Value::Text(number.to_string()),
        DeValue::Float(number) => Value::Text(number.to_string()),
        DeValue::Boolean(truth) => Value::Text(truth.to_string()),
        DeValue::Datetime(time) => Value::Text(time.to_string()),
        DeValue::Array(items) => Value::List(items.iter().map(inner).collect()),
        DeValue::Table(table) => {
            Value::Table(table.iter().map(|(key, value)| (key.get_ref().to_string(), inner(value))).collect())
        }
    };
    Node::new(line, value)
}

/// What only a shell could work out gets a key that no reader asks for, so that it is listed as unread.
fn shell(text: &str) -> Result<Node, Flaw> {
    let (assignments, skipped) = shell_file::parse(text);
    let mut entries = Vec::new();
    for (name, (line, value)) in assignments {
        entries.push(match value {
            Ok(value) => (name, Node::new(line, Value::Text(value))),
            Err(flaw) if flaw.ends_with(shell_file::UNCLOSED) => {
                return Err((line, shell_file::UNCLOSED.into()));
            }
            Err(flaw) => (format!("{name} ({flaw})"), Node::new(line, Value::Text(flaw))),
        });
    }
    let command = |line| {
        (format!("line {line}, which assigns nothing"), Node::new(line, Value::Text(line.to_string())))
    };
    entries.extend(skipped.into_iter().map(command));
    Ok(Node::new(1, Value::Table(entries)))
}

fn yaml(text: &str) -> anyhow::Result<Node> {
    // It bounds the aliases and the depth, and refuses a key that is given twice.
    crate::yaml::load(text)?;
    let node = yaml_node(&mut Parser::new_from_str(text), &mut HashMap::new())?;
    Ok(node.unwrap_or(Node::new(1, Value::Nothing)))
}

/// `None` at the end of a list or a table.
fn yaml_node(
    parser: &mut Parser<std::str::Chars<'_>>,
    anchors: &mut HashMap<usize, Node>,
) -> Result<Option<Node>, ScanError> {
    let (event, mark) = parser.next_token()?;
    let mut children =
        || std::iter::from_fn(|| yaml_node(parser, anchors).transpose()).collect::<Result<Vec<_>, _>>();
    let (value, anchor) = match event {
        Event::Scalar(text, TScalarStyle::Plain, anchor, _)
            if matches!(&*text.to_lowercase(), "" | "~" | "null") =>
        {
            (Value::Nothing, anchor)
        }
        Event::Scalar(text, _, anchor, _) => (Value::Text(text), anchor),
        Event::SequenceStart(anchor, _) => (Value::List(children()?), anchor),
        Event::MappingStart(anchor, _) => (yaml_table(&children()?), anchor),
        Event::Alias(anchor) => (anchors.get(&anchor).map_or(Value::Nothing, |node| node.value.clone()), 0),
        Event::StreamStart | Event::DocumentStart => return yaml_node(parser, anchors),
        _ => return Ok(None),
    };
    let node = Node::new(mark.line(), value);
    anchors.extend((anchor != 0).then(|| (anchor, node.clone())));
    Ok(Some(node))
}

/// From keys and values in turn. `<<` brings in the keys of other tables.
fn yaml_table(nodes: &[Node]) -> Value {
    let (mut entries, mut merged) = (Vec::new(), Vec::new());
    for [key, node] in nodes.as_chunks().0 {
        match (&key.value, &node.value) {
            (Value::Text(name), Value::List(tables)) if name == "<<" => merged.extend(tables),
            (Value::Text(name), _) if name == "<<" => merged.push(node),
            (Value::Text(name), value) => entries.push((name.clone(), Node::new(key.line, value.clone()))),
            _ => {}
        }
    }
    for table in merged {
        let Value::Table(more) = &table.value else { continue };
        let is_new = |(name, _): &&(String, Node)| entries.iter().all(|(known, _)| known != name);
        entries.extend(Vec::from_iter(more.iter().filter(is_new).cloned()));
    }
    Value::Table(entries)
}
