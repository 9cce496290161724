//! Brings what the user has changed into a workspace that goes on. Nothing of the agent's is overwritten: edits
//! to one file are merged, and where they cannot be, that file waits.

mod refs;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{ErrorKind, Read};
use std::path::PathBuf;

use anyhow::Result;
use rayon::prelude::*;
use sandbox::Sandbox;
use wire::checkpoint::{Replacement, Stamp};
use wire::frame::{self, Channel};
use wire::path::RelativePath;
use wire::{Ack, Open, limits};

use crate::Storage;
use crate::change::{Change, Renames, Version};
use crate::checkpoint::patiently;
use crate::copy::Originals;
use crate::install::Folder;
use crate::manifest::{Manifest, Source};
use crate::merge;
use crate::plan::is_likely_secret;
use crate::project::relative_to;
use crate::scan::{Contents, Scan};

#[derive(Debug, Default)]
pub struct Synced {
    /// What was done to the sandbox's files.
    pub changes: Vec<Change>,
    pub combined: Vec<RelativePath>,
    /// They stay as the sandbox has them.
    pub conflicts: Vec<RelativePath>,
    pub withheld: Vec<RelativePath>,
    /// What became of branches and tags.
    pub notes: Vec<String>,
}

/// The user's changes since the base, and the settled stamps of the files that were read.
type Own = (Vec<Change>, HashMap<RelativePath, Stamp>);

impl Storage {
    /// `include` names the paths below the root that go in although they look like secrets.
    pub async fn sync(&self, sandbox: &Sandbox, include: &[PathBuf]) -> Result<Synced> {
        let (mut manifest, mut synced) = (self.base()?, Synced::default());
        let root = manifest.project.clone();
        let foreign: Vec<_> = manifest.foreign.iter().filter_map(|path| relative_to(&root, path)).collect();
        let contents = Scan::run(&root, &foreign, None)?;
        let (changes, outside) = self.own_changes(&manifest, &contents, include, &mut synced.withheld)?;

        let paths = changes.iter().map(|change| &change.path).collect();
        let theirs = self.look(&manifest, sandbox, None, Some(&paths)).await?;
        let mut current: BTreeMap<_, _> =
            changes.iter().filter_map(|change| Some((change.path.clone(), change.before.clone()?))).collect();
        let known = manifest.sources.iter().filter(|source| paths.contains(&source.0));
        let inside: HashMap<_, _> =
            known.map(|source| (source.0.clone(), source.2)).chain(theirs.stamps).collect();
        for Change { path, after, .. } in theirs.changes {
            current.remove(&path);
            current.extend(after.map(|version| (path, version)));
        }
        let merged = merge::merge(&changes, &current, &self.blobs(), || Ok(Renames::new()))?;
        let mut waiting: BTreeSet<_> = merged.conflicts.into_iter().map(|conflict| conflict.path).collect();

        let outcomes = self.replace(sandbox, &manifest, merged.changes, &inside).await?;
        for (change, outcome) in outcomes {
            match outcome {
                Ok(()) => synced.changes.push(change),
                Err(_) => drop(waiting.insert(change.path)),
            }
        }
        let taken: Vec<_> =
            changes.iter().filter(|change| !waiting.contains(&change.path)).cloned().collect();
        // The guest's files may have been written within this tick, so its next checkpoint reads them once.
        self.move_base(&mut manifest, &taken, &HashMap::new())?;
        for source in manifest.sources.iter_mut().filter(|source| !waiting.contains(&source.0)) {
            source.4 = outside.get(&source.0).copied().unwrap_or(source.4);
        }

        for repository in &contents.repositories {
            synced.notes.extend(refs::bring(sandbox, &mut manifest, repository).await?);
        }
        if !(taken.is_empty() && outside.is_empty() && synced.notes.is_empty()) {
            self.save_base(&manifest)?;
        }
        synced.combined = merged.combined;
        synced.conflicts = waiting.into_iter().collect();
        self.forget_unused().map(|()| synced)
    }

    pub(crate) fn own_changes(
        &self,
        manifest: &Manifest,
        contents: &Contents,
        include: &[PathBuf],
        withheld: &mut Vec<RelativePath>,
    ) -> Result<Own> {
        let (root, blobs) = (&manifest.project, self.blobs());
        let mut known: HashMap<_, _> = manifest.sources.iter().map(|source| (&source.0, source)).collect();
        let touched = |(path, kind): &(RelativePath, _)| {
            let stamp = Stamp::of(&root.join(path).symlink_metadata().ok()?);
            known.get(path).is_none_or(|source| source.4 != stamp).then(|| (path.clone(), *kind, stamp))
        };
        let mut touched: Vec<_> = contents.sources.par_iter().filter_map(touched).collect();
        touched.retain(|(path, kind, _)| {
            let is_included = include.iter().any(|included| path.as_path().starts_with(included));
            let stays_out =
                !is_included && !known.contains_key(path) && is_likely_secret(root, contents, path, *kind);
            withheld.extend((stays_out && !manifest.withheld.contains(path)).then(|| path.clone()));
            !stays_out
        });
        let base = |source: &&Source| {
            anyhow::Ok(Version::new(source.1, blobs.add(Originals::open(&self.originals(), source.3)?)?))
        };
        let unread = |path: &RelativePath| {
            anyhow::Ok(Change {
                path: path.clone(),
                before: known.get(path).map(base).transpose()?,
                after: None,
            })
        };
        let stamps = touched
            .iter()
            .map(|(path, _, stamp)| (path.clone(), if stamp.is_settled() { *stamp } else { Stamp::NONE }));
        let stamps = stamps.collect();
        let mut changes = touched.iter().map(|(path, ..)| unread(path)).collect::<Result<Vec<_>>>()?;
        let mut versions = Folder::lock(root)?.read(&changes, &blobs)?.versions;
        changes.iter_mut().for_each(|change| change.after = versions.remove(&change.path));

        contents.sources.iter().for_each(|(path, _)| _ = known.remove(path));
        // One that is only ignored now, or cannot be read, has not been removed.
        let is_gone = |path: &RelativePath| match root.join(path).symlink_metadata() {
            Ok(metadata) => metadata.is_dir(),
            Err(error) => matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory),
        };
        for (path, source) in known.iter().filter(|(path, _)| is_gone(path)) {
            changes.push(Change { path: (*path).clone(), before: Some(base(source)?), after: None });
        }
        changes.retain(|change| change.before != change.after);
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        Ok((changes, stamps))
    }

    /// Returns each change with the guest's answer.
    async fn replace(
        &self,
        sandbox: &Sandbox,
        manifest: &Manifest,
        mut changes: Vec<Change>,
        stamps: &HashMap<RelativePath, Stamp>,
    ) -> Result<Vec<(Change, Ack)>> {
        // A folder may take a file's place, or a file a folder's.
        changes.sort_by_key(|change| change.after.is_some());
        let mut stream =
            patiently(sandbox.open(&Open::Update { root: manifest.root_inside.clone().into() })).await?;
        for Change { path, before, after } in &changes {
            let (expected, mode) =
                (before.as_ref().and(stamps.get(path).copied()), after.as_ref().map(Version::kind));
            patiently(frame::send(&mut stream, &Some(Replacement { path: path.clone(), expected, mode })))
                .await?;
            let Some(version) = after else { continue };
            let (mut content, mut chunk) = (fs_err::File::open(self.blobs().path(&version.id))?, Vec::new());
            while content.by_ref().take(limits::CHUNK_BYTES as u64).read_to_end(&mut chunk)? > 0 {
                patiently(frame::send_data(&mut stream, Channel::Output, &std::mem::take(&mut chunk)))
                    .await?;
            }
        }
        patiently(frame::send(&mut stream, &None::<Replacement>)).await?;
        let mut outcomes = Vec::new();
        for change in changes {
            outcomes.push((change, patiently(frame::receive(&mut stream)).await?));
        }
        Ok(outcomes)
    }
}
