//! The tools that the model is offered, and how a call reaches one.

mod capture;
mod edit;
mod outline;
mod pins;
mod read;
mod served;
mod shell;
mod web;
mod write;

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use wire::conversation::{Call, Image, Request, Search, Task, ToolResult, ToolSpec, Tools, is_for_plugins};
use wire::limits::RESULT_BYTES;

use crate::{Folders, Shell, Surroundings};

/// Over all turns and subagents, so that each command's log has a name of its own.
static COMMANDS_RUN: AtomicU64 = AtomicU64::new(0);

#[derive(Debug)]
pub(crate) struct Output {
    pub(crate) text: String,
    pub(crate) image: Option<Box<Image>>,
}

impl From<String> for Output {
    fn from(text: String) -> Self {
        Self { text, image: None }
    }
}

pub(crate) struct Toolbox {
    enabled: Tools,
    withdrawn: Vec<String>,
    must_call: bool,
    /// Those that a resident agent has beside the usual ones.
    resident_s: Option<Vec<ToolSpec>>,
    shell: Shell,
    folders: Folders,
    web: web::Web,
    search: Option<Search>,
    pins: pins::Pins,
    /// Set by the tools that end a turn.
    pub(crate) response: Cell<Option<String>>,
}

#[derive(Deserialize)]
struct Named {
    path: String,
}

#[derive(Deserialize)]
struct Answer {
    text: String,
}

pub(crate) fn can_overlap(call: &Call) -> bool {
    matches!(call.name.as_str(), "read" | "web_fetch" | "web_search" | "subagent")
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
        enabled.web_search &= task.search.is_some();
        enabled.skill &= !task.skills.is_empty();
        enabled.open &= enabled.read;
        let web = web::Web { proxy, secrets: placeholders, latest: Default::default() };
        let (withdrawn, pins, response) = Default::default();
        let (search, must_call) = (task.search.clone(), task.manner.forced_tool_use);
        let resident_s = task.residence.as_ref().map(|residence| residence.tools.clone());
        let toolbox =
            Self { enabled, withdrawn, must_call, resident_s, shell, folders, web, search, pins, response };
        task.pinned.iter().for_each(|name| toolbox.pins.keep(name.clone(), toolbox.resolve(name)));
        toolbox
    }

    pub(crate) fn specs(&self) -> Vec<ToolSpec> {
        let own = [
            shell::spec(),
            read::spec(),
            write::spec(),
            edit::spec(),
            web::fetch_spec(),
            web::search_spec(),
            web::request_spec(),
        ];
        let served = [served::ask(), served::plan(), served::skill(), served::subagent()];
        let ending = [
            ToolSpec::new(
                "respond",
                "Give your answer, and end the turn.",
                json!({ "text": { "type": "string" } }),
                &["text"],
            ),
            ToolSpec::new("no_response", "End the turn without an answer.", json!({}), &[]),
        ];
        own.into_iter()
            .chain(pins::specs())
            .chain(served)
            .chain(self.resident_s.iter().flatten().cloned())
            .chain(ending)
            .filter(|spec| self.offers(&spec.name))
            .collect()
    }

    pub(crate) fn is_served(&self, call: &Call) -> bool {
        let name = call.name.as_str();
        let is_resident_s = self.resident_s.iter().flatten().any(|spec| spec.name == name);
        let is_host_s = matches!(name, "ask" | "plan" | "skill" | "subagent") || is_for_plugins(name);
        (is_host_s || is_resident_s) && self.offers(name)
    }

    /// Returns whether it was offered until now. Those that end a turn always stay, and so do plugins'.
    pub(crate) fn withdraw(&mut self, name: &str) -> bool {
        let was_offered = self.enabled.has(name) && self.offers(name) && !is_for_plugins(name);
        self.withdrawn.extend(was_offered.then(|| name.to_owned()));
        was_offered
    }

    pub(crate) fn pin_updates(&self) -> Vec<Request> {
        self.pins.updates()
    }

    pub(crate) async fn run(&self, call: &Call) -> ToolResult {
        match self.dispatch(call).await {
            Ok(Output { text, image }) => ToolResult { call_id: call.id.clone(), text, image, failed: false },
            Err(error) => call.result(Err(error)),
        }
    }

    fn offers(&self, name: &str) -> bool {
        let ends_turn = self.must_call && name == "respond"
            || name == "no_response" && (self.must_call || self.resident_s.is_some());
        ends_turn || self.enabled.has(name) && !self.withdrawn.iter().any(|withdrawn| withdrawn == name)
    }

    async fn dispatch(&self, call: &Call) -> Result<Output> {
        match if self.offers(&call.name) { call.name.as_str() } else { "" } {
            "shell" => {
                let log = format!("command-{}.log", COMMANDS_RUN.fetch_add(1, Ordering::Relaxed) + 1);
                shell::run(arguments(call)?, &self.shell, self.folders.scratch.join(log)).await
            }
            "read" => {
                let request: read::Arguments = arguments(call)?;
                let path = self.resolve(&request.path);
                tokio::task::spawn_blocking(move || read::run(&path, &request)).await?
            }
            "write" => {
                let request: write::Arguments = arguments(call)?;
                write::run(&self.resolve(&request.path), &request)
            }
            "edit" => {
                let request: edit::Arguments = arguments(call)?;
                edit::run(&self.resolve(&request.path), &request)
            }
            "open" => {
                arguments(call).and_then(|Named { path }| self.pins.open(path.clone(), self.resolve(&path)))
            }
            "close" => self.pins.close(&arguments::<Named>(call)?.path),
            "web_fetch" => self.web.fetch(arguments(call)?).await,
            "web_search" if let Some(search) = &self.search => {
                self.web.search(search, arguments(call)?).await
            }
            "http_request" => self.web.request(arguments(call)?).await,
            name @ ("respond" | "no_response") => {
                self.response.set(Some(if name == "respond" {
                    arguments::<Answer>(call)?.text
                } else {
                    String::new()
                }));
                Ok("The turn has ended.".to_owned().into())
            }
            _ => {
                let names: Vec<_> = self.specs().into_iter().map(|spec| spec.name).collect();
                bail!("there is no tool named {:?}. The tools are: {}", call.name, names.join(", "));
            }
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
    call.parse().map_err(anyhow::Error::msg)
}

/// Opening a pipe or a device could block the agent for ever.
fn require_regular(metadata: &std::fs::Metadata, name: &str) -> Result<()> {
    if metadata.is_dir() {
        bail!("{name} is a folder");
    }
    anyhow::ensure!(metadata.is_file(), "{name} is not a regular file");
    Ok(())
}
