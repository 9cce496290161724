//! Copies of a named sandbox: kept beside it as snapshots, or given a name of their own.

use std::fs::DirEntry;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use diagnostic::{did_you_mean, problem};
use images::Draft;
use rustix::fs::{CWD, RenameFlags};
use sandbox::{Account, Image};
use store::Store;
use wire::Open;
use workspace::{Storage, remove_tree};

use super::calls::Call;
use super::record::Record;
use super::{Named, check_name, take_turn, taken};
use crate::ending::bad_usage;
use crate::provisions::Provisions;

/// What a restore keeps the sandbox as, so that it can be taken back.
pub const BEFORE_RESTORE: &str = "before-restore";

/// Of what is in a bubblewrap sandbox's own folder.
pub fn is_kept(entry: &DirEntry) -> bool {
    entry
        .file_name()
        .to_str()
        .is_some_and(|name| matches!(name, "home" | "tmp") || name.starts_with("layer-"))
}

/// No apply can be undone from the copy.
pub(super) fn copy_state(account: &Account, source: &Path, target: &Path) -> Result<()> {
    let (storage, record) = (Storage::new(source.to_owned()), Record::load(source)?);
    let kept = storage
        .sandbox()
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter(is_kept)
        .map(|entry| entry.path());
    let entries: Vec<_> = kept
        .chain([storage.workspace()])
        .flat_map(|path| path.strip_prefix(source).map(Path::to_owned))
        .collect();
    remove_tree(target)?;
    sandbox::copy_confined(account, source, &entries, target)
        .context("could not copy the sandbox's files")?;
    record
        .clones
        .iter()
        .try_for_each(|clone| Storage::new(target.to_owned()).of_clone(clone.name()).remove_changes())?;
    record.save(target)?;
    Ok(rustix::fs::syncfs(fs_err::File::open(target)?.file())?)
}

impl<'a> Named<'a> {
    /// Oldest first, each with its time.
    pub fn snapshots(&self) -> Vec<(jiff::Timestamp, String)> {
        let describe = |entry: DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            Some((entry.metadata().ok()?.modified().ok()?.try_into().ok()?, name))
        };
        let mut all: Vec<_> =
            self.shelf().read_dir().into_iter().flatten().flatten().filter_map(describe).collect();
        all.sort();
        all
    }

    /// The ids of those that it and its snapshots run on.
    pub fn images(&self) -> Vec<String> {
        let states =
            self.snapshots().into_iter().map(|(_, name)| self.shelf().join(name)).chain([self.state()]);
        states.filter_map(|state| Record::load(&state).ok()?.launch.image).map(|(_, id)| id).collect()
    }

    pub async fn take_snapshot(&self, name: &str) -> Result<()> {
        check_name(name)?;
        self.check_copyable()?;
        if self.shelf().join(name).exists() {
            let hint = format!("choose another name, or `steading snapshot {} {name} --rm`", self.name);
            return Err(bad_usage(problem(format!("{} has a snapshot `{name}` already", self.name), hint)));
        }
        let draft = self.draft();
        self.capture(&draft.0).await?;
        fs_err::create_dir_all(self.shelf())?;
        Ok(fs_err::rename(&draft.0, self.shelf().join(name))?)
    }

    pub fn remove_snapshot(&self, name: &str) -> Result<()> {
        let draft = self.draft();
        Ok(fs_err::rename(self.snapshot(name)?, &draft.0)?)
    }

    /// It is up afterwards if it was before, or if the snapshot has processes.
    pub async fn restore(&self, name: &str) -> Result<()> {
        let draft = self.draft();
        copy_state(&self.home.account, &self.snapshot(name)?, &draft.0)?;
        let has_processes = Storage::new(draft.0.clone()).has_memory();
        let was_up = self.stop().await?;
        rustix::fs::renameat_with(CWD, &draft.0, CWD, self.state(), RenameFlags::EXCHANGE)?;
        remove_tree(&self.shelf().join(BEFORE_RESTORE))?;
        fs_err::File::open(&draft.0)?.set_modified(std::time::SystemTime::now())?;
        fs_err::rename(&draft.0, self.shelf().join(BEFORE_RESTORE))?;
        if was_up || has_processes {
            self.start()?;
            self.publish(&self.record()?.ports, &[]).await?;
        }
        Ok(())
    }

    /// Of a snapshot, or else of the sandbox as it is, which is then up if this one is. It gets none of the ports.
    pub async fn copy(&self, store: &Store, name: &str, snapshot: Option<&str>) -> Result<Self> {
        self.check_copyable()?;
        match Named::find(self.home, name) {
            Some(unfinished) if !unfinished.is_made() => unfinished.remove(store).await?,
            Some(_) => return Err(taken(name)),
            None => {}
        }
        let source = snapshot.map(|name| self.snapshot(name)).transpose()?;
        let copy = Named::create(self.home, store, name, &self.record()?)?;
        let copying = async {
            match &source {
                Some(source) => copy_state(&self.home.account, source, &copy.state())?,
                None => self.capture(&copy.state()).await?,
            }
            Record { own_ports: Vec::new(), ports: Vec::new(), ..copy.record()? }.save(&copy.state())?;
            if source.is_none() && self.is_up().await {
                copy.start()?;
            } else {
                crate::session::Session::claim(self.home, store, &copy.id)?
                    .record(crate::ending::Ending::Done.event())?;
            }
            copy.finish_making()
        };
        if let Err(error) = copying.await {
            copy.remove(store).await?;
            return Err(error);
        }
        Ok(copy)
    }

    /// Its system and its home, without the workspace. Also returns the likely secrets that were left out.
    pub async fn make_image(
        &self,
        store: &Store,
        provisions: Provisions<'_>,
        snapshot: &str,
    ) -> Result<(Image, Vec<PathBuf>)> {
        let record = Record::load(&self.snapshot(snapshot)?)?;
        let unfit = || {
            bad_usage(problem(
                format!("{} runs on your own system, which cannot become an image", self.name),
                "give it one with `steading up NAME --image dev`",
            ))
        };
        let base = provisions.shelf().open(record.image_id().ok_or_else(unfit)?)?;
        let name = format!("{}-imaging", self.id);
        let _turn = take_turn(self.home, &name)?;
        if let Some(leftover) = Named::find(self.home, &name) {
            leftover.remove(store).await?;
        }
        let copy = self.copy(store, &name, Some(snapshot)).await?;
        let exporting = async {
            remove_tree(&copy.folder().join("made"))?;
            let ((visiting, _brief), mut draft) = (copy.look_in().await?, provisions.shelf().draft()?);
            visiting.sandbox.quiesce().await?;
            let unpack = move |files: &mut dyn std::io::Read| draft.add_layer(files).map(|_| draft);
            tree::receive(&mut visiting.sandbox.open(&Open::Export).await?, Draft::MOST_BYTES, unpack).await
        };
        let exported = exporting.await;
        copy.remove(store).await?;
        let mut draft = exported.context("could not read the snapshot's files")?;
        let removed = draft.clean()?;
        if !record.launch.backend.is_machine() {
            draft.inherit_owners(&base)?;
        }
        draft.environment = base.environment.clone();
        Ok((
            provisions.shelf().keep(draft, format!("snapshot {snapshot} of {}", self.name), String::new())?,
            removed,
        ))
    }

    /// Removes what a killed command has left.
    pub fn clear_draft(&self) {
        self.draft();
    }

    fn check_copyable(&self) -> Result<()> {
        let unfit = problem(
            format!("the files of {} are in a cluster, where steading makes no copies", self.name),
            "`steading cp` fetches them, and the cluster may have volume snapshots",
        );
        if self.record()?.launch.pod_image.is_some() { Err(bad_usage(unfit)) } else { Ok(()) }
    }

    async fn capture(&self, target: &Path) -> Result<()> {
        if self.is_up().await {
            return self.call(Call::Capture(target.to_owned())).await.map(|((), _)| ());
        }
        copy_state(&self.home.account, &self.state(), target)
    }

    fn shelf(&self) -> PathBuf {
        self.folder().join("snapshots")
    }

    fn snapshot(&self, name: &str) -> Result<PathBuf> {
        let all = self.snapshots();
        if all.iter().any(|(_, known)| known == name) {
            return Ok(self.shelf().join(name));
        }
        let guess = did_you_mean(name, all.iter().map(|(_, name)| name.as_str()));
        let hint = format!("{guess}`steading snapshot {} --list` lists them", self.name);
        Err(bad_usage(problem(format!("{} has no snapshot `{name}`", self.name), hint)))
    }

    fn draft(&self) -> Scratch {
        let draft = Scratch(self.folder().join("draft"));
        let _ = remove_tree(&draft.0);
        draft
    }
}

/// It is removed, unless it has been moved away.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = remove_tree(&self.0);
    }
}
