//! The tools that the model is offered, and how a call reaches one.

mod capture;
mod edit;
mod read;
mod shell;
mod web;
mod write;

use std::cell::Cell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use wire::conversation::{Call, Image, Search, Task, ToolSpec, Tools};

use crate::{Folders, Shell, Surroundings};

/// The most text that one result shows the model.
const RESULT_BYTES: usize = 30_000;
const REPEATS_BEFORE_WARNING: u32 = 3;

#[derive(Debug)]
pub(crate) struct Output {
    pub(crate) text: String,
    pub(crate) image: Option<Image>,
}

impl From<String> for Output {
    fn from(text: String) -> Self {
        Self { text, image: None }
    }
}

pub(crate) enum Action {
    Done(Output),
    /// Only the host can reach the person.
    Ask(String),
}

pub(crate) struct Toolbox {
    enabled: Tools,
    shell: Shell,
    folders: Folders,
    web: web::Web,
    search: Option<Search>,
    commands_run: Cell<u64>,
    /// The latest call with its result, and how often it has come in a row.
    repeated: (u64, u32),
}

#[derive(Deserialize)]
struct Question {
    question: String,
}

pub(crate) fn only_reads(call: &Call) -> bool {
    matches!(call.name.as_str(), "read" | "web_fetch" | "web_search")
}

impl Toolbox {
    pub(crate) fn new(
        task: &Task,
        Surroundings { shell, folders, proxy, placeholders }: Surroundings,
    ) -> Self {
        // A tool that could only fail is not offered.
        let mut enabled = task.tools;
        enabled.web_fetch &= task.place.has_network;
        enabled.http_request &= task.place.has_network;
        let search = task.search.clone().filter(|_| enabled.web_search);
        let web = web::Web { proxy, secrets: placeholders, latest: Default::default() };
        Self { enabled, shell, folders, web, search, commands_run: Cell::new(0), repeated: (0, 0) }
    }

    pub(crate) fn specs(&self) -> Vec<ToolSpec> {
        let Tools { shell, read, write, edit, ask, web_fetch, http_request, .. } = self.enabled;
        let all = [
            (shell, shell::spec()),
            (read, read::spec()),
            (write, write::spec()),
            (edit, edit::spec()),
            (web_fetch, web::fetch_spec()),
            (self.search.is_some(), web::search_spec()),
            (http_request, web::request_spec()),
            (ask, ask_spec()),
        ];
        all.into_iter().filter_map(|(enabled, spec)| enabled.then_some(spec)).collect()
    }

    pub(crate) async fn run(&self, call: &Call) -> Result<Action> {
        let output = match call.name.as_str() {
            "shell" if self.enabled.shell => {
                self.commands_run.set(self.commands_run.get() + 1);
                let log = self.folders.scratch.join(format!("command-{}.log", self.commands_run.get()));
                shell::run(arguments(call)?, &self.shell, log).await?
            }
            "read" if self.enabled.read => {
                let request: read::Arguments = arguments(call)?;
                let path = self.resolve(&request.path);
                tokio::task::spawn_blocking(move || read::run(&path, &request)).await??
            }
            "write" if self.enabled.write => {
                let request: write::Arguments = arguments(call)?;
                write::run(&self.resolve(&request.path), &request)?
            }
            "edit" if self.enabled.edit => {
                let request: edit::Arguments = arguments(call)?;
                edit::run(&self.resolve(&request.path), &request)?
            }
            "web_fetch" if self.enabled.web_fetch => self.web.fetch(arguments(call)?).await?,
            "web_search" if let Some(search) = &self.search => {
                self.web.search(search, arguments(call)?).await?
            }
            "http_request" if self.enabled.http_request => self.web.request(arguments(call)?).await?,
            "ask" if self.enabled.ask => return Ok(Action::Ask(arguments::<Question>(call)?.question)),
            other => {
                let names: Vec<_> = self.specs().into_iter().map(|spec| spec.name).collect();
                bail!("there is no tool named {other:?}. The tools are: {}", names.join(", "));
            }
        };
        Ok(Action::Done(output))
    }

    /// Warns a model that goes round in circles. Only the limits end a run.
    pub(crate) fn note_repeats(&mut self, call: &Call, output: Result<Output>) -> Result<Output> {
        let mut hasher = DefaultHasher::new();
        (&call.name, &call.arguments, output.as_ref().map(|output| &output.text).ok()).hash(&mut hasher);
        let signature = hasher.finish();
        let count = if self.repeated.0 == signature { self.repeated.1 + 1 } else { 1 };
        self.repeated = (signature, count);
        if count < REPEATS_BEFORE_WARNING {
            return output;
        }
        let warning =
            format!("\n[Warning: you repeated this call {count} times with one result. Try another way.]");
        match output {
            Ok(output) => Ok(Output { text: output.text + &warning, ..output }),
            Err(error) => bail!("{error:#}{warning}"),
        }
    }

    fn resolve(&self, path: &str) -> PathBuf {
        match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                self.folders.home.join(rest.trim_start_matches('/'))
            }
            _ => self.folders.working.join(path),
        }
    }
}

fn arguments<T: DeserializeOwned>(call: &Call) -> Result<T> {
    // Read as an object first: serde would also fill a struct from an array.
    let object: Map<String, Value> = serde_json::from_str(&call.arguments)
        .context("the call was not run, because its arguments are not a valid JSON object")?;
    serde_json::from_value(object.into()).context("the call was not run, because its arguments are invalid")
}

fn ask_spec() -> ToolSpec {
    spec(
        "ask",
        "Ask the user a question and wait. Work stops until they answer, so use it only for a decision or \
         fact that you cannot work out.",
        json!({ "question": { "type": "string" } }),
        &["question"],
    )
}

fn spec(name: &str, description: &str, properties: Value, required: &[&str]) -> ToolSpec {
    ToolSpec {
        name: name.into(),
        description: description.into(),
        parameters: json!({ "type": "object", "properties": properties, "required": required }),
    }
}

/// Opening a pipe or a device could block the agent for ever.
fn require_regular(metadata: &std::fs::Metadata, name: &str) -> Result<()> {
    if metadata.is_dir() {
        bail!("{name} is a folder");
    }
    anyhow::ensure!(metadata.is_file(), "{name} is not a regular file");
    Ok(())
}
