//! Getting a session's work out of its sandbox: at its end, or after a crash.

use anyhow::{Context, Result};
use sandbox::{Sandbox, Spec};
use store::{Event, Outcome, Work};
use workspace::{Checkpoint, Manifest, remove_tree};

use super::Session;
use crate::config;
use crate::ending::status;
use crate::screen::text::some_of;

/// Ignored things that every build or test run leaves behind. Nobody needs to hear that they are gone.
const ROUTINE: &[&str] =
    &["__pycache__/", "_cache/", ".cache/", "node_modules/", "target/", ".pyc", ".o", ".coverage"];

impl Session<'_> {
    /// Without a manifest, nothing has run.
    pub(super) async fn save_work(
        &mut self,
        sandbox: Sandbox,
        spec: &Spec,
        manifest: Option<Manifest>,
    ) -> Result<()> {
        let Some(manifest) = manifest else {
            sandbox.stop().await;
            return self.keep(Checkpoint::default());
        };
        let checkpoint = match self.checkpoint(sandbox, spec, &manifest).await {
            Ok(checkpoint) => checkpoint,
            Err(_) => self.checkpoint_afresh(&manifest).await?,
        };
        self.keep(checkpoint)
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
                None => Ok(Checkpoint::default()),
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

    async fn checkpoint(&mut self, sandbox: Sandbox, spec: &Spec, manifest: &Manifest) -> Result<Checkpoint> {
        let taking = async {
            sandbox.quiesce().await?;
            self.storage.take_checkpoint(manifest, &sandbox, spec.output_inside().to_owned()).await
        };
        let taken = taking.await;
        if taken.is_ok() {
            sandbox.stop().await
        } else {
            sandbox.kill().await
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
        let mut spec = self.home.bare_sandbox(
            manifest.backend,
            &self.storage,
            config::Sandbox::default().confinement(),
        )?;
        spec.mounts =
            manifest.essential_mounts.iter().filter(|mount| mount.source.exists()).cloned().collect();
        let sandbox = spec.launch()?.connect().await?;
        self.checkpoint(sandbox, &spec, manifest).await
    }

    /// Records the checkpoint, and frees whatever it makes unnecessary.
    pub(super) fn keep(&mut self, checkpoint: Checkpoint) -> Result<()> {
        let in_place = checkpoint.in_place;
        // First, since a full disk may have no room for the record until then.
        if checkpoint.has_work() {
            remove_tree(&self.storage.sandbox())?;
        } else {
            self.storage.remove_workspace().and_then(|()| self.storage.remove_changes())?;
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

        let (files, commits) =
            (checkpoint.changes.len(), checkpoint.commits.iter().map(|commits| commits.subjects.len()).sum());
        let outputs =
            checkpoint.outputs.iter().map(|path| self.storage.output().join(path).display().to_string());
        self.record(Event::Checkpoint {
            files,
            commits,
            has_work: checkpoint.has_work(),
            outputs: outputs.collect(),
        })?;
        if in_place && checkpoint.has_work() {
            crate::commands::apply::land(self, &checkpoint)?;
        }
        Ok(())
    }
}
