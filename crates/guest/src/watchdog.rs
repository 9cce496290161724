//! Holds all of a sandbox's processes together to its limits. Resource limits bind each process
//! alone, and root not at all, and an ordinary user often has no control group to write to.

use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use wire::Confinement;

use crate::processes::{Processes, kill_descendants};

const PERIOD: Duration = Duration::from_millis(50);
/// Counting takes at most one part in this many of a core.
const DUTY: u32 = 20;

pub(crate) struct Process {
    pub(crate) pid: Pid,
    pub(crate) parent: i32,
    threads: u64,
    resident_bytes: u64,
}

pub(crate) fn census() -> impl Iterator<Item = Process> {
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // The name comes first, in parentheses, and may hold anything.
        let fields = str::from_utf8(stat.rsplit(|&b| b == b')').next()?).ok()?;
        let field = |number: usize| fields.split_ascii_whitespace().nth(number - 3)?.parse::<u64>().ok();
        let resident_bytes = field(24)? * rustix::param::page_size() as u64;
        Some(Process { pid, parent: field(4)? as i32, threads: field(20)?, resident_bytes })
    })
}

/// Costs nothing while no command runs.
pub(crate) async fn watch(processes: Rc<Processes>, limits: Confinement) {
    loop {
        processes.started.notified().await;
        let mut pause = PERIOD;
        loop {
            tokio::time::sleep(pause).await;
            if !processes.reap() {
                break;
            }
            let began = Instant::now();
            enforce(&processes, limits);
            pause = PERIOD.max(began.elapsed() * DUTY);
        }
    }
}

fn enforce(processes: &Processes, limits: Confinement) {
    let own = rustix::process::getpid();
    let mut all = Vec::new();
    let mut threads = 0;
    for process in census().filter(|process| process.pid != own) {
        threads += process.threads;
        if threads > limits.processes {
            processes
                .report_limit(&format!("the sandbox's limit of {} processes was reached", limits.processes));
            return kill_descendants();
        }
        all.push(process);
    }

    let shared = rustix::fs::statvfs("/dev/shm").map_or(0, |fs| (fs.f_blocks - fs.f_bfree) * fs.f_frsize);
    let is_over = |bytes: u64| bytes + shared > limits.memory_bytes;
    // Resident sizes count shared pages many times, so they only say when the exact figure is worth its cost.
    if is_over(all.iter().map(|process| process.resident_bytes).sum())
        && is_over(all.iter().map(own_share).sum())
        && let Some(largest) = all.iter().max_by_key(|process| process.resident_bytes)
    {
        processes.report_limit(&out_of_memory(limits.memory_bytes));
        let _ = rustix::process::kill_process(largest.pid, Signal::KILL);
    }
}

pub(crate) fn out_of_memory(limit: u64) -> String {
    format!("the sandbox's limit of {} MiB of memory was reached", limit >> 20)
}

/// The process's share of the memory that the kernel cannot simply drop.
fn own_share(process: &Process) -> u64 {
    let Ok(rollup) = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", process.pid.as_raw_nonzero()))
    else {
        return process.resident_bytes;
    };
    let kib = |line: &str| line.strip_suffix(" kB")?.rsplit(' ').next()?.parse::<u64>().ok();
    let counted =
        rollup.lines().filter(|line| line.starts_with("Pss_Anon:") || line.starts_with("Pss_Shmem:"));
    counted.filter_map(kib).sum::<u64>() * 1024
}
