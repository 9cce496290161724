//! What models have cost, by the day and by the agent. Days end at this machine's midnight, as the limits' do.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::ToSpan;
use serde::Serialize;
use store::{Spending, Store};

use super::query::Query;
use super::reply::{self, Reply};
use crate::resident::Health;

const USUAL_DAYS: i64 = 30;
const MOST_DAYS: i64 = 366;

#[derive(Default, Clone, Copy, Serialize)]
pub struct Account {
    pub today: Spending,
    pub total: Spending,
}

#[derive(Default, Serialize)]
struct Day {
    day: String,
    #[serde(flatten)]
    spent: Spending,
    agents: BTreeMap<String, Spending>,
}

#[derive(Serialize)]
struct Resident<'a> {
    #[serde(flatten)]
    health: &'a Health,
    #[serde(flatten)]
    account: Account,
}

/// Oldest first, with the days on which nothing was spent.
pub fn by_day(store: &Store, query: &Query) -> Reply {
    let count = query.number("days", 1..=MOST_DAYS)?.unwrap_or(USUAL_DAYS);
    let dates = jiff::ZonedDateTime::now().date().series((-1).day()).take(count as usize);
    let mut days: Vec<_> = dates.map(|date| Day { day: date.to_string(), ..Day::default() }).collect();
    days.reverse();
    for row in store.daily_spending(&days[0].day)? {
        if let Ok(place) = days.binary_search_by(|day| day.day.cmp(&row.day)) {
            days[place].spent += row.spent;
            days[place].agents.insert(row.agent, row.spent);
        }
    }
    reply::json(&days)
}

pub fn of_agents(store: &Store, agents: &[Health]) -> Reply {
    let accounts = accounts(store)?;
    let account = |health: &Health| accounts.get(&health.agent).copied().unwrap_or_default();
    reply::json(
        &agents.iter().map(|health| Resident { health, account: account(health) }).collect::<Vec<_>>(),
    )
}

/// By the agent.
pub fn accounts(store: &Store) -> Result<BTreeMap<String, Account>> {
    let (today, mut accounts) =
        (jiff::ZonedDateTime::now().date().to_string(), BTreeMap::<_, Account>::new());
    for row in store.daily_spending("")? {
        let account = accounts.entry(row.agent).or_default();
        account.total += row.spent;
        if row.day == today {
            account.today = row.spent;
        }
    }
    Ok(accounts)
}
