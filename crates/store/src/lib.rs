//! The event log: the truth about every session. Many processes may use it at once.

mod accounts;
pub mod audit;
mod bookmarks;
mod event;
mod grants;
mod lineage;
mod listing;
mod mail;
mod quirks;
mod sayings;
mod watching;

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use diagnostic::{Advise, FULL_DISK_HINT, problem};
use jiff::Timestamp;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, Params, Row, params};
use rusqlite_migration::{M, Migrations};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::accounts::{DailySpending, Spending};
pub use crate::event::{Event, Iteration, Outcome, Work};
pub use crate::grants::{Answer, Effect, Grant, OpenQuestion, Question, Scope};
pub use crate::listing::{Filter, Sort, Totals};
pub use crate::mail::Mailbox;
pub use crate::sayings::{Saying, Sight, Window};

/// Only ever add to the end.
const MIGRATIONS: &[M<'_>] = &[
    M::up(include_str!("migrations/1.sql")),
    M::up(include_str!("migrations/2.sql")),
    M::up(include_str!("migrations/3.sql")),
    M::up(include_str!("migrations/4.sql")),
    M::up(include_str!("migrations/5.sql")),
    M::up(include_str!("migrations/6.sql")),
    M::up(include_str!("migrations/7.sql")),
];
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

/// A commit reaches the kernel at once, which survives a kill; [`Store::sync`] takes it to the disk.
/// Every start reads the write-ahead log, so that is kept short.
const SETTINGS: &str = "
    PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 250;
    PRAGMA journal_size_limit = 2000000;
    PRAGMA cache_size = -512;
    PRAGMA foreign_keys = ON;
";

pub struct Store {
    connection: Connection,
}

#[derive(Debug, Clone, Serialize)]
pub struct Session {
    #[serde(skip)]
    number: i64,
    pub id: String,
    pub folder: String,
    pub project: String,
    /// The task or the command.
    pub title: String,
    pub started: Timestamp,
    /// `None` while it runs, and after a crash.
    pub outcome: Option<Outcome>,
    pub work: Work,
    pub cost: Option<f64>,
    /// The id of the named sandbox that it runs in, which is its own if it is that sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub within: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Record {
    pub sequence: i64,
    pub time: Timestamp,
    #[serde(flatten)]
    pub event: Event,
}

impl Store {
    pub fn open(file: &Path) -> Result<Self> {
        let opened =
            Self::connect(file).with_context(|| format!("could not open the log, {}", file.display()));
        opened.map(|connection| Self { connection })
    }

    fn connect(file: &Path) -> Result<Connection> {
        // SQLite gives its side files the same permissions.
        if !file.exists() {
            std::fs::File::options().append(true).create(true).mode(0o600).open(file)?;
        }
        let mut connection = explained(Connection::open(file))?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        // That checkpoint would cost every short command two syncs.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        let version: u32 = explained(connection.pragma_query_value(None, "user_version", |row| row.get(0)))?;
        if version as usize > MIGRATIONS.len() {
            return Err(problem("a newer steading has written it", "upgrade steading"));
        }
        if (version as usize) < MIGRATIONS.len() {
            // SQLite does not wait for a change of journal mode, so first runs take turns here.
            let turn = std::fs::File::create(file.with_extension("lock"))?;
            turn.lock()?;
            if version == 0 {
                explained(connection.execute_batch("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;"))?;
            }
            Migrations::from_slice(MIGRATIONS).to_latest(&mut connection)?;
        }
        explained(connection.execute_batch(SETTINGS))?;
        connection.set_prepared_statement_cache_capacity(32);
        Ok(connection)
    }

    pub fn create(&self, id: &str, folder: &str, project: &str, title: &str) -> Result<Session> {
        let sql = "INSERT INTO sessions (id, folder, project, title, started, work) VALUES (?, ?, ?, ?, ?, ?) RETURNING *";
        let values =
            params![id, folder, project, title, Timestamp::now().as_millisecond(), name(Work::Unknown)?];
        self.rows(sql, values, session)
            .context("could not record the session")?
            .pop()
            .context("the new session is missing")
    }

    /// From now on its work is in the named sandbox with this id.
    pub fn lodge(&self, session: &mut Session, sandbox: &str) -> Result<()> {
        (session.within, session.work) = (Some(sandbox.to_owned()), Work::Lasting);
        let values = params![session.number, sandbox, name(session.work)?];
        self.execute("UPDATE sessions SET within = ?2, work = ?3 WHERE number = ?1", values).map(drop)
    }

    pub fn append(&self, session: &Session, event: Event) -> Result<Record> {
        let (time, json) =
            (Timestamp::from_millisecond(Timestamp::now().as_millisecond())?, serde_json::to_string(&event)?);
        let outcome = if let Event::Ended { outcome, .. } = &event { Some(name(outcome)?) } else { None };
        let is_resumed = matches!(event, Event::Resumed { .. } | Event::Up { .. });
        let work = event.work().map(name).transpose()?;
        let write = || {
            let insert = "INSERT INTO events (session, sequence, time, event)
                VALUES (?1, (SELECT coalesce(max(sequence), 0) + 1 FROM events WHERE session = ?1), ?2, ?3) RETURNING sequence";
            let sequence = self
                .rows(insert, params![session.number, time.as_millisecond(), json], |row| row.get(0))?
                .pop();
            if outcome.is_some() || work.is_some() || is_resumed {
                let update = "UPDATE sessions SET outcome = iif(?4, NULL, coalesce(?2, outcome)), work = iif(within ISNULL, coalesce(?3, work), work) WHERE number = ?1";
                self.execute(update, params![session.number, outcome, work, is_resumed])?;
            }
            if outcome.is_some() {
                self.execute("DELETE FROM questions WHERE session = ?", [session.number])?;
            }
            sequence.context("the new event is missing")
        };
        Ok(Record { sequence: self.atomically(write).context("could not write to the log")?, time, event })
    }

    /// No other process writes in between, and an error leaves nothing written.
    pub fn atomically<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.execute("BEGIN IMMEDIATE", [])?;
        let done = work().and_then(|value| self.execute("COMMIT", []).map(|_| value));
        if done.is_err() && !self.connection.is_autocommit() {
            self.execute("ROLLBACK", [])?;
        }
        done
    }

    /// Returns how many rows changed.
    fn execute(&self, sql: &str, values: impl Params) -> Result<usize> {
        explained(self.connection.prepare_cached(sql).and_then(|mut statement| statement.execute(values)))
    }

    fn rows<T>(
        &self,
        sql: &str,
        values: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        explained(
            self.connection
                .prepare_cached(sql)
                .and_then(|mut query| query.query_map(values, read)?.collect()),
        )
    }

    /// Puts everything so far on the disk, where it survives a power cut.
    pub fn sync(&self) -> Result<()> {
        // Opening the database itself would drop SQLite's locks on it; its write-ahead log has none.
        let log = format!("{}-wal", self.connection.path().unwrap_or_default());
        std::fs::File::open(log).and_then(|log| log.sync_data()).context("could not sync the log")
    }

    /// The number of its latest event. They count from 1, with no gaps.
    pub fn length(&self, session: &Session) -> Result<i64> {
        let sql = "SELECT coalesce(max(sequence), 0) FROM events WHERE session = ?";
        Ok(self.rows(sql, [session.number], |row| row.get(0))?.pop().unwrap_or(0))
    }

    /// Passes each event after number `after` to `visit`, in order, without holding them all.
    pub fn read(&self, session: &Session, after: i64, visit: impl FnMut(Record) -> Result<()>) -> Result<()> {
        self.read_through(session, after, i64::MAX, visit)
    }

    /// The same, up to and with number `last`.
    pub fn read_through(
        &self,
        session: &Session,
        after: i64,
        last: i64,
        mut visit: impl FnMut(Record) -> Result<()>,
    ) -> Result<()> {
        let sql = "SELECT sequence, time, event FROM events WHERE session = ? AND sequence > ? AND sequence <= ? ORDER BY sequence";
        let mut query = self.connection.prepare_cached(sql)?;
        let mut rows = query.query([session.number, after, last])?;
        while let Some(row) = explained(rows.next())? {
            let event = serde_json::from_str(row.get_ref(2)?.as_str()?)
                .context("the log holds an event that is not known")?;
            visit(Record { sequence: row.get(0)?, time: Timestamp::from_millisecond(row.get(1)?)?, event })?;
        }
        Ok(())
    }
}

fn session(row: &Row<'_>) -> rusqlite::Result<Session> {
    Ok(Session {
        number: row.get("number")?,
        id: row.get("id")?,
        folder: row.get("folder")?,
        project: row.get("project")?,
        title: row.get("title")?,
        started: Timestamp::from_millisecond(row.get("started")?).unwrap_or_default(),
        outcome: row.get::<_, Option<String>>("outcome")?.and_then(named),
        work: named(row.get("work")?).unwrap_or(Work::Unknown),
        cost: row.get("cost")?,
        within: row.get("within")?,
    })
}

fn name(variant: impl Serialize) -> Result<String> {
    Ok(serde_json::from_value(serde_json::to_value(variant)?)?)
}

fn named<T: DeserializeOwned>(name: String) -> Option<T> {
    serde_json::from_value(name.into()).ok()
}

fn explained<T>(result: rusqlite::Result<T>) -> Result<T> {
    let code = result.as_ref().err().and_then(rusqlite::Error::sqlite_error_code);
    // Its cause only repeats the message, with a number.
    let result = result.map_err(|error| anyhow::anyhow!("{error}"));
    match code {
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure | ErrorCode::CannotOpen) => {
            result.hint(FULL_DISK_HINT)
        }
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
            result.hint("move the file aside, and a new log is started")
        }
        _ => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What version 1 stored. Every later version must read all of it.
    const VERSION_1: &str = include_str!("migrations/1-sample.sql");

    #[test]
    fn a_log_of_the_first_version_opens_whole() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("log.db");
        let schema = include_str!("migrations/1.sql");
        Connection::open(&file)
            .unwrap()
            .execute_batch(&format!("{schema}{VERSION_1}PRAGMA user_version = 1;"))
            .unwrap();

        let store = Store::open(&file).unwrap();
        let session = store.sessions(&Filter::default()).unwrap().remove(0);
        assert_eq!(
            (session.outcome, session.work, session.cost),
            (Some(Outcome::Done), Work::Discarded, Some(0.25))
        );
        let mut count = 0;
        let check = |record: Record| {
            count += 1;
            let json = serde_json::to_string(&record.event)?;
            assert!(VERSION_1.contains(&json), "{json}");
            Ok(())
        };
        store.read(&session, 0, check).unwrap();
        assert_eq!(count, VERSION_1.matches("{\"type\":\"").count() - 2, "two blocks are not events");
    }

    #[test]
    fn a_log_from_a_newer_version_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("log.db");
        Connection::open(&file).unwrap().execute_batch("PRAGMA user_version = 999").unwrap();
        assert!(format!("{:#}", Store::open(&file).err().unwrap()).contains("a newer steading"));
    }

    #[test]
    fn first_runs_at_the_same_time_all_succeed() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("log.db");
        std::thread::scope(|scope| {
            for id in 0..8 {
                let file = &file;
                scope.spawn(move || {
                    let store = Store::open(file).unwrap();
                    store
                        .append(&store.create(&id.to_string(), "/p", "/p", "").unwrap(), Event::Undone)
                        .unwrap();
                });
            }
        });
        let filter = Filter { work: Some(Work::Unapplied), ..Filter::default() };
        assert_eq!(Store::open(&file).unwrap().sessions(&filter).unwrap().len(), 8);
    }
}
