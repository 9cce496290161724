//! Running one program in the guest.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// Chosen by the host, so that it can name a process before the guest has answered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Id(pub u64);

#[derive(Debug, Serialize, Deserialize)]
pub struct Command {
    pub id: Id,
    pub arguments: Vec<OsString>,
    pub terminal: Option<Terminal>,
}

/// A terminal for the program's input and output.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Terminal {
    pub size: TerminalSize,
    /// False when the user sent errors elsewhere, as with `2>file`.
    pub takes_errors: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
}

impl Exit {
    /// The status that a shell would report.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
        }
    }
}
