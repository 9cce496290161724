//! Brings a project into a sandbox in two steps: a quick plan that gives the mounts, and the filling,
//! which goes on while the sandbox starts and the model thinks.

use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use sandbox::secret_files::{self, Among};
use sandbox::{Access, Backend, Mount};
use wire::checkpoint::{self, Stamp};
use wire::path::RelativePath;
use worktree::Kind;

use crate::copy::{Copied, Originals, Uncopied, copy_entry, copy_files, finish_folder};
use crate::ignored::{self, Below};
use crate::manifest::{Manifest, Source};
use crate::project::{locate, relative_to};
use crate::repository::{Listing, Repository};
use crate::scan::{Contents, Scan};
use crate::{Checkpoint, Delivered, Parcel, Project, Storage, dependencies, in_place, restore};

pub(crate) const OBJECTS_INSIDE: &str = "/run/steading/objects";
/// Fewer files than this are not worth handing to another thread.
const FILES_PER_TASK: usize = 32;
/// Copying more would hold the launch up.
const FILES_BEFORE_LAUNCH: usize = 500;

#[derive(Debug, Clone, Default)]
pub struct Options {
    pub backend: Backend,
    /// Its id. The host's toolchains are then absent.
    pub image: Option<String>,
    pub in_place: bool,
    /// Nothing in the project can be changed, where the back end can see to that.
    pub is_read_only: bool,
    /// It is to outlast the project's folder, so it borrows nothing from there.
    pub is_lasting: bool,
    /// Paths below the root that go in although they look like secrets.
    pub include: Vec<PathBuf>,
    /// Real paths that are not the project's even where they lie in it: the home, steading's, mounts.
    pub foreign: Vec<PathBuf>,
}

pub struct Plan {
    pub(crate) root: PathBuf,
    pub(crate) storage: Storage,
    pub(crate) options: Options,
    pub(crate) contents: Contents,
    foreign: Vec<RelativePath>,
    /// The ignored folders that are mounted and not copied.
    overlaid: Vec<RelativePath>,
    /// The ignored folders that stay out, each with the reason.
    left_out: Vec<(RelativePath, &'static str)>,
    /// The work of a session that goes on.
    restored: Checkpoint,
    /// In place, secrets must be known before the start, since only a mount can cover them.
    pub(crate) covered: Below,
}

/// A workspace that is ready, and what the user should know about it.
pub struct Filled {
    pub manifest: Manifest,
    /// Files that stayed out, and settings of git.
    pub withheld: Vec<String>,
    /// They went in, since history holds them anyway.
    pub tracked_secrets: Vec<String>,
    pub warnings: Vec<String>,
    /// The dependencies that need installing again, each with the reason.
    pub to_install: Vec<String>,
    /// For a virtual machine: what is still to be delivered.
    pub parcels: Vec<Parcel>,
    /// Once that is done.
    pub delivered: Option<Delivered>,
}

enum Placed {
    /// With its metadata, if it is only among the originals.
    Source(Source, Option<Box<Metadata>>),
    Ignored(Stamp),
    Withheld,
    Unreadable,
}

/// A plan whose scan goes on in the background.
pub struct Planning {
    root: PathBuf,
    pub options: Options,
    foreign: Vec<RelativePath>,
    scan: JoinHandle<Result<Contents>>,
}

impl Options {
    fn has_image(&self) -> bool {
        self.image.is_some() || self.backend.is_machine()
    }
}

impl Planning {
    pub fn start(project: &Project, options: Options) -> Self {
        let root = project.root.clone();
        let foreign: Vec<_> = options.foreign.iter().filter_map(|path| relative_to(&root, path)).collect();
        let (scanned, left_alone) = (root.clone(), foreign.clone());
        // A new thread can wait milliseconds for its turn, while a new program gets an idle core at once.
        // Only one: a second would queue behind it, and keep this thread waiting.
        // A machine takes longer to start than the scan does.
        let begun =
            (!options.backend.is_machine() && root.join(".git").exists()).then(|| Listing::start(&root));
        Self {
            root,
            options,
            foreign,
            scan: std::thread::spawn(move || Scan::run(&scanned, &left_alone, begun)),
        }
    }
}

impl Plan {
    pub fn new(Planning { root, options, foreign, scan }: Planning, storage: Storage) -> Result<Self> {
        let contents = scan.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let mut plan = Self {
            root,
            restored: storage.checkpoint()?.unwrap_or_default(),
            storage,
            options,
            contents,
            foreign,
            overlaid: Vec::new(),
            left_out: Vec::new(),
            covered: Below::default(),
        };
        plan.admit_included_folders();
        fs_err::create_dir_all(plan.storage.copy())?;
        let Self { contents, restored, .. } = &mut plan;
        contents.sources.retain(|(path, _)| !restored.displaces(path));
        contents.ignored.retain(|(path, kind)| *kind == Kind::Folder || !restored.displaces(path));
        if plan.options.in_place {
            ensure!(
                !plan.restored.has_work(),
                "the session has changes that are not applied, so it cannot go on in place"
            );
            in_place::prepare(&mut plan)?;
        } else if plan.options.backend.isolates() {
            if plan.options.has_image() {
                let is_machine = plan.options.backend.is_machine();
                let reason = |folder: &RelativePath| {
                    Some((folder.clone(), dependencies::why_out(&plan.root.join(folder), is_machine)?))
                };
                plan.left_out = plan.ignored_folders().filter_map(reason).collect();
            }
            plan.overlaid = ignored::worth_overlaying(
                &plan.root,
                plan.admitted_folders().filter(|folder| !plan.restored.has_file_below(folder)).collect(),
            );
        }
        if plan.options.is_lasting && !plan.options.backend.is_machine() {
            plan.forgo_overlays();
        }
        Ok(plan)
    }

    /// Ignored folders are then copied, which is slower and just as private.
    pub fn forgo_overlays(&mut self) {
        self.overlaid.clear();
    }

    /// Whether the copy can be made while the sandbox is launched: it is small, and nothing is mounted in it.
    pub fn can_fill_early(&self) -> bool {
        let files = self.contents.sources.len() + self.contents.ignored.len();
        files <= FILES_BEFORE_LAUNCH
            && self.overlaid.is_empty()
            && self.foreign.is_empty()
            && !self.options.in_place
    }

    pub fn is_repository(&self) -> bool {
        self.contents.repositories.iter().any(|repository| repository.folder.is_none())
    }

    /// Where the guest finds `path`, a path in the project.
    pub fn inside(&self, path: &Path) -> PathBuf {
        match path.strip_prefix(&self.root) {
            Ok(rest) if !self.options.backend.isolates() && !self.options.in_place => {
                self.storage.copy().components().chain(rest.components()).collect()
            }
            _ => path.to_owned(),
        }
    }

    pub fn mounts(&self) -> Vec<Mount> {
        let overlay =
            |folder| Mount::new(self.root.join(folder), self.root.join(folder), Access::CopyOnWrite);
        // A machine gets them as plain folders.
        let overlaid = self.overlaid.iter().filter(|_| !self.options.backend.is_machine());
        self.essential_mounts()
            .into_iter()
            .chain(overlaid.map(overlay))
            .map(|mount| self.restricted(mount))
            .collect()
    }

    /// No command may run before this returns, nor before a machine has had its delivery.
    pub fn fill(mut self) -> Result<Filled> {
        let originals = Originals::create(self.storage.originals())?;
        let ignored_files = self.contents.ignored.iter().filter(|(_, kind)| *kind != Kind::Folder);
        let files: Vec<_> =
            (self.contents.sources.iter().map(|(path, kind)| (path, *kind, Some(&originals))))
                .chain(ignored_files.map(|(path, kind)| (path, *kind, None)))
                .collect();
        let place = |&(path, kind, originals)| self.place(path, kind, originals);
        let (placed, (below, repositories)) = rayon::join(
            || files.par_iter().with_min_len(FILES_PER_TASK).map(place).collect::<Result<Vec<_>>>(),
            || rayon::join(|| self.fill_ignored_folders(), || self.write_repositories()),
        );
        if !self.options.in_place {
            let finish = |folder| finish_folder(&self.root.join(folder), &self.storage.copy().join(folder));
            // Empty folders are made here, and making one changes its parent's time.
            self.contents.folders.iter().rev().try_for_each(finish)?;
        }

        let folders = self.ignored_folders().chain(&self.foreign);
        let mut ignored: Vec<_> = folders.map(|folder| (folder.clone(), None)).collect();
        let (mut sources, mut withheld, mut unreadable) =
            (Vec::new(), self.contents.secret_folders.clone(), Vec::new());
        let mut uncopied = Uncopied { originals: self.storage.originals(), files: Vec::new() };
        for ((path, ..), placed) in files.iter().zip(placed?) {
            match placed {
                Placed::Source(source, metadata) => {
                    uncopied
                        .files
                        .extend(metadata.map(|metadata| (self.root.join(path), metadata, source.3)));
                    sources.push(source)
                }
                Placed::Ignored(stamp) => ignored.push(((*path).clone(), Some(stamp))),
                Placed::Withheld => withheld.push((*path).clone()),
                Placed::Unreadable => unreadable.push((*path).clone()),
            }
        }
        let below = below?;
        sources.extend(restore::files(&self.storage, &self.restored, &originals)?);
        // The host made these, so they are plain files.
        copy_files(&self.storage.output(), &self.storage.guest_output())?;
        if self.options.is_lasting && !self.options.backend.is_machine() {
            for store in (0..self.contents.repositories.len()).flat_map(|index| self.object_mounts(index)) {
                copy_files(
                    &store.source,
                    &self.storage.objects().join(store.target.strip_prefix(OBJECTS_INSIDE)?),
                )?;
            }
        }
        withheld.extend(below.secrets.iter().chain(&self.covered.secrets).cloned());
        withheld.sort_by_key(|path| (path.ancestors().count(), path.clone()));
        withheld.dedup();

        let mut names: Vec<String> = withheld.iter().map(ToString::to_string).collect();
        for repository in &self.contents.repositories {
            let folder = repository.folder.as_ref().map(|folder| format!("{folder}/")).unwrap_or_default();
            names.extend(
                repository.config.credentials().iter().map(|key| format!("{key} in {folder}.git/config")),
            );
        }
        let mut warnings = std::mem::take(&mut self.contents.warnings);
        warnings
            .extend(unreadable.iter().map(|path| format!("{path} is not in the sandbox: it cannot be read")));
        warnings.extend(self.contents.repositories.iter().flat_map(Repository::warnings));
        withheld.append(&mut unreadable);
        if self.options.in_place {
            // The guest sees an empty file in each one's place.
            ignored.extend(withheld.iter().map(|path| (path.clone(), None)));
        }

        let manifest = Manifest {
            backend: self.options.backend,
            image: self.options.image.clone(),
            in_place: self.options.in_place,
            root_inside: self.inside(&self.root),
            essential_mounts: self.essential_mounts(),
            project: self.root.clone(),
            excludes: self.contents.excludes.clone(),
            repositories: repositories?,
            git_folders: self.covered.git_folders.clone(),
            foreign: self.options.foreign.clone(),
            sources,
            ignored,
            withheld,
        };
        let parcels = if self.options.backend.is_machine() {
            self.parcels(uncopied, &below)
        } else {
            self.storage.save_manifest(&manifest)?;
            Vec::new()
        };
        let compiled = below
            .compiled
            .iter()
            .filter(|_| self.options.has_image())
            .map(|folder| (folder, dependencies::COMPILED));
        let reasons = self.left_out.iter().map(|(folder, reason)| (folder, *reason)).chain(compiled);
        let to_install = reasons.map(|(folder, reason)| format!("{folder}/ ({reason})")).collect();
        Ok(Filled {
            manifest,
            withheld: names,
            tracked_secrets: self.tracked_secrets(),
            warnings,
            to_install,
            parcels,
            delivered: None,
        })
    }

    fn parcels(&self, uncopied: Uncopied, below: &Below) -> Vec<Parcel> {
        let mut uncopied = Some(uncopied);
        let essential = self.essential_mounts().into_iter().map(|mount| {
            let uncopied = uncopied.take_if(|_| mount.target == self.root);
            Parcel::of(&self.restricted(mount), Vec::new()).with(uncopied)
        });
        let output = Mount::new(self.storage.guest_output(), "/output", Access::Writable);
        let overlaid = self.overlaid.iter().map(|folder| self.root.join(folder)).map(|folder| {
            Parcel::of(&Mount::new(&folder, &folder, Access::Writable), below.hidden(&self.root).collect())
        });
        essential
            .chain(output.source.exists().then(|| Parcel::of(&output, Vec::new())))
            .chain(overlaid)
            .collect()
    }

    fn restricted(&self, mount: Mount) -> Mount {
        // An overlay is private anyway, and is what hides the secrets below it.
        if self.options.is_read_only && mount.access == Access::Writable {
            Mount { access: Access::ReadOnly, ..mount }
        } else {
            mount
        }
    }

    fn admitted_folders(&self) -> impl Iterator<Item = &RelativePath> {
        self.ignored_folders().filter(|folder| !self.left_out.iter().any(|(out, _)| out == *folder))
    }

    pub(crate) fn ignored_folders(&self) -> impl Iterator<Item = &RelativePath> {
        self.contents.ignored.iter().filter(|(_, kind)| *kind == Kind::Folder).map(|(path, _)| path)
    }

    pub(crate) fn is_included(&self, path: &RelativePath) -> bool {
        // On the host, in place, nothing can be kept from a command.
        self.options.in_place && !self.options.backend.isolates()
            || self.options.include.iter().any(|included| path.as_path().starts_with(included))
    }

    pub(crate) fn withholds(&self, path: &RelativePath, kind: Kind) -> bool {
        is_likely_secret(&self.root, &self.contents, path, kind) && !self.is_included(path)
    }

    fn admit_included_folders(&mut self) {
        let folders = std::mem::take(&mut self.contents.secret_folders);
        let (included, withheld): (Vec<_>, _) =
            folders.into_iter().partition(|folder| self.is_included(folder));
        self.contents.ignored.extend(included.into_iter().map(|folder| (folder, Kind::Folder)));
        self.contents.secret_folders = withheld;
    }

    fn place(&self, path: &RelativePath, kind: Kind, originals: Option<&Originals>) -> Result<Placed> {
        if self.withholds(path, kind) {
            return Ok(Placed::Withheld);
        }
        // A machine gets it from the originals.
        let is_uncopied = self.options.backend.is_machine() && kind == Kind::File && originals.is_some();
        let target = (!self.options.in_place && !is_uncopied).then(|| self.storage.copy().join(path));
        let Some(Copied { mode, source_stamp, original, metadata }) =
            copy_entry(&self.root.join(path), kind, target.as_deref(), originals)?
        else {
            return Ok(Placed::Unreadable);
        };
        let stamp = Stamp::of(&metadata);
        Ok(match original {
            Some(extent) => Placed::Source(
                Source(path.clone(), mode, stamp, extent, source_stamp),
                is_uncopied.then(|| metadata.into()),
            ),
            None => Placed::Ignored(stamp),
        })
    }

    fn fill_ignored_folders(&self) -> Result<Below> {
        let folders: Vec<_> = self.admitted_folders().filter(|_| !self.options.in_place).collect();
        let fill = |folder: &&RelativePath| {
            if !self.overlaid.contains(folder) {
                return ignored::explore(self, folder, Some(&self.storage.copy()));
            }
            let below = ignored::explore(self, folder, None)?;
            let lower = self.root.join(folder);
            for hidden in below.hidden(&self.root).filter(|_| !self.options.backend.is_machine()) {
                sandbox::hide_in_overlay(&self.storage.sandbox(), &lower, hidden.strip_prefix(&lower)?)?;
            }
            fs_err::create_dir_all(self.storage.copy().join(folder))?;
            Ok(below)
        };
        folders.par_iter().map(fill).try_reduce(Below::default, |a, b| Ok(a.joined(b)))
    }

    fn write_repositories(&self) -> Result<Vec<checkpoint::Repository>> {
        let write = |(index, repository): (usize, &Repository)| {
            let git_dir = self.stand_in(index);
            let stores = self.object_mounts(index).map(|mount| match self.options.backend.isolates() {
                true => mount.target,
                false => mount.source,
            });
            let stores: Vec<_> = stores.collect();
            if let Some(commits) =
                self.restored.commits.iter().find(|commits| commits.folder == repository.folder)
            {
                return restore::commits(&self.storage, repository, &git_dir, commits, &stores);
            }
            let refs = repository.refs()?;
            repository.write_stand_in(&git_dir, &refs, &stores)?;
            Ok(checkpoint::Repository {
                folder: repository.folder.clone(),
                excludes: repository.excludes.clone(),
                fingerprint: worktree::fingerprint(&git_dir),
                refs,
            })
        };
        self.contents.repositories.iter().enumerate().map(write).collect()
    }

    /// Where the sandbox's own metadata for the nth repository is kept.
    pub(crate) fn stand_in(&self, index: usize) -> PathBuf {
        match self.options.in_place {
            true => self.storage.workspace().join(format!("git-{index}")),
            false => {
                locate(&self.storage.copy(), self.contents.repositories[index].folder.as_ref()).join(".git")
            }
        }
    }

    fn object_mounts(&self, index: usize) -> impl Iterator<Item = Mount> {
        let stores = self.contents.repositories[index].object_stores.iter().enumerate();
        stores.map(move |(n, store)| {
            Mount::new(store, format!("{OBJECTS_INSIDE}/{index}-{n}"), Access::ReadOnly)
        })
    }

    fn essential_mounts(&self) -> Vec<Mount> {
        let mut mounts = match self.options.in_place {
            true => in_place::mounts(self),
            false => vec![Mount::new(self.storage.copy(), &self.root, Access::Writable)],
        };
        mounts.extend((0..self.contents.repositories.len()).flat_map(|index| self.object_mounts(index)));
        mounts
    }

    fn tracked_secrets(&self) -> Vec<String> {
        let is_secret = |path: &&RelativePath| {
            // A tracked .envrc is shared on purpose.
            path.as_path().file_name().is_some_and(|name| name.as_bytes() != b".envrc")
                && secret_files::is_secret_file(&self.root.join(path), Among::Generated)
        };
        self.contents.tracked.iter().filter(is_secret).map(ToString::to_string).collect()
    }
}

pub(crate) fn is_likely_secret(root: &Path, contents: &Contents, path: &RelativePath, kind: Kind) -> bool {
    let is_secret_folder = |folder: &[u8]| {
        secret_files::is_secret_folder(folder.rsplit(|&b| b == b'/').next().unwrap_or_default())
    };
    kind == Kind::File
        && !contents.tracked.contains(path)
        && (path.ancestors().any(is_secret_folder)
            || secret_files::is_secret_file(&root.join(path), Among::OwnFiles))
}
