//! Anthropic's Messages API.

use serde_json::{Value, json};
use wire::conversation::{Block, Content, Preamble, Usage};

use super::{Dialect, Envelope, arguments_object, nonempty, sealed};
use crate::model::draft::{self, Draft, Stop};
use crate::model::failure::{Failure, Kind};
use crate::model::settings::{Reasoning, Target};
use crate::model::transcript::Input;

const DEFAULT_OUTPUT_TOKENS: u64 = 32_000;
/// These take a budget of tokens for thinking. Later models decide for themselves.
const BUDGETED_MODELS: &[&str] = &["claude-3", "-4-0", "-4-1", "-4-2025", "-4-5"];

pub(super) struct Anthropic;

impl Dialect for Anthropic {
    fn path(&self, _: &str) -> String {
        "/messages".into()
    }

    fn key_header(&self, target: &Target) -> (&'static str, &'static str) {
        if target.is_preset("bedrock") { ("authorization", "Bearer ") } else { ("x-api-key", "") }
    }

    fn fixed_headers(&self) -> &'static [(&'static str, &'static str)] {
        &[("anthropic-version", "2023-06-01")]
    }

    fn envelope(&self, target: &Target, preamble: &Preamble) -> Envelope {
        let max_tokens = target.settings.max_output_tokens.map_or(DEFAULT_OUTPUT_TOKENS, Into::into);
        let tools = preamble.tools.iter();
        let tools = tools.map(|tool| json!({ "name": tool.name, "description": tool.description, "input_schema": tool.parameters }));
        let mut fields = json!({
            "model": target.model,
            "stream": true,
            "max_tokens": max_tokens,
            "tools": tools.collect::<Vec<_>>(),
            "system": [{ "type": "text", "text": preamble.system, "cache_control": cache_marker() }],
        });
        let model = &target.model;
        let is_adaptive =
            model.contains("claude") && !BUDGETED_MODELS.iter().any(|mark| model.contains(mark));
        let adaptive = json!({ "type": "adaptive", "display": "summarized" });
        let mut options = Vec::new();
        match (target.settings.reasoning, is_adaptive) {
            (None, false) => {}
            (None, true) => {
                fields["thinking"] = adaptive;
                options.push(("thinking", "thinking"));
            }
            (Some(Reasoning::Off), _) => fields["thinking"] = json!({ "type": "disabled" }),
            (Some(effort), true) => {
                (fields["thinking"], fields["output_config"]) = (adaptive, json!({ "effort": effort }))
            }
            (Some(effort), false) => {
                fields["thinking"] =
                    json!({ "type": "enabled", "budget_tokens": effort.budget().min(max_tokens * 3 / 4) });
            }
        }
        Envelope { fields, history: ("messages", Vec::new()), options }
    }

    fn forcing(&self) -> (&'static str, Value) {
        ("tool_choice", json!({ "type": "any" }))
    }

    fn encode_input(&self, input: &Input, is_latest: bool) -> Vec<Value> {
        let results = input.results.iter().map(|(_, result)| {
            let content = match &result.image {
                Some(image) => json!([
                    { "type": "text", "text": result.text },
                    { "type": "image", "source": { "type": "base64", "media_type": image.media_type, "data": image.base64 } },
                ]),
                None => json!(result.text),
            };
            json!({ "type": "tool_result", "tool_use_id": plain_id(&result.call_id), "content": content, "is_error": result.failed })
        });
        let mut blocks: Vec<_> =
            results.chain(input.texts.iter().map(|text| json!({ "type": "text", "text": text }))).collect();
        if let Some(last) = blocks.last_mut().filter(|_| is_latest) {
            last["cache_control"] = cache_marker();
        }
        vec![json!({ "role": "user", "content": blocks })]
    }

    fn encode_reply(&self, blocks: &[Block], _: bool) -> Vec<Value> {
        let encode = |block: &Block| match &block.content {
            Content::Text { text } => Some(json!({ "type": "text", "text": text })),
            Content::Thinking { text } => match sealed(block, "redacted") {
                Some(data) => Some(json!({ "type": "redacted_thinking", "data": data })),
                None => Some(
                    json!({ "type": "thinking", "thinking": text, "signature": sealed(block, "signature")? }),
                ),
            },
            Content::Call(call) => {
                let input = arguments_object(call).unwrap_or_else(|| json!({}));
                Some(
                    json!({ "type": "tool_use", "id": plain_id(&call.id), "name": call.name, "input": input }),
                )
            }
        };
        vec![json!({ "role": "assistant", "content": blocks.iter().filter_map(encode).collect::<Vec<_>>() })]
    }

    /// The figures are running totals, and a later event may leave some out.
    fn add_usage(&self, event: &Value, usage: &mut Usage) {
        let reported = &event.get("message").unwrap_or(event)["usage"];
        for (total, value) in [
            (&mut usage.input, &reported["input_tokens"]),
            (&mut usage.cache_read, &reported["cache_read_input_tokens"]),
            (&mut usage.cache_write, &reported["cache_creation_input_tokens"]),
            (&mut usage.output, &reported["output_tokens"]),
            (&mut usage.reasoning, &reported["output_tokens_details"]["thinking_tokens"]),
        ] {
            *total = value.as_u64().filter(|&tokens| tokens > 0).unwrap_or(*total);
        }
    }

    fn decode(&self, event: &Value, draft: &mut Draft) -> Result<(), Failure> {
        let index = event["index"].as_u64();
        match event["type"].as_str().unwrap_or_default() {
            "content_block_start" => begin_block(index, &event["content_block"], draft),
            "content_block_delta" => {
                if let Some(place) = index.and_then(|index| draft.numbered(index)) {
                    add_to_block(place, &event["delta"], draft);
                }
            }
            "message_delta" => {
                draft.stop = match nonempty(&event["delta"]["stop_reason"]) {
                    None => draft.stop,
                    Some("max_tokens") => Some(Stop::OutputLimit),
                    Some(reason @ "model_context_window_exceeded") => {
                        return Err(Failure::new(Kind::TooLong, reason));
                    }
                    Some("refusal") => {
                        return Err(Failure::new(Kind::Refused, "the reply was stopped as a refusal"));
                    }
                    Some(_) => Some(Stop::Finished),
                };
            }
            "message_stop" => draft.is_over = true,
            "error" => return Err(Failure::from_event(event)),
            _ => {}
        }
        Ok(())
    }
}

fn cache_marker() -> Value {
    json!({ "type": "ephemeral" })
}

/// Ids from other providers may hold characters that this one refuses.
fn plain_id(id: &str) -> String {
    id.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}

fn begin_block(index: Option<u64>, block: &Value, draft: &mut Draft) {
    let content = match block["type"].as_str() {
        Some("text") => draft::text(),
        Some("thinking" | "redacted_thinking") => draft::thinking(),
        Some("tool_use") => {
            // The input is `{}` here when it is about to stream.
            let is_given = block["input"].as_object().is_some_and(|input| !input.is_empty());
            draft::call(&block["id"], &block["name"], if is_given { &block["input"] } else { &Value::Null })
        }
        _ => return,
    };
    let place = draft.begin(index, content);
    add_to_block(place, block, draft);
}

fn add_to_block(place: usize, piece: &Value, draft: &mut Draft) {
    if let Some(text) = ["text", "thinking", "partial_json"].iter().find_map(|field| nonempty(&piece[field]))
    {
        draft.append(place, text);
    }
    for (field, part) in [("signature", "signature"), ("data", "redacted")] {
        if let Some(more) = nonempty(&piece[field]) {
            let seal = &mut draft.seal(place)[part];
            *seal = format!("{}{more}", seal.as_str().unwrap_or_default()).into();
        }
    }
}
