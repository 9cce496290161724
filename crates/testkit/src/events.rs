//! One reply as each API streams it.

use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Value, json};

use crate::End;

/// What every reply reports as its usage.
pub const INPUT_TOKENS: u64 = 1000;
pub const OUTPUT_TOKENS: u64 = 100;

type Calls = [(String, String)];
/// The content, and the events that close it.
type Events = (Vec<Value>, Vec<Value>);

pub(crate) fn stream(path: &str, text: &str, calls: &Calls, end: End) -> String {
    let is_cut = end == End::OutputLimit;
    let is_chat = path.contains("/chat/completions");
    let (mut events, closing) = match path {
        _ if is_chat => chat(text, calls, is_cut),
        _ if path.contains("/responses") => responses(text, calls, is_cut),
        _ if path.contains("/messages") => anthropic(text, calls, is_cut),
        _ => gemini(text, calls, is_cut),
    };
    match end {
        End::Whole | End::OutputLimit => events.extend(closing),
        End::Overloaded => events.push(
            json!({ "type": "error", "error": { "type": "overloaded_error", "message": "Overloaded" } }),
        ),
        End::Early | End::Disconnect | End::Stall => {}
    }
    let frame = |event: &Value| match event["type"].as_str() {
        Some(name) => format!("event: {name}\ndata: {event}\n\n"),
        None if path.contains("/v1internal") => format!("data: {}\n\n", json!({ "response": event })),
        None => format!("data: {event}\n\n"),
    };
    let done = if is_chat && matches!(end, End::Whole | End::OutputLimit) { "data: [DONE]\n\n" } else { "" };
    events.iter().map(frame).collect::<String>() + done
}

fn fresh_id(prefix: &str) -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    format!("{prefix}_{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

fn halves(text: &str) -> [&str; 2] {
    let middle = text.char_indices().nth(text.chars().count() / 2).map_or(0, |(at, _)| at);
    text.split_at(middle).into()
}

fn chat(text: &str, calls: &Calls, is_cut: bool) -> Events {
    let delta = |delta| json!({ "choices": [{ "index": 0, "delta": delta, "finish_reason": null }] });
    let mut events =
        Vec::from(halves(text).map(|half| delta(json!({ "role": "assistant", "content": half }))));
    for (index, (name, arguments)) in calls.iter().enumerate() {
        let [first, second] = halves(arguments);
        let function = json!({ "name": name, "arguments": first });
        events.push(delta(json!({ "tool_calls": [{ "index": index, "id": fresh_id("call"), "type": "function", "function": function }] })));
        events
            .push(delta(json!({ "tool_calls": [{ "index": index, "function": { "arguments": second } }] })));
    }
    let reason = if is_cut {
        "length"
    } else if calls.is_empty() {
        "stop"
    } else {
        "tool_calls"
    };
    let closing = vec![
        json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": reason }] }),
        json!({ "choices": [], "usage": { "prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS } }),
    ];
    (events, closing)
}

fn responses(text: &str, calls: &Calls, is_cut: bool) -> Events {
    let id = fresh_id("resp");
    let mut events = vec![json!({ "type": "response.created", "response": { "id": id } })];
    let done = |item| json!({ "type": "response.output_item.done", "item": item });
    if !text.is_empty() {
        let mut item =
            json!({ "type": "message", "id": fresh_id("msg"), "role": "assistant", "content": [] });
        events.push(json!({ "type": "response.output_item.added", "item": item }));
        events
            .extend(halves(text).map(|half| json!({ "type": "response.output_text.delta", "delta": half })));
        item["content"] = json!([{ "type": "output_text", "text": text }]);
        events.push(done(item));
    }
    for (name, arguments) in calls {
        let mut call = json!({ "type": "function_call", "call_id": fresh_id("call"), "name": name, "arguments": arguments });
        if let Some((namespace, name)) = name.split_once('.') {
            (call["namespace"], call["name"]) = (json!(namespace), json!(name));
        }
        events.push(done(call));
    }
    let usage = json!({ "input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS });
    let kind = if is_cut { "response.incomplete" } else { "response.completed" };
    (events, vec![json!({ "type": kind, "response": { "id": id, "usage": usage } })])
}

fn anthropic(text: &str, calls: &Calls, is_cut: bool) -> Events {
    let usage = json!({ "input_tokens": INPUT_TOKENS, "output_tokens": 1 });
    let message = json!({ "id": fresh_id("msg"), "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage });
    let mut events = vec![json!({ "type": "message_start", "message": message })];
    let text_block =
        (!text.is_empty()).then(|| (json!({ "type": "text", "text": "" }), "text_delta", "text", text));
    let call_blocks = calls.iter().map(|(name, arguments)| {
        let block = json!({ "type": "tool_use", "id": fresh_id("toolu"), "name": name, "input": {} });
        (block, "input_json_delta", "partial_json", arguments.as_str())
    });
    for (index, (block, kind, field, content)) in text_block.into_iter().chain(call_blocks).enumerate() {
        events.push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
        events.extend(halves(content).map(|half| json!({ "type": "content_block_delta", "index": index, "delta": { "type": kind, field: half } })));
        events.push(json!({ "type": "content_block_stop", "index": index }));
    }
    let reason = if is_cut {
        "max_tokens"
    } else if calls.is_empty() {
        "end_turn"
    } else {
        "tool_use"
    };
    let closing = vec![
        json!({ "type": "message_delta", "delta": { "stop_reason": reason }, "usage": { "output_tokens": OUTPUT_TOKENS } }),
        json!({ "type": "message_stop" }),
    ];
    (events, closing)
}

fn gemini(text: &str, calls: &Calls, is_cut: bool) -> Events {
    let part = |part| json!({ "candidates": [{ "content": { "role": "model", "parts": [part] } }] });
    let mut events = Vec::from(halves(text).map(|half| part(json!({ "text": half }))));
    for (name, arguments) in calls {
        let arguments = serde_json::from_str(arguments).unwrap_or_else(|_| json!(arguments));
        events.push(part(json!({ "functionCall": { "name": name, "args": arguments } })));
    }
    let closing = json!({
        "candidates": [{ "finishReason": if is_cut { "MAX_TOKENS" } else { "STOP" } }],
        "usageMetadata": { "promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS },
    });
    (events, vec![closing])
}
