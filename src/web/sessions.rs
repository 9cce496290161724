//! Sessions, their events and their requests, a page at a time.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use store::{Event, Filter, Record, Session, Sort, Store};

use super::query::Query;
use super::reply::{self, Failure, Reply};
use crate::commands::ls;
use crate::ending::BadUsage;
use crate::loops::Standing;
use crate::named::Named;
use crate::resident::agent_at;
use crate::session::{Lookup, is_running};

const RACES: usize = 10;
/// Enough for that many of the largest races.
const ATTEMPTS: u32 = 200;
/// Of each text in a page of events.
const TEXT_BYTES: usize = 6000;

#[derive(Serialize)]
struct Listing {
    #[serde(flatten)]
    session: Session,
    state: &'static str,
    /// The number of its latest event.
    events: i64,
    agent: Option<String>,
    sandbox: Option<String>,
    #[serde(rename = "loop")]
    standing: Option<Standing>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Only {
    Denied,
}

/// By its id, the start of that, or a sandbox's name.
pub fn find(lookup: &Lookup<'_>, name: &str) -> Result<Session, Failure> {
    lookup
        .named_or_latest(Some(name))
        .map_err(|error| if error.is::<BadUsage>() { Failure::absent(error) } else { error.into() })
}

pub fn one(lookup: &Lookup<'_>, session: Session) -> Reply {
    reply::json(&describe(lookup, vec![session])?.pop())
}

pub fn list(lookup: &Lookup<'_>, query: &Query) -> Reply {
    let (sort, limit, before) =
        (query.choice("only")?.unwrap_or(Sort::All), query.limit()?, before(lookup, query)?);
    let mut sessions = lookup.store.sessions(&Filter {
        sort: Some(sort),
        within: query.text("within"),
        text: query.text("search"),
        before: before.as_ref(),
        limit: (sort != Sort::Running).then_some(limit),
        ..Filter::default()
    })?;
    sessions.retain(|session| sort != Sort::Running || is_running(lookup.home, session));
    sessions.truncate(limit as usize);
    reply::json(&describe(lookup, sessions)?)
}

pub fn races(lookup: &Lookup<'_>, query: &Query) -> Reply {
    let before = before(lookup, query)?;
    let filter = Filter {
        sort: Some(Sort::Racing),
        before: before.as_ref(),
        limit: Some(ATTEMPTS),
        ..Filter::default()
    };
    let mut races: Vec<(Option<String>, Vec<Listing>)> = Vec::new();
    for attempt in describe(lookup, lookup.store.sessions(&filter)?)? {
        let name = attempt.standing.as_ref().and_then(|standing| standing.race.clone());
        match races.iter_mut().find(|(known, _)| *known == name) {
            Some((_, attempts)) => attempts.push(attempt),
            None => races.push((name, vec![attempt])),
        }
    }
    let race = |(name, mut attempts): (_, Vec<Listing>)| {
        let oldest = attempts.last().map(|attempt| attempt.session.id.clone());
        attempts.sort_by_key(|attempt| attempt.standing.as_ref().and_then(|standing| standing.attempt));
        let winner =
            attempts.iter().find(|attempt| attempt.state == "done").map(|attempt| &attempt.session.id);
        json!({ "name": name, "winner": winner, "oldest": oldest, "attempts": attempts })
    };
    reply::json(&races.into_iter().take(RACES).map(race).collect::<Value>())
}

fn before(lookup: &Lookup<'_>, query: &Query) -> Result<Option<Session>, Failure> {
    query.text("before").map(|id| find(lookup, id)).transpose()
}

fn describe(&Lookup { home, store }: &Lookup<'_>, sessions: Vec<Session>) -> Result<Vec<Listing>> {
    let sandboxes = Named::all(home);
    let describe = |session: Session| {
        let sandbox = sandboxes.iter().find(|named| session.within.as_ref() == Some(&named.id));
        Ok(Listing {
            state: ls::state(home, &session),
            events: store.length(&session)?,
            agent: agent_at(home, &session.project).map(str::to_owned),
            sandbox: sandbox.map(|named| named.name.clone()),
            standing: Standing::of(store, &session)?,
            session,
        })
    };
    sessions.into_iter().map(describe).collect()
}

/// Those that follow `after`, or else the last ones before `before` or the end.
pub fn events(store: &Store, session: &Session, query: &Query) -> Reply {
    let (limit, mut events) = (i64::from(query.limit()?), Vec::new());
    let end = store.length(session)?.min(query.number("before", 1..=i64::MAX)?.unwrap_or(i64::MAX) - 1);
    let after = query.number("after", 0..=i64::MAX)?.unwrap_or((end - limit).max(0));
    store.read_through(session, after, end.min(after.saturating_add(limit)), |record| {
        events.push(abridged(record)?);
        Ok(())
    })?;
    reply::json(&events)
}

pub fn event(store: &Store, session: &Session, number: &str) -> Reply {
    let mut found = None;
    if let Ok(number @ 1..) = number.parse::<i64>() {
        store.read_through(session, number - 1, number, |record| {
            found = Some(record);
            Ok(())
        })?;
    }
    reply::json(
        &found.ok_or_else(|| Failure::absent(anyhow!("session {} has no event {number}", session.id)))?,
    )
}

pub fn requests(store: &Store, session: &Session, query: &Query) -> Reply {
    let (before, only) = (query.number("before", 1..=i64::MAX)?, query.choice::<Only>("only")?);
    let entries =
        store.latest_requests(session, before.unwrap_or(i64::MAX), query.limit()?, only.is_some())?;
    let numbered = entries.iter().map(|entry| {
        let mut object = json!(entry);
        object["number"] = entry.number.into();
        object
    });
    reply::json(&numbered.collect::<Value>())
}

/// Without what only a model reads, and with `is_cut` where a text has lost its end.
fn abridged(mut record: Record) -> Result<Value> {
    lighten(&mut record.event);
    let mut object = serde_json::to_value(record)?;
    if shorten(&mut object) {
        object["is_cut"] = true.into();
    }
    Ok(object)
}

fn lighten(event: &mut Event) {
    match event {
        Event::Aside { event, .. } => lighten(event),
        Event::Compacted { transcript, .. } => *transcript = Value::Null,
        Event::Preamble(preamble) => preamble.tools.iter_mut().for_each(|tool| {
            (tool.description, tool.parameters) = Default::default();
        }),
        Event::Reply { reply, .. } => reply.blocks.iter_mut().for_each(|block| block.seal = None),
        Event::ToolResult(result) => result.image.iter_mut().for_each(|image| image.base64.clear()),
        _ => {}
    }
}

/// Returns whether anything was cut.
fn shorten(value: &mut Value) -> bool {
    match value {
        Value::String(text) if text.len() > TEXT_BYTES => {
            text.truncate(text.floor_char_boundary(TEXT_BYTES));
            true
        }
        Value::Array(items) => items.iter_mut().map(shorten).filter(|&is_cut| is_cut).count() > 0,
        Value::Object(fields) => fields.values_mut().map(shorten).filter(|&is_cut| is_cut).count() > 0,
        _ => false,
    }
}
