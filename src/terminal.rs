//! The user's terminal as a device: its size, its modes, and lines typed into it.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use rustix::termios::{self, OptionalActions, Termios};
use wire::process::TerminalSize;

const FALLBACK_SIZE: TerminalSize = TerminalSize { rows: 24, columns: 80 };

pub fn size(terminal: impl AsFd) -> TerminalSize {
    let size = termios::tcgetwinsize(terminal).ok().filter(|size| size.ws_col > 0);
    size.map_or(FALLBACK_SIZE, |size| TerminalSize { rows: size.ws_row, columns: size.ws_col })
}

pub fn has_person() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// `None` at the end of the input.
pub async fn read_line() -> Option<String> {
    let line = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await;
    Some(line.ok()??.ok()?.trim().to_owned())
}

/// While it lives, every key goes to the program that is attached.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let usual = termios::tcgetattr(io::stdin())?;
        let mut raw = usual.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
