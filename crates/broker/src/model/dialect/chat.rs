//! OpenAI's Chat Completions, as the many servers that imitate it really speak it.

use serde_json::{Value, json};
use wire::conversation::{Block, Content, Preamble, Usage};

use super::{Dialect, Envelope, arguments_string, count, data_url, list, nonempty, sealed};
use crate::model::draft::{self, Draft, Stop};
use crate::model::failure::{Failure, Kind};
use crate::model::settings::Target;
use crate::model::transcript::Input;

/// Servers differ in where they put reasoning, and want it back in the same place.
const REASONING_FIELDS: [&str; 2] = ["reasoning_content", "reasoning"];

pub(super) struct Chat;

impl Dialect for Chat {
    fn path(&self, _: &str) -> String {
        "/chat/completions".into()
    }

    fn envelope(&self, target: &Target, preamble: &Preamble) -> Envelope {
        let tools = preamble.tools.iter().map(|tool| json!({ "type": "function", "function": tool }));
        let mut fields = json!({
            "model": target.model,
            "stream": true,
            "stream_options": { "include_usage": true },
            "reasoning_effort": target.settings.reasoning,
            "tools": tools.collect::<Vec<_>>(),
        });
        let is_openai = target.base_url.contains(".openai.");
        fields[if is_openai { "max_completion_tokens" } else { "max_tokens" }] =
            json!(target.settings.max_output_tokens);
        if target.is_preset("openrouter") && target.model.contains("anthropic/") {
            fields["cache_control"] = json!({ "type": "ephemeral" });
        }
        Envelope {
            fields,
            history: ("messages", vec![json!({ "role": "system", "content": preamble.system })]),
            options: vec![("stream_options", "stream_options"), ("cache_control", "cache_control")],
        }
    }

    fn encode_input(&self, input: &Input, _: bool) -> Vec<Value> {
        let results = input.results.iter();
        let mut messages: Vec<_> = results
            .clone()
            .map(|(_, result)| json!({ "role": "tool", "tool_call_id": result.call_id, "content": result.text }))
            .collect();
        // Only a user's message can hold an image.
        let images = results.filter_map(|(_, result)| result.image.as_ref());
        let images: Vec<_> = images
            .map(|image| json!({ "type": "image_url", "image_url": { "url": data_url(image) } }))
            .collect();
        if !images.is_empty() {
            messages.push(json!({ "role": "user", "content": images }));
        }
        messages.extend(input.texts.iter().map(|text| json!({ "role": "user", "content": text })));
        messages
    }

    fn encode_reply(&self, blocks: &[Block], _: bool) -> Vec<Value> {
        let mut message = json!({ "role": "assistant", "content": null });
        let join = |so_far: &mut Value, text: &str| {
            *so_far = format!("{}{text}", so_far.as_str().unwrap_or_default()).into()
        };
        let push = |so_far: &mut Value, items: Vec<Value>| match so_far {
            Value::Array(list) => list.extend(items),
            _ => *so_far = Value::Array(items),
        };
        for block in blocks {
            match &block.content {
                Content::Text { text } => join(&mut message["content"], text),
                Content::Thinking { text } => {
                    match (sealed(block, "details"), sealed(block, "field").and_then(Value::as_str)) {
                        (Some(details), _) => push(&mut message["reasoning_details"], list(details).to_vec()),
                        (None, Some(field)) => join(&mut message[field], text),
                        (None, None) => {}
                    }
                }
                Content::Call(call) => {
                    let function = json!({ "name": call.name, "arguments": arguments_string(call) });
                    let mut encoded = json!({ "id": call.id, "type": "function" });
                    encoded["function"] = function;
                    if let Some(extra) = sealed(block, "extra_content") {
                        encoded["extra_content"] = extra.clone();
                    }
                    push(&mut message["tool_calls"], vec![encoded]);
                }
            }
        }
        vec![message]
    }

    fn add_usage(&self, event: &Value, total: &mut Usage) {
        if event["usage"].is_object() {
            *total = usage(&event["usage"]);
        }
    }

    fn decode(&self, event: &Value, draft: &mut Draft) -> Result<(), Failure> {
        if !event["error"].is_null() {
            return Err(Failure::from_event(event));
        }
        draft.cost = event["usage"]["cost"].as_f64().or(draft.cost);
        let (choice, delta) = (&event["choices"][0], &event["choices"][0]["delta"]);
        if let Some((field, text)) =
            REASONING_FIELDS.iter().find_map(|field| Some((*field, nonempty(&delta[field])?)))
        {
            let place = draft.continue_or_begin(draft::thinking());
            draft.append(place, text);
            draft.seal(place)["field"] = field.into();
        }
        for detail in list(&delta["reasoning_details"]).iter().filter(|detail| detail.is_object()) {
            let place = draft.continue_or_begin(draft::thinking());
            add_detail(&mut draft.seal(place)["details"], detail);
        }
        if let Some(text) = nonempty(&delta["content"]).or(nonempty(&delta["refusal"])) {
            let place = draft.continue_or_begin(draft::text());
            draft.append(place, text);
        }
        list(&delta["tool_calls"]).iter().for_each(|piece| add_to_call(piece, draft));
        match nonempty(&choice["finish_reason"]) {
            None => {}
            Some("length") => draft.stop = Some(Stop::OutputLimit),
            Some("content_filter") => {
                return Err(Failure::new(Kind::Refused, "a content filter stopped the reply"));
            }
            Some(reason @ ("error" | "network_error" | "insufficient_system_resource")) => {
                return Err(Failure::new(Kind::Passing, format!("the reply ended with {reason}")));
            }
            Some(_) => draft.stop = Some(Stop::Finished),
        }
        Ok(())
    }
}

/// Some servers give no index, some give every call index 0, and some give no id.
fn add_to_call(piece: &Value, draft: &mut Draft) {
    let (id, name, index) =
        (nonempty(&piece["id"]), nonempty(&piece["function"]["name"]), piece["index"].as_u64());
    let call_at = |place: usize| match &draft.blocks[place].content {
        Content::Call(call) => Some((place, call)),
        _ => None,
    };
    let mut calls = (0..draft.blocks.len()).rev().filter_map(call_at);
    let candidate = match (index, id) {
        (Some(index), _) => draft.numbered(index).and_then(call_at),
        (None, Some(id)) => calls.find(|(_, call)| call.id == id),
        (None, None) => calls.next(),
    };
    let arguments = draft::arguments_text(&piece["function"]["arguments"]);
    let continued = candidate.filter(|(_, call)| {
        let is_whole = || serde_json::from_str::<Value>(&call.arguments).is_ok();
        let starts_another =
            name.is_some() && (id.is_none() && index.is_none() || !arguments.trim().is_empty() && is_whole());
        // Some servers give each fragment an id of its own; only a name opens a call.
        let has_other_id = id.is_some_and(|id| !call.id.is_empty() && id != call.id) && name.is_some();
        !starts_another && !has_other_id
    });
    let place = match continued {
        Some((place, _)) => place,
        None => draft.begin(index, draft::call(&Value::Null, &Value::Null, &Value::Null)),
    };
    if let Content::Call(call) = &mut draft.blocks[place].content {
        for (known, given) in [(&mut call.id, id), (&mut call.name, name)] {
            if known.is_empty() {
                *known = given.unwrap_or_default().to_owned();
            }
        }
    }
    draft.append(place, &arguments);
    if !piece["extra_content"].is_null() {
        draft.seal(place)["extra_content"] = piece["extra_content"].clone();
    }
}

/// OpenRouter streams each reasoning block in fragments, and wants it back whole.
fn add_detail(details: &mut Value, fragment: &Value) {
    let mut all = list(details).to_vec();
    let continues = |last: &&mut Value| {
        last["type"] == fragment["type"]
            && last["index"] == fragment["index"]
            && fragment["type"] != "reasoning.encrypted"
    };
    match all.last_mut().filter(continues) {
        None => all.push(fragment.clone()),
        Some(last) => {
            for (key, value) in
                fragment.as_object().into_iter().flatten().filter(|(_, value)| nonempty(value).is_some())
            {
                let earlier =
                    last[key].as_str().filter(|_| key == "text" || key == "summary").unwrap_or_default();
                last[key] = format!("{earlier}{}", value.as_str().unwrap_or_default()).into();
            }
        }
    }
    *details = all.into();
}

fn usage(usage: &Value) -> Usage {
    let details = &usage["prompt_tokens_details"];
    let cache_read = count(&details["cached_tokens"]).max(count(&usage["prompt_cache_hit_tokens"]));
    let cache_write = count(&details["cache_write_tokens"]);
    let prompt = count(&usage["prompt_tokens"]);
    Usage {
        input: prompt.saturating_sub(cache_read).saturating_sub(cache_write),
        cache_read,
        cache_write,
        // Some servers leave reasoning out of the completion, but not out of the total.
        output: count(&usage["completion_tokens"]).max(count(&usage["total_tokens"]).saturating_sub(prompt)),
        reasoning: count(&usage["completion_tokens_details"]["reasoning_tokens"]),
    }
}
