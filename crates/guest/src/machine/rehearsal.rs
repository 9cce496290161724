//! Does once what every clone of a snapshot is about to do. They then find it cached and mapped, and share it.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use rustix::mount::UnmountFlags;
use tokio::io::{AsyncReadExt, DuplexStream};
use tokio::task::LocalSet;
use wire::link::{Link, Side};
use wire::machine::{DISK, Delivery, Machine};
use wire::process::Command;
use wire::{Ack, Confinement, ImageSetup, Open, Setup, frame, limits};

use crate::Groundwork;
use crate::furnishing::Furnishing;

/// In the usual places of projects, which the layer over the image then has already.
const STAGES: [&str; 3] = ["/home/rehearsal-1", "/tmp/rehearsal-2", "/var/tmp/rehearsal-3"];
const SCRIPT: &str = "for program in bash git ls; do $program --version; done";

/// It plays the host to a guest of its own, of which no task, port or file is left afterwards.
pub(super) async fn run() -> Result<()> {
    let stages: Vec<_> =
        STAGES.map(Path::new).into_iter().filter(|stage| stage.parent().is_some_and(Path::is_dir)).collect();
    let ((near, far), mut guest) = (tokio::io::duplex(limits::CHUNK_BYTES), None);
    let groundwork = Groundwork { furnishing: Some(Furnishing::default()), network: None };
    let both = async { tokio::join!(play(near, &stages), crate::serve(far, groundwork, &mut guest)) };
    let (played, served) = LocalSet::new().run_until(both).await;
    for stage in stages {
        rustix::mount::unmount(stage, UnmountFlags::empty())?;
        fs_err::remove_dir(stage)?;
        fs_err::remove_dir_all(super::root::place_on_disk(stage))?;
    }
    rustix::fs::syncfs(fs_err::File::open(DISK)?.file())?;
    served.and(played)
}

async fn play(transport: DuplexStream, stages: &[&Path]) -> Result<()> {
    let (stage, folders) =
        (stages.first().context("there is no /tmp")?, stages.iter().map(Into::into).collect());
    let (link, _incoming) = Link::connect(transport, Side::Host).await?;
    let setup = Setup {
        environment: vec![("LANG".into(), "C.UTF-8".into())],
        directory: stage.into(),
        confinement: Some(Confinement { memory_bytes: u64::MAX, processes: u64::MAX }),
        forwarded: Vec::new(),
        proxy_port: None,
        guest: Vec::new(),
        image: Some(ImageSetup { bundle: String::new(), defaults: Vec::new() }),
        machine: Some(Machine { time: SystemTime::now(), seed: [0; 32], folders }),
        pod: None,
        executables: None,
    };
    frame::receive::<Vec<String>>(&mut link.request(&Open::Setup(setup)).await?).await?;

    let mut stream = link.request(&Open::Deliver(Delivery { read_only: Vec::new() })).await?;
    let (prop, place) = (Path::new("/etc/hosts"), stage.join("folder/file"));
    tree::send(&mut stream, move |packer| packer.add(prop, &place, &|_, _| true)).await?;
    frame::receive::<Ack>(&mut stream).await?.map_err(anyhow::Error::msg)?;

    let command = Command { arguments: ["sh", "-c", SCRIPT].map(Into::into).into(), ..Command::default() };
    link.request(&Open::Exec(command)).await?.read_to_end(&mut Vec::new()).await?;
    Ok(())
}
