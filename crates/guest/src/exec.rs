//! One program for the host, on pipes or in a terminal.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::process::{Pid, Signal};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::mpsc;
use wire::frame::{self, Channel};
use wire::limits::CHUNK_BYTES;
use wire::link::Stream;
use wire::process::{Command, Exit, Id, TerminalSize};

use crate::processes::{Child, Processes, input_pipe, output_pipe};

/// More than a pipe or a terminal can hold.
const LEFTOVER_BYTES: usize = 1 << 20;
/// At first. Most programs get no input, and a clone pays for each page that it touches.
const INPUT_BYTES: usize = 1024;

/// The running programs that the host can name.
#[derive(Default)]
pub(crate) struct Programs(RefCell<HashMap<Id, Handle>>);

struct Handle {
    pid: Pid,
    terminal: Option<OwnedFd>,
    hang_ups: mpsc::UnboundedSender<Channel>,
}

pub(crate) struct Started {
    child: Child,
    input: pipe::Sender,
    output: pipe::Receiver,
    errors: pipe::Receiver,
    terminal: Option<OwnedFd>,
}

impl Programs {
    pub(crate) async fn run(
        &self,
        command: Command,
        mut stream: Stream,
        processes: &Processes,
    ) -> io::Result<()> {
        match start(&command, processes) {
            Ok(started) => self.attend(command.id, started, stream, processes).await,
            Err(error) => {
                let (code, message) = refusal(&command, &error);
                complain(&message, &mut stream).await?;
                frame::send(&mut stream, &Exit::Code(code)).await
            }
        }
    }

    pub(crate) async fn attend(
        &self,
        id: Id,
        Started { child, mut input, output, errors, terminal }: Started,
        stream: impl AsyncRead + AsyncWrite,
        processes: &Processes,
    ) -> io::Result<()> {
        let (mut from_host, mut to_host) = tokio::io::split(stream);
        let (hang_ups, hung_up) = mpsc::unbounded_channel();
        self.0.borrow_mut().insert(id, Handle { pid: child.pid, terminal, hang_ups });
        let relayed = tokio::select! {
            relayed = relay(child, output, errors, hung_up, &mut to_host, processes) => relayed,
            // The end of the input is not the end of the program.
            never = async {
                feed(&mut from_host, async move |bytes| input.write_all(bytes).await).await;
                std::future::pending().await
            } => never,
        };
        self.0.borrow_mut().remove(&id);
        relayed
    }

    pub(crate) fn signal(&self, id: Id, signal: i32) {
        if let (Some(handle), Some(signal)) = (self.0.borrow().get(&id), Signal::from_named_raw(signal)) {
            let _ = rustix::process::kill_process_group(handle.pid, signal);
        }
    }

    pub(crate) fn hang_up(&self, id: Id, channel: Channel) {
        if let Some(handle) = self.0.borrow().get(&id) {
            let _ = handle.hang_ups.send(channel);
        }
    }

    pub(crate) fn resize(&self, id: Id, size: TerminalSize) {
        if let Some(Handle { terminal: Some(terminal), .. }) = self.0.borrow().get(&id) {
            let _ = set_size(terminal, size);
        }
    }
}

pub(crate) fn start(request: &Command, processes: &Processes) -> io::Result<Started> {
    let mut program = processes.program(&request.arguments);
    request.variables.iter().for_each(|(name, value)| program.set(name, value));
    if !request.shims.is_empty() {
        let folders: Vec<_> = request.shims.iter().cloned().chain(processes.variable("PATH")).collect();
        program.set("PATH", folders.join(":".as_ref()));
    }
    if let Some(directory) = request.directory.as_ref().map(Path::new).filter(|directory| directory.is_dir())
    {
        program.move_to(directory);
    }
    let (errors, errors_writer) = output_pipe()?;
    program.errors = Some(errors_writer);

    let Some(terminal) = request.terminal else {
        let ((reader, input), (output, writer)) = (input_pipe()?, output_pipe()?);
        (program.input, program.output) = (Some(reader), Some(writer));
        return Ok(Started { child: processes.spawn(program)?, input, output, errors, terminal: None });
    };
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let controller = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&controller)?;
    let device = rustix::pty::ioctl_tiocgptpeer(&controller, flags)?;
    set_size(&controller, terminal.size)?;
    rustix::io::ioctl_fionbio(&controller, true)?;
    if terminal.takes_errors {
        program.errors = Some(device.try_clone()?);
    }
    (program.input, program.output, program.has_terminal) = (Some(device.try_clone()?), Some(device), true);
    Ok(Started {
        input: pipe::Sender::from_owned_fd_unchecked(controller.try_clone()?)?,
        output: pipe::Receiver::from_owned_fd_unchecked(controller.try_clone()?)?,
        child: processes.spawn(program)?,
        errors,
        terminal: Some(controller),
    })
}

fn set_size(terminal: &OwnedFd, size: TerminalSize) -> rustix::io::Result<()> {
    rustix::termios::tcsetwinsize(
        terminal,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    )
}

/// The status and the words with which a shell would fail.
pub(crate) fn refusal(command: &Command, error: &io::Error) -> (u8, String) {
    let program = command.arguments.first().map(|program| program.to_string_lossy()).unwrap_or_default();
    match error.kind() {
        io::ErrorKind::NotFound => (127, format!("{program}: command not found in the sandbox")),
        _ => (126, format!("{program}: {error}")),
    }
}

async fn complain(message: &str, host: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    frame::send_data(host, Channel::Errors, format!("steading: {message}\n").as_bytes()).await
}

/// Until the host has no more, or the program takes no more.
pub(crate) async fn feed(
    host: &mut (impl AsyncRead + Unpin),
    mut input: impl AsyncFnMut(&[u8]) -> io::Result<()>,
) {
    let mut buffer = vec![0; INPUT_BYTES];
    while let Ok(length @ 1..) = host.read(&mut buffer).await
        && input(&buffer[..length]).await.is_ok()
    {
        buffer.resize(buffer.len().max(2 * length).min(CHUNK_BYTES), 0);
    }
}

/// One of a program's outputs, until it closes.
struct Source {
    pipe: Option<pipe::Receiver>,
    buffer: Vec<u8>,
}

impl Source {
    /// Never finishes once the pipe has closed.
    async fn read(&mut self) -> &[u8] {
        self.buffer.clear();
        // A terminal reports its end as an error.
        if let Some(pipe) = &mut self.pipe
            && let Ok(1..) = pipe.read_buf(&mut self.buffer).await
        {
            return &self.buffer;
        }
        self.pipe = None;
        std::future::pending().await
    }
}

async fn relay(
    child: Child,
    output: pipe::Receiver,
    errors: pipe::Receiver,
    mut hung_up: mpsc::UnboundedReceiver<Channel>,
    host: &mut (impl AsyncWrite + Unpin),
    processes: &Processes,
) -> io::Result<()> {
    let [mut output, mut errors] =
        [output, errors].map(|pipe| Source { pipe: Some(pipe), buffer: Vec::with_capacity(CHUNK_BYTES) });
    let mut exit = std::pin::pin!(child.wait());
    let ending = loop {
        let (channel, bytes) = tokio::select! {
            ending = &mut exit => break ending,
            bytes = output.read() => (Channel::Output, bytes),
            bytes = errors.read() => (Channel::Errors, bytes),
            Some(channel) = hung_up.recv() => {
                match channel {
                    Channel::Output => output.pipe = None,
                    Channel::Errors => errors.pipe = None,
                }
                continue;
            }
        };
        processes.flush_before_output().await;
        frame::send_data(host, channel, bytes).await?;
    };
    if !processes.arrival.is_untouched() {
        processes.flush().await;
    }

    // A child may hold these open for ever, so take only what is there now.
    for (channel, Source { pipe, mut buffer }) in [(Channel::Output, output), (Channel::Errors, errors)] {
        let mut taken = 0;
        buffer.clear();
        while taken < LEFTOVER_BYTES
            && let Some(pipe) = &pipe
            && let Ok((bytes @ [_, ..], _)) = rustix::io::read(pipe, buffer.spare_capacity_mut())
        {
            frame::send_data(host, channel, bytes).await?;
            taken += bytes.len();
        }
    }
    if let Some(limit) = ending.limit {
        complain(&limit, host).await?;
    }
    frame::send(host, &ending.exit).await
}
