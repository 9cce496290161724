//! `/metrics`, in Prometheus's text format.

use anyhow::Result;

use super::spending::{self, Account};
use crate::commands::ls::sandboxes::Listing;
use crate::commands::{allow, ls};
use crate::named::State;
use crate::resident::Health;
use crate::session::Lookup;

pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Default)]
struct Exposition(String);

pub fn gather(
    &Lookup { home, store }: &Lookup<'_>,
    agents: &[Health],
    sandboxes: &[Listing],
) -> Result<String> {
    let mut text = Exposition::default();
    text.family("build_info", "The version that serves.", "version", &[(env!("CARGO_PKG_VERSION"), 1.0)]);

    let census: Vec<_> =
        store.census()?.iter().map(|(session, count)| (ls::state(home, session), *count)).collect();
    let count =
        |state| census.iter().filter(|(other, _)| *other == state).map(|(_, count)| count).sum::<i64>();
    text.family(
        "sessions",
        "Sessions, by state.",
        "state",
        &ls::STATES.map(|state| (state, count(state) as f64)),
    );
    let states = [State::Running, State::Parked, State::Stopped, State::Crashed, State::Unfinished];
    let names = states.map(|state| (format!("{state:?}").to_lowercase(), state));
    let count = |state| sandboxes.iter().filter(|listing| listing.state == state).count() as f64;
    text.family(
        "sandboxes",
        "Named sandboxes, by state.",
        "state",
        &names.each_ref().map(|(name, state)| (name.as_str(), count(*state))),
    );
    text.single(
        "questions_waiting",
        "Approvals that wait for an answer.",
        allow::open_questions(home, store)?.len() as f64,
    );

    let totals = store.totals()?;
    let decisions =
        [("allowed", totals.requests - totals.denied_requests), ("denied", totals.denied_requests)];
    text.single("events_total", "Events in the log.", totals.events as f64);
    text.family(
        "requests_total",
        "Requests from sandboxes, by decision.",
        "decision",
        &decisions.map(|(name, count)| (name, count as f64)),
    );

    let each = |measure: fn(&Health) -> u32| {
        agents.iter().map(|health| (health.agent.as_str(), f64::from(measure(health)))).collect::<Vec<_>>()
    };
    text.family(
        "agent_up",
        "Whether a resident agent is well.",
        "agent",
        &each(|health| health.troubles.is_empty().into()),
    );
    text.family(
        "agent_waiting_messages",
        "Messages that it has yet to answer.",
        "agent",
        &each(|health| health.waiting),
    );

    // Not counters: they fall a little whenever a request has cost less than was reserved for it.
    let accounts = spending::accounts(store)?;
    let each = |measure: fn(&Account) -> f64| {
        accounts.iter().map(|(agent, account)| (agent.as_str(), measure(account))).collect::<Vec<_>>()
    };
    text.family("cost_dollars", "What models have cost.", "agent", &each(|spent| spent.total.cost));
    text.family(
        "cost_today_dollars",
        "What they have cost since midnight.",
        "agent",
        &each(|spent| spent.today.cost),
    );
    text.family("tokens", "Tokens used.", "agent", &each(|spent| spent.total.tokens as f64));
    text.family(
        "tokens_today",
        "Tokens used since midnight.",
        "agent",
        &each(|spent| spent.today.tokens as f64),
    );
    Ok(text.0)
}

impl Exposition {
    fn single(&mut self, name: &str, help: &str, value: f64) {
        self.family(name, help, "", &[]);
        self.0 += &format!("steading_{name} {value}\n");
    }

    fn family(&mut self, name: &str, help: &str, label: &str, samples: &[(&str, f64)]) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP steading_{name} {help}\n# TYPE steading_{name} {kind}\n");
        for (labelled, value) in samples {
            let escaped = labelled.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            self.0 += &format!("steading_{name}{{{label}=\"{escaped}\"}} {value}\n");
        }
    }
}
