//! The conversation so far, in no provider's format. It keeps the rule that every provider enforces:
//! each call has exactly one result, straight after the reply that made it.

use anyhow::{Context, Result};
use wire::conversation::{Call, Preamble, Reply, ToolResult};

const INTERRUPTED: &str = "Interrupted: this call has no result, and may or may not have had an effect.";

#[derive(Default)]
pub struct Transcript {
    pub(super) preamble: Preamble,
    pub(super) turns: Vec<Turn>,
    /// The latest reply's calls, each with its result once that has come.
    open: Vec<(Call, Option<ToolResult>)>,
    replies: usize,
}

pub(super) enum Turn {
    Model(Reply),
    Input(Input),
}

/// All that comes between two replies.
#[derive(Default)]
pub(super) struct Input {
    /// In the order of the calls.
    pub(super) results: Vec<(Call, ToolResult)>,
    pub(super) texts: Vec<String>,
}

impl Transcript {
    pub fn new(preamble: Preamble) -> Self {
        Self { preamble, ..Self::default() }
    }

    pub fn say(&mut self, text: String) {
        if !text.trim().is_empty() {
            self.extend_input(|input| input.texts.push(text));
        }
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

    pub(super) fn replies(&self) -> usize {
        self.replies
    }

    pub(super) fn add_reply(&mut self, reply: Reply) {
        self.replies += 1;
        self.open = reply.calls().map(|call| (call.clone(), None)).collect();
        self.turns.push(Turn::Model(reply));
    }

    pub(super) fn close_open_calls(&mut self) {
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
            self.extend_input(|input| input.results.push((call, result)));
        }
    }

    /// For a model that turned out not to take them. Returns whether there were any.
    pub(super) fn drop_images(&mut self) -> bool {
        let mut dropped = false;
        for turn in &mut self.turns {
            let Turn::Input(input) = turn else { continue };
            for (_, result) in input.results.iter_mut().filter(|(_, result)| result.image.is_some()) {
                (result.image, dropped) = (None, true);
                result.text += "\n[The image is not shown: the model's server refused it.]";
            }
        }
        dropped
    }

    fn extend_input(&mut self, extend: impl FnOnce(&mut Input)) {
        if !matches!(self.turns.last(), Some(Turn::Input(_))) {
            self.turns.push(Turn::Input(Input::default()));
        }
        if let Some(Turn::Input(input)) = self.turns.last_mut() {
            extend(input);
        }
    }
}
