//! The `open` and `close` tools: files that stay in view when old steps are summarised.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use wire::conversation::{Request, ToolSpec};
use wire::limits::PINNED_FILES;

use super::{Output, read};

/// By the name that the model used: each file, and the text that the host has.
#[derive(Default)]
pub(super) struct Pins(RefCell<BTreeMap<String, Pin>>);

struct Pin {
    /// `None` once it is closed.
    file: Option<PathBuf>,
    sent: Option<String>,
}

pub(super) fn specs() -> [ToolSpec; 2] {
    let path = || json!({ "path": { "type": "string" } });
    [
        ToolSpec::new(
            "open",
            "Read a file that you need throughout. It stays in view, up to date, when old steps are dropped.",
            path(),
            &["path"],
        ),
        ToolSpec::new("close", "Let an open file go.", path(), &["path"]),
    ]
}

impl Pins {
    pub(super) fn keep(&self, name: String, file: PathBuf) {
        self.0.borrow_mut().insert(name, Pin { file: Some(file), sent: None });
    }

    pub(super) fn open(&self, name: String, file: PathBuf) -> Result<Output> {
        let has_room = self.0.borrow().len() < PINNED_FILES || self.0.borrow().contains_key(&name);
        ensure!(has_room, "{PINNED_FILES} files are open already; close one first");
        let output = view(&name, &file)?;
        self.keep(name, file);
        Ok(output)
    }

    pub(super) fn close(&self, name: &str) -> Result<Output> {
        self.0.borrow_mut().get_mut(name).with_context(|| format!("{name} is not open"))?.file = None;
        Ok(format!("Closed {name}.").into())
    }

    /// What the host does not know yet.
    pub(super) fn updates(&self) -> Vec<Request> {
        let mut updates = Vec::new();
        self.0.borrow_mut().retain(|name, Pin { file, sent }| {
            let text = file
                .as_ref()
                .map(|file| view(name, file).map_or_else(|error| format!("{error:#}"), |output| output.text));
            if text.is_none() || text != *sent {
                updates.push(Request::Pin { path: name.clone(), text: text.clone() });
                *sent = text;
            }
            file.is_some()
        });
        updates
    }
}

fn view(name: &str, file: &Path) -> Result<Output> {
    read::run(file, &read::Arguments { path: name.to_owned(), offset: None, limit: None })
}
