//! Deleting a tree that a guest could write.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use rayon::prelude::*;

/// Levels whose entries are removed in parallel.
const PARALLEL_DEPTH: u32 = 4;

/// Follows no symlink, and opens folders that their owner had closed. Nothing may still run in it.
pub fn remove_tree(path: &Path) -> Result<()> {
    let removed = path.symlink_metadata().and_then(|metadata| remove(path, metadata.is_dir(), 0));
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("could not remove {}", path.display())),
    }
}

fn remove(path: &Path, is_folder: bool, depth: u32) -> io::Result<()> {
    if !is_folder {
        return fs::remove_file(path);
    }
    if fs::remove_dir(path).is_ok() {
        return Ok(());
    }
    // The standard library copes with any depth, but not with closed folders.
    if depth >= PARALLEL_DEPTH && fs::remove_dir_all(path).is_ok() {
        return Ok(());
    }
    fs::set_permissions(path, Permissions::from_mode(0o700))?;
    let entries = path.read_dir()?.collect::<io::Result<Vec<_>>>()?;
    entries.par_iter().try_for_each(|entry| remove(&entry.path(), entry.file_type()?.is_dir(), depth + 1))?;
    fs::remove_dir(path)
}
