//! Keeps a sandbox's copy of the home in step with the host's, which is the truth. The host writes only plain
//! files, only where the class may, and never looks into the sandbox itself.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sandbox::Sandbox;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use wire::checkpoint::{Found, Known, Mode, Replacement, Stamp, Survey};
use wire::frame::{self, Channel, Frame};
use wire::path::RelativePath;
use wire::{Ack, Open, limits};
use workspace::patiently;
use worktree::{Kind, Visitor};

use crate::resident::visibility::{Class, PARTS, Place};
use crate::screen::text::some_of;

/// In the name of the agent's version of a file that both sides have changed.
pub const CONFLICT: &str = ".conflict-";
const DRAFT: &str = ".draft-";
const FILE_BYTES: u64 = 1 << 30;
const VERSIONS_KEPT: usize = 100;

pub struct Mirror {
    /// The agent's folder, its copy as the guest sees it, and where the entries are saved.
    home: PathBuf,
    root: PathBuf,
    file: PathBuf,
    entries: BTreeMap<RelativePath, Entry>,
    has_news: bool,
    /// Until the sandbox has been filled once, a missing file may be a lost disk's.
    is_filled: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Entry {
    /// Names the content that both sides last had.
    agreed: Option<String>,
    guest: Option<Stamp>,
    is_settled: bool,
    host: Option<Stamp>,
    /// The sandbox's is to be replaced by the host's.
    is_overruled: bool,
}

impl Mirror {
    pub fn open(home: PathBuf, root: PathBuf, file: PathBuf) -> Self {
        // Without them, nothing is lost: files that differ are conflicts.
        let entries: Vec<_> = workspace::load(&file).ok().flatten().unwrap_or_default();
        Self { home, root, file, entries: entries.into_iter().collect(), has_news: false, is_filled: false }
    }

    /// Takes the agent's changes, and then with `delivers` gives it the host's. Returns what the agent should know.
    pub async fn sync(
        &mut self,
        sandbox: &Sandbox,
        class: &Class,
        may_write: bool,
        delivers: bool,
    ) -> Result<Vec<String>> {
        let remarks = self.pull(sandbox, class, may_write).await?;
        if delivers || !remarks.is_empty() {
            self.push(sandbox, class).await?;
            self.is_filled = true;
        }
        if std::mem::take(&mut self.has_news) {
            workspace::save(&self.file, &Vec::from_iter(&self.entries))?;
        }
        Ok(remarks)
    }

    async fn pull(&mut self, sandbox: &Sandbox, class: &Class, may_write: bool) -> Result<Vec<String>> {
        let survey = Survey {
            root: self.root.clone().into(),
            output: None,
            is_partial: false,
            file_bytes: Some(FILE_BYTES),
            excludes: String::new(),
            repositories: Vec::new(),
        };
        let mut stream = patiently(sandbox.open(&Open::Checkpoint(survey))).await?;
        let stamp = |entry: &Entry| entry.guest.filter(|_| entry.is_settled).unwrap_or(Stamp::NONE);
        let sources = self.entries.iter().map(|(path, entry)| (path.as_bytes(), stamp(entry))).collect();
        patiently(Known { sources, ignored: Vec::new() }.send(&mut stream)).await?;
        let (mut refused, mut remarks, mut total) = (Vec::new(), Vec::new(), 0);
        let mut next = patiently(frame::receive(&mut stream)).await?;
        for _ in 0..limits::CHECKPOINT_ENTRIES {
            let (path, found) = match next {
                Found::File(path, mode, stamp) => (Some(path), Some((mode, stamp))),
                Found::Deleted(path) => (Some(path), None),
                Found::Failed(reason) => bail!("the guest could not read its files: {reason:.300}"),
                Found::End => {
                    remarks.extend((!refused.is_empty()).then(|| {
                        format!("You cannot change {} from here, so that is undone.", some_of(&refused))
                    }));
                    return Ok(remarks);
                }
                _ => (None, None),
            };
            let (mut draft, before) = (
                found.map(|_| tempfile::Builder::new().prefix(DRAFT).tempfile_in(&self.home)).transpose()?,
                total,
            );
            next = loop {
                match patiently(frame::receive_frame(&mut stream)).await?.context("the link closed")? {
                    Frame::Message(next) => break next,
                    Frame::Data(_, bytes) => {
                        total += bytes.len().max(1) as u64;
                        ensure!(
                            total <= limits::CHECKPOINT_BYTES,
                            "more than {} GiB changed",
                            limits::CHECKPOINT_BYTES >> 30
                        );
                        draft.take_if(|_| total - before > FILE_BYTES);
                        draft.iter_mut().try_for_each(|draft| draft.write_all(&bytes))?;
                    }
                }
            };
            let Some(path) = path else { continue };
            let place = self.place(class, &path).filter(|place| place.is_writable && may_write);
            let mut entry = self.entries.remove(&path).unwrap_or_default();
            self.has_news = true;
            let Some((mode, (stamp, is_settled))) = found else {
                match place {
                    _ if !self.is_filled || entry.agreed.is_none() => {}
                    Some(place) if content_of(&place.file) == entry.agreed => {
                        self.replace(&path, &place, None)?
                    }
                    Some(_) => {
                        remarks.push(format!("{path} has been changed elsewhere, so it is not deleted."))
                    }
                    None => refused.push(path.to_string()),
                }
                continue;
            };
            (entry.guest, entry.is_settled) = (Some(stamp), is_settled);
            // A link or a huge file stays in the sandbox alone.
            if let Some(draft) = draft.filter(|_| mode != Mode::Symlink) {
                draft.as_file().set_permissions(PermissionsExt::from_mode(if mode == Mode::File {
                    0o644
                } else {
                    0o755
                }))?;
                let content = content_of(draft.path());
                match place {
                    _ if content == entry.agreed => {}
                    Some(place) => remarks.extend(self.accept(&path, place, (draft, content), &mut entry)),
                    None => {
                        entry.is_overruled = true;
                        refused.push(path.to_string());
                    }
                }
            }
            self.entries.insert(path, entry);
        }
        bail!("more than {} paths changed", limits::CHECKPOINT_ENTRIES)
    }

    /// Returns what the agent should know.
    fn accept(
        &self,
        path: &RelativePath,
        mut place: Place,
        (draft, content): (NamedTempFile, Option<String>),
        entry: &mut Entry,
    ) -> Option<String> {
        let present = content_of(&place.file);
        let is_conflict = present.is_some() && present != entry.agreed && present != content;
        let ending = if is_conflict { format!("{CONFLICT}{}", moment()) } else { String::new() };
        place.file.as_mut_os_string().push(&ending);
        if present != content
            && let Err(error) = self.replace(path, &place, Some(draft))
        {
            // Without its stamp, it comes again, and nothing is put over it meanwhile.
            entry.guest = None;
            return Some(format!("{path} could not be kept outside the sandbox: {}.", error.kind()));
        } else if is_conflict {
            entry.is_overruled = true;
            return Some(format!(
                "{path} has been changed elsewhere too. It now has that version, and yours is {path}{ending}."
            ));
        }
        (entry.agreed, entry.is_overruled) = (content, false);
        None
    }

    /// What was there goes into its history.
    fn replace(
        &self,
        path: &RelativePath,
        place: &Place,
        draft: Option<NamedTempFile>,
    ) -> std::io::Result<()> {
        if place.has_history && place.file.is_file() {
            let history = self.home.join("history").join(path);
            std::fs::create_dir_all(&history)?;
            std::fs::copy(&place.file, history.join(moment()))?;
            let versions: BTreeSet<_> = history.read_dir()?.flatten().map(|entry| entry.path()).collect();
            versions.iter().rev().skip(VERSIONS_KEPT).for_each(|old| _ = std::fs::remove_file(old));
        }
        let Some(draft) = draft else {
            std::fs::remove_file(&place.file)?;
            let mut folders = place
                .file
                .ancestors()
                .skip(1)
                .take(path.ancestors().count().saturating_sub(place.has_history.into()));
            let _ = folders.try_for_each(std::fs::remove_dir);
            return Ok(());
        };
        place.file.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        // The old version may be gone after this.
        if place.file.exists() {
            draft.as_file().sync_data()?;
        }
        Ok(draft.persist(&place.file).map(drop)?)
    }

    async fn push(&mut self, sandbox: &Sandbox, class: &Class) -> Result<()> {
        let mut listing = Listing { part: None, paths: self.entries.keys().cloned().collect() };
        for (part, folder) in
            PARTS.map(|part| (Some(part), part.into())).into_iter().chain([(None, class.workspace())])
        {
            listing.part = part.map(RelativePath::new).transpose()?;
            let _ = worktree::walk(&self.home.join(folder), "", &mut listing);
        }
        let mut changes = Vec::new();
        for path in listing.paths {
            let file = self.place(class, &path).map(|place| place.file);
            let found = file
                .as_ref()
                .and_then(|file| file.symlink_metadata().ok())
                .filter(|found| found.is_file() && found.len() <= FILE_BYTES);
            let (stamp, mut absent) = (found.as_ref().map(Stamp::of), Entry::default());
            let entry = self.entries.get_mut(&path).unwrap_or(&mut absent);
            if !entry.is_overruled && stamp.is_some() && stamp == entry.host {
                continue;
            }
            let (file, host) = (file.filter(|_| found.is_some()), stamp.filter(|stamp| stamp.is_settled()));
            let agreed = file.as_deref().and_then(content_of);
            if agreed == entry.agreed && !entry.is_overruled {
                entry.host = host;
            } else {
                let (expected, mode) =
                    (entry.guest, found.as_ref().and_then(Mode::of).filter(|_| agreed.is_some()));
                changes.push((
                    Replacement { path, expected, mode },
                    file,
                    Entry { agreed, host, ..Entry::default() },
                ));
            }
        }
        if changes.is_empty() {
            return Ok(());
        }
        let mut stream = patiently(sandbox.open(&Open::Update { root: self.root.clone().into() })).await?;
        for (replacement, file, _) in &changes {
            patiently(frame::send(&mut stream, &Some(replacement))).await?;
            let Some(file) = file.as_ref().filter(|_| replacement.mode.is_some()) else { continue };
            let (mut content, mut chunk) = (fs_err::File::open(file)?, Vec::new());
            while Read::by_ref(&mut content).take(limits::CHUNK_BYTES as u64).read_to_end(&mut chunk)? > 0 {
                patiently(frame::send_data(&mut stream, Channel::Output, &std::mem::take(&mut chunk)))
                    .await?;
            }
        }
        patiently(frame::send(&mut stream, &None::<Replacement>)).await?;
        for (Replacement { path, mode, .. }, _, entry) in changes {
            // One that the agent has just changed is left for the next time.
            if patiently(frame::receive::<Ack>(&mut stream)).await?.is_ok() {
                self.entries.remove(&path);
                self.entries.extend(mode.map(|_| (path, entry)));
                self.has_news = true;
            }
        }
        Ok(())
    }

    /// With its whole path. The user's own links lead nowhere.
    fn place(&self, class: &Class, path: &RelativePath) -> Option<Place> {
        let place = class.place(path)?;
        let file = self.home.join(&place.file);
        let depth = path.ancestors().count() + usize::from(!place.has_history);
        (!file.ancestors().take(depth).any(Path::is_symlink)).then_some(Place { file, ..place })
    }
}

/// Those that a crash has left.
pub fn remove_drafts(home: &Path) {
    let entries = home.read_dir().into_iter().flatten().flatten();
    let drafts = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(DRAFT.as_bytes()));
    drafts.for_each(|draft| _ = std::fs::remove_file(draft.path()));
}

struct Listing {
    part: Option<RelativePath>,
    paths: BTreeSet<RelativePath>,
}

impl Visitor for Listing {
    fn repository(&mut self, _: Option<&RelativePath>) -> Option<String> {
        None
    }

    fn entry(&mut self, path: &RelativePath, kind: Kind, ignored: bool) -> bool {
        if kind == Kind::File && !ignored {
            self.paths.extend(RelativePath::within(self.part.as_ref(), path.as_bytes()));
        }
        !ignored
    }

    fn unreadable(&mut self, _: &RelativePath, _: std::io::Error) -> std::io::Result<()> {
        Ok(())
    }
}

/// Names a plain file's bytes and whether it can be run.
fn content_of(file: &Path) -> Option<String> {
    let mode = Mode::of(&file.symlink_metadata().ok()?).filter(|mode| *mode != Mode::Symlink)?;
    Some(format!(
        "{mode:?} {}",
        blake3::Hasher::new().update_reader(std::fs::File::open(file).ok()?).ok()?.finalize()
    ))
}

fn moment() -> String {
    jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S%.3f").to_string()
}
