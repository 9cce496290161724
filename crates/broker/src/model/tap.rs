//! Model traffic that some program in the sandbox sends by itself. Its bytes pass unchanged, and the
//! usage is read on the side.

use serde::Deserialize;
use serde_json::Value;
use wire::conversation::Usage;

use super::dialect;
use super::price::{Pricing, Tariffs};
use super::settings::Api;
use crate::gate::Estimate;
use crate::policy::place::{Access, UrlPath};

/// One event, or a whole reply that is not streamed.
const DOCUMENT_BYTES: usize = 8 << 20;
/// An event's wrapping is several times the size of its text.
const STREAM_BYTES_PER_TEXT_BYTE: usize = 20;

/// A path at which some API serves a model.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Inference(pub(super) Api);

impl Inference {
    pub(crate) fn at(path: &UrlPath) -> Option<Self> {
        let endings = [
            ("/completions", Api::Openai),
            ("/embeddings", Api::Openai),
            ("/responses", Api::OpenaiResponses),
            ("/responses/compact", Api::OpenaiResponses),
            ("/v1/messages", Api::Anthropic),
            (":generatecontent", Api::Gemini),
            (":streamgeneratecontent", Api::Gemini),
        ];
        let path = path.loosely();
        endings.iter().find(|(ending, _)| path.ends_with(ending.as_bytes())).map(|(_, api)| Self(*api))
    }

    /// `None` where it is some other service that has a path like a model's.
    pub(crate) fn pricing(self, tariffs: &Tariffs, access: &Access, body: &[u8]) -> Option<Pricing> {
        tariffs.pricing(&access.origin, self.model(access, body))
    }

    pub(crate) fn model(self, access: &Access, body: &[u8]) -> Option<String> {
        #[derive(Deserialize)]
        struct Named {
            model: String,
        }
        self.model_in_path(access).or_else(|| Some(serde_json::from_slice::<Named>(body).ok()?.model))
    }

    pub(crate) fn model_in_path(self, access: &Access) -> Option<String> {
        let model = access.path.raw.rsplit_once("/models/")?.1.split(':').next()?;
        (self.0 == Api::Gemini).then(|| model.to_owned())
    }
}

pub(crate) struct Tap {
    api: Api,
    estimate: Estimate,
    /// Known from the first byte: a document starts with a bracket.
    is_stream: Option<bool>,
    pending: Vec<u8>,
    bytes: usize,
    usage: Usage,
    charged: Option<f64>,
}

impl Tap {
    pub(crate) fn new(Inference(api): Inference, estimate: Estimate) -> Self {
        Self {
            api,
            estimate,
            is_stream: None,
            pending: Vec::new(),
            bytes: 0,
            usage: Usage::default(),
            charged: None,
        }
    }

    pub(crate) fn push(&mut self, piece: &[u8]) {
        self.bytes += piece.len();
        self.is_stream =
            self.is_stream.or(piece.trim_ascii_start().first().map(|first| !b"{[".contains(first)));
        for line in piece.split_inclusive(|&b| b == b'\n') {
            if self.pending.len() + line.len() <= DOCUMENT_BYTES {
                self.pending.extend_from_slice(line);
            }
            if self.is_stream == Some(true) && line.ends_with(b"\n") {
                self.read_pending();
            }
        }
    }

    /// The usage, and its cost. A client that hangs up before the usage comes still pays.
    pub(crate) fn finish(mut self) -> (Usage, Option<f64>) {
        self.read_pending();
        let guess = self.estimate.with_output(
            self.bytes / if self.is_stream == Some(true) { STREAM_BYTES_PER_TEXT_BYTE } else { 1 },
        );
        if self.usage.prompt() == 0 {
            self.usage = guess;
        } else if self.usage.output <= 1 && self.api == Api::Anthropic {
            self.usage.output = guess.output;
        }
        (self.usage, self.estimate.pricing.cost(&self.usage, self.charged))
    }

    fn read_pending(&mut self) {
        let json = self.pending.strip_prefix(b"data:").unwrap_or(&self.pending);
        if memchr::memmem::find(json, b"\"usage").is_some()
            && let Ok(document) = serde_json::from_slice::<Value>(json)
        {
            for event in document.as_array().map_or(std::slice::from_ref(&document), Vec::as_slice) {
                dialect::of(self.api).add_usage(event, &mut self.usage);
                self.charged = event["usage"]["cost"].as_f64().or(self.charged);
            }
        }
        self.pending.clear();
    }
}
