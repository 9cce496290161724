//! Making a transcript smaller, at whole steps: first its old outputs go, and then its old steps.

use std::collections::HashSet;
use std::fmt::Write;

use anyhow::Result;
use serde_json::Value;
use wire::conversation::{Call, Content, Preamble};

use super::transcript::{Input, Transcript, Turn};

const SUPERSEDED: &str = "[Removed: the file was read again or changed later.]";
const OLD: &str = "[Old output removed to save room.]";
/// A shorter output is not worth removing.
const SHORT_BYTES: usize = 200;
/// Of each text, in what is to be summarised.
const EXCERPT_BYTES: usize = 1500;

const SUMMARISER: &str = "You write the notes from which a software engineer carries on after losing their memory. \
Summarise the work log that follows: what was learnt, decided, changed and checked, what failed and why, and what \
was about to be done. Keep exact paths, names, commands and errors. Be brief. Reply with the summary alone.";

impl Transcript {
    /// Removes the reads that later calls have outdated. Past `kept_bytes` from the end, all long outputs go.
    pub fn prune(&mut self, kept_bytes: usize) -> Result<()> {
        let mut turns = self.turns.all()?;
        let (recent, newest) = (start_of_recent(&turns, kept_bytes), start_of_recent(&turns, 0));
        let (mut read, mut changed) = (HashSet::new(), HashSet::new());
        for place in (1..turns.len()).rev() {
            let [Turn::Model(reply), Turn::Input(input)] = &mut turns[place - 1..=place] else {
                continue;
            };
            let answered: Vec<_> = reply.calls().zip(&mut input.results).collect();
            for (call, (_, result)) in answered.into_iter().rev() {
                let path =
                    serde_json::from_str::<Value>(&call.arguments).unwrap_or_default()["path"].to_string();
                let is_superseded =
                    call.name == "read" && (!read.insert(call.arguments.clone()) || changed.contains(&path));
                if call.name == "write" && !result.failed {
                    changed.insert(path);
                }
                // What a person said, or a skill's instructions, cannot be had again by running something.
                let is_old =
                    place < recent && !matches!(call.name.as_str(), "ask" | "plan" | "skill" | "subagent");
                let is_long = result.text.len() > SHORT_BYTES || result.image.is_some();
                if place < newest && is_long && (is_superseded || is_old) {
                    (result.text, result.image) = (if is_superseded { SUPERSEDED } else { OLD }.into(), None);
                }
            }
        }
        self.revise(turns);
        Ok(())
    }

    /// The bytes of what [`Self::replace_old`] would replace.
    pub fn old_bytes(&self, kept_bytes: usize) -> Result<usize> {
        Ok(self.old_turns(kept_bytes)?.map(|turn| turn.bytes()).sum())
    }

    /// A request for a summary of the old steps. It holds about `most_bytes` at most.
    pub fn summary_request(&self, kept_bytes: usize, most_bytes: usize) -> Result<Self> {
        let mut entries = Vec::new();
        for turn in self.old_turns(kept_bytes)? {
            match turn {
                Turn::Input(input) => {
                    entries.extend(input.results.iter().map(|(_, result)| entry("Result", &result.text)));
                    entries.extend(input.texts.iter().map(|text| entry("User", text)));
                }
                Turn::Model(reply) => {
                    entries.extend(reply.blocks.iter().filter_map(|block| match &block.content {
                        Content::Text { text } => Some(entry("Engineer", text)),
                        Content::Call(Call { name, arguments, .. }) => {
                            Some(entry(&format!("Call of {name}"), arguments))
                        }
                        Content::Thinking { .. } => None,
                    }))
                }
            }
        }
        let mut log =
            format!("Task: {}\n\n", excerpt(self.said.first().map_or("", String::as_str), most_bytes / 8));
        let _ = writeln!(
            log,
            "Earlier summary: {}\n",
            excerpt(self.summary.as_deref().unwrap_or("none"), most_bytes / 4)
        );
        let fitting = latest_within(&entries, most_bytes.saturating_sub(log.len()));
        let mut request = Self::new(Preamble { system: SUMMARISER.into(), ..Preamble::default() });
        request.note(log + &fitting.concat());
        Ok(request)
    }

    /// Puts `summary` in the place of the old steps. The task, the person's later words as far as they fit in
    /// `room`, the plan and the open files stay word for word.
    pub fn replace_old(&mut self, kept_bytes: usize, room: usize, summary: &str) -> Result<()> {
        let mut recent = self.turns.all()?;
        recent.drain(..start_of_recent(&recent, kept_bytes));
        let is_recent = |text: &&String| {
            recent.iter().any(|turn| matches!(turn, Turn::Input(input) if input.texts.contains(text)))
        };
        let (task, later) = self.said.split_at(self.said.len().min(1));
        // The latest is what is being worked on, however long it is.
        let later = latest_within(later, room.max(later.last().map_or(0, String::len)));
        self.said = [task, later].concat();
        let mut texts: Vec<_> = self.said.iter().filter(|text| !is_recent(text)).cloned().collect();
        let summary = self.summary.insert(excerpt(summary, room.max(EXCERPT_BYTES)));
        texts.push(format!("[Your earlier steps no longer fit. This is a summary of them.]\n{summary}"));
        texts.extend(self.plan.as_ref().map(|plan| format!("[Your plan]\n{plan}")));
        let share = room / self.pinned.len().max(1);
        texts.extend(
            self.pinned.iter().map(|(path, text)| {
                format!("[The open file {path}, as it is now]\n{}", excerpt(text, share))
            }),
        );
        recent.insert(0, Turn::Input(Input { results: Vec::new(), texts }));
        self.revise(recent);
        Ok(())
    }

    fn old_turns(&self, kept_bytes: usize) -> Result<impl Iterator<Item = Turn>> {
        let turns = self.turns.all()?;
        let old = start_of_recent(&turns, kept_bytes);
        // The opening message stays, in one form or another.
        Ok(turns.into_iter().take(old).skip(1))
    }
}

/// The place of the earliest reply from which on all fits in `bytes`, or else that of the latest.
fn start_of_recent(turns: &[Turn], bytes: usize) -> usize {
    let (mut sum, mut start) = (0, None);
    for (place, turn) in turns.iter().enumerate().rev() {
        sum += turn.bytes();
        if sum > bytes && start.is_some() {
            break;
        }
        start = matches!(turn, Turn::Model(_)).then_some(place).or(start);
    }
    start.unwrap_or(0)
}

fn entry(speaker: &str, text: &str) -> String {
    format!("{speaker}: {}\n", excerpt(text.trim(), EXCERPT_BYTES))
}

fn latest_within(texts: &[String], bytes: usize) -> &[String] {
    let sums = texts.iter().rev().scan(0, |sum, text| {
        *sum += text.len();
        Some(*sum)
    });
    &texts[texts.len() - sums.take_while(|sum| *sum <= bytes).count()..]
}

/// Its start and its end.
pub fn excerpt(text: &str, bytes: usize) -> String {
    if text.len() <= bytes {
        return text.to_owned();
    }
    let (start, end) = (text.floor_char_boundary(bytes / 2), text.ceil_char_boundary(text.len() - bytes / 2));
    format!("{}\n[… {} bytes cut …]\n{}", &text[..start], end - start, &text[end..])
}
