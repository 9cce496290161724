//! Reading and writing the user's real folder, never through a symlink.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, FileType, OFlags, ResolveFlags};
use rustix::io::Errno;
use wire::checkpoint::Mode;
use wire::path::RelativePath;

use crate::blobs::Blobs;
use crate::change::{Change, EXECUTABLE, SYMLINK, Version};
use crate::merge::{Conflict, Contents};
use crate::{remove_tree, storage};

/// New content waits here, on the project's own file system, until all of it is written.
const STAGING: &str = ".steading-apply";

/// Permission bits by path. Git knows only whether a file is executable; a private one must stay private.
pub(crate) type PermissionsByPath = BTreeMap<RelativePath, u32>;

/// The project's folder, locked against another `apply`.
pub(crate) struct Folder {
    root: PathBuf,
    handle: File,
}

#[derive(Default)]
pub(crate) struct Current {
    pub(crate) versions: BTreeMap<RelativePath, Version>,
    pub(crate) permissions: PermissionsByPath,
}

impl Folder {
    pub(crate) fn lock(root: &Path) -> Result<Self> {
        let handle = fs_err::File::open(root)?.into_file();
        handle.lock()?;
        remove_tree(&root.join(STAGING))?;
        Ok(Self { root: root.to_owned(), handle })
    }

    pub(crate) fn has(&self, path: &RelativePath) -> bool {
        self.kind(path).is_some()
    }

    /// Stores what is now at each change's path, for merging and for undoing.
    pub(crate) fn read(&self, changes: &[Change], blobs: &Blobs) -> Result<Current> {
        let mut current = Current::default();
        for Change { path, .. } in changes {
            let version = match self.kind(path) {
                Some(FileType::Symlink) => {
                    let target = rustix::fs::readlinkat(self.parent(path)?, path.name(), Vec::new())?;
                    Version::new(Mode::Symlink, blobs.write(target.as_bytes())?)
                }
                Some(FileType::RegularFile) => {
                    let file = File::from(
                        self.open(path.as_bytes(), OFlags::NONBLOCK)
                            .with_context(|| format!("could not read {path}"))?,
                    );
                    let metadata = file.metadata()?;
                    current.permissions.insert(path.clone(), metadata.permissions().mode() & 0o777);
                    Version::new(Mode::of(&metadata).unwrap_or(Mode::File), blobs.add(file)?)
                }
                _ => continue,
            };
            current.versions.insert(path.clone(), version);
        }
        Ok(current)
    }

    /// The files that cannot be written because something which stays is in their way.
    pub(crate) fn obstacles(&self, changes: &[Change]) -> Vec<Conflict> {
        let removed: BTreeSet<_> =
            changes.iter().filter(|change| change.after.is_none()).map(|change| &change.path).collect();
        let obstacle = |path: &RelativePath| {
            let mut folders = std::iter::successors(path.parent(), RelativePath::parent);
            if folders.any(|folder| {
                self.kind(&folder).is_some_and(|kind| !kind.is_dir()) && !removed.contains(&folder)
            }) {
                return Some("a file or a symlink stands where its folder should be");
            }
            match self.kind(path)? {
                FileType::RegularFile | FileType::Symlink => None,
                FileType::Directory if self.is_emptied(path, &removed) => None,
                _ => Some("a folder with other files, or a special file, stands in its place"),
            }
        };
        let written = changes.iter().filter(|change| change.after.is_some());
        written
            .filter_map(|Change { path, .. }| Some(Conflict { path: path.clone(), reason: obstacle(path)? }))
            .collect()
    }

    /// Writes all new content beside the project first, so that a full disk changes nothing.
    pub(crate) fn stage<'a>(
        &'a self,
        changes: &'a [Change],
        permissions: &PermissionsByPath,
        blobs: &Blobs,
    ) -> Result<Staged<'a>> {
        let staged = Staged { folder: self, changes };
        if changes.iter().all(|change| change.after.is_none()) {
            return Ok(staged);
        }
        fs_err::create_dir(self.root.join(STAGING))?;
        let mut files = Vec::new();
        for (index, Change { path, after, .. }) in changes.iter().enumerate() {
            match after {
                Some(version) if version.mode == SYMLINK => {
                    fs_err::os::unix::fs::symlink(
                        OsStr::from_bytes(&blobs.read(&version.id)?),
                        staged.path(index),
                    )?;
                }
                Some(version) => {
                    write_file(&staged.path(index), version, permissions.get(path).copied(), blobs)
                        .with_context(|| format!("could not write {path}"))?;
                    files.push(staged.path(index));
                }
                None => {}
            }
        }
        storage::sync(&self.root, &files)?;
        Ok(staged)
    }

    fn kind(&self, path: &RelativePath) -> Option<FileType> {
        let stat =
            rustix::fs::statat(self.parent(path).ok()?, path.name(), AtFlags::SYMLINK_NOFOLLOW).ok()?;
        Some(FileType::from_raw_mode(stat.st_mode))
    }

    fn is_emptied(&self, folder: &RelativePath, removed: &BTreeSet<&RelativePath>) -> bool {
        let Ok(entries) = self.root.join(folder).read_dir() else { return false };
        entries.flatten().all(|entry| {
            RelativePath::within(Some(folder), entry.file_name().as_bytes()).is_ok_and(|path| {
                removed.contains(&path)
                    || self.kind(&path).is_some_and(FileType::is_dir) && self.is_emptied(&path, removed)
            })
        })
    }

    fn open(&self, path: &[u8], flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH;
        rustix::fs::openat2(&self.handle, path, flags | OFlags::CLOEXEC, rustix::fs::Mode::empty(), resolve)
    }

    fn parent(&self, path: &RelativePath) -> rustix::io::Result<OwnedFd> {
        self.open(path.ancestors().next_back().unwrap_or(b"."), OFlags::PATH | OFlags::DIRECTORY)
    }

    fn make_parent(&self, path: &RelativePath) -> rustix::io::Result<OwnedFd> {
        match (self.parent(path), path.parent()) {
            (Err(Errno::NOENT), Some(folder)) => {
                rustix::fs::mkdirat(self.make_parent(&folder)?, folder.name(), 0o777.into())?;
                self.parent(path)
            }
            (opened, _) => opened,
        }
    }

    fn remove(&self, path: &RelativePath, flags: AtFlags) -> rustix::io::Result<()> {
        rustix::fs::unlinkat(self.parent(path)?, path.name(), flags)
    }

    /// Removes a tree that holds nothing but folders.
    fn remove_empty(&self, folder: &RelativePath) -> io::Result<()> {
        for entry in self.root.join(folder).read_dir()? {
            self.remove_empty(
                &RelativePath::within(Some(folder), entry?.file_name().as_bytes())
                    .map_err(io::Error::other)?,
            )?;
        }
        Ok(self.remove(folder, AtFlags::REMOVEDIR)?)
    }
}

pub(crate) struct Staged<'a> {
    folder: &'a Folder,
    changes: &'a [Change],
}

impl Staged<'_> {
    /// Only removes and renames.
    pub(crate) fn install(&self) -> Result<()> {
        let folder = self.folder;
        let removed =
            || self.changes.iter().filter(|change| change.after.is_none()).map(|change| &change.path);
        for path in removed() {
            folder.remove(path, AtFlags::empty()).with_context(|| format!("could not remove {path}"))?;
        }
        for (index, Change { path, .. }) in
            self.changes.iter().enumerate().filter(|(_, change)| change.after.is_some())
        {
            let place = || -> io::Result<()> {
                if folder.kind(path).is_some_and(FileType::is_dir) {
                    folder.remove_empty(path)?;
                }
                Ok(rustix::fs::renameat(CWD, self.path(index), folder.make_parent(path)?, path.name())?)
            };
            place().with_context(|| format!("could not write {path}"))?;
        }
        // As git does, drop the folders that became empty, but not from under the user's shell.
        let here = std::env::current_dir().unwrap_or_default();
        for path in removed() {
            let parents = std::iter::successors(path.parent(), RelativePath::parent);
            let mut parents = parents.take_while(|parent| folder.root.join(parent) != here);
            let _ = parents.try_for_each(|parent| folder.remove(&parent, AtFlags::REMOVEDIR));
        }
        Ok(())
    }

    fn path(&self, index: usize) -> PathBuf {
        self.folder.root.join(STAGING).join(index.to_string())
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        let _ = remove_tree(&self.folder.root.join(STAGING));
    }
}

fn write_file(target: &Path, version: &Version, permissions: Option<u32>, blobs: &Blobs) -> Result<()> {
    let is_executable = version.mode == EXECUTABLE;
    let initial = permissions.unwrap_or(if is_executable { 0o777 } else { 0o666 });
    let mut file = File::options().write(true).create_new(true).mode(initial).open(target)?;
    io::copy(fs_err::File::open(blobs.path(&version.id))?.file_mut(), &mut file)?;
    if let Some(bits) = permissions {
        let bits = match (is_executable, bits & 0o100 != 0) {
            (true, false) => bits | 0o100 | (bits & 0o444) >> 2,
            (false, true) => bits & !0o111,
            _ => bits,
        };
        file.set_permissions(Permissions::from_mode(bits))?;
    }
    Ok(())
}
