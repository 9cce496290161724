//! Keeps a local plugin's program and its sandbox, until either ends or nobody needs it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use sandbox::Sandbox;
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::sync::watch;
use wire::Open;
use wire::frame::{self, Channel, Frame};
use wire::process::{Command, Exit};

use crate::screen::text::uncoloured;
use crate::vendor::keep_end;

/// For a program whose input has ended.
const GRACE: Duration = Duration::from_millis(500);
const LAST_WORDS_BYTES: usize = 2000;
const STATE_POLL: Duration = Duration::from_secs(5);

/// Dropping it ends the program.
pub struct Keeper(watch::Receiver<Option<String>>);

pub struct Ward {
    pub sandbox: Sandbox,
    pub command: Command,
    /// The folder, and the most that it may hold.
    pub state: (PathBuf, u64),
}

impl Keeper {
    /// Also returns the program's input and output, and the work of keeping it.
    pub fn new(ward: Ward) -> (Self, DuplexStream, impl Future<Output = ()>) {
        let ((ours, theirs), (ended, keeper)) =
            (tokio::io::duplex(wire::limits::CHUNK_BYTES), watch::channel(None));
        let keeping = async move {
            let (Ward { sandbox, command, state }, mut errors) = (ward, Vec::new());
            let reason = tokio::select! {
                exit = relay(&sandbox, command, ours, &mut errors) => match exit {
                    Ok(exit) => format!("it ended with {}", exit.status()),
                    Err(error) => format!("its sandbox died: {error}"),
                },
                () = async { ended.closed().await; tokio::time::sleep(GRACE).await } => String::new(),
                reason = until_full(state) => reason,
            };
            let words = uncoloured(&String::from_utf8_lossy(errors.trim_ascii()));
            ended.send_replace(Some(if words.is_empty() {
                reason
            } else {
                format!("{reason}, and said: {words}")
            }));
            sandbox.stop().await;
        };
        (Self(keeper), theirs, keeping)
    }

    /// Why the program has ended, if it has.
    pub async fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let mut ended = self.0.clone();
        let _ = tokio::time::timeout(GRACE, ended.wait_for(Option::is_some)).await;
        self.0.borrow().clone().map_or(error, |reason| anyhow!(reason))
    }
}

async fn relay(
    sandbox: &Sandbox,
    command: Command,
    client: DuplexStream,
    errors: &mut Vec<u8>,
) -> std::io::Result<Exit> {
    let (mut from_guest, mut to_guest) = tokio::io::split(sandbox.open(&Open::Exec(command)).await?);
    let (mut requests, mut answers) = tokio::io::split(client);
    let feeding = async {
        let _ = tokio::io::copy(&mut requests, &mut to_guest).await;
        let _ = to_guest.shutdown().await;
        std::future::pending().await
    };
    let hearing = async {
        loop {
            match frame::receive_frame(&mut from_guest).await?.ok_or(std::io::ErrorKind::UnexpectedEof)? {
                // With the client gone, the program still gets its time to end.
                Frame::Data(Channel::Output, bytes) => drop(answers.write_all(&bytes).await),
                Frame::Data(Channel::Errors, bytes) => keep_end(errors, &bytes, LAST_WORDS_BYTES),
                Frame::Message(exit) => return Ok(exit),
            }
        }
    };
    tokio::select! { exit = hearing => exit, never = feeding => never }
}

async fn until_full((folder, most): (PathBuf, u64)) -> String {
    loop {
        let counted = folder.clone();
        if tokio::task::spawn_blocking(move || workspace::holds_more(&counted, most)).await.unwrap_or(false) {
            return format!("its state, {}, has passed {most} bytes (`max_state`)", folder.display());
        }
        tokio::time::sleep(STATE_POLL).await;
    }
}
