//! The host's own downloads, such as an image's layers. They belong to no sandbox, so no rule speaks of them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use url::Url;

use super::{PrivateAddress, Reach, Upstream, whole_body};
use crate::policy::place::Origin;

const USER_AGENT: &str = concat!("steading/", env!("CARGO_PKG_VERSION"));
const ANSWER_BYTES: usize = 64 << 20;
const REDIRECTS: usize = 10;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// A request gets another second for each this many bytes, or a large file would never go over a slow line.
const SLOWEST_UPLOAD_BYTES: u64 = 32 << 10;

impl Upstream {
    /// Follows redirects, and takes a login to no other place. `named` is what the user asked for: unless
    /// that is private, no server can lead this to a private address.
    pub async fn get(&self, url: &Url, mut headers: HeaderMap, named: &Url) -> Result<Response<Incoming>> {
        headers.insert(header::USER_AGENT, USER_AGENT.try_into()?);
        let mut url = url.clone();
        for _ in 0..REDIRECTS {
            ensure!(
                url.scheme() == "https" || named.scheme() == url.scheme(),
                "{} leads to a place without TLS",
                named.authority()
            );
            let may_be_private = url.host() == named.host() || self.is_private(named).await;
            let mut request = Request::get(url.as_str()).body(whole_body(""))?;
            *request.headers_mut() = headers.clone();
            let sending = self.send(request, if may_be_private { Reach::Anywhere } else { Reach::Public });
            let response =
                tokio::time::timeout(ANSWER_TIMEOUT, sending).await.context("no answer came").flatten();
            let response = response.with_context(|| format!("could not reach {}", url.authority()))?;
            let Some(location) =
                response.headers().get(header::LOCATION).filter(|_| response.status().is_redirection())
            else {
                return Ok(response);
            };
            let next = url.join(location.to_str()?)?;
            if next.origin() != std::mem::replace(&mut url, next).origin() {
                headers.remove(header::AUTHORIZATION);
            }
        }
        bail!("{} redirects more than {REDIRECTS} times", named.authority())
    }

    /// One exchange with a service that the user has configured.
    pub async fn ask(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>> {
        request.headers_mut().entry(header::USER_AGENT).or_insert(USER_AGENT.try_into()?);
        let host = request.uri().host().unwrap_or_default().to_owned();
        let patience =
            ANSWER_TIMEOUT + Duration::from_secs(request.body().len() as u64 / SLOWEST_UPLOAD_BYTES);
        let asking = async {
            let (head, body) = self.send(request.map(whole_body), Reach::Anywhere).await?.into_parts();
            let body = Limited::new(body, ANSWER_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?;
            Ok(Response::from_parts(head, body.to_bytes()))
        };
        let answer = tokio::time::timeout(patience, asking).await.context("no answer came").flatten();
        answer.with_context(|| format!("could not reach {host}"))
    }

    /// The connection of a WebSocket, at such a service. `url` starts with `http`.
    pub async fn open_socket(&self, url: &Url) -> Result<impl AsyncRead + AsyncWrite + Unpin + use<>> {
        let key: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(16).collect();
        let request = Request::get(url.as_str())
            .header(header::USER_AGENT, USER_AGENT)
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, BASE64_STANDARD.encode(key));
        let opening = async {
            let response = self.send(request.body(whole_body(""))?, Reach::Anywhere).await?;
            ensure!(
                response.status() == StatusCode::SWITCHING_PROTOCOLS,
                "it answered {}",
                response.status()
            );
            Ok(TokioIo::new(hyper::upgrade::on(response).await?))
        };
        let opened = tokio::time::timeout(ANSWER_TIMEOUT, opening).await.context("no answer came").flatten();
        opened.with_context(|| format!("could not reach {}", url.authority()))
    }

    async fn is_private(&self, url: &Url) -> bool {
        let Some(origin) = url.as_str().parse().ok().and_then(|uri| Origin::of(&uri).ok()) else {
            return false;
        };
        self.checked_address(&origin, Reach::Public).await.is_err_and(|error| error.is::<PrivateAddress>())
    }
}
