//! The way out to real servers: through the host's own proxy, with certificates always verified.

mod dialer;
mod own;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::uri::Scheme;
use http::{Request, Response, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;

use self::dialer::Dialer;
pub(crate) use self::dialer::{PrivateAddress, Reach};
use crate::policy::place::{Host, Origin};

const BUFFER_BYTES: usize = 256 << 10;

type SecureClient = Client<HttpsConnector<Dialer>, Body>;
const HTTP2_STREAM_WINDOW: u32 = 1 << 20;
/// Room for many streams that nobody reads, so that they do not stall the others.
const HTTP2_CONNECTION_WINDOW: u32 = 128 << 20;

pub(crate) type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

pub(crate) fn whole_body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct UpstreamSettings {
    /// Trusted beside the system's roots.
    pub extra_ca: Option<PathBuf>,
    /// Names with a fixed address, which may be private.
    pub hosts: BTreeMap<String, IpAddr>,
}

#[derive(Clone)]
pub struct Upstream(Arc<Clients>);

struct Clients {
    dialer: Dialer,
    extra_roots: Vec<CertificateDer<'static>>,
    /// Reading the system's roots takes milliseconds, which a local server should not cost.
    tls: OnceCell<ClientConfig>,
    /// A connection to a private address must never serve a request that has no consent to one, so
    /// each reach has its own pools.
    plain: [OnceLock<Client<Dialer, Body>>; 2],
    /// By reach, and then by whether the request needs HTTP/1.1.
    secure: [[OnceLock<SecureClient>; 2]; 2],
}

impl Upstream {
    pub fn new(settings: &UpstreamSettings) -> Result<Self> {
        let mut extra_roots = Vec::new();
        if let Some(path) = &settings.extra_ca {
            let pem = fs_err::read_to_string(path).context("could not read network.extra_ca")?;
            extra_roots.extend(
                CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes()).flatten(),
            );
            ensure!(!extra_roots.is_empty(), "{} holds no PEM certificate", path.display());
        }
        let fixed = |(name, address): (&String, &IpAddr)| {
            Ok((
                Host::parse(name)
                    .map_err(anyhow::Error::msg)
                    .with_context(|| format!("{name:?} in network.hosts"))?,
                *address,
            ))
        };
        let dialer = Dialer::new(settings.hosts.iter().map(fixed).collect::<Result<_>>()?);
        Ok(Self(Arc::new(Clients {
            dialer,
            extra_roots,
            tls: OnceCell::new(),
            plain: Default::default(),
            secure: Default::default(),
        })))
    }

    /// Gets ready for a request to `uri` while other things start.
    pub(crate) fn warm_up(&self, uri: &Uri) {
        if uri.scheme() == Some(&Scheme::HTTPS) {
            let upstream = self.clone();
            tokio::spawn(async move { upstream.tls().await.map(drop) });
        }
    }

    /// Follows no redirect.
    pub(crate) async fn send(&self, mut request: Request<Body>, reach: Reach) -> Result<Response<Incoming>> {
        let dialer = || self.0.dialer.with_reach(reach);
        if request.uri().scheme() != Some(&Scheme::HTTPS) {
            let proxy = Origin::of(request.uri()).ok().and_then(|origin| self.0.dialer.proxy_for(&origin));
            if let Some(proxy) = proxy {
                // Connections to a proxy are not the host's own, so a pooled one says nothing about it.
                dialer().check_for_proxy(&Origin::of(request.uri()).map_err(anyhow::Error::msg)?).await?;
                request.headers_mut().extend(
                    proxy.basic_auth().map(|login| (http::header::PROXY_AUTHORIZATION, login.clone())),
                );
            }
            return Ok(self.0.plain[reach as usize]
                .get_or_init(|| builder().build(dialer()))
                .request(request)
                .await?);
        }
        let (tls, upgrades) = (self.tls().await?, request.headers().contains_key(http::header::UPGRADE));
        let client = self.0.secure[reach as usize][usize::from(upgrades)].get_or_init(|| {
            let connector =
                HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_only().enable_http1();
            builder().build(if upgrades {
                connector.wrap_connector(dialer())
            } else {
                connector.enable_http2().wrap_connector(dialer())
            })
        });
        Ok(client.request(request).await?)
    }

    pub(crate) async fn connect(&self, origin: &Origin, reach: Reach) -> Result<TcpStream> {
        self.0.dialer.with_reach(reach).tunnel(origin).await
    }

    /// For a program that connects by itself.
    pub(crate) async fn checked_address(&self, origin: &Origin, reach: Reach) -> Result<IpAddr> {
        Ok(self
            .0
            .dialer
            .with_reach(reach)
            .resolve(origin)
            .await?
            .first()
            .context("the host has no address")?
            .ip())
    }

    async fn tls(&self) -> Result<&ClientConfig> {
        let build = async || {
            let system = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await?;
            let mut roots = rustls::RootCertStore::empty();
            roots.add_parsable_certificates(
                system.certs.into_iter().chain(self.0.extra_roots.iter().cloned()),
            );
            let tls =
                ClientConfig::builder_with_provider(cryptography()).with_safe_default_protocol_versions()?;
            Ok(tls.with_root_certificates(roots).with_no_client_auth())
        };
        self.0.tls.get_or_try_init(build).await
    }
}

#[expect(deprecated, reason = "the alternative, aws-lc, takes 20 ms to seed itself: more than a whole start")]
pub(crate) fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn builder() -> hyper_util::client::legacy::Builder {
    let mut builder = Client::builder(TokioExecutor::new());
    builder.pool_timer(TokioTimer::new()).http1_max_buf_size(BUFFER_BYTES);
    builder
        .http2_initial_stream_window_size(HTTP2_STREAM_WINDOW)
        .http2_initial_connection_window_size(HTTP2_CONNECTION_WINDOW);
    builder
}
