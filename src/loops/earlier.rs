//! Taking up a loop that has stopped.

use anyhow::Result;
use diagnostic::problem;
use store::{Event, Filter, Outcome, Session, Store};

use super::{Entry, Order};
use crate::ending::bad_usage;
use crate::home::Home;
use crate::session::{Lookup, is_running};

impl Order {
    /// `None` unless the session is a loop.
    pub fn of(store: &Store, session: &Session) -> Result<Option<Self>> {
        match store.latest(session, &["loop"])? {
            Some((_, Event::Loop { order, .. })) => Ok(Some(serde_json::from_value(order)?)),
            _ => Ok(None),
        }
    }
}

/// The named one, or else the latest here that has not lost a race.
pub fn find(lookup: &Lookup<'_>, id: Option<&str>) -> Result<Session> {
    let candidates = id.map_or_else(|| lookup.here(), |id| Ok(vec![lookup.named(id)?]))?;
    let is_loop = |session: &Session| matches!(Order::of(lookup.store, session), Ok(Some(_)));
    let none = || {
        bad_usage(problem(
            "there is no such loop",
            "`steading ls` lists the sessions, and `steading loop` starts one",
        ))
    };
    let latest = candidates.into_iter().find(is_loop).ok_or_else(none)?;
    let winner =
        rivals(lookup.store, &latest)?.into_iter().find(|rival| rival.outcome == Some(Outcome::Done));
    Ok(winner.filter(|_| id.is_none()).unwrap_or(latest))
}

/// All the attempts of its race, itself too.
pub fn rivals(store: &Store, session: &Session) -> Result<Vec<Session>> {
    let race = |session: &Session| Some(Order::of(store, session).ok()??.race?.1);
    let Some(own) = race(session) else { return Ok(vec![session.clone()]) };
    let all = store.sessions(&Filter { project: Some(&session.project), ..Filter::default() })?;
    Ok(all.into_iter().rev().filter(|other| race(other).as_ref() == Some(&own)).collect())
}

/// A race that nobody has won goes on as a whole.
pub fn entries(home: &Home, store: &Store, session: &Session) -> Result<Vec<Entry>> {
    let mut all = rivals(store, session)?;
    let is_decided = all.iter().any(|rival| rival.outcome == Some(Outcome::Done));
    all.retain(|rival| !is_decided || rival.id == session.id);
    if let Some(Session { id, .. }) = all.iter().find(|rival| is_running(home, rival)) {
        return Err(problem(format!("session {id} is still running"), "`steading loop --stop` stops it"));
    }
    let entry = |session: Session| {
        let mut order = Order::of(store, &session)?.unwrap_or_default();
        order.race.take_if(|_| is_decided);
        let is_renewed = matches!(session.outcome, Some(Outcome::Limit | Outcome::Done));
        Ok(Entry {
            order,
            folder: session.folder,
            flags: Default::default(),
            session: Some(session.id),
            message: None,
            is_renewed,
        })
    };
    all.into_iter().map(entry).collect()
}
