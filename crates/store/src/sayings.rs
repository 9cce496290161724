//! What a resident agent has heard and said, with a full-text index.

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::{Row, params};
use serde::Serialize;

use crate::Mailbox;

const IN_SIGHT: &str = "agent = ?1 AND (?2 ISNULL OR class = ?2) AND (?3 ISNULL OR chat = ?3)";

#[derive(Debug, Serialize)]
pub struct Saying {
    pub session: String,
    pub chat: String,
    pub time: Timestamp,
    pub text: String,
}

/// `None` is any.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sight<'a> {
    pub class: Option<&'a str>,
    pub chat: Option<&'a str>,
}

/// Which rows of a list.
#[derive(Debug, Clone, Copy)]
pub struct Window {
    pub skipped: u32,
    pub most: u32,
}

impl Mailbox<'_> {
    /// `origin` is the number of its event, and its letter's key.
    pub fn remember(&self, class: &str, saying: &Saying, origin: Option<(i64, &str)>) -> Result<()> {
        let sql = "INSERT INTO sayings (agent, class, chat, session, sequence, key, time, text) VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
        let (Saying { session, chat, time, text }, (sequence, key)) = (saying, origin.unzip());
        self.store
            .execute(
                sql,
                params![self.agent, class, chat, session, sequence, key, time.as_millisecond(), text],
            )
            .map(drop)
    }

    pub fn key_of(&self, session: &str, sequence: i64) -> Result<Option<String>> {
        let sql = "SELECT key FROM sayings WHERE agent = ? AND session = ? AND sequence = ?";
        Ok(self.store.rows(sql, params![self.agent, session, sequence], |row| row.get(0))?.pop())
    }

    /// Takes a letter out of the queue, the index and the log. This is the only change to an event that there is.
    pub fn forget(&self, key: &str) -> Result<()> {
        let blank = "UPDATE events SET event = json_set(event, '$.text', '[a deleted message]') WHERE (session, sequence) IN
            (SELECT sessions.number, sequence FROM sayings JOIN sessions ON id = session WHERE agent = ? AND key = ?)";
        self.store.atomically(|| {
            self.revise_letter::<()>(key, None)?;
            self.store.execute(blank, [self.agent, key])?;
            self.store.execute("DELETE FROM sayings WHERE agent = ? AND key = ?", [self.agent, key]).map(drop)
        })
    }

    /// Those with all of `words`, newest first, each cut down to what matches.
    pub fn search(&self, sight: Sight<'_>, words: &str, window: Window) -> Result<Vec<Saying>> {
        let phrases: Vec<_> =
            words.split_whitespace().map(|word| format!("\"{}\"", word.replace(['"', '\0'], " "))).collect();
        let sql = format!(
            "SELECT session, chat, time, snippet(words, 0, '', '', '…', 40) FROM words CROSS JOIN sayings ON number = words.rowid
             WHERE words MATCH ?6 AND {IN_SIGHT} ORDER BY words.rowid DESC LIMIT ?4 OFFSET ?5"
        );
        if phrases.is_empty() {
            Ok(Vec::new())
        } else {
            self.sayings(&sql, sight, window, &phrases.join(" "))
        }
    }

    /// The latest saying of each, newest first.
    pub fn sessions(&self, sight: Sight<'_>, window: Window) -> Result<Vec<Saying>> {
        let sql = format!(
            "SELECT session, chat, time, substr(text, 1, 200) FROM sayings
             WHERE number IN (SELECT max(number) FROM sayings WHERE agent = ?1 GROUP BY session) AND {IN_SIGHT} AND ?6 = ''
             ORDER BY number DESC LIMIT ?4 OFFSET ?5"
        );
        self.sayings(&sql, sight, window, "")
    }

    /// Newest first.
    pub fn said_in(&self, sight: Sight<'_>, session: &str, window: Window) -> Result<Vec<Saying>> {
        let sql = format!(
            "SELECT session, chat, time, text FROM sayings WHERE session = ?6 AND {IN_SIGHT} ORDER BY number DESC LIMIT ?4 OFFSET ?5"
        );
        self.sayings(&sql, sight, window, session)
    }

    fn sayings(&self, sql: &str, sight: Sight<'_>, window: Window, subject: &str) -> Result<Vec<Saying>> {
        let read = |row: &Row<'_>| {
            let time = Timestamp::from_millisecond(row.get(2)?).unwrap_or_default();
            Ok(Saying { session: row.get(0)?, chat: row.get(1)?, time, text: row.get(3)? })
        };
        self.store.rows(
            sql,
            params![self.agent, sight.class, sight.chat, window.most, window.skipped, subject],
            read,
        )
    }
}
