//! A new session's id and folder, before the log has it. A machine can start there meanwhile.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use workspace::{Storage, remove_tree};

use super::lock;
use crate::home::Home;

/// No vowels, so that no id is a word; nothing that looks like something else.
const ID_ALPHABET: &[u8] = b"23456789bcdfghjkmnpqrstvwxz";
const ID_LENGTH: usize = 7;
/// In a folder that has files, and that the log may not know of.
const MARK: &str = "unrecorded";

pub struct Berth {
    pub(super) id: String,
    folder: PathBuf,
    /// Until a session has it.
    lock: Option<File>,
}

impl Berth {
    pub fn new(home: &Home) -> Result<Self> {
        let id: String =
            (0..ID_LENGTH).filter_map(|_| fastrand::choice(ID_ALPHABET)).map(|&b| char::from(b)).collect();
        let folder = home.session_folder(&id);
        // It fails if another session has the folder, which must not be removed with this.
        fs_err::create_dir(&folder)?;
        let lock = lock(folder.clone())?.context("the new session's id is taken")?;
        Ok(Self { id, folder, lock: Some(lock) })
    }

    pub(super) fn storage(&self) -> Result<Storage> {
        fs_err::write(self.folder.join(MARK), "")?;
        Ok(Storage::new(self.folder.clone()))
    }

    /// For once the log has the session.
    pub(super) fn hand_over(mut self) -> Result<Option<File>> {
        remove_tree(&self.folder.join(MARK)).map(|()| self.lock.take())
    }

    /// Removes those whose process was killed.
    pub fn clear_abandoned(home: &Home) -> Result<()> {
        for folder in fs_err::read_dir(home.session_folder(""))?.flatten().map(|entry| entry.path()) {
            let is_marked = || folder.join(MARK).exists();
            if is_marked()
                && let Ok(handle) = File::open(&folder)
                && handle.try_lock().is_ok()
                && is_marked()
            {
                remove_tree(&folder)?;
            }
        }
        Ok(())
    }
}

impl Drop for Berth {
    fn drop(&mut self) {
        if self.lock.is_some() {
            let _ = remove_tree(&self.folder);
        }
    }
}
