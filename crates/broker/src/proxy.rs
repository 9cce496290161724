//! The host's end of every connection that a sandbox makes. TLS ends here, under an authority that only
//! this sandbox trusts, unless a rule opens a plain tunnel.

mod authority;
mod body;
mod door;
mod exchange;
mod furnishing;
mod head;
pub(crate) mod push;
mod ssh;
pub(crate) mod websocket;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufStream};
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use wire::limits::{self, CHUNK_BYTES};
use wire::network::Dial;
use wire::{frame, link};

use self::authority::Authority;
pub use self::door::serve_door;
pub use self::furnishing::Furnishing;
use crate::gate::{Purpose, Ticket};
use crate::policy::Mode;
use crate::policy::place::{Access, Host, Origin, Scheme};
use crate::upstream::{Body, whole_body};
use crate::{Denial, Gate};

/// Requests under way at once, over all connections. More are told to come back later.
const REQUESTS: usize = 1024;
const HTTP2_STREAMS: u32 = 100;
const HTTP2_STREAM_WINDOW: u32 = 256 << 10;
const BUFFER_BYTES: usize = 128 << 10;
/// A client that says nothing for this long waits for the server to speak first, so it is not HTTP.
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(15);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const TLS_HANDSHAKE: u8 = 0x16;

trait Io: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Io for T {}

#[derive(Clone)]
pub struct Proxy {
    gate: Gate,
    authority: Arc<Authority>,
    requests: Arc<Semaphore>,
}

impl Proxy {
    pub fn new(gate: Gate) -> Result<Self> {
        Ok(Self {
            gate,
            authority: Arc::new(Authority::new()?),
            requests: Arc::new(Semaphore::new(REQUESTS)),
        })
    }

    /// In PEM. Its key never leaves this process.
    pub fn certificate(&self) -> &str {
        &self.authority.certificate
    }

    /// Serves a sandbox's connections in the background, until its link closes. The listener is one inside the
    /// sandbox, where the back end can give that.
    pub fn attend(self, connections: Option<(link::Incoming, Option<TcpListener>)>) {
        connections.map(|(relayed, direct)| tokio::spawn(self.serve(relayed, direct)));
    }

    /// For a client on the host, whose requests each name their whole URL. Dropping it ends the connections.
    pub async fn serve_socket(self, listener: tokio::net::UnixListener) {
        let mut connections = tokio::task::JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            match listener.accept().await {
                Ok((client, _)) => drop(connections.spawn(self.clone().serve_http(client, None))),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    pub(crate) async fn serve(self, mut incoming: link::Incoming, listener: Option<TcpListener>) {
        let relayed = async {
            while let Some(stream) = incoming.next().await {
                // A connection that fails is dropped, which tells the client.
                tokio::spawn(self.clone().accept(stream));
            }
        };
        match listener {
            Some(listener) => tokio::select! { () = relayed => {}, _ = self.listen(listener) => {} },
            None => relayed.await,
        }
    }

    async fn listen(&self, listener: TcpListener) -> Result<()> {
        let connections = Arc::new(Semaphore::new(limits::CONNECTIONS));
        loop {
            let turn = connections.clone().acquire_owned().await?;
            match listener.accept().await.and_then(|(client, _)| client.set_nodelay(true).map(|()| client)) {
                Ok(client) => {
                    // The closure goes wherever the connection does, a tunnel too, and the turn with it.
                    let (reader, writer) = client.into_split();
                    let reader = tokio_util::io::InspectReader::new(reader, move |_| _ = &turn);
                    tokio::spawn(self.clone().serve_http(tokio::io::join(reader, writer), None));
                }
                // Out of descriptors: the connection waits in the backlog.
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    async fn accept(self, mut stream: link::Stream) -> Result<()> {
        match timeout(limits::ACK_TIMEOUT, frame::receive_within(&mut stream, limits::DIAL_BYTES)).await?? {
            Dial::Ports(name) => frame::send(&mut stream, &self.ports(&name)?).await?,
            Dial::Proxy => self.serve_http(stream, None).await,
            Dial::Direct { host, port } => {
                let host = Host::parse(&host).map_err(anyhow::Error::msg)?;
                match self.open_tunnel(&host, port).await {
                    Some(Ok(tunnel)) => tunnel.relay(stream).await,
                    Some(Err(_)) => {}
                    None => self.intercept(stream, host, port).await?,
                }
            }
        }
        Ok(())
    }

    /// The ports that rules name for a host, so that the guest can listen there. No name is resolved.
    fn ports(&self, name: &str) -> Result<Vec<u16>> {
        let (host, policy) = (Host::parse(name).map_err(anyhow::Error::msg)?, self.gate.policy()?);
        Ok(policy
            .rules()
            .filter(|rule| rule.names(&host) && rule.scheme != Scheme::Ssh)
            .map(|rule| rule.port)
            .collect())
    }

    /// `None` unless a tcp rule names the place.
    async fn open_tunnel(&self, host: &Host, port: u16) -> Option<Result<Tunnel, Response<Body>>> {
        let (access, policy) = (Access::tunnel(host.clone(), port), self.gate.policy().ok()?);
        if policy.mode == Mode::None || !policy.rules().any(|rule| rule.allows(&access)) {
            return None;
        }
        let opening = async {
            let admitted = self.gate.admit(access, None).await.map_err(denied)?;
            let mut ticket = self.gate.issue(&admitted, Purpose::default()).map_err(denied)?;
            let server = ticket.connect().await.map_err(|error| failed(&mut ticket, &error))?;
            Ok(Tunnel { ticket, server })
        };
        Some(opening.await)
    }

    async fn intercept(self, client: impl Io, host: Host, port: u16) -> Result<()> {
        // Several TLS records then go in one write.
        let mut client = BufStream::with_capacity(0x1000, CHUNK_BYTES + 0x1000, client);
        let start = timeout(FIRST_BYTE_TIMEOUT, client.fill_buf()).await.unwrap_or(Ok(b"\0"))?;
        let is_http = || start.iter().take_while(|&&b| b != b' ').all(u8::is_ascii_uppercase);
        match start.first() {
            None => {}
            Some(&TLS_HANDSHAKE) => {
                let client = timeout(limits::ACK_TIMEOUT, self.accept_tls(client, &host)).await??;
                self.serve_http(client, Some(Origin { scheme: Scheme::Https, host, port })).await;
            }
            Some(_) if is_http() => {
                self.serve_http(client, Some(Origin { scheme: Scheme::Http, host, port })).await
            }
            // Only to have its denial logged, with the rule that would lift it.
            Some(_) => drop(self.gate.admit(Access::tunnel(host, port), None).await),
        }
        Ok(())
    }

    async fn accept_tls<T: Io>(&self, client: T, host: &Host) -> Result<impl Io + use<T>> {
        let start = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), client).await?;
        if let Some(name) =
            start.client_hello().server_name().filter(|name| Host::parse(name).as_ref() != Ok(host))
        {
            let reason = "the TLS server name is not the host that the connection was opened to";
            anyhow::bail!(self.gate.refuse("CONNECT", &host.to_string(), &format!("https://{name}"), reason));
        }
        start.into_stream(self.authority.settings_for(host)?).await.context("the TLS handshake failed")
    }

    /// `origin` is where the connection was opened to. Without one, each request names its own.
    fn serve_http(self, client: impl Io, origin: Option<Origin>) -> BoxFuture<'static, ()> {
        Box::pin(serve(client, self.requests.clone(), move |request, permit| {
            let (proxy, origin) = (self.clone(), origin.clone());
            async move {
                match request.method() {
                    &Method::CONNECT if origin.is_none() => proxy.connect(request).await,
                    _ => exchange::forward(&proxy.gate, origin.as_ref(), request, permit).await,
                }
            }
        }))
    }

    /// Unless it is a tunnel, the answer is always yes: a client shows only a denial that comes inside.
    async fn connect(self, mut request: Request<Incoming>) -> Result<Response<Body>, Response<Body>> {
        let authority = request.uri().authority().map_or("", |authority| authority.as_str());
        let Origin { host, port, .. } = Origin::parse(Scheme::Tcp, authority)
            .map_err(|reason| denied(self.gate.refuse("CONNECT", "", "", reason)))?;
        let upgrade = hyper::upgrade::on(&mut request);
        if request.headers().contains_key(wire::network::GIT_SERVICE) {
            ssh::open(&self.gate, Origin { scheme: Scheme::Ssh, host, port }, request.headers(), upgrade)
                .await?;
            return Ok(plain(StatusCode::OK, String::new()));
        }
        let tunnel = self.open_tunnel(&host, port).await.transpose()?;
        tokio::spawn(async move {
            let client = TokioIo::new(upgrade.await?);
            match tunnel {
                Some(tunnel) => tunnel.relay(client).await,
                None => self.intercept(client, host, port).await?,
            }
            anyhow::Ok(())
        });
        Ok(Response::new(whole_body("")))
    }
}

/// An error of `answer` is an answer too: ours, in the server's place.
async fn serve<F>(
    client: impl Io,
    requests: Arc<Semaphore>,
    answer: impl Fn(Request<Incoming>, OwnedSemaphorePermit) -> F + Send + 'static,
) where
    F: Future<Output = Result<Response<Body>, Response<Body>>> + Send + 'static,
{
    let service = service_fn(move |request: Request<Incoming>| {
        let is_head = request.method() == Method::HEAD;
        let answering = requests.clone().try_acquire_owned().map(|permit| answer(request, permit));
        async move {
            let response = match answering {
                Ok(answering) => answering.await.unwrap_or_else(|refusal| refusal),
                Err(_) => plain(
                    StatusCode::SERVICE_UNAVAILABLE,
                    format!("steading: more than {REQUESTS} requests at once"),
                ),
            };
            // In HTTP/2 a body in answer to HEAD breaks the stream.
            Ok::<_, Infallible>(response.map(|body| if is_head { whole_body("") } else { body }))
        }
    });
    let mut server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    server.http1().max_buf_size(BUFFER_BYTES).auto_date_header(false);
    server
        .http2()
        .max_concurrent_streams(HTTP2_STREAMS)
        .max_send_buf_size(CHUNK_BYTES)
        .initial_stream_window_size(HTTP2_STREAM_WINDOW);
    // An upload that waits for the person must not use up the window of the others.
    server.http2().initial_connection_window_size(HTTP2_STREAM_WINDOW * HTTP2_STREAMS);
    let _ = server.serve_connection_with_upgrades(TokioIo::new(client), service).await;
}

struct Tunnel {
    ticket: Ticket,
    server: tokio::net::TcpStream,
}

impl Tunnel {
    async fn relay(mut self, client: impl Io) {
        let Self { ticket, server } = &mut self;
        let (reader, writer) = tokio::io::split(client);
        let (sent, received) = (&ticket.sent_bytes, &mut ticket.completion.received_bytes);
        let reader = tokio_util::io::InspectReader::new(reader, |bytes| {
            _ = sent.fetch_add(bytes.len() as u64, Ordering::Relaxed)
        });
        let writer = tokio_util::io::InspectWriter::new(writer, |bytes| *received += bytes.len() as u64);
        let _ = tokio::io::copy_bidirectional_with_sizes(
            &mut tokio::io::join(reader, writer),
            server,
            CHUNK_BYTES,
            CHUNK_BYTES,
        )
        .await;
    }
}

fn plain(status: StatusCode, text: String) -> Response<Body> {
    let mut response = Response::new(whole_body(if text.is_empty() { text } else { text + "\n" }));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}

fn denied(denial: Denial) -> Response<Body> {
    let mut response = plain(StatusCode::FORBIDDEN, denial.to_string());
    if let Some(wait) = denial.retry_after {
        *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
        response.headers_mut().insert(http::header::RETRY_AFTER, (wait.as_secs() + 1).into());
    }
    response
}

fn failed(ticket: &mut Ticket, error: &anyhow::Error) -> Response<Body> {
    ticket.fail(error).map_or_else(
        || {
            plain(
                StatusCode::BAD_GATEWAY,
                format!(
                    "steading could not complete this request: {}",
                    ticket.completion.error.as_deref().unwrap_or_default()
                ),
            )
        },
        denied,
    )
}
