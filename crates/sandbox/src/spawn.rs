//! Starting a process that has work to do before `exec`. The standard library would fork, which copies
//! the page tables of a process with threads, and costs more than all that work.

use std::ffi::{CString, OsStr, c_int, c_void};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use tokio::io::unix::AsyncFd;
use tokio::net::unix::pipe;

const STACK_BYTES: usize = 64 << 10;

/// A program and its arguments. It gets an empty environment.
pub(crate) struct CommandLine(Vec<Vec<u8>>);

pub(crate) struct Process {
    pid: Pid,
    /// Readable once the process has ended.
    handle: AsyncFd<OwnedFd>,
    pub(crate) errors: pipe::Receiver,
}

impl CommandLine {
    pub(crate) fn new(program: &Path) -> Self {
        Self(vec![program.as_os_str().as_bytes().to_vec()])
    }

    pub(crate) fn arg(&mut self, argument: impl AsRef<OsStr>) -> &mut Self {
        self.0.push(argument.as_ref().as_bytes().to_vec());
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
        let words = self.0.iter().map(|word| CString::new(word.as_slice())).collect::<Result<Vec<_>, _>>()?;
        let arguments: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
        let (errors, complaints) = io::pipe()?;
        let start = || {
            // Its own session keeps it from the terminal, and the terminal's Ctrl-C for us to handle.
            rustix::process::setsid()?;
            rustix::process::chdir(c"/")?;
            rustix::stdio::dup2_stdin(input)?;
            rustix::stdio::dup2_stdout(&complaints)?;
            rustix::stdio::dup2_stderr(&complaints)?;
            // Whatever our own parent left open, such as a file or an agent's socket, must not come along.
            // SAFETY: the call takes no pointers, and only marks descriptors to be closed by exec.
            unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
            prepare()?;
            // SAFETY: both lists end with a null pointer, and outlive the call.
            unsafe { libc::execve(arguments[0], arguments.as_ptr(), [std::ptr::null()].as_ptr()) };
            Err(io::Error::last_os_error())
        };
        // SAFETY: `start` only makes system calls, and the caller answers for `prepare`.
        let pid = unsafe { in_child(Descriptors::Copied, &start) }?;
        let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
        let handle = unsafe { AsyncFd::register_with_interest(handle, tokio::io::Interest::READABLE) }?;
        Ok(Process { pid, handle, errors: pipe::Receiver::from_owned_fd(errors.into())? })
    }
}

impl Process {
    pub(crate) async fn wait(&self) {
        let _ = self.handle.readable().await;
    }

    pub(crate) async fn kill(&self) {
        let _ = rustix::process::pidfd_send_signal(&self.handle, Signal::KILL);
        self.wait().await;
    }
}

impl Drop for Process {
    /// One that still runs ends by itself, once it finds the link closed.
    fn drop(&mut self) {
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::NOHANG);
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Descriptors {
    Copied = 0,
    /// What the child opens is ours.
    Shared = libc::CLONE_FILES as isize,
}

/// Runs `work` in a new process that shares our memory, and returns once that has ended or called `exec`.
/// Unless `work` failed, the caller must wait for the process.
///
/// # Safety
/// `work` may only make system calls. It must not allocate, take a lock or panic.
pub(crate) unsafe fn in_child(
    descriptors: Descriptors,
    work: &dyn Fn() -> io::Result<()>,
) -> io::Result<Pid> {
    type Job<'a> = (&'a dyn Fn() -> io::Result<()>, io::Result<()>);
    extern "C" fn run(job: *mut c_void) -> c_int {
        // SAFETY: it points to the job below, whose thread is suspended for as long as this runs.
        let (work, outcome) = unsafe { &mut *job.cast::<Job<'_>>() };
        *outcome = work();
        0
    }
    let mut job: Job<'_> = (work, Ok(()));
    let mut stack = Vec::<u128>::with_capacity(STACK_BYTES / size_of::<u128>());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end.cast();
    // SAFETY: the stack is aligned and unused, and with CLONE_VFORK both it and the job outlive the child's use.
    let pid = unsafe {
        libc::clone(
            run,
            top,
            libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD | descriptors as c_int,
            (&raw mut job).cast(),
        )
    };
    let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
    job.1.inspect_err(|_| _ = rustix::process::waitpid(Some(pid), WaitOptions::empty())).map(|()| pid)
}
