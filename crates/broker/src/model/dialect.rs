//! The providers' wire formats, and the one place where a transcript becomes a request.

mod anthropic;
mod chat;
mod gemini;
mod prompted;
mod responses;

use anyhow::Result;
use bytes::Bytes;
use rayon::prelude::*;
use serde_json::{Map, Value};
use wire::conversation::{Block, Call, Content, Image, Preamble, Reply, Usage};

use super::draft::Draft;
use super::failure::Failure;
use super::settings::{Api, Target, ToolCalls};
use super::transcript::{Input, Transcript, Turn};
use super::turns::{self, Encoded, Turns};

pub(super) trait Dialect: Sync {
    /// What follows the base URL.
    fn path(&self, model: &str) -> String;

    /// The header's name, and what comes before the key in it.
    fn key_header(&self, _: &Target) -> (&'static str, &'static str) {
        ("authorization", "Bearer ")
    }

    fn fixed_headers(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    fn envelope(&self, target: &Target, preamble: &Preamble) -> Envelope;

    /// The field, and its value, that make the model call some tool.
    fn forcing(&self) -> (&'static str, Value) {
        ("tool_choice", "required".into())
    }

    /// `is_latest` for the input that the request ends with.
    fn encode_input(&self, input: &Input, is_latest: bool) -> Vec<Value>;

    /// Some of `blocks` is text or a call. `is_own` when the target wrote them; otherwise they have no seals.
    fn encode_reply(&self, blocks: &[Block], is_own: bool) -> Vec<Value>;

    fn decode(&self, event: &Value, draft: &mut Draft) -> Result<(), Failure>;

    /// Takes whatever usage an event, or a whole reply, reports.
    fn add_usage(&self, event: &Value, usage: &mut Usage);
}

pub(super) fn of(api: Api) -> &'static dyn Dialect {
    match api {
        Api::Openai => &chat::Chat,
        Api::OpenaiResponses => &responses::Responses,
        Api::Anthropic => &anthropic::Anthropic,
        Api::Gemini => &gemini::Gemini,
    }
}

/// A request's body, all but its history.
pub(super) struct Envelope {
    fields: Value,
    /// The field that holds the history, and any messages that open it.
    history: (&'static str, Vec<Value>),
    /// Fields that we sent unasked and can do without, each with a word that its refusal would use.
    options: Vec<(&'static str, &'static str)>,
}

/// Encodes each turn once, so a step costs the same however long the conversation is, and every request
/// extends the last one byte for byte.
pub(super) struct Encoder {
    pub(super) dialect: &'static dyn Dialect,
    options: Vec<(&'static str, &'static str)>,
    withdrawn: Vec<&'static str>,
    /// The body up to the end of the turns that are covered.
    start: Vec<u8>,
    /// Where the turns begin in it.
    head_bytes: usize,
    /// While a request has that buffer: the request, and how much of it is the start.
    lent: Option<(Bytes, usize)>,
    /// How much of the transcript's settled turns.
    covered: usize,
    /// Of the transcript that `start` was made from.
    revision: u64,
    is_prompted: bool,
}

/// After a change of model there may be thousands to encode at once.
const TURNS_PER_TASK: usize = 256;
/// What a refusal of forced calls may speak of. Some servers refuse them only together with reasoning.
const FORCING_WORDS: [&str; 6] =
    ["tool_choice", "tool choice", "function_calling", "function calling", "toolconfig", "required"];
const NO_TOOLS_WORDS: [&str; 3] = ["not support tools", "tools are not supported", "support tool use"];

impl Encoder {
    pub(super) fn new(target: &Target) -> Self {
        Self {
            dialect: of(target.api),
            options: Vec::new(),
            withdrawn: Vec::new(),
            start: Vec::new(),
            lent: None,
            head_bytes: 0,
            covered: 0,
            revision: 0,
            is_prompted: target.settings.tool_calls == ToolCalls::Prompt,
        }
    }

    /// With what has been learnt of the server, for another conversation.
    pub(super) fn sibling(&self) -> Self {
        Self {
            options: Vec::new(),
            withdrawn: self.withdrawn.clone(),
            start: Vec::new(),
            lent: None,
            covered: 0,
            ..*self
        }
    }

    pub(super) fn can_force_calls(&self) -> bool {
        !self.withdrawn.contains(&self.dialect.forcing().0)
    }

    pub(super) fn stop_forcing_calls(&mut self) {
        self.withdrawn.push(self.dialect.forcing().0);
        self.forget_history();
    }

    /// Call it once the reply is whole.
    pub(super) fn finish(&self, draft: &mut Draft) {
        if self.is_prompted {
            prompted::extract_calls(draft);
        }
    }

    pub(super) fn url(&self, target: &Target) -> String {
        let url = format!("{}{}", target.base_url, self.dialect.path(&target.model));
        let separator = if url.contains('?') { '&' } else { '?' };
        target.query.as_ref().map_or(url.clone(), |query| format!("{url}{separator}{query}"))
    }

    pub(super) fn body(&mut self, target: &Target, transcript: &mut Transcript) -> Result<Bytes> {
        // That copies nothing, once the last request has been sent.
        if let Some((body, length)) = self.lent.take() {
            self.start = body.into();
            self.start.truncate(length);
        }
        if std::mem::replace(&mut self.revision, transcript.revision) != transcript.revision {
            self.forget_history();
        }
        if self.start.is_empty() {
            let spelled = self.is_prompted.then(|| prompted::preamble(&transcript.preamble));
            self.begin(target, spelled.as_ref().unwrap_or(&transcript.preamble))?;
            self.head_bytes = self.start.len();
            if let Some(kept) = transcript.turns.encoded.take().filter(|kept| kept.form == self.form(target))
            {
                extend(&mut self.start, &kept.messages);
                self.covered = kept.covered;
            }
        }
        let piece = |lines: &[&str]| {
            let mut piece = Vec::new();
            for line in lines {
                append(&mut piece, &self.encode(target, &turns::parse(line)?, false))?;
            }
            Ok(piece)
        };
        let Turns { settled, latest, .. } = &transcript.turns;
        let pieces = match &settled[self.covered..].lines().collect::<Vec<_>>()[..] {
            few if few.len() <= TURNS_PER_TASK => vec![piece(few)?],
            many => many.par_chunks(TURNS_PER_TASK).map(piece).collect::<Result<_>>()?,
        };
        pieces.iter().for_each(|piece| extend(&mut self.start, piece));
        self.covered = settled.len();
        // The latest turn can still grow, and is the one that carries a cache marker.
        let latest = latest.as_ref().map(|latest| self.encode(target, latest, true)).unwrap_or_default();
        let (length, mut body) = (self.start.len(), std::mem::take(&mut self.start));
        append(&mut body, &latest)?;
        body.extend_from_slice(b"]}");
        Ok(self.lent.insert((body.into(), length)).0.clone())
    }

    /// The settled turns in the latest body.
    pub(super) fn encoded(&self, target: &Target) -> Option<Encoded<&[u8]>> {
        let (body, length) = self.lent.as_ref()?;
        Some(Encoded {
            form: self.form(target),
            covered: self.covered,
            messages: &body[self.head_bytes..*length],
        })
    }

    /// All that a turn's encoding depends on.
    fn form(&self, target: &Target) -> String {
        format!("{:?}", (&target.name, target.api, self.is_prompted))
    }

    pub(super) fn decode(&self, event: &Value, draft: &mut Draft) -> Result<(), Failure> {
        self.dialect.add_usage(event, &mut draft.usage);
        self.dialect.decode(event, draft)
    }

    fn forget_history(&mut self) {
        (self.start, self.lent, self.covered) = (Vec::new(), None, 0);
    }

    /// Stops sending an optional field that `refusal` complains of. Returns whether there was one.
    pub(super) fn withdraw_option(&mut self, refusal: &str) -> bool {
        let refusal = refusal.to_lowercase();
        if !self.is_prompted && NO_TOOLS_WORDS.iter().any(|words| refusal.contains(words)) {
            self.is_prompted = true;
            self.forget_history();
            return true;
        }
        let is_refused =
            |(field, word): &&(&str, &str)| refusal.contains(word) && !self.withdrawn.contains(field);
        let Some((field, _)) = self.options.iter().find(is_refused) else { return false };
        self.withdrawn.push(field);
        self.forget_history();
        true
    }

    fn begin(&mut self, target: &Target, preamble: &Preamble) -> Result<()> {
        let Envelope { fields, history: (name, opening), mut options } =
            self.dialect.envelope(target, preamble);
        let mut fields: Map<String, Value> = serde_json::from_value(fields)?;
        if preamble.must_call {
            let (field, value) = self.dialect.forcing();
            fields.insert(field.into(), value);
            options.splice(..0, FORCING_WORDS.map(|word| (field, word)));
        }
        // An empty list of tools is refused.
        fields.retain(|field, value| {
            !value.is_null()
                && !self.withdrawn.contains(&field.as_str())
                && (field != "tools" || !preamble.tools.is_empty())
        });
        fields.insert(name.into(), Value::Array(Vec::new()));
        self.start = serde_json::to_vec(&fields)?;
        self.start.truncate(self.start.len() - "]}".len());
        self.options = options;
        append(&mut self.start, &opening)
    }

    fn encode(&self, target: &Target, turn: &Turn, is_latest: bool) -> Vec<Value> {
        let spelled = self.is_prompted.then(|| prompted::turn(turn));
        match spelled.as_ref().unwrap_or(turn) {
            Turn::Input(input) => self.dialect.encode_input(input, is_latest),
            Turn::Model(reply) => {
                let blocks = resendable(reply, &target.name);
                // A message with nothing in it, or only thinking, is refused.
                let says_something =
                    |block: &Block| !is_blank(block) && !matches!(block.content, Content::Thinking { .. });
                if !blocks.iter().any(says_something) {
                    return Vec::new();
                }
                self.dialect.encode_reply(&blocks, reply.model == target.name)
            }
        }
    }
}

fn resendable(reply: &Reply, model: &str) -> Vec<Block> {
    let mut blocks = reply.blocks.clone();
    if reply.model != model {
        // Another model cannot verify the seals, and refuses thinking without them.
        blocks.retain(|block| !matches!(block.content, Content::Thinking { .. }));
        blocks.iter_mut().for_each(|block| block.seal = None);
    }
    // Blank text is refused, in this request and so in every later one. Only Gemini signs such blocks.
    blocks.retain(|block| !is_blank(block) || sealed(block, gemini::SIGNATURE).is_some());
    blocks
}

fn is_blank(block: &Block) -> bool {
    matches!(&block.content, Content::Text { text } if text.trim().is_empty())
}

fn append(body: &mut Vec<u8>, messages: &[Value]) -> Result<()> {
    for message in messages {
        separate(body);
        serde_json::to_writer(&mut *body, message)?;
    }
    Ok(())
}

/// The same for messages that are encoded already.
fn extend(body: &mut Vec<u8>, messages: &[u8]) {
    if !messages.is_empty() {
        separate(body);
        body.extend_from_slice(messages.strip_prefix(b",").unwrap_or(messages));
    }
}

fn separate(body: &mut Vec<u8>) {
    if !body.ends_with(b"[") {
        body.push(b',');
    }
}

fn sealed<'a>(block: &'a Block, part: &str) -> Option<&'a Value> {
    block.seal.as_ref()?.get(part)
}

/// Arguments that do not parse are refused as history too. The call's result says what was wrong.
fn arguments_object(call: &Call) -> Option<Value> {
    serde_json::from_str(&call.arguments).ok().filter(Value::is_object)
}

fn arguments_string(call: &Call) -> &str {
    arguments_object(call).map_or("{}", |_| &call.arguments)
}

fn data_url(image: &Image) -> String {
    format!("data:{};base64,{}", image.media_type, image.base64)
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn nonempty(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests;
