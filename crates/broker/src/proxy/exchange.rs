//! One HTTP request: decide, add the secret, send, scrub, meter, log.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use secrecy::SecretString;
use tokio::sync::OwnedSemaphorePermit;

use super::body::{self, Watcher};
use super::{denied, failed, head, plain, push, websocket};
use crate::gate::{Admitted, Estimate, Purpose, Ticket};
use crate::model::{Inference, Tap};
use crate::policy::place::Origin;
use crate::policy::{SecretSettings, Size};
use crate::scrub::{Scrubber, Scrubbing};
use crate::upstream::Body;
use crate::{Denial, Gate};

const DEFAULT_REQUEST_BYTES: u64 = 16 << 30;
const DEFAULT_RESPONSE_BYTES: u64 = 64 << 30;
pub(super) const MODEL_REQUEST_BYTES: usize = 32 << 20;

/// The error is an answer too: ours, in the server's place.
pub(super) async fn forward(
    gate: &Gate,
    opened: Option<&Origin>,
    mut request: Request<Incoming>,
    permit: OwnedSemaphorePermit,
) -> Result<Response<Body>, Response<Body>> {
    let upgrade = head::is_websocket(request.headers()).then(|| hyper::upgrade::on(&mut request));
    let (mut head, body) = request.into_parts();
    let mut body = body::drained_if_dropped(body);
    let access = head::examine(opened, &head, !body.is_end_stream())
        .map_err(|reason| denied(refuse(gate, opened, &head, reason)))?;
    let inference = Inference::at(&access.path);
    let admitted = gate.admit(access, head.uri.query()).await.map_err(denied)?;
    let deny = |denial: Denial| denied(gate.deny(&admitted, denial));
    if upgrade.is_some() && inference.is_some() {
        // Clients then fall back to an event stream, which can be metered.
        let denial =
            gate.deny(&admitted, Denial::new("a model is reached over HTTP here, not over a WebSocket"));
        return Err(plain(StatusCode::UPGRADE_REQUIRED, denial.to_string()));
    }

    let governing = governing(&admitted);
    let most = |pick: fn(&SecretSettings) -> Option<Size>, general: Option<Size>, default| {
        governing
            .iter()
            .filter_map(|(_, secret)| pick(secret))
            .chain(general)
            .min()
            .map_or(default, |Size(bytes)| bytes)
    };
    let most_sent =
        most(|secret| secret.max_request_size, admitted.policy.max_request_size, DEFAULT_REQUEST_BYTES);
    let most_received =
        most(|secret| secret.max_response_size, admitted.policy.max_response_size, DEFAULT_RESPONSE_BYTES);
    check_size("request", body.size_hint().lower(), most_sent).map_err(|error| deny(error.into()))?;

    let used = prepare(gate, &admitted, &governing, &mut head).await.map_err(|error| deny(error.into()))?;
    let secrets = used.iter().map(|(name, _)| name.clone()).collect();
    let mut purpose = Purpose { secrets, ..Purpose::default() };
    if push::is_push(&admitted.access, &head.headers) {
        let (updates, whole) = push::read(&head.headers, body).await.map_err(|error| deny(error.into()))?;
        // The secrets that are sent decide; with none sent, those that could have been.
        let deciding =
            governing.iter().filter(|(name, _)| purpose.secrets.is_empty() || purpose.secrets.contains(name));
        if let Err(denial) = updates.check(deciding.copied()) {
            return Err(push::refuse(&updates, gate.deny(&admitted, denial), &head.headers, whole).await);
        }
        (purpose.detail, body) = (updates.describe(), whole);
    }
    let mut model = None;
    if let Some(inference) = inference.filter(|_| head.method == http::Method::POST) {
        let (content, whole) =
            body::peek(body, MODEL_REQUEST_BYTES, |_| false).await.map_err(|error| deny(error.into()))?;
        model = inference
            .pricing(gate.tariffs(), &admitted.access, &content)
            .map(|pricing| (inference, Estimate::new(pricing, &content)));
        body = whole;
    }
    purpose.model = model.as_ref().map(|(_, estimate)| estimate);

    let scrubber = gate.keyring().scrubber();
    let looks_inside = !scrubber.is_empty() || model.is_some();
    if looks_inside {
        head::ask_for_readable(&mut head.headers);
    }
    let mut ticket = gate.issue(&admitted, purpose).map_err(denied)?;
    let body = body::watched(body, Upload { count: ticket.sent_bytes.clone(), most: most_sent });
    let mut response =
        ticket.send(Request::from_parts(head, body)).await.map_err(|error| failed(&mut ticket, &error))?;

    if response.status() == StatusCode::UNAUTHORIZED {
        used.into_iter().filter_map(|(_, token)| token).for_each(|token| _ = gate.keyring().reject(token));
    }
    let switched =
        (response.status() == StatusCode::SWITCHING_PROTOCOLS).then(|| hyper::upgrade::on(&mut response));
    let (mut answer, body) =
        pass_head(response, &scrubber, looks_inside).map_err(|error| failed(&mut ticket, &error))?;
    if let Err(error) = check_size("response", body.size_hint().lower(), most_received) {
        // No denial: the server has acted on the request, and the record must show it.
        let context = format!("the server answered {}, but its response was dropped", answer.status());
        return Err(failed(&mut ticket, &error.context(context)));
    }
    match (upgrade, switched) {
        (Some(client), Some(server)) => {
            drop(tokio::spawn(websocket::relay(client, server, scrubber, ticket)))
        }
        (None, Some(_)) => {
            return Err(failed(&mut ticket, &anyhow::anyhow!("the server switched protocols unasked")));
        }
        (_, None) => {
            let tap = model
                .filter(|_| answer.status().is_success())
                .map(|(inference, estimate)| Tap::new(inference, estimate));
            *answer.body_mut() =
                body::watched(body, Download::new(ticket, most_received, scrubber, tap, permit));
        }
    }
    Ok(answer)
}

fn refuse(gate: &Gate, opened: Option<&Origin>, head: &Parts, reason: &str) -> Denial {
    // Not the whole URL, which may have a password in it.
    let host = opened.map_or_else(|| head.uri.host().unwrap_or_default().to_owned(), Origin::authority);
    let scheme = opened.map_or(head.uri.scheme_str().unwrap_or("http"), |origin| origin.scheme.name());
    gate.refuse(head.method.as_str(), &host, &format!("{scheme}://{host}{}", head.uri.path()), reason)
}

/// The granted secrets whose own rules allow the request.
pub(super) fn governing(admitted: &Admitted) -> Vec<(&String, &SecretSettings)> {
    let allows =
        |(_, secret): &(_, &SecretSettings)| secret.rules().iter().any(|rule| rule.allows(&admitted.access));
    admitted.policy.secrets.iter().filter(allows).collect()
}

/// Makes the head that the server gets. Returns the names of the secrets that are now in it, each with its
/// OAuth access token if it has one.
async fn prepare(
    gate: &Gate,
    admitted: &Admitted,
    governing: &[(&String, &SecretSettings)],
    head: &mut Parts,
) -> Result<Vec<(String, Option<SecretString>)>> {
    head::keep_end_to_end(&mut head.headers);
    let mut target = head.uri.path_and_query().map_or("/", |target| target.as_str()).to_owned();
    let mut used = Vec::new();
    for (name, secret) in governing {
        for protected in secret.protected_headers.iter().flatten().map(|name| name.to_lowercase()) {
            head.headers.remove(protected.replace('-', "_"));
            head.headers.remove(protected);
        }
        for (name, value) in secret.default_headers.iter().flat_map(|headers| headers.iter()) {
            head.headers.entry(name).or_insert(value);
        }
        let Some(value) = gate.current_value(name, secret.oauth.as_ref()).await? else { continue };
        let in_url = secret.in_url == Some(true) && gate.keyring().swap_in_url(name, &value, &mut target);
        if gate.keyring().swap_in_headers(name, &value, &mut head.headers) || in_url {
            used.push(((*name).clone(), secret.oauth.is_some().then_some(value)));
        }
    }
    let slash = if target.starts_with('/') { "" } else { "/" };
    head.uri = format!("{}{slash}{target}", admitted.access.origin).parse()?;
    (head.version, head.extensions) = Default::default();
    Ok(used)
}

/// A new response, so that nothing of the server's comes along unseen, such as its reason phrase.
pub(super) fn pass_head(
    response: Response<Incoming>,
    scrubber: &Scrubber,
    looks_inside: bool,
) -> Result<(Response<Body>, Body)> {
    let (http::response::Parts { status, mut headers, .. }, body) = response.into_parts();
    let mut body = body.map_err(anyhow::Error::from).boxed_unsync();
    let codings = head::tokens(&headers, header::CONTENT_ENCODING)
        .chain(head::tokens(&headers, header::TRANSFER_ENCODING));
    // Servers put other things in that header too, such as the name of a character set.
    let codings: Vec<_> = codings
        .filter(|coding| {
            !matches!(coding.as_str(), "identity" | "chunked" | "none" | "utf-8" | "aws-chunked")
        })
        .collect();
    if looks_inside && !codings.is_empty() && !body.is_end_stream() {
        body = body::decoded(body, &codings)?;
        headers.remove(header::CONTENT_ENCODING);
        headers.remove(header::CONTENT_LENGTH);
    }
    head::keep_end_to_end(&mut headers);
    head::scrub(&mut headers, scrubber);
    let mut answer = Response::new(crate::upstream::whole_body(""));
    (*answer.status_mut(), *answer.headers_mut()) = (status, headers);
    Ok((answer, body))
}

fn check_size(what: &str, bytes: u64, most: u64) -> Result<()> {
    ensure!(bytes <= most, "the {what} is larger than the limit of {most} bytes (max_{what}_size)");
    Ok(())
}

struct Upload {
    count: Arc<AtomicU64>,
    most: u64,
}

impl Watcher for Upload {
    fn piece(&mut self, piece: Bytes, _: bool) -> Result<Bytes> {
        let length = piece.len() as u64;
        check_size("request", self.count.fetch_add(length, Ordering::Relaxed) + length, self.most)
            .map(|()| piece)
    }

    /// They would be headers that nobody examined.
    fn trailers(&mut self, trailers: &mut HeaderMap) {
        trailers.clear();
    }
}

pub(super) struct Download {
    ticket: Ticket,
    most: u64,
    scrubber: Arc<Scrubber>,
    scrubbing: Scrubbing,
    tap: Option<Tap>,
    _permit: OwnedSemaphorePermit,
}

impl Download {
    pub(super) fn new(
        ticket: Ticket,
        most: u64,
        scrubber: Arc<Scrubber>,
        tap: Option<Tap>,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        Self { ticket, most, scrubbing: Scrubbing::new(scrubber.clone()), scrubber, tap, _permit: permit }
    }
}

impl Watcher for Download {
    fn piece(&mut self, piece: Bytes, is_last: bool) -> Result<Bytes> {
        self.ticket.completion.received_bytes += piece.len() as u64;
        check_size("response", self.ticket.completion.received_bytes, self.most)?;
        self.tap.iter_mut().for_each(|tap| tap.push(&piece));
        Ok(self.scrubbing.push(piece, is_last))
    }

    fn trailers(&mut self, trailers: &mut HeaderMap) {
        head::scrub(trailers, &self.scrubber);
    }

    fn broke(&mut self, error: &anyhow::Error) {
        self.ticket.fail(error);
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if let Some((usage, cost)) = self.tap.take().map(Tap::finish) {
            self.ticket.meter(usage, cost);
        }
    }
}
