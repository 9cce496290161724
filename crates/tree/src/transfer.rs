//! A tar stream over the link: data frames, and then whether its sender got to the end. The files are
//! read and written on a thread, so other streams go on meanwhile.

use std::io::{self, BufWriter, Read, Write};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::io::{StreamReader, SyncIoBridge};
use wire::Ack;
use wire::frame::{self, Channel, Frame};
use wire::limits::{CHECKPOINT_SILENCE, CHUNK_BYTES};
use wire::link::Stream;

use crate::Packer;

const QUEUED_CHUNKS: usize = 8;
const SILENT: &str = "the other side of the link stopped answering";

pub struct Chunks(mpsc::Sender<Vec<u8>>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.0.blocking_send(chunk.to_vec()).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Adds the files of a stream.
pub trait Fill: FnOnce(&mut Packer<BufWriter<Chunks>>) -> Result<()> + Send + 'static {}

impl<F: FnOnce(&mut Packer<BufWriter<Chunks>>) -> Result<()> + Send + 'static> Fill for F {}

pub async fn send(stream: &mut Stream, fill: impl Fill) -> Result<()> {
    let (sender, mut chunks) = mpsc::channel(QUEUED_CHUNKS);
    let packing = spawn_blocking(move || {
        let mut packer = Packer::new(BufWriter::with_capacity(CHUNK_BYTES, Chunks(sender)));
        fill(&mut packer).and_then(|()| Ok(packer.finish()?))
    });
    while let Some(chunk) = chunks.recv().await {
        timeout(CHECKPOINT_SILENCE, frame::send_data(stream, Channel::Output, &chunk))
            .await
            .context(SILENT)??;
    }
    let packed = packing.await?;
    let end: Ack = packed.as_ref().map(drop).map_err(|error| format!("{error:#}"));
    timeout(CHECKPOINT_SILENCE, frame::send(stream, &end)).await.context(SILENT)??;
    packed
}

/// Reads to the end even if `unpack` fails, so that the sender can be told why. Fails past `most` bytes.
pub async fn receive<T: Send + 'static>(
    stream: &mut Stream,
    most: u64,
    unpack: impl FnOnce(&mut dyn Read) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, mut chunks) = mpsc::channel::<io::Result<Bytes>>(QUEUED_CHUNKS);
    let mut reader = SyncIoBridge::new(StreamReader::new(futures_util::stream::poll_fn(move |context| {
        chunks.poll_recv(context)
    })));
    let unpacking = spawn_blocking(move || unpack(&mut reader));
    let receiving = async move {
        let mut bytes = 0;
        loop {
            let frame =
                timeout(CHECKPOINT_SILENCE, frame::receive_frame::<Ack>(stream)).await.context(SILENT)??;
            match frame.context("the link closed")? {
                Frame::Message(end) => return end.map_err(|reason| anyhow!(reason)),
                Frame::Data(_, chunk) => {
                    bytes += chunk.len() as u64;
                    ensure!(!chunk.is_empty() && bytes <= most, TooMuch(most));
                    let _ = sender.send(Ok(chunk.into())).await;
                }
            }
        }
    };
    let received = receiving.await;
    let unpacked = unpacking.await?;
    received.and(unpacked)
}

#[derive(Debug, thiserror::Error)]
#[error("more than {} GiB came", .0 >> 30)]
pub struct TooMuch(u64);
