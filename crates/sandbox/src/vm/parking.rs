//! A Firecracker machine that can be put on the disk, with its memory, and taken up again. Its link is on a
//! lifeline, so whatever uses that only sees a pause.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use wire::lifeline::Lifeline;
use wire::link::{Link, Side};

use super::firecracker::{self, BOOT_TIMEOUT, Sockets};
use super::snapshot::Snapshot;
use super::{Monitor, Plan, Started};
use crate::Spec;

pub(crate) struct Parking {
    spec: Spec,
    number: u64,
    lifeline: Arc<Mutex<Lifeline>>,
    /// `None` while it is parked.
    running: Option<(Sockets, JoinSet<()>)>,
}

/// With its processes, if it was parked and can still be restored. Otherwise it boots from its disk.
pub(super) async fn start(plan: &Plan<'_>) -> Result<Started> {
    if is_parked(&plan.vm.disk)
        && let Ok(started) = begin(plan).await
    {
        return Ok(started);
    }
    begin(plan).await
}

async fn begin(plan: &Plan<'_>) -> Result<Started> {
    let (lifeline, end) = Lifeline::new();
    let (number, lifeline) = (fastrand::u64(1..), Arc::new(lifeline.into()));
    let mut parking = Parking { spec: plan.spec.clone(), number, lifeline, running: None };
    let mut monitor = parking.run().await?;
    let link = monitor.attend(BOOT_TIMEOUT, async { Ok(Link::connect(end, Side::Host).await?) }).await?;
    monitor.parking = Some(Box::new(parking));
    Ok((monitor, link))
}

/// Whether the machine with this disk has its memory saved.
pub fn is_parked(disk: &Path) -> bool {
    parked_mark(disk).exists()
}

/// Beside the disk, so that they are copied and removed together.
pub fn memory_folder(disk: &Path) -> PathBuf {
    disk.with_file_name("memory")
}

/// It exists only while the memory fits the disk, and says what size of machine that is for.
fn parked_mark(disk: &Path) -> PathBuf {
    memory_folder(disk).join("parked")
}

impl Plan<'_> {
    fn shape(&self) -> String {
        format!("{} {} {} {}", self.image.id, self.vm.cpus, self.memory_mib(), self.vm.disk_bytes)
    }
}

impl Parking {
    async fn run(&mut self) -> Result<Monitor> {
        let plan = Plan::of(&self.spec)?;
        let (files, mark) = (Snapshot::at(memory_folder(&plan.vm.disk)), parked_mark(&plan.vm.disk));
        let is_parked = std::fs::read_to_string(&mark).is_ok_and(|shape| shape == plan.shape());
        fs_err::create_dir_all(memory_folder(&plan.vm.disk))?;
        if std::fs::remove_file(mark).is_ok() {
            fs_err::File::open(memory_folder(&plan.vm.disk))?.sync_all()?;
        }
        let (mut monitor, sockets, _initramfs) = if is_parked {
            let (monitor, sockets) = firecracker::wake(&plan, &files).await?;
            (monitor, sockets, None)
        } else {
            let (monitor, sockets, initramfs) = firecracker::boot(&plan, &plan.vm.disk, Some(&files))?;
            (monitor, sockets, Some(initramfs))
        };
        let connection = monitor.attend(BOOT_TIMEOUT, sockets.dial(self.number)).await?;
        let (mut carrier, lifeline) = (JoinSet::new(), self.lifeline.clone());
        carrier.spawn(async move { drop(lifeline.lock().await.carry(connection).await) });
        self.running = Some((sockets, carrier));
        Ok(monitor)
    }
}

impl Monitor {
    pub(crate) fn is_parked(&self) -> bool {
        self.parking.as_ref().is_some_and(|parking| parking.running.is_none())
    }

    /// The VMM has ended afterwards, even if this fails.
    pub(crate) async fn park(&mut self) -> Result<()> {
        let (sockets, mut carrier) = self
            .parking
            .as_mut()
            .and_then(|parking| parking.running.take())
            .context("it cannot be parked")?;
        carrier.shutdown().await;
        firecracker::save(self, &sockets).await?;
        let plan = Plan::of(&self.parking.as_ref().context("it cannot be parked")?.spec)?;
        fs_err::File::open(&plan.vm.disk)?.sync_data()?;
        Ok(fs_err::write(parked_mark(&plan.vm.disk), plan.shape())?)
    }

    pub(crate) async fn wake(&mut self) -> Result<wire::machine::Machine> {
        let mut parking = self.parking.take().context("it is not parked")?;
        anyhow::ensure!(is_parked(&Plan::of(&parking.spec)?.vm.disk), "its memory was not saved");
        *self = parking.run().await?;
        super::identity(&self.parking.insert(parking).spec)
    }
}
