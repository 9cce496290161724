//! A session while it runs.

use std::io::{self, IsTerminal};

use broker::model::Progress;
use store::{Event, Outcome, Record};

use super::panel::Panel;
use super::text::fitted;
use super::transcript::Transcript;
use super::{DIM, PLAIN, Page, columns, footer, is_capable, iterations};

/// For a pipe or a file, which has no width of its own.
const PIPE_COLUMNS: usize = 400;

pub struct Live {
    json: bool,
    /// Text streams in, and the last line shows the totals.
    is_animated: bool,
    /// `exec` keeps to warnings, since the output is the command's.
    is_quiet: bool,
    /// Its number in a race, whose attempts share the screen.
    attempt: Option<usize>,
    transcript: Transcript,
    line: Line,
    /// How much of the model's window is in use, in percent.
    context: u64,
    /// The text of the latest reply, where that was shown as it streamed.
    streamed: String,
}

#[derive(serde::Serialize)]
struct Numbered<'a> {
    #[serde(flatten)]
    record: &'a Record,
    #[serde(skip_serializing_if = "Option::is_none")]
    attempt: Option<usize>,
}

/// What the cursor's line holds.
#[derive(PartialEq)]
enum Line {
    Nothing,
    Status,
    /// Streamed text, with the white space at its end held back until more follows.
    Streamed {
        is_thinking: bool,
        held: String,
    },
}

impl Live {
    pub fn new(json: bool, is_quiet: bool) -> Self {
        let is_animated = !json && !is_quiet && is_capable(io::stderr());
        Self {
            json,
            is_animated,
            is_quiet,
            attempt: None,
            transcript: Transcript::excerpted(PIPE_COLUMNS),
            line: Line::Nothing,
            context: 0,
            streamed: String::new(),
        }
    }

    pub fn among_others(json: bool, attempt: usize) -> Self {
        Self { attempt: Some(attempt), ..Self::new(json, true) }
    }

    /// A program takes none, and a race gives its own.
    pub fn gives_advice(&self) -> bool {
        !self.json && self.attempt.is_none()
    }

    pub fn set_context(&mut self, percent: u64) {
        self.context = percent;
        footer::set(|panel| panel.gauges.context_percent = Some(percent));
    }

    /// A session goes on when its screen is gone: the log has everything.
    pub fn show(&mut self, record: &Record) {
        let event = &record.event;
        self.transcript.tally(event);
        if let Event::Reply { reply, .. } = event {
            self.streamed = reply.text();
        }
        if self.json {
            let _ = Page::result().json(&Numbered { record, attempt: self.attempt }).and_then(Page::show);
            // These are for the person, wherever the events go.
            if !matches!(event, Event::Notice { warning: true, .. } | Event::Question { .. }) {
                return;
            }
        }
        let mut page = self.fresh_line();
        if let Some(number) = self.attempt {
            return drop(iterations::render_in_race(number, event, &mut page).show());
        }
        if self.is_shown(event) {
            self.transcript.render(event, &mut page);
        }
        let doing = match event {
            Event::Message { .. } | Event::ToolResult(_) | Event::Retry { .. } | Event::Notice { .. } => {
                Some("waiting for the model")
            }
            Event::ToolCall(_) | Event::Aside { .. } => Some("running"),
            _ => None,
        };
        let in_footer = footer::set(|panel| {
            panel.doing = doing.unwrap_or(panel.doing);
            panel.follow(event);
        });
        if let Some(doing) = doing.filter(|_| self.is_animated && in_footer.is_none()) {
            let totals = if self.transcript.steps > 0 {
                format!(" · {} · {}% of the context", self.transcript.totals(), self.context)
            } else {
                String::new()
            };
            page.put(DIM, &fitted(&format!("{doing}{totals}"), columns() - 1));
            self.line = Line::Status;
        }
        let _ = page.show();
    }

    pub fn stream(&mut self, piece: &Progress) {
        let (text, is_thinking) = match piece {
            Progress::Text(text) if self.is_animated => (text, false),
            Progress::Thinking(text) if self.is_animated => (text, true),
            _ => return,
        };
        if footer::set(|panel| panel.stream(text, is_thinking)).is_some() {
            return footer::redraw_if_due();
        }
        let (mut page, text) = match &self.line {
            Line::Streamed { is_thinking: was, held } if *was == is_thinking => {
                (Page::progress(), format!("{held}{text}"))
            }
            _ if text.trim().is_empty() => return,
            _ => (self.fresh_line(), text.trim_start().to_owned()),
        };
        let (now, held) = text.split_at(text.trim_end().len());
        self.line = Line::Streamed { is_thinking, held: held.to_owned() };
        let _ = page.put(if is_thinking { DIM } else { PLAIN }, &now.replace("\r\n", "\n")).show();
    }

    /// The run's result, unless it has just been shown on the same screen.
    pub fn result(&mut self, text: &str) {
        let was_shown = !self.gives_advice()
            || self.is_animated
                && io::stdout().is_terminal()
                && text.trim_end().ends_with(self.streamed.trim())
                && !self.streamed.trim().is_empty();
        if !was_shown && !text.trim().is_empty() {
            let _ = self.fresh_line().show();
            let _ = match footer::exists() {
                true => Page::result().markdown(text).show(),
                false => Page::result().line(PLAIN, &text.trim().replace("\r\n", "\n")).show(),
            };
        }
    }

    /// A page for standard error that starts on an empty line.
    pub fn fresh_line(&mut self) -> Page {
        let mut page = Page::progress();
        footer::set(Panel::end_reply);
        match std::mem::replace(&mut self.line, Line::Nothing) {
            Line::Nothing => &mut page,
            Line::Status => page.erase_line(),
            Line::Streamed { .. } => page.line(PLAIN, ""),
        };
        if self.is_animated {
            self.transcript.columns = Some(columns());
        }
        page
    }

    fn is_shown(&self, event: &Event) -> bool {
        match event {
            Event::Notice { .. } | Event::Question { .. } => true,
            // A chat outlasts its sandboxes, and its gauges tell the rest.
            Event::Resumed { .. } | Event::Ended { .. } if footer::exists() => false,
            Event::Checkpoint { outputs, .. } if footer::exists() => !outputs.is_empty(),
            Event::Checkpoint { has_work, outputs, .. } => {
                *has_work || !outputs.is_empty() || self.transcript.steps > 0
            }
            // The asker shows it, when there is room.
            Event::Permission { .. } => false,
            Event::MachineLog { .. } => false,
            _ if self.is_quiet => false,
            // The person typed these, and the next is followed by a full report.
            Event::Message { .. } | Event::Answer { .. } | Event::Applied { .. } => false,
            Event::Ended { outcome: Outcome::Failed, .. } => false,
            // The last reply is the result.
            Event::Reply { reply, .. } => {
                !self.is_animated && (reply.calls().next().is_some() || reply.cut_off)
            }
            _ => true,
        }
    }
}
