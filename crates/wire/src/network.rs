//! How a sandbox's connections reach the broker.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use serde::{Deserialize, Serialize};

pub const HOST_NAME: &str = "steading";
/// Where the guest answers name look-ups.
pub const NAME_SERVER: std::net::Ipv4Addr = std::net::Ipv4Addr::new(127, 0, 0, 53);

/// The first message of a stream that the guest opens. The connection's own bytes follow.
#[derive(Debug, Serialize, Deserialize)]
pub enum Dial {
    /// From a program that knows that it talks to a proxy.
    Proxy,
    /// From one that looked a name up and connected.
    Direct { host: String, port: u16 },
    /// Answered with the ports at which to expect connections to this name, beside 80 and 443.
    Ports(String),
}

/// Where a program in the sandbox takes connections.
#[derive(Debug, Serialize, Deserialize)]
pub enum Listener {
    Port { host: String, port: u16 },
    Socket(String),
}

/// The headers with which a CONNECT asks for one of git's services over SSH.
pub const GIT_SERVICE: &str = "steading-git-service";
pub const GIT_USER: &str = "steading-git-user";
pub const GIT_PATH: &str = "steading-git-path";
pub const GIT_PROTOCOL: &str = "git-protocol";

/// `socket` is any in the sandbox's network.
pub fn raise_loopback(socket: BorrowedFd<'_>) -> io::Result<()> {
    configure(socket, b"lo", libc::SIOCSIFFLAGS, |request| request.ifr_ifru.ifru_flags = libc::IFF_UP as _)?;
    add_name_server_address(socket)
}

/// With 127.0.0.1 as its only address, glibc takes a machine to have no IPv4, and fails some look-ups.
pub fn add_name_server_address(socket: BorrowedFd<'_>) -> io::Result<()> {
    let address = libc::sockaddr_in {
        sin_family: libc::AF_INET as _,
        sin_port: 0,
        sin_addr: libc::in_addr { s_addr: NAME_SERVER.to_bits().to_be() },
        sin_zero: [0; 8],
    };
    // SAFETY: both kinds of address have the same size, and any bytes are valid for either.
    let address = unsafe { std::mem::transmute::<libc::sockaddr_in, libc::sockaddr>(address) };
    configure(socket, b"lo:1", libc::SIOCSIFADDR, |request| request.ifr_ifru.ifru_addr = address)
}

fn configure(
    socket: BorrowedFd<'_>,
    device: &[u8],
    setting: libc::c_ulong,
    fill: impl FnOnce(&mut libc::ifreq),
) -> io::Result<()> {
    // SAFETY: all zeros is a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(device).for_each(|(letter, &byte)| *letter = byte as libc::c_char);
    fill(&mut request);
    // SAFETY: the call only reads the request.
    match unsafe { libc::ioctl(socket.as_raw_fd(), setting as _, &request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
