//! The memory and the time of a process and all its descendants.

use std::collections::HashMap;

const SAMPLE_PERIOD: std::time::Duration = std::time::Duration::from_millis(2);

pub fn peak_until_exit(child: &mut std::process::Child) -> std::io::Result<f64> {
    let mut peak = 0f64;
    while child.try_wait()?.is_none() {
        peak = peak.max(of_tree(child.id()));
        std::thread::sleep(SAMPLE_PERIOD);
    }
    Ok(peak)
}

/// In MiB: the sum of their resident sizes, in which a shared page counts once for each.
pub fn of_tree(root: u32) -> f64 {
    tree(root).into_iter().map(|pid| number(pid, "status", "VmRSS:")).sum::<u64>() as f64 / 1024.0
}

/// In MiB: the pages that no other process has.
pub fn private_of_tree(root: u32) -> f64 {
    let private = |pid| ["Private_Clean:", "Private_Dirty:"].map(|name| number(pid, "smaps_rollup", name));
    tree(root).into_iter().flat_map(private).sum::<u64>() as f64 / 1024.0
}

/// The processor time that their threads have had.
pub fn milliseconds_of_tree(root: u32) -> f64 {
    let threads = tree(root)
        .into_iter()
        .flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")))
        .flatten()
        .flatten();
    let nanoseconds = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    };
    threads.filter_map(nanoseconds).sum::<f64>() / 1e6
}

pub fn processes() -> impl Iterator<Item = u32> {
    std::fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn tree(root: u32) -> Vec<u32> {
    let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
    for pid in processes() {
        children.entry(number(pid, "status", "PPid:") as u32).or_default().push(pid);
    }
    let (mut all, mut parents) = (Vec::new(), vec![root]);
    while let Some(parent) = parents.pop() {
        all.push(parent);
        parents.extend(children.remove(&parent).unwrap_or_default());
    }
    all
}

fn number(pid: u32, file: &str, name: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
        .unwrap_or(0)
}
