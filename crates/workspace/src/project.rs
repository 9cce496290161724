//! Which folder a session works on.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use diagnostic::problem;
use wire::path::RelativePath;

use crate::git::Git;

const SYSTEM_FOLDERS: &[&str] =
    &["/", "/dev", "/etc", "/home", "/proc", "/run", "/sys", "/tmp", "/usr", "/var"];

#[derive(Debug, Clone)]
pub struct Project {
    /// The repository that holds `directory`, or else `directory` itself.
    pub root: PathBuf,
    /// Where the user is.
    pub directory: PathBuf,
}

impl Project {
    /// The name and address under which the user commits here, as far as git knows them.
    pub fn committer(&self) -> [String; 2] {
        ["user.name", "user.email"]
            .map(|key| Git::at(&self.root).line(&["config", key]).ok().flatten().unwrap_or_default())
    }

    /// Both paths must be real ones.
    pub fn around(directory: PathBuf, home: &Path) -> Result<Self> {
        let is_too_wide =
            |folder: &Path| folder == home || SYSTEM_FOLDERS.iter().any(|system| folder == *system);
        let shown = directory.display();
        if is_too_wide(&directory) {
            let what = if directory == home { "your home folder" } else { "a system folder" };
            return Err(problem(
                format!("{shown} is {what}, which is never given to a sandbox"),
                "run steading in a project's folder, or in an empty one",
            ));
        }
        if directory.to_str().is_none() {
            return Err(problem(format!("the name of {shown} is not UTF-8"), "rename the folder"));
        }
        // A repository of dotfiles is no reason to copy the home folder.
        let mut enclosing = directory.ancestors().take_while(|folder| !is_too_wide(folder));
        let repository = enclosing.find(|folder| folder.join(".git").exists());
        let is_part_of = |root: &&Path| {
            relative_to(root, &directory).is_none_or(|folder| !worktree::is_ignored_folder(root, &folder))
        };
        Ok(Self { root: repository.filter(is_part_of).unwrap_or(&directory).to_owned(), directory })
    }
}

/// `None` unless `path` is strictly below `root`.
pub(crate) fn relative_to(root: &Path, path: &Path) -> Option<RelativePath> {
    RelativePath::new(path.strip_prefix(root).ok()?.as_os_str().as_bytes()).ok()
}

/// `folder` below `root`, where `None` is the root.
pub(crate) fn locate(root: &Path, folder: Option<&RelativePath>) -> PathBuf {
    folder.map_or(root.to_owned(), |folder| root.join(folder))
}
