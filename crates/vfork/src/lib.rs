//! Starting a process that has work to do before `exec`. The standard library would fork, which copies
//! the page tables of a process with threads, and costs more than all that work.

mod identity;

use std::cell::Cell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use rustix::process::{Pid, WaitOptions};

pub use self::identity::{Identity, set};

const STACK_BYTES: usize = 64 << 10;

/// Arguments or variables, as the kernel takes them.
pub struct Words {
    pointers: Vec<*const c_char>,
    _texts: Vec<CString>,
}

impl Words {
    pub fn new(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Self> {
        let texts = words.into_iter().map(|word| CString::new(word.as_ref().as_bytes()));
        let texts = texts.collect::<Result<Vec<_>, _>>()?;
        let pointers = texts.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Self { pointers, _texts: texts })
    }
}

/// Returns only if it fails.
pub fn execute(file: &CStr, arguments: &Words, variables: &Words) -> io::Error {
    // SAFETY: both lists end with a null pointer, and own what they point to.
    unsafe { libc::execve(file.as_ptr(), arguments.pointers.as_ptr(), variables.pointers.as_ptr()) };
    io::Error::last_os_error()
}

/// For a process that shares our memory.
pub struct Stack(Box<[MaybeUninit<Cell<u128>>]>);

impl Default for Stack {
    fn default() -> Self {
        Self(Box::new_uninit_slice(STACK_BYTES / size_of::<u128>()))
    }
}

impl Stack {
    pub fn top(&self) -> *mut c_void {
        self.0.as_ptr_range().end.cast_mut().cast()
    }
}

/// Runs `work` in a new process that shares our memory, and returns once that has ended or called `exec`.
/// Unless `work` failed, the caller must wait for the process. `flags` are more of those of `clone`.
///
/// # Safety
/// `work` may only make system calls. It must not allocate, take a lock or panic.
pub unsafe fn in_child(flags: c_int, work: &dyn Fn() -> io::Result<()>) -> io::Result<Pid> {
    type Job<'a> = (&'a dyn Fn() -> io::Result<()>, io::Result<()>);
    extern "C" fn run(job: *mut c_void) -> c_int {
        // SAFETY: it points to the job below, whose thread is suspended for as long as this runs.
        let (work, outcome) = unsafe { &mut *job.cast::<Job<'_>>() };
        *outcome = work();
        0
    }
    let mut job: Job<'_> = (work, Ok(()));
    let stack = Stack::default();
    // SAFETY: the stack is aligned and unused, and with CLONE_VFORK both it and the job outlive the child's use.
    let pid = unsafe {
        libc::clone(
            run,
            stack.top(),
            libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD | flags,
            (&raw mut job).cast(),
        )
    };
    let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
    job.1.inspect_err(|_| _ = rustix::process::waitpid(Some(pid), WaitOptions::empty())).map(|()| pid)
}
