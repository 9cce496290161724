//! A running VMM: its life, and what it and the guest's console say.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use diagnostic::Hint;
use rustix::io::FdFlags;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::jail::Jail;
use super::parking::Parking;
use crate::bwrap;
use crate::spawn::Process;

/// Of each log, only the end is kept.
const LOG_BYTES: usize = 64 << 10;
const SHOWN_LINES: usize = 15;
/// Once its kernel is up, it is clear that guests run here.
const SLOW_HOST_ALLOWANCE: Duration = Duration::from_secs(90);
const END_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Monitor {
    pub(crate) process: Process,
    pub(crate) logs: Logs,
    /// What has gone wrong in its start, without ending it.
    pub(crate) warning: Option<String>,
    readers: JoinSet<()>,
    pub(crate) parking: Option<Box<Parking>>,
}

/// The guest can write anything to either.
#[derive(Clone, Default)]
pub struct Logs([Arc<Mutex<VecDeque<u8>>>; 2]);

impl Logs {
    /// Each that holds anything, with its name.
    pub fn texts(&self) -> impl Iterator<Item = (&'static str, String)> {
        let text = |log: &Arc<Mutex<VecDeque<u8>>>| {
            let mut log = log.lock().unwrap_or_else(PoisonError::into_inner);
            String::from_utf8_lossy(log.make_contiguous().trim_ascii()).replace("\r\n", "\n")
        };
        ["console", "vmm"].into_iter().zip(self.0.iter().map(text)).filter(|(_, text)| !text.is_empty())
    }

    /// `error`, caused by the ends of the logs.
    pub(crate) fn explain(&self, error: impl ToString) -> anyhow::Error {
        let end = |(name, text): (_, String)| {
            let lines: Vec<_> = text.lines().collect();
            format!(
                "the end of the {name} log:\n{}",
                lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n")
            )
        };
        let ends = self.texts().map(end).collect::<Vec<_>>().join("\n");
        if ends.is_empty() { anyhow!(error.to_string()) } else { anyhow!(ends).context(error.to_string()) }
    }
}

impl Monitor {
    /// The VMM must write the console to its output, and its own log to its errors, which are the pipe `log`.
    /// It also gets `passed`.
    pub(super) fn spawn(
        jail: Jail<'_>,
        arguments: &[&str],
        (log, log_end): (impl Into<OwnedFd>, impl AsFd),
        passed: Option<BorrowedFd<'_>>,
    ) -> Result<Self> {
        let (console, console_end) = io::pipe()?;
        let prepare = || {
            rustix::stdio::dup2_stdout(&console_end)?;
            rustix::stdio::dup2_stderr(&log_end)?;
            Ok(passed.map_or(Ok(()), |file| rustix::io::fcntl_setfd(file, FdFlags::empty()))?)
        };
        let nothing = fs_err::File::open("/dev/null")?;
        // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
        let process = jail.start(arguments, |command| unsafe { command.spawn(nothing.as_fd(), &prepare) })?;

        let (logs, mut readers) = (Logs::default(), JoinSet::new());
        for (source, kept) in [console.into(), log.into()].into_iter().zip(logs.0.clone()) {
            readers.spawn(keep_end(pipe::Receiver::from_owned_fd(source)?, kept));
        }
        Ok(Self { process, logs, warning: None, readers, parking: None })
    }

    /// Waits for `step` of a start, unless the VMM ends first or `limit` passes. A failure ends the VMM.
    pub(super) async fn attend<T>(
        &mut self,
        limit: Duration,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let patience = async {
            tokio::time::sleep(limit).await;
            let is_alive = self.logs.texts().any(|(_, text)| text.contains(wire::machine::BOOTED));
            let more = if is_alive { SLOW_HOST_ALLOWANCE } else { Duration::ZERO };
            tokio::time::sleep(more).await;
            limit + more
        };
        let what = tokio::select! {
            biased;
            () = self.process.wait() => "the VM ended before its guest answered".to_owned(),
            done = step => match done {
                Ok(done) => return Ok(done),
                Err(error) => format!("{error:#}"),
            },
            waited = patience => format!("the guest did not boot in {} s", waited.as_secs()),
        };
        self.end().await;
        let said = |wanted| self.logs.texts().find(|(name, _)| *name == wanted).map(|(_, text)| text);
        let hint = match (said("console"), said("vmm")) {
            (_, Some(log)) if log.starts_with("bwrap:") => bwrap::remedy(&log),
            (Some(_), _) => "the VM may have too little memory, or its image or kernel may be damaged; `steading doctor` tries the default one".into(),
            _ => "/dev/kvm can open where no guest runs, as inside some virtual machines; `--sandbox qemu` emulates there".into(),
        };
        Err(self.logs.explain(what).context(Hint(hint)))
    }

    /// When it returns, the VMM is gone and its logs are whole.
    pub(crate) async fn end(&mut self) {
        self.process.kill().await;
        let _ = timeout(END_TIMEOUT, std::mem::take(&mut self.readers).join_all()).await;
    }
}

impl Drop for Monitor {
    /// Unlike a guest, a VMM does not end by itself when the link closes.
    fn drop(&mut self) {
        self.process.signal(rustix::process::Signal::KILL);
    }
}

async fn keep_end(mut source: pipe::Receiver, log: Arc<Mutex<VecDeque<u8>>>) {
    let mut buffer = [0; 4096];
    while let Ok(length @ 1..) = source.read(&mut buffer).await {
        let mut log = log.lock().unwrap_or_else(PoisonError::into_inner);
        log.extend(&buffer[..length]);
        let surplus = log.len().saturating_sub(LOG_BYTES);
        log.drain(..surplus);
    }
}
