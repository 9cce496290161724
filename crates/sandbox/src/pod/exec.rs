//! A program's input and output in a pod, as one byte stream. The library's own sends 4 KiB at a time, at a quarter
//! of the speed.

use futures_util::{SinkExt, StreamExt};
use kube::client::Connection;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use wire::limits::CHUNK_BYTES;

/// Each message starts with the number of its channel.
const INPUT: u8 = 0;
const OUTPUT: u8 = 1;
const STATUS: u8 = 3;

/// It ends with the program or the connection, and dropping it closes the connection.
pub(super) fn stream(connection: Connection) -> DuplexStream {
    let ((mut to_pod, mut from_pod), (ours, theirs)) =
        (connection.into_stream().split(), tokio::io::duplex(4 * CHUNK_BYTES));
    let (mut input, mut output) = tokio::io::split(theirs);
    let upload = async move {
        let mut message = vec![INPUT; 1 + CHUNK_BYTES];
        while let Ok(length @ 1..) = input.read(&mut message[1..]).await {
            // After a failure, what the program has said may still be on its way.
            let _ = to_pod.send(message[..=length].into()).await;
        }
    };
    let download = async move {
        while let Some(Ok(message)) = from_pod.next().await {
            match message.is_binary().then(|| message.into_data()).as_deref() {
                Some([OUTPUT, bytes @ ..]) if output.write_all(bytes).await.is_err() => break,
                Some([STATUS, _, ..]) => break,
                _ => {}
            }
        }
    };
    tokio::spawn(async {
        tokio::select! { () = upload => {}, () = download => {} }
    });
    ours
}
