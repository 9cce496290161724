//! The check that the agent cannot edit: a command in a fresh sandbox, on the files as they were at the start,
//! with those of the agent's changes that are not protected.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use wire::path::RelativePath;
use workspace::{Change, Storage, Trial, remove_tree};

use super::ground::{Ground, Work};
use super::protection::{Guard, Protection, with_parts_of};
use crate::booking::Booking;
use crate::cli::SandboxFlags;
use crate::config::Config;
use crate::ending::{Interrupted, status};
use crate::person::Person;
use crate::provisions::Provisions;
use crate::screen::text::uncoloured;
use crate::session::{Blueprint, Choices, Running};
use crate::signals::{STOPPING, Signals};
use crate::vendor::keep_end;

/// Of a check's output: its start says what failed first, and its end sums up.
const HEAD_BYTES: usize = 4 << 10;
const TAIL_BYTES: usize = 12 << 10;
/// In the session's folder.
const FOLDER: &str = "check";
const MANIFEST_BYTES: u64 = 1 << 20;
/// Each lock file, the folder that it fills, and how. Cargo and Go see to themselves.
const INSTALLERS: [(&str, Option<&str>, &str); 11] = [
    ("package-lock.json", Some("node_modules"), "npm ci"),
    ("npm-shrinkwrap.json", Some("node_modules"), "npm ci"),
    ("pnpm-lock.yaml", Some("node_modules"), "CI=1 pnpm install --frozen-lockfile"),
    ("yarn.lock", Some("node_modules"), "yarn install --frozen-lockfile"),
    ("bun.lock", Some("node_modules"), "bun install --frozen-lockfile"),
    ("uv.lock", Some(".venv"), "uv sync --frozen"),
    ("poetry.lock", None, "poetry install --no-interaction"),
    ("Pipfile.lock", None, "pipenv sync --dev"),
    (
        "requirements.txt",
        None,
        "$(ls .venv/bin/python venv/bin/python 2> /dev/null | head -n 1 | grep . || echo python3) -m pip install -r requirements.txt || :",
    ),
    ("Gemfile.lock", None, "bundle install"),
    ("composer.lock", Some("vendor"), "composer install --no-interaction"),
];

pub fn is_lock_file(path: &RelativePath) -> bool {
    INSTALLERS.iter().any(|(name, ..)| name.as_bytes() == path.name())
}

/// For a check that was cut short. Any other sandbox ends when it is dropped, but a pod would wait for its host.
pub async fn remove_pod(session_folder: &Path, config: &Config) -> Result<()> {
    sandbox::pod::remove(&Storage::new(session_folder.join(FOLDER)).disk(), &config.kubernetes).await
}

pub struct Check {
    pub command: String,
    protection: Protection,
    /// The files that it protects as a whole.
    pub protected: Vec<String>,
    /// What a named sandbox's files had become before the loop began.
    opening: Storage,
    /// The lock files of the start that are near the top of the project.
    locks: Vec<RelativePath>,
    flags: SandboxFlags,
    set_up: Vec<String>,
    folder: PathBuf,
}

/// The files for one run.
pub struct Staged {
    storage: Storage,
    /// The protected ones that the agent has changed.
    pub put_back: Vec<String>,
    changed_locks: Vec<RelativePath>,
}

#[derive(Clone)]
pub struct Verdict {
    pub passed: bool,
    pub output: String,
}

impl Check {
    /// `work` is what the loop has found at this start.
    pub fn new(
        command: &str,
        protect: &[String],
        ground: &Ground<'_>,
        work: &Work,
        booking: &Booking<'_>,
    ) -> Result<Self> {
        let (session, project) = (&ground.running.session, &ground.running.project);
        let folder = session.home.session_folder(session.id());
        let (opening, mut flags, mut set_up) =
            (Storage::new(folder.join("opening")), booking.flags.clone(), Vec::new());
        if let Some(record) = ground.named.as_ref().map(|named| named.record()).transpose()? {
            set_up = record.project_file()?.sandbox.setup;
            flags = SandboxFlags { image: record.launch.image.map(|(name, _)| name), ..record.flags };
            flags.grants.add(record.launch.grants);
            flags.grants.add(booking.flags.grants.clone());
            if opening.checkpoint()?.is_none() {
                let mut trial = Trial::new(folder.join("opening"))?;
                for (storage, checkpoint) in &work.parts {
                    checkpoint.changes.iter().try_for_each(|change| trial.add(storage, change.clone()))?;
                }
                trial.finish(true)?;
            }
        }
        let protection =
            Protection::new(command, &project.root, project.directory.strip_prefix(&project.root)?, protect);
        let mut paths: BTreeSet<_> = ground.originals()?.into_iter().collect();
        paths.extend(
            opening.checkpoint()?.into_iter().flat_map(|found| found.changes).map(|change| change.path),
        );
        let protected = paths.iter().filter(|path| protection.of_old(path) == Some(Guard::Whole));
        let protected = protected.map(ToString::to_string).collect();
        let depth = project.directory.components().count() - project.root.components().count();
        let locks =
            paths.into_iter().filter(|path| path.ancestors().count() <= depth + 1 && is_lock(path)).collect();
        Ok(Self {
            command: command.to_owned(),
            protection,
            protected,
            opening,
            locks,
            flags,
            set_up,
            folder: folder.join(FOLDER),
        })
    }

    /// Without `work`, it is the loop's start that is checked.
    pub fn stage(&self, ground: &Ground<'_>, work: Option<Work>, booking: &Booking<'_>) -> Result<Staged> {
        let mut trial = Trial::new(self.folder.clone())?;
        ground.lay_originals(
            &mut trial,
            &Choices::included(&booking.config, &ground.running.project, &self.flags)?,
        )?;
        let opening = self.opening.checkpoint()?.unwrap_or_default().changes;
        let mut opening: BTreeMap<_, _> =
            opening.into_iter().map(|change| (change.path.clone(), change)).collect();
        let (mut put_back, mut changed_locks) = (Vec::new(), Vec::new());
        if let Some(work) = work {
            // A `sync` or an `apply` has moved the start of these.
            for change in work.changes() {
                if opening.get(&change.path).is_some_and(|first| first.before != change.before) {
                    opening.remove(&change.path);
                }
            }
            for (storage, mut checkpoint) in work.parts {
                let mut changes = std::mem::take(&mut checkpoint.changes);
                changes.retain(|change| change.before.is_some() || !checkpoint.leaves_alone(&change.path));
                for change in self.sift(&storage, changes, &opening, &mut put_back)? {
                    changed_locks.extend(
                        (change.after.is_some() && is_lock(&change.path)).then(|| change.path.clone()),
                    );
                    trial.add(&storage, change)?;
                }
                trial.add_commits(&storage, checkpoint.commits)?;
            }
            opening.retain(|path, _| self.protection.of_old(path) == Some(Guard::Whole));
        }
        opening.into_values().try_for_each(|change| trial.add(&self.opening, change))?;
        Ok(Staged {
            storage: trial.finish(false)?,
            put_back: put_back.iter().map(ToString::to_string).collect(),
            changed_locks,
        })
    }

    /// Returns the changes that count.
    fn sift(
        &self,
        storage: &Storage,
        changes: Vec<Change>,
        opening: &BTreeMap<RelativePath, Change>,
        put_back: &mut Vec<RelativePath>,
    ) -> Result<Vec<Change>> {
        let (mut kept, mut restored) = (Vec::new(), BTreeSet::new());
        for mut change in changes {
            let (holder, start) = opening
                .get(&change.path)
                .map_or((storage, &change.before), |first| (&self.opening, &first.after));
            let guard = match start {
                _ if *start == change.after => None,
                Some(_) => self.protection.of_old(&change.path),
                None => self
                    .protection
                    .keeps_out(&change.path, !self.protected.is_empty())
                    .then_some(Guard::Whole),
            };
            let contents = || {
                let (before, after) =
                    (holder.content(start.as_ref()?, MANIFEST_BYTES)?, change.after.as_ref()?);
                Some((before, (after, storage.content(after, MANIFEST_BYTES)?)))
            };
            let contents = matches!(guard, Some(Guard::Parts(_))).then(contents).flatten();
            match (guard, contents) {
                (None, _) => kept.push(change),
                (Some(Guard::Parts(keys)), Some((before, (version, after)))) => {
                    if let Some(mended) =
                        with_parts_of(&before, &after, keys, change.path.name().ends_with(b".json"))
                    {
                        change.after = Some(storage.version_with(version, &mended)?);
                        put_back.push(change.path.clone());
                    }
                    kept.push(change);
                }
                (Some(Guard::Parts(_)), None) if change.after.is_none() => kept.push(change),
                (Some(_), _) => drop(restored.insert(change.path)),
            }
        }
        // A link in the place of a protected file's folder would hide it, and so would a folder in its own place.
        kept.retain(|Change { path, .. }| {
            restored.range(path.descendants()).next().is_none()
                && !path.ancestors().any(|above| restored.contains(above))
        });
        put_back.extend(restored);
        Ok(kept)
    }

    pub async fn run(
        &self,
        staged: Staged,
        ground: &Ground<'_>,
        booking: &Booking<'_>,
        patience: Duration,
    ) -> Result<Verdict> {
        let (home, config) = (booking.home, &booking.config);
        let clones =
            ground.named.as_ref().map(|named| named.record()).transpose()?.map(|record| record.clones);
        let project = ground.running.project.clone();
        let clones: Vec<_> = clones.iter().flatten().map(|clone| project.root.join(clone.name())).collect();
        let mut blueprint = Blueprint::of(home, config, project, &self.flags, false, &clones)?;
        blueprint.close_mounts();
        booking.adjust(&mut blueprint.wiring);
        let equipment = blueprint.equip(Provisions { home, config }).await?;
        let (session, mut signals) =
            (ground.running.session.understudy(staged.storage), Signals::catch(STOPPING)?);
        let started =
            Running::start(session, (blueprint, equipment), None, &mut signals, status::FAILED).await;
        let running = started.context("could not start the check's sandbox")?.ok_or(Interrupted)?;

        let (mut head, mut tail, mut length) = (Vec::new(), Vec::new(), 0);
        let hear = |_, bytes: &[u8]| {
            let (first, rest) = bytes.split_at(bytes.len().min(HEAD_BYTES - head.len()));
            head.extend(first);
            keep_end(&mut tail, rest, TAIL_BYTES);
            length += bytes.len();
            Ok(())
        };
        let checking = async {
            running.ready().await?;
            let script = self.script(&running.setting()?.root, &staged.changed_locks);
            let words = ["/bin/sh", "-c", &script, "sh", &self.command].map(str::to_owned).into();
            tokio::time::timeout(patience, running.sandbox.run(words, hear)).await.ok().transpose()
        };
        let exit = tokio::select! {
            exit = checking => exit,
            failed = running.attend_questions(&Person::Watching) => failed.map(|never| match never {}),
        };
        running.discard().await;
        self.clear()?;
        let end = match exit {
            Ok(Some(exit)) if exit.status() == 0 => None,
            Ok(Some(exit)) => Some(format!("[exit code {}]", exit.status())),
            Ok(None) => Some(format!("[stopped after {} s]", patience.as_secs())),
            // The code under test may have done that.
            Err(error) if error.is::<std::io::Error>() => Some("[the check's sandbox died]".into()),
            Err(error) => return Err(error),
        };
        let gap: &[u8] = if length > head.len() + tail.len() { b"\n[...]\n" } else { b"" };
        let output = uncoloured(&String::from_utf8_lossy(&[&head, gap, &tail].concat()));
        let output =
            format!("{}\n{}", output.trim_end(), end.as_deref().unwrap_or_default()).trim().to_owned();
        Ok(Verdict { passed: end.is_none(), output })
    }

    pub fn clear(&self) -> Result<()> {
        remove_tree(&self.folder)
    }

    /// The command is its first argument.
    fn script(&self, root: &Path, changed_locks: &[RelativePath]) -> String {
        let at = |folder: &Path, line: &str| {
            format!("(cd {} && {line})", wire::shell_line(&[folder.to_string_lossy().into_owned()]))
        };
        let set_up = |line: &String| {
            at(root, &wire::shell_line(&["/bin/sh".into(), "-ec".into(), line.clone()])) + " || exit\n"
        };
        let mut script: String = self.set_up.iter().map(set_up).collect();
        for lock in changed_locks.iter().chain(self.locks.iter().filter(|lock| !changed_locks.contains(lock)))
        {
            let folder = lock.parent().map_or(root.to_owned(), |folder| root.join(folder));
            script += &match INSTALLERS.iter().find(|(name, ..)| name.as_bytes() == lock.name()) {
                Some((_, _, line)) if changed_locks.contains(lock) => at(&folder, line) + " || exit\n",
                // The command may not need them.
                Some((_, Some(filled), line)) => {
                    at(&folder, &format!("[ -e {filled} ] || {line}")) + " > /dev/null 2>&1\n"
                }
                _ => continue,
            };
        }
        script + r#"exec "${SHELL:-/bin/sh}" -c "$1""#
    }
}

fn is_lock(path: &RelativePath) -> bool {
    INSTALLERS.iter().any(|(name, ..)| name.as_bytes() == path.name())
}
