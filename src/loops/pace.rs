//! When a loop must wait: for the next hour, or for a provider's usage limit to reset.

use std::time::Duration;

use anyhow::Result;
use broker::{Gate, Setback};
use jiff::{Timestamp, ToSpan};
use store::{Event, Spending};

use super::charter::Charter;
use crate::session::Session;

/// An agent is left to sit out a shorter wait by itself.
const SHORT_WAIT: Duration = Duration::from_secs(60);
/// For a limit without a stated end, the waits double from the first to the last of these.
const FIRST_GUESS: Duration = Duration::from_secs(60);
const LAST_GUESS: Duration = Duration::from_secs(3600);
/// A timer stands still while the machine sleeps, so the clock is read this often.
const GLANCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Pace {
    guess: Duration,
    /// The latest request whose tokens are counted.
    audited: i64,
}

/// All loops of a project share it.
fn account(session: &Session<'_>, what: &str) -> String {
    format!(
        "loop {what} {} {}",
        session.summary.project,
        jiff::ZonedDateTime::now().strftime("%Y-%m-%d %H %z")
    )
}

impl Pace {
    pub fn new(session: &Session<'_>) -> Result<Self> {
        let mut pace = Self::default();
        pace.new_tokens(session).map(|_| pace)
    }

    /// Counts a call, once this hour has room for one.
    pub async fn take_call(&self, session: &Session<'_>, charter: &Charter) -> Result<()> {
        let limits = [("calls", charter.calls_per_hour), ("tokens", charter.tokens_per_hour)];
        let take = || {
            for (what, most) in limits.into_iter().filter(|(_, most)| *most > 0) {
                if session.store.spent(&account(session, what))?.tokens >= most.into() {
                    return Ok(Some(format!("this hour's {most} {what} are used")));
                }
            }
            session.store.spend(&account(session, "calls"), Spending { tokens: 1, cost: 0.0 }).map(|()| None)
        };
        while let Some(reason) = session.store.atomically(take)? {
            let hour = jiff::ZonedDateTime::now().with().minute(0).second(0).subsec_nanosecond(0).build()?;
            wait(session, reason, hour.timestamp() + 1.hour()).await?;
        }
        Ok(())
    }

    /// Returns the tokens since the last time.
    pub fn count_tokens(&mut self, session: &Session<'_>) -> Result<u64> {
        let tokens = self.new_tokens(session)?;
        session
            .store
            .spend(&account(session, "tokens"), Spending { tokens: tokens as i64, cost: 0.0 })
            .map(|()| tokens)
    }

    fn new_tokens(&mut self, session: &Session<'_>) -> Result<u64> {
        let mut tokens = 0;
        session.store.read_audit(&session.summary, self.audited, |entry| {
            self.audited = entry.number;
            tokens += entry.completion.and_then(|done| done.tokens).unwrap_or(0).min(u32::MAX.into());
            Ok(true)
        })?;
        Ok(tokens)
    }

    /// `stated` is the provider's own word.
    pub async fn sit_out(&mut self, session: &Session<'_>, stated: Option<Duration>) -> Result<()> {
        self.guess = (2 * self.guess).clamp(FIRST_GUESS, LAST_GUESS);
        let until =
            Timestamp::now().saturating_add(stated.unwrap_or(self.guess).max(Duration::from_secs(1)))?;
        wait(session, "the provider's usage limit is reached".into(), until).await
    }

    pub fn note_success(&mut self) {
        self.guess = Duration::ZERO;
    }
}

/// Returns once the broker has seen something that makes it pointless for the agent to go on.
pub async fn setback(gate: &Gate) -> String {
    let is_lasting = |setback: &Option<Setback>| match setback {
        Some(Setback::Limited(wait)) => wait.is_some_and(|wait| wait > SHORT_WAIT),
        other => other.is_some(),
    };
    let _ = gate.setbacks().wait_for(is_lasting).await;
    "the model cannot be asked".into()
}

async fn wait(session: &Session<'_>, reason: String, until: Timestamp) -> Result<()> {
    session.log(Event::Waiting { reason, until })?;
    session.store.sync()?;
    while let Ok(left) = Duration::try_from(until.duration_since(Timestamp::now())) {
        tokio::time::sleep(left.min(GLANCE)).await;
    }
    Ok(())
}
