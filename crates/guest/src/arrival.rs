//! A delivery, from when its files are in place until they would survive a crash. That would also lose all work
//! on them, so the host may hear of none before.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, MutexGuard, Notify};

/// A flush would slow a command's start, so it waits this long for the command to write.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// What is written through a mapping shows only when the file is closed.
const CHANGES: u64 = libc::FAN_MODIFY
    | libc::FAN_CLOSE_WRITE
    | libc::FAN_ATTRIB
    | libc::FAN_CREATE
    | libc::FAN_DELETE
    | libc::FAN_MOVE
    | libc::FAN_ONDIR;

#[derive(Default)]
pub(crate) struct Arrival {
    turn: Mutex<()>,
    /// It has something to read once the disk has changed.
    watch: RefCell<Option<OwnedFd>>,
    needed: Notify,
}

pub(crate) struct Unsecured<'a>(
    &'a Arrival,
    #[expect(dead_code, reason = "it is only held")] MutexGuard<'a, ()>,
);

impl Arrival {
    /// It lasts as long as the result. With the `disk` that has the files, their flush waits until it is needed.
    pub(crate) async fn begin(&self, disk: Option<&File>) -> Unsecured<'_> {
        let unsecured = Unsecured(self, self.turn.lock().await);
        self.watch.replace(disk.and_then(|disk| watch(disk).ok()));
        unsecured
    }

    /// Whether it is known that nothing has been written since, so that there is nothing to lose.
    pub(crate) fn is_untouched(&self) -> bool {
        self.watch.borrow().as_ref().is_some_and(|watch| rustix::io::ioctl_fionread(watch) == Ok(0))
    }

    pub(crate) fn hurry(&self) {
        self.needed.notify_one();
    }

    pub(crate) async fn secured(&self) {
        self.hurry();
        drop(self.turn.lock().await);
    }
}

impl Unsecured<'_> {
    pub(crate) async fn until_needed(&self) {
        let watch = self.0.watch.borrow().as_ref().map(AsRawFd::as_raw_fd);
        // SAFETY: only the end of `self` closes it.
        let register = |watch| unsafe { AsyncFd::register_with_interest(watch, Interest::READABLE) }.ok();
        if let Some(watch) = watch.and_then(register) {
            tokio::select! {
                _ = watch.readable() => {}
                () = self.0.needed.notified() => {}
                () = tokio::time::sleep(LONGEST_WAIT) => {}
            }
        }
    }
}

impl Drop for Unsecured<'_> {
    fn drop(&mut self) {
        // Closing one takes the kernel milliseconds.
        if let Some(watch) = self.0.watch.take() {
            tokio::task::spawn_blocking(|| drop(watch));
        }
    }
}

fn watch(disk: &File) -> io::Result<OwnedFd> {
    let checked = |result| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) };
    let whole = libc::FAN_MARK_ADD | libc::FAN_MARK_FILESYSTEM;
    // SAFETY: the descriptor is new, and neither call takes a pointer but null.
    unsafe {
        let watch =
            OwnedFd::from_raw_fd(checked(libc::fanotify_init(libc::FAN_CLOEXEC | libc::FAN_REPORT_FID, 0))?);
        checked(libc::fanotify_mark(watch.as_raw_fd(), whole, CHANGES, disk.as_raw_fd(), std::ptr::null()))?;
        Ok(watch)
    }
}
