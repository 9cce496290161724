//! A resident agent's queues. They are how its channels and its turns, in two processes, hand work over.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use rusqlite::{Params, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Store;

/// Longer than any service repeats a message.
const KEYS_KEPT: SignedDuration = SignedDuration::from_hours(30 * 24);
const NOTES_KEPT: u32 = 30;

#[derive(Clone, Copy)]
pub struct Mailbox<'a> {
    pub store: &'a Store,
    pub agent: &'a str,
}

impl Mailbox<'_> {
    pub fn knows(&self, key: &str) -> Result<bool> {
        Ok(!self
            .store
            .rows("SELECT 1 FROM inbox WHERE agent = ? AND key = ?", [self.agent, key], |_| Ok(()))?
            .is_empty())
    }

    /// Unless its key is known. Of a chat's letters that wake nobody, only the latest stay.
    pub fn put_letter(&self, chat: &str, key: &str, wakes: bool, letter: &impl Serialize) -> Result<()> {
        let sql =
            "INSERT OR IGNORE INTO inbox (agent, key, chat, time, wakes, letter) VALUES (?, ?, ?, ?, ?, ?)";
        let (now, letter) = (Timestamp::now().as_millisecond(), serde_json::to_string(letter)?);
        self.store.execute(sql, params![self.agent, key, chat, now, wakes, letter])?;
        let trim = "UPDATE inbox SET letter = NULL WHERE number IN (SELECT number FROM inbox
            WHERE agent = ? AND chat = ? AND letter NOTNULL AND NOT wakes ORDER BY number DESC LIMIT -1 OFFSET ?)";
        if wakes { Ok(()) } else { self.store.execute(trim, params![self.agent, chat, NOTES_KEPT]).map(drop) }
    }

    /// The chats that have letters which wake the agent, and how many.
    pub fn waiting(&self) -> Result<Vec<(String, u32)>> {
        let sql = "SELECT chat, count(*) FROM inbox WHERE agent = ? AND letter NOTNULL AND wakes GROUP BY chat ORDER BY min(number)";
        self.store.rows(sql, [self.agent], |row| Ok((row.get(0)?, row.get(1)?)))
    }

    /// Oldest first, each with its key.
    pub fn letters<T: DeserializeOwned>(&self, chat: &str) -> Result<Vec<(String, T)>> {
        self.parsed(
            "SELECT key, letter FROM inbox WHERE agent = ? AND chat = ? AND letter NOTNULL ORDER BY number",
            [self.agent, chat],
        )
    }

    /// With `None`, it is dealt with, and stays so.
    pub fn revise_letter<T: Serialize>(&self, key: &str, letter: Option<&T>) -> Result<()> {
        let sql = "UPDATE inbox SET letter = ? WHERE agent = ? AND key = ? AND letter NOTNULL";
        self.store
            .execute(sql, params![letter.map(serde_json::to_string).transpose()?, self.agent, key])
            .map(drop)
    }

    pub fn drop_old_keys(&self) -> Result<()> {
        let before = (Timestamp::now() - KEYS_KEPT).as_millisecond();
        self.store
            .execute(
                "DELETE FROM inbox WHERE agent = ? AND letter ISNULL AND time < ?",
                params![self.agent, before],
            )
            .map(drop)
    }

    pub fn put_post(&self, chat: &str, post: &impl Serialize) -> Result<()> {
        let values = params![self.agent, chat, serde_json::to_string(post)?];
        self.store.execute("INSERT INTO outbox (agent, chat, post) VALUES (?, ?, ?)", values).map(drop)
    }

    pub fn addressees(&self) -> Result<Vec<String>> {
        self.store.rows("SELECT DISTINCT chat FROM outbox WHERE agent = ?", [self.agent], |row| row.get(0))
    }

    /// With its number.
    pub fn next_post<T: DeserializeOwned>(&self, chat: &str) -> Result<Option<(i64, T)>> {
        let sql = "SELECT number, post FROM outbox WHERE agent = ? AND chat = ? ORDER BY number LIMIT 1";
        Ok(self.parsed(sql, [self.agent, chat])?.pop())
    }

    /// With `None`, it is gone.
    pub fn revise_post<T: Serialize>(&self, number: i64, post: Option<&T>) -> Result<()> {
        match post.map(serde_json::to_string).transpose()? {
            Some(post) => {
                self.store.execute("UPDATE outbox SET post = ? WHERE number = ?", params![post, number])
            }
            None => self.store.execute("DELETE FROM outbox WHERE number = ?", [number]),
        }
        .map(drop)
    }

    fn parsed<K: rusqlite::types::FromSql, T: DeserializeOwned>(
        &self,
        sql: &str,
        values: impl Params,
    ) -> Result<Vec<(K, T)>> {
        let rows = self.store.rows(sql, values, |row| Ok((row.get(0)?, row.get::<_, String>(1)?)))?;
        rows.into_iter().map(|(key, json)| Ok((key, serde_json::from_str(&json)?))).collect()
    }
}
