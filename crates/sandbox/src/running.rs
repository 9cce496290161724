//! The host's handle on a guest.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::time::timeout;
use wire::frame::{Channel, Frame};
use wire::link::{Incoming, Link, Stream};
use wire::process::{Command, Exit, Id};
use wire::{Ack, Open, frame, limits};

use crate::spawn::Process;
use crate::vm::{Logs, Monitor};

const STOP_TIMEOUT: Duration = Duration::from_secs(6);
const LAST_WORDS_TIMEOUT: Duration = Duration::from_millis(500);
const LAST_WORDS_BYTES: u64 = 4096;

/// A running guest. It cannot outlive the host's process.
pub struct Sandbox {
    pub link: Link,
    pub(crate) body: Body,
    /// For the broker to take. Until it does, they wait.
    pub connections: Option<(Incoming, Option<TcpListener>)>,
    pub warnings: Vec<String>,
}

/// What the guest runs in.
pub(crate) enum Body {
    Process(Process),
    Machine(Monitor),
}

impl Sandbox {
    pub async fn open(&self, request: &Open) -> std::io::Result<Stream> {
        self.link.request(request).await
    }

    /// Runs a program without input, to its end.
    pub async fn run(
        &self,
        words: Vec<String>,
        mut hear: impl FnMut(Channel, &[u8]) -> Result<()>,
    ) -> Result<Exit> {
        let arguments = words.into_iter().map(Into::into).collect();
        let mut stream = self.open(&Open::Exec(Command { id: Id(0), arguments, terminal: None })).await?;
        stream.shutdown().await?;
        loop {
            match frame::receive_frame(&mut stream).await?.context("the link closed")? {
                Frame::Data(channel, bytes) => hear(channel, &bytes)?,
                Frame::Message(exit) => return Ok(exit),
            }
        }
    }

    /// Ends every process but the guest, so that files hold still.
    pub async fn quiesce(&self) -> Result<()> {
        let asking = async { frame::receive::<Ack>(&mut self.open(&Open::Quiesce).await?).await };
        timeout(limits::ACK_TIMEOUT, asking)
            .await
            .context("the guest stopped answering")??
            .map_err(anyhow::Error::msg)
    }

    /// For an error of the link: what the guest printed as it died, if it did.
    pub async fn explain(&mut self, error: anyhow::Error) -> anyhow::Error {
        self.body.explain(error).await
    }

    /// Empty unless it is a virtual machine. They go on filling for as long as it runs.
    pub fn logs(&self) -> Logs {
        match &self.body {
            Body::Machine(monitor) => monitor.logs.clone(),
            Body::Process(_) => Logs::default(),
        }
    }

    /// When it returns, nothing runs in the sandbox any more.
    pub async fn stop(mut self) {
        drop(self.link);
        // A guest exits when its link closes. A machine has flushed its disk already, and is simply ended.
        if let Body::Process(process) = &self.body
            && timeout(STOP_TIMEOUT, process.wait()).await.is_ok()
        {
            return;
        }
        self.body.kill().await;
    }

    /// For a guest that no longer answers.
    pub async fn kill(&mut self) {
        self.body.kill().await;
    }
}

impl Body {
    pub(crate) fn process(&self) -> &Process {
        match self {
            Self::Process(process) => process,
            Self::Machine(monitor) => &monitor.process,
        }
    }

    pub(crate) async fn explain(&mut self, error: anyhow::Error) -> anyhow::Error {
        match self {
            Self::Process(process) => {
                let mut words = Vec::new();
                let mut errors = (&mut process.errors).take(LAST_WORDS_BYTES);
                let _ = timeout(LAST_WORDS_TIMEOUT, errors.read_to_end(&mut words)).await;
                let words = String::from_utf8_lossy(words.trim_ascii()).into_owned();
                if words.is_empty() { error } else { anyhow::Error::msg(words) }
            }
            Self::Machine(monitor) => match timeout(4 * LAST_WORDS_TIMEOUT, monitor.process.wait()).await {
                Ok(()) => {
                    monitor.end().await;
                    monitor.logs.explain("the VM ended: its VMM was killed, or its kernel stopped")
                }
                Err(_) => error,
            },
        }
    }

    pub(crate) async fn kill(&mut self) {
        match self {
            Self::Process(process) => process.kill().await,
            Self::Machine(monitor) => monitor.end().await,
        }
    }
}
