//! Folders in which something is being made. Each is moved into place once it is whole.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::Result;
use workspace::remove_tree;

use crate::Progress;

const PREFIX: &str = "draft-";

/// It is removed unless it is finished. One that a killed process left goes when the next is made.
pub(crate) struct Workshop {
    pub(crate) folder: PathBuf,
    lock: File,
}

impl Workshop {
    pub(crate) fn new(parent: &Path) -> Result<Self> {
        fs_err::create_dir_all(parent)?;
        // So that nobody takes the new one for abandoned before it is locked.
        let turn = fs_err::File::open(parent)?.into_file();
        turn.lock()?;
        for entry in fs_err::read_dir(parent)?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()) {
                remove_unless_held(&entry.path())?;
            }
        }
        let folder = parent.join(format!("{PREFIX}{:016x}", fastrand::u64(..)));
        fs_err::create_dir(&folder)?;
        let lock = fs_err::File::open(&folder)?.into_file();
        lock.lock_shared()?;
        Ok(Self { folder, lock })
    }

    /// Returns a shared lock on the result.
    pub(crate) fn finish(self, target: &Path) -> Result<File> {
        rustix::fs::syncfs(&self.lock)?;
        fs_err::rename(&self.folder, target)?;
        Ok(self.lock.try_clone()?)
    }
}

impl Drop for Workshop {
    fn drop(&mut self) {
        let _ = remove_tree(&self.folder);
    }
}

/// Returns whether it is gone.
pub(crate) fn remove_unless_held(folder: &Path) -> Result<bool> {
    let Ok(handle) = File::open(folder) else { return Ok(true) };
    if handle.try_lock().is_err() {
        return Ok(false);
    }
    // Under this name, what a kill leaves of it is cleared away later.
    let doomed = folder.with_file_name(format!("{PREFIX}{:016x}", fastrand::u64(..)));
    if std::fs::rename(folder, &doomed).is_ok() {
        remove_tree(&doomed)?;
    }
    Ok(true)
}

/// Waits until no other process is preparing `what`, of which `file` is the lock.
pub fn take_turn(file: &Path, what: &str) -> Result<File> {
    file.parent().map_or(Ok(()), fs_err::create_dir_all)?;
    let turn = fs_err::OpenOptions::new().read(true).append(true).create(true).open(file)?.into_file();
    if let Err(TryLockError::WouldBlock) = turn.try_lock() {
        let _progress =
            Progress::waiting(&format!("Waiting for another steading, which is preparing {what}"));
        turn.lock()?;
    }
    Ok(turn)
}
