//! From a [`Spec`] to a guest that is set up.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::pin::Pin;

use anyhow::{Context, Result, anyhow};
use diagnostic::Advise;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, MaybeDone, maybe_done};
use tokio::net::TcpListener;
use tokio::net::unix::pipe;
use tokio::time::timeout;
use wire::link::{Incoming, Link, Side};
use wire::{Open, Setup, frame, limits};

use crate::running::Body;
use crate::spawn::{CommandLine, Process};
use crate::{Backend, GUEST_COMMAND, Sandbox, Spec, bwrap, environment, image, vm};

pub struct Launched(Starting);

enum Starting {
    Child(Child),
    Machine(MaybeDone<LocalBoxFuture<'static, Result<vm::Started>>>),
}

struct Child {
    process: Process,
    socket: UnixStream,
    /// Where bubblewrap says which process it has started.
    report: pipe::Receiver,
}

impl Spec {
    /// Starts the back end, without waiting for the guest. Call it on the main thread: the sandbox
    /// dies with the thread that started it. Fails with [`crate::NoOverlays`] where they cannot be mounted.
    pub fn launch(&self) -> Result<Launched> {
        if !self.backend.is_machine() {
            return Ok(Launched(Starting::Child(self.spawn().context(could_not_start(self.backend))?)));
        }
        let spec = self.clone();
        let mut starting = maybe_done(async move { vm::start(&spec).await }.boxed_local());
        // That gets as far as starting the VMM.
        (&mut starting).now_or_never();
        Ok(Launched(Starting::Machine(starting)))
    }

    fn spawn(&self) -> Result<Child> {
        let (socket, theirs) = UnixStream::pair()?;
        for folder in [&self.output, &self.folder.join("tmp")] {
            fs_err::create_dir_all(folder)?;
        }
        let (report, reporter) = std::io::pipe()?;
        let process = if self.backend.isolates() {
            bwrap::launch(self, theirs.as_fd(), &reporter)?
        } else {
            fs_err::write(self.bundle_file(), self.bundle())?;
            // SAFETY: there is nothing to prepare.
            unsafe { CommandLine::new(&self.guest).arg(GUEST_COMMAND).spawn(theirs.as_fd(), &|| Ok(())) }?
        };
        socket.set_nonblocking(true)?;
        Ok(Child { process, socket, report: pipe::Receiver::from_owned_fd(report.into())? })
    }

    /// Returns the guest's warnings.
    async fn set_up(&self, link: &Link, listener: Option<&TcpListener>) -> Result<Vec<String>> {
        let own = || vec![self.guest.display().to_string(), GUEST_COMMAND.into()];
        let setup = Setup {
            environment: environment::variables(self),
            directory: self.directory.clone().into(),
            confinement: self.backend.isolates().then_some(self.limits),
            forwarded: self.network.forwarded.clone(),
            proxy_port: listener.map(TcpListener::local_addr).transpose()?.map(|address| address.port()),
            guest: if self.backend.isolates() { bwrap::guest_command(self) } else { own() },
            image: self.image.is_some().then(|| image::setup(self)),
            machine: self.backend.is_machine().then(|| vm::identity(self)).transpose()?,
        };
        Ok(frame::receive(&mut link.request(&Open::Setup(setup)).await?).await?)
    }
}

impl Launched {
    /// A machine's `spec` may have gained its mounts, directory and network since its launch.
    pub async fn connect(self, spec: &Spec) -> Result<Sandbox> {
        let (mut body, connected) = match self.0 {
            Starting::Child(Child { process, socket, report }) => {
                (Body::Process(process), in_time(shake_hands(socket, report)).await)
            }
            Starting::Machine(mut starting) => {
                (&mut starting).await;
                let started = Pin::new(&mut starting).take_output().context("it never started").flatten();
                let (monitor, (link, incoming)) = started.context(could_not_start(spec.backend))?;
                (Body::Machine(monitor), Ok((link, incoming, None)))
            }
        };
        let setting_up = async {
            let (link, incoming, listener) = connected?;
            let warnings = spec.set_up(&link, listener.as_ref()).await?;
            Ok((link, (incoming, listener), warnings))
        };
        match in_time(setting_up).await {
            Ok((link, connections, warnings)) => {
                body.process().tether.release();
                Ok(Sandbox { link, body, connections: Some(connections), warnings })
            }
            Err(error) => {
                let error = body.explain(error).await;
                body.kill().await;
                let hint = bwrap::remedy(&error.to_string());
                Err(error.context(could_not_start(spec.backend))).hint(hint)
            }
        }
    }
}

async fn shake_hands(
    socket: UnixStream,
    report: pipe::Receiver,
) -> Result<(Link, Incoming, Option<TcpListener>)> {
    let mut listener = None;
    let (link, incoming) = tokio::select! {
        biased;
        never = bwrap::prepare_network(report, &mut listener) => never,
        connected = Link::connect(tokio::net::UnixStream::from_std(socket)?, Side::Host) => connected?,
    };
    Ok((link, incoming, listener))
}

async fn in_time<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    let silence = |_| Err(anyhow!("the guest did not answer in {} s", limits::START_TIMEOUT.as_secs()));
    timeout(limits::START_TIMEOUT, step).await.unwrap_or_else(silence)
}

fn could_not_start(backend: Backend) -> &'static str {
    match backend {
        Backend::Bwrap => "could not start the bubblewrap sandbox",
        Backend::Firecracker => "could not start the Firecracker VM",
        Backend::Qemu => "could not start the QEMU VM",
        Backend::Host => "could not start the guest",
    }
}
