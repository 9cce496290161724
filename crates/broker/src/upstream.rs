//! The way out to real servers: through the host's own proxy, with certificates always verified.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::uri::Scheme;
use http::{Request, Response, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tower_service::Service;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Default)]
pub struct UpstreamSettings {
    /// Trusted beside the system's roots.
    pub extra_ca: Option<PathBuf>,
    /// Names with a fixed address.
    pub hosts: BTreeMap<String, IpAddr>,
}

#[derive(Clone)]
pub struct Upstream(Arc<Clients>);

struct Clients {
    dialer: Dialer,
    extra_roots: Vec<CertificateDer<'static>>,
    plain: Client<Dialer, Full<Bytes>>,
    /// Reading the system's roots takes milliseconds, which a local server should not cost.
    secure: OnceCell<Client<HttpsConnector<Dialer>, Full<Bytes>>>,
}

impl Upstream {
    pub fn new(settings: UpstreamSettings) -> Result<Self> {
        let mut extra_roots = Vec::new();
        if let Some(path) = &settings.extra_ca {
            let pem = fs_err::read_to_string(path).context("could not read network.extra_ca")?;
            extra_roots.extend(
                CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes()).flatten(),
            );
            ensure!(!extra_roots.is_empty(), "{} holds no PEM certificate", path.display());
        }
        let dialer = Dialer { proxies: Arc::new(Matcher::from_env()), hosts: Arc::new(settings.hosts) };
        let plain = builder().build(dialer.clone());
        Ok(Self(Arc::new(Clients { dialer, extra_roots, plain, secure: OnceCell::new() })))
    }

    /// Gets ready for a request to `uri` while other things start.
    pub(crate) fn warm_up(&self, uri: &Uri) {
        if uri.scheme() == Some(&Scheme::HTTPS) {
            let upstream = self.clone();
            tokio::spawn(async move { upstream.secure().await.map(drop) });
        }
    }

    /// Follows no redirect.
    pub(crate) async fn send(&self, mut request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
        if request.uri().scheme() == Some(&Scheme::HTTPS) {
            return Ok(self.secure().await?.request(request).await?);
        }
        if let Some(login) =
            self.0.dialer.proxy_for(request.uri()).and_then(|proxy| proxy.basic_auth().cloned())
        {
            request.headers_mut().insert(http::header::PROXY_AUTHORIZATION, login);
        }
        Ok(self.0.plain.request(request).await?)
    }

    async fn secure(&self) -> Result<&Client<HttpsConnector<Dialer>, Full<Bytes>>> {
        let build = async || {
            let system = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await?;
            let mut roots = rustls::RootCertStore::empty();
            roots.add_parsable_certificates(
                system.certs.into_iter().chain(self.0.extra_roots.iter().cloned()),
            );
            let tls = rustls::ClientConfig::builder_with_provider(cryptography());
            let tls = tls
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots)
                .with_no_client_auth();
            let connector =
                HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_all_versions();
            Ok(builder().build(connector.wrap_connector(self.0.dialer.clone())))
        };
        self.0.secure.get_or_try_init(build).await
    }
}

#[expect(deprecated, reason = "the alternative, aws-lc, takes 20 ms to seed itself: more than a whole start")]
fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn builder() -> hyper_util::client::legacy::Builder {
    let mut builder = Client::builder(TokioExecutor::new());
    builder.pool_timer(TokioTimer::new());
    builder
}

#[derive(Clone)]
struct Dialer {
    proxies: Arc<Matcher>,
    hosts: Arc<BTreeMap<String, IpAddr>>,
}

impl Dialer {
    fn fixed_address(&self, uri: &Uri) -> Option<IpAddr> {
        let host = uri.host()?;
        self.hosts.iter().find(|(name, _)| name.eq_ignore_ascii_case(host)).map(|(_, address)| *address)
    }

    fn proxy_for(&self, uri: &Uri) -> Option<Intercept> {
        let host = uri.host()?.trim_matches(['[', ']']);
        let is_local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        self.proxies.intercept(uri).filter(|_| !is_local && self.fixed_address(uri).is_none())
    }

    async fn dial(self, uri: Uri) -> Result<Socket> {
        let mut connector = HttpConnector::new();
        connector.enforce_http(false);
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let is_secure = uri.scheme() == Some(&Scheme::HTTPS);
        let proxy = self.proxy_for(&uri);
        let stream = match (&proxy, self.fixed_address(&uri)) {
            (Some(proxy), _) if proxy.uri().scheme() != Some(&Scheme::HTTP) => {
                anyhow::bail!(
                    "the proxy {} is not an http:// proxy, which is the only kind supported",
                    proxy.uri()
                )
            }
            (Some(proxy), _) if is_secure => {
                let tunnel = Tunnel::new(proxy.uri().clone(), connector);
                let mut tunnel = proxy.basic_auth().into_iter().cloned().fold(tunnel, Tunnel::with_auth);
                tunnel.call(uri).await.with_context(|| format!("through the proxy {}", proxy.uri()))?
            }
            (Some(proxy), _) => connector.call(proxy.uri().clone()).await?,
            (None, Some(address)) => {
                let port = uri.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
                connector.call(format!("tcp://{}", std::net::SocketAddr::new(address, port)).parse()?).await?
            }
            (None, None) => connector.call(uri).await?,
        };
        Ok(Socket { stream: stream.into_inner(), is_proxy: proxy.is_some() && !is_secure })
    }
}

impl Service<Uri> for Dialer {
    type Response = TokioIo<Socket>;
    type Error = anyhow::Error;
    type Future = BoxFuture<'static, Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let dialer = self.clone();
        Box::pin(async move { dialer.dial(uri).await.map(TokioIo::new) })
    }
}

struct Socket {
    stream: TcpStream,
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
        // A server that writes an event in small pieces waits for each acknowledgement, for up to 40 ms.
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        if read.is_ready() {
            let _ = self.stream.set_quickack(true);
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
