//! A workspace that goes on after an `apply`. What it is compared with, its base, then has to move.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result};
use sandbox::{Access, Mount, Sandbox};
use wire::checkpoint::{Refs, Repository, Stamp};
use wire::path::RelativePath;

use crate::change::Change;
use crate::copy::Originals;
use crate::manifest::{Manifest, Source};
use crate::plan::OBJECTS_INSIDE;
use crate::project::relative_to;
use crate::restore::ALWAYS_ASK;
use crate::storage::{self, Survives};
use crate::{Applied, Checkpoint, Storage, remove_tree};

/// It spares reading the base again while nothing has moved it.
#[derive(Default)]
pub struct KeptBase(Option<Stamp>, Manifest);

impl Storage {
    /// Each repository that was cloned in the sandbox is a workspace of its own.
    pub fn of_clone(&self, name: &str) -> Self {
        Self::new(self.clones().join(name))
    }

    /// For the project at `root`. They are the same at every start.
    pub fn lasting_mounts(&self, root: &Path) -> Result<[Mount; 2]> {
        fs_err::create_dir_all(self.objects())?;
        Ok([
            Mount::new(self.copy(), root, Access::Writable),
            Mount::new(self.objects(), OBJECTS_INSIDE, Access::ReadOnly),
        ])
    }

    /// Takes a checkpoint of a workspace that goes on.
    pub async fn survey(&self, sandbox: &Sandbox, output: Option<&Path>) -> Result<Checkpoint> {
        self.survey_again(sandbox, output, &mut KeptBase::default()).await
    }

    pub async fn survey_again(
        &self,
        sandbox: &Sandbox,
        output: Option<&Path>,
        kept: &mut KeptBase,
    ) -> Result<Checkpoint> {
        let (stamp, KeptBase(kept_stamp, manifest)) =
            (self.manifest_file().metadata().ok().map(|file| Stamp::of(&file)), kept);
        if stamp.is_none() || *kept_stamp != stamp {
            (*kept_stamp, *manifest) = (stamp.filter(|stamp| stamp.is_settled()), self.base()?);
        }
        let checkpoint = self.take_checkpoint(manifest, sandbox, output).await?;
        // Files that were only touched need not be read again.
        let mut same: HashMap<_, _> = checkpoint.stamps.iter().map(|(path, stamp)| (path, *stamp)).collect();
        checkpoint.changes.iter().for_each(|change| _ = same.remove(&change.path));
        if !same.is_empty() {
            manifest
                .sources
                .iter_mut()
                .for_each(|source| source.2 = same.get(&source.0).copied().unwrap_or(source.2));
            self.save_base(manifest)?;
        }
        self.forget_unused().map(|()| checkpoint)
    }

    /// Makes the clone that is now at `folder`, a path in the project, this workspace's base.
    pub async fn begin_clone(&self, sandbox: &Sandbox, outer: &Self, folder: &Path) -> Result<()> {
        let mut around = outer.base()?;
        let git = async |words: &[&str]| {
            let words = ["git", "-C", &folder.to_string_lossy()]
                .iter()
                .chain(words)
                .map(|&word| word.to_owned())
                .collect();
            sandbox.output(words, &mut tokio::io::empty()).await.map(|(_, said)| said)
        };
        let branch = git(&["symbolic-ref", "--quiet", "HEAD"]).await?;
        let refs = Refs::parse(
            git(&["show-ref", "--head"]).await?.as_bytes(),
            Some(branch).filter(|name| !name.is_empty()),
        );
        let repositories =
            vec![Repository { folder: None, excludes: String::new(), fingerprint: ALWAYS_ASK, refs }];
        let mut manifest = Manifest {
            project: folder.to_owned(),
            root_inside: folder.to_owned(),
            repositories,
            ..Manifest::default()
        };
        remove_tree(&self.workspace())?;
        fs_err::create_dir_all(self.workspace())?;
        Originals::create(self.originals())?;
        let found = self.look(&manifest, sandbox, None, None).await?;
        self.adopt(&mut manifest, &found)?;
        self.save_base(&manifest)?;
        if !around.foreign.iter().any(|path| path == folder) {
            around.ignored.extend(relative_to(&around.project, folder).map(|path| (path, None)));
            around.foreign.push(folder.to_owned());
            outer.save_base(&around)?;
        }
        self.forget_unused()
    }

    /// Afterwards the checkpoint's changes no longer count as such.
    pub fn apply_and_go_on(&self, checkpoint: &Checkpoint, name: &str) -> Result<Applied> {
        let mut manifest = self.base()?;
        // First, since an apply does not keep large files.
        self.adopt(&mut manifest, checkpoint)?;
        let applied = self.apply(checkpoint, name)?;
        storage::save(&self.adopted_file(), checkpoint, Survives::PowerCut)?;
        self.save_base(&manifest)?;
        remove_tree(&self.checkpoint_file()).map(|()| applied)
    }

    /// The changes count again from the next checkpoint on.
    pub fn undo_and_go_on(&self, name: &str) -> Result<Applied> {
        let adopted: Checkpoint =
            storage::load(&self.adopted_file())?.context("there is no apply to undo")?;
        let (mut manifest, undone) = (self.base()?, self.undo(&adopted, name)?);
        let back: Vec<_> = adopted.changes.iter().map(Change::reversed).collect();
        self.move_base(&mut manifest, &back, &HashMap::new())?;
        for commits in &adopted.commits {
            manifest.change_refs(commits.folder.as_ref(), |refs| *refs = commits.before.clone());
        }
        self.save_base(&manifest)?;
        remove_tree(&self.adopted_file()).map(|()| undone)
    }

    pub fn base(&self) -> Result<Manifest> {
        self.manifest()?.context("the workspace was never filled")
    }

    pub fn save_base(&self, manifest: &Manifest) -> Result<()> {
        storage::sync(&self.workspace(), &[self.originals()])?;
        storage::save(&self.manifest_file(), manifest, Survives::PowerCut)
    }

    /// `stamps` are those of the guest's files that are known to be the changes' results.
    pub(crate) fn move_base(
        &self,
        manifest: &mut Manifest,
        changes: &[Change],
        stamps: &HashMap<&RelativePath, Stamp>,
    ) -> Result<()> {
        let (originals, blobs) = (Originals::reopen(self.originals())?, self.blobs());
        let changed: BTreeMap<_, _> = changes.iter().map(|change| (&change.path, &change.after)).collect();
        manifest.sources.retain(|source| !changed.contains_key(&source.0));
        for (path, version) in changed.into_iter().filter_map(|(path, after)| Some((path, after.as_ref()?))) {
            let (extent, stamp) =
                (originals.add(&blobs.path(&version.id))?, stamps.get(path).copied().unwrap_or_default());
            manifest.sources.push(Source(path.clone(), version.kind(), stamp, extent, Stamp::NONE));
        }
        Ok(())
    }

    fn adopt(&self, manifest: &mut Manifest, checkpoint: &Checkpoint) -> Result<()> {
        let stamps: HashMap<_, _> = checkpoint.stamps.iter().map(|(path, stamp)| (path, *stamp)).collect();
        self.move_base(manifest, &checkpoint.changes, &stamps)?;
        for commits in &checkpoint.commits {
            manifest.change_refs(commits.folder.as_ref(), |refs| {
                refs.tips.extend(commits.after.tips.clone());
                (refs.branch, refs.head) = (commits.after.branch.clone(), commits.after.head.clone());
            });
        }
        Ok(())
    }
}

impl Checkpoint {
    /// Keeps only what belongs to the repository in `folder`, and not to one inside it.
    pub fn keep_repository(&mut self, manifest: &Manifest, folder: Option<&RelativePath>) {
        let owner = |path: &RelativePath| {
            std::iter::successors(path.parent(), RelativePath::parent)
                .find(|folder| manifest.has_repository(Some(folder)))
        };
        self.changes.retain(|change| owner(&change.path).as_ref() == folder);
        self.commits.retain(|commits| commits.folder.as_ref() == folder);
    }

    /// For showing a clone's changes among the project's.
    pub fn move_below(&mut self, folder: &str) -> Result<()> {
        let folder = RelativePath::new(folder)?;
        self.changes.iter_mut().try_for_each(|change| {
            change.path = RelativePath::within(Some(&folder), change.path.as_bytes())?;
            Ok(())
        })
    }
}

impl Manifest {
    pub fn has_repository(&self, folder: Option<&RelativePath>) -> bool {
        self.repositories.iter().any(|known| known.folder.as_ref() == folder)
    }

    pub(crate) fn change_refs(&mut self, folder: Option<&RelativePath>, change: impl FnOnce(&mut Refs)) {
        if let Some(repository) = self.repositories.iter_mut().find(|known| known.folder.as_ref() == folder) {
            change(&mut repository.refs);
            repository.fingerprint = ALWAYS_ASK;
        }
    }
}
