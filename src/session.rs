//! A session on the host: its record in the log, its folder, and the lock that says who is using it.

mod berth;
mod blueprint;
mod choices;
mod errand;
mod extensions;
mod launch;
mod lookup;
mod recovery;
mod running;
mod setting;
mod steps;

use std::cell::{Cell, RefCell, RefMut};
use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Result;
use broker::Gate;
use diagnostic::problem;
use sandbox::Backend;
use sandbox::vm::Logs;
use store::{Event, Store, Work};
use workspace::{Filled, Project, Storage};

pub use self::berth::Berth;
pub use self::blueprint::Blueprint;
pub use self::choices::Choices;
pub use self::errand::Errand;
pub use self::extensions::Extensions;
pub use self::lookup::{Lookup, current_project, enter};
pub use self::running::Running;
pub use self::setting::Setting;
pub use self::steps::Steps;
use crate::home::Home;
use crate::screen::Live;
use crate::screen::text::some_of;

const MOST_WARNINGS: usize = 20;
pub const TITLE_CHARACTERS: usize = 200;

pub struct Session<'a> {
    pub home: &'a Home,
    pub store: &'a Store,
    pub summary: store::Session,
    pub storage: Storage,
    screen: RefCell<Live>,
    /// It has had a sandbox before.
    is_resumed: bool,
    /// The ignored files that its last sandbox made, until the model has been told that they are gone.
    pub lost: Cell<Vec<String>>,
    /// It writes nothing to the log.
    is_understudy: bool,
    /// The kernel frees it when the process dies, so it cannot go stale.
    _lock: Option<File>,
}

/// What a session with an agent records, so that it can go on later.
pub struct Purpose {
    pub model: String,
    pub flags: serde_json::Value,
}

impl<'a> Session<'a> {
    pub fn create(
        home: &'a Home,
        store: &'a Store,
        project: &Project,
        title: &str,
        screen: Live,
    ) -> Result<Self> {
        Self::create_at(Berth::new(home)?, home, store, project, title, screen)
    }

    pub fn create_at(
        berth: Berth,
        home: &'a Home,
        store: &'a Store,
        project: &Project,
        title: &str,
        screen: Live,
    ) -> Result<Self> {
        let title: String = title.trim().chars().take(TITLE_CHARACTERS).collect();
        let summary = store.create(
            &berth.id,
            &project.directory.to_string_lossy(),
            &project.root.to_string_lossy(),
            &title,
        )?;
        Ok(Self::of(home, store, summary, screen, berth.hand_over()?))
    }

    /// Takes over a session that is not running.
    pub fn claim(home: &'a Home, store: &'a Store, id: &str) -> Result<Self> {
        let folder = home.session_folder(id);
        let busy = || {
            problem(format!("session {id} is still running"), "wait for it to end, or stop it with Ctrl-C")
        };
        let lock = lock(folder)?.ok_or_else(busy)?;
        // Read under the lock: whoever held it may have just changed the session.
        let summary = Lookup { home, store }.named(id)?;
        Ok(Self::of(home, store, summary, Live::new(false, true), Some(lock)))
    }

    /// For adding to the log of a named sandbox, whose supervisor has the session.
    pub fn beside(home: &'a Home, store: &'a Store, id: &str) -> Result<Self> {
        Ok(Self::of(home, store, Lookup { home, store }.named(id)?, Live::new(false, true), None))
    }

    /// For a second sandbox, whose requests count as this session's and whose files are in `storage`.
    pub fn understudy(&self, storage: Storage) -> Self {
        let mut second = Self::of(self.home, self.store, self.summary.clone(), Live::new(false, true), None);
        (second.storage, second.is_understudy) = (storage, true);
        second
    }

    fn of(
        home: &'a Home,
        store: &'a Store,
        summary: store::Session,
        screen: Live,
        lock: Option<File>,
    ) -> Self {
        let storage = Storage::new(home.session_folder(&summary.id));
        Self {
            home,
            store,
            summary,
            storage,
            screen: screen.into(),
            is_resumed: false,
            lost: Cell::default(),
            is_understudy: false,
            _lock: lock,
        }
    }

    pub fn id(&self) -> &str {
        &self.summary.id
    }

    /// Readies a session that was claimed for a new sandbox, which starts from its checkpoint.
    pub async fn reopen(mut self, screen: Live) -> Result<Self> {
        self.settle().await?;
        self.storage.remove_workspace()?;
        // The project itself is the starting point again.
        if matches!(self.summary.work, Work::Applied | Work::Discarded) {
            self.storage.remove_changes()?;
        }
        if let Some((_, Event::Checkpoint { left_out, .. })) =
            self.store.latest(&self.summary, &["checkpoint"])?
        {
            self.lost.set(left_out);
        }
        (*self.screen.get_mut(), self.is_resumed) = (screen, true);
        Ok(self)
    }

    pub fn screen(&self) -> RefMut<'_, Live> {
        self.screen.borrow_mut()
    }

    /// For an event that says what has become of the session's changes.
    pub fn record(&mut self, event: Event) -> Result<()> {
        self.summary.work =
            event.work().filter(|_| self.summary.within.is_none()).unwrap_or(self.summary.work);
        self.log(event).map(drop)
    }

    /// Writes the event to the log, and only then shows it. Returns its number.
    pub fn log(&self, event: Event) -> Result<i64> {
        if self.is_understudy {
            return Ok(0);
        }
        let record = self.store.append(&self.summary, event)?;
        self.screen().show(&record);
        Ok(record.sequence)
    }

    pub fn begin(&mut self, backend: Backend, purpose: Option<Purpose>, in_place: bool) -> Result<()> {
        let (session, project, sandbox) =
            (self.id().to_owned(), self.summary.project.clone(), backend.name().to_owned());
        self.record(match purpose {
            Some(Purpose { model, flags }) if self.is_resumed => Event::Resumed { sandbox, model, flags },
            purpose => {
                let (model, flags) = purpose.map(|purpose| (purpose.model, purpose.flags)).unzip();
                Event::Started { session, project, sandbox, model, in_place, flags }
            }
        })
    }

    /// What the user should know of a workspace that has just been filled.
    pub fn tell_of(
        &self,
        Filled { withheld, tracked_secrets, warnings, to_install, .. }: &Filled,
    ) -> Result<()> {
        if !withheld.is_empty() {
            self.note(format!(
                "withheld as likely secrets: {} (--include PATH lets one in)",
                some_of(withheld)
            ))?;
        }
        if !tracked_secrets.is_empty() {
            self.warn(format!(
                "likely secrets are tracked by git, so the sandbox can read them: {}",
                some_of(tracked_secrets)
            ))?;
        }
        if !to_install.is_empty() {
            let list = to_install[..to_install.len().min(MOST_WARNINGS)].join("\n");
            self.note(format!("the image has its own toolchains, so these need installing again:\n{list}"))?;
        }
        warnings.iter().take(MOST_WARNINGS).cloned().try_for_each(|warning| self.warn(warning))
    }

    /// A virtual machine's, without any secret.
    pub fn record_logs(&mut self, logs: &Logs, gate: &Gate) {
        for (source, mut text) in logs.texts() {
            gate.scrub(&mut text);
            let _ = self.record(Event::MachineLog { source: source.into(), text });
        }
    }

    pub fn note(&self, text: String) -> Result<()> {
        self.log(Event::Notice { text, warning: false }).map(drop)
    }

    pub fn warn(&self, text: String) -> Result<()> {
        self.log(Event::Notice { text, warning: true }).map(drop)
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
