//! Starting and stopping a sandbox's supervisor.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use diagnostic::Report;
use rustix::process::{Pid, PidfdFlags, Signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Named;
use super::calls::{Visit, Visiting};

/// After this long it is killed, and the sandbox with it.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// A sandbox that was started only to be looked at. It stops when this is dropped, or we die.
pub struct Brief(Child);

impl Drop for Brief {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

impl Named<'_> {
    pub async fn is_up(&self) -> bool {
        self.connect().await.is_some()
    }

    /// Returns once the guest answers.
    pub(super) fn start(&self) -> Result<()> {
        self.spawn(false).map(drop)
    }

    /// One that is not up is started for as long as the second result lives, with no secret and no network.
    pub async fn look_in(&self) -> Result<(Visiting, Option<Brief>)> {
        let brief = if self.is_up().await { None } else { Some(Brief(self.spawn(true)?)) };
        Ok((self.visit(Visit { takes_brief: true, ..Visit::default() }).await?, brief))
    }

    /// By a signal, which a supervisor of any version heeds. Returns whether it was up.
    pub async fn stop(&self) -> Result<bool> {
        let Some(socket) = self.connect().await else { return Ok(false) };
        let pid =
            socket.peer_cred()?.pid().and_then(Pid::from_raw).context("its supervisor is out of reach")?;
        let Ok(process) = rustix::process::pidfd_open(pid, PidfdFlags::empty()) else { return Ok(true) };
        // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
        let process = unsafe { AsyncFd::register_with_interest(process, Interest::READABLE) }?;
        for signal in [Signal::TERM, Signal::KILL] {
            let _ = rustix::process::pidfd_send_signal(&process, signal);
            let _ = rustix::process::pidfd_send_signal(&process, Signal::CONT);
            if tokio::time::timeout(STOP_TIMEOUT, process.readable()).await.is_ok() {
                break;
            }
        }
        Ok(true)
    }

    fn spawn(&self, is_brief: bool) -> Result<Child> {
        let mut command =
            Command::new(std::env::current_exe().context("could not find steading's own executable")?);
        command.args(["supervise", &self.id]).args(is_brief.then_some("--brief")).current_dir("/");
        command.envs(
            std::env::var_os("STEADING_HOME")
                .filter(|home| !home.is_empty())
                .map(|_| ("STEADING_HOME", &self.home.data)),
        );
        command
            .stdin(if is_brief { Stdio::piped() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let detach = || {
            // Whoever waits for one of our descriptors to close must not wait for the sandbox.
            // SAFETY: the call takes no pointers, and only marks descriptors to be closed by exec.
            unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
            Ok(rustix::process::setsid().map(drop)?)
        };
        // SAFETY: the closure only makes system calls.
        let mut child = unsafe { command.pre_exec(detach) }.spawn()?;
        let mut said = Vec::new();
        child.stdout.take().context("it has no output")?.read_to_end(&mut said)?;
        match serde_json::from_slice::<Result<(), Report>>(&said) {
            Ok(Ok(())) => Ok(child),
            Ok(Err(report)) => child.wait().map_err(Into::into).and(Err(report.into_error())),
            Err(_) => Err(anyhow!("its supervisor ended with {}", child.wait()?)),
        }
    }
}
