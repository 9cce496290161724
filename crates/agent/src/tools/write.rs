//! The `write` tool.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;
use wire::conversation::ToolSpec;

use super::Output;

#[derive(Deserialize)]
pub(super) struct Arguments {
    pub(super) path: String,
    content: String,
}

pub(super) fn spec() -> ToolSpec {
    ToolSpec::new(
        "write",
        "Create a file, or replace all of one. Missing folders are created.",
        json!({ "path": { "type": "string" }, "content": { "type": "string" } }),
        &["path", "content"],
    )
}

pub(super) fn run(path: &Path, request: &Arguments) -> Result<Output> {
    let name = &request.path;
    let existing = path.metadata().ok();
    if let Some(metadata) = &existing {
        super::require_regular(metadata, name)?;
    }
    path.parent()
        .map_or(Ok(()), std::fs::create_dir_all)
        .and_then(|()| std::fs::write(path, &request.content))
        .with_context(|| format!("could not write {name}"))?;
    let verb = if existing.is_some() { "Replaced" } else { "Created" };
    Ok(format!("{verb} {name} ({} bytes).", request.content.len()).into())
}
