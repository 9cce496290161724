//! A sandbox's ports on the host's loopback.

use std::fmt;
use std::net::Ipv4Addr;
use std::num::NonZeroU16;
use std::rc::Rc;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use wire::link::{Link, Stream};
use wire::network::Listener;
use wire::{Ack, Open, frame, limits};

use super::supervisor::Supervisor;

const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// The link's streams are also the broker's and the commands'.
const CONNECTIONS: usize = limits::STREAMS / 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Spelling", into = "String")]
pub struct Port {
    pub host: u16,
    pub inside: u16,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a port, such as 3000 or \"8080:3000\"")]
enum Spelling {
    Number(u64),
    Text(String),
}

impl FromStr for Port {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, inside) = text.split_once(':').unwrap_or((text, text));
        match [host, inside].map(|number| number.trim().parse::<NonZeroU16>()) {
            [Ok(host), Ok(inside)] => Ok(Self { host: host.get(), inside: inside.get() }),
            _ => Err("a port is a number up to 65535, or HOST:INSIDE"),
        }
    }
}

impl TryFrom<Spelling> for Port {
    type Error = &'static str;

    fn try_from(spelling: Spelling) -> Result<Self, Self::Error> {
        match spelling {
            Spelling::Number(number) => number.to_string().parse(),
            Spelling::Text(text) => text.parse(),
        }
    }
}

impl From<Port> for String {
    fn from(port: Port) -> Self {
        port.to_string()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host == self.inside {
            write!(f, "{}", self.host)
        } else {
            write!(f, "{}:{}", self.host, self.inside)
        }
    }
}

/// A connection to a program in the sandbox.
pub(super) async fn connect(link: &Link, listener: Listener) -> Result<Stream> {
    let mut stream = link.request(&Open::Connect(listener)).await?;
    frame::receive::<Ack>(&mut stream).await?.map_err(anyhow::Error::msg).map(|()| stream)
}

impl Supervisor {
    /// Makes these the published ones. Returns those that could not be, with the reason.
    pub(super) async fn publish(self: &Rc<Self>, ports: &[Port]) -> Vec<(Port, String)> {
        let gone: Vec<_> = self.ports.borrow_mut().extract_if(.., |port, _| !ports.contains(port)).collect();
        for (_, listening) in gone {
            listening.abort();
            let _ = listening.await;
        }
        let mut failures = Vec::new();
        for &port in ports.iter().filter(|port| !self.ports.borrow().contains_key(port)) {
            match TcpListener::bind((Ipv4Addr::LOCALHOST, port.host)).await {
                Ok(listener) => drop(
                    self.ports.borrow_mut().insert(port, spawn_local(self.clone().listen(listener, port))),
                ),
                Err(error) => failures.push((port, error.to_string())),
            }
        }
        failures
    }

    async fn listen(self: Rc<Self>, listener: TcpListener, port: Port) {
        let connections = std::sync::Arc::new(Semaphore::new(CONNECTIONS));
        while let Ok(turn) = connections.clone().acquire_owned().await {
            let Ok((client, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let supervisor = self.clone();
            spawn_local(async move { (supervisor.carry(client, port.inside).await, turn) });
        }
    }

    async fn carry(&self, mut client: TcpStream, port: u16) -> Result<()> {
        let _use = self.begin_use().await?;
        client.set_nodelay(true)?;
        let mut server =
            connect(&self.sandbox.link, Listener::Port { host: "localhost".into(), port }).await?;
        Ok(wire::link::splice(&mut client, &mut server).await?)
    }
}
