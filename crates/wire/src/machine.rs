//! What the host and the guest of a virtual machine agree on, before and beside the link.

use std::ffi::OsString;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Stamp;
use crate::path::RelativePath;

/// The guest, and what it needs in order to run in any image.
pub const TOOLS: &str = "/run/steading/tools";
/// Where the machine's own disk is mounted, or the pod's volume.
pub const DISK: &str = "/run/steading/disk";
/// In the initramfs: the modules that lead to the disks and the link, to be loaded in the order of their names.
pub const BOOT_MODULES: &str = "/modules";
/// On the disk of modules. Each line is a name or alias, and then the modules to load for it, in order.
pub const MODULE_INDEX: &str = "index";

/// The guest's arguments: be the first process, with the link on one of the next two.
pub const INIT_COMMAND: &str = "init";
pub const OVER_VSOCK: &str = "vsock";
pub const OVER_SERIAL: &str = "serial";
/// After those: a snapshot is to be taken, and the first link is only a rehearsal.
pub const REHEARSE: &str = "rehearse";
/// Its folders. They are in the usual places of projects, which the layer over the image then has already.
pub const STAGES: [&str; 3] = ["/home/rehearsal-1", "/tmp/rehearsal-2", "/var/tmp/rehearsal-3"];
/// Or this, and the id of the image. What a machine has changed in another image does not fit this one.
pub const ON_IMAGE: &str = "on";
pub const MODPROBE_COMMAND: &str = "modprobe";
/// How the guest's first line on the console starts.
pub const BOOTED: &str = "steading: booted Linux";
pub const VSOCK_PORT: u32 = 1024;
/// A connection there starts with eight bytes: these if it is the link, or else the number of a lifeline.
pub const NO_LIFELINE: u64 = 0;

/// The disks are told apart by the labels of their file systems.
pub const IMAGE_LABEL: &str = "image";
pub const MODULES_LABEL: &str = "modules";
pub const OWN_LABEL: &str = "own";

/// What makes a machine itself, when it may be one of many from an old snapshot.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Machine {
    pub time: SystemTime,
    pub seed: [u8; 32],
    /// Folders that hide what the image has there, and last across boots. Outer ones come first.
    pub folders: Vec<OsString>,
}

/// Then a tar stream from the host, and as many [`Question`]s as it says. The guest answers each with a
/// `Result<Stamps, String>` once the files are in place, and ends with an [`crate::Ack`] once they are on its disk.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Delivery {
    /// These are made so once all has arrived.
    pub read_only: Vec<OsString>,
    pub questions: usize,
    /// The host does not wait for that end, so it may be put off while nothing else is written. The guest then
    /// reports no later write until the host has ended the stream too.
    pub may_wait: bool,
}

/// About `files` below `root`, and git's metadata in `repositories`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Question {
    pub root: OsString,
    pub files: Vec<RelativePath>,
    pub repositories: Vec<OsString>,
}

/// In the order of the question.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stamps {
    pub files: Vec<Option<Stamp>>,
    pub repositories: Vec<u64>,
}
