//! The conversation so far, in no provider's format. It keeps the rule that every provider enforces:
//! each call has exactly one result, straight after the reply that made it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use wire::conversation::{Call, Content, Preamble, Reply, ToolResult, Usage};

use super::turns::Turns;

const INTERRUPTED: &str = "Interrupted: this call has no result, and may or may not have had an effect.";
const BYTES_PER_TOKEN: usize = 4;
/// What a provider's format adds to each message, and what an image counts as.
const MESSAGE_BYTES: usize = 40;
const IMAGE_BYTES: usize = 6000;

/// It is stored in the log when it is compacted, so this shape may only grow.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Transcript {
    #[serde(skip)]
    pub(super) preamble: Preamble,
    pub(super) turns: Turns,
    /// The latest reply's calls, each with its result once that has come.
    open: Vec<(Call, Option<ToolResult>)>,
    replies: usize,
    /// The person's own messages, which a summary does not replace.
    pub(super) said: Vec<String>,
    pub(super) summary: Option<String>,
    pub plan: Option<String>,
    /// Whether the person has accepted a plan.
    pub is_accepted: bool,
    /// The open files' texts, by path.
    pub pinned: BTreeMap<String, String>,
    /// Changes whenever anything but the end does.
    #[serde(skip)]
    pub(super) revision: u64,
    /// Of the turns.
    bytes: usize,
    /// The provider's latest count of tokens, and the bytes that there were then.
    counted: (u64, usize),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Turn {
    Model(Reply),
    Input(Input),
}

/// All that comes between two replies.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Input {
    /// In the order of the calls, each with its tool's name.
    pub(super) results: Vec<(String, ToolResult)>,
    pub(super) texts: Vec<String>,
}

impl Turn {
    pub(super) fn bytes(&self) -> usize {
        let of_block = |block: &wire::conversation::Block| match &block.content {
            Content::Text { text } | Content::Thinking { text } => text.len() + MESSAGE_BYTES,
            Content::Call(call) => call.name.len() + call.arguments.len() + 2 * MESSAGE_BYTES,
        };
        match self {
            Self::Model(reply) => reply.blocks.iter().map(of_block).sum(),
            Self::Input(input) => {
                let texts = input.texts.iter().map(|text| text.len() + MESSAGE_BYTES);
                input.results.iter().map(|(_, result)| bytes_of(result)).chain(texts).sum()
            }
        }
    }
}

fn bytes_of(result: &ToolResult) -> usize {
    result.text.len() + MESSAGE_BYTES + result.image.as_ref().map_or(0, |_| IMAGE_BYTES)
}

impl Transcript {
    pub fn new(preamble: Preamble) -> Self {
        Self { preamble, ..Self::default() }
    }

    /// Returns whether it differs from the one in use.
    pub fn introduce(&mut self, preamble: &Preamble) -> bool {
        let differs = self.preamble != *preamble;
        if differs {
            (self.preamble, self.revision) = (preamble.clone(), fastrand::u64(..));
        }
        differs
    }

    /// The person's words.
    pub fn say(&mut self, text: String) {
        self.said.push(text.clone());
        self.note(text);
    }

    /// Words of the agent's own, to the model.
    pub fn note(&mut self, text: String) {
        if !text.trim().is_empty() {
            self.bytes += text.len() + MESSAGE_BYTES;
            self.extend_input(|input| input.texts.push(text));
        }
    }

    /// About how much of the context window the next request takes.
    pub fn tokens(&self) -> u64 {
        let tools =
            self.preamble.tools.iter().map(|tool| tool.description.len() + 5 * MESSAGE_BYTES).sum::<usize>();
        let in_tokens = |bytes: usize| (bytes / BYTES_PER_TOKEN) as u64;
        let since_counted = in_tokens(self.bytes.saturating_sub(self.counted.1));
        in_tokens(self.preamble.system.len() + tools + self.bytes)
            .max(self.counted.0.saturating_add(since_counted))
    }

    /// Whether the model has yet to answer something.
    pub fn is_unfinished(&self) -> bool {
        !self.open.is_empty() || matches!(self.turns.latest, Some(Turn::Input(_)))
    }

    /// The first of the latest reply's calls that has no result.
    pub fn unanswered(&self) -> Option<&Call> {
        self.open.iter().find(|(_, result)| result.is_none()).map(|(call, _)| call)
    }

    /// Changes the past.
    pub(super) fn revise(&mut self, turns: Vec<Turn>) {
        let (before, bytes) = (self.bytes.max(1), turns.iter().map(Turn::bytes).sum());
        // This model's text may take more tokens than the estimate says, so the count is scaled, not dropped.
        self.counted = ((self.tokens() as f64 * bytes as f64 / before as f64) as u64, bytes);
        (self.turns, self.bytes, self.revision) = (turns.into(), bytes, fastrand::u64(..));
    }

    /// The latest reply's call with this id, while it still awaits its result.
    pub fn open_call(&self, id: &str) -> Option<&Call> {
        self.open.iter().find(|(call, result)| call.id == id && result.is_none()).map(|(call, _)| call)
    }

    pub fn add_result(&mut self, result: ToolResult) -> Result<()> {
        let slot = self.open.iter_mut().find(|(call, slot)| call.id == result.call_id && slot.is_none());
        slot.context("a result for a call that is not open")?.1 = Some(result);
        Ok(())
    }

    pub fn replies(&self) -> usize {
        self.replies
    }

    pub fn add_reply(&mut self, reply: Reply, usage: &Usage) {
        self.close_open_calls();
        self.replies += 1;
        self.open = reply.calls().map(|call| (call.clone(), None)).collect();
        let turn = Turn::Model(reply);
        self.bytes += turn.bytes();
        self.turns.push(turn);
        self.counted = (usage.total(), self.bytes);
    }

    pub fn close_open_calls(&mut self) {
        for (call, result) in std::mem::take(&mut self.open) {
            let interrupted = || ToolResult {
                call_id: call.id.clone(),
                text: INTERRUPTED.into(),
                image: None,
                failed: true,
            };
            let mut result = result.unwrap_or_else(interrupted);
            if result.text.trim().is_empty() {
                result.text = "(empty)".into();
            }
            self.bytes += bytes_of(&result);
            self.extend_input(|input| input.results.push((call.name, result)));
        }
    }

    /// For a model that turned out not to take them. Returns whether there were any.
    pub(super) fn drop_images(&mut self) -> bool {
        let (Ok(mut turns), mut dropped) = (self.turns.all(), false) else { return false };
        for turn in &mut turns {
            let Turn::Input(input) = turn else { continue };
            for (_, result) in input.results.iter_mut().filter(|(_, result)| result.image.is_some()) {
                (result.image, dropped) = (None, true);
                result.text += "\n[The image is not shown: the model's server refused it.]";
            }
        }
        if dropped {
            self.revise(turns);
        }
        dropped
    }

    fn extend_input(&mut self, extend: impl FnOnce(&mut Input)) {
        if !matches!(self.turns.latest, Some(Turn::Input(_))) {
            self.turns.push(Turn::Input(Input::default()));
        }
        if let Some(Turn::Input(input)) = &mut self.turns.latest {
            extend(input);
        }
    }
}
