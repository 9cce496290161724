//! One of the user's git repositories, and the stand-in for its metadata that a sandbox gets.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use wire::checkpoint::Refs;
use wire::path::RelativePath;

use crate::copy::copy_file;
use crate::git::{Git, Running, items};
use crate::git_config::{self, Config};
use crate::project::locate;

/// Git's own bound on how far borrowed object stores may nest.
const ALTERNATE_DEPTH: usize = 5;

/// While one of these exists, git is in the middle of something that a new commit would confuse.
const OPERATIONS: &[&str] =
    &["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply"];

pub(crate) struct Repository {
    pub(crate) folder: Option<RelativePath>,
    pub(crate) config: Config,
    work_tree: PathBuf,
    /// The ignore rules that live outside the work tree.
    pub(crate) excludes: String,
    /// Its own object store, then those that it borrows from.
    pub(crate) object_stores: Vec<PathBuf>,
    pub(crate) directories: Directories,
}

pub(crate) struct Directories {
    pub(crate) own: PathBuf,
    /// What the work trees of one repository share.
    common: PathBuf,
}

impl Directories {
    pub(crate) fn is_in_operation(&self) -> bool {
        OPERATIONS.iter().any(|name| self.own.join(name).exists())
    }

    pub(crate) fn of(work_tree: &Path) -> Result<Self> {
        let dot_git = work_tree.join(".git");
        let own = if dot_git.is_dir() {
            dot_git
        } else {
            let pointer = fs_err::read_to_string(&dot_git)?;
            work_tree.join(pointer.strip_prefix("gitdir: ").context(".git names no repository")?.trim_end())
        };
        let common =
            std::fs::read_to_string(own.join("commondir")).map_or(own.clone(), |to| own.join(to.trim_end()));
        Ok(Self { own, common })
    }
}

/// The command that lists a repository's tracked files, while it runs.
pub(crate) struct Listing(Result<Running>);

impl Listing {
    pub(crate) fn start(work_tree: &Path) -> Self {
        Self(Git::at(work_tree).start(&["ls-files", "-z"]))
    }
}

impl Repository {
    /// Also adds the files that it tracks to `tracked`.
    pub(crate) fn read(
        root: &Path,
        folder: Option<&RelativePath>,
        begun: Option<Listing>,
        tracked: &mut BTreeSet<RelativePath>,
    ) -> Result<Self> {
        let work_tree = locate(root, folder);
        let Listing(files) = begun.unwrap_or_else(|| Listing::start(&work_tree));
        let config = Git::at(&work_tree).output(git_config::LISTING);
        let (files, config) = (files?.output()?, Config::parse(&config?));

        let directories = Directories::of(&work_tree)?;
        let rules = [global_excludes(&config, &work_tree), Some(directories.common.join("info/exclude"))];
        let rules = rules.into_iter().flatten().filter_map(|file| std::fs::read(file).ok());
        let excludes =
            rules.map(|text| String::from_utf8_lossy(&text).trim_start_matches('\u{feff}').to_owned() + "\n");

        let mut object_stores = Vec::new();
        add_object_store(&directories.common.join("objects"), ALTERNATE_DEPTH, &mut object_stores);
        tracked.extend(items(&files).flat_map(|name| RelativePath::within(folder, name)));
        Ok(Self {
            folder: folder.cloned(),
            work_tree,
            excludes: excludes.collect(),
            config,
            object_stores,
            directories,
        })
    }

    /// Where git will not behave inside as it does outside.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let operation = self.directories.is_in_operation().then(|| {
            format!(
                "git is in the middle of a merge, rebase or pick in {}; the sandbox gets the files, but you must finish it here",
                self.work_tree.display()
            )
        });
        let filters = self.config.broken_filters().into_iter().map(|filter| {
            format!("git's filter \"{filter}\" may hold a key and stays out, so git in the sandbox refuses the files that need it")
        });
        operation.into_iter().chain(filters)
    }

    pub(crate) fn refs(&self) -> Result<Refs> {
        let git = Git::at(&self.work_tree);
        let branch = match self.config.get("extensions.refstorage") {
            Some(_) => git.line(&["symbolic-ref", "--quiet", "HEAD"])?,
            None => fs_err::read_to_string(self.directories.own.join("HEAD"))?
                .trim_end()
                .strip_prefix("ref: ")
                .map(Into::into),
        };
        Ok(Refs::parse(&git.start(&["show-ref", "--head"])?.answer()?.unwrap_or_default(), branch))
    }

    /// Writes fresh metadata to `git_dir`: the same refs and index, no hooks, no credentials, and the
    /// objects borrowed from `object_stores`.
    pub(crate) fn write_stand_in(
        &self,
        git_dir: &Path,
        refs: &Refs,
        object_stores: &[PathBuf],
    ) -> Result<()> {
        for folder in ["objects/info", "refs", "info"] {
            fs_err::create_dir_all(git_dir.join(folder))?;
        }
        let head = match (&refs.branch, &refs.head) {
            (Some(branch), _) => format!("ref: {branch}\n"),
            (None, commit) => format!("{}\n", commit.as_ref().context("HEAD names nothing")?),
        };
        // A stash can hold untracked files. With no name for it, nobody comes across it.
        let tips = refs.tips.iter().filter(|(name, _)| *name != "refs/stash");
        fs_err::write(git_dir.join("HEAD"), head)?;
        fs_err::write(
            git_dir.join("packed-refs"),
            tips.map(|(name, id)| format!("{id} {name}\n")).collect::<String>(),
        )?;
        fs_err::write(git_dir.join("config"), self.config.for_sandbox())?;
        fs_err::write(git_dir.join("info/exclude"), &self.excludes)?;
        borrow_objects(git_dir, object_stores)?;

        let Directories { own, common } = &self.directories;
        let shared_indexes =
            own.read_dir()?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
        let shared_indexes =
            shared_indexes.filter(|name| name.starts_with("sharedindex.")).map(|name| (own, name));
        let files =
            [(own, "index"), (own, "info/sparse-checkout"), (common, "shallow"), (common, "info/attributes")];
        for (folder, name) in
            files.map(|(folder, name)| (folder, name.to_owned())).into_iter().chain(shared_indexes)
        {
            if let Ok(file) = fs_err::File::open(folder.join(&name)) {
                copy_file(file.file(), &file.metadata()?, None, &git_dir.join(name))?;
            }
        }
        Ok(())
    }
}

pub(crate) fn borrow_objects(git_dir: &Path, stores: &[PathBuf]) -> Result<()> {
    let alternates = stores.iter().flat_map(|store| [store.as_os_str().as_bytes(), b"\n"]);
    Ok(fs_err::write(git_dir.join("objects/info/alternates"), alternates.collect::<Vec<_>>().concat())?)
}

fn global_excludes(config: &Config, work_tree: &Path) -> Option<PathBuf> {
    let home = std::env::home_dir()?;
    let settings = std::env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty());
    Some(match config.get("core.excludesfile") {
        Some(file) => file.strip_prefix("~/").map_or(work_tree.join(file), |rest| home.join(rest)),
        None => settings.map_or(home.join(".config"), PathBuf::from).join("git/ignore"),
    })
}

fn add_object_store(store: &Path, depth: usize, stores: &mut Vec<PathBuf>) {
    // The list of alternates is one of the project's files, so it may name nothing but object stores.
    let is_store = |store: &PathBuf| store.ends_with("objects") && store.with_file_name("HEAD").is_file();
    let real = store.canonicalize().ok().filter(|real| stores.is_empty() || is_store(real));
    let Some(store) = real.filter(|store| !stores.contains(store)) else { return };
    let alternates = std::fs::read_to_string(store.join("info/alternates")).unwrap_or_default();
    stores.push(store.clone());
    for line in alternates.lines().filter(|_| depth > 0) {
        add_object_store(&store.join(line), depth - 1, stores);
    }
}
