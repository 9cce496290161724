//! Getting a session's work out of its sandbox: at its end, or after a crash.

use anyhow::{Context, Result, ensure};
use sandbox::pod::Gone;
use sandbox::{Sandbox, Spec};
use store::{Event, Filter, Outcome, Work};
use workspace::{Checkpoint, Manifest, Storage, remove_tree};

use super::{Berth, Session, is_running};
use crate::ending::status;
use crate::provisions::Provisions;
use crate::resources::Resources;
use crate::screen::text::some_of;

/// Ignored things that every build or test run leaves behind. Nobody needs to hear that they are gone.
const ROUTINE: &[&str] =
    &["__pycache__/", "_cache/", ".cache/", "node_modules/", "target/", ".pyc", ".o", ".coverage"];
const RECORDED_LEFT_OUT: usize = 12;

impl Session<'_> {
    /// Without a manifest, there is no work.
    pub(super) async fn save_work(
        &mut self,
        sandbox: Sandbox,
        spec: &Spec,
        manifest: Option<Manifest>,
    ) -> Result<()> {
        let Some(manifest) = manifest else {
            sandbox.stop().await;
            return self.keep_earlier();
        };
        let checkpoint = match self.checkpoint(sandbox, spec, &manifest).await {
            Ok(checkpoint) => checkpoint,
            Err(_) => self.checkpoint_afresh(&manifest).await?,
        };
        self.keep(checkpoint)
    }

    /// Clears away the sessions that were killed before anything ran in them. Another may be doing the same.
    pub(super) async fn settle_stillborn(&self) -> Result<()> {
        for other in self.store.sessions(&Filter { work: Some(Work::Unknown), ..Filter::default() })? {
            let has_run = Storage::new(self.home.session_folder(&other.id)).has_manifest();
            if !has_run
                && !is_running(self.home, &other)
                && let Ok(mut other) = Session::claim(self.home, self.store, &other.id)
            {
                let _ = other.settle().await;
            }
        }
        Berth::clear_abandoned(self.home)
    }

    /// Does for a session that crashed, or could not save its work, what its own end should have done.
    pub async fn settle(&mut self) -> Result<()> {
        if self.summary.work == Work::Unknown {
            let checkpoint = match self.storage.manifest()? {
                Some(manifest) => {
                    if manifest.in_place {
                        fs_err::write(self.storage.late_mark(), "")?;
                    }
                    self.checkpoint_afresh(&manifest).await
                }
                None => self.storage.checkpoint().map(Option::unwrap_or_default),
            };
            self.keep(
                checkpoint
                    .with_context(|| format!("could not recover the changes of session {}", self.id()))?,
            )?;
        }
        if self.summary.outcome.is_none() {
            let reason = Some("steading was killed, or the machine went down".into());
            self.record(Event::Ended {
                outcome: Outcome::Interrupted,
                exit_code: status::INTERRUPTED,
                reason,
            })?;
        }
        Ok(())
    }

    async fn checkpoint(
        &mut self,
        mut sandbox: Sandbox,
        spec: &Spec,
        manifest: &Manifest,
    ) -> Result<Checkpoint> {
        let taking = async {
            sandbox.quiesce().await?;
            self.storage.take_checkpoint(manifest, &sandbox, Some(spec.output_inside())).await
        };
        let taken = taking.await;
        if taken.is_ok() {
            sandbox.stop().await
        } else {
            sandbox.give_up().await
        }
        for renamed in manifest.disarm_new_repositories()? {
            let renamed = renamed.display();
            self.warn(format!(
                "a new .git may be the sandbox's, and your git would obey its hooks and config; it is now {renamed}. If it is yours, rename it back"
            ))?;
        }
        taken
    }

    /// In a new sandbox on the same files: the host itself never reads them.
    async fn checkpoint_afresh(&mut self, manifest: &Manifest) -> Result<Checkpoint> {
        // The old one's home could hold symlinks where the new one's mounts go.
        remove_tree(&self.storage.sandbox())?;
        let provisions = Provisions { home: self.home, config: &self.home.config().unwrap_or_default() };
        let image = manifest.image.as_ref().map(|id| provisions.shelf().open(id)).transpose()?;
        let equipment =
            Box::pin(provisions.equip_with(manifest.backend, image, Resources::default())).await?;
        let mut spec = self.home.bare_sandbox(equipment, &self.storage)?;
        // A blank one would make every file look deleted.
        ensure!(spec.vm.as_ref().is_none_or(|vm| vm.disk.exists()), "the VM's disk is gone");
        spec.overlays = spec.image.is_some();
        spec.mounts =
            manifest.essential_mounts.iter().filter(|mount| mount.source.exists()).cloned().collect();
        spec.pod.iter_mut().for_each(|pod| pod.is_taken_over = true);
        match spec.launch()?.connect(&spec).await {
            Err(error) if error.is::<Gone>() => {
                let gone = error.root_cause();
                self.warn(format!(
                    "the pod is gone ({gone}), and with it what had changed since the last checkpoint"
                ))?;
                fs_err::write(self.set_back_mark(), "")?;
                self.storage.checkpoint().map(Option::unwrap_or_default)
            }
            sandbox => self.checkpoint(sandbox?, &spec, manifest).await,
        }
    }

    /// Whether work has been lost with a pod. It says so once.
    pub fn is_set_back(&self) -> bool {
        self.is_resumed && std::fs::remove_file(self.set_back_mark()).is_ok()
    }

    fn set_back_mark(&self) -> std::path::PathBuf {
        self.storage.sandbox().with_file_name("set-back")
    }

    /// Where nothing has run, the work is what a resumed session had before.
    pub fn keep_earlier(&mut self) -> Result<()> {
        self.keep(self.storage.checkpoint()?.unwrap_or_default())
    }

    /// Records the checkpoint, and frees whatever it makes unnecessary.
    pub fn keep(&mut self, checkpoint: Checkpoint) -> Result<()> {
        let in_place = checkpoint.in_place;
        // First, since a full disk may have no room for the record until then.
        if checkpoint.has_work() {
            remove_tree(&self.storage.sandbox())?;
            self.storage.drop_delivered()?;
        } else {
            self.storage.remove_workspace()?;
            if !self.storage.has_marks() {
                self.storage.remove_changes()?;
            }
        }
        let left_out =
            checkpoint.left_out.iter().filter(|name| !ROUTINE.iter().any(|end| name.ends_with(end)));
        let left_out: Vec<_> = left_out.filter(|_| !in_place).collect();
        if !left_out.is_empty() {
            self.note(format!("not kept, because git would not track them: {}", some_of(&left_out)))?;
        }
        for reason in &checkpoint.lost_commits {
            self.warn(format!("the files are kept, but any commits are not: {reason}"))?;
        }

        let (files, commits) = (checkpoint.changes.len(), checkpoint.commit_count());
        let outputs =
            checkpoint.outputs.iter().map(|path| self.storage.output().join(path).display().to_string());
        self.record(Event::Checkpoint {
            files,
            commits,
            has_work: checkpoint.has_work(),
            outputs: outputs.collect(),
            left_out: checkpoint
                .left_out
                .iter()
                .filter(|_| !in_place)
                .take(RECORDED_LEFT_OUT)
                .cloned()
                .collect(),
        })?;
        if in_place && checkpoint.has_work() {
            crate::commands::apply::land(self, &checkpoint)?;
        }
        Ok(())
    }
}
