//! Small values by name, for what has to know after a restart how far it had come.

use anyhow::Result;
use rusqlite::params;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Store;

impl Store {
    pub fn bookmark<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let texts = self
            .rows("SELECT bookmark FROM bookmarks WHERE list = ?", [name], |row| row.get::<_, String>(0))?;
        Ok(texts.first().map(|text| serde_json::from_str(text)).transpose()?)
    }

    /// Each with the rest of its name.
    pub fn bookmarks_under<T: DeserializeOwned>(&self, start: &str) -> Result<Vec<(String, T)>> {
        let sql = "SELECT substr(list, length(?1) + 1), bookmark FROM bookmarks WHERE list >= ?1 AND list < ?1 || char(0x10ffff)";
        let rows = self.rows(sql, [start], |row| Ok((row.get(0)?, row.get::<_, String>(1)?)))?;
        rows.into_iter().map(|(name, text)| Ok((name, serde_json::from_str(&text)?))).collect()
    }

    pub fn set_bookmark(&self, name: &str, bookmark: &impl Serialize) -> Result<()> {
        self.execute("REPLACE INTO bookmarks VALUES (?, ?)", params![name, serde_json::to_string(bookmark)?])
            .map(drop)
    }

    /// Returns whether it was there.
    pub fn remove_bookmark(&self, name: &str) -> Result<bool> {
        Ok(self.execute("DELETE FROM bookmarks WHERE list = ?", [name])? > 0)
    }
}
