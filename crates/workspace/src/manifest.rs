//! What a workspace held at the start: all that a later checkpoint is compared with.

use std::path::PathBuf;

use anyhow::Result;
use sandbox::{Backend, Mount};
use serde::{Deserialize, Serialize};
use wire::checkpoint::{Mode, Repository, Stamp};
use wire::path::RelativePath;

use crate::Storage;
use crate::copy::Extent;
use crate::storage;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub backend: Backend,
    /// The id of the sandbox's image.
    pub image: Option<String>,
    pub in_place: bool,
    pub(crate) project: PathBuf,
    /// The workspace, as the guest sees it.
    pub root_inside: PathBuf,
    /// Enough to take a checkpoint in a new sandbox, should the first one die.
    pub essential_mounts: Vec<Mount>,
    pub(crate) excludes: String,
    pub(crate) repositories: Vec<Repository>,
    pub(crate) sources: Vec<Source>,
    pub(crate) ignored: Vec<(RelativePath, Option<Stamp>)>,
    pub(crate) withheld: Vec<RelativePath>,
    /// For a session in place: the folders that held a `.git` at the start.
    pub(crate) git_folders: Vec<PathBuf>,
    /// Paths that are not the project's even where they lie in it.
    pub(crate) foreign: Vec<PathBuf>,
}

/// With the stamp of the guest's file, the original, and the stamp of the user's file.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Source(
    pub(crate) RelativePath,
    pub(crate) Mode,
    pub(crate) Stamp,
    pub(crate) Extent,
    #[serde(default)] pub(crate) Stamp,
);

impl Storage {
    /// `None` before the copy is complete, when no command can have run, and after it was removed.
    pub fn manifest(&self) -> Result<Option<Manifest>> {
        storage::load(&self.manifest_file())
    }

    pub fn has_manifest(&self) -> bool {
        self.manifest_file().exists()
    }

    pub(crate) fn save_manifest(&self, manifest: &Manifest) -> Result<()> {
        storage::save(&self.manifest_file(), manifest, storage::Survives::Kill)
    }
}
