//! Named sandboxes. Each is a session that goes on for good, and its name is a link to that session's folder.
//! While it is up, a supervisor owns it, and every command uses it through that.

pub mod calls;
pub mod changes;
pub mod making;
mod ports;
pub mod record;
mod relay;
pub mod snapshots;
pub mod ssh;
mod start;
pub mod supervisor;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use diagnostic::{did_you_mean, problem};
use rustix::fs::{CWD, RenameFlags};
use store::{Event, Store};
use workspace::{Storage, remove_tree};

pub use self::ports::Port;
use self::record::Record;
pub use self::snapshots::is_kept;
use crate::ending::bad_usage;
use crate::home::Home;
use crate::session::{Lookup, Session, is_running};

const NAME_BYTES: usize = 60;

#[derive(Clone)]
pub struct Named<'a> {
    pub home: &'a Home,
    pub name: String,
    /// Its session's.
    pub id: String,
}

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    /// Its memory is on the disk, until it is next used.
    Parked,
    Stopped,
    Crashed,
    /// `up` is still making it, or was killed while it did.
    Unfinished,
}

/// Also for a snapshot's.
pub fn check_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(is_plain)
        && name.len() <= NAME_BYTES
    {
        return Ok(());
    }
    let rule =
        format!("a name starts with a letter or digit, and has up to {NAME_BYTES} of those and of . _ -");
    Err(bad_usage(problem(format!("`{name}` cannot be a name"), rule)))
}

/// Commands that change a sandbox take turns. So do those that would give it its name.
pub fn take_turn(home: &Home, name: &str) -> Result<File> {
    check_name(name)?;
    images::take_turn(&links(home).join(".turns").join(name), &format!("the sandbox {name}"))
}

fn links(home: &Home) -> PathBuf {
    home.data.join("sandboxes")
}

impl<'a> Named<'a> {
    /// By name.
    pub fn all(home: &'a Home) -> Vec<Self> {
        let names = links(home)
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|entry| entry.file_name().into_string());
        let mut all: Vec<_> = names.filter_map(|name| Self::find(home, &name)).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    pub fn find(home: &'a Home, name: &str) -> Option<Self> {
        check_name(name).ok()?;
        let id = links(home).join(name).read_link().ok()?.file_name()?.to_str()?.to_owned();
        Some(Self { home, name: name.to_owned(), id })
    }

    pub fn with_id(home: &'a Home, id: &str) -> Option<Self> {
        Self::all(home).into_iter().find(|named| named.id == id)
    }

    pub fn open(home: &'a Home, name: &str) -> Result<Self> {
        check_name(name)?;
        Self::find(home, name).ok_or_else(|| {
            let all = Self::all(home);
            let guess = did_you_mean(name, all.iter().map(|named| named.name.as_str()));
            bad_usage(problem(
                format!("there is no sandbox `{name}`"),
                format!("{guess}`steading up {name}` makes it"),
            ))
        })
    }

    /// Waits for its turn first.
    pub fn take(home: &'a Home, name: &str) -> Result<(Self, File)> {
        Self::open(home, name)?;
        let turn = take_turn(home, name)?;
        Ok((Self::open(home, name)?, turn))
    }

    /// It has no record yet. The caller has the name's turn.
    fn create(home: &'a Home, store: &Store, name: &str, record: &Record) -> Result<Self> {
        let screen = crate::screen::Live::new(false, true);
        let mut session =
            Session::create(home, store, &record.project(), &format!("sandbox {name}"), screen)?;
        let named = Self { home, name: name.to_owned(), id: session.id().to_owned() };
        store.lodge(&mut session.summary, &named.id)?;
        fs_err::os::unix::fs::symlink(Path::new("../sessions").join(&named.id), links(home).join(name))?;
        fs_err::create_dir(named.state())?;
        session.begin(record.launch.backend, None, false).map(|()| named)
    }

    pub fn folder(&self) -> PathBuf {
        self.home.session_folder(&self.id)
    }

    /// All that a snapshot holds, in the same shape.
    fn state(&self) -> PathBuf {
        self.folder().join("state")
    }

    pub fn storage(&self) -> Storage {
        Storage::new(self.state())
    }

    pub fn record(&self) -> Result<Record> {
        Record::load(&self.state())
    }

    /// Each `sync` writes it, so that a loop knows.
    pub fn sync_mark(&self) -> PathBuf {
        self.folder().join("synced")
    }

    pub fn is_made(&self) -> bool {
        self.folder().join("made").exists()
    }

    fn finish_making(&self) -> Result<()> {
        let folder = fs_err::File::open(self.folder())?.into_file();
        rustix::fs::syncfs(&folder)?;
        fs_err::write(self.folder().join("made"), "")?;
        Ok(folder.sync_all()?)
    }

    pub fn session(&self, store: &Store) -> Result<store::Session> {
        Lookup { home: self.home, store }.named(&self.id)
    }

    /// As far as the log and the locks tell. Only its supervisor knows whether it is parked.
    pub fn state_in(&self, store: &Store) -> Result<State> {
        let session = self.session(store)?;
        Ok(match session.outcome {
            _ if !self.is_made() => State::Unfinished,
            None if is_running(self.home, &session) => State::Running,
            None | Some(store::Outcome::Failed | store::Outcome::Interrupted) => State::Crashed,
            Some(_) => State::Stopped,
        })
    }

    /// For one that has crashed.
    pub async fn note_stopped(&self, store: &Store) -> Result<()> {
        let mut session = Session::claim(self.home, store, &self.id)?;
        session.settle().await?;
        self.clear_draft();
        remove_tree(&self.folder().join("socket"))?;
        session.record(crate::ending::Ending::Done.event())
    }

    /// The caller has the turns of both names.
    pub fn rename(&self, name: &str) -> Result<()> {
        let links = links(self.home);
        match rustix::fs::renameat_with(
            CWD,
            links.join(&self.name),
            CWD,
            links.join(name),
            RenameFlags::NOREPLACE,
        ) {
            Err(rustix::io::Errno::EXIST) => Err(taken(name)),
            renamed => Ok(renamed?),
        }
    }

    /// Its log stays. The name goes last, so that a kill leaves something that `rm` can finish.
    pub async fn remove(&self, store: &Store) -> Result<()> {
        self.stop().await?;
        let mut session = Session::claim(self.home, store, &self.id)?;
        if self.record().is_ok_and(|record| record.launch.pod_image.is_some()) {
            let settings = self.home.config().unwrap_or_default().kubernetes;
            let removed = sandbox::pod::remove(&self.storage().disk(), &settings).await;
            removed.context("could not delete its pod and its volume claim")?;
        }
        remove_tree(&self.folder().join("made"))?;
        remove_tree(&self.folder())?;
        if session.summary.outcome.is_none() {
            session.record(crate::ending::Ending::Interrupted.event())?;
        }
        session.record(Event::Discarded)?;
        Ok(fs_err::remove_file(links(self.home).join(&self.name))?)
    }
}

fn taken(name: &str) -> anyhow::Error {
    bad_usage(problem(
        format!("there is a sandbox `{name}` already"),
        format!("choose another name, or `steading rm {name}`"),
    ))
}
