//! The guest as the first process of a virtual machine. No image needs an init system of its own.

pub(crate) mod modules;
mod rehearsal;
mod root;
pub(crate) mod upkeep;

use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit};
use rustix::system::RebootCommand;
use rustix::time::{ClockId, Timespec};
use wire::machine::{BOOTED, Machine, NO_LIFELINE, ON_IMAGE, REHEARSE};

pub(crate) use self::root::{back_with_disk, make_read_only};
use crate::Groundwork;
use crate::door::Door;
use crate::duplex::Duplex;
use crate::furnishing::Furnishing;

/// From linux/random.h.
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
const OPEN_FILES: Rlimit = Rlimit { current: Some(65_536), maximum: Some(1 << 20) };

pub(crate) fn main(transport: &str, more: &[String]) -> Result<()> {
    ensure!(rustix::process::getpid().is_init(), "this is only for the first process of a virtual machine");
    if let Err(error) = run(transport, more) {
        eprintln!("steading: {error:#}");
    }
    // Merely exiting would bury that line under a kernel panic.
    let _ = rustix::termios::tcdrain(std::io::stderr());
    Ok(rustix::system::reboot(RebootCommand::Restart)?)
}

fn run(transport: &str, more: &[String]) -> Result<()> {
    println!("{BOOTED} {}", rustix::system::uname().release().to_string_lossy());
    root::enter(more.get(1).filter(|_| more[0] == ON_IMAGE))?;
    wire::network::raise_loopback(std::net::UdpSocket::bind("0.0.0.0:0")?.as_fd())
        .context("could not bring up the loopback device")?;
    rustix::system::sethostname(wire::network::HOST_NAME.as_bytes())?;
    rustix::process::setrlimit(Resource::Nofile, OPEN_FILES)?;
    // Commands are root here. Without this capability they can neither trace the guest nor borrow its link.
    rustix::thread::remove_capability_from_bounding_set(rustix::thread::CapabilitySet::SYS_PTRACE)?;
    let furnishing = Some(Furnishing::common());
    let door = Door::new(transport)?;
    crate::on_runtime(async {
        if more == [REHEARSE]
            && let Err(error) = rehearsal::serve(&door).await
        {
            eprintln!("steading: clones of this image will be slower to start: {error:#}");
        }
        let network = Some(crate::network::start(None, true).await?);
        let (groundwork, mut guest) = (Groundwork { furnishing, network }, None);
        // A link that closes before any set-up was the host's look before it took a snapshot.
        while guest.is_none() {
            match door.open()? {
                (NO_LIFELINE, link) => {
                    crate::serve(Duplex::new(link)?, groundwork.clone(), &mut guest).await?
                }
                first => return door.serve_lifelines(Some(first), groundwork, None).await,
            }
        }
        Ok(())
    })
}

/// For a machine that may have stood still, or be one of many.
pub(crate) fn become_own(machine: &Machine) -> Result<()> {
    let time = Timespec::try_from(machine.time.duration_since(UNIX_EPOCH)?)?;
    rustix::time::clock_settime(ClockId::Realtime, time).context("could not set the clock")?;
    let mut random = fs_err::OpenOptions::new().write(true).open("/dev/urandom")?;
    random.write_all(&machine.seed)?;
    // SAFETY: this request takes no argument.
    let reseeded = unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) };
    ensure!(reseeded == 0, "could not reseed the random numbers");
    Ok(())
}

pub(crate) fn add_folders(machine: &Machine) -> Result<()> {
    machine.folders.iter().try_for_each(|folder| root::back_with_disk(Path::new(folder)))
}
