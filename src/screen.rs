//! What the user sees. Results go to standard output and progress to standard error, and no text
//! reaches either without passing [`text::visible`].

pub mod footer;
mod iterations;
mod live;
mod markdown;
pub mod outlet;
pub mod panel;
pub mod patch;
pub mod row;
pub mod table;
pub mod text;
pub mod transcript;

use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use diagnostic::Report;
use serde::Serialize;

pub use self::live::Live;
use self::row::Row;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const RED: Style = AnsiColor::Red.on_default();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();
pub const CYAN: Style = AnsiColor::Cyan.on_default();

/// Whoever read our output has had enough, as `head` does. That is no failure.
#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
pub struct ReaderGone;

/// Text on its way to one of the two outputs.
pub struct Page {
    text: String,
    is_result: bool,
    is_coloured: bool,
}

impl Page {
    pub fn result() -> Self {
        Self { text: String::new(), is_result: true, is_coloured: is_coloured(io::stdout()) }
    }

    pub fn progress() -> Self {
        Self { text: String::new(), is_result: false, is_coloured: is_coloured(io::stderr()) }
    }

    /// For text that goes elsewhere.
    pub fn plain() -> Self {
        Self { text: String::new(), is_result: true, is_coloured: false }
    }

    pub fn into_text(self) -> String {
        self.text
    }

    pub fn put(&mut self, style: Style, text: &str) -> &mut Self {
        let style = if self.is_coloured { style } else { PLAIN };
        self.text += &format!("{style}{}{style:#}", text::visible(text));
        self
    }

    pub fn line(&mut self, style: Style, text: &str) -> &mut Self {
        self.put(style, text).text.push('\n');
        self
    }

    pub fn rows(&mut self, rows: &[Row]) -> &mut Self {
        for row in rows {
            row.spans().iter().fold(&mut *self, |page, (style, text)| page.put(*style, text)).text.push('\n');
        }
        self
    }

    pub fn markdown(&mut self, text: &str) -> &mut Self {
        self.rows(&markdown::render(text, columns() - 1))
    }

    /// Further lines of `text` are indented, so that none can pose as a message of its own.
    pub fn labelled(&mut self, style: Style, label: &str, text: &str) -> &mut Self {
        let indent = format!("\n{}", " ".repeat(label.chars().count() + 1));
        self.put(style, label).put(PLAIN, " ").line(PLAIN, &text.trim_end().replace('\n', &indent))
    }

    /// Also ends any style that an attached program left on, such as hidden text.
    pub fn erase_line(&mut self) -> &mut Self {
        self.text += "\r\x1b[0m\x1b[K";
        self
    }

    /// Ends the modes that a program which goes on elsewhere has left on.
    pub fn leave_program(&mut self, has_own_screen: bool) -> &mut Self {
        self.text += if has_own_screen { "\x1b[?1049l" } else { "" };
        self.text += "\x1b[0m\x1b[?25h\x1b[?1l\x1b>\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\n";
        self
    }

    pub fn ring(&mut self) -> &mut Self {
        self.text.push('\x07');
        self
    }

    pub fn note(&mut self, text: &str) -> &mut Self {
        self.labelled(CYAN.bold(), "note:", text)
    }

    pub fn warning(&mut self, text: &str) -> &mut Self {
        self.labelled(YELLOW.bold(), "warning:", text)
    }

    pub fn json(&mut self, value: &impl Serialize) -> Result<&mut Self> {
        self.text += &text::escaped_json(&serde_json::to_string(value)?);
        self.text.push('\n');
        Ok(self)
    }

    /// Progress that cannot be shown is no reason to stop working.
    pub fn show(&mut self) -> Result<()> {
        let text = std::mem::take(&mut self.text);
        if self.is_result {
            return write_result(text.as_bytes());
        }
        let _ = footer::above(|| io::stderr().write_all(text.as_bytes()));
        Ok(())
    }
}

/// Bytes as they are, for a file or another program.
pub fn write_result(bytes: &[u8]) -> Result<()> {
    let mut output = io::stdout().lock();
    match footer::above(|| output.write_all(bytes).and_then(|()| output.flush())) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        written => Ok(written?),
    }
}

pub fn report(error: &anyhow::Error) {
    let _ = explain(Page::progress().labelled(RED.bold(), "error:", &Report::of(error).what), error).show();
}

/// The causes and the hint.
pub fn explain<'a>(page: &'a mut Page, error: &anyhow::Error) -> &'a mut Page {
    let Report { causes, hint, .. } = Report::of(error);
    for cause in causes {
        page.labelled(BOLD, "  cause:", &cause);
    }
    if let Some(hint) = hint {
        page.labelled(CYAN.bold(), "  hint:", &hint);
    }
    page
}

/// A command as the person would type it here.
pub fn typed(command: &str) -> String {
    format!("`{}{command}`", if footer::exists() { "/" } else { "steading " })
}

/// Of the terminal that shows progress.
pub fn columns() -> usize {
    crate::terminal::size(io::stderr()).columns.into()
}

pub fn is_capable(output: impl IsTerminal) -> bool {
    output.is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

fn is_coloured(output: impl IsTerminal) -> bool {
    is_capable(output) && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}
