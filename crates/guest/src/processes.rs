//! Starting, reaping and ending the sandbox's processes. Orphans come to the guest too, so one
//! reaper waits for all of them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use agent::Ending;
use rustix::process::{Pid, Signal, WaitOptions};
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, oneshot};
use wire::Setup;
use wire::process::Exit;

use crate::arrival::Arrival;
use crate::machine::upkeep::Upkeep;
use crate::program::Program;
use crate::watchdog;

/// A process that is stuck in the kernel cannot be killed, and is not waited for longer.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Processes {
    setup: Setup,
    /// A clone of a machine gets its own.
    pub(crate) environment: RefCell<Vec<(OsString, OsString)>>,
    waiting: RefCell<HashMap<Pid, Waiter>>,
    pub(crate) started: Notify,
    pub(crate) arrival: Rc<Arrival>,
    /// Only in a virtual machine.
    upkeep: Option<Rc<Upkeep>>,
}

struct Waiter {
    ending: oneshot::Sender<Ending>,
    limit: Option<String>,
}

pub(crate) struct Child {
    /// Also the id of its session and process group.
    pub(crate) pid: Pid,
    ending: oneshot::Receiver<Ending>,
}

impl Child {
    pub(crate) async fn wait(self) -> Ending {
        self.ending.await.unwrap_or(Ending { exit: Exit::Signal(libc::SIGKILL as u8), limit: None })
    }
}

impl Processes {
    pub(crate) fn start(mut setup: Setup) -> io::Result<Rc<Self>> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let mut exits = signal(SignalKind::child())?;
        let in_machine = setup.confinement.filter(|_| setup.machine.is_some());
        let upkeep = in_machine.map(|limits| Upkeep::start(limits.memory_bytes)).transpose()?;
        let processes = Rc::new(Self {
            environment: std::mem::take(&mut setup.environment).into(),
            setup,
            waiting: RefCell::default(),
            started: Notify::new(),
            arrival: Rc::default(),
            upkeep,
        });
        let reaper = processes.clone();
        tokio::task::spawn_local(async move {
            while exits.recv().await.is_some() {
                reaper.reap();
            }
        });
        if let Some(limits) = processes.setup.confinement {
            tokio::task::spawn_local(watchdog::watch(processes.clone(), limits, in_machine.is_some()));
        }
        Ok(processes)
    }

    pub(crate) fn variable(&self, name: &str) -> Option<OsString> {
        self.environment.borrow().iter().find(|(key, _)| key == name).map(|(_, value)| value.clone())
    }

    /// As a command would find it, or a shell where it starts with `~`.
    pub(crate) fn path(&self, given: &OsStr) -> PathBuf {
        match Path::new(given).strip_prefix("~") {
            Ok(rest) => Path::new(&self.variable("HOME").unwrap_or_default()).join(rest),
            Err(_) => Path::new(&self.setup.directory).join(given),
        }
    }

    /// One with the sandbox's environment.
    pub(crate) fn program(&self, words: impl IntoIterator<Item = impl Into<OsString>>) -> Program {
        Program {
            words: words.into_iter().map(Into::into).collect(),
            variables: self.environment.borrow().iter().cloned().collect(),
            directory: self.setup.directory.clone().into(),
            ..Program::default()
        }
    }

    /// Takes the program so that its ends of any pipes are closed here.
    pub(crate) fn spawn(&self, program: Program) -> io::Result<Child> {
        let pid = program.start(self.setup.confinement.filter(|_| self.upkeep.is_none()))?;
        self.upkeep.iter().for_each(|upkeep| upkeep.keep_flushing(&self.arrival));
        let (sender, ending) = oneshot::channel();
        self.waiting.borrow_mut().insert(pid, Waiter { ending: sender, limit: None });
        self.started.notify_one();
        Ok(Child { pid, ending })
    }

    /// Makes sure that what has been written would survive the sandbox's death.
    pub(crate) async fn flush(&self) {
        self.arrival.secured().await;
        self.flush_delivery().await;
    }

    /// The same, for the delivery that all else waits for.
    pub(crate) async fn flush_delivery(&self) {
        if let Some(upkeep) = &self.upkeep {
            upkeep.flush().await;
        }
    }

    /// The same, as far as that is cheap.
    pub(crate) async fn flush_before_output(&self) {
        if !self.arrival.is_untouched() {
            self.arrival.secured().await;
            if let Some(upkeep) = &self.upkeep {
                upkeep.flush_before_output().await;
            }
        }
    }

    /// A virtual machine's own.
    pub(crate) fn disk(&self) -> Option<&File> {
        Some(&self.upkeep.as_ref()?.disk)
    }

    pub(crate) fn exhausted(&self) -> Option<String> {
        self.upkeep.as_ref()?.exhausted()
    }

    /// Tells whoever waits for a running command why something of it may have died.
    pub(crate) fn report_limit(&self, limit: &str) {
        for waiter in self.waiting.borrow_mut().values_mut() {
            waiter.limit = Some(limit.to_owned());
        }
    }

    /// Kills every descendant, however it detached itself.
    pub(crate) async fn end_all(&self) {
        let deadline = Instant::now() + KILL_TIMEOUT;
        while self.reap() && Instant::now() < deadline {
            kill_descendants();
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Returns whether any child is left.
    pub(crate) fn reap(&self) -> bool {
        loop {
            let (pid, status) = match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some(ended)) => ended,
                Ok(None) => return true,
                Err(_) => return false,
            };
            let exit = match status.terminating_signal() {
                Some(signal) => Exit::Signal(signal as u8),
                None => Exit::Code(status.exit_status().unwrap_or(1) as u8),
            };
            if let Some(Waiter { ending, limit }) = self.waiting.borrow_mut().remove(&pid) {
                let limit = limit.or_else(|| if exit == Exit::Code(0) { None } else { self.exhausted() });
                let _ = ending.send(Ending { exit, limit });
            }
        }
    }
}

pub(crate) fn kill_descendants() {
    let own = rustix::process::getpid();
    if own.is_init() {
        // SAFETY: `kill` takes no pointers. As the first process of a PID namespace, -1 is that namespace.
        unsafe { libc::kill(-1, libc::SIGKILL) };
        return;
    }
    // Each one's children become ours, for the next round.
    for process in watchdog::census().filter(|process| process.parent == own.as_raw_nonzero().get()) {
        let _ = rustix::process::kill_process(process.pid, Signal::KILL);
    }
}

/// A pipe whose writing end is for a child.
pub(crate) fn output_pipe() -> io::Result<(pipe::Receiver, OwnedFd)> {
    let (reader, writer) = io::pipe()?;
    Ok((pipe::Receiver::from_owned_fd(reader.into())?, writer.into()))
}

/// A pipe whose reading end is for a child.
pub(crate) fn input_pipe() -> io::Result<(OwnedFd, pipe::Sender)> {
    let (reader, writer) = io::pipe()?;
    Ok((reader.into(), pipe::Sender::from_owned_fd(writer.into())?))
}
