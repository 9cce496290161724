//! Processes of ours that outlast the command that started them. Each listens in its folder, which is how it
//! is found: a process id in a file could have gone to another.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use diagnostic::Report;
use rustix::process::{Pid, PidfdFlags, Signal};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{UnixListener, UnixStream};

use crate::home::Home;

/// After this long it is killed, and its sandboxes with it.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

pub fn command(home: &Home, arguments: &[&str]) -> Result<Command> {
    let mut command =
        Command::new(std::env::current_exe().context("could not find steading's own executable")?);
    let moved = std::env::var_os("STEADING_HOME").filter(|home| !home.is_empty());
    command.args(arguments).envs(moved.map(|_| ("STEADING_HOME", &home.data)));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let detach = || {
        // Whoever waits for one of our descriptors to close must not wait for it.
        // SAFETY: the call takes no pointers, and only marks descriptors to be closed by exec.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        Ok(rustix::process::setsid().map(drop)?)
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(detach) };
    Ok(command)
}

/// Returns what it has [`announce`]d. Without `input`, its input stays open for as long as the child is kept.
pub fn start<T: DeserializeOwned>(command: &mut Command, input: Option<&[u8]>) -> Result<(Child, T)> {
    let (mut child, mut said) = (command.spawn()?, Vec::new());
    if let Some(input) = input {
        child.stdin.take().context("it has no input")?.write_all(input)?;
    }
    child.stdout.take().context("it has no output")?.read_to_end(&mut said)?;
    match serde_json::from_slice::<Result<T, Report>>(&said) {
        Ok(Ok(value)) => Ok((child, value)),
        Ok(Err(report)) => child.wait().map_err(Into::into).and(Err(report.into_error())),
        Err(_) => Err(anyhow!("its supervisor ended with {}", child.wait()?)),
    }
}

/// Says on the output whether it has started, and then closes that.
pub fn announce(started: Result<impl Serialize, &anyhow::Error>) -> Result<()> {
    crate::screen::write_result(&serde_json::to_vec(&started.map_err(Report::of))?)?;
    Ok(rustix::stdio::dup2_stdout(fs_err::OpenOptions::new().write(true).open("/dev/null")?.file())?)
}

/// The caller has the folder's lock.
pub fn listen(folder: &Path) -> Result<UnixListener> {
    stop_listening(folder);
    let folder = fs_err::File::open(folder)?.into_file();
    UnixListener::bind(socket_in(&folder)).context("could not listen for commands")
}

pub fn stop_listening(folder: &Path) {
    let _ = std::fs::remove_file(folder.join("socket"));
}

/// `None` if nothing listens.
pub async fn connect(folder: &Path) -> Option<UnixStream> {
    UnixStream::connect(socket_in(&File::open(folder).ok()?)).await.ok()
}

/// By a signal, which any version heeds. Returns whether it was there.
pub async fn stop(folder: &Path) -> Result<bool> {
    let Some(socket) = connect(folder).await else { return Ok(false) };
    let pid = socket.peer_cred()?.pid().and_then(Pid::from_raw).context("its supervisor is out of reach")?;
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

/// The socket's path may be too long for one, so it is reached through its folder's descriptor.
pub fn socket_in(folder: &File) -> String {
    format!("/proc/self/fd/{}/socket", folder.as_raw_fd())
}
