//! A session's earlier checkpoints, by the number of the event that came next. They share their blobs.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;

use crate::change::Change;
use crate::storage::{self, Survives};
use crate::{Checkpoint, Storage, remove_tree};

impl Storage {
    /// Notes that the present checkpoint is how things stand at the event `sequence`. No file means no changes.
    pub fn mark(&self, sequence: i64) -> Result<()> {
        if self.checkpoint_file().exists() {
            fs_err::create_dir_all(self.marks())?;
            // A checkpoint's file is only ever replaced, never written to.
            fs_err::hard_link(self.checkpoint_file(), self.marks().join(sequence.to_string()))?;
        }
        Ok(())
    }

    /// Makes the checkpoint at that mark the present one. The workspace, which is then out of date, goes.
    pub fn return_to(&self, sequence: i64) -> Result<Checkpoint> {
        let checkpoint: Checkpoint =
            storage::load(&self.marks().join(sequence.to_string()))?.unwrap_or_default();
        self.remove_workspace()?;
        self.set_checkpoint(&checkpoint).map(|()| checkpoint)
    }

    pub fn has_marks(&self) -> bool {
        self.marks().exists()
    }

    /// Gives `fork` this session's checkpoints. Their files never change, so they are shared.
    pub fn share_changes(&self, fork: &Self) -> Result<()> {
        for (from, to) in [(self.blobs().path(""), fork.blobs().path("")), (self.marks(), fork.marks())] {
            for entry in from.read_dir().into_iter().flatten().flatten() {
                fs_err::create_dir_all(&to)?;
                fs_err::hard_link(entry.path(), to.join(entry.file_name()))?;
            }
        }
        fork.set_checkpoint(&self.checkpoint()?.unwrap_or_default())
    }

    /// Frees the contents that only checkpoints since replaced have needed.
    pub fn forget_unused(&self) -> Result<()> {
        let marks = self.marks().read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let mut used: HashSet<_> = self.ids_for_undoing()?.iter().map(|id| self.blobs().path(id)).collect();
        for file in marks.chain([self.checkpoint_file(), self.adopted_file()]) {
            used.extend(
                storage::load::<Checkpoint>(&file)?
                    .iter()
                    .flat_map(Checkpoint::ids)
                    .map(|id| self.blobs().path(id)),
            );
        }
        let mut blobs =
            self.blobs().path("").read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        blobs.try_for_each(|blob| if used.contains(&blob) { Ok(()) } else { remove_tree(&blob) })
    }

    pub(crate) fn set_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        if !checkpoint.has_work() {
            return remove_tree(&self.checkpoint_file());
        }
        self.blobs().sync(checkpoint.ids())?;
        storage::save(&self.checkpoint_file(), checkpoint, Survives::PowerCut)
    }

    fn marks(&self) -> PathBuf {
        self.changes().join("marks")
    }
}

impl Checkpoint {
    fn ids(&self) -> impl Iterator<Item = &str> {
        self.changes
            .iter()
            .flat_map(Change::ids)
            .chain(self.commits.iter().map(|commits| commits.pack.as_str()))
    }
}
