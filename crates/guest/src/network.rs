//! The sandbox's end of the network: a proxy port for programs that know of it, and names that resolve to
//! loopback for those that do not. Either way the bytes go over the link, and nothing is decided here.

use std::cell::{OnceCell, RefCell};
use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, ResourceRecord, TYPE};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UdpSocket, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use wire::link::{Link, Side, Stream};
use wire::network::{Dial, Listener, NAME_SERVER};
use wire::{Ack, Setup, frame, limits};

/// Each name gets the next address after this one, and that tells where a connection was meant to go.
const FIRST_ADDRESS: u32 = Ipv4Addr::new(127, 128, 0, 1).to_bits();
const NAMES: usize = 65_536;
const LISTENERS: usize = 256;
/// Short, so that a rule for a new port takes effect.
const ANSWER_SECONDS: u32 = 5;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) struct Network {
    pub(crate) proxy: SocketAddr,
    pub(crate) warning: OnceCell<String>,
    link: RefCell<Option<Link>>,
    connections: Semaphore,
    addresses: RefCell<HashMap<String, Ipv4Addr>>,
    names: RefCell<HashMap<IpAddr, String>>,
    listening: RefCell<HashSet<SocketAddr>>,
}

/// Starts listening. With a `proxy_port`, the broker itself listens there. Unless the network `is_own`, the usual
/// ports would be the host's.
pub(crate) async fn start(proxy_port: Option<u16>, is_own: bool) -> Result<Rc<Network>> {
    let (proxy, listener) = match proxy_port {
        Some(port) => ((Ipv4Addr::LOCALHOST, port).into(), None),
        None => {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            (listener.local_addr()?, Some(listener))
        }
    };
    let (warning, link, addresses, names, listening) = Default::default();
    let connections = Semaphore::new(limits::CONNECTIONS);
    let network = Rc::new(Network { proxy, warning, link, connections, addresses, names, listening });
    if let Some(listener) = listener {
        spawn_local(network.clone().accept(listener, true));
    }
    if is_own && let Err(error) = network.clone().capture().await {
        let _ = network
            .warning
            .set(format!("programs that ignore proxy variables will have no network: {error}"));
    }
    Ok(network)
}

pub(crate) fn add_variables(setup: &mut Setup, proxy: SocketAddr) {
    let guest = wire::shell_line(&setup.guest);
    let mut set = |name: &str, value: OsString| setup.environment.push((name.into(), value));
    for name in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
        set(name, format!("http://{proxy}").into());
    }
    for name in ["no_proxy", "NO_PROXY"] {
        set(name, "localhost,127.0.0.1,::1,0.0.0.0".into());
    }
    set("GIT_SSH_COMMAND", format!("{guest} {} {proxy}", crate::ssh::COMMAND).into());
    set("GIT_SSH_VARIANT", "ssh".into());
}

/// Carries a connection from the host to a program in here.
pub(crate) async fn connect(listener: Listener, mut stream: Stream) -> Result<()> {
    async fn relay(
        server: io::Result<impl AsyncRead + AsyncWrite + Unpin>,
        stream: &mut Stream,
    ) -> Result<()> {
        let answer: Ack = server.as_ref().map(drop).map_err(ToString::to_string);
        frame::send(stream, &answer).await?;
        Ok(wire::link::splice(&mut server?, stream).await?)
    }
    match listener {
        Listener::Socket(path) => relay(UnixStream::connect(path).await, &mut stream).await,
        Listener::Port { host, port } => {
            let server = TcpStream::connect((host, port)).await;
            relay(server.and_then(|server| server.set_nodelay(true).map(|()| server)), &mut stream).await
        }
    }
}

/// The port stays open for as long as the host keeps the stream.
pub(crate) async fn keep_door(mut stream: Stream) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    frame::send(&mut stream, &listener.local_addr()?.port()).await?;
    let (link, mut incoming) = Link::connect(stream, Side::Guest).await?;
    let relaying = async {
        loop {
            let (mut client, link) = (next_client(&listener).await, link.clone());
            spawn_local(async move { wire::link::splice(&mut client, &mut link.open().await?).await });
        }
    };
    tokio::select! { never = relaying => never, _ = incoming.next() => Ok(()) }
}

async fn next_client(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await.and_then(|(client, _)| client.set_nodelay(true).map(|()| client)) {
            Ok(client) => return client,
            // Out of descriptors: the connection waits in the backlog.
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

impl Network {
    /// A machine may be taken over by one host after another.
    pub(crate) fn lead_to(self: &Rc<Self>, link: Link, setup: &Setup) {
        self.link.replace(Some(link));
        for (host, address) in setup.forwarded.iter().filter(|_| setup.confinement.is_some()) {
            self.names.borrow_mut().entry(address.ip()).or_insert(host.clone());
            self.listen(*address);
        }
    }

    async fn dial(&self, dial: &Dial) -> io::Result<Stream> {
        let link = self.link.borrow().clone();
        link.ok_or(io::ErrorKind::NotConnected)?.request(dial).await
    }

    async fn capture(self: Rc<Self>) -> io::Result<()> {
        for port in [80, 443] {
            spawn_local(self.clone().accept(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await?, false));
        }
        let socket = UdpSocket::bind((NAME_SERVER, 53)).await?;
        spawn_local(async move {
            let mut query = [0; 1500];
            while let Ok((length, client)) = socket.recv_from(&mut query).await {
                if let Some(answer) = self.answer(&query[..length]).await {
                    let _ = socket.send_to(&answer, client).await;
                }
            }
        });
        Ok(())
    }

    /// Every name exists. The look-up itself never leaves the machine.
    async fn answer(self: &Rc<Self>, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let question = query.questions.first()?;
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        if question.qtype == QTYPE::TYPE(TYPE::A) {
            let name = question.qname.to_string().to_lowercase();
            let address = self.address_of(&name)?;
            for port in self.ports_of(name).await.unwrap_or_default() {
                self.listen((address, port).into());
            }
            reply.answers.push(ResourceRecord::new(
                question.qname.clone(),
                CLASS::IN,
                ANSWER_SECONDS,
                RData::A(address.into()),
            ));
        }
        reply.build_bytes_vec_compressed().ok()
    }

    fn address_of(&self, name: &str) -> Option<Ipv4Addr> {
        let mut addresses = self.addresses.borrow_mut();
        if !addresses.contains_key(name) && addresses.len() < NAMES {
            let address = Ipv4Addr::from_bits(FIRST_ADDRESS + addresses.len() as u32);
            addresses.insert(name.to_owned(), address);
            self.names.borrow_mut().insert(address.into(), name.to_owned());
        }
        addresses.get(name).copied()
    }

    async fn ports_of(&self, name: String) -> io::Result<Vec<u16>> {
        frame::receive(&mut self.dial(&Dial::Ports(name)).await?).await
    }

    /// A port that a program of the sandbox's has taken stays that program's.
    fn listen(self: &Rc<Self>, address: SocketAddr) {
        let mut listening = self.listening.borrow_mut();
        if matches!(address.port(), 80 | 443) || listening.contains(&address) || listening.len() >= LISTENERS
        {
            return;
        }
        let bound = std::net::TcpListener::bind(address)
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
        if let Ok(listener) = bound.and_then(TcpListener::from_std) {
            listening.insert(address);
            spawn_local(self.clone().accept(listener, false));
        }
    }

    async fn accept(self: Rc<Self>, listener: TcpListener, is_proxy: bool) {
        loop {
            spawn_local(self.clone().relay(next_client(&listener).await, is_proxy));
        }
    }

    async fn relay(self: Rc<Self>, mut client: TcpStream, is_proxy: bool) -> Result<()> {
        let _turn = self.connections.acquire().await?;
        let dialled = client.local_addr()?;
        let host =
            || self.names.borrow().get(&dialled.ip()).cloned().unwrap_or_else(|| dialled.ip().to_string());
        let dial = if is_proxy { Dial::Proxy } else { Dial::Direct { host: host(), port: dialled.port() } };
        let mut stream = self.dial(&dial).await?;
        Ok(wire::link::splice(&mut client, &mut stream).await?)
    }
}
