//! Where a virtual machine's or a pod's link comes from. The host listens for nothing, so a command finds nobody to call.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::sync::mpsc;
use wire::lifeline::Lifeline;
use wire::machine::{NO_LIFELINE, OVER_VSOCK, VSOCK_PORT};

use crate::Groundwork;
use crate::duplex::Duplex;

const RETRY_PAUSE: Duration = Duration::from_millis(2);

pub(crate) enum Door {
    /// A listener outlives a snapshot, which no connection does.
    Vsock(OwnedFd),
    Serial,
    /// It is in the pod's own network, which the sandbox has left.
    Socket(UnixListener),
}

impl Door {
    pub(crate) fn new(transport: &str) -> Result<Self> {
        if transport != OVER_VSOCK {
            return Ok(Self::Serial);
        }
        let listener =
            rustix::net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)
                .context("the kernel has no vsock")?;
        let address = libc::sockaddr_vm {
            svm_family: libc::AF_VSOCK as _,
            svm_reserved1: 0,
            svm_port: VSOCK_PORT,
            svm_cid: libc::VMADDR_CID_ANY,
            svm_zero: [0; 4],
        };
        // SAFETY: the address is whole and outlives the call, which only reads it.
        let bound = unsafe {
            libc::bind(listener.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as _)
        };
        ensure!(bound == 0, "could not listen for the host: {}", std::io::Error::last_os_error());
        rustix::net::listen(&listener, 4)?;
        Ok(Self::Vsock(listener))
    }

    /// Blocks until the host is there. Also returns the number of its lifeline.
    pub(crate) fn open(&self) -> Result<(u64, OwnedFd)> {
        loop {
            let call = match self {
                Self::Socket(listener) => crate::pod::accept(listener)?,
                Self::Vsock(listener) => accept_host(listener)?,
                Self::Serial => serial_port().map(|port| (NO_LIFELINE, port)),
            };
            match call {
                Some(call) => return Ok(call),
                None => std::thread::sleep(RETRY_PAUSE),
            }
        }
    }

    /// A connection for the same lifeline goes on where the last one stopped. Any other is a new host's. With
    /// `patience`, it returns after that long without one.
    pub(crate) async fn serve_lifelines(
        self,
        first: Option<(u64, OwnedFd)>,
        groundwork: Groundwork,
        patience: Option<Duration>,
    ) -> Result<()> {
        let ((caller, mut calls), mut guest) = (mpsc::channel(1), None);
        first.map(|first| caller.try_send(first));
        std::thread::spawn(
            move || while self.open().map_or(true, |call| caller.blocking_send(call).is_ok()) {},
        );
        let forsaken = async || match patience {
            Some(patience) => tokio::time::sleep(patience).await,
            None => std::future::pending().await,
        };
        let mut next = tokio::select! { next = calls.recv() => next, () = forsaken() => None };
        while let Some((number, mut link)) = next {
            let (mut lifeline, end) = Lifeline::new();
            lifeline.pulse = patience.and(Some(wire::pod::PULSE));
            let carrying = async {
                loop {
                    let connection = Duplex::new(link)?;
                    let next = tokio::select! {
                        next = calls.recv() => next,
                        () = async { drop(lifeline.carry(connection).await); forsaken().await } => None,
                    };
                    match next {
                        Some((same, next)) if same == number => link = next,
                        other => return anyhow::Ok(other),
                    }
                }
            };
            next = tokio::select! {
                other = carrying => other?,
                served = crate::serve(end, groundwork.clone(), &mut guest) => return served,
            };
        }
        Ok(())
    }
}

/// `None` for any other caller.
fn accept_host(listener: &OwnedFd) -> Result<Option<(u64, OwnedFd)>> {
    let (link, caller) = rustix::net::acceptfrom_with(listener, SocketFlags::CLOEXEC)?;
    // SAFETY: the kernel has written an address of the listener's kind there.
    let caller = caller.map(|address| unsafe { address.as_ptr().cast::<libc::sockaddr_vm>().read() });
    let (mut link, mut number) = (File::from(link), [0; 8]);
    if caller.is_none_or(|caller| caller.svm_cid != libc::VMADDR_CID_HOST)
        || link.read_exact(&mut number).is_err()
    {
        return Ok(None);
    }
    rustix::io::ioctl_fionbio(&link, true)?;
    Ok(Some((u64::from_be_bytes(number), link.into())))
}

/// The port appears a moment after its driver, and until the host has said that it is there, it reads as closed.
fn serial_port() -> Option<OwnedFd> {
    let mut devices = std::fs::read_dir("/dev").ok()?.flatten();
    let port = devices.find(|device| device.file_name().as_encoded_bytes().starts_with(b"vport"))?;
    let port =
        rustix::fs::open(port.path(), OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
            .ok()?;
    let mut state = [PollFd::new(&port, PollFlags::OUT)];
    poll(&mut state, Some(&Timespec::default())).ok()?;
    (!state[0].revents().contains(PollFlags::HUP)).then_some(port)
}
