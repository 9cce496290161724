//! The memory of a process and all its descendants.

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
fn of_tree(root: u32) -> f64 {
    let mut children: HashMap<u32, Vec<(u32, u64)>> = HashMap::new();
    let mut total = 0;
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()).filter(|&pid| pid != 0)
        else {
            continue;
        };
        let status = std::fs::read_to_string(entry.path().join("status")).unwrap_or_default();
        let number = |name: &str| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1)?.parse::<u64>().ok())
        };
        let kib = number("VmRSS").unwrap_or(0);
        total += if pid == root { kib } else { 0 };
        children.entry(number("PPid").unwrap_or(0) as u32).or_default().push((pid, kib));
    }
    let mut parents = vec![root];
    while let Some(parent) = parents.pop() {
        for (pid, kib) in children.remove(&parent).unwrap_or_default() {
            total += kib;
            parents.push(pid);
        }
    }
    total as f64 / 1024.0
}
