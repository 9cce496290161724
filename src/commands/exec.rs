//! `steading exec`

use std::ffi::OsString;
use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use sandbox::Sandbox;
use store::Event;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use wire::Open;
use wire::frame::{self, Channel, Frame};
use wire::limits::CHUNK_BYTES;
use wire::process::{Command, Exit, Id, Terminal};

use crate::asking::Sharing;
use crate::cli::Exec;
use crate::ending::{Ending, status};
use crate::home::Home;
use crate::person::Person;
use crate::provisions::Provisions;
use crate::screen::Live;
use crate::screen::outlet::{Kind, Outlet};
use crate::session::{Blueprint, Running, Session};
use crate::signals::{STOPPING, Signals};
use crate::terminal::{self, Keyboard, RawMode};

const PROGRAM: Id = Id(0);
const ALSO_PASSED: &[i32] = &[libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH];
/// A program may ignore a request to stop, but not this many.
const STOPS_BEFORE_FORCE: u32 = 3;

pub async fn run(home: &Home, flags: Exec, json: bool) -> Result<u8> {
    let config = home.config()?;
    let mut blueprint = Blueprint::new(home, &config, &flags.sandbox, false)?;
    let equipment = blueprint.equip(Provisions { home, config: &config }).await?;
    let mut signals = Signals::catch(&[STOPPING, ALSO_PASSED].concat())?;
    let store = home.store()?;
    let arguments: Vec<_> = flags.command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let session =
        Session::create(home, &store, &blueprint.project, &arguments.join(" "), Live::new(json, true))?;
    let started =
        Running::start(session, (blueprint, equipment), None, &mut signals, status::EXEC_FAILED).await?;
    let Some(mut running) = started else { return Ok(status::INTERRUPTED) };

    let work = async {
        tokio::select! {
            biased;
            () = signals.stopping() => return Ok(Ending::Interrupted),
            ready = running.ready() => ready?,
        }
        running.session.record(Event::Command { arguments })?;
        let (sharing, sandbox) = (running.asker.get_mut().sharing.clone(), &running.sandbox);
        let ending = tokio::select! {
            biased;
            failed = running.attend_questions(&Person::Watching) => failed.map(|never| match never {}),
            ending = attend(sandbox, flags.command, &mut signals, &sharing, json) => ending,
        };
        sharing.raw.take();
        match ending {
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
    sharing: &Sharing,
    json: bool,
) -> Result<Ending> {
    let is_attached = !json && io::stdin().is_terminal() && io::stdout().is_terminal();
    let terminal = is_attached
        .then(|| Terminal { size: terminal::size(io::stdout()), takes_errors: io::stderr().is_terminal() });
    sharing.raw.replace(
        is_attached.then(RawMode::enter).transpose().ok().context("could not take over the terminal")?,
    );
    let stream = sandbox.open(&Open::Exec(Command { id: PROGRAM, arguments, terminal })).await?;
    let (from_guest, mut to_guest) = tokio::io::split(stream);

    let input = async {
        let _ = pass_input(&mut to_guest, sharing).await;
        let _ = to_guest.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        exit = relay(sandbox, from_guest, sharing, is_attached, json) => Ok(Ending::Exited(exit?.status())),
        forced = pass_signals(sandbox, signals) => forced.map(|()| Ending::Interrupted),
        never = input => never,
    }
}

async fn pass_input(guest: &mut (impl AsyncWrite + Unpin), sharing: &Sharing) -> io::Result<()> {
    if !io::stdin().is_terminal() {
        return tokio::io::copy_buf(&mut BufReader::with_capacity(CHUNK_BYTES, tokio::io::stdin()), guest)
            .await
            .map(drop);
    }
    let keyboard = Keyboard::new()?;
    loop {
        keyboard.pressed().await?;
        if sharing.prompt.borrow().is_some() {
            tokio::task::yield_now().await;
            continue;
        }
        match keyboard.take() {
            keys if keys.is_empty() => return Ok(()),
            keys => guest.write_all(&keys).await?,
        }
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
                sandbox.open(&Open::HangUp { process: PROGRAM, channel }).await?;
            }
            Err(error) => anyhow::bail!("could not write the command's output: {error}"),
            Ok(()) => {}
        }
    }
}
