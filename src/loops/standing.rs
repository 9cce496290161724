//! A loop as others see it, from its session's events.

use anyhow::Result;
use serde::Serialize;
use store::{Event, Session, Store};

use super::Order;
use super::tally::Tally;

#[derive(Serialize)]
pub struct Standing {
    agent: Option<String>,
    model: Option<String>,
    check: Option<String>,
    pub race: Option<String>,
    pub attempt: Option<usize>,
    /// Those that have ended.
    iterations: u32,
    files: usize,
    seconds: u64,
    tasks: usize,
    open_tasks: usize,
    /// The end of what the latest check printed, if it failed.
    complaint: Option<String>,
}

const COMPLAINT_BYTES: usize = 600;

impl Standing {
    /// `None` if the session is no loop.
    pub fn of(store: &Store, session: &Session) -> Result<Option<Self>> {
        let Some(Event::Loop { order, check, .. }) = store.latest_loop(session)? else { return Ok(None) };
        let (order, tally): (Order, _) = (serde_json::from_value(order)?, Tally::of(store, session)?);
        let model = match store.latest(session, &["started", "resumed"])? {
            Some((_, Event::Started { model, .. })) => model,
            Some((_, Event::Resumed { model, .. })) => Some(model),
            _ => None,
        };
        let (attempt, race) = order.race.unzip();
        let (tasks, open_tasks) = tally.latest.as_ref().map_or((0, 0), |last| (last.tasks, last.open_tasks));
        let end =
            |text: &str| text[text.ceil_char_boundary(text.len().saturating_sub(COMPLAINT_BYTES))..].into();
        Ok(Some(Self {
            agent: order.agent,
            model,
            check,
            race,
            attempt,
            iterations: tally.done,
            files: tally.files(store, session)?,
            seconds: tally.worked.as_secs(),
            tasks,
            open_tasks,
            complaint: tally.complaint.as_deref().map(end),
        }))
    }
}
