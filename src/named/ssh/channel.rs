//! One SSH channel: a program, or a forwarded connection.

use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf, Sig};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, mpsc};
use wire::Open;
use wire::frame::{self, Frame};
use wire::link::{Link, Stream};
use wire::process::{Command, Exit, Id, SFTP_COMMAND, Terminal, TerminalSize};

/// The library has no way to hold back one channel's input, and holding back all of it also holds back the output
/// that a program may be waiting to write. So input that is not being read queues, slowly, up to the second size.
const EASY_BYTES: usize = 4 << 20;
const MOST_BYTES: usize = 256 << 20;
const PATIENCE: Duration = Duration::from_millis(1);
const STANDARD_ERROR: u32 = 1;

pub(super) async fn run(mut channel: Channel<Msg>, link: Link, guest: Vec<String>) -> Result<()> {
    let mut command = Command { id: sandbox::new_id(), ..Command::default() };
    command.arguments = loop {
        match channel.wait().await.context("the client has left")? {
            ChannelMsg::RequestPty { term, col_width, row_height, .. } => {
                command.terminal = Some(Terminal { size: size(row_height, col_width), takes_errors: true });
                command.variables.push(("TERM".into(), term));
            }
            // The client's locale is seldom installed there.
            ChannelMsg::SetEnv { variable_name: name, variable_value: value, .. } => {
                command
                    .variables
                    .extend((name != "LANG" && !name.starts_with("LC_")).then_some((name, value)));
            }
            ChannelMsg::RequestShell { .. } => break super::shell(None),
            ChannelMsg::Exec { command, .. } => break super::shell(Some(OsStringExt::from_vec(command))),
            ChannelMsg::RequestSubsystem { name, .. } if name == SFTP_COMMAND => {
                break guest.iter().chain([&name]).map(Into::into).collect();
            }
            _ => {}
        }
    };
    let (id, (from_client, to_client)) = (command.id, channel.split());
    let (mut from_guest, to_guest) = tokio::io::split(link.request(&Open::Exec(command)).await?);
    let output = async {
        loop {
            match frame::receive_frame::<Exit>(&mut from_guest).await?.context("the link closed")? {
                Frame::Data(frame::Channel::Output, bytes) => to_client.data_bytes(bytes).await?,
                Frame::Data(frame::Channel::Errors, bytes) => {
                    to_client.extended_data_bytes(STANDARD_ERROR, bytes).await?
                }
                Frame::Message(exit) => {
                    return anyhow::Ok(to_client.exit_status(exit.status().into()).await?);
                }
            }
        }
    };
    tokio::select! {
        relayed = output => if let Err(error) = relayed {
            let _ = to_client.extended_data_bytes(STANDARD_ERROR, format!("steading: {error:#}\r\n")).await;
        },
        () = pass_input(from_client, to_guest, Some((&link, id))) => drop(link.request(&Open::Signal { process: id, signal: libc::SIGHUP }).await),
    }
    to_client.eof().await?;
    Ok(to_client.close().await?)
}

pub(super) async fn carry(channel: Channel<Msg>, stream: Stream) {
    let ((from_client, to_client), (mut from_server, to_server)) =
        (channel.split(), tokio::io::split(stream));
    let mut writer = std::pin::pin!(to_client.make_writer());
    let output = async {
        let _ = tokio::io::copy(&mut from_server, &mut writer).await;
        let _ = to_client.eof().await;
        // The client closes the channel once it has no more to send either.
        std::future::pending().await
    };
    tokio::select! {
        never = output => never,
        () = pass_input(from_client, to_server, None) => {}
    }
    let _ = to_client.close().await;
}

/// Returns once the client has closed the channel. Its requests go to `program`.
async fn pass_input(
    mut client: ChannelReadHalf,
    mut guest: impl AsyncWrite + Unpin,
    program: Option<(&Link, Id)>,
) {
    let ((queue, mut queued), bytes, drained) =
        (mpsc::unbounded_channel(), AtomicUsize::new(0), Notify::new());
    let writing = async {
        while let Some(Some(data)) = queued.recv().await {
            let data: bytes::Bytes = data;
            let _ = guest.write_all(&data).await;
            bytes.fetch_sub(data.len(), Ordering::Relaxed);
            drained.notify_waiters();
        }
        let _ = guest.shutdown().await;
    };
    let reading = async {
        let queue = queue;
        while let Some(message) = client.wait().await {
            let request = match (message, program) {
                (ChannelMsg::Close, _) => break,
                (ChannelMsg::Eof, _) => queue.send(None).ok().and(None),
                (ChannelMsg::Data { data }, _) => {
                    let before = bytes.fetch_add(data.len(), Ordering::Relaxed);
                    let _ = queue.send(Some(data));
                    match before {
                        0..EASY_BYTES => {}
                        EASY_BYTES..MOST_BYTES => {
                            drop(tokio::time::timeout(PATIENCE, drained.notified()).await)
                        }
                        _ => drained.notified().await,
                    }
                    None
                }
                (ChannelMsg::WindowChange { col_width, row_height, .. }, Some((_, process))) => {
                    Some(Open::Resize { process, size: size(row_height, col_width) })
                }
                (ChannelMsg::Signal { signal }, Some((_, process))) => {
                    number(&signal).map(|signal| Open::Signal { process, signal })
                }
                _ => None,
            };
            if let Some((request, (link, _))) = request.zip(program) {
                let _ = link.request(&request).await;
            }
        }
    };
    // A connection must get all that was sent. A program that no longer reads must not be waited for.
    match program {
        Some(_) => {
            tokio::select! { () = reading => {}, never = async { writing.await; std::future::pending().await } => never }
        }
        None => drop(tokio::join!(reading, writing)),
    }
}

fn size(rows: u32, columns: u32) -> TerminalSize {
    TerminalSize {
        rows: rows.try_into().unwrap_or(u16::MAX),
        columns: columns.try_into().unwrap_or(u16::MAX),
    }
}

fn number(signal: &Sig) -> Option<i32> {
    Some(match signal {
        Sig::HUP => libc::SIGHUP,
        Sig::INT => libc::SIGINT,
        Sig::KILL => libc::SIGKILL,
        Sig::QUIT => libc::SIGQUIT,
        Sig::TERM => libc::SIGTERM,
        Sig::USR1 => libc::SIGUSR1,
        _ => return None,
    })
}
