//! Every request that a sandbox made, and what the gate decided.

use anyhow::{Context, Result};
use jiff::Timestamp;
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use crate::{Session, Store, explained};

/// The condition of the index `denied_requests`. In a JSON string, these quotes would be escaped.
pub(crate) const IS_DENIED: &str = r#"instr(request, '"decision":"denied"')"#;

/// As the sandbox sent it, so it can hold a placeholder but never a secret.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub method: String,
    pub url: String,
    pub host: String,
    pub kind: Kind,
    pub decision: Decision,
    /// The rule that allowed it, or why it was denied.
    pub reason: String,
    /// The command that lifts a denial.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    /// The names of the secrets that were added.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    /// More of what it did, such as the refs of a push.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Read,
    /// It may have changed something outside.
    Write,
    Model,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Allowed,
    Denied,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Completion {
    pub status: Option<u16>,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub milliseconds: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cost: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Entry {
    #[serde(skip)]
    pub number: i64,
    pub time: Timestamp,
    #[serde(flatten)]
    pub request: Request,
    /// `None` while it is under way, for a denial, and after a crash.
    #[serde(flatten)]
    pub completion: Option<Completion>,
}

impl Store {
    /// Returns the entry's number.
    pub fn audit(&self, session: &Session, request: &Request) -> Result<i64> {
        let values =
            params![session.number, Timestamp::now().as_millisecond(), serde_json::to_string(request)?];
        self.execute("INSERT INTO requests (session, time, request) VALUES (?, ?, ?)", values)?;
        Ok(self.connection.last_insert_rowid())
    }

    pub fn amend(&self, number: i64, request: &Request) -> Result<()> {
        self.execute(
            "UPDATE requests SET request = ? WHERE number = ?",
            params![serde_json::to_string(request)?, number],
        )
        .map(drop)
    }

    pub fn complete(&self, number: i64, completion: &Completion) -> Result<()> {
        let values = params![serde_json::to_string(completion)?, number];
        self.execute("UPDATE requests SET completion = ? WHERE number = ?", values).map(drop)
    }

    /// Passes each entry after number `after` to `visit`, in order, for as long as it returns true.
    pub fn read_audit(
        &self,
        session: &Session,
        after: i64,
        mut visit: impl FnMut(Entry) -> Result<bool>,
    ) -> Result<()> {
        let sql = "SELECT number, time, request, completion FROM requests WHERE session = ? AND number > ? ORDER BY number";
        let mut query = self.connection.prepare_cached(sql)?;
        let mut rows = query.query([session.number, after])?;
        while let Some(row) = explained(rows.next())? {
            if !visit(entry(row)?)? {
                break;
            }
        }
        Ok(())
    }

    /// The latest entries before number `before`, newest first.
    pub fn latest_requests(
        &self,
        session: &Session,
        before: i64,
        most: u32,
        only_denied: bool,
    ) -> Result<Vec<Entry>> {
        let (index, condition) =
            if only_denied { ("INDEXED BY denied_requests", IS_DENIED) } else { ("", "true") };
        let sql = format!(
            "SELECT number, time, request, completion FROM requests {index}
             WHERE session = ? AND number < ? AND {condition} ORDER BY number DESC LIMIT ?"
        );
        self.rows(&sql, params![session.number, before, most], |row| Ok(entry(row)))?.into_iter().collect()
    }
}

fn entry(row: &Row<'_>) -> Result<Entry> {
    let request = serde_json::from_str(row.get_ref(2)?.as_str()?).context("the audit log is damaged")?;
    let completion = row.get_ref(3)?.as_str_or_null()?.map(serde_json::from_str).transpose()?;
    Ok(Entry { number: row.get(0)?, time: Timestamp::from_millisecond(row.get(1)?)?, request, completion })
}
