//! Starting, reaping and ending the sandbox's processes. Orphans come to the guest too, so one
//! reaper waits for all of them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use agent::Ending;
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions};
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, oneshot};
use wire::process::Exit;
use wire::{Confinement, Setup};

use crate::machine::upkeep::Upkeep;
use crate::watchdog;

/// A process that is stuck in the kernel cannot be killed, and is not waited for longer.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Processes {
    setup: Setup,
    /// A clone of a machine gets its own.
    pub(crate) environment: RefCell<Vec<(OsString, OsString)>>,
    waiting: RefCell<HashMap<Pid, Waiter>>,
    pub(crate) started: Notify,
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
            upkeep,
        });
        let reaper = processes.clone();
        tokio::task::spawn_local(async move {
            while exits.recv().await.is_some() {
                reaper.reap();
            }
        });
        if let Some(mut limits) = processes.setup.confinement {
            // A machine's own kernel holds it to its memory.
            limits.memory_bytes = in_machine.map_or(limits.memory_bytes, |_| u64::MAX);
            tokio::task::spawn_local(watchdog::watch(processes.clone(), limits));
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

    /// A command with the sandbox's environment and limits, in a session of its own.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.environment.borrow().iter().map(|(key, value)| (key, value)));
        command.current_dir(&self.setup.directory);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let confinement = self.setup.confinement.filter(|_| self.upkeep.is_none());
        // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || detach(confinement)) };
        command
    }

    /// Takes the command so that its ends of any pipes are closed here.
    pub(crate) fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let pid = Pid::from_child(&command.spawn()?);
        let (sender, ending) = oneshot::channel();
        self.waiting.borrow_mut().insert(pid, Waiter { ending: sender, limit: None });
        self.started.notify_one();
        Ok(Child { pid, ending })
    }

    /// Makes sure that what has been written would survive the sandbox's death.
    pub(crate) async fn flush(&self) {
        if let Some(upkeep) = &self.upkeep {
            upkeep.flush().await;
        }
    }

    /// The same, as far as that is cheap.
    pub(crate) async fn flush_before_output(&self) {
        if let Some(upkeep) = &self.upkeep {
            upkeep.flush_before_output().await;
        }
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

fn detach(confinement: Option<Confinement>) -> io::Result<()> {
    rustix::process::setsid()?;
    // A signal that was ignored when steading started, as under `nohup`, would stay ignored.
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
        // SAFETY: restoring the default action installs no handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    let Some(limits) = confinement else { return Ok(()) };
    let capped = |resource, value: u64| {
        let maximum = rustix::process::getrlimit(resource).maximum;
        Rlimit { current: Some(maximum.map_or(value, |maximum| maximum.min(value))), maximum }
    };
    let processes = capped(Resource::Nproc, limits.processes);
    rustix::process::setrlimit(Resource::Nproc, Rlimit { maximum: processes.current, ..processes })?;
    // Soft, because sanitizers reserve terabytes that they never use. The watchdog is the hard limit.
    rustix::process::setrlimit(Resource::Data, capped(Resource::Data, limits.memory_bytes))?;
    // A crash would otherwise be handed to the host's core dump service.
    rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    Ok(())
}
