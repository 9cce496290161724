//! Running one program in the guest.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// Chosen by the host, so that it can name a process before the guest has answered.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub u64);

/// The guest's argument that makes it an SFTP server.
pub const SFTP_COMMAND: &str = "sftp";
/// The one that joins its input and output to the port on loopback that follows.
pub const DIAL_COMMAND: &str = "dial";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Command {
    pub id: Id,
    pub arguments: Vec<OsString>,
    pub terminal: Option<Terminal>,
    /// Beside the sandbox's own.
    pub variables: Vec<(String, String)>,
    /// Folders that go before the others on its PATH.
    pub shims: Vec<OsString>,
    /// It starts there if that exists, and otherwise where all commands do.
    pub directory: Option<OsString>,
}

impl Command {
    pub fn title(&self) -> String {
        self.arguments.join(" ".as_ref()).to_string_lossy().into_owned()
    }
}

/// What goes on in a sandbox.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Census {
    pub jobs: Vec<Job>,
    /// The names of some of the programs that run.
    pub programs: Vec<String>,
    /// The processor time that all programs have had, in hundredths of a second.
    pub ticks: u64,
}

/// A program that was started with nobody attached.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    pub id: Id,
    pub title: String,
    /// In bytes.
    pub printed: u64,
    pub exit: Option<Exit>,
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
