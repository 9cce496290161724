//! The first process of a sandbox. It serves the link: programs, terminals, the built-in agent and
//! checkpoints. It holds no key, and exits when the link closes.

mod arrival;
mod commits;
mod dial;
mod door;
mod duplex;
mod exec;
mod executables;
mod files;
mod furnishing;
mod jobs;
mod machine;
mod network;
mod pod;
mod processes;
mod program;
mod seccomp;
mod sftp;
mod ssh;
mod stamps;
mod survey;
mod task;
mod update;
mod watchdog;

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use rustix::process::DumpableBehavior;
use wire::link::{Carrier, Link, Side, Stream};
use wire::machine::{INIT_COMMAND, MODPROBE_COMMAND};
use wire::process::{Census, SFTP_COMMAND};
use wire::{Ack, Open, Setup, frame};

use crate::exec::Programs;
use crate::furnishing::Furnishing;
use crate::jobs::Jobs;
use crate::network::Network;
use crate::processes::Processes;

struct Guest {
    processes: Rc<Processes>,
    programs: Programs,
    jobs: Jobs,
    network: Rc<Network>,
    /// The files that were added to the image.
    furnished: Vec<PathBuf>,
}

/// What has been done before any host was there, and so can be part of a snapshot.
#[derive(Clone, Default)]
struct Groundwork {
    furnishing: Option<Furnishing>,
    network: Option<Rc<Network>>,
}

/// Serves the link on standard input, unless `arguments` name another job.
pub fn main(arguments: &[String]) -> Result<()> {
    if arguments == [SFTP_COMMAND] {
        return on_runtime(sftp::serve());
    }
    // It could not write its own map of users afterwards.
    if let [job, patience] = arguments
        && job == wire::pod::SANDBOX_COMMAND
    {
        return pod::main(patience);
    }
    // Commands run as the same user. This keeps them from tracing us or borrowing our descriptors.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    match arguments.split_first().map(|(job, rest)| (job.as_str(), rest)) {
        Some((wire::process::DIAL_COMMAND, [port])) => return dial::main(port),
        Some((wire::pod::DOOR_COMMAND, [])) => return pod::relay(),
        Some((wire::pod::HOLD_COMMAND, [])) => return pod::hold(),
        Some((ssh::COMMAND, rest)) => return ssh::main(rest),
        Some((MODPROBE_COMMAND, rest)) => return machine::modules::modprobe(rest),
        Some((INIT_COMMAND, [transport, rest @ ..])) => return machine::main(transport, rest),
        _ => {}
    }
    let link = UnixStream::from(rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3)?);
    rustix::stdio::dup2_stdin(fs_err::File::open("/dev/null")?.file())?;
    link.set_nonblocking(true).context("the guest's input is not a link")?;
    on_runtime(async {
        serve(tokio::net::UnixStream::from_std(link)?, Groundwork::default(), &mut None).await
    })
}

fn on_runtime(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let done = tokio::task::LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    done
}

/// Returns once the link has closed. A machine may have a `guest` from an earlier link.
async fn serve(transport: impl Carrier, groundwork: Groundwork, guest: &mut Option<Rc<Guest>>) -> Result<()> {
    let (link, mut incoming) = match Link::connect(transport, Side::Guest).await {
        Err(wire::link::HandshakeError::Closed(_)) => return Ok(()),
        connected => connected?,
    };
    let Some(mut first) = incoming.next().await else { return Ok(()) };
    let Open::Setup(setup) = frame::receive(&mut first).await? else { bail!("the host sent no set-up") };
    let (ready, warnings) = match guest.take() {
        Some(earlier) => renew(&earlier, link, setup).map(|warnings| (earlier, warnings))?,
        None => set_up(link, setup, groundwork).await?,
    };
    let guest = guest.insert(ready);
    frame::send(&mut first, &warnings).await?;

    while let Some(stream) = incoming.next().await {
        // A stream that fails is dropped, which tells the host.
        tokio::task::spawn_local(answer(stream, guest.clone()));
    }
    guest.processes.end_all().await;
    Ok(())
}

/// The programs that run already keep the placeholders that they have, which are now worth nothing.
fn renew(guest: &Guest, link: Link, mut setup: Setup) -> Result<Vec<String>> {
    setup.machine.as_ref().map_or(Ok(()), machine::become_own)?;
    let mut furnishing = Furnishing::default();
    setup.image.iter().for_each(|image| furnishing.add(image));
    if setup.pod.is_some() {
        pod::add_variables(&mut setup);
    }
    guest.network.lead_to(link, &setup);
    network::add_variables(&mut setup, guest.network.proxy);
    guest.processes.environment.replace(setup.environment);
    Ok(furnishing.warning.into_iter().collect())
}

async fn set_up(link: Link, mut setup: Setup, groundwork: Groundwork) -> Result<(Rc<Guest>, Vec<String>)> {
    if let Some(volume) = setup.pod.clone() {
        pod::set_up(&volume, &mut setup)?;
    }
    match &setup.machine {
        Some(machine) => machine::become_own(machine).and_then(|()| machine::add_folders(machine))?,
        None if setup.confinement.is_some() => {
            seccomp::install(&setup).context("could not install the system call filter")?
        }
        None => {}
    }
    let mut furnishing = Furnishing::default();
    if let Some(image) = &setup.image {
        furnishing = groundwork.furnishing.unwrap_or_else(Furnishing::common);
        furnishing.add(image);
    }
    let network = match groundwork.network {
        Some(network) => network,
        None => network::start(setup.proxy_port, setup.confinement.is_some()).await?,
    };
    network.lead_to(link, &setup);
    network::add_variables(&mut setup, network.proxy);
    let mut warnings: Vec<_> = network.warning.get().cloned().into_iter().chain(furnishing.warning).collect();
    warnings.extend(executables::limit(&setup)?);
    let processes = Processes::start(setup)?;
    let (programs, jobs) = Default::default();
    Ok((Rc::new(Guest { processes, programs, jobs, network, furnished: furnishing.written }), warnings))
}

async fn answer(mut stream: Stream, guest: Rc<Guest>) -> Result<()> {
    let Guest { processes, programs, jobs, network, furnished } = &*guest;
    match frame::receive(&mut stream).await? {
        Open::Setup(_) => bail!("the guest is already set up"),
        Open::Exec(command) => {
            let ran = programs.run(command, stream, processes).await;
            processes.arrival.hurry();
            ran?
        }
        Open::Signal { process, signal } => programs.signal(process, signal),
        Open::HangUp { process, channel } => programs.hang_up(process, channel),
        Open::Resize { process, size } => {
            jobs.resize(process, size);
            programs.resize(process, size);
        }
        Open::Detach(command) => frame::send(&mut stream, &jobs.start(command, guest.clone())).await?,
        Open::Watch { process, from } => jobs.watch(process, from, stream).await?,
        Open::Census => {
            let (programs, ticks) = watchdog::activity();
            frame::send(&mut stream, &Census { jobs: jobs.list(), programs, ticks }).await?
        }
        Open::Flush => {
            processes.flush().await;
            frame::send(&mut stream, &Ack::Ok(())).await?;
        }
        Open::Wake(machine) => {
            let woken: Ack = machine::become_own(&machine).map_err(|error| format!("{error:#}"));
            frame::send(&mut stream, &woken).await?
        }
        Open::Connect(listener) => network::connect(listener, stream).await?,
        Open::Door => network::keep_door(stream).await?,
        Open::Update { root } => update::run(Path::new(&root), stream, processes).await?,
        Open::Put { place, name } => files::put(processes.path(&place), name, stream, processes).await?,
        Open::Take(source) => {
            let source = processes.path(&source);
            tree::send(&mut stream, move |packer| tree::pack_copy(packer, &source)).await?
        }
        Open::Agent(task) => task::run(task, stream, processes.clone(), network.proxy).await?,
        Open::Quiesce => {
            processes.end_all().await;
            processes.flush().await;
            frame::send(&mut stream, &Ack::Ok(())).await?;
        }
        Open::Checkpoint(request) => survey::run(request, stream, processes).await?,
        Open::Deliver(delivery) => files::take_delivery(delivery, stream, processes).await?,
        Open::Export => files::export(stream, furnished.clone()).await?,
    }
    Ok(())
}
