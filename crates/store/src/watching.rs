//! What a watcher remembers, so that each request is carried out once.

use anyhow::Result;
use rusqlite::params;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Store;

impl Store {
    pub fn knows_request(&self, key: &str) -> Result<bool> {
        Ok(!self.rows("SELECT 1 FROM commissions WHERE key = ?", [key], |_| Ok(()))?.is_empty())
    }

    /// It keeps its place in the queue, and survives a power cut.
    pub fn save_request(&self, key: &str, is_open: bool, request: &impl Serialize) -> Result<()> {
        let sql = "INSERT INTO commissions (key, is_open, request) VALUES (?1, ?2, ?3)
            ON CONFLICT DO UPDATE SET is_open = ?2, request = ?3";
        self.execute(sql, params![key, is_open, serde_json::to_string(request)?])?;
        self.sync()
    }

    /// Oldest first.
    pub fn requests<T: DeserializeOwned>(&self, only_open: bool) -> Result<Vec<T>> {
        let sql = "SELECT request FROM commissions WHERE is_open OR NOT ? ORDER BY number";
        let texts = self.rows(sql, [only_open], |row| row.get::<_, String>(0))?;
        texts.iter().map(|text| Ok(serde_json::from_str(text)?)).collect()
    }
}
