//! A jail without bubblewrap, which takes as long to load and to run as Firecracker does to restore a machine.
//! The program is the first process of new namespaces, has no capability there, and dies with us.

use std::ffi::c_int;
use std::io;
use std::os::fd::OwnedFd;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mount::UnmountFlags;
use rustix::process::{PidfdFlags, Signal};
use vfork::Identity;

use crate::assembly::Assembly;

pub(crate) const NAMESPACES: c_int = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;
/// Where its root is put together. Every host has this folder, and nothing is mounted from it.
pub(crate) const SITE: &str = "/proc";
/// Any user but root loses its capabilities with `exec`.
const NOBODY: u32 = 65_534;

pub(crate) struct Enclosure {
    root: Assembly,
    identity: Identity,
    /// Readable once we have ended.
    parent: OwnedFd,
}

impl Enclosure {
    pub(crate) fn new(root: Assembly) -> Result<Self> {
        let parent = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?;
        Ok(Self { root, identity: Identity::of(NOBODY, NOBODY), parent })
    }

    /// For a child that was started in [`NAMESPACES`]. It only makes system calls.
    pub(crate) fn enter(&self) -> io::Result<()> {
        self.identity.assume()?;
        self.root.build()?;
        rustix::process::chdir(SITE)?;
        // The old root ends up on top of the new one.
        rustix::process::pivot_root(c".", c".")?;
        rustix::mount::unmount(c".", UnmountFlags::DETACH)?;
        rustix::process::chdir(c"/")?;
        rustix::system::sethostname(wire::network::HOST_NAME.as_bytes())?;
        rustix::thread::set_no_new_privs(true)?;
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        match poll(&mut [PollFd::new(&self.parent, PollFlags::IN)], Some(&Timespec::default()))? {
            0 => Ok(()),
            _ => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }
}
