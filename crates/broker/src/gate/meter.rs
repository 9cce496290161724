//! Caps on what models may cost. A request reserves its likely cost before it is sent, so concurrent
//! processes cannot together spend what each saw as left.

use anyhow::Result;
use store::{Spending, Store};
use wire::conversation::Usage;

use super::{Denial, Gate};
use crate::model::Pricing;

/// What a reply is expected to hold at least.
const LEAST_OUTPUT_TOKENS: u64 = 100;
const BYTES_PER_TOKEN: usize = 4;
/// A longer run of base64 is an image or a signature, which costs about this much whatever its size.
const BLOB_BYTES: usize = 6000;

#[derive(Debug, Clone, Copy)]
pub struct Cap {
    pub cost: f64,
    pub tokens: u64,
}

/// The last two start afresh each day, at local midnight.
#[derive(Debug, Clone, Copy)]
pub struct Caps {
    pub session: Cap,
    pub agent: Cap,
    pub day: Cap,
}

/// The model was not asked, because the request would not fit under a cap.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OverBudget(pub String);

/// What is known of a model request before it is sent.
pub(crate) struct Estimate {
    pub(crate) pricing: Pricing,
    pub(crate) prompt_tokens: u64,
}

impl Estimate {
    pub(crate) fn new(pricing: Pricing, body: &[u8]) -> Self {
        let is_base64 = |b: &u8| b.is_ascii_alphanumeric() || b"+/-_".contains(b);
        let has_blobs = [&b"base64"[..], b"inlineData", b"ignature\"", b"encrypted_content\":"]
            .iter()
            .any(|mark| memchr::memmem::find(body, mark).is_some());
        let excess = |run: &[u8]| run.len().saturating_sub(BLOB_BYTES);
        let blobs = if has_blobs { body.split(|b| !is_base64(b)).map(excess).sum() } else { 0 };
        Self { pricing, prompt_tokens: tokens_in(body.len() - blobs) }
    }

    /// For a server that does not say what it used.
    pub(crate) fn with_output(&self, bytes: usize) -> Usage {
        Usage { input: self.prompt_tokens, output: tokens_in(bytes), ..Usage::default() }
    }
}

fn tokens_in(bytes: usize) -> u64 {
    bytes.div_ceil(BYTES_PER_TOKEN) as u64
}

pub(super) struct Reservation {
    accounts: [String; 3],
    pub(super) amount: Spending,
    pub(super) is_priced: bool,
}

pub(super) fn spending(usage: &Usage, cost: Option<f64>) -> Spending {
    // A server's figure could be anything, and the sums must not overflow.
    Spending { tokens: usage.total().min(u32::MAX.into()) as i64, cost: cost.unwrap_or(0.0) }
}

impl Gate {
    /// Call it within a transaction. A conversation only grows, so a request is taken to use what the
    /// last one did, at least.
    pub(super) fn reserve(
        &self,
        store: &Store,
        estimate: &Estimate,
        last: &Usage,
    ) -> Result<Result<Reservation, Denial>> {
        let cache_read = last.cache_read.min(estimate.prompt_tokens);
        let input = (estimate.prompt_tokens - cache_read).max(last.input);
        let usage =
            Usage { input, cache_read, output: last.output.max(LEAST_OUTPUT_TOKENS), ..Usage::default() };
        let cost = estimate.pricing.cost(&usage, None);
        let amount = spending(&usage, cost);

        let (Caps { session, agent, day }, today) = (self.0.caps, jiff::ZonedDateTime::now().date());
        let accounts =
            [self.session_account(), format!("agent {} {today}", self.0.agent), format!("day {today}")];
        let caps = [
            (session, "this session's", "--max-cost", "limits.tokens"),
            (agent, "this agent's daily", "limits.agent.cost", "limits.agent.tokens"),
            (day, "the daily", "limits.day.cost", "limits.day.tokens"),
        ];
        for (account, (cap, whose, cost_setting, token_setting)) in accounts.iter().zip(caps) {
            let spent = store.spent(account)?;
            let reason = if amount.cost > 0.0 && spent.cost + amount.cost > cap.cost + f64::EPSILON {
                format!(
                    "the next request would pass {whose} cost limit of ${}, with ${:.4} spent ({cost_setting})",
                    cap.cost, spent.cost
                )
            } else if (spent.tokens + amount.tokens).unsigned_abs() > cap.tokens {
                format!(
                    "the next request would pass {whose} limit of {} tokens, with {} used ({token_setting})",
                    cap.tokens, spent.tokens
                )
            } else {
                continue;
            };
            self.note_setback(Some(super::Setback::OverBudget(reason.clone())));
            return Ok(Err(Denial { is_over_budget: true, ..Denial::new(reason) }));
        }
        accounts.iter().try_for_each(|account| store.spend(account, amount))?;
        Ok(Ok(Reservation { accounts, amount, is_priced: cost.is_some() }))
    }
}

impl Reservation {
    pub(super) fn settle(&self, store: &Store, used: Spending) -> Result<()> {
        let difference =
            Spending { tokens: used.tokens - self.amount.tokens, cost: used.cost - self.amount.cost };
        self.accounts.iter().try_for_each(|account| store.spend(account, difference))
    }
}
