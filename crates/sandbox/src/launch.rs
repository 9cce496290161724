//! From a [`Spec`] to a guest that is set up.

use std::io;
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
use wire::pod::Volume;
use wire::{Open, Setup, frame, limits};

use crate::bwrap::Maker;
use crate::namespaces::Namespaces;
use crate::running::Body;
use crate::spawn::{CommandLine, Process};
use crate::tether::Tether;
use crate::{Backend, GUEST_COMMAND, NoOverlays, Sandbox, Spec, bwrap, environment, image, pod, vm};

/// What can be done before a sandbox's mounts, directory and network are known.
pub struct Prepared(Preparation);

enum Preparation {
    None,
    Network(io::Result<(Namespaces, TcpListener)>),
    Machine(Booting),
    Pod,
}

pub struct Launched(Starting);

enum Starting {
    Child(Child),
    Machine(Booting),
    Pod,
}

type Booting = MaybeDone<LocalBoxFuture<'static, Result<vm::Started>>>;

struct Child {
    process: Process,
    socket: UnixStream,
    /// Where bubblewrap says which process it has started, unless we have made the network.
    report: pipe::Receiver,
    listener: Option<TcpListener>,
}

impl Prepared {
    /// A machine goes on starting for as long as `work` takes.
    pub async fn meanwhile<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let Preparation::Machine(booting) = &mut self.0 else { return Ok(work()) };
        let booting = booting.then(|()| std::future::pending());
        tokio::select! { biased; never = booting => never, done = tokio::task::spawn_blocking(work) => Ok(done?) }
    }

    /// Starts the back end, without waiting for the guest. Fails with [`NoOverlays`] where they cannot be mounted.
    pub fn launch(self, spec: &Spec) -> Result<Launched> {
        let child = match self.0 {
            Preparation::Machine(booting) => return Ok(Launched(Starting::Machine(booting))),
            Preparation::Pod => return Ok(Launched(Starting::Pod)),
            Preparation::None => spec.spawn(None, None),
            Preparation::Network(Ok((namespaces, listener))) => spec.spawn(Some(&namespaces), Some(listener)),
            Preparation::Network(Err(error)) => Err(NoOverlays(error).into()),
        };
        Ok(Launched(Starting::Child(child.context(could_not_start(spec.backend))?)))
    }
}

impl Spec {
    /// Without overlays, if the kernel has none to give and no image needs them.
    pub fn launch_somehow(&mut self) -> Result<Launched> {
        match self.launch() {
            Err(error) if error.is::<crate::NoOverlays>() && self.image.is_none() => {
                self.overlays = false;
                self.launch()
            }
            launched => launched,
        }
    }

    /// Call it, and what follows, on the main thread: the sandbox dies with the thread that started it.
    pub fn prepare(&self) -> Prepared {
        Prepared(if self.pod.is_some() {
            Preparation::Pod
        } else if self.backend.is_vm() {
            let spec = self.clone();
            let mut booting = maybe_done(async move { vm::start(&spec).await }.boxed_local());
            // That gets as far as starting the VMM.
            (&mut booting).now_or_never();
            Preparation::Machine(booting)
        } else if self.backend.isolates() && self.overlays {
            Preparation::Network(Namespaces::new().and_then(|namespaces| {
                let listener = namespaces.furnish()?;
                Ok((namespaces, listener))
            }))
        } else {
            Preparation::None
        })
    }

    pub fn launch(&self) -> Result<Launched> {
        self.prepare().launch(self)
    }

    fn spawn(&self, namespaces: Option<&Namespaces>, listener: Option<TcpListener>) -> Result<Child> {
        let (socket, theirs) = UnixStream::pair()?;
        for folder in [&self.output, &self.folder.join("tmp")] {
            fs_err::create_dir_all(folder)?;
        }
        let (report, reporter) = io::pipe()?;
        let process = if self.backend.isolates() {
            bwrap::launch(
                self,
                theirs.as_fd(),
                namespaces.map_or(Maker::Bubblewrap(&reporter), Maker::Steading),
            )?
        } else {
            fs_err::write(self.bundle_file(), self.bundle())?;
            // SAFETY: there is nothing to prepare.
            unsafe { CommandLine::new(&self.guest).arg(GUEST_COMMAND).spawn(theirs.as_fd(), &|| Ok(())) }?
        };
        socket.set_nonblocking(true)?;
        Ok(Child { process, socket, report: pipe::Receiver::from_owned_fd(report.into())?, listener })
    }

    /// The words that run the guest inside.
    pub fn guest_command(&self) -> Vec<String> {
        let own = || vec![self.guest.display().to_string(), GUEST_COMMAND.into()];
        if self.backend.isolates() { bwrap::guest_command(self) } else { own() }
    }

    /// All that can be known before the guest answers.
    fn setup(&self) -> Setup {
        Setup {
            environment: environment::variables(self),
            directory: self.directory.clone().into(),
            confinement: self.backend.isolates().then_some(self.limits),
            forwarded: self.network.forwarded.clone(),
            proxy_port: None,
            guest: self.guest_command(),
            image: self.has_image().then(|| image::setup(self)),
            machine: None,
            pod: self.pod.as_ref().map(|_| Volume { folders: self.folders(), has_home: self.is_lasting }),
            executables: self.executables.clone(),
        }
    }
}

impl Launched {
    pub async fn connect(self, spec: &Spec) -> Result<Sandbox> {
        self.connect_and(spec, |_| {}).await
    }

    /// What `begin` sends is on its way while the guest sets itself up.
    pub async fn connect_and(self, spec: &Spec, begin: impl FnOnce(&Link)) -> Result<Sandbox> {
        let mut setup = spec.setup();
        let (mut body, connected) = match self.0 {
            Starting::Child(Child { process, socket, report, listener }) => {
                let connected = in_time(shake_hands(socket, report, listener)).await;
                process.tether.iter().for_each(Tether::release);
                (Body::Process(process), connected)
            }
            Starting::Machine(mut starting) => {
                (&mut starting).await;
                let started = Pin::new(&mut starting).take_output().context("it never started").flatten();
                let (monitor, (link, incoming)) = started.context(could_not_start(spec.backend))?;
                monitor.process.tether.iter().for_each(Tether::release);
                (Body::Machine(monitor), Ok((link, incoming, None)))
            }
            Starting::Pod => {
                let (tenant, (link, incoming)) =
                    Box::pin(pod::start(spec)).await.context(could_not_start(spec.backend))?;
                (Body::Pod(Box::new(tenant)), Ok((link, incoming, None)))
            }
        };
        let setting_up = async {
            let (link, incoming, listener) = connected?;
            let address = listener.as_ref().map(TcpListener::local_addr).transpose()?;
            setup.proxy_port = address.map(|address| address.port());
            setup.machine = spec.backend.is_vm().then(|| vm::identity(spec)).transpose()?;
            let mut answer = link.request(&Open::Setup(setup)).await?;
            begin(&link);
            let warnings: Vec<_> = frame::receive(&mut answer).await?;
            Ok((link, (incoming, listener), warnings))
        };
        match in_time(setting_up).await {
            Ok((link, connections, mut warnings)) => {
                if let Body::Machine(monitor) = &mut body {
                    warnings.extend(monitor.warning.take());
                }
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
    mut listener: Option<TcpListener>,
) -> Result<(Link, Incoming, Option<TcpListener>)> {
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
        Backend::Kubernetes => "could not start the pod",
        Backend::Host => "could not start the guest",
    }
}
