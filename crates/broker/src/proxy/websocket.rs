//! A WebSocket, once both ends have switched. What the server sends is scrubbed message by message.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use bytes::Bytes;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio_util::io::InspectReader;

use crate::gate::Ticket;
use crate::scrub::{Scrubber, Scrubbing};

/// A longer frame goes on in pieces, as the protocol allows.
const PIECE_BYTES: u64 = 256 << 10;
const IS_FINAL: u8 = 0x80;
const IS_CONTROL: u8 = 0x08;
const RESERVED: u8 = 0x70;
const IS_MASKED: u8 = 0x80;

pub(super) async fn relay(client: OnUpgrade, server: OnUpgrade, scrubber: Arc<Scrubber>, mut ticket: Ticket) {
    let (sent, received) = (ticket.sent_bytes.clone(), &mut ticket.completion.received_bytes);
    let relaying = async {
        let (from_client, mut to_client) = tokio::io::split(TokioIo::new(client.await?));
        let (from_server, mut to_server) = tokio::io::split(TokioIo::new(server.await?));
        let mut from_client = InspectReader::new(from_client, |bytes| {
            _ = sent.fetch_add(bytes.len() as u64, Ordering::Relaxed)
        });
        let mut from_server =
            BufReader::new(InspectReader::new(from_server, |bytes| *received += bytes.len() as u64));
        let down = async {
            // With nothing to scrub, the two may have agreed on compression.
            if scrubber.is_empty() {
                tokio::io::copy_buf(&mut from_server, &mut to_client).await?;
            } else {
                pass_frames(&mut from_server, &mut to_client, scrubber).await?;
            }
            anyhow::Ok(to_client.shutdown().await?)
        };
        tokio::select! {
            up = tokio::io::copy(&mut from_client, &mut to_server) => Ok(up.map(drop)?),
            down = down => down,
        }
    };
    if let Err(error) = relaying.await {
        ticket.fail(&error);
    }
}

pub(crate) async fn pass_frames(
    server: &mut (impl AsyncRead + Unpin),
    client: &mut (impl AsyncWrite + Unpin),
    scrubber: Arc<Scrubber>,
) -> Result<()> {
    let mut message = Scrubbing::new(scrubber.clone());
    while let Ok(first) = server.read_u8().await {
        let second = server.read_u8().await?;
        ensure!(
            first & RESERVED == 0 && second & IS_MASKED == 0,
            "the server sent a frame that cannot be searched for secrets"
        );
        let mut left = match second {
            126 => server.read_u16().await?.into(),
            127 => server.read_u64().await?,
            short => short.into(),
        };
        let is_control = first & IS_CONTROL != 0;
        ensure!(!is_control || second < 126, "the server sent a control frame that is too long");
        let mut opcode = first & !IS_FINAL;
        loop {
            let mut piece = vec![0; left.min(PIECE_BYTES) as usize];
            left -= server.read_exact(&mut piece).await? as u64;
            let is_last = left == 0 && first & IS_FINAL != 0;
            // A control frame may come in the middle of a message.
            let clear = if is_control {
                scrubber.scrub_bytes(piece.into())
            } else {
                message.push(piece.into(), is_last)
            };
            client.write_all(&frame(opcode | if is_last { IS_FINAL } else { 0 }, &clear)).await?;
            client.flush().await?;
            opcode = 0;
            if left == 0 {
                break;
            }
        }
    }
    Ok(())
}

fn frame(first: u8, payload: &Bytes) -> Vec<u8> {
    let length = match payload.len() {
        length @ 0..126 => vec![length as u8],
        length @ 126..0x1_0000 => [&[126], &(length as u16).to_be_bytes()[..]].concat(),
        length => [&[127], &(length as u64).to_be_bytes()[..]].concat(),
    };
    [&[first], &length[..], payload].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_secret_is_scrubbed_across_fragments_and_a_message_s_end_is_not_held_back() {
        let frames = |frames: &[(u8, &'static str)]| {
            frames.iter().flat_map(|(first, text)| frame(*first, &Bytes::from(*text))).collect::<Vec<_>>()
        };
        let sent = frames(&[(0x01, "a hun"), (0x89, "hunter2"), (0x80, "ter2 b"), (0x81, "c hun")]);
        let mut received = Vec::new();
        pass_frames(&mut &sent[..], &mut received, Arc::new(Scrubber::new(["hunter2"]).unwrap()))
            .await
            .unwrap();
        assert_eq!(
            received,
            frames(&[(0x01, "a "), (0x89, "REDACTE"), (0x80, "REDACTE b"), (0x81, "c hun")])
        );
    }
}
