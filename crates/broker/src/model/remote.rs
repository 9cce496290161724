//! Asking a model's server for one reply, as often as it takes.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use diagnostic::{Advise, Report};
use futures_util::StreamExt;
use http::{HeaderValue, Request, Uri, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use secrecy::ExposeSecret;
use sse_stream::SseStream;
use tokio::time::timeout;

use super::dialect::Encoder;
use super::draft::{Draft, Stop};
use super::failure::{Failure, Kind};
use super::keys::Keys;
use super::settings::Target;
use super::turns::Encoded;
use super::{Progress, TooLong, Transcript};
use crate::gate::{Estimate, Purpose, Ticket};
use crate::policy::place::Access;
use crate::upstream::{Body, whole_body};
use crate::{Gate, OverBudget, Setback};

const RETRIES: u32 = 8;
/// Before any reply has come, a failing server is more likely set up wrongly than having a bad minute.
const RETRIES_AT_FIRST: u32 = 5;
const RETRIES_UNREACHABLE_AT_FIRST: u32 = 2;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);
/// A model may read and think for minutes before its first word, but then it should keep going.
const SILENCE_BEFORE_REPLY: Duration = Duration::from_secs(300);
const SILENCE_WITHIN_REPLY: Duration = Duration::from_secs(60);
/// For the usage, and the end of the body, once the reply itself is whole.
const SILENCE_AFTER_REPLY: Duration = Duration::from_secs(5);
const STREAM_BYTES: usize = 128 << 20;
const ERROR_BODY_BYTES: usize = 256 << 10;
const MESSAGE_CHARACTERS: usize = 600;

pub(super) struct Remote {
    target: Target,
    pub(super) url: Uri,
    access: Access,
    keys: Keys,
    encoder: Encoder,
    has_replied: bool,
}

impl Remote {
    pub(super) fn new(target: Target, base: &std::path::Path) -> Result<Self> {
        let keys = target.read_keys(base)?;
        let encoder = Encoder::new(&target);
        let url: Uri = encoder
            .url(&target)
            .parse()
            .with_context(|| format!("{:?} cannot be part of a URL", target.model))?;
        let access = Access::post(&url).with_context(|| format!("{} has no usable URL", target.name))?;
        Ok(Self { target, url, access, keys, encoder, has_replied: false })
    }

    pub(super) fn sibling(&self) -> Self {
        let (target, url, access, keys) =
            (self.target.clone(), self.url.clone(), self.access.clone(), self.keys.clone());
        Self { target, url, access, keys, encoder: self.encoder.sibling(), has_replied: self.has_replied }
    }

    pub(super) fn encoded(&self) -> Option<Encoded<&[u8]>> {
        self.encoder.encoded(&self.target)
    }

    pub(super) fn context_window(&self) -> Option<u64> {
        let listed = || {
            super::price::listed_window(
                self.target.preset.and_then(|preset| preset.priced_as),
                &self.target.model,
            )
        };
        self.target.settings.context_window.map(Into::into).or_else(listed)
    }

    /// Also returns the cost.
    pub(super) async fn complete(
        &mut self,
        gate: &Gate,
        transcript: &mut Transcript,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(Draft, Option<f64>)> {
        let (mut retries, mut stalls) = (0, 0);
        let mut is_forcing = transcript.preamble.must_call && self.encoder.can_force_calls();
        if is_forcing && gate.refuses_forced_calls(&self.target.name)? {
            self.encoder.stop_forcing_calls();
            is_forcing = false;
        }
        loop {
            let body = self.encoder.body(&self.target, transcript)?;
            let estimate = Estimate::new(self.target.pricing(), &body);
            let mut ticket = self.ticket(gate, &estimate)?;
            ticket.sent_bytes.store(body.len() as u64, Ordering::Relaxed);
            let mut failure = match self.attempt(&mut ticket, self.request(body)?, stalls, progress).await {
                Ok(mut draft) => {
                    self.has_replied = true;
                    // Only now is it clear that this was what the server objected to.
                    if is_forcing && !self.encoder.can_force_calls() {
                        gate.note_refusal_of_forced_calls(&self.target.name)?;
                    }
                    self.encoder.finish(&mut draft);
                    draft.texts_mut().for_each(|text| self.keys.scrubber.scrub(text));
                    // A server that reports no usage must not slip under every limit.
                    if draft.usage.total() == 0 {
                        draft.usage = estimate.with_output(draft.texts_mut().map(|text| text.len()).sum());
                    }
                    // llama.cpp's Responses API does not say that it stopped at the limit.
                    if self
                        .target
                        .settings
                        .max_output_tokens
                        .is_some_and(|most| draft.usage.output == most.get())
                    {
                        draft.stop = Some(Stop::OutputLimit);
                    }
                    let cost = estimate.pricing.cost(&draft.usage, draft.cost);
                    ticket.meter(draft.usage, cost);
                    return Ok((draft, cost));
                }
                Err(failure) => failure,
            };
            // Scrub before truncating: a secret cut in half would no longer match.
            self.keys.scrubber.scrub(&mut failure.message);
            failure.message = failure.message.chars().take(MESSAGE_CHARACTERS).collect();
            ticket.completion.error = Some(failure.message.clone());
            drop(ticket);
            stalls += u32::from(failure.kind == Kind::Stalled);
            let Some(wait) = self.recover(&mut failure, retries, transcript) else {
                if failure.kind == Kind::RateLimited {
                    gate.note_setback(Some(Setback::Limited(failure.retry_after)));
                }
                return self.give_up(&failure);
            };
            retries += 1;
            progress(Progress::Retry { reason: failure.message, wait });
            tokio::time::sleep(wait).await;
        }
    }

    fn ticket(&self, gate: &Gate, estimate: &Estimate) -> Result<Ticket> {
        let purpose = Purpose { model: Some(estimate), ..Purpose::default() };
        let issued = gate
            .admit_own(self.access.clone(), "the session's model")
            .and_then(|admitted| gate.issue(&admitted, purpose));
        issued.map_err(|denial| match denial.is_over_budget {
            true => OverBudget(denial.reason).into(),
            false => anyhow!(denial.reason).context(format!("could not ask {}", self.target.name)),
        })
    }

    fn request(&self, body: Bytes) -> Result<Request<Body>> {
        let mut request = Request::post(self.url.clone())
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::ACCEPT, "text/event-stream")
            .header(header::USER_AGENT, concat!("steading/", env!("CARGO_PKG_VERSION")));
        for (name, value) in self.encoder.dialect.fixed_headers() {
            request = request.header(*name, *value);
        }
        if let Some(key) = self.keys.current() {
            let (name, scheme) = self.encoder.dialect.key_header(&self.target);
            let mut value = HeaderValue::try_from(format!("{scheme}{}", key.secret.expose_secret()))?;
            value.set_sensitive(true);
            request = request.header(name, value);
        }
        Ok(request.body(whole_body(body))?)
    }

    async fn attempt(
        &self,
        ticket: &mut Ticket,
        request: Request<Body>,
        stalls: u32,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Draft, Failure> {
        // Each stall doubles the patience, in case the model was only slow.
        let configured = self.target.stall_seconds.map(|seconds| Duration::from_secs(seconds.get().into()));
        let patience = |default| configured.unwrap_or(default) * (1 << stalls.min(3));
        let stalled = |silence: Duration| {
            Failure::new(Kind::Stalled, format!("the reply stalled for {} s", silence.as_secs()))
        };

        let before = patience(SILENCE_BEFORE_REPLY);
        let response = timeout(before, ticket.send(request)).await.map_err(|_| stalled(before))?;
        let (head, body) = response.map_err(|error| unanswered(&error))?.into_parts();

        let kind =
            head.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        if !head.status.is_success() || kind.starts_with("application/json") || kind.starts_with("text/html")
        {
            return Err(rejection(&head, body).await);
        }

        let mut events = SseStream::new(Limited::new(body, STREAM_BYTES).map_err(std::io::Error::other));
        let mut draft = Draft::default();
        while !draft.is_over {
            let silence = match (draft.stop, draft.blocks.is_empty()) {
                (Some(_), _) => SILENCE_AFTER_REPLY,
                (None, true) => before,
                (None, false) => patience(SILENCE_WITHIN_REPLY),
            };
            let data = match timeout(silence, events.next()).await {
                Ok(Some(Ok(event))) => event.data.unwrap_or_default(),
                _ if draft.stop.is_some() => break,
                Err(_) => return Err(stalled(silence)),
                Ok(Some(Err(error))) => {
                    return Err(Failure::new(Kind::Passing, format!("the stream broke: {error}")));
                }
                Ok(None) => break,
            };
            match data.trim() {
                "" => continue,
                "[DONE]" => break,
                json => {
                    let event = serde_json::from_str(json);
                    let event = event.map_err(|error| {
                        Failure::new(Kind::Passing, format!("the stream is garbled: {error}"))
                    })?;
                    ticket.completion.received_bytes += json.len() as u64;
                    self.encoder.decode(&event, &mut draft)?;
                }
            }
            for mut piece in draft.unshown.drain(..) {
                if let Progress::Text(text) | Progress::Thinking(text) = &mut piece {
                    self.keys.scrubber.scrub(text);
                }
                progress(piece);
            }
        }
        // Only a body that was read to its end frees the connection for the next request.
        tokio::spawn(timeout(SILENCE_AFTER_REPLY, events.count()));
        draft.stop.ok_or_else(|| Failure::new(Kind::Passing, "the stream ended before the reply did"))?;
        Ok(draft)
    }

    /// Changes what can be changed, and says how long to wait. `None` when another try is of no use.
    fn recover(
        &mut self,
        failure: &mut Failure,
        retries: u32,
        transcript: &mut Transcript,
    ) -> Option<Duration> {
        let doubled = (FIRST_BACKOFF * (1 << retries.min(10))).min(LONGEST_BACKOFF);
        let backoff = doubled.mul_f64(1.0 - fastrand::f64() / 4.0);
        let says = |words: &[&str]| words.iter().any(|word| failure.message.to_lowercase().contains(word));
        if matches!(failure.kind, Kind::Invalid | Kind::NotFound | Kind::Passing)
            && says(&["image", "multimodal", "vision"])
            && transcript.drop_images()
        {
            return Some(Duration::ZERO);
        }
        let (allowed, wait) = match failure.kind {
            Kind::Unreachable if !self.has_replied => (RETRIES_UNREACHABLE_AT_FIRST, backoff),
            Kind::Unreachable | Kind::Stalled | Kind::Passing => (
                if self.has_replied { RETRIES } else { RETRIES_AT_FIRST },
                failure.retry_after.unwrap_or(backoff),
            ),
            Kind::RateLimited => {
                (RETRIES + self.keys.spares(), self.keys.rotate(failure.retry_after.unwrap_or(backoff)))
            }
            Kind::KeyRejected | Kind::NoCredit => {
                failure.message =
                    format!("giving up on the key from {}: {}", self.keys.discard()?.source, failure.message);
                return Some(Duration::ZERO);
            }
            Kind::Invalid if self.encoder.withdraw_option(&failure.message) => return Some(Duration::ZERO),
            _ => return None,
        };
        if wait > LONGEST_WAIT {
            failure.message += &format!(" (it asks for a wait of {} minutes)", wait.as_secs() / 60);
        }
        (retries < allowed && wait <= LONGEST_WAIT).then_some(wait)
    }

    fn give_up<T>(&self, failure: &Failure) -> Result<T> {
        let Target { name, provider, base_url, .. } = &self.target;
        let key = self.keys.current().map(|key| format!("check the key in {}", key.source));
        let window = self
            .target
            .settings
            .context_window
            .map(|tokens| format!(" of {tokens} tokens"))
            .unwrap_or_default();
        let (what, hint) = match failure.kind {
            Kind::Unreachable => (
                format!("could not reach {provider} at {base_url}"),
                format!("check that the server is running, your connection, and `base_url` under [providers.{provider}]"),
            ),
            Kind::Untrusted => (
                format!("the certificate of {base_url} is not trusted"),
                "to trust a private authority, name its PEM file as `extra_ca` under [network]".into(),
            ),
            Kind::KeyRejected => (
                format!("{provider} rejected the key"),
                key.unwrap_or_else(|| format!("no key was sent; give [providers.{provider}] an `api_key`")),
            ),
            Kind::NoCredit => (format!("the account at {provider} has no credit left"), "add credit, or use another key".into()),
            Kind::NotFound => (
                format!("{name} was not found at {base_url}"),
                "check the model's name, the provider's `api`, and that `base_url` ends with the version, such as /v1".into(),
            ),
            Kind::TooLong => (
                format!("the conversation no longer fits the context window{window} of {name}"),
                "give it a smaller task, or use a model with a larger window".into(),
            ),
            Kind::RateLimited => (
                format!("{provider} keeps limiting the rate of requests"),
                "try again later, or give `api_key` a list of keys".into(),
            ),
            Kind::Stalled | Kind::Passing => (format!("{name} keeps failing"), "try again later, or use another model".into()),
            Kind::Invalid => (
                format!("{provider} refused the request"),
                format!("check that {name} can call tools, and its settings under [models]"),
            ),
            Kind::Refused => (format!("{name} declined to answer"), "reword the task, or use another model".into()),
        };
        let message = failure.message.clone();
        let cause = if failure.kind == Kind::TooLong { TooLong(message).into() } else { anyhow!(message) };
        Err(cause.context(what)).hint(hint)
    }
}

fn unanswered(error: &anyhow::Error) -> Failure {
    let message = Report::of(error).causes.pop().unwrap_or_else(|| error.to_string());
    let could_not_connect = error.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect);
    let kind = match could_not_connect {
        true if message.contains("certificate") => Kind::Untrusted,
        true => Kind::Unreachable,
        false => Kind::Passing,
    };
    Failure::new(kind, message)
}

async fn rejection(head: &http::response::Parts, body: Incoming) -> Failure {
    let body = timeout(SILENCE_AFTER_REPLY, Limited::new(body, ERROR_BODY_BYTES).collect()).await;
    let body = body.ok().and_then(Result::ok).map(|body| body.to_bytes()).unwrap_or_default();
    match serde_json::from_slice::<serde_json::Value>(&body) {
        _ if !head.status.is_success() => {
            Failure::from_response(head.status, &head.headers, &String::from_utf8_lossy(&body))
        }
        Ok(json) if json.get("error").is_some() => Failure::from_event(&json),
        _ => Failure::new(Kind::NotFound, "the server answered, but not with a stream of events"),
    }
}
