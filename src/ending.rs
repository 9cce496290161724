//! How a command or a session ends.

use diagnostic::Report;
use store::{Event, Outcome};

pub mod status {
    pub const DONE: u8 = 0;
    pub const FAILED: u8 = 1;
    pub const BAD_USAGE: u8 = 2;
    pub const LIMIT: u8 = 3;
    pub const NEEDS_PERSON: u8 = 4;
    pub const EXEC_FAILED: u8 = 125;
    pub const INTERRUPTED: u8 = 130;
}

/// Marks an error as the fault of the command line or the config.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct BadUsage(pub anyhow::Error);

pub fn bad_usage(error: anyhow::Error) -> anyhow::Error {
    BadUsage(error).into()
}

/// The person has stopped a command that has no session to record that in.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// The error itself, to be shown.
pub fn unmarked(error: anyhow::Error) -> anyhow::Error {
    error.downcast().map_or_else(|error| error, |BadUsage(error)| error)
}

#[derive(Debug)]
pub enum Ending {
    Done,
    /// The program that `exec` ran ended by itself.
    Exited(u8),
    Limit(String),
    NeedsPerson,
    /// Only the sandbox ends. The session goes on in another.
    Paused,
    Interrupted,
    /// Another attempt of its race has passed the check.
    Outrun,
    /// With the status that this command gives its own failures.
    Failed(anyhow::Error, u8),
}

impl Ending {
    pub fn event(&self) -> Event {
        let outcome = match self {
            Self::Done | Self::Paused | Self::Exited(0) => Outcome::Done,
            Self::Exited(_) | Self::Failed(..) => Outcome::Failed,
            Self::Limit(_) => Outcome::Limit,
            Self::NeedsPerson => Outcome::NeedsPerson,
            Self::Interrupted | Self::Outrun => Outcome::Interrupted,
        };
        Event::Ended { outcome, exit_code: self.status(), reason: self.reason() }
    }

    pub fn reason(&self) -> Option<String> {
        Some(match self {
            Self::Done | Self::Paused | Self::Exited(_) => return None,
            Self::Limit(reason) => reason.clone(),
            Self::NeedsPerson => {
                "the agent has a question, and nobody is here. Answer it with `steading resume ANSWER`".into()
            }
            Self::Interrupted => "interrupted".into(),
            Self::Outrun => "another attempt has passed first".into(),
            Self::Failed(error, _) => Report::of(error).summary(),
        })
    }

    fn status(&self) -> u8 {
        match self {
            Self::Done | Self::Paused => status::DONE,
            Self::Exited(status) | Self::Failed(_, status) => *status,
            Self::Limit(_) => status::LIMIT,
            Self::NeedsPerson => status::NEEDS_PERSON,
            Self::Interrupted | Self::Outrun => status::INTERRUPTED,
        }
    }

    pub fn into_result(self) -> anyhow::Result<u8> {
        match self {
            Self::Failed(error, _) => Err(error),
            other => Ok(other.status()),
        }
    }
}
