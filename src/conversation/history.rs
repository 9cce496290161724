//! The transcript, from the log. Only the events since the latest memo or compaction are read.

use anyhow::{Context, Result};
use broker::model::Transcript;
use store::{Event, Session, Store};

use super::memo::Memo;
use crate::home::Home;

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

pub fn transcript(home: &Home, store: &Store, session: &Session) -> Result<Transcript> {
    let (mut events, mut undone, mut start) = (Vec::new(), Vec::new(), None);
    let mut memo = Memo::open(home, store, session);
    store.read_lineage(session, KINDS, |sequence, event| {
        // It may stand on the compaction that has been undone.
        let reached = memo.take_if(|memo| memo.sequence == sequence && undone.is_empty());
        match (reached.and_then(Memo::transcript), event) {
            (Some(transcript), _) => start = Some(Ok(transcript)),
            (_, Event::Uncompacted { compaction }) => undone.push(compaction),
            (_, Event::Compacted { transcript, .. }) => {
                start = (!undone.contains(&sequence)).then(|| serde_json::from_value(transcript))
            }
            (_, Event::Iteration { is_fresh: true, .. }) => return false,
            (_, event) => events.push(event),
        }
        start.is_none()
    })?;
    let mut transcript = start.transpose().context("the log is damaged")?.unwrap_or_default();
    events.into_iter().rev().for_each(|event| replay(&mut transcript, event));
    Ok(transcript)
}

/// The number of the one that the transcript stands on.
pub fn latest_compaction(store: &Store, session: &Session) -> Result<Option<i64>> {
    let (mut undone, mut latest) = (Vec::new(), None);
    store.read_lineage(session, &["compacted", "uncompacted", "iteration"], |sequence, event| {
        match event {
            Event::Uncompacted { compaction } => undone.push(compaction),
            Event::Iteration { is_fresh, .. } => return !is_fresh,
            _ => latest = (!undone.contains(&sequence)).then_some(sequence),
        }
        latest.is_none()
    })?;
    Ok(latest)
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
