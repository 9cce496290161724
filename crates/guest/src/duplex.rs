//! A descriptor that is read and written, under one registration.
//!
//! Linux's virtio serial port needs that. Asking whether it can be written also takes waiting input off its queue,
//! and then no interrupt follows, so a reader with a registration of its own would sleep through that input.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

pub(crate) struct Duplex(AsyncFd<OwnedFd>);

impl Duplex {
    /// It must not block.
    pub(crate) fn new(file: OwnedFd) -> io::Result<Self> {
        // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
        Ok(Self(unsafe { AsyncFd::register_with_interest(file, Interest::READABLE | Interest::WRITABLE) }?))
    }
}

impl AsyncRead for Duplex {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut readable = ready!(self.0.poll_read_ready(context))?;
            if let Ok(read) =
                readable.try_io(|file| Ok(rustix::io::read(file, buffer.initialize_unfilled())?))
            {
                return Poll::Ready(read.map(|length| buffer.advance(length)));
            }
        }
    }
}

impl AsyncWrite for Duplex {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            let mut writable = ready!(self.0.poll_write_ready(context))?;
            if let Ok(written) = writable.try_io(|file| Ok(rustix::io::write(file, bytes)?)) {
                return Poll::Ready(written);
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
