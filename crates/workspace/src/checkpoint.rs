//! A session's work, kept on the host: the changed files and the new commits. All of it comes over the
//! link, so all of it is checked.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sandbox::Sandbox;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use wire::checkpoint::{Found, Known, Mode, Refs, Stamp, Survey};
use wire::frame::{self, Frame};
use wire::link::Stream;
use wire::path::RelativePath;
use wire::{Open, limits};

use crate::blobs::{Blobs, Draft};
use crate::change::{Change, Version};
use crate::copy::Originals;
use crate::manifest::{Manifest, Source};
use crate::{Storage, remove_tree, storage};

const MOST_LEFT_OUT: usize = 1000;
const MOST_REFS: usize = 1000;
const REMARK_CHARACTERS: usize = 300;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub project: PathBuf,
    pub in_place: bool,
    pub changes: Vec<Change>,
    pub commits: Vec<Commits>,
    /// What was withheld or ignored at the start. `apply` leaves these alone.
    pub(crate) protected: BTreeSet<RelativePath>,
    /// The files in the session's output folder.
    pub outputs: Vec<RelativePath>,
    /// New or changed things that are not kept, such as ignored files.
    pub left_out: Vec<String>,
    /// Why commits, if there were any, could not be fetched.
    pub lost_commits: Vec<String>,
    /// Of the files that were read, where they are settled. A partial look has them all.
    #[serde(default)]
    pub(crate) stamps: Vec<(RelativePath, Stamp)>,
}

/// How one repository's refs moved.
#[derive(Debug, Serialize, Deserialize)]
pub struct Commits {
    pub folder: Option<RelativePath>,
    /// Newest first, as the guest describes them.
    pub subjects: Vec<String>,
    pub(crate) before: Refs,
    pub(crate) after: Refs,
    pub(crate) pack: String,
}

impl Checkpoint {
    /// Whether there is anything to apply.
    pub fn has_work(&self) -> bool {
        !self.changes.is_empty() || !self.commits.is_empty()
    }

    pub fn commit_count(&self) -> usize {
        self.commits.iter().map(|commits| commits.subjects.len()).sum()
    }
}

impl Storage {
    pub fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        storage::load(&self.checkpoint_file())
    }

    /// Asks the guest what changed, and stores it. `output` is the output folder as the guest sees it.
    pub async fn take_checkpoint(
        &self,
        manifest: &Manifest,
        sandbox: &Sandbox,
        output: Option<&Path>,
    ) -> Result<Checkpoint> {
        let mut checkpoint = self.look(manifest, sandbox, output, None).await?;
        let ignored = manifest.ignored.iter().map(|(path, _)| path);
        checkpoint.protected = ignored.chain(&manifest.withheld).cloned().collect();
        self.set_checkpoint(&checkpoint).map(|()| checkpoint)
    }

    /// At the whole workspace, or at `only` these files.
    pub(crate) async fn look(
        &self,
        manifest: &Manifest,
        sandbox: &Sandbox,
        output: Option<&Path>,
        only: Option<&BTreeSet<&RelativePath>>,
    ) -> Result<Checkpoint> {
        let survey = Survey {
            root: manifest.root_inside.clone().into(),
            output: output.map(Into::into),
            is_partial: only.is_some(),
            file_bytes: None,
            excludes: manifest.excludes.clone(),
            repositories: if only.is_some() { Vec::new() } else { manifest.repositories.clone() },
        };
        let mut stream = patiently(sandbox.open(&Open::Checkpoint(survey))).await?;
        let sources =
            manifest.sources.iter().filter(|source| only.is_none_or(|only| only.contains(&source.0)));
        let by_path = || sources.clone().map(|source| (&source.0, source)).collect::<HashMap<_, _>>();
        let mut known = Known::default();
        if let Some(only) = only {
            let sources = by_path();
            let stamp = |path| sources.get(path).map_or(Stamp::NONE, |source| source.2);
            known.sources.extend(only.iter().map(|path| (path.as_bytes(), stamp(path))));
        } else {
            known.sources.extend(manifest.sources.iter().map(|source| (source.0.as_bytes(), source.2)));
            known.ignored.extend(manifest.ignored.iter().map(|(path, stamp)| (path.as_bytes(), *stamp)));
        }
        patiently(known.send(&mut stream)).await?;
        if output.is_some() {
            remove_tree(&self.output())?;
        }
        Intake::new(self, manifest, by_path(), only.is_some(), stream).run().await
    }
}

pub async fn patiently<T>(step: impl Future<Output = io::Result<T>>) -> Result<T> {
    Ok(timeout(limits::CHECKPOINT_SILENCE, step).await.context("the guest stopped answering")??)
}

struct Intake<'a> {
    storage: &'a Storage,
    blobs: Blobs,
    manifest: &'a Manifest,
    sources: HashMap<&'a RelativePath, &'a Source>,
    is_partial: bool,
    stream: Stream,
    /// The message that ended the latest content.
    next: Option<Found>,
    bytes: u64,
    changes: BTreeMap<RelativePath, Change>,
    commits: BTreeMap<usize, Commits>,
    checkpoint: Checkpoint,
}

impl<'a> Intake<'a> {
    fn new(
        storage: &'a Storage,
        manifest: &'a Manifest,
        sources: HashMap<&'a RelativePath, &'a Source>,
        is_partial: bool,
        stream: Stream,
    ) -> Self {
        Self {
            storage,
            blobs: storage.blobs(),
            manifest,
            sources,
            is_partial,
            stream,
            next: None,
            bytes: 0,
            changes: BTreeMap::new(),
            commits: BTreeMap::new(),
            checkpoint: Checkpoint {
                project: manifest.project.clone(),
                in_place: manifest.in_place,
                ..Checkpoint::default()
            },
        }
    }

    async fn run(mut self) -> Result<Checkpoint> {
        for _ in 0..limits::CHECKPOINT_ENTRIES {
            // Drops the content of a message that should have none.
            if self.next.is_none() {
                self.receive_content(&mut io::sink()).await?;
            }
            match self.next.take().context("the guest sent nothing")? {
                Found::File(path, mode, (stamp, is_settled)) => {
                    self.checkpoint
                        .stamps
                        .extend((is_settled || self.is_partial).then(|| (path.clone(), stamp)));
                    self.receive_file(path, mode).await?
                }
                Found::Deleted(path) => self.record(path, None)?,
                Found::Output(path) => self.receive_output(path).await?,
                Found::Commits { repository, refs, subjects } => {
                    self.receive_commits(repository, refs, subjects).await?
                }
                Found::CommitsLost { repository, reason } => {
                    self.commits.remove(&repository);
                    remark(&mut self.checkpoint.lost_commits, &reason);
                }
                Found::LeftOut(name) => remark(&mut self.checkpoint.left_out, &name),
                Found::Failed(reason) => {
                    bail!("the guest could not read the workspace: {}", shortened(&reason))
                }
                Found::End => return self.finish(),
            }
        }
        bail!("more than {} paths changed", limits::CHECKPOINT_ENTRIES)
    }

    async fn receive_file(&mut self, path: RelativePath, mode: Mode) -> Result<()> {
        let mut draft = self.blobs.draft()?;
        let length = self.receive_content(&mut draft).await?;
        ensure!(
            mode != Mode::Symlink || (1..limits::PATH_BYTES as u64).contains(&length),
            "{path} is not a valid link"
        );
        self.record(path, Some((mode, draft)))
    }

    fn record(&mut self, path: RelativePath, after: Option<(Mode, Draft)>) -> Result<()> {
        let mut before = None;
        if let Some(Source(_, mode, _, extent, _)) = self.sources.get(&path) {
            let mut draft = self.blobs.draft()?;
            io::copy(&mut Originals::open(&self.storage.originals(), *extent)?, &mut draft)?;
            before = Some((*mode, draft));
        }
        let identity = |side: &Option<(Mode, Draft)>| side.as_ref().map(|(mode, draft)| (*mode, draft.id()));
        if identity(&before) != identity(&after) {
            let keep = |side: Option<(Mode, Draft)>| -> Result<_> {
                side.map(|(mode, draft)| Ok(Version::new(mode, self.blobs.keep(draft)?))).transpose()
            };
            self.changes.insert(path.clone(), Change { path, before: keep(before)?, after: keep(after)? });
        }
        Ok(())
    }

    /// The host makes only folders and plain files there, so there is no link to be led through.
    async fn receive_output(&mut self, path: RelativePath) -> Result<()> {
        let target = self.storage.output().join(&path);
        target.parent().map_or(Ok(()), fs_err::create_dir_all)?;
        self.receive_content(&mut fs_err::File::create(target)?).await?;
        self.checkpoint.outputs.push(path);
        Ok(())
    }

    async fn receive_commits(&mut self, index: usize, mut after: Refs, subjects: Vec<String>) -> Result<()> {
        let start = self.manifest.repositories.get(index).context("the guest named an unknown repository")?;
        // One fetch can bring thousands of tags, which `apply` would not create anyway.
        if after.tips.len() > MOST_REFS {
            after.tips.retain(|name, _| !name.starts_with("refs/tags/"));
        }
        if after.tips.len() > MOST_REFS {
            remark(&mut self.checkpoint.lost_commits, &format!("more than {MOST_REFS} branches changed"));
            return Ok(());
        }
        let mut draft = self.blobs.draft()?;
        self.receive_content(&mut draft).await?;
        let subjects = subjects.iter().take(MOST_LEFT_OUT).map(|subject| shortened(subject)).collect();
        let (folder, before) = (start.folder.clone(), start.refs.clone());
        self.commits
            .insert(index, Commits { folder, subjects, before, after, pack: self.blobs.keep(draft)? });
        Ok(())
    }

    /// Copies data frames to `sink` up to the next message. Returns how many bytes they held.
    async fn receive_content(&mut self, sink: &mut impl Write) -> Result<u64> {
        let start = self.bytes;
        while self.next.is_none() {
            match patiently(frame::receive_frame(&mut self.stream)).await?.context("the link closed")? {
                Frame::Message(found) => self.next = Some(found),
                Frame::Data(_, bytes) => {
                    self.bytes += bytes.len() as u64;
                    ensure!(!bytes.is_empty(), "the guest sent an empty frame");
                    ensure!(
                        self.bytes <= limits::CHECKPOINT_BYTES,
                        "more than {} GiB changed",
                        limits::CHECKPOINT_BYTES >> 30
                    );
                    sink.write_all(&bytes)?;
                }
            }
        }
        Ok(self.bytes - start)
    }

    fn finish(self) -> Result<Checkpoint> {
        let exists = |path: &[u8]| self.changes.get(path).is_some_and(|change| change.after.is_some());
        for path in self.changes.keys().filter(|path| exists(path.as_bytes())) {
            ensure!(
                !path.ancestors().any(exists),
                "the guest sent {path} below something that is not a folder"
            );
        }
        let (changes, commits) = (self.changes.into_values().collect(), self.commits.into_values().collect());
        Ok(Checkpoint { changes, commits, ..self.checkpoint })
    }
}

fn remark(remarks: &mut Vec<String>, text: &str) {
    if remarks.len() < MOST_LEFT_OUT {
        remarks.push(shortened(text));
    }
}

fn shortened(text: &str) -> String {
    text.chars().take(REMARK_CHARACTERS).map(|c| if c == '\n' { ' ' } else { c }).collect()
}
