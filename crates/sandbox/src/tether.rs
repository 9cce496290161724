//! Ends a jail whose host dies while it starts. Bubblewrap's `--die-with-parent` takes effect late, and
//! until then the first process of its PID namespace heeds nothing but a `kill` from outside. So a process
//! of ours stands by in its group to send one.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io::{self, PipeReader, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::{Pid, Signal, WaitOptions};
use vfork::Stack;

/// The group is killed when this is dropped, or we die, unless it has been released.
pub(crate) struct Tether {
    watched: PipeReader,
    held: Option<PipeWriter>,
    keeper: Cell<Option<Pid>>,
    stack: Stack,
}

impl Tether {
    pub(crate) fn new() -> io::Result<Self> {
        let (watched, held) = io::pipe()?;
        Ok(Self { watched, held: Some(held), keeper: Cell::new(None), stack: Stack::default() })
    }

    /// Ties the calling process's group.
    ///
    /// # Safety
    /// Call it once, in a child that shares our memory and leads a group of its own.
    pub(crate) unsafe fn tie(&self) -> io::Result<()> {
        let watched = std::ptr::without_provenance_mut(self.watched.as_raw_fd() as usize);
        // Sharing memory spares it a copy of our page tables. As our own child, it can be waited for.
        let flags = libc::CLONE_VM | libc::CLONE_PARENT;
        // SAFETY: `keep` touches nothing but its stack, which outlives it because `drop` waits.
        let pid = unsafe { libc::clone(keep, self.stack.top(), flags, watched) };
        self.keeper.set(Some(Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?));
        Ok(())
    }

    /// For when the jail has started, and bubblewrap answers for it.
    pub(crate) fn release(&self) {
        if let Some(keeper) = self.keeper.get() {
            let _ = rustix::process::kill_process(keeper, Signal::KILL);
        }
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        self.held = None;
        if let Some(keeper) = self.keeper.get() {
            let wait = || rustix::process::waitpid(Some(keeper), WaitOptions::empty());
            let _ = rustix::io::retry_on_intr(wait);
        }
    }
}

extern "C" fn keep(watched: *mut c_void) -> c_int {
    // SAFETY: these only make system calls, on a set that is filled first and on a descriptor that was open
    // when this process got its copy of them. Our signal handlers must not run here, hence the mask.
    unsafe {
        let mut all = MaybeUninit::uninit();
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
        let _ = rustix::stdio::dup2_stdin(BorrowedFd::borrow_raw(watched.addr() as c_int));
        libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0);
    }
    // It would otherwise be hit by a `pkill steading`.
    let _ = rustix::thread::set_name(c"tether");
    let _ = rustix::io::read(rustix::stdio::stdin(), &mut [0; 1]);
    let _ = rustix::process::kill_current_process_group(Signal::KILL);
    0
}
