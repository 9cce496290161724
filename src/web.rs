//! The web page and its JSON API. Connections share the service's one thread with the chat channels, so the log
//! is read on other threads, and `diff` and `apply` run as processes of their own.

mod assets;
mod changes;
mod guard;
mod metrics;
mod query;
mod questions;
mod reply;
mod routes;
mod sessions;
mod spending;
mod talk;
mod token;

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use diagnostic::{Advise, problem};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;

use self::guard::Guard;
use self::routes::Site;
use self::token::Token;
use crate::ending::bad_usage;
use crate::home::Home;
use crate::resident::Tenants;

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 7171);
/// Further ones wait, so that they cannot use up the agents' file descriptors.
const CONNECTIONS: usize = 256;
/// A browser also sends the cookies of every other program on this host.
const HEAD_BYTES: usize = 64 << 10;
/// For a request's head, and then for its body.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "address")]
    pub listen: SocketAddr,
    /// The names by which a reverse proxy is reached.
    hosts: Vec<String>,
}

pub struct Server {
    pub address: SocketAddr,
    listener: TcpListener,
    site: Rc<Site>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { listen: DEFAULT_ADDRESS, hosts: Vec::new() }
    }
}

impl Server {
    pub fn open(
        home: &'static Home,
        settings: &Settings,
        token_file: &Path,
        tenants: Tenants,
    ) -> Result<Self> {
        let guard = Guard::new(Token::kept_in(token_file)?, &settings.hosts).map_err(bad_usage)?;
        let listener = listen(settings.listen)?;
        Ok(Self { address: listener.local_addr()?, listener, site: Rc::new(Site::new(home, guard, tenants)) })
    }

    /// Whoever has it can do all that the page can.
    pub fn link(&self) -> String {
        format!("http://{}/?token={}", self.address, self.site.guard.token.reveal())
    }

    pub async fn serve(self) {
        let places = Arc::new(Semaphore::new(CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((connection, _)) = self.listener.accept().await else {
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                continue;
            };
            let (site, _) = (self.site.clone(), connection.set_nodelay(true));
            spawn_local(async move {
                let answer = async |request| Ok::<_, Infallible>(site.answer(request).await);
                let _ = http1::Builder::new()
                    .timer(TokioTimer::new())
                    .header_read_timeout(PATIENCE)
                    .max_buf_size(HEAD_BYTES)
                    .serve_connection(TokioIo::new(connection), service_fn(answer))
                    .await;
                drop(place);
            });
        }
    }
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    ensure!(
        address.ip().is_loopback(),
        bad_usage(problem(
            format!("web.listen is {address}, but the page listens only on loopback"),
            format!(
                "use {DEFAULT_ADDRESS}, and reach it through an SSH tunnel or a reverse proxy, as docs/web.md shows"
            )
        ))
    );
    let bound = match std::net::TcpListener::bind(address) {
        Err(error) if error.kind() == ErrorKind::AddrInUse && address == DEFAULT_ADDRESS => {
            std::net::TcpListener::bind((address.ip(), 0))
        }
        bound => bound,
    };
    let listener = bound
        .with_context(|| format!("could not listen on {address} for the web page"))
        .hint("give `listen` another port, under [web] in config.toml; 0 is any that is free")?;
    listener.set_nonblocking(true)?;
    Ok(TcpListener::from_std(listener)?)
}

fn address<'de, D: serde::Deserializer<'de>>(source: D) -> Result<SocketAddr, D::Error> {
    let text = String::deserialize(source)?.replace("localhost:", "127.0.0.1:");
    let expected = format!("expected a loopback address and a port, such as \"{DEFAULT_ADDRESS}\"");
    text.parse().map_err(|_| serde::de::Error::custom(expected))
}
