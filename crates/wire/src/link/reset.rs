//! Yamux resets a stream that is dropped, unless its writing half was closed first. The other side would then keep
//! its end for ever, and a link has only so many. So that reset is sent here.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, BufStream, ReadBuf};
use tokio::sync::mpsc;
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt};

/// From the yamux specification: version 0, a frame of data, and the flag RST.
const RESET: [u8; 4] = [0, 0, 0, 8];

/// Takes the ids of the streams that need it.
pub(super) type Resets = mpsc::UnboundedSender<u32>;

/// Once it is dropped, the other side can still read what was written, but its writes fail.
#[derive(Debug)]
pub struct Stream(Compat<yamux::Stream>, Resets);

/// What yamux runs on.
pub(super) struct Transport<T> {
    buffered: BufStream<T>,
    resets: mpsc::UnboundedReceiver<u32>,
    /// Since a write last had to wait.
    flushes: u8,
    /// What is still to come of a greeting that nobody has waited for.
    unread: usize,
}

impl Stream {
    pub(super) fn new(stream: yamux::Stream, resets: &Resets) -> Self {
        Self(stream.compat(), resets.clone())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.0.get_ref().is_write_closed() {
            let _ = self.1.send(self.0.get_ref().id().val());
        }
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> Transport<T> {
    pub(super) fn new(buffered: BufStream<T>, unread: usize) -> (Self, Resets) {
        let (sender, resets) = mpsc::unbounded_channel();
        (Self { buffered, resets, flushes: 0, unread }, sender)
    }

    /// A reset must neither split a frame nor overtake its stream's last ones. Each round of yamux flushes, takes a
    /// frame from the streams, and reads only if there was none or it is held up. So a read after a whole round
    /// without a wait means that all has been sent, and that the buffer has room.
    fn send_reset(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        match self.flushes {
            0 => return Ok(()),
            1 if self.resets.is_empty() => return Ok(()),
            1 => {}
            _ => {
                let Poll::Ready(Some(id)) = self.resets.poll_recv(context) else { return Ok(()) };
                let frame = [RESET, id.to_be_bytes(), [0; 4]];
                let _ = Pin::new(&mut self.buffered).poll_write(context, frame.as_flattened())?;
                self.flushes = 0;
            }
        }
        context.waker().wake_by_ref();
        Ok(())
    }

    fn noting_wait<R>(&mut self, polled: Poll<R>) -> Poll<R> {
        if polled.is_pending() {
            self.flushes = 0;
        }
        polled
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncRead for Transport<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.send_reset(context)?;
        while self.unread > 0
            && let length @ 1.. = ready!(Pin::new(&mut self.buffered).poll_fill_buf(context))?.len()
        {
            let length = length.min(self.unread);
            Pin::new(&mut self.buffered).consume(length);
            self.unread -= length;
        }
        Pin::new(&mut self.buffered).poll_read(context, buffer)
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Transport<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.buffered).poll_write(context, bytes);
        self.noting_wait(written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.buffered).poll_flush(context);
        ready!(self.noting_wait(flushed))?;
        self.flushes = self.flushes.saturating_add(1);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.buffered).poll_shutdown(context)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
