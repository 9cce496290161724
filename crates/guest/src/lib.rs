//! The first process of a sandbox. It serves the link: programs, terminals, the built-in agent and
//! checkpoints. It holds no key, and exits when the link closes.

mod commits;
mod exec;
mod network;
mod processes;
mod seccomp;
mod ssh;
mod survey;
mod task;
mod watchdog;

use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use rustix::process::DumpableBehavior;
use wire::link::{Link, Side, Stream};
use wire::{Ack, Open, frame};

use crate::exec::Programs;
use crate::processes::Processes;

/// Serves the link on standard input, unless `arguments` name the helper that git runs.
pub fn main(arguments: &[String]) -> Result<()> {
    if let Some((_, rest)) = arguments.split_first().filter(|(first, _)| *first == ssh::COMMAND) {
        return ssh::main(rest);
    }
    // Commands run as the same user. This keeps them from tracing us or borrowing our descriptors.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let link = UnixStream::from(rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3)?);
    rustix::stdio::dup2_stdin(fs_err::File::open("/dev/null")?.file())?;
    link.set_nonblocking(true).context("the guest's input is not a link")?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = tokio::task::LocalSet::new().block_on(&runtime, serve(link));
    runtime.shutdown_background();
    served
}

async fn serve(link: UnixStream) -> Result<()> {
    let (link, mut incoming) = Link::connect(tokio::net::UnixStream::from_std(link)?, Side::Guest).await?;
    let Some(mut first) = incoming.next().await else { return Ok(()) };
    let Open::Setup(mut setup) = frame::receive(&mut first).await? else { bail!("the host sent no set-up") };
    if setup.confinement.is_some() {
        seccomp::install().context("could not install the system call filter")?;
    }
    let (proxy, warnings) = network::start(link, &mut setup).await?;
    let processes = Processes::start(setup)?;
    frame::send(&mut first, &warnings).await?;

    let programs = Rc::new(Programs::default());
    while let Some(stream) = incoming.next().await {
        // A stream that fails is dropped, which tells the host.
        tokio::task::spawn_local(answer(stream, processes.clone(), programs.clone(), proxy));
    }
    processes.end_all().await;
    Ok(())
}

async fn answer(
    mut stream: Stream,
    processes: Rc<Processes>,
    programs: Rc<Programs>,
    proxy: SocketAddr,
) -> Result<()> {
    match frame::receive(&mut stream).await? {
        Open::Setup(_) => bail!("the guest is already set up"),
        Open::Exec(command) => programs.run(command, stream, &processes).await?,
        Open::Signal { process, signal } => programs.signal(process, signal),
        Open::HangUp { process, channel } => programs.hang_up(process, channel),
        Open::Resize { process, size } => programs.resize(process, size),
        Open::Agent(task) => task::run(task, stream, processes, proxy).await?,
        Open::Quiesce => {
            processes.end_all().await;
            frame::send(&mut stream, &Ack::Ok(())).await?;
        }
        Open::Checkpoint(request) => survey::run(request, stream, &processes).await?,
    }
    Ok(())
}
