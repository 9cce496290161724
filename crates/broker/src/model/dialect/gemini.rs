//! Google's Gemini API, which Vertex AI also speaks.

use serde_json::{Value, json};
use wire::conversation::{Block, Content, Preamble, Usage};

use super::{Dialect, Envelope, arguments_object, count, list, nonempty, sealed};
use crate::model::draft::{self, Draft, OWN_ID_PREFIX, Stop};
use crate::model::failure::{Failure, Kind};
use crate::model::settings::{Reasoning, Target};
use crate::model::transcript::Input;

pub(super) const SIGNATURE: &str = "thoughtSignature";
/// Google's documented stand-in for calls that another model made, which would be refused unsigned.
const FOREIGN_SIGNATURE: &str = "skip_thought_signature_validator";

pub(super) struct Gemini;

impl Dialect for Gemini {
    fn path(&self, model: &str) -> String {
        format!("/models/{}:streamGenerateContent?alt=sse", model.trim_start_matches("models/"))
    }

    fn key_header(&self, _: &Target) -> (&'static str, &'static str) {
        ("x-goog-api-key", "")
    }

    fn envelope(&self, target: &Target, preamble: &Preamble) -> Envelope {
        let mut thinking = json!({ "includeThoughts": true });
        match (target.settings.reasoning, target.model.contains("gemini-2")) {
            (None, _) => {}
            (Some(Reasoning::Off), true) => thinking = json!({ "thinkingBudget": 0 }),
            (Some(effort), true) => thinking["thinkingBudget"] = effort.budget().into(),
            // Later models cannot stop thinking altogether.
            (Some(Reasoning::Off), false) => thinking["thinkingLevel"] = json!(Reasoning::Low),
            (Some(effort), false) => thinking["thinkingLevel"] = json!(effort),
        }
        let mut generation = json!({ "thinkingConfig": thinking });
        if let Some(tokens) = target.settings.max_output_tokens {
            generation["maxOutputTokens"] = json!(tokens);
        }
        let fields = json!({
            "generationConfig": generation,
            "systemInstruction": { "parts": [{ "text": preamble.system }] },
            "tools": [{ "functionDeclarations": preamble.tools.iter().map(declaration).collect::<Vec<_>>() }],
        });
        let options =
            Vec::from_iter(target.settings.reasoning.is_none().then_some(("generationConfig", "thinking")));
        Envelope { fields, history: ("contents", Vec::new()), options }
    }

    fn forcing(&self) -> (&'static str, Value) {
        ("toolConfig", json!({ "functionCallingConfig": { "mode": "ANY" } }))
    }

    fn encode_input(&self, input: &Input, _: bool) -> Vec<Value> {
        let results = input.results.iter().map(|(tool, result)| {
            let response = json!({ if result.failed { "error" } else { "output" }: result.text });
            json!({ "functionResponse": with_id(&result.call_id, json!({ "name": tool, "response": response })) })
        });
        let images = input.results.iter().filter_map(|(_, result)| result.image.as_ref());
        let images = images
            .map(|image| json!({ "inlineData": { "mimeType": image.media_type, "data": image.base64 } }));
        let others = images.chain(input.texts.iter().map(|text| json!({ "text": text })));
        // The message that answers calls must hold exactly one part for each.
        let groups: [Vec<Value>; 2] = [results.collect(), others.collect()];
        groups
            .into_iter()
            .filter(|parts| !parts.is_empty())
            .map(|parts| json!({ "role": "user", "parts": parts }))
            .collect()
    }

    fn encode_reply(&self, blocks: &[Block], is_own: bool) -> Vec<Value> {
        let encode = |block: &Block| {
            let mut signature = sealed(block, SIGNATURE).cloned();
            let mut part = match &block.content {
                Content::Text { text } => json!({ "text": text }),
                Content::Thinking { text } => json!({ "text": text, "thought": true }),
                Content::Call(call) => {
                    signature = signature.or((!is_own).then(|| FOREIGN_SIGNATURE.into()));
                    let arguments = arguments_object(call).unwrap_or_else(|| json!({}));
                    json!({ "functionCall": with_id(&call.id, json!({ "name": call.name, "args": arguments })) })
                }
            };
            if let Some(signature) = signature {
                part[SIGNATURE] = signature;
            }
            part
        };
        vec![json!({ "role": "model", "parts": blocks.iter().map(encode).collect::<Vec<_>>() })]
    }

    fn add_usage(&self, event: &Value, total: &mut Usage) {
        // A subscription's API wraps each event.
        let usage = &event.get("response").unwrap_or(event)["usageMetadata"];
        if usage["promptTokenCount"].is_u64() {
            let (cache_read, reasoning) =
                (count(&usage["cachedContentTokenCount"]), count(&usage["thoughtsTokenCount"]));
            let input = count(&usage["promptTokenCount"]).saturating_sub(cache_read);
            let output = count(&usage["candidatesTokenCount"]).saturating_add(reasoning);
            *total = Usage { input, cache_read, cache_write: 0, output, reasoning };
        }
    }

    fn decode(&self, event: &Value, draft: &mut Draft) -> Result<(), Failure> {
        if !event["error"].is_null() {
            return Err(Failure::from_event(event));
        }
        if let Some(reason) = nonempty(&event["promptFeedback"]["blockReason"]) {
            return Err(Failure::new(Kind::Refused, format!("the request was blocked: {reason}")));
        }
        let candidate = &event["candidates"][0];
        list(&candidate["content"]["parts"]).iter().for_each(|part| add_part(part, draft));
        match nonempty(&candidate["finishReason"]) {
            None | Some("FINISH_REASON_UNSPECIFIED") => {}
            Some("STOP") => draft.stop = Some(Stop::Finished),
            Some("MAX_TOKENS") => draft.stop = Some(Stop::OutputLimit),
            Some(reason) => {
                let is_filter =
                    ["SAFETY", "BLOCKLIST", "PROHIBITED", "SPII"].iter().any(|word| reason.contains(word));
                let kind = if is_filter { Kind::Refused } else { Kind::Passing };
                return Err(Failure::new(kind, format!("the reply ended with {reason}")));
            }
        }
        Ok(())
    }
}

/// Where the server gave no id, it takes none.
fn with_id(id: &str, mut part: Value) -> Value {
    if !id.starts_with(OWN_ID_PREFIX) {
        part["id"] = json!(id);
    }
    part
}

fn add_part(part: &Value, draft: &mut Draft) {
    let place = if let Some(call) = part.get("functionCall") {
        draft.begin(None, draft::call(&call["id"], &call["name"], &call["args"]))
    } else {
        let empty = if part["thought"] == true { draft::thinking() } else { draft::text() };
        // A signature belongs to the part that it came with, so that part is not joined to the next.
        let is_signed = draft.blocks.last().is_some_and(|last| last.seal.is_some());
        let place = if is_signed { draft.begin(None, empty) } else { draft.continue_or_begin(empty) };
        draft.append(place, part["text"].as_str().unwrap_or_default());
        place
    };
    if let Some(signature) = nonempty(&part[SIGNATURE]) {
        draft.seal(place)[SIGNATURE] = signature.into();
    }
}

/// `parameters` takes only a part of JSON Schema. Our own tools keep to that, and a plugin's need not.
fn declaration(tool: &wire::conversation::ToolSpec) -> Value {
    let key =
        if wire::conversation::is_for_plugins(&tool.name) { "parametersJsonSchema" } else { "parameters" };
    json!({ "name": tool.name, "description": tool.description, key: tool.parameters })
}
