//! The `shell` tool.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Signal, kill_process_group};
use serde::Deserialize;
use serde_json::json;
use tokio::io::AsyncReadExt;
use wire::conversation::ToolSpec;
use wire::limits::CHUNK_BYTES;
use wire::process::Exit;

use super::Output;
use super::capture::Capture;
use crate::{Ending, Job, Shell};

const DEFAULT_SECONDS: f64 = 120.0;
const MOST_SECONDS: f64 = 3600.0;
/// A command that prints this much will never be read, so it is stopped.
const OUTPUT_BYTES: u64 = 1 << 30;

#[derive(Deserialize)]
pub(super) struct Arguments {
    command: String,
    timeout: Option<f64>,
    background: Option<bool>,
}

pub(super) fn spec() -> ToolSpec {
    ToolSpec::new(
        "shell",
        "Run a bash command and get its output and exit code. Each call is a new shell in the working \
         directory, with no input or terminal. Output over 30 KB is cut in the middle, and saved to a file \
         (up to 32 MB) that you can search.",
        json!({
            "command": { "type": "string" },
            "timeout": { "type": "integer", "description": "Seconds until it is killed. Default 120, at most 3600" },
            "background": {
                "type": "boolean",
                "description": "For servers and long jobs: return at once with a process id and a log file",
            },
        }),
        &["command"],
    )
}

pub(super) async fn run(request: Arguments, shell: &Shell, log: PathBuf) -> Result<Output> {
    let mut job = shell(&request.command).context("could not start the shell")?;
    let mut capture = Capture::new(log.clone());
    if request.background == Some(true) {
        let pid = job.pid.as_raw_nonzero();
        capture.start_saving();
        tokio::spawn(async move {
            let ending = follow(&mut job, &mut capture, Duration::MAX).await;
            capture.save(format!("\n{ending}\n").as_bytes());
            drain(job, capture).await;
        });
        let log = log.display();
        return Ok(format!(
            "Started as process {pid}. Output and exit code go to {log}. Stop it with `kill -- -{pid}`."
        )
        .into());
    }

    let seconds =
        request.timeout.filter(|&seconds| seconds > 0.0).unwrap_or(DEFAULT_SECONDS).min(MOST_SECONDS);
    let mut interrupted = KillOnDrop(Some(job.pid));
    let ending = follow(&mut job, &mut capture, Duration::from_secs_f64(seconds)).await;
    interrupted.0.take();
    let mut text = capture.text();
    tokio::spawn(drain(job, capture));
    if !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    text += &ending;
    Ok(text.into())
}

/// For a turn that is interrupted while its command runs.
struct KillOnDrop(Option<rustix::process::Pid>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.into_iter().for_each(|group| _ = kill_process_group(group, Signal::KILL));
    }
}

/// Collects output until the shell itself ends. Returns how it ended.
async fn follow(job: &mut Job, capture: &mut Capture, timeout: Duration) -> String {
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut deadline = std::pin::pin!(tokio::time::sleep(timeout));
    let (mut open, mut stopped) = (true, None);
    let Ending { exit, limit } = loop {
        let reason = tokio::select! {
            ending = &mut job.exit => break ending,
            read = job.output.read(&mut buffer), if open => {
                let length = read.unwrap_or(0);
                open = length > 0;
                capture.push(&buffer[..length]);
                (capture.total() > OUTPUT_BYTES).then(|| "it printed more than 1 GiB".to_owned())
            }
            () = &mut deadline, if stopped.is_none() => Some(format!(
                "timed out after {} s. For a long job, raise `timeout` or use `background`",
                timeout.as_secs_f64()
            )),
        };
        if reason.is_some() {
            let _ = kill_process_group(job.pid, Signal::KILL);
            stopped = stopped.or(reason);
        }
    };

    // A child may hold the pipe for ever, so take only what is in it now.
    let waiting = rustix::io::ioctl_fionread(&job.output).unwrap_or(0) as usize;
    buffer.resize(waiting, 0);
    if waiting > 0 {
        let length = rustix::io::read(&job.output, &mut buffer).unwrap_or(0);
        capture.push(&buffer[..length]);
    }

    let status = match (stopped, exit) {
        (Some(reason), _) => format!("[killed: {reason}]"),
        (None, Exit::Code(code)) => format!("[exit code {code}]"),
        (None, Exit::Signal(signal)) => format!("[killed by signal {signal}]"),
    };
    limit.map_or(status.clone(), |limit| format!("{status} [{limit}]"))
}

/// Keeps reading for children that outlive the shell: a closed pipe would kill them.
async fn drain(mut job: Job, mut capture: Capture) {
    let mut buffer = vec![0; 8192];
    while let Ok(length @ 1..) = job.output.read(&mut buffer).await
        && capture.total() <= OUTPUT_BYTES
    {
        capture.push(&buffer[..length]);
    }
}
