//! Keeps a conversation within its model's context window. Each compaction costs the provider's cache, so one
//! comes late and frees much.

use anyhow::Result;
use broker::OverBudget;
use broker::model::Completion;
use store::Event;

use super::{Conversation, wrapped};

/// Shares of the window, in percent: what is enough to reach by removing outputs, what stays word for word,
/// and the least that a summary must replace to be worth its request.
const PRUNED_ENOUGH: u64 = 50;
const KEPT: u64 = 15;
const WORTH_SUMMARISING: u64 = 10;
/// On the safe side, since these sizes must fit.
const BYTES_PER_TOKEN: u64 = 3;
const NO_SUMMARY: &str = "None could be written. Look at the files to see how far the work has come.";

impl Conversation<'_> {
    pub(super) fn is_nearly_full(&self) -> Result<bool> {
        Ok(self.mind.transcript.tokens() > self.share(self.stage.settings.compact_at_percent.into())
            && self.mind.transcript.old_bytes(self.bytes(KEPT))? > self.bytes(WORTH_SUMMARISING))
    }

    /// `is_forced` keeps only the latest step, and always summarises. Returns whether anything was old enough.
    pub async fn compact(&mut self, is_forced: bool) -> Result<bool> {
        self.mind.transcript.close_open_calls();
        let (tokens_before, kept) =
            (self.mind.transcript.tokens(), if is_forced { 0 } else { self.bytes(KEPT) });
        if self.mind.transcript.old_bytes(kept)? == 0 {
            return Ok(false);
        }
        let mut pruned = self.mind.transcript.clone();
        pruned.prune(kept)?;
        let mut summary = None;
        if is_forced || pruned.tokens() > self.share(PRUNED_ENOUGH) {
            // Of the whole transcript, so that it still has the outputs.
            let mut request = self.mind.transcript.summary_request(kept, self.bytes(PRUNED_ENOUGH))?;
            let text = match self
                .mind
                .model
                .sibling()
                .complete(&self.stage.running.gate, &mut request, &mut |_| ())
                .await
            {
                Ok(Completion { reply, usage, cost }) => {
                    let text = reply.text();
                    self.stage
                        .running
                        .session
                        .log(wrapped(Some("summary"), Event::Reply { reply, usage, cost }))?;
                    text
                }
                Err(error) if error.is::<OverBudget>() => return Err(error),
                Err(_) => String::new(),
            };
            let text = summary.insert(if text.trim().is_empty() { NO_SUMMARY.to_owned() } else { text });
            pruned.replace_old(kept, self.bytes(KEPT), text)?;
        }
        // Only now, so that an interruption leaves the transcript as the log has it.
        self.mind.transcript = pruned;
        let (tokens_after, transcript) =
            (self.mind.transcript.tokens(), serde_json::to_value(&self.mind.transcript)?);
        self.log(Event::Compacted { tokens_before, tokens_after, summary, transcript }).map(|_| true)
    }

    fn share(&self, percent: u64) -> u64 {
        self.mind.window() * percent / 100
    }

    fn bytes(&self, percent: u64) -> usize {
        (self.share(percent) * BYTES_PER_TOKEN) as usize
    }
}
