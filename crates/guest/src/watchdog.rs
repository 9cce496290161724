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
const LISTED_PROGRAMS: usize = 20;
/// While programs only wait, they are counted less and less often, down to this.
const LONGEST_PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct Process {
    pub(crate) pid: Pid,
    pub(crate) parent: i32,
    threads: u64,
    resident_bytes: u64,
    name: String,
    /// Its own, and those of the children that it has waited for.
    ticks: [u64; 2],
}

pub(crate) fn census() -> impl Iterator<Item = Process> {
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // The name comes first, in parentheses, and may hold anything.
        let fields = str::from_utf8(stat.rsplit(|&b| b == b')').next()?).ok()?;
        let field = |number: usize| fields.split_ascii_whitespace().nth(number - 3)?.parse::<u64>().ok();
        let resident_bytes = field(24)? * rustix::param::page_size() as u64;
        let name = &stat[stat.iter().position(|&b| b == b'(')? + 1..stat.len() - fields.len() - 1];
        let (name, ticks) =
            (String::from_utf8_lossy(name).into_owned(), [field(14)? + field(15)?, field(16)? + field(17)?]);
        Some(Process { pid, parent: field(4)? as i32, threads: field(20)?, resident_bytes, name, ticks })
    })
}

/// The names of some of the programs, and the processor time that all have had.
pub(crate) fn activity() -> (Vec<String>, u64) {
    let (mut names, mut ticks) = (Vec::new(), 0);
    // The kernel's own threads have no memory.
    for Process { pid, name, ticks: [own, of_children], .. } in
        census().filter(|process| process.resident_bytes > 0)
    {
        ticks += of_children;
        if pid != rustix::process::getpid() {
            ticks += own;
            names.extend((names.len() < LISTED_PROGRAMS && !names.contains(&name)).then_some(name));
        }
    }
    (names, ticks)
}

/// Costs nothing while no command runs.
pub(crate) async fn watch(processes: Rc<Processes>, limits: Confinement, is_machine: bool) {
    loop {
        processes.started.notified().await;
        let (mut pause, mut before) = (PERIOD, None);
        loop {
            tokio::select! {
                () = tokio::time::sleep(pause) => {}
                () = processes.started.notified(), if pause > PERIOD => tokio::time::sleep(PERIOD).await,
            }
            if !processes.reap() {
                break;
            }
            let began = Instant::now();
            let load =
                if is_machine { enforce_in_machine(&processes, limits) } else { enforce(&processes, limits) };
            let is_still = load.is_some() && std::mem::replace(&mut before, load) == load;
            pause = if is_still { LONGEST_PERIOD.min(pause * 2) } else { PERIOD }.max(began.elapsed() * DUTY);
        }
    }
}

/// Its own kernel holds it to its memory, and counts its threads. Returns that count, and the latest one's id.
fn enforce_in_machine(processes: &Processes, limits: Confinement) -> Option<(u64, u64)> {
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let counts = load.trim_end().split_once('/').and_then(|(_, counts)| counts.split_once(' '));
    let counts = counts.and_then(|(threads, latest)| threads.parse().ok().zip(latest.parse().ok()));
    counts
        .filter(|(threads, _)| *threads <= limits.processes)
        .or_else(|| enforce(processes, Confinement { memory_bytes: u64::MAX, ..limits }))
}

/// Returns how many threads there are and how much time they have had, unless it has killed them.
fn enforce(processes: &Processes, limits: Confinement) -> Option<(u64, u64)> {
    let own = rustix::process::getpid();
    let mut all = Vec::new();
    let mut threads = 0;
    for process in census().filter(|process| process.pid != own) {
        threads += process.threads;
        if threads > limits.processes {
            processes
                .report_limit(&format!("the sandbox's limit of {} processes was reached", limits.processes));
            kill_descendants();
            return None;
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
    Some((threads, all.iter().flat_map(|process| process.ticks).sum()))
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
