//! OpenAI's Responses API. Nothing is stored there, so reasoning travels with each request, encrypted.

use serde_json::{Value, json};
use wire::conversation::{Block, Content, Preamble, Usage};

use super::{Dialect, Envelope, arguments_string, count, data_url, list, nonempty, sealed};
use crate::model::Progress;
use crate::model::draft::{self, Draft, Stop};
use crate::model::failure::{Failure, Kind};
use crate::model::settings::Target;
use crate::model::transcript::Input;

pub(super) struct Responses;

impl Dialect for Responses {
    fn path(&self, _: &str) -> String {
        "/responses".into()
    }

    fn envelope(&self, target: &Target, preamble: &Preamble) -> Envelope {
        // Strict is the default here, and would make every optional argument required.
        let tools = preamble.tools.iter().map(|tool| {
            json!({ "type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters, "strict": false })
        });
        let mut options =
            vec![("include", "include"), ("include", "encrypted"), ("prompt_cache_key", "prompt_cache_key")];
        let reasoning = match target.settings.reasoning {
            Some(effort) => json!({ "effort": effort }),
            None => {
                options.extend([("reasoning", "reasoning"), ("reasoning", "summar")]);
                json!({ "summary": "auto" })
            }
        };
        let fields = json!({
            "model": target.model,
            "stream": true,
            "store": false,
            "include": ["reasoning.encrypted_content"],
            "reasoning": reasoning,
            "max_output_tokens": target.settings.max_output_tokens,
            "prompt_cache_key": format!("steading-{:016x}", fastrand::u64(..)),
            "instructions": preamble.system,
            "tools": tools.collect::<Vec<_>>(),
        });
        Envelope { fields, history: ("input", Vec::new()), options }
    }

    fn encode_input(&self, input: &Input, _: bool) -> Vec<Value> {
        let results = input.results.iter().map(|(_, result)| {
            let output = match &result.image {
                Some(image) => json!([
                    { "type": "input_text", "text": result.text },
                    { "type": "input_image", "image_url": data_url(image) },
                ]),
                None => json!(result.text),
            };
            json!({ "type": "function_call_output", "call_id": result.call_id, "output": output })
        });
        let texts = input.texts.iter().map(|text| message("user", "input_text", text));
        results.chain(texts).collect()
    }

    fn encode_reply(&self, blocks: &[Block], _: bool) -> Vec<Value> {
        let encode = |block: &Block| match &block.content {
            Content::Thinking { .. } => sealed(block, "item").cloned(),
            Content::Text { text } => {
                let mut message = message("assistant", "output_text", text);
                if let Some(phase) = sealed(block, "phase") {
                    message["phase"] = phase.clone();
                }
                Some(message)
            }
            Content::Call(call) => Some(json!({
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": arguments_string(call),
            })),
        };
        blocks.iter().filter_map(encode).collect()
    }

    fn add_usage(&self, event: &Value, total: &mut Usage) {
        let Some(usage) =
            event.get("response").unwrap_or(event).get("usage").filter(|usage| usage.is_object())
        else {
            return;
        };
        let cache_read = count(&usage["input_tokens_details"]["cached_tokens"]);
        let cache_write = count(&usage["input_tokens_details"]["cache_write_tokens"]);
        *total = Usage {
            input: count(&usage["input_tokens"]).saturating_sub(cache_read).saturating_sub(cache_write),
            cache_read,
            cache_write,
            output: count(&usage["output_tokens"]),
            reasoning: count(&usage["output_tokens_details"]["reasoning_tokens"]),
        };
    }

    /// Deltas are only shown. The reply is made of the finished items.
    fn decode(&self, event: &Value, draft: &mut Draft) -> Result<(), Failure> {
        let delta = || event["delta"].as_str().unwrap_or_default().to_owned();
        match event["type"].as_str().unwrap_or_default() {
            "response.output_text.delta" | "response.refusal.delta" => {
                draft.unshown.push(Progress::Text(delta()))
            }
            "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" => {
                draft.unshown.push(Progress::Thinking(delta()))
            }
            "response.output_item.done" => add_item(&event["item"], draft),
            "response.completed" => finish(&event["response"], Stop::Finished, draft),
            "response.incomplete"
                if event["response"]["incomplete_details"]["reason"] == "content_filter" =>
            {
                return Err(Failure::new(Kind::Refused, "a content filter stopped the reply"));
            }
            "response.incomplete" => finish(&event["response"], Stop::OutputLimit, draft),
            "response.failed" => return Err(Failure::from_event(&event["response"])),
            kind if kind == "error" || !event["error"].is_null() => return Err(Failure::from_event(event)),
            _ => {}
        }
        Ok(())
    }
}

fn finish(response: &Value, stop: Stop, draft: &mut Draft) {
    if draft.blocks.is_empty() {
        list(&response["output"]).iter().for_each(|item| add_item(item, draft));
    }
    (draft.stop, draft.is_over) = (Some(stop), true);
}

fn message(role: &str, kind: &str, text: &str) -> Value {
    json!({ "type": "message", "role": role, "content": [{ "type": kind, "text": text }] })
}

fn add_item(item: &Value, draft: &mut Draft) {
    let joined = |parts: &[&Value], separator: &str| {
        let parts = parts.iter().flat_map(|parts| list(parts));
        parts
            .filter_map(|part| part["text"].as_str().or(part["refusal"].as_str()))
            .collect::<Vec<_>>()
            .join(separator)
    };
    let (content, seal) = match item["type"].as_str() {
        Some("message") => {
            let phase = nonempty(&item["phase"]).map(|phase| json!({ "phase": phase }));
            (Content::Text { text: joined(&[&item["content"]], "") }, phase)
        }
        Some("reasoning") => {
            // With only an id, the server would look for the item among those that it has stored.
            let stands_alone =
                nonempty(&item["encrypted_content"]).is_some() || !list(&item["content"]).is_empty();
            let text = joined(&[&item["summary"], &item["content"]], "\n\n");
            (Content::Thinking { text }, stands_alone.then(|| json!({ "item": item })))
        }
        Some("function_call") => (draft::call(&item["call_id"], &item["name"], &item["arguments"]), None),
        _ => return,
    };
    draft.blocks.push(Block { content, seal: seal.map(Box::new) });
}
