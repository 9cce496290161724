//! What has been learnt of a model, so that no later session has to be refused first.

use anyhow::Result;

use crate::Store;

impl Store {
    pub fn has_quirk(&self, model: &str, quirk: &str) -> Result<bool> {
        Ok(!self
            .rows("SELECT 1 FROM quirks WHERE model = ? AND quirk = ?", [model, quirk], |_| Ok(()))?
            .is_empty())
    }

    pub fn note_quirk(&self, model: &str, quirk: &str) -> Result<()> {
        self.execute("INSERT OR IGNORE INTO quirks VALUES (?, ?)", [model, quirk]).map(drop)
    }
}
