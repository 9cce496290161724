//! Averages, and how they are printed.

use std::time::Duration;

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// Where the machine's speed jumps, two medians can fall on either side of a jump. In a ratio of these, it cancels out.
pub fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

pub fn heading(title: &str) {
    println!(
        "\n## {title}\n\n| Measure | steading | Peer | Its figure | Ratio | Target |\n|---|---|---|---|---|---|"
    );
}

/// A row for a figure where less is better. The target is a share of the peer's.
pub fn compare(measure: &str, ours: f64, peer: &str, theirs: f64, target: f64) {
    let verdict = if ours / theirs <= target { "met" } else { "MISSED" };
    println!(
        "| {measure} | {ours:.1} | {peer} | {theirs:.1} | {:.3} | {target:.3}, {verdict} |",
        ours / theirs
    );
}

pub fn alone(measure: &str, ours: f64) {
    println!("| {measure} | {ours:.1} | | | | |");
}
