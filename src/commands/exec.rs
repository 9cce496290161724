//! `steading exec`

use std::ffi::OsString;
use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use futures_util::FutureExt;
use sandbox::Sandbox;
use store::Event;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use wire::Open;
use wire::frame::{self, Channel, Frame};
use wire::limits::CHUNK_BYTES;
use wire::process::{Command, Exit, Id, Terminal};

use crate::cli::Exec;
use crate::ending::{Ending, status};
use crate::home::Home;
use crate::screen::{Live, Page, text};
use crate::session::{Blueprint, Running, Session};
use crate::signals::{STOPPING, Signals};
use crate::terminal::{self, RawMode};

const PROGRAM: Id = Id(0);
const ALSO_PASSED: &[i32] = &[libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH];
/// A program may ignore a request to stop, but not this many.
const STOPS_BEFORE_FORCE: u32 = 3;

pub async fn run(home: &Home, flags: Exec, json: bool) -> Result<u8> {
    let blueprint = Blueprint::new(home, &home.config()?, &flags.sandbox)?;
    let mut signals = Signals::catch(&[STOPPING, ALSO_PASSED].concat())?;
    let store = home.store()?;
    let arguments: Vec<_> = flags.command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let session =
        Session::create(home, &store, &blueprint.project, &arguments.join(" "), Live::new(json, true))?;
    let mut running = Running::start(session, blueprint, None, status::EXEC_FAILED).await?;

    let work = async {
        running.ready().await?;
        if signals.stopping().now_or_never().is_some() {
            return Ok(Ending::Interrupted);
        }
        running.session.record(Event::Command { arguments })?;
        match attend(&running.sandbox, flags.command, &mut signals, json).await {
            Err(error) if error.is::<io::Error>() => Err(running.lost_guest(error).await),
            ending => ending,
        }
    };
    let ending = work.await.unwrap_or_else(|error| Ending::Failed(error, status::EXEC_FAILED));
    running.finish(ending, &mut signals, status::EXEC_FAILED).await
}

/// Stands between the user and the program until it ends. An I/O error is the link's.
async fn attend(
    sandbox: &Sandbox,
    arguments: Vec<OsString>,
    signals: &mut Signals,
    json: bool,
) -> Result<Ending> {
    let is_attached = !json && io::stdin().is_terminal() && io::stdout().is_terminal();
    let terminal = is_attached
        .then(|| Terminal { size: terminal::size(io::stdout()), takes_errors: io::stderr().is_terminal() });
    let _raw =
        is_attached.then(RawMode::enter).transpose().ok().context("could not take over the terminal")?;
    let stream = sandbox.open(&Open::Exec(Command { id: PROGRAM, arguments, terminal })).await?;
    let (from_guest, mut to_guest) = tokio::io::split(stream);

    let input = async {
        let _ = tokio::io::copy_buf(
            &mut BufReader::with_capacity(CHUNK_BYTES, tokio::io::stdin()),
            &mut to_guest,
        )
        .await;
        let _ = to_guest.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        exit = relay(sandbox, from_guest, is_attached, json) => Ok(Ending::Exited(exit?.status())),
        forced = pass_signals(sandbox, signals) => forced.map(|()| Ending::Interrupted),
        never = input => never,
    }
}

/// Returns once the user has insisted on stopping.
async fn pass_signals(sandbox: &Sandbox, signals: &mut Signals) -> Result<()> {
    let mut stops = 0;
    loop {
        let signal = signals.next().await;
        stops += u32::from(STOPPING.contains(&signal));
        let request = match signal {
            _ if stops == STOPS_BEFORE_FORCE => return Ok(()),
            libc::SIGWINCH => Open::Resize { process: PROGRAM, size: terminal::size(io::stdout()) },
            _ => Open::Signal { process: PROGRAM, signal },
        };
        sandbox.open(&request).await?;
    }
}

async fn relay(
    sandbox: &Sandbox,
    mut guest: impl AsyncRead + Unpin,
    is_attached: bool,
    json: bool,
) -> Result<Exit> {
    let mut output =
        Outlet::new("stdout", tokio::io::stdout(), io::stdout().is_terminal() && !is_attached, json);
    let mut errors =
        Outlet::new("stderr", tokio::io::stderr(), io::stderr().is_terminal() && !is_attached, json);
    loop {
        let (channel, written) =
            match frame::receive_frame(&mut guest).await?.ok_or(io::Error::other("the link closed"))? {
                Frame::Message(exit) => return Ok(exit),
                Frame::Data(channel @ Channel::Output, bytes) => (channel, output.write(&bytes).await),
                Frame::Data(channel @ Channel::Errors, bytes) => (channel, errors.write(&bytes).await),
            };
        match written {
            // The program learns of it as it would have without us.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                sandbox.open(&Open::HangUp { process: PROGRAM, channel }).await?;
            }
            Err(error) => anyhow::bail!("could not write the command's output: {error}"),
            Ok(()) => {}
        }
    }
}

struct Outlet<W> {
    name: &'static str,
    /// `None` once its reader has gone.
    writer: Option<W>,
    /// A terminal that the user did not attach, and that must not be sent control codes.
    is_guarded: bool,
    json: bool,
    /// The start of a character whose end is in the next piece.
    partial: Vec<u8>,
}

impl<W: AsyncWrite + Unpin> Outlet<W> {
    fn new(name: &'static str, writer: W, is_guarded: bool, json: bool) -> Self {
        Self { name, writer: Some(writer), is_guarded, json, partial: Vec::new() }
    }

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(mut writer) = self.writer.take() else { return Ok(()) };
        if self.json {
            let event =
                serde_json::json!({ "type": "output", "stream": self.name, "text": self.decode(bytes) });
            Page::result().json(&event).and_then(Page::show).map_err(|_| io::ErrorKind::BrokenPipe)?;
        } else if self.is_guarded {
            writer.write_all(text::visible(&text::uncoloured(&self.decode(bytes))).as_bytes()).await?;
        } else {
            writer.write_all(bytes).await?;
        }
        writer.flush().await?;
        self.writer = Some(writer);
        Ok(())
    }

    fn decode(&mut self, bytes: &[u8]) -> String {
        let mut whole = [&self.partial, bytes].concat();
        let unfinished = whole.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        self.partial = whole.split_off(whole.len() - unfinished);
        String::from_utf8_lossy(&whole).into_owned()
    }
}
