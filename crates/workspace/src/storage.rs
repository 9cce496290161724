//! Where one session keeps its files.

use std::io::Write;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::blobs::Blobs;
use crate::remove_tree;

/// Past this many files, one sync of their file system is quicker than one of each.
const SEPARATE_SYNCS: usize = 32;

#[derive(Debug, Clone)]
pub struct Storage {
    folder: PathBuf,
}

impl Storage {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// The files that the agent left for the user. They outlast everything else here.
    pub fn output(&self) -> PathBuf {
        self.folder.join("output")
    }

    /// The sandbox's home, temporary files and layers. Only a named sandbox keeps them.
    pub fn sandbox(&self) -> PathBuf {
        self.folder.join("sandbox")
    }

    /// The output folder while the guest can write to it.
    pub fn guest_output(&self) -> PathBuf {
        self.workspace().join("output")
    }

    /// A virtual machine's own disk, which holds its workspace. For a pod, the record of where that is.
    pub fn disk(&self) -> PathBuf {
        self.workspace().join("disk")
    }

    /// Whether a machine's processes are kept here too.
    pub fn has_memory(&self) -> bool {
        sandbox::vm::is_parked(&self.disk())
    }

    /// Exists if the real folder was compared only after a crash, when the user may have changed it too.
    pub fn late_mark(&self) -> PathBuf {
        self.folder.join("recovered-late")
    }

    pub fn workspace(&self) -> PathBuf {
        self.folder.join("workspace")
    }

    pub fn copy(&self) -> PathBuf {
        self.workspace().join("files")
    }

    /// A lasting workspace's own copies of the object stores.
    pub(crate) fn objects(&self) -> PathBuf {
        self.workspace().join("objects")
    }

    /// Every source file as it was at the start, end to end.
    pub(crate) fn originals(&self) -> PathBuf {
        self.workspace().join("originals")
    }

    pub(crate) fn manifest_file(&self) -> PathBuf {
        self.workspace().join("manifest.json")
    }

    pub(crate) fn changes(&self) -> PathBuf {
        self.folder.join("changes")
    }

    pub(crate) fn blobs(&self) -> Blobs {
        Blobs::new(self.changes().join("blobs"))
    }

    pub(crate) fn checkpoint_file(&self) -> PathBuf {
        self.changes().join("checkpoint.json")
    }

    /// What the latest `apply` changed.
    pub(crate) fn journal_file(&self) -> PathBuf {
        self.changes().join("applied.json")
    }

    /// The checkpoint that the latest `apply` made part of the base.
    pub(crate) fn adopted_file(&self) -> PathBuf {
        self.changes().join("adopted.json")
    }

    pub(crate) fn clones(&self) -> PathBuf {
        self.workspace().join("clones")
    }

    /// What an `apply` is about to change. It exists only while one is under way, or after a crash.
    pub(crate) fn unfinished_file(&self) -> PathBuf {
        self.changes().join("applying.json")
    }

    /// When the `apply` happened that can still be undone.
    pub fn applied_at(&self) -> Option<std::time::SystemTime> {
        self.journal_file().metadata().and_then(|journal| journal.modified()).ok()
    }

    /// Frees the copy and the sandbox. The checkpoint stays.
    pub fn remove_workspace(&self) -> Result<()> {
        // First, so that a half-removed copy is never surveyed.
        remove_tree(&self.manifest_file())?;
        let (sandbox, workspace) =
            rayon::join(|| remove_tree(&self.sandbox()), || remove_tree(&self.workspace()));
        sandbox.and(workspace)
    }

    /// Frees what `diff`, `apply` and its undoing need.
    pub fn remove_changes(&self) -> Result<()> {
        remove_tree(&self.checkpoint_file())?;
        remove_tree(&self.changes())
    }
}

pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs_err::read(path) {
        Ok(bytes) => serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", path.display())),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.into()),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Survives {
    Kill,
    PowerCut,
}

/// So that it survives a power cut.
pub fn save_for_good(path: &Path, value: &impl Serialize) -> Result<()> {
    save(path, value, Survives::PowerCut)
}

/// Replaces the file in one step.
pub(crate) fn save(path: &Path, value: &impl Serialize, survives: Survives) -> Result<()> {
    let (draft, folder) = (path.with_extension("new"), path.parent().unwrap_or(path));
    fs_err::create_dir_all(folder)?;
    let mut file = fs_err::File::create(&draft)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    if survives == Survives::PowerCut {
        file.sync_data()?;
    }
    fs_err::rename(draft, path)?;
    if survives == Survives::PowerCut {
        fs_err::File::open(folder)?.sync_all()?;
    }
    Ok(())
}

/// Puts regular files, all in `folder`, on the disk.
pub(crate) fn sync(folder: &Path, files: &[PathBuf]) -> Result<()> {
    if files.len() > SEPARATE_SYNCS {
        return Ok(rustix::fs::syncfs(fs_err::File::open(folder)?.as_fd())?);
    }
    files.iter().try_for_each(|file| Ok(fs_err::File::open(file)?.sync_data()?))
}
