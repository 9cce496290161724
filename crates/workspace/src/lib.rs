//! A project's way into a sandbox and back: the private copy, its checkpoint, `diff` and `apply`.
//!
//! Once a guest has run, the host never reads the copy again. It only deletes it.

mod apply;
mod base;
mod blobs;
mod change;
mod checkpoint;
mod commits;
mod copy;
mod delivery;
mod dependencies;
mod git;
mod git_config;
mod hazards;
mod history;
mod ignored;
mod in_place;
mod install;
mod instructions;
mod manifest;
mod merge;
mod patch;
mod plan;
mod project;
mod removal;
mod replay;
mod repository;
mod restore;
mod scan;
mod storage;
mod sync;
mod trial;

pub use crate::apply::{Applied, Conflicts};
pub use crate::base::KeptBase;
pub use crate::change::Change;
pub use crate::checkpoint::{Checkpoint, Commits, patiently};
pub use crate::delivery::{Delivered, Parcel, Undelivered, deliver, send_files, send_parcels};
pub use crate::dependencies::holds_more;
pub use crate::hazards::Hazard;
pub use crate::manifest::Manifest;
pub use crate::patch::PatchStyle;
pub use crate::plan::{Filled, Options, Plan, Planning};
pub use crate::project::Project;
pub use crate::removal::remove_tree;
pub use crate::storage::{Storage, load, save_for_good as save};
pub use crate::sync::Synced;
pub use crate::trial::{Trial, fingerprint};
