//! What somebody has asked for, and how far it has come. It is stored, so these shapes may only grow.

use std::fmt;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use store::Store;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub repository: String,
    /// Of its issue or pull request.
    pub number: u64,
    pub kind: Kind,
    pub id: u64,
    /// For a comment on a line: the first of its thread, and what it is about.
    pub thread: Option<(u64, String)>,
    pub author: String,
    pub text: String,
    pub asked: Timestamp,
    pub mode: Mode,
    pub tries: u32,
    /// Being stopped is none.
    pub failures: u32,
    pub session: Option<String>,
    pub target: Option<Target>,
    /// `None` while it is open.
    pub outcome: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Issue,
    Comment,
    ReviewComment,
    Review,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Implement,
    Fix,
    Review,
    Answer,
}

/// Where the work started, and where its changes go.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Target {
    pub title: String,
    pub start: String,
    pub is_issue: bool,
    /// `None` where nothing may be pushed.
    pub branch: Option<String>,
    /// That of the pull request to open. The branch may have one already.
    pub base: Option<String>,
}

impl Mode {
    pub fn changes_code(self) -> bool {
        matches!(self, Self::Implement | Self::Fix)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Kind {
    pub fn key(self, repository: &str, id: u64) -> String {
        format!("{repository} {self:?} {id}")
    }
}

impl Request {
    pub fn key(&self) -> String {
        self.kind.key(&self.repository, self.id)
    }

    pub fn place(&self) -> String {
        format!("{}#{}", self.repository, self.number)
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        store.save_request(&self.key(), self.outcome.is_none(), self)
    }
}
