//! A running VMM: its life, and what it and the guest's console say.

use std::collections::VecDeque;
use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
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
use crate::bwrap;
use crate::spawn::{CommandLine, Process};

/// Of each log, only the end is kept.
const LOG_BYTES: usize = 64 << 10;
const SHOWN_LINES: usize = 15;
/// From fcntl.h.
const F_SETSIG: libc::c_int = 10;
const END_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Monitor {
    process: Process,
    /// The VMM is killed when this closes, however we end.
    lifeline: Option<PipeWriter>,
    pub(crate) logs: Logs,
    readers: JoinSet<()>,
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
        let (bubblewrap, words) = jail.command()?;
        let ((console, console_end), (tether, lifeline)) = (io::pipe()?, io::pipe()?);
        let prepare = || {
            rustix::stdio::dup2_stdout(&console_end)?;
            rustix::stdio::dup2_stderr(&log_end)?;
            passed
                .into_iter()
                .chain([tether.as_fd()])
                .try_for_each(|file| rustix::io::fcntl_setfd(file, FdFlags::empty()))?;
            die_when_closed(tether.as_fd())
        };
        let nothing = fs_err::File::open("/dev/null")?;
        // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
        let process = unsafe {
            CommandLine::new(&bubblewrap).args(words).args(arguments).spawn(nothing.as_fd(), &prepare)
        }?;

        let (logs, mut readers) = (Logs::default(), JoinSet::new());
        for (source, kept) in [console.into(), log.into()].into_iter().zip(logs.0.clone()) {
            readers.spawn(keep_end(pipe::Receiver::from_owned_fd(source)?, kept));
        }
        Ok(Self { process, lifeline: Some(lifeline), logs, readers })
    }

    /// Waits for `step` of a start, unless the VMM ends first or `limit` passes. A failure ends the VMM.
    pub(super) async fn attend<T>(
        &mut self,
        limit: Duration,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let what = tokio::select! {
            biased;
            () = self.process.wait() => "the VM ended before its guest answered".to_owned(),
            done = timeout(limit, step) => match done {
                Ok(Ok(done)) => return Ok(done),
                Ok(Err(error)) => format!("{error:#}"),
                Err(_) => format!("the guest did not boot in {} s", limit.as_secs()),
            },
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
        self.lifeline = None;
        self.process.kill().await;
        let _ = timeout(END_TIMEOUT, std::mem::take(&mut self.readers).join_all()).await;
    }

    pub(crate) async fn wait(&self) {
        self.process.wait().await;
    }
}

/// Has the kernel kill this process group once the pipe's other end closes. Bubblewrap's own
/// `--die-with-parent` takes effect late, and a VMM that slipped through would run for ever.
fn die_when_closed(pipe: BorrowedFd<'_>) -> io::Result<()> {
    let group = -rustix::process::getpid().as_raw_nonzero().get();
    for (setting, value) in
        [(F_SETSIG, libc::SIGKILL), (libc::F_SETOWN, group), (libc::F_SETFL, libc::O_ASYNC)]
    {
        // SAFETY: each of these takes a number.
        if unsafe { libc::fcntl(pipe.as_raw_fd(), setting, value) } == -1 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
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
