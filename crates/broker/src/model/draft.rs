//! A reply while it streams. Nothing is done with it until it is whole.

use serde_json::Value;
use wire::conversation::{Block, Call, Content, Reply, Usage};

use super::Progress;

/// Marks the ids that we made up for calls that came without one.
pub(super) const OWN_ID_PREFIX: &str = "steading_";

#[derive(Default)]
pub(super) struct Draft {
    pub(super) blocks: Vec<Block>,
    /// The provider's own numbers for blocks, with their places in `blocks`.
    pub(super) numbers: Vec<(u64, usize)>,
    pub(super) usage: Usage,
    /// What the provider says that it charged.
    pub(super) cost: Option<f64>,
    pub(super) stop: Option<Stop>,
    /// Nothing more will come, not even the usage.
    pub(super) is_over: bool,
    pub(super) unshown: Vec<Progress>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Stop {
    Finished,
    OutputLimit,
}

impl Draft {
    pub(super) fn begin(&mut self, number: Option<u64>, content: Content) -> usize {
        self.blocks.push(Block { content, seal: None });
        let place = self.blocks.len() - 1;
        self.numbers.extend(number.map(|number| (number, place)));
        place
    }

    pub(super) fn numbered(&self, number: u64) -> Option<usize> {
        self.numbers.iter().rev().find(|(known, _)| *known == number).map(|(_, place)| *place)
    }

    /// The last block if it is of the same kind as `empty`, or else a new one.
    pub(super) fn continue_or_begin(&mut self, empty: Content) -> usize {
        let continues =
            |last: &Block| std::mem::discriminant(&last.content) == std::mem::discriminant(&empty);
        if self.blocks.last().is_some_and(continues) {
            self.blocks.len() - 1
        } else {
            self.begin(None, empty)
        }
    }

    /// Adds to a block's text, or to a call's arguments.
    pub(super) fn append(&mut self, place: usize, piece: &str) {
        let (text, progress) = match &mut self.blocks[place].content {
            Content::Text { text } => (text, Some(Progress::Text(piece.to_owned()))),
            Content::Thinking { text } => (text, Some(Progress::Thinking(piece.to_owned()))),
            Content::Call(call) => (&mut call.arguments, None),
        };
        text.push_str(piece);
        self.unshown.extend(progress.filter(|_| !piece.is_empty()));
    }

    pub(super) fn seal(&mut self, place: usize) -> &mut Value {
        self.blocks[place].seal.get_or_insert_default()
    }

    pub(super) fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        self.blocks.iter_mut().map(|block| match &mut block.content {
            Content::Text { text } | Content::Thinking { text } => text,
            Content::Call(call) => &mut call.arguments,
        })
    }

    /// `number` tells this reply from the others of its conversation.
    pub(super) fn into_reply(mut self, model: &str, number: usize) -> Reply {
        let mut ids = std::collections::HashSet::new();
        for (place, block) in self.blocks.iter_mut().enumerate() {
            let Content::Call(call) = &mut block.content else { continue };
            if call.id.is_empty() || !ids.insert(call.id.clone()) {
                call.id = format!("{OWN_ID_PREFIX}{number}_{place}");
            }
            if call.arguments.trim().is_empty() {
                call.arguments = "{}".into();
            }
        }
        Reply { model: model.to_owned(), blocks: self.blocks, cut_off: self.stop == Some(Stop::OutputLimit) }
    }
}

pub(super) fn text() -> Content {
    Content::Text { text: String::new() }
}

pub(super) fn thinking() -> Content {
    Content::Thinking { text: String::new() }
}

/// `arguments` may be text, an object or missing.
pub(super) fn call(id: &Value, name: &Value, arguments: &Value) -> Content {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    Content::Call(Call { id: text(id), name: text(name), arguments: arguments_text(arguments) })
}

pub(super) fn arguments_text(arguments: &Value) -> String {
    match arguments {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
