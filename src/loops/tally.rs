//! Where a loop stands. It is made from the log's events alone, so a restart or a rewind loses nothing.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use store::{Event, Iteration, Store};

use super::charter::{Breaker, Charter};
use crate::screen::text::counted;

#[derive(Default)]
pub struct Tally {
    /// The iterations that have ended.
    pub done: u32,
    /// These two are since the limits were last renewed.
    counted: u32,
    pub worked: Duration,
    /// Every state that the workspace has been in.
    pub seen: HashSet<String>,
    pub latest: Option<Iteration>,
    /// As it was after the latest iteration.
    pub plan: Option<String>,
    /// What the latest check printed, if it failed.
    pub complaint: Option<String>,
    /// These are iterations in a row.
    idle: u32,
    same_error: u32,
    failed: u32,
    denied: u32,
}

impl Tally {
    pub fn of(store: &Store, session: &store::Session) -> Result<Self> {
        let (mut events, mut tally) = (Vec::new(), Self::default());
        store.read_lineage(session, &["loop", "iteration_ended", "check"], |_, event| {
            events.push(event);
            true
        })?;
        events.iter().rev().for_each(|event| tally.add(event));
        Ok(tally)
    }

    pub fn add(&mut self, event: &Event) {
        match event {
            Event::Loop { state, is_renewed, is_steered, .. } => {
                self.seen.insert(state.clone());
                if *is_renewed {
                    (self.counted, self.worked) = Default::default();
                }
                if *is_steered {
                    (self.idle, self.same_error, self.failed, self.denied) = Default::default();
                }
            }
            Event::Check { passed, output } => self.complaint = (!passed).then(|| output.clone()),
            Event::IterationEnded(ended) => self.end(ended),
            _ => {}
        }
    }

    fn end(&mut self, ended: &Iteration) {
        let streak = |count: u32, goes_on: bool| if goes_on { count + 1 } else { 0 };
        // Times and request ids differ between two reports of one error.
        let gist =
            |iteration: &Iteration| iteration.failure.as_ref().map(|text| text.replace(char::is_numeric, ""));
        let is_same = self.latest.as_ref().and_then(gist) == gist(ended);
        self.same_error = streak(if is_same { self.same_error } else { 0 }, ended.failure.is_some());
        self.idle = streak(self.idle, !ended.has_progress);
        self.failed = streak(self.failed, ended.failure.is_some());
        self.denied = streak(self.denied, ended.was_denied);
        (self.done, self.counted) = (ended.number, self.counted + 1);
        self.worked += Duration::from_millis(ended.milliseconds);
        self.seen.insert(ended.state.clone());
        self.plan = ended.plan.clone().or(self.plan.take());
        self.latest = Some(ended.clone());
    }

    /// How many differ from the project's.
    pub fn files(&self, store: &Store, session: &store::Session) -> Result<usize> {
        Ok(match store.latest(session, &["checkpoint"])? {
            Some((_, Event::Checkpoint { files, .. })) if session.outcome.is_some() => files,
            _ => self.latest.as_ref().map_or(0, |latest| latest.files),
        })
    }

    pub fn limit(&self, charter: &Charter) -> Option<String> {
        if (1..=self.counted).contains(&charter.iterations) {
            return Some(format!(
                "reached the limit of {} (--max-iterations)",
                counted(self.counted as usize, "iteration")
            ));
        }
        let is_late = !charter.runtime.is_zero() && self.worked >= charter.runtime;
        is_late
            .then(|| format!("reached the limit of {} s of work (--max-minutes)", charter.runtime.as_secs()))
    }

    /// Why the circuit breaker is open, if it is.
    pub fn trip(&self, breaker: &Breaker) -> Option<String> {
        let streaks = [
            (self.denied, breaker.denied, "were refused a permission"),
            (self.same_error, breaker.same_error, "ended with the same error"),
            (self.failed, breaker.failed, "failed"),
            (self.idle, breaker.idle, "made no progress"),
        ];
        let (count, _, what) = streaks.into_iter().find(|(count, most, _)| (1..=*count).contains(most))?;
        let failure = self.latest.as_ref().and_then(|latest| latest.failure.as_ref());
        let failure = failure.map(|failure| format!(". The last one failed: {failure}")).unwrap_or_default();
        Some(format!(
            "the circuit breaker is open: {} in a row {what}{failure}",
            counted(count as usize, "iteration")
        ))
    }

    /// Until when an open breaker allows no further try, if that is still to come.
    pub fn cooling_until(&self, breaker: &Breaker) -> Option<Timestamp> {
        let until = self.trip(breaker).and(self.latest.as_ref())?.ended.checked_add(breaker.cooldown).ok()?;
        (until > Timestamp::now()).then_some(until)
    }
}
