//! The transcript, from the log. Only the events since the latest compaction are read.

use anyhow::{Context, Result};
use broker::model::Transcript;
use store::{Event, Session, Store};

const KINDS: &[&str] = &[
    "compacted",
    "uncompacted",
    "iteration",
    "message",
    "nudge",
    "reply",
    "tool_result",
    "plan",
    "plan_accepted",
    "pinned",
];

/// Also returns the number of the compaction that it starts from, if it does.
pub fn transcript(store: &Store, session: &Session) -> Result<(Transcript, Option<i64>)> {
    let (mut events, mut undone, mut start) = (Vec::new(), Vec::new(), None);
    store.read_lineage(session, KINDS, |sequence, event| {
        match event {
            Event::Uncompacted { compaction } => undone.push(compaction),
            Event::Compacted { transcript, .. } => {
                start = (!undone.contains(&sequence)).then_some((transcript, sequence))
            }
            Event::Iteration { is_fresh: true, .. } => return false,
            event => events.push(event),
        }
        start.is_none()
    })?;
    let (stored, compaction) = start.unzip();
    let mut transcript: Transcript =
        stored.map(serde_json::from_value).transpose().context("the log is damaged")?.unwrap_or_default();
    events.into_iter().rev().for_each(|event| replay(&mut transcript, event));
    Ok((transcript, compaction))
}

/// How many replies this model has given, those to subagents included.
pub fn replies_of(model: &str, store: &Store, session: &Session) -> Result<usize> {
    let mut count = 0;
    store.read_lineage(session, &["reply", "aside"], |_, event| {
        let event = if let Event::Aside { event, .. } = event { *event } else { event };
        count += usize::from(matches!(event, Event::Reply { reply, .. } if reply.model == model));
        true
    })?;
    Ok(count)
}

pub fn is_in_place(store: &Store, session: &Session) -> Result<bool> {
    Ok(matches!(store.latest(session, &["started"])?, Some((_, Event::Started { in_place: true, .. }))))
}

pub fn replay(transcript: &mut Transcript, event: Event) {
    match event {
        Event::Message { text, .. } => transcript.say(text),
        Event::Nudge { text } => transcript.note(text),
        Event::Reply { reply, usage, .. } => transcript.add_reply(reply, &usage),
        // It was checked when it was recorded.
        Event::ToolResult(result) => drop(transcript.add_result(result)),
        Event::Plan { text } => transcript.plan = Some(text),
        Event::PlanAccepted => transcript.is_accepted = true,
        // The agent sends the text when the next turn starts.
        Event::Pinned { path, is_open: true } => drop(transcript.pinned.insert(path, String::new())),
        Event::Pinned { path, .. } => drop(transcript.pinned.remove(&path)),
        _ => {}
    }
}
