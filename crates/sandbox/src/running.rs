//! The host's handle on a guest.

use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::time::timeout;
use wire::frame::{Channel, Frame};
use wire::link::{Incoming, Link, Stream};
use wire::process::{Command, Exit, Id};
use wire::{Ack, Open, frame, limits};

use crate::pod::Tenant;
use crate::spawn::Process;
use crate::tether::Tether;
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
    Pod(Box<Tenant>),
    /// Another process owns it, and passes our streams on.
    Elsewhere,
}

/// One that no other user of the sandbox has, and no job.
pub fn new_id() -> Id {
    Id(fastrand::u64(1 << 32..))
}

pub fn command_of(words: impl IntoIterator<Item = impl Into<std::ffi::OsString>>) -> Command {
    Command { id: new_id(), arguments: words.into_iter().map(Into::into).collect(), ..Command::default() }
}

impl Sandbox {
    /// For a link to the process that owns it.
    pub fn elsewhere(link: Link) -> Self {
        Self { link, body: Body::Elsewhere, connections: None, warnings: Vec::new() }
    }

    pub async fn open(&self, request: &Open) -> std::io::Result<Stream> {
        self.link.request(request).await
    }

    /// Runs a program without input, to its end.
    pub async fn run(
        &self,
        words: Vec<String>,
        hear: impl FnMut(Channel, &[u8]) -> Result<()>,
    ) -> Result<Exit> {
        self.run_fed(command_of(words), &mut tokio::io::empty(), hear).await
    }

    /// Also returns the start of all that it printed.
    pub async fn output(
        &self,
        words: Vec<String>,
        input: &mut (impl AsyncRead + Unpin),
    ) -> Result<(Exit, String)> {
        let mut said = Vec::new();
        let hear = |_, bytes: &[u8]| {
            said.extend(bytes.iter().take(limits::FRAME_BYTES - said.len()));
            Ok(())
        };
        let exit = self.run_fed(command_of(words), input, hear).await?;
        Ok((exit, String::from_utf8_lossy(said.trim_ascii()).into_owned()))
    }

    pub async fn run_fed(
        &self,
        command: Command,
        input: &mut (impl AsyncRead + Unpin),
        mut hear: impl FnMut(Channel, &[u8]) -> Result<()>,
    ) -> Result<Exit> {
        let (mut from_guest, mut to_guest) = tokio::io::split(self.open(&Open::Exec(command)).await?);
        let feeding = async {
            let _ = tokio::io::copy(input, &mut to_guest).await;
            let _ = to_guest.shutdown().await;
            std::future::pending().await
        };
        let hearing = async {
            loop {
                match frame::receive_frame(&mut from_guest)
                    .await?
                    .ok_or(std::io::Error::other("the link closed"))?
                {
                    Frame::Data(channel, bytes) => hear(channel, &bytes)?,
                    Frame::Message(exit) => return Ok(exit),
                }
            }
        };
        tokio::select! { exit = hearing => exit, never = feeding => never }
    }

    /// For a request that takes the guest no real work.
    pub async fn ask<T: DeserializeOwned>(&self, request: &Open) -> Result<T> {
        let asking = async { frame::receive(&mut self.open(request).await?).await };
        Ok(timeout(limits::ACK_TIMEOUT, asking).await.context("the guest stopped answering")??)
    }

    /// Ends every process but the guest, so that files hold still.
    pub async fn quiesce(&self) -> Result<()> {
        self.ask::<Ack>(&Open::Quiesce).await?.map_err(anyhow::Error::msg)
    }

    /// Returns once its guest or its VMM has died.
    pub async fn ended(&self) {
        match &self.body {
            Body::Process(process) => process.wait().await,
            Body::Machine(monitor) if !monitor.is_parked() => monitor.process.wait().await,
            Body::Pod(tenant) => drop(tenant.ended().await),
            _ => std::future::pending().await,
        }
    }

    pub fn can_park(&self) -> bool {
        matches!(&self.body, Body::Machine(monitor) if monitor.parking.is_some())
    }

    pub fn is_parked(&self) -> bool {
        matches!(&self.body, Body::Machine(monitor) if monitor.is_parked())
    }

    /// Puts its memory on the disk, and ends its VMM. The link waits meanwhile.
    pub async fn park(&mut self) -> Result<()> {
        // So that its disk is of use without its memory too.
        let _ = self.ask::<Ack>(&Open::Flush).await;
        let Body::Machine(monitor) = &mut self.body else { anyhow::bail!("only a VM can be parked") };
        monitor.park().await.context("could not park the VM")
    }

    pub async fn wake(&mut self) -> Result<()> {
        let Body::Machine(monitor) = &mut self.body else { return Ok(()) };
        if !monitor.is_parked() {
            return Ok(());
        }
        let machine = monitor.wake().await.context("could not wake the VM")?;
        monitor.process.tether.iter().for_each(Tether::release);
        self.ask::<Ack>(&Open::Wake(machine)).await?.map_err(anyhow::Error::msg)
    }

    /// A machine's files do not change until `work` is done. Those of any other sandbox may.
    pub async fn holding_still<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match &self.body {
            Body::Machine(monitor) if monitor.is_parked() => work.await,
            Body::Machine(_) if self.can_park() => {
                self.park().await?;
                let done = work.await;
                self.wake().await.and(done)
            }
            Body::Machine(monitor) => {
                let _ = self.ask::<Ack>(&Open::Flush).await;
                monitor.process.signal(Signal::STOP);
                let done = work.await;
                monitor.process.signal(Signal::CONT);
                done
            }
            _ => work.await,
        }
    }

    /// For an error of the link: what the guest printed as it died, if it did.
    pub async fn explain(&mut self, error: anyhow::Error) -> anyhow::Error {
        self.body.explain(error).await
    }

    /// Empty unless it is a virtual machine. They go on filling for as long as it runs.
    pub fn logs(&self) -> Logs {
        match &self.body {
            Body::Machine(monitor) => monitor.logs.clone(),
            Body::Process(_) | Body::Pod(_) | Body::Elsewhere => Logs::default(),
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

    /// The same, for one whose files a new sandbox is to look at. A pod has them, so it stays.
    pub async fn give_up(&mut self) {
        if !matches!(self.body, Body::Pod(_)) {
            self.kill().await;
        }
    }

    /// Whether the cluster has taken its pod away, so that a new one may well work.
    pub fn was_evicted(&self) -> bool {
        matches!(&self.body, Body::Pod(tenant) if tenant.was_evicted())
    }
}

impl Body {
    pub(crate) async fn explain(&mut self, error: anyhow::Error) -> anyhow::Error {
        match self {
            Self::Elsewhere => error,
            Self::Pod(tenant) => {
                timeout(LAST_WORDS_TIMEOUT, tenant.ended()).await.map_or(error, anyhow::Error::msg)
            }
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
            Self::Elsewhere => {}
            Self::Pod(tenant) => tenant.leave().await,
            Self::Process(process) => process.kill().await,
            Self::Machine(monitor) => monitor.end().await,
        }
    }
}
