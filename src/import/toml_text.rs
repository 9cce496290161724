//! Settings are put together as JSON values, where a null is a key to leave out, and written as TOML.

use anyhow::{Context, Result};
use serde_json::Value;
use toml_edit::{DocumentMut, Item, Table, TableLike};

/// Their values are sources of secrets, which read best on one line.
const INLINE_KEYS: [&str; 2] = ["api_key", "token"];

pub fn render(settings: &Value) -> Result<String> {
    let mut document = DocumentMut::new();
    settings
        .as_object()
        .into_iter()
        .flatten()
        .try_for_each(|(key, value)| insert(&mut document, &[key], value))?;
    Ok(document.to_string())
}

/// All else in the document stays as it was written.
pub fn insert(document: &mut DocumentMut, path: &[&str], value: &Value) -> Result<()> {
    let (Some((key, tables)), Some(value)) = (path.split_last(), without_nulls(value)) else { return Ok(()) };
    let mut table: &mut dyn TableLike = document.as_table_mut();
    for name in tables {
        if !table.contains_key(name) {
            table.insert(name, Item::Table(implicit_table()));
        }
        table = table
            .get_mut(name)
            .and_then(Item::as_table_like_mut)
            .with_context(|| format!("`{name}` is no table"))?;
    }
    table.insert(key, item(key, &value)?);
    Ok(())
}

/// `None` if nothing is left of a table.
pub fn without_nulls(value: &Value) -> Option<Value> {
    match value {
        Value::Null => None,
        Value::Array(items) => Some(items.iter().filter_map(without_nulls).collect()),
        Value::Object(entries) => {
            let entries =
                entries.iter().filter_map(|(key, value)| Some((key.clone(), without_nulls(value)?)));
            Some(serde_json::Map::from_iter(entries)).filter(|entries| !entries.is_empty()).map(Value::Object)
        }
        plain => Some(plain.clone()),
    }
}

fn implicit_table() -> Table {
    let mut table = Table::new();
    table.set_implicit(true);
    table
}

fn item(key: &str, value: &Value) -> Result<Item> {
    let table = |value: &Value| {
        let mut table = implicit_table();
        for (key, value) in value.as_object().into_iter().flatten() {
            table.insert(key, item(key, value)?);
        }
        anyhow::Ok(table)
    };
    Ok(match value {
        Value::Object(_) if !INLINE_KEYS.contains(&key) => Item::Table(table(value)?),
        Value::Array(items) if !INLINE_KEYS.contains(&key) && items.first().is_some_and(Value::is_object) => {
            Item::ArrayOfTables(items.iter().map(table).collect::<Result<_>>()?)
        }
        _ => Item::Value(toml::Value::try_from(value)?.to_string().parse()?),
    })
}
