//! Makes the agent's commits again on top of the user's, as a rebase would, but without a work tree.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Context, Result};
use tempfile::TempDir;
use wire::checkpoint::ObjectId;
use wire::path::RelativePath;

use crate::apply::Conflicts;
use crate::change::{self, Change, Renames, Version};
use crate::git::{Git, items};
use crate::merge::{self, Contents};

impl Contents for Git {
    fn read(&self, id: &str) -> Result<Vec<u8>> {
        self.output(&["cat-file", "blob", id])
    }

    fn write(&self, content: &[u8]) -> Result<String> {
        Ok(self.store(&["hash-object", "-w", "--no-filters", "--stdin"], content)?.to_string())
    }
}

impl Git {
    /// What changed between two commits, where `None` is the time before the first.
    pub(crate) fn changes(&self, from: Option<&ObjectId>, to: &ObjectId) -> Result<(Vec<Change>, Renames)> {
        let from = from.cloned().map_or_else(|| self.store(&["mktree"], b""), Ok)?;
        let arguments =
            ["diff-tree", "-r", "-z", "-M", "--ignore-submodules=none", from.as_str(), to.as_str()];
        change::parse_raw_diff(&self.output(&arguments)?)
    }

    pub(crate) fn index(&self) -> Result<BTreeMap<RelativePath, Version>> {
        let listing = self.output(&["ls-files", "--stage", "-z"])?;
        let entry = |item: &[u8]| {
            let (header, name) = item.split_at(item.iter().position(|&b| b == b'\t')?);
            let mut fields = str::from_utf8(header).ok()?.split(' ');
            let version = Version::parse(fields.next()?, fields.next()?).ok()??;
            Some((RelativePath::new(&name[1..]).ok()?, version))
        };
        Ok(items(&listing).filter_map(entry).collect())
    }

    pub(crate) fn update_index(&self, changes: &[Change]) -> Result<()> {
        let mut lines = Vec::new();
        let (removed, written): (Vec<_>, Vec<_>) = changes.iter().partition(|change| change.after.is_none());
        for change in removed.into_iter().chain(written) {
            let Some(id) = change.ids().last() else { continue };
            write!(lines, "{:o} {id}\t", change.after.as_ref().map_or(0, |version| version.mode))?;
            lines.extend(change.path.as_bytes().iter().chain(&[0]));
        }
        self.feed(&["update-index", "-z", "--index-info"], |stdin| Ok(stdin.write_all(&lines)?)).map(drop)
    }
}

/// Returns the new tip. `commits` come oldest first; what they do to paths that `skips` is dropped.
pub(crate) fn replay(
    git: &Git,
    commits: &[ObjectId],
    mut tip: Option<ObjectId>,
    skips: impl Fn(&RelativePath) -> bool,
) -> Result<Option<ObjectId>> {
    let scratch = TempDir::new()?;
    let git = git.clone().with("GIT_INDEX_FILE", scratch.path().join("index"));
    git.output(&["read-tree", tip.as_ref().map_or("--empty", ObjectId::as_str)])?;
    let mut current = git.index()?;
    for commit in commits {
        let (mut changes, renames) = git.changes(git.resolve(&format!("{commit}^"))?.as_ref(), commit)?;
        changes.retain(|change| !skips(&change.path));
        let merged = merge::merge(&changes, &current, &git, || Ok(renames))?;
        if !merged.conflicts.is_empty() {
            return Err(Conflicts(merged.conflicts))
                .context("the session's commits do not fit on top of yours");
        }
        git.update_index(&merged.changes)?;
        for Change { path, after, .. } in merged.changes {
            match after {
                Some(version) => current.insert(path, version),
                None => current.remove(&path),
            };
        }
        let tree = git.store(&["write-tree"], b"")?;
        let rewritten = rewrite(&git.output(&["cat-file", "commit", commit.as_str()])?, &tree, tip.as_ref());
        tip = Some(git.store(&["hash-object", "-w", "-t", "commit", "--stdin"], &rewritten)?);
    }
    Ok(tip)
}

/// The same authors, dates, message and merged parents. A signature would no longer hold.
fn rewrite(commit: &[u8], tree: &ObjectId, parent: Option<&ObjectId>) -> Vec<u8> {
    let message_start = memchr::memmem::find(commit, b"\n\n").map_or(commit.len(), |blank| blank + 1);
    let (headers, message) = commit.split_at(message_start);
    let named = |name: &'static str| {
        headers.split_inclusive(|&b| b == b'\n').filter(|line| line.starts_with(name.as_bytes()))
    };
    let start =
        format!("tree {tree}\n{}", parent.map(|parent| format!("parent {parent}\n")).unwrap_or_default());
    let kept =
        named("parent ").skip(1).chain(named("author ")).chain(named("committer ")).chain(named("encoding "));
    [start.as_bytes()].into_iter().chain(kept).chain([message]).collect::<Vec<_>>().concat()
}
