//! The workspace that a loop works on: its own copy, or a named sandbox's with its clones.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use wire::checkpoint::Stamp;
use wire::path::RelativePath;
use workspace::{Change, Checkpoint, KeptBase, Storage, Trial};

use crate::named::{Named, take_turn};
use crate::session::Running;

pub struct Ground<'a> {
    pub running: &'a Running<'a>,
    pub named: Option<Named<'a>>,
    /// By the clone's name.
    pub bases: HashMap<Option<String>, KeptBase>,
}

/// Each repository's changes, with paths from the project's root.
pub struct Work {
    pub parts: Vec<(Storage, Checkpoint)>,
    /// Meanwhile no `diff` or `sync` frees their contents.
    _turn: Option<File>,
}

impl Work {
    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.parts.iter().flat_map(|(_, checkpoint)| &checkpoint.changes)
    }
}

impl<'a> Ground<'a> {
    /// It is a checkpoint too.
    pub async fn survey(&mut self) -> Result<Work> {
        let (running, output) = (self.running, self.running.setting()?.output);
        let Some(named) = self.present()? else {
            let (storage, manifest) = (&running.session.storage, running.manifest()?);
            let checkpoint = storage.take_checkpoint(manifest, &running.sandbox, Some(&output)).await?;
            return Ok(Work { parts: vec![(storage.clone(), checkpoint)], _turn: None });
        };
        let (turn, mut parts) = (take_turn(named.home, &named.name)?, Vec::new());
        for part in named.parts()? {
            let output = part.clone.is_none().then_some(output.as_path());
            let mut checkpoint = part
                .storage
                .survey_again(
                    &running.sandbox,
                    output,
                    self.bases.entry(part.name().map(str::to_owned)).or_default(),
                )
                .await?;
            if let Some(name) = part.name() {
                checkpoint.move_below(name)?;
                checkpoint.commits.clear();
            }
            parts.push((part.storage, checkpoint));
        }
        Ok(Work { parts, _turn: Some(turn) })
    }

    /// What the agent has left running could change a file after its check. A named sandbox's programs are not
    /// the loop's to end.
    pub async fn hold_still(&self) -> Result<()> {
        if self.named.is_none() { self.running.sandbox.quiesce().await } else { Ok(()) }
    }

    /// The files that the changes are to.
    pub fn originals(&self) -> Result<Vec<RelativePath>> {
        let Some(named) = &self.named else { return Ok(self.running.manifest()?.paths().cloned().collect()) };
        let mut paths = Vec::new();
        for part in named.parts()? {
            let folder = part.name().map(RelativePath::new).transpose()?;
            paths.extend(
                part.storage
                    .base()?
                    .paths()
                    .flat_map(|path| RelativePath::within(folder.as_ref(), path.as_bytes())),
            );
        }
        Ok(paths)
    }

    /// `include` names the likely secrets that were let in.
    pub fn lay_originals(&self, trial: &mut Trial, include: &[PathBuf]) -> Result<()> {
        let Some(named) = &self.named else {
            return trial.start_from_copy(&self.running.session.storage, self.running.manifest()?, include);
        };
        named.parts()?.iter().try_for_each(|part| match part.name() {
            Some(folder) => trial.start_from_clone(&part.storage, &part.storage.base()?, folder),
            None => trial.start_from_copy(&part.storage, &part.storage.base()?, include),
        })
    }

    /// It differs after each `sync`.
    pub fn synced(&self) -> Option<Stamp> {
        Some(Stamp::of(&self.named.as_ref()?.sync_mark().metadata().ok()?))
    }

    /// It may have been renamed.
    fn present(&self) -> Result<Option<Named<'a>>> {
        self.named
            .as_ref()
            .map(|named| Named::with_id(named.home, &named.id).context("the sandbox has been removed"))
            .transpose()
    }
}
