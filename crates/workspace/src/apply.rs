//! Brings a checkpoint to the real folder, all or nothing, and takes it back.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use wire::path::RelativePath;

use crate::change::Change;
use crate::commits::{Account, Landing, Planner};
use crate::hazards::{self, Hazard};
use crate::install::{Folder, PermissionsByPath};
use crate::merge::{self, Conflict};
use crate::scan::Scan;
use crate::storage::{self, Survives};
use crate::{Checkpoint, Storage, patch, remove_tree};

/// A larger file that is now in the user's folder is not kept a second time.
const KEPT_AFTER_APPLY_BYTES: u64 = 1 << 20;
const CONFLICTS_SHOWN: usize = 20;

#[derive(Debug)]
pub struct Conflicts(pub(crate) Vec<Conflict>);

impl std::error::Error for Conflicts {}

impl fmt::Display for Conflicts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.0.iter().take(CONFLICTS_SHOWN);
        let mut lines: Vec<_> =
            shown.map(|Conflict { path, reason }| format!("conflict in {path}: {reason}")).collect();
        lines.extend(
            self.0.get(CONFLICTS_SHOWN).map(|_| format!("and {} more", self.0.len() - CONFLICTS_SHOWN)),
        );
        f.write_str(&lines.join("\n"))
    }
}

#[derive(Debug, Default)]
pub struct Applied {
    pub changes: Vec<Change>,
    /// Files in which the user's edits and the session's were combined.
    pub combined: Vec<RelativePath>,
    /// Withheld or ignored paths that the session wrote, and that stay as the user has them.
    pub skipped: Vec<RelativePath>,
    pub commits: Vec<String>,
    pub notes: Vec<String>,
    pub hazards: Vec<Hazard>,
}

/// All that one `apply` or its undoing changes. It is on the disk before the first change.
#[derive(Serialize, Deserialize)]
struct Transaction {
    files: Vec<Change>,
    /// Those of the files that were replaced or removed.
    #[serde(with = "pairs")]
    permissions: PermissionsByPath,
    landings: Vec<Landing>,
}

impl Storage {
    pub fn apply(&self, checkpoint: &Checkpoint, session: &str) -> Result<Applied> {
        let (root, blobs) = (&checkpoint.project, self.blobs());
        // Until its first apply, a session in place has only its commits left to bring.
        let already_in_place = checkpoint.in_place && self.manifest_file().exists();
        let folder = self.lock(root)?;

        let ignored_now = Scan::run(root, &[], None)?.ignored.into_iter().map(|(path, _)| path);
        let protected: BTreeSet<_> =
            ignored_now.filter(|_| !already_in_place).chain(checkpoint.protected.iter().cloned()).collect();
        let is_protected = |path: &RelativePath| {
            (protected.contains(path) || path.ancestors().any(|folder| protected.contains(folder)))
                && folder.has(path)
        };
        let (skipped, changes): (Vec<_>, Vec<_>) =
            checkpoint.changes.iter().cloned().partition(|change| is_protected(&change.path));

        let (mut transaction, combined) = if already_in_place {
            (
                Transaction {
                    files: Vec::new(),
                    permissions: PermissionsByPath::new(),
                    landings: Vec::new(),
                },
                Vec::new(),
            )
        } else {
            self.plan_files(&folder, &changes)?
        };
        let mut planner = Planner {
            root,
            blobs: &blobs,
            session,
            is_protected: &is_protected,
            account: Account::default(),
        };
        transaction.landings =
            checkpoint.commits.iter().map(|commits| planner.plan(commits)).collect::<Result<_>>()?;
        let Account { landed, notes, touched } = planner.account;
        let mut hazards = hazards::among(&changes, &blobs);
        let only_in_commits =
            touched.iter().filter(|path| !changes.iter().any(|change| change.path == **path));
        hazards.extend(only_in_commits.filter_map(hazards::by_name));
        hazards.sort();
        hazards.dedup();

        self.perform(
            &folder,
            root,
            &transaction,
            &transaction.permissions,
            &format!("steading apply {session}"),
        )?;
        if already_in_place {
            transaction.files = checkpoint.changes.clone();
        }
        storage::save(&self.journal_file(), &transaction, Survives::PowerCut)?;
        remove_tree(&self.unfinished_file())?;
        self.forget_large_results(&transaction.files);
        let skipped = skipped.into_iter().map(|change| change.path).collect();
        Ok(Applied { changes: transaction.files, combined, skipped, commits: landed, notes, hazards })
    }

    /// Takes an `apply` back, keeping what the user has changed since.
    pub fn undo(&self, checkpoint: &Checkpoint, session: &str) -> Result<Applied> {
        let root = &checkpoint.project;
        let folder = self.lock(root)?;
        let done: Transaction =
            storage::load(&self.journal_file())?.context("there is no record of the apply")?;
        let (mut transaction, combined) =
            self.plan_files(&folder, &done.files.iter().map(Change::reversed).collect::<Vec<_>>())?;
        transaction.landings = done.landings.iter().map(Landing::reversed).collect();
        for landing in &transaction.landings {
            ensure!(landing.can_start(root)?, "a branch has moved since the session's commits were applied");
        }
        let permissions = transaction.permissions.clone().into_iter().chain(done.permissions).collect();
        self.perform(&folder, root, &transaction, &permissions, &format!("steading apply --undo {session}"))?;
        remove_tree(&self.journal_file())?;
        remove_tree(&self.unfinished_file())?;
        Ok(Applied { changes: transaction.files, combined, ..Applied::default() })
    }

    pub(crate) fn ids_for_undoing(&self) -> Result<Vec<String>> {
        let transactions =
            [self.journal_file(), self.unfinished_file()].map(|file| storage::load::<Transaction>(&file));
        let transactions = transactions.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(transactions
            .iter()
            .flatten()
            .flat_map(|done| &done.files)
            .flat_map(Change::ids)
            .map(str::to_owned)
            .collect())
    }

    /// Also takes back whatever a killed `apply` left half done.
    fn lock(&self, root: &Path) -> Result<Folder> {
        let folder = Folder::lock(root)?;
        if let Some(unfinished) = storage::load(&self.unfinished_file())? {
            self.roll_back(&folder, root, &unfinished).context("could not take back an interrupted apply")?;
        }
        Ok(folder)
    }

    fn plan_files(&self, folder: &Folder, changes: &[Change]) -> Result<(Transaction, Vec<RelativePath>)> {
        let blobs = self.blobs();
        let current = folder.read(changes, &blobs)?;
        let mut merged =
            merge::merge(changes, &current.versions, &blobs, || patch::find_renames(changes, &blobs))?;
        merged.conflicts.extend(folder.obstacles(&merged.changes));
        if !merged.conflicts.is_empty() {
            return Err(Conflicts(merged.conflicts).into());
        }
        Ok((
            Transaction { files: merged.changes, permissions: current.permissions, landings: Vec::new() },
            merged.combined,
        ))
    }

    fn perform(
        &self,
        folder: &Folder,
        root: &Path,
        transaction: &Transaction,
        permissions: &PermissionsByPath,
        reason: &str,
    ) -> Result<()> {
        let blobs = self.blobs();
        let staged = folder.stage(&transaction.files, permissions, &blobs)?;
        blobs.sync(
            transaction
                .files
                .iter()
                .filter_map(|change| change.before.as_ref())
                .map(|version| version.id.as_str()),
        )?;
        storage::save(&self.unfinished_file(), transaction, Survives::PowerCut)?;
        let landed = transaction.landings.iter().try_for_each(|landing| landing.perform(root, reason));
        let Err(error) = landed.and_then(|()| staged.install()) else { return Ok(()) };
        drop(staged);
        match self.roll_back(folder, root, transaction) {
            Ok(()) => Err(error),
            Err(second) => Err(error.context(format!(
                "some changes could not be taken back ({second:#}); the next apply tries again"
            ))),
        }
    }

    /// Reverses the parts of `transaction` that have happened.
    fn roll_back(&self, folder: &Folder, root: &Path, transaction: &Transaction) -> Result<()> {
        let blobs = self.blobs();
        let current = folder.read(&transaction.files, &blobs)?;
        let happened = transaction
            .files
            .iter()
            .filter(|change| current.versions.get(&change.path) == change.after.as_ref());
        let back: Vec<_> = happened.map(Change::reversed).collect();
        folder.stage(&back, &transaction.permissions, &blobs)?.install()?;
        for landing in transaction.landings.iter().map(Landing::reversed) {
            if landing.can_start(root)? {
                landing.perform(root, "steading: take back an unfinished apply")?;
            }
        }
        remove_tree(&self.unfinished_file())
    }

    /// Undoing reads them back from the folder.
    fn forget_large_results(&self, files: &[Change]) {
        let needed: BTreeSet<_> =
            files.iter().filter_map(|change| change.before.as_ref()).map(|version| &version.id).collect();
        let results = files
            .iter()
            .filter_map(|change| change.after.as_ref())
            .filter(|version| !needed.contains(&version.id));
        for path in results.map(|version| self.blobs().path(&version.id)) {
            if path.metadata().is_ok_and(|metadata| metadata.len() > KEPT_AFTER_APPLY_BYTES) {
                let _ = std::fs::remove_file(path);
            }
        }
    }
}

/// A path need not be text, so it cannot be a key in JSON.
mod pairs {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::{PermissionsByPath, RelativePath};

    pub(super) fn serialize<S: Serializer>(
        map: &PermissionsByPath,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(map)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<PermissionsByPath, D::Error> {
        Ok(Vec::<(RelativePath, u32)>::deserialize(deserializer)?.into_iter().collect())
    }
}
