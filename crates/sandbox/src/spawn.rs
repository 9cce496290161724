//! The processes that back ends start: in a session of their own, and with nothing of ours.

use std::ffi::{CString, OsStr, OsString};
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use tokio::io::unix::AsyncFd;
use tokio::net::unix::pipe;
use vfork::{Words, in_child};

use crate::enclosure::{self, Enclosure};
use crate::tether::Tether;

/// A program and its arguments. It gets an empty environment.
pub(crate) struct CommandLine {
    words: Vec<OsString>,
    /// For a program that would not end by itself if we died.
    pub(crate) is_tethered: bool,
    pub(crate) enclosure: Option<Enclosure>,
}

pub(crate) struct Process {
    pid: Pid,
    /// Readable once the process has ended.
    handle: AsyncFd<OwnedFd>,
    pub(crate) errors: pipe::Receiver,
    pub(crate) tether: Option<Tether>,
}

impl CommandLine {
    pub(crate) fn new(program: &Path) -> Self {
        Self { words: vec![program.into()], is_tethered: false, enclosure: None }
    }

    pub(crate) fn arg(&mut self, argument: impl AsRef<OsStr>) -> &mut Self {
        self.words.push(argument.as_ref().into());
        self
    }

    pub(crate) fn args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        arguments.into_iter().fold(self, Self::arg)
    }

    /// The child's only descriptors are `input`, one for its errors, and those that `prepare` keeps.
    ///
    /// # Safety
    /// As for [`in_child`], of `prepare`.
    pub(crate) unsafe fn spawn(
        &self,
        input: BorrowedFd<'_>,
        prepare: &dyn Fn() -> io::Result<()>,
    ) -> io::Result<Process> {
        // SAFETY: the caller answers for `prepare`.
        let (pid, errors, tether) = unsafe { self.start(input, prepare) }?;
        let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
        let handle = unsafe { AsyncFd::register_with_interest(handle, tokio::io::Interest::READABLE) }?;
        Ok(Process { pid, handle, errors: pipe::Receiver::from_owned_fd(errors.into())?, tether })
    }

    /// Runs it without input, and returns all that it printed.
    pub(crate) fn output(&self) -> io::Result<(ExitStatus, Vec<u8>)> {
        let nothing = fs_err::File::open("/dev/null")?;
        // SAFETY: there is nothing to prepare.
        let (pid, mut output, _tether) = unsafe { self.start(nothing.as_fd(), &|| Ok(())) }?;
        let mut printed = Vec::new();
        output.read_to_end(&mut printed)?;
        let ended = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(pid), WaitOptions::empty()))?;
        Ok((ExitStatus::from_raw(ended.ok_or(io::ErrorKind::NotFound)?.1.as_raw()), printed))
    }

    /// # Safety
    /// As for [`in_child`], of `prepare`.
    unsafe fn start(
        &self,
        input: BorrowedFd<'_>,
        prepare: &dyn Fn() -> io::Result<()>,
    ) -> io::Result<(Pid, PipeReader, Option<Tether>)> {
        let (program, arguments) = (CString::new(self.words[0].as_bytes())?, Words::new(&self.words)?);
        let variables = Words::new([""; 0])?;
        let ((errors, complaints), tether) = (io::pipe()?, self.is_tethered.then(Tether::new).transpose()?);
        let start = || {
            // Its own session keeps it from the terminal, and the terminal's Ctrl-C for us to handle.
            rustix::process::setsid()?;
            rustix::process::chdir(c"/")?;
            // SAFETY: this is such a child.
            tether.iter().try_for_each(|tether| unsafe { tether.tie() })?;
            rustix::stdio::dup2_stdin(input)?;
            rustix::stdio::dup2_stdout(&complaints)?;
            rustix::stdio::dup2_stderr(&complaints)?;
            // Whatever our own parent left open, such as a file or an agent's socket, must not come along.
            // SAFETY: the call takes no pointers, and only marks descriptors to be closed by exec.
            unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
            prepare()?;
            self.enclosure.iter().try_for_each(Enclosure::enter)?;
            Err(vfork::execute(&program, &arguments, &variables))
        };
        let namespaces = if self.enclosure.is_some() { enclosure::NAMESPACES } else { 0 };
        // SAFETY: `start` only makes system calls, and the caller answers for `prepare`.
        Ok((unsafe { in_child(namespaces, &start) }?, errors, tether))
    }
}

impl Process {
    pub(crate) async fn wait(&self) {
        let _ = self.handle.readable().await;
    }

    pub(crate) async fn kill(&self) {
        self.signal(Signal::KILL);
        self.wait().await;
    }

    /// To its whole group.
    pub(crate) fn signal(&self, signal: Signal) {
        // Its id cannot be another's: it is not reaped until it is dropped.
        let _ = rustix::process::kill_process_group(self.pid, signal);
    }
}

impl Drop for Process {
    /// One that still runs ends by itself, once it finds the link closed.
    fn drop(&mut self) {
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::NOHANG);
    }
}
