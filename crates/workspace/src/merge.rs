//! Three-way merging of the sandbox's changes with the user's, for files and for commits alike.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use tempfile::TempDir;
use wire::path::RelativePath;

use crate::change::{Change, Renames, Version};
use crate::git::Git;

/// Wherever the versions' contents are kept.
pub(crate) trait Contents {
    fn read(&self, id: &str) -> Result<Vec<u8>>;
    fn write(&self, content: &[u8]) -> Result<String>;
}

#[derive(Debug)]
pub struct Conflict {
    pub path: RelativePath,
    pub reason: &'static str,
}

#[derive(Default)]
pub(crate) struct Merged {
    /// From what the user has now to the result.
    pub(crate) changes: Vec<Change>,
    /// Where both sides' edits were combined.
    pub(crate) combined: Vec<RelativePath>,
    pub(crate) conflicts: Vec<Conflict>,
}

/// Carries `changes` over to `current`, which has the user's version of each of their paths, if any.
/// `renames` is asked only when the user changed a file that the other side removed.
pub(crate) fn merge(
    changes: &[Change],
    current: &BTreeMap<RelativePath, Version>,
    contents: &impl Contents,
    renames: impl FnOnce() -> Result<Renames>,
) -> Result<Merged> {
    let is_stranded = |change: &Change| {
        change.after.is_none()
            && current.get(&change.path).is_some_and(|ours| Some(ours) != change.before.as_ref())
    };
    let renames = if changes.iter().any(is_stranded) { renames()? } else { Renames::new() };
    // The user's edits follow a file to its new name.
    let followed: BTreeMap<_, _> = (changes.iter().filter(|change| is_stranded(change)))
        .filter_map(|change| {
            Some((renames.get(&change.path).filter(|new| !current.contains_key(*new))?, change))
        })
        .collect();

    let mut merged = Merged::default();
    for change in changes {
        let (path, existing) = (&change.path, current.get(&change.path));
        let (base, ours) = match followed.get(path) {
            Some(old) => (old.before.as_ref(), current.get(&old.path)),
            None => (change.before.as_ref(), existing),
        };
        let theirs = change.after.as_ref();
        let has_moved = renames.get(path).is_some_and(|new| followed.contains_key(new));
        let result = match (base, ours, theirs) {
            _ if has_moved || ours == base || ours == theirs => Ok(theirs.cloned()),
            _ if theirs == base => Ok(ours.cloned()),
            (Some(base), Some(ours), Some(theirs)) => combine(base, ours, theirs, contents)?.map(|version| {
                merged.combined.push(path.clone());
                Some(version)
            }),
            (None, ..) => Err("both sides created it"),
            (_, None, _) => Err("you removed or renamed it, and the other side changed it"),
            (_, _, None) => Err("you changed it, and the other side removed it"),
        };
        match result {
            Ok(after) if after.as_ref() == existing => {}
            Ok(after) => merged.changes.push(Change { path: path.clone(), before: existing.cloned(), after }),
            Err(reason) => merged.conflicts.push(Conflict { path: path.clone(), reason }),
        }
    }
    Ok(merged)
}

fn combine(
    base: &Version,
    ours: &Version,
    theirs: &Version,
    contents: &impl Contents,
) -> Result<Result<Version, &'static str>> {
    if ![base, ours, theirs].iter().all(|version| version.is_regular()) {
        return Ok(Err("both sides changed it, and it is not a regular file"));
    }
    let mode = if ours.mode == base.mode { theirs.mode } else { ours.mode };
    if ours.id == base.id || ours.id == theirs.id {
        return Ok(Ok(Version { mode, id: theirs.id.clone() }));
    }
    if theirs.id == base.id {
        return Ok(Ok(Version { mode, id: ours.id.clone() }));
    }

    let folder = TempDir::new()?;
    for (name, version) in [("ours", ours), ("base", base), ("theirs", theirs)] {
        // The content is missing where an applied file was too large to keep for undoing.
        match contents.read(&version.id) {
            Ok(content) if !content.contains(&0) => fs_err::write(folder.path().join(name), content)?,
            _ => return Ok(Err("both sides changed it, and it is binary or too large to merge")),
        }
    }
    let merging =
        Git::at(folder.path()).start(&["merge-file", "--stdout", "--quiet", "ours", "base", "theirs"])?;
    match merging.exit_code_and_output()? {
        (Some(0), text) => Ok(Ok(Version { mode, id: contents.write(&text)? })),
        (Some(1..=127), _) => Ok(Err("both sides changed the same lines")),
        _ => bail!("git merge-file failed"),
    }
}
