//! Messages and bytes on one stream: a kind byte, a 32-bit length, and the payload.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::limits;

#[derive(Debug, PartialEq)]
pub enum Frame<T> {
    Message(T),
    Data(Channel, Vec<u8>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, serde::Deserialize)]
pub enum Channel {
    Output = 1,
    Errors = 2,
}

const MESSAGE: u8 = 0;
const HEADER_BYTES: usize = 5;

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let mut frame = vec![0; HEADER_BYTES];
    serde_json::to_writer(&mut frame, message)?;
    write(stream, MESSAGE, frame).await
}

pub async fn send_data(
    stream: &mut (impl AsyncWrite + Unpin),
    channel: Channel,
    bytes: &[u8],
) -> io::Result<()> {
    write(stream, channel as u8, [&[0; HEADER_BYTES], bytes].concat()).await
}

/// `None` when the stream ends between frames. Not safe to cancel and call again.
pub async fn receive_frame<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<Option<Frame<T>>> {
    read(stream, limits::FRAME_BYTES).await
}

async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    most: usize,
) -> io::Result<Option<Frame<T>>> {
    let mut kind = [0];
    if stream.read(&mut kind).await? == 0 {
        return Ok(None);
    }
    let mut payload = vec![0; checked(stream.read_u32().await? as usize, most)?];
    stream.read_exact(&mut payload).await?;
    Ok(Some(match kind {
        [MESSAGE] => Frame::Message(serde_json::from_slice(&payload)?),
        [1] => Frame::Data(Channel::Output, payload),
        [2] => Frame::Data(Channel::Errors, payload),
        [other] => return Err(invalid(format!("a frame of unknown kind {other}"))),
    }))
}

/// The next frame, which must be a message.
pub async fn receive<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    receive_within(stream, limits::FRAME_BYTES).await
}

/// For where the other side can make us wait for many messages at once.
pub async fn receive_within<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    most: usize,
) -> io::Result<T> {
    match read(stream, most).await? {
        Some(Frame::Message(message)) => Ok(message),
        Some(Frame::Data(..)) => Err(invalid("data where a message was due".into())),
        None => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the link closed")),
    }
}

async fn write(stream: &mut (impl AsyncWrite + Unpin), kind: u8, mut frame: Vec<u8>) -> io::Result<()> {
    let length = checked(frame.len() - HEADER_BYTES, limits::FRAME_BYTES)? as u32;
    frame[0] = kind;
    frame[1..HEADER_BYTES].copy_from_slice(&length.to_be_bytes());
    stream.write_all(&frame).await
}

fn checked(length: usize, most: usize) -> io::Result<usize> {
    if length > most {
        return Err(invalid(format!("a frame of {length} bytes; the limit is {most}")));
    }
    Ok(length)
}

fn invalid(what: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn messages_and_data_arrive_in_order() {
        let mut bytes = Vec::new();
        send(&mut bytes, &7).await.unwrap();
        send_data(&mut bytes, Channel::Errors, b"\xff").await.unwrap();
        let mut stream = bytes.as_slice();
        assert_eq!(receive_frame(&mut stream).await.unwrap(), Some(Frame::Message(7)));
        assert_eq!(
            receive_frame::<u8>(&mut stream).await.unwrap(),
            Some(Frame::Data(Channel::Errors, vec![255]))
        );
        assert_eq!(receive_frame::<u8>(&mut stream).await.unwrap(), None);
    }

    #[tokio::test]
    async fn a_huge_length_is_refused_before_any_payload() {
        let error = receive::<u8>(&mut &b"\0\xff\xff\xff\xff"[..]).await.unwrap_err();
        assert!(error.to_string().contains("the limit is"), "{error}");
    }
}
