//! The guest in a Kubernetes pod. It leaves the pod's network for one with only loopback, so that the link is
//! the only door whether or not the cluster enforces a NetworkPolicy.

use std::ffi::OsString;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::mount::MountFlags;
use rustix::thread::{CapabilitySet, UnshareFlags};
use wire::Setup;
use wire::machine::{DISK, NO_LIFELINE};
use wire::pod::Volume;
use wire::system::IMAGE_HOME;

use crate::Groundwork;
use crate::dial::pass;
use crate::door::Door;
use crate::furnishing::Furnishing;
use crate::machine::back_with_disk;

const DOOR: &str = "steading";
/// For the other container to start, and for a caller to name its lifeline.
const DOOR_TIMEOUT: Duration = Duration::from_secs(5);
const HOLD_TIMEOUT: Duration = Duration::from_secs(60);
const DOOR_POLL: Duration = Duration::from_millis(5);
/// All that a command keeps of being root, and only over what is the sandbox's own.
const KEPT: CapabilitySet =
    CapabilitySet::DAC_OVERRIDE.union(CapabilitySet::FOWNER).union(CapabilitySet::NET_BIND_SERVICE);

pub(crate) fn main(patience_seconds: &str) -> Result<()> {
    ensure!(rustix::process::getpid().is_init(), "this is only for the first process of a container");
    let door = Door::Socket(UnixListener::bind_addr(&SocketAddr::from_abstract_name(DOOR)?)?);
    withdraw().context("could not close the pod's network")?;
    let patience = Duration::from_secs(patience_seconds.parse()?);
    let groundwork = Groundwork { furnishing: Some(Furnishing::common()), network: None };
    crate::on_runtime(door.serve_lifelines(None, groundwork, Some(patience)))
}

fn withdraw() -> Result<()> {
    let root = vfork::Identity::of(0, 0);
    let namespaces =
        UnshareFlags::NEWUSER | UnshareFlags::NEWNET | UnshareFlags::NEWNS | UnshareFlags::NEWUTS;
    // SAFETY: no table of descriptors is unshared, and there is no other thread yet.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }.context("the node refused a user namespace")?;
    root.assume().context("could not become root in the user namespace")?;
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    wire::network::raise_loopback(std::net::UdpSocket::bind("0.0.0.0:0")?.as_fd())?;
    rustix::system::sethostname(wire::network::HOST_NAME.as_bytes())?;
    for capability in
        (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)).filter(|one| !KEPT.contains(*one))
    {
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            Ok(()) | Err(rustix::io::Errno::INVAL) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Mounts the volume's folders, and lays the host's variables over the image's.
pub(crate) fn set_up(volume: &Volume, setup: &mut Setup) -> Result<()> {
    let home = Path::new(DISK).join(wire::system::flat_name(IMAGE_HOME.as_ref()));
    if volume.has_home && !home.exists() {
        let draft = home.with_extension("new");
        fs_err::create_dir_all(&draft)?;
        // What it cannot read, no command could.
        std::process::Command::new("cp").args(["-a", &format!("{IMAGE_HOME}/.")]).arg(&draft).output()?;
        fs_err::rename(draft, home)?;
    }
    let own = volume.has_home.then_some(IMAGE_HOME).into_iter().chain(["/output"]).map(Path::new);
    own.chain(volume.folders.iter().map(Path::new)).try_for_each(back_with_disk)?;
    // There, what is read-only could be written.
    rustix::mount::mount("tmpfs", DISK, "tmpfs", MountFlags::RDONLY, None)?;
    fs_err::create_dir_all("/tmp")?;
    add_variables(setup);
    Ok(())
}

pub(crate) fn add_variables(setup: &mut Setup) {
    let is_cluster_s =
        |name: &OsString| name.as_encoded_bytes().starts_with(b"KUBERNETES_") || name == "HOSTNAME";
    let own = std::env::vars_os().filter(|(name, _)| !is_cluster_s(name));
    let usual = [("LANG".into(), "C.UTF-8".into())].into_iter();
    let all: std::collections::BTreeMap<_, _> = usual.chain(own).chain(setup.environment.drain(..)).collect();
    setup.environment.extend(all);
}

/// `None` for a caller that is not the host.
pub(crate) fn accept(listener: &UnixListener) -> Result<Option<(u64, OwnedFd)>> {
    let (mut link, mut number) = (listener.accept()?.0, [0; 8]);
    link.set_read_timeout(Some(DOOR_TIMEOUT))?;
    if link.read_exact(&mut number).is_err() {
        return Ok(None);
    }
    if u64::from_be_bytes(number) == NO_LIFELINE {
        // It closes when we end, which is all that the holder waits for.
        std::mem::forget(link);
        return Ok(None);
    }
    link.set_nonblocking(true)?;
    Ok(Some((u64::from_be_bytes(number), link.into())))
}

pub(crate) fn relay() -> Result<()> {
    let (connection, mut output) =
        (connect(DOOR_TIMEOUT)?, std::fs::File::from(rustix::io::dup(io::stdout())?));
    let mut upload = connection.try_clone()?;
    std::thread::spawn(move || {
        let _ = pass(&mut BufReader::with_capacity(wire::limits::CHUNK_BYTES, io::stdin()), &mut upload);
        upload.shutdown(std::net::Shutdown::Both)
    });
    Ok(pass(&mut BufReader::with_capacity(wire::limits::CHUNK_BYTES, connection), &mut output)?)
}

pub(crate) fn hold() -> Result<()> {
    let mut connection = connect(HOLD_TIMEOUT)?;
    connection.write_all(&NO_LIFELINE.to_be_bytes())?;
    Ok(connection.read(&mut [0]).map(drop)?)
}

fn connect(patience: Duration) -> Result<UnixStream> {
    let (address, began) = (SocketAddr::from_abstract_name(DOOR)?, Instant::now());
    loop {
        match UnixStream::connect_addr(&address) {
            Err(_) if began.elapsed() < patience => std::thread::sleep(DOOR_POLL),
            connected => return connected.context("the sandbox does not answer"),
        }
    }
}
