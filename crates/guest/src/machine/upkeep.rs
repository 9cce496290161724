//! Looks after a virtual machine's disk and memory. What is only in its memory dies with the VMM, so files
//! are flushed before the host hears of them, and often in between.

use std::cell::Cell;
use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wire::machine::DISK;

use crate::arrival::Arrival;

const FLUSH_PERIOD: Duration = Duration::from_millis(200);
/// Flushing takes at most one part in this many of the time, once it has used up its head start.
const DUTY: u32 = 10;
const HEAD_START: Duration = Duration::from_secs(10);
/// Output waits no longer for a flush.
const OUTPUT_DELAY: Duration = Duration::from_millis(500);
/// Its driver begins by going through all free memory, which would slow a start.
const BALLOON_DELAY: Duration = Duration::from_secs(5);
const IDLE_PERIOD: Duration = Duration::from_secs(30);
/// A machine with fewer page faults and disk transfers than this in a period is idle.
const IDLE_EVENTS: u64 = 2000;
const WORTH_RELEASING_BYTES: u64 = 64 << 20;
const FULL_BELOW_BYTES: u64 = 16 << 20;

pub(crate) struct Upkeep {
    pub(crate) disk: Arc<File>,
    memory_bytes: u64,
    /// When flushing is next within its share of the time.
    affordable: Cell<Instant>,
    memory_kills: Cell<u64>,
    is_flushing: Cell<bool>,
}

impl Upkeep {
    pub(crate) fn start(memory_bytes: u64) -> std::io::Result<Rc<Self>> {
        let (disk, affordable) = (Arc::new(File::open(DISK)?), Cell::new(Instant::now()));
        let (memory_kills, is_flushing) = Default::default();
        tokio::task::spawn_local(release_idle_memory());
        Ok(Rc::new(Self { disk, memory_bytes, affordable, memory_kills, is_flushing }))
    }

    /// For once a program has started. What the guest itself writes, it flushes when it is done.
    pub(crate) fn keep_flushing(self: &Rc<Self>, arrival: &Rc<Arrival>) {
        if !self.is_flushing.replace(true) {
            let (flusher, arrival) = (self.clone(), arrival.clone());
            tokio::task::spawn_local(async move {
                loop {
                    tokio::time::sleep(FLUSH_PERIOD).await;
                    if !arrival.is_untouched() {
                        arrival.secured().await;
                        flusher.flush_if_affordable().await;
                    }
                }
            });
        }
    }

    pub(crate) async fn flush(&self) {
        let (disk, began) = (self.disk.clone(), Instant::now());
        let _ = tokio::task::spawn_blocking(move || rustix::fs::syncfs(&disk)).await;
        self.affordable.set(self.affordable.get().max(began) + began.elapsed() * DUTY);
    }

    pub(crate) async fn flush_before_output(self: &Rc<Self>) {
        let upkeep = self.clone();
        let flushing = tokio::task::spawn_local(async move { upkeep.flush_if_affordable().await });
        if tokio::time::timeout(OUTPUT_DELAY, flushing).await.is_err() {
            self.affordable.set(Instant::now() + HEAD_START + OUTPUT_DELAY * DUTY);
        }
    }

    /// The limit that may be why a command has just failed.
    pub(crate) fn exhausted(&self) -> Option<String> {
        let kills = count(&["oom_kill"]);
        if self.memory_kills.replace(kills) != kills {
            return Some(crate::watchdog::out_of_memory(self.memory_bytes));
        }
        let disk = rustix::fs::fstatvfs(&self.disk).ok()?;
        (disk.f_bavail * disk.f_frsize < FULL_BELOW_BYTES).then(|| {
            "the sandbox's disk is full; `disk` under [sandbox] in config.toml sets its size".to_owned()
        })
    }

    async fn flush_if_affordable(&self) {
        if self.affordable.get() < Instant::now() + HEAD_START {
            self.flush().await;
        }
    }
}

/// With the balloon's driver, the kernel reports free pages to the host, but would keep its caches for ever.
async fn release_idle_memory() {
    tokio::time::sleep(BALLOON_DELAY).await;
    // It may be built in.
    let _ = tokio::task::spawn_blocking(|| super::modules::modprobe(&["virtio_balloon".into()])).await;
    let (mut before, mut was_idle) = (0, true);
    loop {
        tokio::time::sleep(IDLE_PERIOD).await;
        let events = count(&["pgfault", "pgpgin", "pgpgout"]);
        let is_idle = events - std::mem::replace(&mut before, events) < IDLE_EVENTS;
        // Only large blocks are reported, so what is left is moved together. That touches pages which a
        // clone shares, so it is not worth it for a small cache.
        if is_idle
            && !was_idle
            && count(&["nr_file_pages"]) * rustix::param::page_size() as u64 > WORTH_RELEASING_BYTES
        {
            let release = || {
                ["drop_caches", "compact_memory"]
                    .map(|name| std::fs::write(format!("/proc/sys/vm/{name}"), "1"))
            };
            let _ = tokio::task::spawn_blocking(release).await;
        }
        was_idle = is_idle;
    }
}

fn count(names: &[&str]) -> u64 {
    let counters = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
    let wanted =
        counters.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| names.contains(name));
    wanted.filter_map(|(_, count)| count.parse::<u64>().ok()).sum()
}
