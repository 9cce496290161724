//! One path's change, whether in a work tree, an index or a commit.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use wire::checkpoint::Mode;
use wire::path::RelativePath;

use crate::git::items;

pub(crate) const FILE: u32 = 0o100_644;
pub(crate) const EXECUTABLE: u32 = 0o100_755;
pub(crate) const SYMLINK: u32 = 0o120_000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// As git writes it.
    pub(crate) mode: u32,
    /// Names the content in whichever store holds it.
    pub(crate) id: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub path: RelativePath,
    pub before: Option<Version>,
    pub after: Option<Version>,
}

/// From each old name to its new one.
pub(crate) type Renames = BTreeMap<RelativePath, RelativePath>;

impl Version {
    pub(crate) fn new(mode: Mode, id: String) -> Self {
        let mode = match mode {
            Mode::File => FILE,
            Mode::Executable => EXECUTABLE,
            Mode::Symlink => SYMLINK,
        };
        Self { mode, id }
    }

    /// `None` for the mode with which git says that there is no file.
    pub(crate) fn parse(mode: &str, id: &str) -> Result<Option<Self>> {
        let mode = u32::from_str_radix(mode, 8)?;
        Ok((mode != 0).then(|| Self { mode, id: id.to_owned() }))
    }

    pub(crate) fn kind(&self) -> Mode {
        match self.mode {
            EXECUTABLE => Mode::Executable,
            SYMLINK => Mode::Symlink,
            _ => Mode::File,
        }
    }

    pub(crate) fn is_regular(&self) -> bool {
        matches!(self.mode, FILE | EXECUTABLE)
    }
}

impl Change {
    pub(crate) fn reversed(&self) -> Self {
        Self { path: self.path.clone(), before: self.after.clone(), after: self.before.clone() }
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = &str> {
        self.before.iter().chain(&self.after).map(|version| version.id.as_str())
    }
}

/// Reads the output of `git diff-tree -r -z -M`. A rename is a deletion and an addition.
pub(crate) fn parse_raw_diff(listing: &[u8]) -> Result<(Vec<Change>, Renames)> {
    let (mut changes, mut renames) = (Vec::new(), Renames::new());
    let mut items = items(listing);
    while let Some(header) = items.next() {
        let header: Vec<&str> = str::from_utf8(header)?.trim_start_matches(':').split(' ').collect();
        let [old_mode, new_mode, old_id, new_id, status] = header[..] else {
            anyhow::bail!("git gave an odd diff")
        };
        let (before, after) = (Version::parse(old_mode, old_id)?, Version::parse(new_mode, new_id)?);
        let mut path =
            || -> Result<_> { Ok(RelativePath::new(items.next().context("git gave an odd diff")?)?) };
        if status.starts_with('R') {
            let (old, new) = (path()?, path()?);
            renames.insert(old.clone(), new.clone());
            changes.push(Change { path: old, before, after: None });
            changes.push(Change { path: new, before: None, after });
        } else {
            changes.push(Change { path: path()?, before, after });
        }
    }
    Ok((changes, renames))
}
