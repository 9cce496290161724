//! Stands between the user and a program in a sandbox, until it ends.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use sandbox::Sandbox;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use wire::Open;
use wire::frame::{self, Channel, Frame};
use wire::limits::CHUNK_BYTES;
use wire::process::{Command, Exit, Id, Terminal};

use crate::asking::Sharing;
use crate::ending::Ending;
use crate::screen::outlet::{Kind, Outlet};
use crate::signals::{STOPPING, Signals};
use crate::terminal::{self, Keyboard, RawMode};

pub const ALSO_PASSED: &[i32] = &[libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH];
/// Ctrl-].
const LEAVING_KEY: u8 = 0x1d;
/// A program may ignore a request to stop, but not this many.
const STOPS_BEFORE_FORCE: u32 = 3;

pub enum Program {
    New(Command),
    /// It goes on when the user leaves.
    Job(Id),
}

/// An I/O error is the link's.
pub async fn attend(
    sandbox: &Sandbox,
    program: Program,
    signals: &mut Signals,
    sharing: &Sharing,
    json: bool,
) -> Result<Ending> {
    let is_attached = !json && io::stdin().is_terminal() && io::stdout().is_terminal();
    let terminal = is_attached
        .then(|| Terminal { size: terminal::size(io::stdout()), takes_errors: io::stderr().is_terminal() });
    sharing.raw.replace(
        is_attached.then(RawMode::enter).transpose().ok().context("could not take over the terminal")?,
    );
    let (id, is_job, request) = match program {
        Program::New(command) => (command.id, false, Open::Exec(Command { terminal, ..command })),
        Program::Job(process) => (process, true, Open::Watch { process, from: (!is_attached).then_some(0) }),
    };
    if let Some(Terminal { size, .. }) = terminal.filter(|_| is_job) {
        sandbox.open(&Open::Resize { process: id, size }).await?;
    }
    let stream = sandbox.open(&request).await?;
    let (from_guest, mut to_guest) = tokio::io::split(stream);

    let input = async {
        if !pass_input(&mut to_guest, sharing, is_job).await.unwrap_or(false) {
            if !is_job {
                let _ = to_guest.shutdown().await;
            }
            std::future::pending().await
        }
    };
    let output = relay(sandbox, id, from_guest, sharing, is_attached, json);
    tokio::select! {
        exit = output => Ok(Ending::Exited(exit?.status())),
        forced = pass_signals(sandbox, id, is_job, signals) => forced.map(|()| Ending::Interrupted),
        () = input => Ok(Ending::Paused),
    }
}

/// Returns whether the user has left a job.
async fn pass_input(
    guest: &mut (impl AsyncWrite + Unpin),
    sharing: &Sharing,
    is_job: bool,
) -> io::Result<bool> {
    if !io::stdin().is_terminal() {
        return tokio::io::copy_buf(&mut BufReader::with_capacity(CHUNK_BYTES, tokio::io::stdin()), guest)
            .await
            .map(|_| false);
    }
    let keyboard = Keyboard::new()?;
    loop {
        keyboard.pressed().await?;
        if sharing.prompt.borrow().is_some() {
            tokio::task::yield_now().await;
            continue;
        }
        match keyboard.take() {
            keys if keys.is_empty() => return Ok(false),
            keys if is_job && let Some(end) = keys.iter().position(|&key| key == LEAVING_KEY) => {
                return guest.write_all(&keys[..end]).await.map(|()| true);
            }
            keys => guest.write_all(&keys).await?,
        }
    }
}

/// Returns once the user has insisted on stopping. A job is only left.
async fn pass_signals(sandbox: &Sandbox, process: Id, is_job: bool, signals: &mut Signals) -> Result<()> {
    let mut stops = 0;
    loop {
        let signal = signals.next().await;
        stops += u32::from(STOPPING.contains(&signal));
        let request = match signal {
            _ if is_job && stops > 0 => return Ok(()),
            _ if stops == STOPS_BEFORE_FORCE => {
                return Ok(sandbox.open(&Open::Signal { process, signal: libc::SIGKILL }).await.map(drop)?);
            }
            libc::SIGWINCH => Open::Resize { process, size: terminal::size(io::stdout()) },
            _ => Open::Signal { process, signal },
        };
        sandbox.open(&request).await?;
    }
}

async fn relay(
    sandbox: &Sandbox,
    process: Id,
    mut guest: impl AsyncRead + Unpin,
    sharing: &Sharing,
    is_attached: bool,
    json: bool,
) -> Result<Exit> {
    let kind = |is_terminal| match (json, is_terminal, is_attached) {
        (true, ..) => Kind::Json,
        (_, false, _) => Kind::Raw,
        (_, true, true) => Kind::Attached,
        (_, true, false) => Kind::Guarded,
    };
    let mut output = Outlet::new("stdout", tokio::io::stdout(), kind(io::stdout().is_terminal()));
    let mut errors = Outlet::new("stderr", tokio::io::stderr(), kind(io::stderr().is_terminal()));
    loop {
        let (channel, written) = match frame::receive_frame(&mut guest)
            .await?
            .ok_or(io::Error::other("the link closed"))?
        {
            Frame::Message(exit) => return Ok(exit),
            Frame::Data(channel @ Channel::Output, bytes) => (channel, output.write(&bytes, sharing).await),
            Frame::Data(channel @ Channel::Errors, bytes) => (channel, errors.write(&bytes, sharing).await),
        };
        match written {
            // The program learns of it as it would have without us.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                sandbox.open(&Open::HangUp { process, channel }).await?;
            }
            Err(error) => anyhow::bail!("could not write the command's output: {error}"),
            Ok(()) => {}
        }
    }
}
