//! The first process of a sandbox. It serves the link: programs, terminals, the built-in agent and
//! checkpoints. It holds no key, and exits when the link closes.

mod commits;
mod exec;
mod files;
mod furnishing;
mod machine;
mod network;
mod processes;
mod seccomp;
mod ssh;
mod survey;
mod task;
mod watchdog;

use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use rustix::process::DumpableBehavior;
use tokio::io::{AsyncRead, AsyncWrite};
use wire::link::{Link, Side, Stream};
use wire::machine::{INIT_COMMAND, MODPROBE_COMMAND, REHEARSE};
use wire::{Ack, Open, Setup, frame};

use crate::exec::Programs;
use crate::furnishing::Furnishing;
use crate::processes::Processes;

struct Guest {
    processes: Rc<Processes>,
    programs: Programs,
    proxy: SocketAddr,
    /// The files that were added to the image.
    furnished: Vec<PathBuf>,
}

/// Serves the link on standard input, unless `arguments` name another job.
pub fn main(arguments: &[String]) -> Result<()> {
    // Commands run as the same user. This keeps them from tracing us or borrowing our descriptors.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    match arguments.split_first().map(|(job, rest)| (job.as_str(), rest)) {
        Some((ssh::COMMAND, rest)) => return ssh::main(rest),
        Some((MODPROBE_COMMAND, rest)) => return machine::modules::modprobe(rest),
        Some((INIT_COMMAND, [transport, rest @ ..])) => return machine::main(transport, rest == [REHEARSE]),
        _ => {}
    }
    let link = UnixStream::from(rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3)?);
    rustix::stdio::dup2_stdin(fs_err::File::open("/dev/null")?.file())?;
    link.set_nonblocking(true).context("the guest's input is not a link")?;
    on_runtime(async { serve(tokio::net::UnixStream::from_std(link)?, None).await.map(drop) })
}

fn on_runtime(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let done = tokio::task::LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    done
}

/// Returns once the link has closed, with whether the host ever set the guest up. A machine has
/// `furnished` its image while it booted.
async fn serve(
    transport: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    furnished: Option<Furnishing>,
) -> Result<bool> {
    let (link, mut incoming) = match Link::connect(transport, Side::Guest).await {
        Err(wire::link::HandshakeError::Closed(_)) => return Ok(false),
        connected => connected?,
    };
    let Some(mut first) = incoming.next().await else { return Ok(false) };
    let Open::Setup(setup) = frame::receive(&mut first).await? else { bail!("the host sent no set-up") };
    let (guest, warnings) = set_up(link, setup, furnished).await?;
    frame::send(&mut first, &warnings).await?;

    let guest = Rc::new(guest);
    while let Some(stream) = incoming.next().await {
        // A stream that fails is dropped, which tells the host.
        tokio::task::spawn_local(answer(stream, guest.clone()));
    }
    guest.processes.end_all().await;
    Ok(true)
}

async fn set_up(link: Link, mut setup: Setup, furnished: Option<Furnishing>) -> Result<(Guest, Vec<String>)> {
    match &setup.machine {
        Some(machine) => machine::become_own(machine)?,
        None if setup.confinement.is_some() => {
            seccomp::install(setup.image.is_some()).context("could not install the system call filter")?
        }
        None => {}
    }
    let mut furnishing = Furnishing::default();
    if let Some(image) = &setup.image {
        furnishing = furnished.unwrap_or_else(Furnishing::common);
        furnishing.add(image);
    }
    let (proxy, mut warnings) = network::start(link, &mut setup).await?;
    warnings.extend(furnishing.warning);
    let processes = Processes::start(setup)?;
    Ok((Guest { processes, programs: Programs::default(), proxy, furnished: furnishing.written }, warnings))
}

async fn answer(mut stream: Stream, guest: Rc<Guest>) -> Result<()> {
    let Guest { processes, programs, proxy, furnished } = &*guest;
    match frame::receive(&mut stream).await? {
        Open::Setup(_) => bail!("the guest is already set up"),
        Open::Exec(command) => programs.run(command, stream, processes).await?,
        Open::Signal { process, signal } => programs.signal(process, signal),
        Open::HangUp { process, channel } => programs.hang_up(process, channel),
        Open::Resize { process, size } => programs.resize(process, size),
        Open::Agent(task) => task::run(task, stream, processes.clone(), *proxy).await?,
        Open::Quiesce => {
            processes.end_all().await;
            processes.flush().await;
            frame::send(&mut stream, &Ack::Ok(())).await?;
        }
        Open::Checkpoint(request) => survey::run(request, stream, processes).await?,
        Open::Deliver(delivery) => files::take_delivery(delivery, stream, processes).await?,
        Open::Stamps { root, files, repositories } => {
            frame::send(&mut stream, &files::stamps(Path::new(&root), &files, &repositories)).await?
        }
        Open::Export => files::export(stream, furnished.clone()).await?,
    }
    Ok(())
}
