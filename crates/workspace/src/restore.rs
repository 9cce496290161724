//! Lays a checkpoint over a fresh copy of the project, before any guest has seen it. The paths that the session
//! changed keep their old base, so what the user has done to them since still merges in `apply`.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::OFlags;
use tree::Tree;
use wire::checkpoint::{self, Mode, Refs, Stamp};
use wire::path::RelativePath;

use crate::change::{Change, Version};
use crate::checkpoint::Commits;
use crate::copy::Originals;
use crate::git::Git;
use crate::manifest::Source;
use crate::repository::Repository;
use crate::{Checkpoint, Storage};

/// No metadata has this fingerprint, so a survey asks git.
pub(crate) const ALWAYS_ASK: u64 = 0;

impl Checkpoint {
    /// Whether a file of the project's at `path` would be in the way of one of the session's.
    pub(crate) fn displaces(&self, path: &RelativePath) -> bool {
        // The changes are in the order of their paths.
        let find =
            |path: &[u8]| self.changes.binary_search_by(|change| change.path.as_bytes().cmp(path)).ok();
        let is_a_file = |path: &[u8]| find(path).is_some_and(|place| self.changes[place].after.is_some());
        find(path.as_bytes()).is_some() || path.ancestors().any(is_a_file) || self.has_file_below(path)
    }

    pub(crate) fn has_file_below(&self, folder: &RelativePath) -> bool {
        let below = folder.descendants();
        let start = self.changes.partition_point(|change| change.path < below.start);
        self.changes[start..]
            .iter()
            .take_while(|change| below.contains(&change.path))
            .any(|change| change.after.is_some())
    }
}

/// Returns the sources that the changes started from.
pub(crate) fn files(
    storage: &Storage,
    checkpoint: &Checkpoint,
    originals: &Originals,
) -> Result<Vec<Source>> {
    let (mut copy, blobs, mut sources) = (Tree::at(&storage.copy())?, storage.blobs(), Vec::new());
    for Change { path, before, after } in &checkpoint.changes {
        if let Some(before) = before {
            let extent = originals.add(&blobs.path(&before.id))?;
            sources.push(Source(path.clone(), before.kind(), Stamp::NONE, extent, Stamp::NONE));
        }
        if let Some(after) = after {
            write(&mut copy, path.as_path(), after, &blobs.path(&after.id))
                .with_context(|| format!("could not restore {path}"))?;
        }
    }
    Ok(sources)
}

fn write(copy: &mut Tree, path: &Path, version: &Version, content: &Path) -> Result<()> {
    copy.remove(path)?;
    let (folder, name) =
        (copy.make_folder(path.parent().unwrap_or(path))?, path.file_name().unwrap_or_default());
    let mode = match version.kind() {
        Mode::Symlink => {
            return Ok(rustix::fs::symlinkat(
                std::ffi::OsStr::from_bytes(&fs_err::read(content)?),
                folder,
                name,
            )?);
        }
        Mode::Executable => 0o755,
        Mode::File => 0o644,
    };
    let file = rustix::fs::openat(
        folder,
        name,
        OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
        mode.into(),
    )?;
    Ok(io::copy(&mut fs_err::File::open(content)?.into_file(), &mut std::fs::File::from(file)).map(drop)?)
}

/// Writes the stand-in with the session's refs and commits. `stores` are the object stores as the guest sees them.
pub(crate) fn commits(
    storage: &Storage,
    repository: &Repository,
    git_dir: &Path,
    commits: &Commits,
    stores: &[PathBuf],
) -> Result<checkpoint::Repository> {
    let Commits { before, after, .. } = commits;
    // They go into git's own files.
    let is_plain =
        |name: &String| name.starts_with("refs/") && !name.contains("..") && !name.contains(char::is_control);
    let tips = before
        .tips
        .clone()
        .into_iter()
        .chain(after.tips.clone())
        .filter(|(name, _)| is_plain(name))
        .collect();
    let refs = Refs { branch: after.branch.clone().filter(is_plain), head: after.head.clone(), tips };
    repository.write_stand_in(git_dir, &refs, &repository.object_stores)?;

    let git = Git::at(git_dir.parent().unwrap_or(git_dir));
    let mut pack = fs_err::File::open(storage.blobs().path(&commits.pack))?;
    git.feed(&["index-pack", "--strict", "--stdin"], |stdin| Ok(io::copy(&mut pack, stdin).map(drop)?))?;
    if refs.head.is_some() {
        git.output(&["-c", "core.fsmonitor=false", "read-tree", "HEAD"])?;
    }
    crate::repository::borrow_objects(git_dir, stores)?;
    let (folder, excludes) = (repository.folder.clone(), repository.excludes.clone());
    Ok(checkpoint::Repository { folder, excludes, fingerprint: ALWAYS_ASK, refs: before.clone() })
}
