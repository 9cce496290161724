//! A session on the host: its record in the log, its folder, and the lock that says who is using it.

mod blueprint;
mod errand;
mod lookup;
mod recovery;
mod running;

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};
use diagnostic::problem;
use sandbox::Backend;
use store::{Event, Store};
use workspace::{Project, Storage};

pub use self::blueprint::Blueprint;
pub use self::errand::Errand;
pub use self::lookup::{Lookup, current_project};
pub use self::running::Running;
use crate::home::Home;
use crate::screen::Live;

/// No vowels, so that no id is a word; nothing that looks like something else.
const ID_ALPHABET: &[u8] = b"23456789bcdfghjkmnpqrstvwxz";
const ID_LENGTH: usize = 7;
const TITLE_CHARACTERS: usize = 200;

pub struct Session<'a> {
    pub home: &'a Home,
    pub store: &'a Store,
    pub summary: store::Session,
    pub storage: Storage,
    pub screen: Live,
    /// The kernel frees it when the process dies, so it cannot go stale.
    _lock: File,
}

impl<'a> Session<'a> {
    pub fn create(
        home: &'a Home,
        store: &'a Store,
        project: &Project,
        title: &str,
        screen: Live,
    ) -> Result<Self> {
        let id: String =
            (0..ID_LENGTH).filter_map(|_| fastrand::choice(ID_ALPHABET)).map(|&b| char::from(b)).collect();
        let lock = lock(home.session_folder(&id))?.context("the new session's id is taken")?;
        let title: String = title.trim().chars().take(TITLE_CHARACTERS).collect();
        let summary = store.create(
            &id,
            &project.directory.to_string_lossy(),
            &project.root.to_string_lossy(),
            &title,
        )?;
        Ok(Self {
            home,
            store,
            summary,
            storage: Storage::new(home.session_folder(&id)),
            screen,
            _lock: lock,
        })
    }

    /// Takes over a session that is not running.
    pub fn claim(home: &'a Home, store: &'a Store, id: &str) -> Result<Self> {
        let folder = home.session_folder(id);
        let busy = || {
            problem(format!("session {id} is still running"), "wait for it to end, or stop it with Ctrl-C")
        };
        let lock = lock(folder.clone())?.ok_or_else(busy)?;
        // Read under the lock: whoever held it may have just changed the session.
        let summary = Lookup { home, store }.named(id)?;
        Ok(Self {
            home,
            store,
            summary,
            storage: Storage::new(folder),
            screen: Live::new(false, true),
            _lock: lock,
        })
    }

    pub fn id(&self) -> &str {
        &self.summary.id
    }

    /// Writes the event to the log, and only then shows it.
    pub fn record(&mut self, event: Event) -> Result<()> {
        self.summary.work = event.work().unwrap_or(self.summary.work);
        self.screen.show(&self.store.append(&self.summary, event)?);
        Ok(())
    }

    fn begin(&mut self, backend: Backend, model: Option<&str>, in_place: bool) -> Result<()> {
        self.record(Event::Started {
            session: self.id().to_owned(),
            project: self.summary.project.clone(),
            sandbox: backend.name().to_owned(),
            model: model.map(str::to_owned),
            in_place,
        })
    }

    pub fn note(&mut self, text: String) -> Result<()> {
        self.record(Event::Notice { text, warning: false })
    }

    pub fn warn(&mut self, text: String) -> Result<()> {
        self.record(Event::Notice { text, warning: true })
    }
}

impl Drop for Session<'_> {
    /// Succeeds only where nothing is kept in the folder.
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(self.home.session_folder(self.id()));
    }
}

pub fn is_running(home: &Home, session: &store::Session) -> bool {
    let is_locked = |folder: File| matches!(folder.try_lock_shared(), Err(TryLockError::WouldBlock));
    session.outcome.is_none() && File::open(home.session_folder(&session.id)).is_ok_and(is_locked)
}

/// `None` if another process has it.
fn lock(folder: PathBuf) -> Result<Option<File>> {
    const TRIES: u32 = 20;
    match fs_err::create_dir(&folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
        _ => {}
    }
    let handle = fs_err::File::open(folder)?.into_file();
    // `ls` and `log --follow` hold it for an instant, to see whether anyone else does.
    for _ in 0..TRIES {
        match handle.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(std::time::Duration::from_millis(10)),
            locked => return Ok(Some(locked.map(|()| handle)?)),
        }
    }
    Ok(None)
}
