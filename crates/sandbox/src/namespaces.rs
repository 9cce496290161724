//! The namespaces that a bubblewrap sandbox starts in. Its network takes the kernel a millisecond to make,
//! so where we may, we make it while git lists the project.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use tokio::net::TcpListener;
use vfork::{Identity, in_child, set};
use wire::network::{add_name_server_address, raise_loopback};

const BACKLOG: i32 = 1024;

/// A network, and the user namespace that owns it.
pub(crate) struct Namespaces {
    user: OwnedFd,
    network: OwnedFd,
    /// Bubblewrap fails if the loopback device of a network that it has made is up already.
    is_ours: bool,
}

impl Namespaces {
    pub(crate) fn new() -> io::Result<Self> {
        let identity = Identity::of(rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
        let make = || {
            // SAFETY: the child has one thread, and the table of descriptors is not unshared.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNET)? };
            identity.assume()?;
            let open = |file| rustix::fs::open(file, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
            Ok(Self {
                user: open(c"/proc/self/ns/user")?,
                network: open(c"/proc/self/ns/net")?,
                is_ours: true,
            })
        };
        // SAFETY: the closure only makes system calls.
        unsafe { aside(make) }
    }

    /// For where only bubblewrap may make them.
    pub(crate) fn of(pid: u32) -> io::Result<Self> {
        let network = OwnedFd::from(std::fs::File::open(format!("/proc/{pid}/ns/net"))?);
        // SAFETY: this request takes no argument, and returns a new descriptor or -1.
        match unsafe { libc::ioctl(network.as_raw_fd(), libc::NS_GET_USERNS) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is open, and nothing else owns it.
            user => Ok(Self { user: unsafe { OwnedFd::from_raw_fd(user) }, network, is_ours: false }),
        }
    }

    /// For a child. It only makes system calls.
    pub(crate) fn enter(&self) -> io::Result<()> {
        rustix::thread::move_into_link_name_space(self.user.as_fd(), Some(LinkNameSpaceType::User))?;
        Ok(rustix::thread::move_into_link_name_space(self.network.as_fd(), Some(LinkNameSpaceType::Network))?)
    }

    /// Lets anyone in the network listen below port 1024, so that the guest needs no capability to catch DNS,
    /// HTTP and HTTPS. Returns a listener there, at which the broker takes proxy connections without a relay.
    pub(crate) fn furnish(&self) -> io::Result<TcpListener> {
        let open = || {
            self.enter()?;
            // A container may forbid it. The guest then says what will not work.
            let _ = set(c"/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            Ok(rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?)
        };
        // SAFETY: the closure only makes system calls.
        let socket = unsafe { aside(open) }?;
        // A socket stays in the namespace in which it was made.
        let configure = if self.is_ours { raise_loopback } else { add_name_server_address };
        configure(socket.as_fd())?;
        rustix::net::bind(&socket, &SocketAddr::from(([0, 0, 0, 0], 0)))?;
        rustix::net::listen(&socket, BACKLOG)?;
        TcpListener::from_std(socket.into())
    }
}

/// A process with threads cannot change its user namespace, so a child does `work`. What it opens is ours.
///
/// # Safety
/// As for [`in_child`].
unsafe fn aside<T>(work: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let result = Cell::new(None);
    // SAFETY: the caller answers for `work`.
    let child = unsafe { in_child(libc::CLONE_FILES, &|| work().map(|made| result.set(Some(made)))) }?;
    rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty())?;
    result.take().ok_or(io::ErrorKind::NotFound.into())
}
