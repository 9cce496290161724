//! Lists and counts of sessions.

use anyhow::Result;
use rusqlite::params;
use serde::Deserialize;

use crate::lineage::IS_LOOP;
use crate::{Session, Store, Work, name, session};

/// Which sessions to list.
#[derive(Debug, Default)]
pub struct Filter<'a> {
    pub project: Option<&'a str>,
    pub id_prefix: Option<&'a str>,
    pub work: Option<Work>,
    pub within: Option<&'a str>,
    /// Part of the id, the title or the project, in any case.
    pub text: Option<&'a str>,
    pub before: Option<&'a Session>,
    /// With one, named sandboxes themselves are left out.
    pub sort: Option<Sort>,
    pub limit: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sort {
    All,
    /// Or crashed: only its lock tells which.
    Running,
    Unapplied,
    /// It has ended with a question.
    Asking,
    Loops,
    Racing,
}

/// How much the log holds.
pub struct Totals {
    pub events: i64,
    pub requests: i64,
    pub denied_requests: i64,
}

impl Store {
    /// Newest first.
    pub fn sessions(&self, filter: &Filter<'_>) -> Result<Vec<Session>> {
        // With OR, SQLite would use no index.
        let conditions = [
            (filter.project.is_some(), "project = ?1"),
            (filter.id_prefix.is_some(), "id >= ?2 AND id < ?2 || char(1114111)"),
            (filter.work.is_some(), "work = ?3"),
            (filter.within.is_some(), "within = ?4"),
            (filter.text.is_some(), "instr(lower(concat_ws(' ', id, title, project)), lower(?5))"),
            (filter.before.is_some(), "number < ?6"),
            (filter.sort.is_some(), "within IS NOT id"),
            (true, &filter.sort.unwrap_or(Sort::All).condition()),
        ];
        let conditions: Vec<_> = conditions.iter().filter(|(holds, _)| *holds).map(|(_, sql)| *sql).collect();
        let sql = format!(
            "SELECT * FROM sessions WHERE {} ORDER BY number DESC LIMIT coalesce(?7, -1)",
            conditions.join(" AND ")
        );
        let (work, before) = (filter.work.map(name).transpose()?, filter.before.map(|later| later.number));
        let values =
            params![filter.project, filter.id_prefix, work, filter.within, filter.text, before, filter.limit];
        self.rows(&sql, values, session)
    }

    /// One session for each outcome, with how many have it, and then each that has none.
    pub fn census(&self) -> Result<Vec<(Session, i64)>> {
        let sql = "SELECT *, count(*) AS count FROM sessions WHERE within IS NOT id GROUP BY outcome, iif(outcome ISNULL, id, '')";
        self.rows(sql, [], |row| Ok((session(row)?, row.get("count")?)))
    }

    pub fn totals(&self) -> Result<Totals> {
        let count = |sql: &str| anyhow::Ok(self.rows(sql, [], |row| row.get(0))?.pop().unwrap_or(0));
        // Nothing is ever removed, so the last row's number is the count.
        Ok(Totals {
            events: count("SELECT coalesce(max(rowid), 0) FROM events")?,
            requests: count("SELECT coalesce(max(number), 0) FROM requests")?,
            denied_requests: count(&format!(
                "SELECT count(*) FROM requests INDEXED BY denied_requests WHERE {}",
                crate::audit::IS_DENIED
            ))?,
        })
    }

    /// Of all the sessions in a named sandbox.
    pub fn cost_within(&self, sandbox: &str) -> Result<Option<f64>> {
        Ok(self
            .rows("SELECT sum(cost) FROM sessions WHERE within = ?", [sandbox], |row| row.get(0))?
            .pop()
            .flatten())
    }
}

impl Sort {
    fn condition(self) -> String {
        let loops = format!("SELECT session FROM events INDEXED BY loop_events WHERE {IS_LOOP}");
        match self {
            Self::All => "true".into(),
            Self::Running => "outcome ISNULL".into(),
            Self::Unapplied => "work = 'unapplied'".into(),
            Self::Asking => "outcome = 'needs_person'".into(),
            Self::Loops => format!("number IN ({loops})"),
            Self::Racing => format!("number IN ({loops} AND event ->> '$.order.race' NOTNULL)"),
        }
    }
}
