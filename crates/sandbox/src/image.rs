//! A root file system for sandboxes, and what is added to it at each start.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use wire::{ImageFile, ImageSetup};

use crate::{Spec, network, system, tool_settings};

/// Commands are an image's root user, whose files its tools expect here.
pub(crate) const HOME: &str = "/root";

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
    let file =
        |replaces| move |(path, text): (PathBuf, String)| ImageFile { path: path.into(), text, replaces };
    let apt = format!(
        "APT::Sandbox::User \"root\"; Acquire::https::CaInfo \"{}\";\n",
        spec.bundle_file().display()
    );
    let mut ours = network::files(spec);
    ours.extend([
        system::hosts(),
        (spec.bundle_file(), spec.bundle()),
        ("/etc/apt/apt.conf.d/steading".into(), apt),
    ]);
    let moved = |(path, text): (PathBuf, String)| {
        (
            path.strip_prefix(&spec.account.home).map_or(path.clone(), |rest| PathBuf::from(HOME).join(rest)),
            text,
        )
    };
    let defaults =
        tool_settings::registries(&spec.account).into_iter().map(moved).chain([system::git_identity()]);
    // A file there would show up among the changes.
    let defaults =
        defaults.filter(|(path, _)| !spec.mounts.iter().any(|mount| path.starts_with(&mount.target)));
    ImageSetup {
        folders: vec![HOME.into(), spec.output_inside().into()],
        files: ours.into_iter().map(file(true)).chain(defaults.map(file(false))).collect(),
    }
}
