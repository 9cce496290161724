//! What can happen in a session. These shapes are stored, so they may only grow.

use serde::{Deserialize, Serialize};
use wire::conversation::{Call, Preamble, Reply, ToolResult, Usage};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    Started {
        session: String,
        project: String,
        sandbox: String,
        model: Option<String>,
        in_place: bool,
    },
    /// What `exec` ran.
    Command {
        arguments: Vec<String>,
    },
    /// Something that the user should know.
    Notice {
        text: String,
        warning: bool,
    },
    Preamble(Preamble),
    /// Said to the model.
    Message {
        text: String,
    },
    Reply {
        #[serde(flatten)]
        reply: Reply,
        usage: Usage,
        /// In dollars, where the model's price is known.
        cost: Option<f64>,
    },
    Retry {
        reason: String,
        wait_seconds: f64,
    },
    /// Recorded before the call runs.
    ToolCall(Call),
    ToolResult(ToolResult),
    Question {
        text: String,
    },
    Answer {
        text: String,
    },
    /// The gate wants the person's word on a request. The answer shows in the audit log.
    Permission {
        request: String,
        meaning: String,
    },
    /// The end of a virtual machine's console, or of its VMM's log.
    MachineLog {
        source: String,
        text: String,
    },
    /// The workspace's changes are now kept on the host.
    Checkpoint {
        files: usize,
        commits: usize,
        has_work: bool,
        outputs: Vec<String>,
    },
    Ended {
        outcome: Outcome,
        exit_code: u8,
        reason: Option<String>,
    },
    Applied {
        files: usize,
        commits: usize,
    },
    Undone,
    /// The user had unapplied work removed.
    Discarded,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Done,
    Failed,
    Limit,
    NeedsPerson,
    Interrupted,
}

/// What became of a session's changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// No checkpoint has been taken yet.
    Unknown,
    Unchanged,
    Unapplied,
    Applied,
    Discarded,
}

impl Event {
    /// What the event makes of the session's changes.
    pub fn work(&self) -> Option<Work> {
        match self {
            Self::Checkpoint { has_work: true, .. } | Self::Undone => Some(Work::Unapplied),
            Self::Checkpoint { .. } => Some(Work::Unchanged),
            Self::Applied { .. } => Some(Work::Applied),
            Self::Discarded => Some(Work::Discarded),
            _ => None,
        }
    }
}
