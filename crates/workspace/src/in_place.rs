//! Working on the real folder. Git runs whatever its metadata names, and too many of its files can
//! redirect it to protect them one by one. So the sandbox gets a stand-in for all of it, and its
//! commits are brought over afterwards.

use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rayon::prelude::*;
use sandbox::{Access, Mount};

use crate::ignored::{self, Below};
use crate::project::{locate, relative_to};
use crate::{Manifest, Plan};

const STAND_INS_INSIDE: &str = "/run/steading/git";
const DISARMED_NAME: &str = ".git-from-sandbox";

/// Finds what must be covered, and makes the things that cover it.
pub(crate) fn prepare(plan: &mut Plan) -> Result<()> {
    let folders: Vec<_> = plan.ignored_folders().collect();
    let explored = folders.par_iter().map(|folder| ignored::explore(plan, folder, None));
    let mut covered = explored.try_reduce(Below::default, |a, b| Ok(a.joined(b)))?;
    let files = plan.contents.sources.iter().chain(&plan.contents.ignored);
    covered
        .secrets
        .extend(files.filter(|(path, kind)| plan.withholds(path, *kind)).map(|(path, _)| path.clone()));
    covered.secrets.extend(plan.contents.secret_folders.iter().cloned());
    let folders =
        plan.contents.folders.iter().map(|folder| plan.root.join(folder)).chain([plan.root.clone()]);
    covered.git_folders.extend(folders.filter(|folder| folder.join(".git").symlink_metadata().is_ok()));
    plan.covered = covered;

    fs_err::write(blank_file(plan), "")?;
    for index in 0..plan.contents.repositories.len() {
        fs_err::create_dir(plan.stand_in(index))?;
        fs_err::write(
            plan.stand_in(index).with_extension("link"),
            format!("gitdir: {STAND_INS_INSIDE}/{index}\n"),
        )?;
    }
    Ok(())
}

pub(crate) fn mounts(plan: &Plan) -> Vec<Mount> {
    let root = &plan.root;
    let secrets = plan.covered.secrets.iter().map(|secret| root.join(secret));
    let metadata = plan.covered.git_folders.iter().map(|folder| folder.join(".git"));
    let blank = |path: PathBuf| {
        Mount::new(if path.is_dir() { plan.storage.copy() } else { blank_file(plan) }, path, Access::ReadOnly)
    };
    let mut covers: Vec<_> = secrets.chain(metadata).map(blank).collect();

    for (index, repository) in plan.contents.repositories.iter().enumerate() {
        let work_tree = locate(root, repository.folder.as_ref());
        let (dot_git, stand_in) = (work_tree.join(".git"), plan.stand_in(index));
        if dot_git.is_dir() {
            covers.push(Mount::new(stand_in, dot_git, Access::Writable));
        } else {
            covers.push(Mount::new(stand_in.with_extension("link"), dot_git, Access::ReadOnly));
            covers.push(Mount::new(stand_in, format!("{STAND_INS_INSIDE}/{index}"), Access::Writable));
        }
        // Hooks, included settings and even the metadata can live in the work tree.
        let hooks = repository.config.get("core.hookspath").map(|hooks| work_tree.join(hooks));
        let settings = repository.config.files().map(|file| work_tree.join(file));
        let own_hooks = repository.directories.own.join("hooks").read_dir().into_iter().flatten().flatten();
        let trusted = hooks.into_iter().chain(settings).chain(own_hooks.map(|hook| hook.path()));
        for path in
            trusted.chain([repository.directories.own.clone()]).filter_map(|path| path.canonicalize().ok())
        {
            // Husky keeps its runners in `_`, and the hooks themselves one folder up.
            let path = if path.ends_with(".husky/_") {
                path.with_file_name("").components().collect()
            } else {
                path
            };
            if relative_to(root, &path).is_some() {
                covers.push(Mount::new(&path, &path, Access::ReadOnly));
            }
        }
    }

    // A mount point cannot be renamed. Otherwise the folder around a cover could be swapped for another.
    let parents = covers.iter().flat_map(|cover| cover.target.ancestors().skip(1));
    let mut pinned: Vec<&Path> =
        parents.filter(|parent| parent.starts_with(root)).chain([root.as_path()]).collect();
    pinned.retain(|folder| !covers.iter().any(|cover| folder.starts_with(&cover.target)));
    let pins: Vec<_> =
        pinned.into_iter().map(|folder| Mount::new(folder, folder, Access::Writable)).collect();
    [pins, covers].concat()
}

fn blank_file(plan: &Plan) -> PathBuf {
    plan.storage.workspace().join("blank")
}

impl Manifest {
    /// Renames every `.git` that the sandbox made in the real folder, since the user's git would obey
    /// it. Returns the new names. Nothing may still run in the sandbox.
    pub fn disarm_new_repositories(&self) -> Result<Vec<PathBuf>> {
        let (mut renamed, mut closed) = (Vec::new(), Vec::new());
        let mut folders =
            Vec::from_iter((self.in_place && self.backend.isolates()).then(|| self.project.clone()));
        let is_ours = |path: &Path| self.foreign.iter().any(|foreign| path == foreign);
        while let Some(folder) = folders.pop() {
            // The sandbox could hide one in a folder that can be entered but not listed or changed.
            let mode = folder.symlink_metadata().map_or(0o700, |metadata| metadata.mode());
            let is_closed = mode & 0o700 != 0o700
                && std::fs::set_permissions(&folder, Permissions::from_mode(mode | 0o700)).is_ok();
            closed.extend(is_closed.then(|| (folder.clone(), mode)));
            let dot_git = folder.join(".git");
            if dot_git.symlink_metadata().is_ok() && !self.git_folders.contains(&folder) {
                let names = (0..).map(|n| folder.join(format!("{DISARMED_NAME}{}", "_".repeat(n))));
                let free =
                    names.into_iter().find(|name| name.symlink_metadata().is_err()).unwrap_or_default();
                fs_err::rename(&dot_git, &free)?;
                renamed.push(free);
            }
            let entries = folder.read_dir().into_iter().flatten().flatten();
            let inner = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            folders.extend(inner.map(|entry| entry.path()).filter(|path| *path != dot_git && !is_ours(path)));
        }
        for (folder, mode) in closed.into_iter().rev() {
            fs_err::set_permissions(folder, Permissions::from_mode(mode))?;
        }
        Ok(renamed)
    }
}
