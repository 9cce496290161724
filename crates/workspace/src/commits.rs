//! Brings the agent's commits into the user's repository. They arrive as a pack, which git checks as
//! strictly as one from a stranger.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use wire::checkpoint::ObjectId;
use wire::path::RelativePath;

use crate::blobs::Blobs;
use crate::change::Change;
use crate::checkpoint::Commits;
use crate::git::{Git, items};
use crate::project::locate;
use crate::replay::replay;
use crate::repository::Directories;

/// The length of a pack's header and longest checksum: no object fits beside them.
const EMPTY_PACK_BYTES: u64 = 12 + 32;

/// How one repository's refs and index are to change.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Landing {
    folder: Option<RelativePath>,
    moves: Vec<Move>,
    index: Vec<Change>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Move {
    name: String,
    from: Option<ObjectId>,
    to: Option<ObjectId>,
}

/// What the user is told.
#[derive(Debug, Default)]
pub(crate) struct Account {
    pub(crate) landed: Vec<String>,
    pub(crate) notes: Vec<String>,
    /// Every path that the landed commits touch, from the project's root.
    pub(crate) touched: Vec<RelativePath>,
}

pub(crate) struct Planner<'a> {
    pub(crate) root: &'a Path,
    pub(crate) blobs: &'a Blobs,
    pub(crate) session: &'a str,
    pub(crate) is_protected: &'a dyn Fn(&RelativePath) -> bool,
    pub(crate) account: Account,
}

impl Planner<'_> {
    /// Adds objects to the repository, and changes nothing else.
    pub(crate) fn plan(&mut self, commits: &Commits) -> Result<Landing> {
        let work_tree = locate(self.root, commits.folder.as_ref());
        let git = Git::at(&work_tree);
        let mut pack = fs_err::File::open(self.blobs.path(&commits.pack))?;
        if pack.metadata()?.len() > EMPTY_PACK_BYTES {
            git.feed(&["index-pack", "--strict", "--stdin"], |stdin| {
                Ok(io::copy(&mut pack, stdin).map(drop)?)
            })
            .context("git refused the session's commits")?;
        }

        let mut landing = Landing { folder: commits.folder.clone(), moves: Vec::new(), index: Vec::new() };
        let head = commits.after.head.as_ref();
        let mut strays: Vec<(&str, &ObjectId)> = Vec::new();
        if let Some(head) = head.filter(|&head| Some(head) != commits.before.head.as_ref())
            && !self.plan_head(&git, &work_tree, commits, head, &mut landing)?
        {
            strays.push((commits.after.branch.as_deref().unwrap_or("detached"), head));
        }
        for (name, tip) in &commits.after.tips {
            if git.resolve(&format!("{tip}^{{commit}}"))?.is_none() {
                continue;
            }
            if !head.map_or(Ok(false), |head| is_ancestor(&git, tip, head))? {
                strays.push((name, tip));
            } else if let Some(tag) = name.strip_prefix("refs/tags/") {
                self.account.notes.push(format!("the session's tag {} was not created", tag.escape_debug()));
            }
        }
        for (number, (name, tip)) in strays.into_iter().enumerate() {
            self.plan_side_branch(&git, name, number, tip, &mut landing)?;
        }
        Ok(landing)
    }

    /// Returns whether the commits that the agent had checked out go onto the user's branch.
    fn plan_head(
        &mut self,
        git: &Git,
        work_tree: &Path,
        commits: &Commits,
        head: &ObjectId,
        landing: &mut Landing,
    ) -> Result<bool> {
        let (base, current) = (commits.before.head.as_ref(), git.resolve("HEAD")?);
        let branch = git.line(&["symbolic-ref", "--quiet", "HEAD"])?;
        let descends = base.map_or(Ok(true), |base| is_ancestor(git, base, head))?;
        if descends && current.as_ref().map_or(Ok(false), |current| is_ancestor(git, head, current))? {
            return Ok(true);
        }
        if Directories::of(work_tree)?.is_in_operation() {
            return Ok(false);
        }

        let range = base.map_or(head.to_string(), |base| format!("{base}..{head}"));
        if commits.after.branch != commits.before.branch && holds_known_commits(git, &range)? {
            let note = "the session ended on another line of history: its files arrive, and your branch stays where it is";
            self.account.notes.push(note.into());
            return Ok(false);
        }
        let touched = git.output(&[
            "log",
            "-z",
            "-m",
            "--name-only",
            "--no-renames",
            "--root",
            "--format=",
            &range,
            "--",
        ])?;
        let in_project = |name: &[u8]| RelativePath::within(commits.folder.as_ref(), name);
        let touched = items(&touched).map(in_project).collect::<Result<Vec<_>, _>>()?;
        let is_untouched = current.as_ref() == base && !touched.iter().any(self.is_protected);
        let tip = if is_untouched && (descends || commits.after.branch == branch) {
            self.account
                .notes
                .extend((!descends).then(|| "the session rewrote this branch's history".to_owned()));
            head.clone()
        } else if descends {
            let listing = git.output(&["rev-list", "--reverse", "--first-parent", &range, "--"])?;
            let ids = String::from_utf8(listing)?
                .lines()
                .map(|id| id.to_owned().try_into())
                .collect::<Result<Vec<_>, _>>()?;
            let skips = |path: &RelativePath| {
                in_project(path.as_bytes()).is_ok_and(|path| (self.is_protected)(&path))
            };
            replay(git, &ids, current.clone(), skips)?.context("the session has no commit")?
        } else {
            return Ok(false);
        };

        let index = git.index()?;
        let staged = |change: Change| Change { before: index.get(&change.path).cloned(), ..change };
        landing.index = git.changes(current.as_ref(), &tip)?.0.into_iter().map(staged).collect();
        let new = current.as_ref().map_or(tip.to_string(), |current| format!("{current}..{tip}"));
        let log = git.output(&["log", "--reverse", "--no-show-signature", "--format=%h %s", &new, "--"])?;
        self.account.landed.extend(String::from_utf8_lossy(&log).lines().map(str::to_owned));
        self.account.touched.extend(touched);
        landing.moves.push(Move { name: branch.unwrap_or("HEAD".into()), from: current, to: Some(tip) });
        Ok(true)
    }

    /// Commits that belong on no branch of the user's get one of their own, so that none is lost.
    fn plan_side_branch(
        &mut self,
        git: &Git,
        name: &str,
        number: usize,
        tip: &ObjectId,
        landing: &mut Landing,
    ) -> Result<()> {
        let Some(commit) = git.resolve(&format!("{tip}^{{commit}}"))? else { return Ok(()) };
        let holders = git.output(&["for-each-ref", "--count=1", "--contains", commit.as_str()])?;
        if !holders.is_empty() || landing.moves.iter().any(|planned| planned.to.as_ref() == Some(&commit)) {
            return Ok(());
        }
        let short = name.trim_start_matches("refs/").trim_start_matches("heads/");
        let plain: String =
            short.chars().take(60).map(|c| if c.is_alphanumeric() { c } else { '-' }).collect();
        let mut branch = format!("steading/{}/{plain}", self.session);
        if plain.is_empty() || landing.moves.iter().any(|planned| planned.name.ends_with(&branch)) {
            branch += &format!("-{number}");
        }
        self.account.notes.push(format!("other commits of the session are on the new branch {branch}"));
        landing.moves.push(Move { name: format!("refs/heads/{branch}"), from: None, to: Some(commit) });
        Ok(())
    }
}

impl Landing {
    pub(crate) fn reversed(&self) -> Self {
        let back =
            |Move { name, from, to }: &Move| Move { name: name.clone(), from: to.clone(), to: from.clone() };
        Self {
            folder: self.folder.clone(),
            moves: self.moves.iter().map(back).collect(),
            index: self.index.iter().map(Change::reversed).collect(),
        }
    }

    /// Whether every ref is where this landing starts from.
    pub(crate) fn can_start(&self, root: &Path) -> Result<bool> {
        let git = Git::at(&locate(root, self.folder.as_ref()));
        self.moves.iter().try_fold(true, |can, step| Ok(can && git.resolve(&step.name)? == step.from))
    }

    /// Moves all refs or none, and then the index.
    pub(crate) fn perform(&self, root: &Path, reason: &str) -> Result<()> {
        let git = Git::at(&locate(root, self.folder.as_ref()));
        let instruction = |Move { name, from, to }: &Move| match (from, to) {
            (Some(from), Some(to)) => format!("update {name} {to} {from}\n"),
            (None, Some(to)) => format!("create {name} {to}\n"),
            (Some(from), None) => format!("delete {name} {from}\n"),
            (None, None) => String::new(),
        };
        let instructions: String = self.moves.iter().map(instruction).collect();
        let arguments = ["update-ref", "--no-deref", "-m", reason, "--stdin"];
        git.feed(&arguments, |stdin| Ok(stdin.write_all(instructions.as_bytes())?))?;
        if self.index.is_empty() {
            return Ok(());
        }
        let current = git.index()?;
        let pending = self.index.iter().filter(|change| current.get(&change.path) != change.after.as_ref());
        let pending: Vec<_> = pending
            .map(|change| Change { before: current.get(&change.path).cloned(), ..change.clone() })
            .collect();
        if pending.is_empty() { Ok(()) } else { git.without_filters()?.update_index(&pending) }
    }
}

/// Whether any commit in `range` is on a branch or under a tag already.
fn holds_known_commits(git: &Git, range: &str) -> Result<bool> {
    let new =
        git.line(&["rev-list", "--count", range, "--not", "--branches", "--remotes", "--tags", "--"])?;
    Ok(new != git.line(&["rev-list", "--count", range, "--"])?)
}

fn is_ancestor(git: &Git, older: &ObjectId, newer: &ObjectId) -> Result<bool> {
    Ok(git.line(&["merge-base", "--is-ancestor", older.as_str(), newer.as_str()])?.is_some())
}
