//! The memory of a process and all its descendants.

use std::collections::HashMap;

/// In MiB: the sum of `field`, from each one's status file. Shared pages count once for each.
pub fn of_tree(root: u32, field: &str) -> f64 {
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
        let kib = number(field).unwrap_or(0);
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
