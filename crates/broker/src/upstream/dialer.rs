//! Opens connections. A name is resolved once, and only the addresses that were checked are dialled.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures_util::future::{BoxFuture, select_ok};
use http::Uri;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::TcpStream;
use tower_service::Service;

use crate::policy::address::is_private;
use crate::policy::place::{Host, Origin, Scheme};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long one address gets before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// TLS reads in small pieces. This many bytes are fetched with one system call.
const READ_BYTES: usize = 128 << 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    Public,
    /// The operator named the host.
    Anywhere,
}

#[derive(Debug, thiserror::Error)]
#[error("{0} has a private address")]
pub(crate) struct PrivateAddress(pub(crate) Host);

type Resolver = Arc<dyn Fn(String) -> BoxFuture<'static, io::Result<Vec<IpAddr>>> + Send + Sync>;

#[derive(Clone)]
pub(super) struct Dialer {
    proxies: Arc<Matcher>,
    fixed: Arc<HashMap<Host, IpAddr>>,
    resolver: Resolver,
    reach: Reach,
}

impl Dialer {
    pub(super) fn new(fixed: HashMap<Host, IpAddr>) -> Self {
        let resolve = async |name: String| {
            Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect())
        };
        let resolver: Resolver = Arc::new(move |name| Box::pin(resolve(name)));
        Self {
            proxies: Arc::new(Matcher::from_env()),
            fixed: Arc::new(fixed),
            resolver,
            reach: Reach::Public,
        }
    }

    pub(super) fn with_reach(&self, reach: Reach) -> Self {
        Self { reach, ..self.clone() }
    }

    pub(super) fn proxy_for(&self, origin: &Origin) -> Option<Intercept> {
        let is_local = match &origin.host {
            Host::Name(name) => name == "localhost",
            Host::Address(address) => address.is_loopback(),
        };
        let scheme = if origin.scheme == Scheme::Http { "http" } else { "https" };
        let uri = format!("{scheme}://{}:{}", origin.host, origin.port).parse().ok()?;
        self.proxies.intercept(&uri).filter(|_| !is_local && !self.fixed.contains_key(&origin.host))
    }

    pub(super) async fn resolve(&self, origin: &Origin) -> Result<Vec<SocketAddr>> {
        if let Some(address) = self.fixed.get(&origin.host) {
            return Ok(vec![SocketAddr::new(*address, origin.port)]);
        }
        let addresses = match &origin.host {
            Host::Address(address) => vec![*address],
            Host::Name(name) => {
                (self.resolver)(name.clone()).await.with_context(|| format!("could not resolve {name}"))?
            }
        };
        if self.reach == Reach::Public && addresses.iter().copied().any(is_private) {
            return Err(PrivateAddress(origin.host.clone()).into());
        }
        Ok(addresses.into_iter().map(|address| SocketAddr::new(address, origin.port)).collect())
    }

    /// Behind a proxy, public names often do not resolve here at all. Those are the proxy's to judge.
    pub(super) async fn check_for_proxy(&self, origin: &Origin) -> Result<()> {
        match self.resolve(origin).await {
            Err(error) if error.is::<PrivateAddress>() => Err(error),
            _ => Ok(()),
        }
    }

    /// A connection that ends at `origin`.
    pub(super) async fn tunnel(&self, origin: &Origin) -> Result<TcpStream> {
        let connecting = async {
            let Some(proxy) = self.proxy_for(origin) else { return race(self.resolve(origin).await?).await };
            self.check_for_proxy(origin).await?;
            let tunnel = Tunnel::new(proxy.uri().clone(), proxy_connector(&proxy)?);
            let mut tunnel = proxy.basic_auth().into_iter().cloned().fold(tunnel, Tunnel::with_auth);
            let stream = tunnel.call(format!("https://{}:{}", origin.host, origin.port).parse()?).await;
            Ok(stream.with_context(|| format!("through the proxy {}", proxy.uri()))?.into_inner())
        };
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, connecting)
            .await
            .ok()
            .context("connecting timed out")??;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    async fn dial(self, uri: Uri) -> Result<Socket> {
        let origin = Origin::of(&uri).map_err(anyhow::Error::msg)?;
        let (stream, is_proxy) = match self.proxy_for(&origin).filter(|_| origin.scheme == Scheme::Http) {
            Some(proxy) => (proxy_connector(&proxy)?.call(proxy.uri().clone()).await?.into_inner(), true),
            None => (self.tunnel(&origin).await?, false),
        };
        Ok(Socket { stream: BufReader::with_capacity(READ_BYTES, stream), is_proxy })
    }
}

fn proxy_connector(proxy: &Intercept) -> Result<HttpConnector> {
    ensure!(
        proxy.uri().scheme_str() == Some("http"),
        "the proxy {} is not an http:// proxy, which is the only kind supported",
        proxy.uri()
    );
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    Ok(connector)
}

async fn race(addresses: Vec<SocketAddr>) -> Result<TcpStream> {
    ensure!(!addresses.is_empty(), "the host has no address");
    let attempt = |(turn, address): (u32, SocketAddr)| {
        Box::pin(async move {
            if turn > 0 {
                tokio::time::sleep(HEAD_START * turn).await;
            }
            TcpStream::connect(address).await
        })
    };
    // The families take turns, so that a broken IPv6 route costs one head start.
    let (first, second): (Vec<_>, Vec<_>) =
        addresses.iter().partition(|address| address.is_ipv4() == addresses[0].is_ipv4());
    let turns = (0..).step_by(2).zip(first).chain((1..).step_by(2).zip(second));
    Ok(select_ok(turns.map(attempt)).await?.0)
}

impl Service<Uri> for Dialer {
    type Response = TokioIo<Socket>;
    type Error = DialError;
    type Future = BoxFuture<'static, Result<Self::Response, DialError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), DialError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let dialer = self.clone();
        // Boxed as itself, so that the caller can still tell a refusal from a failure.
        let boxed = |error: anyhow::Error| {
            error.downcast::<PrivateAddress>().map_or_else(DialError::from, DialError::from)
        };
        Box::pin(async move { dialer.dial(uri).await.map(TokioIo::new).map_err(boxed) })
    }
}

type DialError = Box<dyn std::error::Error + Send + Sync>;

pub(super) struct Socket {
    stream: BufReader<TcpStream>,
    /// Requests on it must name their whole URL.
    is_proxy: bool,
}

impl Connection for Socket {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_proxy)
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let was_empty = self.stream.buffer().is_empty();
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        // A server that writes an event in small pieces waits for each acknowledgement, for up to 40 ms.
        if read.is_ready() && was_empty && self.stream.buffer().is_empty() {
            let _ = self.stream.get_ref().set_quickack(true);
        }
        read
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    /// Each look-up gets the next answer.
    fn answering(answers: &'static [&'static [&'static str]]) -> (Dialer, Arc<AtomicUsize>) {
        let asked = Arc::new(AtomicUsize::new(0));
        let count = asked.clone();
        let resolver: Resolver = Arc::new(move |_| {
            let answer =
                answers[count.fetch_add(1, Ordering::Relaxed)].iter().map(|address| address.parse().unwrap());
            Box::pin(std::future::ready(Ok(answer.collect())))
        });
        (
            Dialer {
                resolver,
                proxies: Arc::new(Matcher::builder().build_lossy()),
                ..Dialer::new(HashMap::new())
            },
            asked,
        )
    }

    #[tokio::test]
    async fn a_name_is_judged_by_each_answer_and_by_all_of_it() {
        let (dialer, _) = answering(&[&["8.8.8.8"], &["127.0.0.1"], &["8.8.8.8", "::ffff:10.0.0.1"]]);
        let origin = Origin::parse(Scheme::Https, "rebinding.test").unwrap();
        assert_eq!(dialer.resolve(&origin).await.unwrap(), ["8.8.8.8:443".parse().unwrap()]);
        for _ in 0..2 {
            assert!(dialer.resolve(&origin).await.unwrap_err().is::<PrivateAddress>());
        }
    }

    #[tokio::test]
    async fn the_address_that_was_checked_is_the_one_that_is_dialled() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (dialer, asked) = answering(&[&["127.0.0.1"], &["127.0.0.2"]]);
        let origin =
            Origin::parse(Scheme::Tcp, &format!("a.test:{}", listener.local_addr().unwrap().port())).unwrap();
        let stream = dialer.with_reach(Reach::Anywhere).tunnel(&origin).await.unwrap();
        assert_eq!(
            (stream.peer_addr().unwrap(), asked.load(Ordering::Relaxed)),
            (listener.local_addr().unwrap(), 1)
        );
    }
}
