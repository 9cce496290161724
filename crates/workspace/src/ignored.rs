//! Ignored folders: dependencies and build output. They go in so that builds are warm.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rayon::prelude::*;
use sandbox::secret_files::{self, Among};
use wire::path::RelativePath;
use worktree::Kind;

use crate::copy::{copy_entry, finish_folder};
use crate::{Plan, dependencies};

/// An overlay costs about as much as copying this many files, and cannot be renamed or removed.
const OVERLAY_ENTRIES: u64 = 200;
/// Where many small folders add up to more than this, the largest become overlays too.
const COPIED_ENTRIES: u64 = 3000;
const SMALLEST_OVERLAY: u64 = 20;
const MOST_OVERLAYS: usize = 256;
/// A file counts as one more entry for each of these that it holds.
const ENTRY_BYTES: u64 = 128 << 10;

/// What was met below a folder.
#[derive(Debug, Default)]
pub(crate) struct Below {
    pub(crate) secrets: Vec<RelativePath>,
    /// The folders that hold a `.git`.
    pub(crate) git_folders: Vec<PathBuf>,
    /// The `node_modules` that hold compiled code.
    pub(crate) compiled: BTreeSet<RelativePath>,
}

impl Below {
    pub(crate) fn joined(mut self, other: Self) -> Self {
        self.secrets.extend(other.secrets);
        self.git_folders.extend(other.git_folders);
        self.compiled.extend(other.compiled);
        self
    }

    /// What a sandbox must not get. A clone among the dependencies may have a token in its config.
    pub(crate) fn hidden(&self, root: &Path) -> impl Iterator<Item = PathBuf> {
        self.secrets
            .iter()
            .map(|secret| root.join(secret))
            .chain(self.git_folders.iter().map(|clone| clone.join(".git")))
    }
}

pub(crate) fn worth_overlaying(root: &Path, folders: Vec<&RelativePath>) -> Vec<RelativePath> {
    let mut weighed: Vec<_> =
        folders.into_iter().map(|folder| (weight(&root.join(folder), 0), folder)).collect();
    weighed.sort_by(|a, b| b.cmp(a));
    let mut left: u64 = weighed.iter().map(|(weight, _)| weight).sum();
    let is_worth = |&(weight, _): &(u64, _)| {
        let worth = weight >= OVERLAY_ENTRIES || left > COPIED_ENTRIES && weight >= SMALLEST_OVERLAY;
        left -= weight;
        worth
    };
    weighed.into_iter().take(MOST_OVERLAYS).take_while(is_worth).map(|(_, folder)| folder.clone()).collect()
}

/// Adds the folder's entries to `sum`, but stops counting once it is worth an overlay.
fn weight(folder: &Path, mut sum: u64) -> u64 {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if sum >= OVERLAY_ENTRIES {
            break;
        }
        sum = match entry.metadata() {
            Ok(metadata) if metadata.is_dir() => weight(&entry.path(), sum + 1),
            Ok(metadata) => sum + 1 + metadata.len() / ENTRY_BYTES,
            Err(_) => sum,
        };
    }
    sum
}

/// Looks for secrets below an ignored folder, and copies all else if given a root to copy to.
pub(crate) fn explore(plan: &Plan, folder: &RelativePath, copy: Option<&Path>) -> Result<Below> {
    let source = plan.root.join(folder);
    let is_packages = |name: &[u8]| matches!(name, b"node_modules" | b"site-packages" | b"vendor");
    let among = if folder.as_bytes().split(|&b| b == b'/').any(is_packages) {
        Among::Packages
    } else {
        Among::Generated
    };

    let (mut below, mut folders) = (Below::default(), Vec::new());
    for entry in source.read_dir().into_iter().flatten().flatten() {
        let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { continue };
        let Ok(path) = RelativePath::within(Some(folder), name.as_bytes()) else {
            below.git_folders.extend((name == ".git").then(|| source.clone()));
            continue;
        };
        below.compiled.extend(dependencies::holding_compiled(&path));
        let is_secret = kind.is_dir() && secret_files::is_secret_folder(path.name())
            || kind.is_file() && secret_files::is_secret_file(&entry.path(), among);
        if is_secret && !plan.is_included(&path) {
            below.secrets.push(path);
        } else if kind.is_dir() {
            folders.push(path);
        } else if let Some(copy) = copy.filter(|_| kind.is_file() || kind.is_symlink()) {
            let kind = if kind.is_file() { Kind::File } else { Kind::Symlink };
            copy_entry(&entry.path(), kind, Some(&copy.join(path)), None)?;
        }
    }
    let deeper = folders.par_iter().map(|folder| explore(plan, folder, copy));
    let deeper = deeper.try_reduce(Below::default, |a, b| Ok(a.joined(b)))?;
    if let Some(copy) = copy {
        finish_folder(&source, &copy.join(folder))?;
    }
    Ok(below.joined(deeper))
}
