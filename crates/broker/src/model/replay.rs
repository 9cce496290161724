//! Recorded replies in place of a model: one JSON object a line, with its `text` and its `calls`.

use std::collections::VecDeque;
use std::path::Path;

use anyhow::{Context, Result};
use diagnostic::{Advise, problem};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wire::conversation::{Call, Content, Reply};

use super::Progress;
use super::draft::{self, Draft, Stop};

const MOST_MEBIBYTES: usize = 256;
const FORMAT_HINT: &str = r#"each line is one reply, such as {"text": "…", "calls": [{"name": "shell", "arguments": {"command": "ls"}}]}"#;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Recorded {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    text: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    calls: Vec<RecordedCall>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    cut_off: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct RecordedCall {
    name: String,
    /// An object, or the text that the model wrote where that was not one.
    #[serde(default)]
    arguments: Value,
}

pub(super) struct Replay(VecDeque<Recorded>);

impl Replay {
    pub(super) fn load(file: &Path) -> Result<Self> {
        let text = text_file::read(file, MOST_MEBIBYTES)
            .context("could not read the recording")
            .hint("the path follows `replay/`, so an absolute one reads replay//home/…")?;
        let replies = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
        let replies = replies
            .collect::<Result<_, _>>()
            .with_context(|| format!("{} is not a recording", file.display()));
        Ok(Self(replies.hint(FORMAT_HINT)?))
    }

    pub(super) fn skip(&mut self, replies: usize) {
        self.0.drain(..replies.min(self.0.len()));
    }

    pub(super) fn next(&mut self, progress: &mut dyn FnMut(Progress)) -> Result<Draft> {
        let recorded = self.0.pop_front().ok_or_else(|| {
            problem(
                "the recording has no more replies",
                "a whole recording ends with a reply that has no calls",
            )
        })?;
        let mut draft = Draft { stop: recorded.cut_off.then_some(Stop::OutputLimit), ..Draft::default() };
        let place = draft.begin(None, draft::text());
        draft.append(place, &recorded.text);
        for RecordedCall { name, arguments } in recorded.calls {
            draft.begin(
                None,
                Content::Call(Call { id: String::new(), name, arguments: draft::arguments_text(&arguments) }),
            );
        }
        draft.unshown.drain(..).for_each(progress);
        Ok(draft)
    }
}

/// The line that makes a recording give this reply.
pub fn recording_line(reply: &Reply) -> Result<String> {
    let record = |call: &Call| {
        let object = serde_json::from_str(&call.arguments).ok().filter(Value::is_object);
        RecordedCall {
            name: call.name.clone(),
            arguments: object.unwrap_or_else(|| call.arguments.as_str().into()),
        }
    };
    let recorded =
        Recorded { text: reply.text(), calls: reply.calls().map(record).collect(), cut_off: reply.cut_off };
    Ok(serde_json::to_string(&recorded)?)
}
