//! Tool calls as text, for models that have none of their own. This works on top of any dialect.

use serde_json::{Value, json};
use wire::conversation::{Block, Content, Preamble, Reply};

use crate::model::draft::{self, Draft};
use crate::model::transcript::{Input, Turn};

const OPENING: &str = "<tool_call>";
const CLOSING: &str = "</tool_call>";

pub(super) fn preamble(native: &Preamble) -> Preamble {
    let tools: String = native.tools.iter().map(|tool| format!("{}\n", json!(tool))).collect();
    let guide = format!(
        "\nYou have these tools:\n{tools}\nTo call one, write\n{OPENING}{{\"name\": \"NAME\", \"arguments\": {{…}}}}{CLOSING}\n\
         and end your reply. Its result comes in the next message.\n"
    );
    Preamble {
        system: native.system.clone() + if tools.is_empty() { "" } else { &guide },
        ..Preamble::default()
    }
}

pub(super) fn turn(native: &Turn) -> Turn {
    match native {
        Turn::Input(Input { results, texts }) => {
            let results = results.iter().map(|(tool, result)| {
                format!("<tool_result name={tool:?}>\n{}\n</tool_result>", result.text)
            });
            Turn::Input(Input {
                results: Vec::new(),
                texts: vec![results.chain(texts.iter().cloned()).collect::<Vec<_>>().join("\n")],
            })
        }
        Turn::Model(reply) => {
            let spelled = |block: &Block| match &block.content {
                Content::Call(call) => {
                    let text = format!(
                        "\n{OPENING}{{\"name\": {}, \"arguments\": {}}}{CLOSING}",
                        json!(call.name),
                        call.arguments
                    );
                    Block { content: Content::Text { text }, seal: None }
                }
                _ => block.clone(),
            };
            Turn::Model(Reply {
                blocks: reply.blocks.iter().map(spelled).collect(),
                model: reply.model.clone(),
                cut_off: reply.cut_off,
            })
        }
    }
}

/// Moves the calls out of the text. One that does not parse becomes a call that fails, so the model is told.
pub(super) fn extract_calls(draft: &mut Draft) {
    let mut calls = Vec::new();
    for block in &mut draft.blocks {
        let Content::Text { text } = &mut block.content else { continue };
        let Some(first) = text.find(OPENING) else { continue };
        for piece in text.split_off(first).split(OPENING).skip(1) {
            let written = piece.split(CLOSING).next().unwrap_or_default();
            calls.push(match serde_json::from_str::<Value>(written) {
                Ok(call) if call["name"].is_string() => {
                    draft::call(&Value::Null, &call["name"], &call["arguments"])
                }
                _ => draft::call(&Value::Null, &"not_valid_json".into(), &written.into()),
            });
        }
    }
    draft.blocks.extend(calls.into_iter().map(|content| Block { content, seal: None }));
}
