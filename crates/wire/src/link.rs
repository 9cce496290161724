//! One byte stream, carrying many, each with its own flow control.

mod reset;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::task::Poll;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufStream};
use tokio::sync::{mpsc, oneshot};
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

pub use self::reset::Stream;
use self::reset::{Resets, Transport};
use crate::limits;

/// Raised whenever a message changes. Host and guest must agree exactly.
pub const VERSION: u32 = 12;
const MAGIC: &[u8; 8] = b"steading";

#[derive(Debug, Clone, Copy)]
pub enum Side {
    Host,
    Guest,
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("the link closed before the handshake")]
    Closed(#[from] io::Error),
    #[error("the other end of the link is not steading")]
    Foreign,
    #[error("the other end speaks version {0} of the link, and this one speaks version {VERSION}")]
    Version(u32),
}

/// What a link runs on.
pub trait Carrier: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Carrier for T {}

/// Opens streams. The link closes when its last clone is dropped.
#[derive(Debug, Clone)]
pub struct Link {
    requests: mpsc::Sender<oneshot::Sender<Stream>>,
}

/// The streams that the other side opens. Dropping it refuses them.
#[derive(Debug)]
pub struct Incoming(mpsc::Receiver<Stream>);

impl Link {
    pub async fn connect(transport: impl Carrier, side: Side) -> Result<(Self, Incoming), HandshakeError> {
        let mut transport = BufStream::new(transport);
        greet(&mut transport).await?;
        check_greeting(&mut transport).await?;
        Ok(Self::over(transport, side, 0))
    }

    /// For a guest that is known to be there. It checks the version for both.
    pub async fn connect_at_once(transport: impl Carrier) -> io::Result<(Self, Incoming)> {
        let mut transport = BufStream::new(transport);
        greet(&mut transport).await?;
        Ok(Self::over(transport, Side::Host, MAGIC.len() + size_of_val(&VERSION)))
    }

    fn over(transport: BufStream<impl Carrier>, side: Side, unread: usize) -> (Self, Incoming) {
        let mut config = yamux::Config::default();
        config
            .set_max_num_streams(limits::STREAMS)
            .set_max_connection_receive_window(Some(limits::BUFFERED_BYTES))
            .set_split_send_size(limits::CHUNK_BYTES);
        let mode = match side {
            Side::Host => yamux::Mode::Client,
            Side::Guest => yamux::Mode::Server,
        };
        let (requests, requested) = mpsc::channel(limits::STREAMS);
        let (accepted, incoming) = mpsc::channel(limits::STREAMS);
        let (transport, resets) = Transport::new(transport, unread);
        let connection = yamux::Connection::new(transport.compat(), config, mode);
        tokio::spawn(drive(connection, resets, requested, accepted));
        (Self { requests }, Incoming(incoming))
    }

    /// The other side learns of the stream with its first byte.
    pub async fn open(&self) -> io::Result<Stream> {
        let closed = || io::Error::new(io::ErrorKind::BrokenPipe, "the link is closed");
        let (reply, stream) = oneshot::channel();
        self.requests.send(reply).await.map_err(|_| closed())?;
        stream.await.map_err(|_| closed())
    }

    /// Opens a stream, and sends the message that says what it is for.
    pub async fn request(&self, message: &impl serde::Serialize) -> io::Result<Stream> {
        let mut stream = self.open().await?;
        crate::frame::send(&mut stream, message).await?;
        Ok(stream)
    }
}

impl Incoming {
    /// `None` once the link has closed.
    pub async fn next(&mut self) -> Option<Stream> {
        self.0.recv().await
    }
}

/// Copies both ways, until both have ended.
pub async fn splice(
    one: &mut (impl AsyncRead + AsyncWrite + Unpin),
    other: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<()> {
    tokio::io::copy_bidirectional_with_sizes(one, other, limits::CHUNK_BYTES, limits::CHUNK_BYTES)
        .await
        .map(drop)
}

async fn greet(transport: &mut impl Carrier) -> io::Result<()> {
    transport.write_all(MAGIC).await?;
    transport.write_u32(VERSION).await?;
    transport.flush().await
}

async fn check_greeting(transport: &mut impl Carrier) -> Result<(), HandshakeError> {
    let mut magic = [0; MAGIC.len()];
    transport.read_exact(&mut magic).await?;
    if magic != *MAGIC {
        return Err(HandshakeError::Foreign);
    }
    match transport.read_u32().await? {
        VERSION => Ok(()),
        other => Err(HandshakeError::Version(other)),
    }
}

/// Moves frames until either side hangs up or breaks the protocol. Every stream then ends.
async fn drive<T: AsyncRead + AsyncWrite + Unpin>(
    mut connection: yamux::Connection<Compat<T>>,
    resets: Resets,
    mut requested: mpsc::Receiver<oneshot::Sender<Stream>>,
    accepted: mpsc::Sender<Stream>,
) {
    let mut waiting = VecDeque::new();
    poll_fn(|context| {
        while let Poll::Ready(request) = requested.poll_recv(context) {
            match request {
                Some(reply) => waiting.push_back(reply),
                None => return Poll::Ready(()),
            }
        }
        while !waiting.is_empty()
            && let Poll::Ready(opened) = connection.poll_new_outbound(context)
        {
            let (Ok(stream), Some(reply)) = (opened, waiting.pop_front()) else { return Poll::Ready(()) };
            let _ = reply.send(Stream::new(stream, &resets));
        }
        while let Poll::Ready(inbound) = connection.poll_next_inbound(context) {
            let Some(Ok(stream)) = inbound else { return Poll::Ready(()) };
            // A stream that nobody takes is reset by being dropped.
            let _ = accepted.try_send(Stream::new(stream, &resets));
        }
        Poll::Pending
    })
    .await;
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn handshake_against(greeting: &[u8]) -> HandshakeError {
        let (ours, mut theirs) = tokio::io::duplex(64);
        theirs.write_all(greeting).await.unwrap();
        Link::connect(ours, Side::Host).await.unwrap_err()
    }

    #[tokio::test]
    async fn another_version_or_program_is_refused() {
        assert!(matches!(handshake_against(b"steading\0\0\0\xff").await, HandshakeError::Version(255)));
        assert!(matches!(handshake_against(b"SSH-2.0-OpenSSH").await, HandshakeError::Foreign));
    }

    #[tokio::test]
    async fn a_host_that_does_not_wait_for_the_greeting_is_heard_and_answered() {
        let (near, far) = tokio::io::duplex(4096);
        let (host, _) = Link::connect_at_once(near).await.unwrap();
        let mut stream = host.open().await.unwrap();
        stream.write_all(b"?").await.unwrap();

        let (_guest, mut incoming) = Link::connect(far, Side::Guest).await.unwrap();
        let mut asked = incoming.next().await.unwrap();
        assert_eq!(asked.read_u8().await.unwrap(), b'?');
        asked.write_all(b"!").await.unwrap();
        assert_eq!(stream.read_u8().await.unwrap(), b'!');
    }

    /// The host's link, and the guest's with its streams.
    async fn linked(room: usize) -> (Link, Link, Incoming) {
        let (near, far) = tokio::io::duplex(room);
        let (host, guest) = tokio::join!(Link::connect(near, Side::Host), Link::connect(far, Side::Guest));
        let ((host, _), (guest, incoming)) = (host.unwrap(), guest.unwrap());
        (host, guest, incoming)
    }

    #[tokio::test]
    async fn a_stream_that_is_closed_and_dropped_arrives_whole_and_then_refuses_writes() {
        let mut random = fastrand::Rng::with_seed(7);
        for room in [16, 4096, 1 << 20] {
            let (host, _guest, mut incoming) = linked(room).await;
            let lengths: Vec<_> = (0..20).map(|_| random.usize(1..100_000)).collect();
            for &length in &lengths {
                let mut stream = host.open().await.unwrap();
                stream.write_all(&vec![1; length]).await.unwrap();
                stream.shutdown().await.unwrap();
            }
            let mut heard = 0;
            for _ in &lengths {
                let mut stream = incoming.next().await.unwrap();
                heard += stream.read_to_end(&mut Vec::new()).await.unwrap();
                let flood = vec![0; 1 << 20];
                let written = tokio::time::timeout(limits::ACK_TIMEOUT, stream.write_all(&flood)).await;
                assert!(written.unwrap().is_err());
            }
            assert_eq!(heard, lengths.iter().sum::<usize>());
        }
    }

    #[tokio::test]
    async fn a_stream_that_nobody_reads_does_not_stall_another() {
        let (host, _guest, mut incoming) = linked(4096).await;

        let mut download = host.open().await.unwrap();
        let flood = tokio::spawn(async move { download.write_all(&vec![0; 8 << 20]).await });
        let _unread = incoming.next().await.unwrap();

        let mut keyboard = host.open().await.unwrap();
        keyboard.write_all(b"k").await.unwrap();
        assert_eq!(incoming.next().await.unwrap().read_u8().await.unwrap(), b'k');
        assert!(!flood.is_finished());
    }
}
