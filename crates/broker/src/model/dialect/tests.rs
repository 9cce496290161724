//! Each case plays a provider's events, and looks at the next request.

use serde_json::json;
use wire::conversation::{ToolResult, Usage};

use super::*;

const APIS: [Api; 4] = [Api::Openai, Api::OpenaiResponses, Api::Anthropic, Api::Gemini];

fn target(api: Api, name: &str) -> Target {
    Target {
        name: name.into(),
        provider: "test".into(),
        model: "coder".into(),
        preset: None,
        api,
        base_url: "http://127.0.0.1/v1".into(),
        query: None,
        keys: Vec::new(),
        stall_seconds: None,
        settings: Default::default(),
    }
}

fn decode(api: Api, events: &[Value]) -> (Reply, Usage) {
    let mut draft = Draft::default();
    events.iter().for_each(|event| Encoder::new(&target(api, "")).decode(event, &mut draft).unwrap());
    let usage = draft.usage;
    (draft.into_reply("test/coder", 0), usage)
}

/// The history that `model` is sent after `reply`, of whose calls only the first has a result.
fn history(api: Api, model: &str, reply: &Reply) -> Vec<Value> {
    let mut transcript = Transcript::new(Preamble::default());
    transcript.say("task".into());
    transcript.add_reply(reply.clone(), &Default::default());
    if let Some(call) = reply.calls().next() {
        transcript
            .add_result(ToolResult {
                call_id: call.id.clone(),
                text: "first".into(),
                image: None,
                failed: false,
            })
            .unwrap();
    }
    transcript.close_open_calls();
    let target = target(api, model);
    let body: Value =
        serde_json::from_slice(&Encoder::new(&target).body(&target, &mut transcript).unwrap()).unwrap();
    let mut messages = ["messages", "input", "contents"]
        .iter()
        .flat_map(|field| list(&body[field]).to_vec())
        .collect::<Vec<_>>();
    messages.retain(|message| message["role"] != "system");
    messages
}

fn chat_calls(pieces: Value) -> Vec<(String, String)> {
    let events: Vec<_> = list(&pieces)
        .iter()
        .map(|piece| json!({ "choices": [{ "delta": { "tool_calls": [piece] } }] }))
        .collect();
    let (reply, _) = decode(Api::Openai, &events);
    let ids: std::collections::HashSet<_> = reply.calls().map(|call| &call.id).collect();
    assert_eq!(ids.len(), reply.calls().count());
    reply.calls().map(|call| (call.name.clone(), call.arguments.clone())).collect()
}

#[test]
fn two_calls_stay_two_however_a_server_marks_them() {
    let piece = |index: Option<u8>, id: Option<&str>, name: Option<&str>, arguments: &str| json!({ "index": index, "id": id, "function": { "name": name, "arguments": arguments } });
    let (a, b, x, y) = (Some("a"), Some("b"), Some("x"), Some("y"));
    let streams = [
        json!([piece(None, x, a, "{\"n\""), piece(None, None, None, ":1}"), piece(None, y, b, "{\"n\":2}")]),
        json!([
            piece(None, None, a, "{\"n\":1}"),
            piece(None, None, b, "{\"n\""),
            piece(None, None, None, ":2}")
        ]),
        json!([
            piece(Some(0), x, a, "{\"n\":1}"),
            piece(Some(0), y, b, ""),
            piece(Some(0), None, None, "{\"n\":2}")
        ]),
        json!([
            piece(Some(0), x, a, "{\"n\""),
            piece(Some(1), y, b, "{\"n\":2}"),
            piece(Some(0), x, a, ":1}")
        ]),
        json!([piece(None, x, a, "{\"n\":1}"), piece(None, x, b, "{\"n\":2}")]),
    ];
    for stream in streams {
        let expected = [("a".into(), "{\"n\":1}".into()), ("b".into(), "{\"n\":2}".into())];
        assert_eq!(chat_calls(stream.clone()), expected, "{stream}");
    }
}

/// Events for thinking, a call, thinking and a call, and the messages that must carry them back.
fn interleaved(api: Api) -> (Vec<Value>, Vec<Value>) {
    match api {
        Api::Anthropic => {
            let blocks = json!([
                { "type": "thinking", "thinking": "hm", "signature": "SEAL1" },
                { "type": "tool_use", "id": "c1", "name": "read", "input": { "z": 1, "a": 2 } },
                { "type": "redacted_thinking", "data": "SEAL2" },
                { "type": "tool_use", "id": "c2", "name": "read", "input": {} },
            ]);
            let start = |index: u8, block| json!({ "type": "content_block_start", "index": index, "content_block": block });
            let delta =
                |index: u8, delta| json!({ "type": "content_block_delta", "index": index, "delta": delta });
            let events = vec![
                start(0, json!({ "type": "thinking", "thinking": "", "signature": "" })),
                delta(0, json!({ "thinking": "hm" })),
                delta(0, json!({ "signature": "SEAL1" })),
                start(1, json!({ "type": "tool_use", "id": "c1", "name": "read", "input": {} })),
                delta(1, json!({ "partial_json": "{\"z\":1," })),
                delta(1, json!({ "partial_json": "\"a\":2}" })),
                start(2, blocks[2].clone()),
                start(3, blocks[3].clone()),
            ];
            (events, vec![json!({ "role": "assistant", "content": blocks })])
        }
        Api::OpenaiResponses => {
            let thought =
                |seal| json!({ "type": "reasoning", "id": "r", "summary": [], "encrypted_content": seal });
            let call =
                |id| json!({ "type": "function_call", "call_id": id, "name": "read", "arguments": "{ }" });
            let items = vec![thought("SEAL1"), call("c1"), thought("SEAL2"), call("c2")];
            (
                items
                    .iter()
                    .map(|item| json!({ "type": "response.output_item.done", "item": item }))
                    .collect(),
                items,
            )
        }
        Api::Gemini => {
            let call =
                |seal| json!({ "functionCall": { "name": "read", "args": {} }, "thoughtSignature": seal });
            let thought = json!({ "text": "hm", "thought": true });
            let parts = [thought.clone(), call("SEAL1"), thought, call("SEAL2")];
            let events =
                parts.iter().map(|part| json!({ "candidates": [{ "content": { "parts": [part] } }] }));
            (events.collect(), vec![json!({ "role": "model", "parts": parts })])
        }
        Api::Openai => {
            let call = |id| json!({ "id": id, "type": "function", "function": { "name": "read", "arguments": "{}" }, "extra_content": "SEAL2" });
            let detail =
                |text, signature| json!({ "type": "reasoning.text", "text": text, "signature": signature });
            let deltas = [
                json!({ "reasoning": "h", "reasoning_details": [detail("h", "")] }),
                json!({ "reasoning": "m", "reasoning_details": [detail("m", "SEAL1")] }),
                json!({ "tool_calls": [call("c1"), call("c2")] }),
            ];
            let message = json!({
                "role": "assistant",
                "content": null,
                "reasoning_details": [detail("hm", "SEAL1")],
                "tool_calls": [call("c1"), call("c2")],
            });
            (deltas.iter().map(|delta| json!({ "choices": [{ "delta": delta }] })).collect(), vec![message])
        }
    }
}

#[test]
fn thinking_and_signatures_go_back_in_order_and_unchanged() {
    for api in APIS {
        let (events, expected) = interleaved(api);
        let sent = history(api, "test/coder", &decode(api, &events).0);
        assert_eq!(json!(sent[1..=expected.len()]).to_string(), json!(expected).to_string(), "{api:?}");
    }
}

#[test]
fn another_model_gets_the_calls_but_no_thinking_or_signature() {
    for (from, to) in APIS.into_iter().flat_map(|from| APIS.map(|to| (from, to))) {
        let sent = json!(history(to, "test/other", &decode(from, &interleaved(from).0).0)).to_string();
        assert!(
            !sent.contains("SEAL") && !sent.contains("\"hm\"") && sent.contains("read"),
            "{from:?} to {to:?}: {sent}"
        );
    }
}

#[test]
fn a_call_that_lost_its_result_is_reported_as_interrupted() {
    for api in APIS {
        let sent = json!(history(api, "test/coder", &decode(api, &interleaved(api).0).0)).to_string();
        let (first, second) = (sent.find("\"first\"").unwrap(), sent.find("\"Interrupted").unwrap());
        assert!(first < second, "{api:?}: {sent}");
    }
}

#[test]
fn blank_text_and_broken_arguments_are_never_sent_back() {
    let block = |content| Block { content, seal: None };
    let blank = block(Content::Text { text: " \n".into() });
    let broken =
        block(Content::Call(Call { id: "c".into(), name: "read".into(), arguments: "{\"pa".into() }));
    for api in APIS {
        let reply =
            |blocks: &[Block]| Reply { model: "test/coder".into(), blocks: blocks.to_vec(), cut_off: false };
        assert_eq!(history(api, "test/coder", &reply(std::slice::from_ref(&blank))).len(), 1, "{api:?}");
        let sent = json!(history(api, "test/coder", &reply(&[blank.clone(), broken.clone()]))).to_string();
        assert!(!sent.contains(" \\n") && !sent.contains("\\\"pa") && sent.contains("{}"), "{api:?}: {sent}");
    }
}

#[test]
fn cached_and_reasoning_tokens_are_counted_once() {
    let events = [
        vec![json!({ "choices": [], "usage": {
            "prompt_tokens": 100, "completion_tokens": 30,
            "prompt_tokens_details": { "cached_tokens": 60 }, "completion_tokens_details": { "reasoning_tokens": 20 },
        } })],
        vec![json!({ "type": "response.completed", "response": { "usage": {
            "input_tokens": 100, "output_tokens": 30,
            "input_tokens_details": { "cached_tokens": 60 }, "output_tokens_details": { "reasoning_tokens": 20 },
        } } })],
        vec![
            json!({ "type": "message_start", "message": { "usage": { "input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 1 } } }),
            json!({ "type": "message_delta", "usage": { "output_tokens": 30, "output_tokens_details": { "thinking_tokens": 20 } } }),
        ],
        vec![json!({ "usageMetadata": {
            "promptTokenCount": 100, "cachedContentTokenCount": 60, "candidatesTokenCount": 10, "thoughtsTokenCount": 20,
        } })],
    ];
    for (api, events) in APIS.into_iter().zip(events) {
        assert_eq!(
            decode(api, &events).1,
            Usage { input: 40, cache_read: 60, cache_write: 0, output: 30, reasoning: 20 },
            "{api:?}"
        );
    }
}
