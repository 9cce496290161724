//! Finding and ending the processes of a test. Each is named by its folder in /proc.

use std::path::{Path, PathBuf};
use std::process::Child;

use rustix::process::{Pid, Signal};

pub fn all() -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path())
}

/// Empty once it has ended.
pub fn read(process: &Path, file: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(process.join(file)).unwrap_or_default()).into_owned()
}

pub fn pid(process: &Path) -> Pid {
    Pid::from_raw(process.file_name().unwrap().to_str().unwrap().parse().unwrap()).unwrap()
}

pub fn signal(child: &Child, signal: Signal) {
    rustix::process::kill_process(Pid::from_child(child), signal).unwrap();
}

pub fn kill(mut child: Child) {
    child.kill().and_then(|()| child.wait()).unwrap();
}

/// A duration for `sleep` by which a test can find its own process, and no other.
pub fn marked_seconds() -> String {
    format!("600.{}", fastrand::u64(..))
}

pub fn sleeper(seconds: &str) -> Option<PathBuf> {
    let wanted = format!("sleep\0{seconds}\0");
    all().find(|process| read(process, "cmdline") == wanted)
}

/// Cuts its sleep short.
pub fn release(seconds: &str) {
    rustix::process::kill_process(pid(&sleeper(seconds).unwrap()), Signal::TERM).unwrap();
}
