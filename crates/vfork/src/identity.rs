//! Who a process is in a new user namespace.

use std::ffi::CStr;
use std::io;

use rustix::fs::{Mode, OFlags};

/// It must be made outside that namespace.
pub struct Identity {
    users: String,
    groups: String,
}

impl Identity {
    pub fn of(user: u32, group: u32) -> Self {
        let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
        Self { users: format!("{user} {uid} 1"), groups: format!("{group} {gid} 1") }
    }

    /// For a process that has just entered it. It only makes system calls.
    pub fn assume(&self) -> io::Result<()> {
        set(c"/proc/self/setgroups", "deny")?;
        set(c"/proc/self/uid_map", &self.users)?;
        set(c"/proc/self/gid_map", &self.groups)
    }
}

/// Writes one of the kernel's settings. It only makes system calls.
pub fn set(file: &CStr, text: &str) -> io::Result<()> {
    let file = rustix::fs::open(file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    Ok(rustix::io::write(file, text.as_bytes()).map(drop)?)
}
