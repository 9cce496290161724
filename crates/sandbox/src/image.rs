//! A root file system for sandboxes, and what is added to it at each start.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use wire::ImageSetup;
use wire::system::IMAGE_HOME;

use crate::{Spec, tool_settings};

/// Its folder never changes once it exists, but for what is derived from it.
#[derive(Debug, Clone)]
pub struct Image {
    pub id: String,
    pub folder: PathBuf,
    pub environment: BTreeMap<String, String>,
    /// A shared lock, which keeps it from being removed.
    pub hold: Arc<File>,
}

impl Image {
    /// Its files, for bubblewrap.
    pub fn root(&self) -> PathBuf {
        self.folder.join("root")
    }

    /// The same as a disk, with their true owners. It is made when a VM first needs it.
    pub fn disk(&self) -> PathBuf {
        self.folder.join("disk")
    }

    pub(crate) fn snapshots(&self) -> PathBuf {
        self.folder.join("snapshots")
    }
}

pub(crate) fn setup(spec: &Spec) -> ImageSetup {
    let moved = |(path, text): (PathBuf, String)| {
        (
            path.strip_prefix(&spec.account.home)
                .map_or(path.clone(), |rest| Path::new(IMAGE_HOME).join(rest)),
            text,
        )
    };
    let defaults = tool_settings::registries(&spec.account).into_iter().map(moved);
    // A file there would show up among the changes.
    let defaults =
        defaults.filter(|(path, _)| !spec.mounts.iter().any(|mount| path.starts_with(&mount.target)));
    ImageSetup { bundle: spec.bundle(), defaults: defaults.map(|(path, text)| (path.into(), text)).collect() }
}
