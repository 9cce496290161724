//! A checkpoint that is put together from others, for a sandbox that is to judge them.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Result;
use wire::path::RelativePath;

use crate::change::{Change, Version};
use crate::copy::Originals;
use crate::merge::Contents;
use crate::project::relative_to;
use crate::scan::Scan;
use crate::storage::{self, Survives};
use crate::{Checkpoint, Commits, Manifest, Storage, remove_tree};

pub struct Trial {
    storage: Storage,
    changes: BTreeMap<RelativePath, Change>,
    commits: Vec<Commits>,
}

impl Trial {
    /// Whatever `folder` held goes.
    pub fn new(folder: PathBuf) -> Result<Self> {
        remove_tree(&folder)?;
        let storage = Storage::new(folder);
        fs_err::create_dir_all(storage.blobs().path(""))?;
        Ok(Self { storage, changes: BTreeMap::new(), commits: Vec::new() })
    }

    /// Takes back what the user has changed in the project since a workspace was copied from it.
    pub fn start_from_copy(&mut self, of: &Storage, manifest: &Manifest, include: &[PathBuf]) -> Result<()> {
        let foreign: Vec<_> =
            manifest.foreign.iter().filter_map(|path| relative_to(&manifest.project, path)).collect();
        let contents = Scan::run(&manifest.project, &foreign, None)?;
        let (changes, _) = of.own_changes(manifest, &contents, include, &mut Vec::new())?;
        changes.iter().try_for_each(|change| self.add(of, change.reversed()))
    }

    /// The host has no copy of a clone but this one.
    pub fn start_from_clone(&mut self, of: &Storage, manifest: &Manifest, folder: &str) -> Result<()> {
        let (folder, blobs) = (RelativePath::new(folder)?, self.storage.blobs());
        for source in &manifest.sources {
            let after = Some(Version::new(source.1, blobs.add(Originals::open(&of.originals(), source.3)?)?));
            let path = RelativePath::within(Some(&folder), source.0.as_bytes())?;
            self.changes.insert(path.clone(), Change { path, before: None, after });
        }
        Ok(())
    }

    /// It replaces any earlier change of that path.
    pub fn add(&mut self, from: &Storage, change: Change) -> Result<()> {
        change.ids().try_for_each(|id| self.share(from, id))?;
        self.changes.insert(change.path.clone(), change);
        Ok(())
    }

    pub fn add_commits(&mut self, from: &Storage, commits: Vec<Commits>) -> Result<()> {
        commits.iter().try_for_each(|commits| self.share(from, &commits.pack))?;
        self.commits.extend(commits);
        Ok(())
    }

    /// A workspace that is filled in the result starts from it.
    pub fn finish(self, is_kept: bool) -> Result<Storage> {
        let (changes, commits) = (self.changes.into_values().collect(), self.commits);
        let checkpoint = Checkpoint { changes, commits, ..Checkpoint::default() };
        let survives = if is_kept { Survives::PowerCut } else { Survives::Kill };
        storage::save(&self.storage.checkpoint_file(), &checkpoint, survives).map(|()| self.storage)
    }

    fn share(&self, from: &Storage, id: &str) -> Result<()> {
        match fs_err::hard_link(from.blobs().path(id), self.storage.blobs().path(id)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(()),
        }
    }
}

impl Storage {
    /// `None` unless it is a plain file of at most `most` bytes.
    pub fn content(&self, version: &Version, most: u64) -> Option<Vec<u8>> {
        let is_small = self.blobs().path(&version.id).metadata().ok()?.len() <= most;
        (is_small && version.is_regular()).then(|| self.blobs().read(&version.id).ok())?
    }

    pub fn version_with(&self, like: &Version, content: &[u8]) -> Result<Version> {
        Ok(Version { mode: like.mode, id: self.blobs().write(content)? })
    }
}

impl Manifest {
    pub fn paths(&self) -> impl Iterator<Item = &RelativePath> {
        self.sources.iter().map(|source| &source.0)
    }
}

impl Checkpoint {
    /// Whether it was withheld or ignored at the start, or lies in such a folder.
    pub fn leaves_alone(&self, path: &RelativePath) -> bool {
        path.ancestors().chain([path.as_bytes()]).any(|path| self.protected.contains(path))
    }
}

/// The same for the same results, in any version of steading.
pub fn fingerprint<'a>(changes: impl Iterator<Item = &'a Change>) -> String {
    let mut hasher = blake3::Hasher::new();
    for Change { path, after, .. } in changes {
        let result = after.as_ref().map(|version| format!("{} {}", version.mode, version.id));
        hasher.update(path.as_bytes()).update(format!("\0{}\0", result.unwrap_or_default()).as_bytes());
    }
    hasher.finalize().to_hex()[..32].to_owned()
}
