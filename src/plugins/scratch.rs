//! A folder for one start of a plugin. Those that a killed process has left go when the next one is made.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use workspace::remove_tree;

pub struct Scratch {
    path: PathBuf,
    lock: File,
}

impl Scratch {
    pub fn new(plugin: &Path) -> Result<Self> {
        let all = plugin.join("running");
        fs_err::create_dir_all(&all)?;
        // Otherwise another's could be taken for a leftover just before it is locked.
        let turn = fs_err::File::open(&all)?.into_file();
        turn.lock()?;
        for folder in all.read_dir()?.flatten().map(|entry| entry.path()) {
            if File::open(&folder).is_ok_and(|folder| folder.try_lock().is_ok()) {
                let _ = remove_tree(&folder);
            }
        }
        let path = tempfile::tempdir_in(&all)?.keep();
        let lock = fs_err::File::open(&path)?.into_file();
        lock.lock()?;
        Ok(Self { path, lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn handle(&self) -> &File {
        &self.lock
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = remove_tree(&self.path);
    }
}
