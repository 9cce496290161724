//! What passes between an agent's channels and its worker. Letters and posts are stored, so their shapes may only grow.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A chat's address is `terminal`, `routine:ID`, `SERVICE:dm:USER`, `telegram:group:ID[:TOPIC]` or
/// `discord:guild:ID:CHANNEL`. A post can also go to a webhook's URL.
pub const TERMINAL: &str = "terminal";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Letter {
    pub kind: Kind,
    pub text: String,
    pub from: Option<Sender>,
    pub time: Timestamp,
    /// Its id at its service.
    pub message: Option<String>,
    /// What it replies to.
    pub quote: Option<String>,
    /// In the workspace.
    pub files: Vec<String>,
    /// Once its turn has begun: the session, and the number of its latest event before.
    pub begun: Option<(String, i64)>,
    pub crashes: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Message,
    /// The agent reads it with the next one that wakes it.
    Note,
    Routine {
        id: String,
        to: Option<String>,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sender {
    pub name: String,
    pub is_owner: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Post {
    pub act: Act,
    /// In Markdown.
    pub text: String,
    /// Each is alone in a folder, which goes when it is sent.
    pub files: Vec<PathBuf>,
    /// Each label, and the command that pressing it gives.
    pub buttons: Vec<(String, String)>,
    pub reply_to: Option<String>,
    /// The key of the letter to which this is the last word.
    pub answers: Option<String>,
    pub failed: bool,
    /// The ids of those of its parts that have gone.
    pub sent: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Act {
    /// Steading's own word, or the agent's in the middle of a turn.
    #[default]
    Tell,
    /// The agent's at the end of one.
    Reply,
    /// With the text, to `reply_to`.
    React,
    /// Deletes the latest reply.
    Retract,
}

/// To the worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Look,
    Stop(String),
}

/// From the worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum News {
    Posted,
    Rescheduled,
    /// In a chat. `None` is nothing.
    Doing(String, Option<String>),
}

impl Post {
    pub fn of(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn failure(text: impl Into<String>) -> Self {
        Self { failed: true, ..Self::of(text) }
    }
}

pub fn service_of(chat: &str) -> &str {
    chat.split(':').next().unwrap_or_default()
}

pub fn is_group(chat: &str) -> bool {
    matches!(chat.split(':').nth(1), Some("group" | "guild"))
}

pub fn is_webhook(address: &str) -> bool {
    matches!(service_of(address), "http" | "https")
}

/// With `is_whole` unset, any start of one will do.
pub fn is_chat(address: &str, is_whole: bool) -> bool {
    let parts: Vec<_> = address.split(':').collect();
    let lengths = match parts[..] {
        [TERMINAL] => return true,
        ["telegram" | "discord"] => return !is_whole,
        ["telegram" | "discord", "dm", ..] => 3..=3,
        ["telegram", "group", ..] => 3..=4,
        ["discord", "guild", ..] => 4..=4,
        _ => return false,
    };
    let fits = lengths.contains(&parts.len()) || !is_whole && parts.len() < *lengths.end();
    fits && parts[2..].iter().all(|id| id.parse::<i64>().is_ok())
}
