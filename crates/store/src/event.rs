//! What can happen in a session. These shapes are stored, so they may only grow.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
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
        /// The flags that a later `resume` starts from.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        flags: Option<Value>,
    },
    /// It has a sandbox again.
    Resumed {
        sandbox: String,
        model: String,
        flags: Value,
    },
    /// A named sandbox has started, on this back end.
    Up {
        sandbox: String,
    },
    /// What the detached program with this number has printed.
    Printed {
        job: u64,
        text: String,
    },
    /// It goes on from a copy of that session.
    Forked {
        from: String,
    },
    /// The conversation and the files are as they were just before the event with the number `to`.
    Rewound {
        to: i64,
        /// Zero where an earlier rewind is taken back.
        turns: usize,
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
    /// Said to the model by the person. It opens a turn, unless it came during one.
    Message {
        text: String,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        steers: bool,
    },
    /// Said to the model by the agent.
    Nudge {
        text: String,
    },
    Plan {
        text: String,
    },
    PlanAccepted,
    Pinned {
        path: String,
        is_open: bool,
    },
    /// The transcript is now this one. The events before it are still the whole story.
    Compacted {
        tokens_before: u64,
        tokens_after: u64,
        summary: Option<String>,
        transcript: Value,
    },
    /// The compaction with this number no longer counts.
    Uncompacted {
        compaction: i64,
    },
    /// What happened in the subagent of the call with this id, or in writing a summary.
    Aside {
        of: String,
        event: Box<Event>,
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
    /// A loop starts, or goes on.
    Loop {
        order: Value,
        plan: Option<String>,
        check: Option<String>,
        /// The first of them.
        protected: Vec<String>,
        protected_count: usize,
        /// Iterations and time count from here.
        is_renewed: bool,
        /// The person has had a word with the agent.
        is_steered: bool,
        /// Names what the workspace holds.
        state: String,
    },
    Iteration {
        number: u32,
        /// It starts a new conversation.
        is_fresh: bool,
    },
    IterationEnded(Iteration),
    Check {
        passed: bool,
        output: String,
    },
    Waiting {
        reason: String,
        until: Timestamp,
    },
    /// Another attempt has won its race.
    SetAside,
    /// The workspace's changes are now kept on the host.
    Checkpoint {
        files: usize,
        commits: usize,
        has_work: bool,
        outputs: Vec<String>,
        /// Some of the ignored files that the sandbox made, which are not kept.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        left_out: Vec<String>,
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

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Iteration {
    pub number: u32,
    pub state: String,
    /// The workspace has never been in that state before.
    pub has_progress: bool,
    /// All that differ from the project's.
    pub files: usize,
    pub tasks: usize,
    pub open_tasks: usize,
    /// Its text, where that has changed.
    pub plan: Option<String>,
    /// Where the agent's steps are not in the log, or the reply is to be passed on.
    pub reply: Option<String>,
    pub failure: Option<String>,
    pub was_denied: bool,
    pub tokens: u64,
    pub total_cost: Option<f64>,
    pub milliseconds: u64,
    pub ended: Timestamp,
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
    /// They are kept, but count only where the session is named.
    SetAside,
    /// They are a named sandbox's, which goes on.
    Lasting,
}

impl Event {
    /// What the event makes of the session's changes.
    pub fn work(&self) -> Option<Work> {
        match self {
            Self::Checkpoint { has_work: true, .. } | Self::Undone => Some(Work::Unapplied),
            Self::Checkpoint { .. } => Some(Work::Unchanged),
            Self::Resumed { .. } => Some(Work::Unknown),
            Self::Applied { .. } => Some(Work::Applied),
            Self::SetAside => Some(Work::SetAside),
            Self::Discarded => Some(Work::Discarded),
            _ => None,
        }
    }
}
