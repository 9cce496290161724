//! The user's own commands around an agent's session and its calls. They run in the session's sandbox.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use broker::model::excerpt;
use sandbox::{Sandbox, command_of};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wire::Open;
use wire::conversation::{Call, PLUGIN_MARK, ToolResult, Tools};
use wire::process::Exit;

use crate::session::Session;

const TIMEOUT_SECONDS: u32 = 60;
const HEARD_BYTES: usize = 1 << 20;
const SHOWN_BYTES: usize = 8000;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hook {
    on: Moment,
    command: Line,
    /// Without any, it is for every tool.
    #[serde(default)]
    tools: Vec<Pattern>,
    timeout_seconds: Option<NonZeroU32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Moment {
    Start,
    BeforeTool,
    AfterTool,
    End,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, expecting = "expected a command line, or a list of a program and its arguments")]
enum Line {
    Shell(String),
    Words(Vec<String>),
}

/// A tool's name, or the start of a plugin's tools and `*`.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
struct Pattern(String);

pub struct Hooks {
    all: Vec<Hook>,
    session: String,
    directory: PathBuf,
}

impl TryFrom<String> for Pattern {
    type Error = String;

    /// A guard with a misspelt tool would guard nothing.
    fn try_from(text: String) -> Result<Self, String> {
        let start = text.strip_suffix('*').filter(|start| start.contains(PLUGIN_MARK)).unwrap_or(&text);
        if start.contains('*') || !Tools::default().has(&start.to_lowercase()) {
            return Err(format!("`{text}` is no tool; write one such as shell, notes__add or notes__*"));
        }
        Ok(Self(text.to_lowercase()))
    }
}

impl Pattern {
    fn fits(&self, tool: &str) -> bool {
        let tool = tool.to_lowercase();
        self.0.strip_suffix('*').map_or(self.0 == tool, |start| tool.starts_with(start))
    }
}

impl Hooks {
    pub fn new(all: Vec<Hook>, session: &str, directory: &Path) -> Self {
        Self { all, session: session.to_owned(), directory: directory.to_owned() }
    }

    pub fn has(&self, moment: Moment) -> bool {
        self.all.iter().any(|hook| hook.on == moment)
    }

    /// For a start or an end. What a hook prints goes to the log.
    pub async fn mark(
        &self,
        sandbox: &Sandbox,
        session: &Session<'_>,
        moment: Moment,
        facts: Value,
    ) -> Result<()> {
        for hook in self.all.iter().filter(|hook| hook.on == moment) {
            match self.run(hook, sandbox, facts.clone()).await {
                Ok(said) if said.is_empty() => {}
                Ok(said) => session.note(format!("a hook says: {said}"))?,
                Err(failure) => session.warn(format!("a hook failed: {failure}"))?,
            }
        }
        Ok(())
    }

    /// The call's result, if it is refused. A hook that fails in any way refuses.
    pub async fn before(&self, sandbox: &Sandbox, call: &Call) -> Option<ToolResult> {
        for hook in self.around(call, Moment::BeforeTool) {
            if let Err(reason) = self.run(hook, sandbox, facts_of(call)).await {
                // The tool has not failed, and so is not withdrawn for this.
                return Some(
                    call.result(Ok::<_, String>(format!("Not run: the user's hook refused it: {reason}"))),
                );
            }
        }
        None
    }

    /// Adds what the hooks say to the result.
    pub async fn after(&self, sandbox: &Sandbox, call: &Call, result: &mut ToolResult) {
        for hook in self.around(call, Moment::AfterTool) {
            let mut facts = facts_of(call);
            (facts["result"], facts["failed"]) = (json!(result.text), json!(result.failed));
            match self.run(hook, sandbox, facts).await {
                Ok(said) if said.is_empty() => {}
                Ok(said) => result.text += &format!("\n[The user's hook says: {said}]"),
                Err(failure) => result.text += &format!("\n[The user's hook failed: {failure}]"),
            }
        }
    }

    fn around(&self, call: &Call, moment: Moment) -> impl Iterator<Item = &Hook> {
        let is_for =
            |hook: &Hook| hook.tools.is_empty() || hook.tools.iter().any(|tool| tool.fits(&call.name));
        self.all.iter().filter(move |hook| hook.on == moment && is_for(hook))
    }

    /// Returns what it has printed, or that and why it has failed.
    async fn run(&self, hook: &Hook, sandbox: &Sandbox, mut facts: Value) -> Result<String, String> {
        (facts["event"], facts["session"]) = (json!(hook.on), json!(self.session));
        let mut command = match &hook.command {
            Line::Shell(line) => command_of(["/bin/sh", "-c", line]),
            Line::Words(words) => command_of(words),
        };
        command.directory = Some(self.directory.clone().into());
        let variables = [("STEADING_TOOL", &facts["tool"]), ("STEADING_PATH", &facts["arguments"]["path"])];
        let variables =
            variables.into_iter().filter_map(|(name, value)| Some((name.into(), value.as_str()?.into())));
        command.variables = variables.collect();

        let (process, input, mut said) = (command.id, format!("{facts}\n"), Vec::new());
        let hear = |_, bytes: &[u8]| {
            said.extend(bytes.iter().take(HEARD_BYTES - said.len()));
            Ok(())
        };
        let (seconds, mut input) =
            (hook.timeout_seconds.map_or(TIMEOUT_SECONDS, NonZeroU32::get), input.as_bytes());
        let ended = tokio::time::timeout(
            Duration::from_secs(seconds.into()),
            sandbox.run_fed(command, &mut input, hear),
        );
        let failure = match ended.await {
            Ok(Ok(Exit::Code(0))) => None,
            Ok(Ok(exit)) => Some(format!("exit code {}", exit.status())),
            Ok(Err(error)) => Some(error.to_string()),
            Err(_) => {
                let _ = sandbox.open(&Open::Signal { process, signal: libc::SIGKILL }).await;
                Some(format!("timed out after {seconds} s"))
            }
        };
        let said = excerpt(String::from_utf8_lossy(&said).trim(), SHOWN_BYTES);
        match failure {
            Some(failure) => Err(format!("{said} ({failure})").trim_start().to_owned()),
            None => Ok(said),
        }
    }
}

fn facts_of(call: &Call) -> Value {
    // As the tools read them, so that no spelling of the JSON shows a hook other arguments.
    json!({ "tool": call.name, "arguments": call.parse::<Value>().unwrap_or_else(|_| json!({})) })
}
