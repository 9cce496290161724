//! Back ends, and the host's handle on a guest. A back end starts the guest and hands back the link;
//! everything else is written once, above it.

mod assembly;
mod bwrap;
mod environment;
mod libraries;
mod network;
mod overlay;
mod package_store;
pub mod secret_files;
mod spawn;
mod system;
mod tool_settings;
mod toolchains;
mod view;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use diagnostic::Advise;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::net::unix::pipe;
use tokio::time::timeout;
use wire::link::{Incoming, Link, Side, Stream};
use wire::{Ack, Confinement, Open, Setup, frame, limits};

pub use crate::bwrap::{apparmor_profile, apparmor_restricts, install_hint};
pub use crate::environment::Account;
pub use crate::network::Network;
pub use crate::overlay::{NoOverlays, hide_in_overlay};
use crate::spawn::{CommandLine, Process};

/// The subcommand that makes the executable a guest.
pub const GUEST_COMMAND: &str = "guest";
const STOP_TIMEOUT: Duration = Duration::from_secs(6);
const LAST_WORDS_TIMEOUT: Duration = Duration::from_millis(500);
const LAST_WORDS_BYTES: u64 = 4096;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    #[default]
    Bwrap,
    /// No isolation at all.
    Host,
}

impl Backend {
    pub const ALL: [Self; 2] = [Self::Bwrap, Self::Host];

    pub fn name(self) -> &'static str {
        match self {
            Self::Bwrap => "bwrap",
            Self::Host => "host",
        }
    }

    pub fn isolates(self) -> bool {
        self != Self::Host
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub access: Access,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    ReadOnly,
    Writable,
    /// Writes go to a private layer.
    CopyOnWrite,
}

impl Mount {
    pub fn new(source: impl Into<PathBuf>, target: impl Into<PathBuf>, access: Access) -> Self {
        Self { source: source.into(), target: target.into(), access }
    }
}

/// One sandbox, before it starts.
#[derive(Debug, Clone)]
pub struct Spec {
    pub backend: Backend,
    pub account: Account,
    /// The executable that runs as the guest.
    pub guest: PathBuf,
    /// A fresh folder for the sandbox's home, temporary files and layers.
    pub folder: PathBuf,
    /// The host folder that takes the sandbox's output files.
    pub output: PathBuf,
    /// Where commands start, as the guest sees it.
    pub directory: PathBuf,
    pub mounts: Vec<Mount>,
    /// Host folders that no mount may reveal.
    pub hidden: Vec<PathBuf>,
    pub limits: Confinement,
    /// Without them, package caches are read-only.
    pub overlays: bool,
    pub network: Network,
}

impl Spec {
    /// The output folder, as the guest sees it.
    pub fn output_inside(&self) -> &Path {
        if self.backend.isolates() { Path::new("/output") } else { &self.output }
    }

    /// Starts the back end, without waiting for the guest. Call it on the main thread: the sandbox
    /// dies with the thread that started it. Fails with [`NoOverlays`] where they cannot be mounted.
    pub fn launch(&self) -> Result<Launched> {
        let (ours, theirs) = UnixStream::pair()?;
        for folder in [&self.output, &self.folder.join("tmp")] {
            fs_err::create_dir_all(folder)?;
        }
        let (report, reporter) = std::io::pipe()?;
        let process = match self.backend {
            Backend::Bwrap => bwrap::launch(self, theirs.as_fd(), &reporter),
            Backend::Host => {
                fs_err::write(self.bundle_file(), self.bundle())?;
                // SAFETY: there is nothing to prepare.
                unsafe { CommandLine::new(&self.guest).arg(GUEST_COMMAND).spawn(theirs.as_fd(), &|| Ok(())) }
                    .map_err(Into::into)
            }
        };
        let setup = Setup {
            environment: environment::variables(self),
            directory: OsString::from(&self.directory),
            confinement: self.backend.isolates().then_some(self.limits),
            forwarded: self.network.forwarded.clone(),
            proxy_port: None,
        };
        let process = process.with_context(|| could_not_start(self.backend))?;
        Ok(Launched {
            backend: self.backend,
            process,
            socket: ours,
            setup,
            report: pipe::Receiver::from_owned_fd(report.into())?,
        })
    }
}

fn could_not_start(backend: Backend) -> &'static str {
    match backend {
        Backend::Bwrap => "could not start the bubblewrap sandbox",
        Backend::Host => "could not start the guest",
    }
}

pub struct Launched {
    backend: Backend,
    process: Process,
    socket: UnixStream,
    setup: Setup,
    /// Where bubblewrap says which process it has started.
    report: pipe::Receiver,
}

impl Launched {
    pub async fn connect(mut self) -> Result<Sandbox> {
        self.socket.set_nonblocking(true)?;
        let connecting = async {
            let mut listener = None;
            let (link, incoming) = tokio::select! {
                biased;
                never = bwrap::prepare_network(self.report, &mut listener) => never,
                connected = Link::connect(tokio::net::UnixStream::from_std(self.socket)?, Side::Host) => connected?,
            };
            self.setup.proxy_port =
                listener.as_ref().map(TcpListener::local_addr).transpose()?.map(|address| address.port());
            let warnings = frame::receive(&mut open(&link, &Open::Setup(self.setup)).await?).await?;
            Ok((link, (incoming, listener), warnings))
        };
        let silence = |_| Err(anyhow!("the guest did not answer in {} s", limits::START_TIMEOUT.as_secs()));
        match timeout(limits::START_TIMEOUT, connecting).await.unwrap_or_else(silence) {
            Ok((link, connections, warnings)) => {
                Ok(Sandbox { link, process: self.process, connections: Some(connections), warnings })
            }
            Err(error) => {
                let error = last_words(&mut self.process).await.map_or(error, anyhow::Error::msg);
                self.process.kill().await;
                let hint = bwrap::remedy(&error.to_string());
                Err(error.context(could_not_start(self.backend))).hint(hint)
            }
        }
    }
}

/// A running guest. It exits when the link closes, so it cannot outlive the host's process.
pub struct Sandbox {
    link: Link,
    process: Process,
    /// For the broker to take. Until it does, they wait.
    pub connections: Option<(Incoming, Option<TcpListener>)>,
    pub warnings: Vec<String>,
}

impl Sandbox {
    pub async fn open(&self, request: &Open) -> std::io::Result<Stream> {
        open(&self.link, request).await
    }

    /// Ends every process but the guest, so that files hold still.
    pub async fn quiesce(&self) -> Result<()> {
        let asking = async { frame::receive::<Ack>(&mut self.open(&Open::Quiesce).await?).await };
        timeout(limits::ACK_TIMEOUT, asking)
            .await
            .context("the guest stopped answering")??
            .map_err(anyhow::Error::msg)
    }

    /// What the guest printed as it died, if it did.
    pub async fn last_words(&mut self) -> Option<String> {
        last_words(&mut self.process).await
    }

    /// When it returns, nothing runs in the sandbox any more.
    pub async fn stop(self) {
        drop(self.link);
        if timeout(STOP_TIMEOUT, self.process.wait()).await.is_err() {
            self.process.kill().await;
        }
    }

    /// For a guest that no longer answers.
    pub async fn kill(self) {
        self.process.kill().await;
    }
}

async fn open(link: &Link, request: &Open) -> std::io::Result<Stream> {
    let mut stream = link.open().await?;
    frame::send(&mut stream, request).await?;
    Ok(stream)
}

async fn last_words(process: &mut Process) -> Option<String> {
    let mut words = Vec::new();
    let mut errors = (&mut process.errors).take(LAST_WORDS_BYTES);
    let _ = timeout(LAST_WORDS_TIMEOUT, errors.read_to_end(&mut words)).await;
    Some(String::from_utf8_lossy(words.trim_ascii()).into_owned()).filter(|words| !words.is_empty())
}
