//! Events as text, the same while they happen and in `log`.

use serde_json::Value;
use store::Event;
use wire::conversation::{Call, Content, ToolResult};

use super::text::{counted, dollars, fitted, uncoloured};
use super::{BOLD, CYAN, DIM, GREEN, PLAIN, Page, RED, YELLOW, footer, iterations, patch};

const EXCERPT_LINES: usize = 8;
const CHANGE_LINES: usize = 20;

#[derive(Default)]
pub struct Transcript {
    /// With a width, results are cut to a few lines that fit it.
    pub columns: Option<usize>,
    pub steps: usize,
    tokens: u64,
    cost: Option<f64>,
    /// The calls whose result is of no interest unless it is an error.
    quiet_calls: Vec<String>,
    /// The ids of the calls of subagents, in order.
    helpers: Vec<String>,
}

impl Transcript {
    pub fn excerpted(columns: usize) -> Self {
        Self { columns: Some(columns), ..Self::default() }
    }

    /// Counts an event, whether it is shown or not.
    pub fn tally(&mut self, event: &Event) {
        let (event, is_aside) =
            if let Event::Aside { event, .. } = event { (&**event, true) } else { (event, false) };
        if let Event::Reply { usage, cost, .. } = event {
            self.steps += usize::from(!is_aside);
            self.tokens = self.tokens.saturating_add(usage.total());
            self.cost = cost.map(|cost| cost + self.cost.unwrap_or(0.0)).or(self.cost);
            self.quiet_calls.retain(|_| is_aside);
        }
    }

    pub fn totals(&self) -> String {
        let tokens = match self.tokens {
            0..10_000 => self.tokens.to_string(),
            10_000..10_000_000 => format!("{}k", self.tokens / 1000),
            _ => format!("{}M", self.tokens / 1_000_000),
        };
        format!(
            "{} · {tokens} tokens · {}",
            counted(self.steps, "step"),
            self.cost.map_or("price unknown".into(), dollars)
        )
    }

    pub fn render(&mut self, event: &Event, page: &mut Page) {
        match event {
            Event::Started { session, sandbox, model, in_place, .. } => {
                let parts = [Some(sandbox.as_str()), in_place.then_some("in place"), model.as_deref()];
                page.line(
                    DIM,
                    &format!(
                        "session {session} · {}",
                        parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
                    ),
                )
            }
            Event::Command { arguments } => page.labelled(CYAN.bold(), "$", &arguments.join(" ")),
            Event::Notice { text, warning: true } => page.warning(text),
            Event::Notice { text, warning: false } => page.note(text),
            Event::Preamble(_) => page,
            Event::MachineLog { source, text } => page.labelled(DIM, &format!("{source}:"), text),
            Event::Resumed { sandbox, model, .. } => {
                page.line(DIM, &format!("resumed · {sandbox} · {model}"))
            }
            Event::Up { sandbox } => page.line(DIM, &format!("up · {sandbox}")),
            Event::Loop { .. } | Event::Iteration { .. } | Event::Waiting { .. } | Event::SetAside => {
                iterations::render(event, page)
            }
            Event::IterationEnded(ended) => {
                let reply = self.excerpt(ended.reply.as_deref().unwrap_or_default(), EXCERPT_LINES);
                iterations::render(event, reply.iter().fold(page, |page, line| page.line(PLAIN, line)))
            }
            Event::Check { passed, output } => {
                let output =
                    self.excerpt(if *passed && self.columns.is_some() { "" } else { output }, EXCERPT_LINES);
                output
                    .iter()
                    .fold(iterations::render(event, page), |page, line| page.put(DIM, "  │ ").line(DIM, line))
            }
            Event::Printed { job: 0, text } => {
                uncoloured(text).lines().fold(page, |page, line| page.put(DIM, "│ ").line(PLAIN, line))
            }
            Event::Printed { job, text } => uncoloured(text)
                .lines()
                .fold(page, |page, line| page.put(DIM, &format!("{job} │ ")).line(PLAIN, line)),
            Event::Forked { from } => page.line(YELLOW, &format!("forked from session {from}")),
            Event::Rewound { turns: 0, .. } => page.line(YELLOW, "the rewind was undone"),
            Event::Rewound { turns, .. } => {
                page.line(YELLOW, &format!("went back {}", counted(*turns, "turn")))
            }
            Event::Nudge { text } => page.labelled(DIM, "nudge:", text),
            Event::Plan { text } if footer::exists() => {
                page.line(CYAN.bold(), "plan:").markdown(text).line(PLAIN, "")
            }
            Event::Plan { text } => page.labelled(CYAN.bold(), "plan:", text),
            Event::PlanAccepted => page.line(GREEN, "the plan is accepted"),
            Event::Pinned { .. } => page,
            Event::Compacted { tokens_before, tokens_after, summary, .. } => {
                page.line(
                    YELLOW,
                    &format!(
                        "compacted the conversation from about {tokens_before} tokens to {tokens_after}"
                    ),
                );
                summary
                    .iter()
                    .filter(|_| self.columns.is_none())
                    .fold(page, |page, summary| page.labelled(DIM, "summary:", summary))
            }
            Event::Uncompacted { .. } => page.line(YELLOW, "the compaction was undone"),
            Event::Aside { of, event } => match &**event {
                Event::ToolCall(call) => self.call(call, page.put(DIM, &format!("  {} ", self.helper(of)))),
                Event::ToolResult(result) if self.columns.is_none() => self.result(result, page),
                _ => page,
            },
            Event::Message { text, .. } | Event::Answer { text } => page.labelled(BOLD, ">", text),
            Event::Reply { reply, .. } => {
                reply.blocks.iter().fold(page, |page, block| match &block.content {
                    Content::Text { text } if !text.trim().is_empty() => page.line(PLAIN, text.trim()),
                    Content::Thinking { text } if !text.trim().is_empty() && self.columns.is_none() => {
                        page.line(DIM, text.trim())
                    }
                    _ => page,
                })
            }
            Event::Retry { reason, wait_seconds } => {
                page.labelled(YELLOW.bold(), &format!("retrying in {wait_seconds:.1} s:"), reason)
            }
            Event::ToolCall(call) => self.call(call, page),
            Event::ToolResult(result) => self.result(result, page),
            Event::Question { text } => page.labelled(YELLOW.bold(), "question:", text),
            Event::Permission { request, meaning } => {
                page.labelled(YELLOW.bold(), "asked:", &format!("{request} ({meaning})"))
            }
            Event::Checkpoint { files, commits, has_work, outputs, .. } => {
                for output in outputs {
                    page.labelled(GREEN.bold(), "output:", output);
                }
                page.line(if *has_work { BOLD } else { DIM }, &changed(*files, *commits, *has_work))
            }
            Event::Ended { reason, exit_code, .. } => {
                if let Some(reason) = reason {
                    page.labelled(YELLOW.bold(), "stopped:", reason);
                }
                page.line(DIM, &if self.steps > 0 { self.totals() } else { format!("exit code {exit_code}") })
            }
            Event::Applied { files, commits } => {
                page.line(GREEN, &format!("applied: {}", changed(*files, *commits, true)))
            }
            Event::Undone => page.line(YELLOW, "the apply was undone"),
            Event::Discarded => page.line(YELLOW, "the changes were discarded"),
        };
    }

    fn helper(&self, id: &str) -> String {
        format!("#{}", self.helpers.iter().rposition(|helper| helper == id).map_or(0, |place| place + 1))
    }

    fn call<'a>(&mut self, call: &Call, page: &'a mut Page) -> &'a mut Page {
        let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
        if matches!(
            call.name.as_str(),
            "read" | "ask" | "web_fetch" | "open" | "plan" | "skill" | "respond" | "no_response"
        ) && self.columns.is_some()
        {
            self.quiet_calls.push(call.id.clone());
        }
        match (
            call.name.as_str(),
            arguments["command"].as_str(),
            ["path", "url", "query", "name"].iter().find_map(|key| arguments[key].as_str()),
        ) {
            ("ask", ..) if arguments["question"].is_string() => page,
            ("plan", ..) if arguments["plan"].is_string() => page,
            ("respond" | "no_response", ..) if self.columns.is_some() => page,
            ("subagent", ..) if let Some(task) = arguments["task"].as_str() => {
                self.helpers.push(call.id.clone());
                page.labelled(
                    CYAN.bold(),
                    &format!("subagent {}", self.helper(&call.id)),
                    &self.excerpt(task, EXCERPT_LINES).join("\n"),
                )
            }
            ("shell", Some(command), _) => {
                page.labelled(CYAN.bold(), "$", &self.excerpt(command, EXCERPT_LINES).join("\n"))
            }
            (
                name @ ("read" | "write" | "edit" | "web_fetch" | "web_search" | "open" | "close" | "skill"),
                _,
                Some(path),
            ) => self.change(&arguments, page.labelled(CYAN.bold(), name, path)),
            (name, ..) => page.labelled(
                CYAN.bold(),
                &fitted(name, 40),
                &self.excerpt(&call.arguments, EXCERPT_LINES).join("\n"),
            ),
        }
    }

    /// What a call of `write` or `edit` puts in a file.
    fn change<'a>(&self, arguments: &Value, page: &'a mut Page) -> &'a mut Page {
        let text = |names: &[&str]| {
            let mut fields = arguments.as_object().into_iter().flatten();
            let found = fields.find(|(key, _)| names.iter().any(|name| key.starts_with(name)));
            found.and_then(|(_, value)| value.as_str()).unwrap_or_default()
        };
        let hunk = patch::of_replacement(text(&["old"]), text(&["new", "content"]));
        let shown = self.excerpt(&hunk, CHANGE_LINES).join("\n");
        patch::coloured(&shown).fold(page, |page, (style, line)| {
            page.put(PLAIN, "  ").line(if line.starts_with(['+', '-']) { style } else { DIM }, line)
        })
    }

    fn result<'a>(&self, result: &ToolResult, page: &'a mut Page) -> &'a mut Page {
        if !result.failed && self.quiet_calls.contains(&result.call_id) {
            return page;
        }
        let text = uncoloured(&result.text);
        let text = text.strip_suffix("[exit code 0]").filter(|rest| !rest.is_empty()).unwrap_or(&text);
        self.excerpt(text, EXCERPT_LINES)
            .iter()
            .fold(page, |page, line| page.put(DIM, "  │ ").line(if result.failed { RED } else { DIM }, line))
    }

    /// The start says what began, and the end how it went.
    fn excerpt(&self, text: &str, most: usize) -> Vec<String> {
        let mut lines: Vec<String> = text.trim_end().lines().map(str::to_owned).collect();
        let Some(columns) = self.columns else { return lines };
        let room = columns.saturating_sub(5).max(20);
        let is_folded = lines.len() > most + 1;
        if is_folded || lines.iter().any(|line| line.len() > room) {
            footer::set(|panel| panel.folded = Some(text.to_owned()));
        }
        if is_folded {
            let (hidden, key) =
                (most / 4..lines.len() - (most - most / 4), if footer::exists() { " (Ctrl-O)" } else { "" });
            lines.splice(hidden.clone(), [format!("… {} more lines{key}", hidden.len())]);
        }
        lines.iter().map(|line| fitted(line, room)).collect()
    }
}

pub fn changed(files: usize, commits: usize, has_work: bool) -> String {
    match (has_work, commits) {
        (false, _) => "no changes".to_owned(),
        (true, 0) => format!("{} changed", counted(files, "file")),
        (true, _) => format!("{} changed, {}", counted(files, "file"), counted(commits, "commit")),
    }
}
