//! A byte stream that outlasts its connections. Each side keeps what the other has not confirmed, and sends
//! it again on the next connection, so a link on top of it never learns of the gap.

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};

use crate::limits::{CHUNK_BYTES, UNCONFIRMED_BYTES};

/// How many bytes the sender has passed on, and how many of its own follow.
const HEADER_BYTES: usize = 12;
/// After this many pulses of our own with nothing heard, the connection counts as failed.
const SILENT_PULSES: u32 = 4;

pub struct Lifeline {
    local: DuplexStream,
    unconfirmed: BytesMut,
    /// Counts of bytes: ours that the other side has passed on, and theirs that we have.
    confirmed: u64,
    delivered: u64,
    /// For a connection that can fail without a word, as one over a network can.
    pub pulse: Option<Duration>,
}

impl Lifeline {
    /// Also returns the end that a link is to use.
    pub fn new() -> (Self, DuplexStream) {
        let (local, end) = tokio::io::duplex(4 * CHUNK_BYTES);
        (Self { local, unconfirmed: BytesMut::new(), confirmed: 0, delivered: 0, pulse: None }, end)
    }

    /// Returns once our end is closed, and fails when the connection does. Either way, or if it is dropped,
    /// nothing is lost.
    pub async fn carry(&mut self, mut connection: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let Self { local, unconfirmed, confirmed, delivered, pulse } = self;
        let mut confirm = |unconfirmed: &mut BytesMut, count: u64| {
            let more = count.checked_sub(*confirmed).filter(|more| *more <= unconfirmed.len() as u64);
            let more = more.ok_or_else(|| invalid("it confirmed bytes that were never sent"))? as usize;
            unconfirmed.advance(more);
            *confirmed = count;
            io::Result::Ok(more)
        };
        // Without a pulse no beat is sent, and nothing times out in practice.
        let period = pulse.unwrap_or(Duration::from_hours(24));
        connection.write_u64(*delivered).await?;
        confirm(unconfirmed, tokio::time::timeout(period * SILENT_PULSES, connection.read_u64()).await??)?;
        let mut beats = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
        beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (mut is_due, mut silent) = (false, 0);

        let ((mut from_far, mut to_far), (mut from_local, mut to_local)) =
            (tokio::io::split(connection), tokio::io::split(local));
        let [mut outgoing, mut incoming, mut inbox] = [(); 3].map(|()| BytesMut::new());
        let (mut sent, mut reported) = (0, *delivered);
        loop {
            let chunk = &unconfirmed[sent..unconfirmed.len().min(sent + CHUNK_BYTES)];
            if outgoing.is_empty()
                && (std::mem::take(&mut is_due)
                    || !chunk.is_empty()
                    || *delivered - reported > UNCONFIRMED_BYTES as u64 / 4)
            {
                outgoing.put_u64(*delivered);
                outgoing.put_u32(chunk.len() as u32);
                outgoing.put(chunk);
                (sent, reported) = (sent + chunk.len(), *delivered);
            }
            let room = (UNCONFIRMED_BYTES - unconfirmed.len()).min(CHUNK_BYTES);
            unconfirmed.reserve(room);
            incoming.reserve(CHUNK_BYTES);
            let mut spare = (&mut *unconfirmed).limit(room);
            tokio::select! {
                written = to_far.write_buf(&mut outgoing), if !outgoing.is_empty() => drop(written?),
                written = to_local.write_buf(&mut inbox), if !inbox.is_empty() => match written {
                    Ok(length) => *delivered += length as u64,
                    Err(_) => return Ok(()),
                },
                read = from_local.read_buf(&mut spare), if room > 0 => if read? == 0 {
                    return Ok(());
                },
                read = from_far.read_buf(&mut incoming) => match read? {
                    0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                    _ => silent = 0,
                },
                _ = beats.tick(), if pulse.is_some() => match silent {
                    SILENT_PULSES => return Err(io::ErrorKind::TimedOut.into()),
                    _ => (is_due, silent) = (true, silent + 1),
                },
            }
            while let Some(mut header) = incoming.get(..HEADER_BYTES) {
                let (count, length) = (header.get_u64(), header.get_u32() as usize);
                if inbox.len() + length > UNCONFIRMED_BYTES {
                    return Err(invalid("it sent more than it may"));
                }
                let Some(data) = incoming.get(HEADER_BYTES..HEADER_BYTES + length) else { break };
                inbox.put(data);
                incoming.advance(HEADER_BYTES + length);
                sent = sent.saturating_sub(confirm(unconfirmed, count)?);
            }
        }
    }
}

fn invalid(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_byte_arrives_once_however_the_connections_are_cut() {
        let mut random = fastrand::Rng::with_seed(6);
        let ((mut near, near_end), (mut far, far_end)) = (Lifeline::new(), Lifeline::new());
        let text: Vec<u8> = (0..3 * UNCONFIRMED_BYTES / 8).flat_map(usize::to_le_bytes).collect();
        let exchange = async |end: DuplexStream| {
            let ((mut reader, mut writer), mut heard) = (tokio::io::split(end), vec![0; text.len()]);
            tokio::try_join!(writer.write_all(&text), reader.read_exact(&mut heard)).unwrap();
            (heard == text, reader, writer)
        };
        let mut cuts = 0;
        let connecting = async {
            loop {
                let ((ours, one), (other, theirs)) = (tokio::io::duplex(9999), tokio::io::duplex(9999));
                let ((from_one, mut to_one), (mut from_other, mut to_other)) =
                    (tokio::io::split(one), tokio::io::split(other));
                let mut some = from_one.take(random.u64(..1 << 20));
                tokio::select! {
                    _ = near.carry(ours) => {}
                    _ = far.carry(theirs) => {}
                    _ = tokio::io::copy(&mut some, &mut to_other) => cuts += 1,
                    _ = tokio::io::copy(&mut from_other, &mut to_one) => {}
                }
            }
        };
        tokio::select! {
            (near, far) = async { tokio::join!(exchange(near_end), exchange(far_end)) } => assert!(near.0 && far.0),
            () = connecting => {}
        }
        assert!(cuts > 10);
    }

    #[tokio::test]
    async fn a_false_count_or_a_flood_ends_the_connection() {
        for words in [[0, 1, 0, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, u32::MAX]] {
            let ((mut line, _end), (ours, mut theirs)) = (Lifeline::new(), tokio::io::duplex(64));
            theirs.write_all(&words.map(u32::to_be_bytes).concat()).await.unwrap();
            assert_eq!(line.carry(ours).await.unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
    }
}
