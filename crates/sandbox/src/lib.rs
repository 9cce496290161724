//! Back ends, and the host's handle on a guest. A back end starts the guest and hands back the link;
//! everything else is written once, above it.

mod assembly;
mod bwrap;
mod enclosure;
mod environment;
mod image;
mod launch;
mod libraries;
mod namespaces;
mod network;
mod overlay;
mod package_store;
pub mod pod;
mod reuse;
mod running;
pub mod secret_files;
mod spawn;
mod system;
mod tether;
mod tool_settings;
mod toolchains;
mod view;
pub mod vm;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use wire::Confinement;

pub use crate::bwrap::{apparmor_profile, apparmor_restricts, install_hint};
pub use crate::environment::Account;
pub use crate::image::Image;
pub use crate::launch::{Launched, Prepared};
pub use crate::network::Network;
pub use crate::overlay::{NoOverlays, hide_in_overlay};
pub use crate::reuse::{copy_confined, image_layer};
pub use crate::running::{Sandbox, command_of, new_id};

/// The subcommand that makes the executable a guest.
pub const GUEST_COMMAND: &str = "guest";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    #[default]
    Bwrap,
    Firecracker,
    Qemu,
    Kubernetes,
    /// No isolation at all.
    Host,
}

impl Backend {
    pub const ALL: [Self; 5] = [Self::Bwrap, Self::Firecracker, Self::Qemu, Self::Kubernetes, Self::Host];

    pub fn name(self) -> &'static str {
        match self {
            Self::Bwrap => "bwrap",
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
            Self::Kubernetes => "kubernetes",
            Self::Host => "host",
        }
    }

    pub fn isolates(self) -> bool {
        self != Self::Host
    }

    /// Such a back end has no mounts. Their content is delivered over the link.
    pub fn is_machine(self) -> bool {
        self.is_vm() || self == Self::Kubernetes
    }

    pub fn is_vm(self) -> bool {
        matches!(self, Self::Firecracker | Self::Qemu)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub access: Access,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    ReadOnly,
    Writable,
    /// Writes go to a private layer.
    CopyOnWrite,
}

impl Mount {
    pub fn new(source: impl Into<PathBuf>, target: impl Into<PathBuf>, access: Access) -> Self {
        Self { source: source.into(), target: target.into(), access }
    }
}

/// One sandbox, before it starts.
#[derive(Debug, Clone)]
pub struct Spec {
    pub backend: Backend,
    pub account: Account,
    /// The executable that runs as the guest.
    pub guest: PathBuf,
    /// A folder for the sandbox's home, temporary files and layers.
    pub folder: PathBuf,
    /// The host folder that takes the sandbox's output files.
    pub output: PathBuf,
    /// Where commands start, as the guest sees it.
    pub directory: PathBuf,
    pub mounts: Vec<Mount>,
    /// Host folders that no mount may reveal.
    pub hidden: Vec<PathBuf>,
    pub limits: Confinement,
    /// Without them, package caches are read-only.
    pub overlays: bool,
    pub network: Network,
    /// Without one, the system and the toolchains are the host's.
    pub image: Option<Image>,
    pub vm: Option<vm::Vm>,
    pub pod: Option<pod::Pod>,
    /// It starts again and again on the same files, and outlasts the commands that use it.
    pub is_lasting: bool,
    /// With a list, no other program can be started.
    pub executables: Option<Vec<String>>,
    pub lodger: Option<Lodger>,
}

/// A sandbox for one program that is not the user's agent. It gets no package cache, since those hold the user's
/// private packages too.
#[derive(Debug, Clone)]
pub struct Lodger {
    /// They are shown with their installations, wherever they are.
    pub programs: Vec<PathBuf>,
    /// Its home folder, as it sees it.
    pub home: PathBuf,
}

impl Spec {
    /// Whether its system is an image's, be that one of ours or the cluster's.
    pub fn has_image(&self) -> bool {
        self.image.is_some() || self.pod.is_some()
    }

    /// The folders among its mounts, outer ones first.
    pub(crate) fn folders(&self) -> Vec<std::ffi::OsString> {
        let mut folders: Vec<_> =
            self.mounts.iter().filter(|mount| mount.source.is_dir()).map(|mount| &mount.target).collect();
        folders.sort();
        folders.into_iter().map(Into::into).collect()
    }

    /// As the guest sees it.
    pub fn temporary_inside(&self) -> PathBuf {
        if self.backend.isolates() { "/tmp".into() } else { self.folder.join("tmp") }
    }

    /// The output folder, as the guest sees it.
    pub fn output_inside(&self) -> &Path {
        if self.backend.isolates() { Path::new("/output") } else { &self.output }
    }
}
