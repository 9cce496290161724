//! Sorts a project's paths into source and ignored. It opens no file and enters no ignored folder, so
//! it is quick enough to come before the sandbox starts.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use diagnostic::Report;
use sandbox::secret_files;
use wire::path::RelativePath;
use worktree::{Kind, Visitor};

use crate::repository::{Listing, Repository};

/// What a folder without git ignores, besides its `.gitignore`.
const PLAIN_FOLDER_EXCLUDES: &str =
    "node_modules/\n.venv/\n__pycache__/\n.pytest_cache/\n.mypy_cache/\n.ruff_cache/\n";

pub(crate) struct Scan<'a> {
    root: &'a Path,
    left_alone: &'a [RelativePath],
    /// For the repository at the root.
    begun: Option<Listing>,
    pub(crate) found: Contents,
}

#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) excludes: String,
    pub(crate) repositories: Vec<Repository>,
    pub(crate) tracked: BTreeSet<RelativePath>,
    /// Parents come before their children.
    pub(crate) folders: Vec<RelativePath>,
    pub(crate) sources: Vec<(RelativePath, Kind)>,
    /// Only the outermost ignored paths.
    pub(crate) ignored: Vec<(RelativePath, Kind)>,
    pub(crate) secret_folders: Vec<RelativePath>,
    pub(crate) warnings: Vec<String>,
}

impl<'a> Scan<'a> {
    pub(crate) fn run(
        root: &'a Path,
        left_alone: &'a [RelativePath],
        begun: Option<Listing>,
    ) -> Result<Contents> {
        let mut excludes = PLAIN_FOLDER_EXCLUDES.to_owned();
        if root.join("Cargo.toml").exists() {
            excludes += "/target/\n";
        }
        let mut scan = Self { root, left_alone, begun, found: Contents::default() };
        worktree::walk(root, &excludes, &mut scan).context("could not read the project")?;
        Ok(Contents { excludes, ..scan.found })
    }
}

impl Visitor for Scan<'_> {
    fn repository(&mut self, folder: Option<&RelativePath>) -> Option<String> {
        let begun = self.begun.take_if(|_| folder.is_none());
        match Repository::read(self.root, folder, begun, &mut self.found.tracked) {
            Ok(repository) => {
                let excludes = repository.excludes.clone();
                self.found.repositories.push(repository);
                Some(excludes)
            }
            Err(error) => {
                let name = folder.map_or("the project".to_owned(), ToString::to_string);
                let reason = Report::of(&error).summary();
                self.found.warnings.push(format!("{name} is treated as a folder without git: {reason}"));
                None
            }
        }
    }

    fn entry(&mut self, path: &RelativePath, kind: Kind, ignored: bool) -> bool {
        let found = &mut self.found;
        if self.left_alone.contains(path) {
            return false;
        }
        let is_tracked =
            || found.tracked.contains(path) || found.tracked.range(path.descendants()).next().is_some();
        let is_secret_folder = kind == Kind::Folder
            && (secret_files::is_secret_folder(path.name()) || ignored && path.name() == b"secrets");
        // An ignored folder goes in whole, so one that holds something which must stay out is entered.
        let holds_left_alone = || self.left_alone.iter().any(|inner| path.descendants().contains(inner));
        if is_secret_folder && !is_tracked() {
            found.secret_folders.push(path.clone());
        } else if ignored && !is_tracked() && !holds_left_alone() {
            found.ignored.push((path.clone(), kind));
        } else if kind == Kind::Folder {
            found.folders.push(path.clone());
            return true;
        } else {
            found.sources.push((path.clone(), kind));
        }
        false
    }

    fn unreadable(&mut self, folder: &RelativePath, error: io::Error) -> io::Result<()> {
        self.found.warnings.push(format!("{folder} is empty in the sandbox: {}", error.kind()));
        Ok(())
    }
}
