//! A web site over TLS, in HTTP/1.1 and HTTP/2, that serves files and git and echoes what it is sent.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result};
use async_compression::tokio::write::{BrotliEncoder, GzipEncoder, ZlibEncoder, ZstdEncoder};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Response;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Notify;

use crate::Request;

type Body = UnsyncBoxBody<Bytes, std::io::Error>;

/// All in PEM. The certificate is for `*.example.test` and `localhost`.
pub struct Certificates {
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

impl Certificates {
    pub fn new() -> Result<Self> {
        let (own_key, mut own) = (KeyPair::generate()?, CertificateParams::default());
        own.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        own.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        own.distinguished_name.push(DnType::CommonName, "test authority");
        let (authority, key) = (own.self_signed(&own_key)?.pem(), KeyPair::generate()?);
        let mut params = CertificateParams::new(["*.example.test", "localhost"].map(str::to_owned))?;
        params.use_authority_key_identifier_extension = true;
        Ok(Self {
            authority,
            certificate: params.signed_by(&key, &Issuer::new(own, own_key))?.pem(),
            key: key.serialize_pem(),
        })
    }
}

pub struct Site {
    pub port: u16,
    pub authority: String,
    state: Arc<State>,
}

struct State {
    root: PathBuf,
    requests: Mutex<Vec<Request>>,
    release: Notify,
    /// The number of the one refresh token that `/token` still takes.
    generation: AtomicU32,
}

impl Site {
    /// `/files/` serves `root`, and `/git/` the repositories in it, to anyone who logs in.
    pub fn start(root: &Path) -> Result<Self> {
        let Certificates { authority, certificate, key } = Certificates::new()?;
        #[expect(deprecated, reason = "it is the provider that the product uses")]
        let tls =
            rustls::ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let (chain, key) = (
            vec![CertificateDer::from_pem_slice(certificate.as_bytes())?],
            PrivateKeyDer::from_pem_slice(key.as_bytes())?,
        );
        let mut tls =
            tls.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?;
        tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let state = Arc::new(State {
            root: root.to_owned(),
            requests: Mutex::default(),
            release: Notify::new(),
            generation: AtomicU32::new(0),
        });
        let site = Self { port: listener.local_addr()?.port(), authority, state: state.clone() };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::spawn(move || runtime.block_on(serve(listener, Arc::new(tls).into(), state)));
        Ok(site)
    }

    /// Lets an answer that was asked to `?wait` go on.
    pub fn release(&self) {
        self.state.release.notify_one();
    }

    /// Without their bodies. The path starts with the host.
    pub fn requests(&self) -> Vec<Request> {
        self.state.requests.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

async fn serve(
    listener: std::net::TcpListener,
    tls: tokio_rustls::TlsAcceptor,
    state: Arc<State>,
) -> Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let ((stream, _), tls, state) = (listener.accept().await?, tls.clone(), state.clone());
        stream.set_nodelay(true)?;
        tokio::spawn(async move {
            let service = hyper::service::service_fn(|request| answer(request, state.clone()));
            let server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
            server.serve_connection_with_upgrades(TokioIo::new(tls.accept(stream).await?), service).await
        });
    }
}

fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

async fn answer(mut incoming: http::Request<Incoming>, state: Arc<State>) -> Result<Response<Body>> {
    let upgrade = hyper::upgrade::on(&mut incoming);
    let (head, body) = incoming.into_parts();
    let headers = head
        .headers
        .iter()
        .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned()));
    let target = head.uri.path_and_query().context("no path")?.to_string();
    let mut request = Request {
        method: head.method.to_string(),
        path: target.clone(),
        headers: headers.collect(),
        body: Vec::new(),
        arrived: Instant::now(),
    };
    let authority = head
        .uri
        .authority()
        .map(|authority| authority.as_str())
        .or(request.header("host"))
        .unwrap_or_default()
        .to_owned();
    let host = authority.split(':').next().unwrap_or_default();
    request.path = format!("{host}{target}");
    state.requests.lock().unwrap_or_else(PoisonError::into_inner).push(request.clone());

    let login = request.header("authorization").unwrap_or_default().to_owned();
    let (route, rest) = head.uri.path()[1..].split_once('/').unwrap_or((&head.uri.path()[1..], ""));
    let (query, response) = (head.uri.query().unwrap_or_default(), Response::builder());
    Ok(match route {
        "files" => {
            let path = state.root.join(&*percent_decode_str(rest).decode_utf8()?);
            let path = if path.is_dir() { path.join("index.html") } else { path };
            let kind = match path.extension().and_then(|end| end.to_str()) {
                Some("html") => "text/html",
                Some("latin1") => "text/plain; Charset=\"ISO-8859-1\"",
                _ => "application/json",
            };
            match std::fs::read(path) {
                Ok(content) => response.header("content-type", kind).body(whole(content))?,
                Err(_) => response.status(404).body(whole(""))?,
            }
        }
        "git" if login.is_empty() => {
            response.status(401).header("www-authenticate", "Basic").body(whole(""))?
        }
        "git" => git(&state.root, &head, rest, body).await?,
        // A registry of the image `app`. It wants a token, and keeps its blobs at another host.
        "v2" if rest.starts_with("app/") && login != "Bearer registry-token" => {
            let challenge = format!(r#"Bearer realm="https://{authority}/files/token",service="test""#);
            response.status(401).header("www-authenticate", challenge).body(whole(""))?
        }
        "v2" if rest.contains("/blobs/") => {
            let place = format!("https://{}/halves/{rest}", authority.replace("api.", "other."));
            response.status(307).header("location", place).body(whole(""))?
        }
        "v2" if rest.starts_with("app/") => response.body(whole(std::fs::read(state.root.join(rest))?))?,
        // Breaks off in the middle of a large file, unless it is asked for the rest.
        "halves" => {
            let mut content = Bytes::from(std::fs::read(state.root.join(rest))?);
            match request.header("range").and_then(|range| range[6..].trim_end_matches('-').parse().ok()) {
                Some(start) => response.status(206).body(whole(content.split_off(start)))?,
                None if content.len() < 10_000 => response.body(whole(content))?,
                None => {
                    let half = stream::iter([Ok(Frame::data(content.split_to(content.len() / 2)))]);
                    let end = stream::once(async {
                        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
                        Err(std::io::Error::other("broken off"))
                    });
                    response
                        .body(StreamBody::new(futures_util::StreamExt::chain(half, end)).boxed_unsync())?
                }
            }
        }
        "status" => response.status(rest).body(whole(""))?,
        "token" => {
            let form = body.collect().await?.to_bytes();
            let now = state.generation.load(Ordering::SeqCst);
            if form != format!("grant_type=refresh_token&refresh_token=refresh-token-{now}&client_id=me") {
                return Ok(response.status(400).body(whole(r#"{"error": "invalid_grant"}"#))?);
            }
            let next = state.generation.fetch_add(1, Ordering::SeqCst) + 1;
            if query == "wait" {
                state.release.notified().await;
            }
            let tokens =
                format!(r#""access_token": "access-token-{next}", "refresh_token": "refresh-token-{next}""#);
            response.body(whole(format!(r#"{{{tokens}, "expires_in": {rest}}}"#)))?
        }
        "redirect" => response.status(302).header("location", query).body(whole(""))?,
        "count" => {
            let count =
                body.into_data_stream().try_fold(0, async |count, piece| Ok(count + piece.len())).await?;
            response.body(whole(format!("{count}\n")))?
        }
        "endless" => response.body(
            StreamBody::new(stream::repeat_with(|| Ok(Frame::data(Bytes::from_static(&[b'x'; 1 << 16])))))
                .boxed_unsync(),
        )?,
        "release" => {
            state.release.notify_one();
            response.body(whole(""))?
        }
        "leak" => {
            let forms = [
                BASE64_STANDARD.encode(&login),
                utf8_percent_encode(&login, NON_ALPHANUMERIC).to_string(),
                login.replace('/', "\\/"),
            ];
            let pieces = [format!("data: {login}\n\n"), format!("data: {}\n\n", forms.join(" "))];
            let response = response.header("x-echo", &login).header("content-encoding", rest);
            response.body(encoded(rest, pieces, (query == "wait").then_some(state)))?
        }
        "socket" => {
            tokio::spawn(async move {
                let (mut socket, mut masked) = (TokioIo::new(upgrade.await?), [0; 8]);
                socket.read_exact(&mut masked).await?;
                let text = format!(
                    "{} {login}",
                    String::from_utf8_lossy(&[masked[6] ^ masked[2], masked[7] ^ masked[3]])
                );
                socket.write_all(&[&[0x81, text.len() as u8], text.as_bytes()].concat()).await?;
                anyhow::Ok(socket.shutdown().await?)
            });
            response
                .status(101)
                .header("connection", "upgrade")
                .header("upgrade", "websocket")
                .body(whole(""))?
        }
        _ => response.body(whole(
            [
                format!("{} {target} {:?}\n", head.method, head.version).as_bytes(),
                &body.collect().await?.to_bytes(),
            ]
            .concat(),
        ))?,
    })
}

/// With a state, the second piece waits for a request to `/release`.
fn encoded(coding: &str, pieces: [String; 2], waits: Option<Arc<State>>) -> Body {
    let (writer, reader) = tokio::io::duplex(4096);
    let mut writer: Box<dyn tokio::io::AsyncWrite + Unpin + Send> = match coding {
        "gzip" => Box::new(GzipEncoder::new(writer)),
        "deflate" => Box::new(ZlibEncoder::new(writer)),
        "br" => Box::new(BrotliEncoder::new(writer)),
        "zstd" => Box::new(ZstdEncoder::new(writer)),
        _ => Box::new(writer),
    };
    tokio::spawn(async move {
        writer.write_all(pieces[0].as_bytes()).await?;
        writer.flush().await?;
        if let Some(state) = waits {
            state.release.notified().await;
        }
        writer.write_all(pieces[1].as_bytes()).await?;
        writer.shutdown().await
    });
    // A few bytes at a time, so that every secret is split.
    let frames = stream::unfold(reader, async |mut reader| {
        let mut piece = [0; 5];
        let length = reader.read(&mut piece).await.ok().filter(|&length| length > 0)?;
        Some((Bytes::copy_from_slice(&piece[..length]), reader))
    });
    StreamBody::new(frames.map(|piece| Ok(Frame::data(piece)))).boxed_unsync()
}

async fn git(root: &Path, head: &http::request::Parts, path: &str, body: Incoming) -> Result<Response<Body>> {
    let mut backend = tokio::process::Command::new("git");
    backend
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", root)
        .env("GIT_HTTP_EXPORT_ALL", "1")
        .env("REMOTE_USER", "tester");
    backend
        .env("PATH_INFO", format!("/{path}"))
        .env("REQUEST_METHOD", head.method.as_str())
        .env("QUERY_STRING", head.uri.query().unwrap_or_default());
    for (header, variable) in [
        ("content-type", "CONTENT_TYPE"),
        ("content-encoding", "HTTP_CONTENT_ENCODING"),
        ("git-protocol", "GIT_PROTOCOL"),
    ] {
        backend.envs(
            head.headers.get(header).and_then(|value| value.to_str().ok()).map(|value| (variable, value)),
        );
    }
    let mut child = backend.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    child.stdin.take().context("no input")?.write_all(&body.collect().await?.to_bytes()).await?;
    let output = child.wait_with_output().await?.stdout;
    let end = output.windows(4).position(|four| four == b"\r\n\r\n").context("no head")?;
    let headers = str::from_utf8(&output[..end])?.lines().filter_map(|line| line.split_once(": "));
    Ok(headers
        .fold(Response::builder(), |response, (name, value)| response.header(name, value))
        .body(whole(output[end + 4..].to_vec()))?)
}
