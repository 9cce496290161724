//! Runs a loop's attempts at once, and shows a race's side by side.

use std::cell::{Cell, OnceCell, RefCell};

use anyhow::Result;
use futures_util::future::join_all;
use serde::Serialize;
use store::Store;

use super::attempt::Attempt;
use super::tally::Tally;
use crate::ending::{status, unmarked};
use crate::home::Home;
use crate::screen::text::dollars;
use crate::screen::{self, DIM, Page, table};
use crate::session::Lookup;

#[derive(Serialize)]
struct Row {
    attempt: usize,
    session: String,
    sandbox: Option<String>,
    agent: String,
    result: &'static str,
    iterations: u32,
    files: usize,
    seconds: u64,
    cost: Option<f64>,
}

/// `opened` gets the ids of the sessions at work, once none is still starting. Returns the exit status.
pub async fn run(
    home: &Home,
    attempts: &mut [Attempt<'_>],
    json: bool,
    opened: &dyn Fn(&[String]) -> Result<()>,
) -> Result<u8> {
    let (store, winner, count) = (OnceCell::new(), tokio::sync::watch::Sender::new(None), attempts.len());
    let (starting, ids) = (Cell::new(count), RefCell::new(Vec::<String>::new()));
    let note = |id: Option<&str>| {
        ids.borrow_mut().extend(id.map(str::to_owned));
        starting.set(starting.get() - 1);
        let is_under_way = starting.get() == 0 && !ids.borrow().is_empty() && winner.borrow().is_none();
        if is_under_way { opened(&ids.borrow()) } else { Ok(()) }
    };
    let mut results = join_all(attempts.iter_mut().map(|attempt| attempt.run(&store, &winner, &note))).await;
    if count == 1 {
        return results.remove(0);
    }
    let (store, winner, mut statuses) = (home.store_in(&store)?, winner.borrow().clone(), Vec::new());
    for (attempt, result) in attempts.iter().zip(results) {
        let number = attempt.entry.order.race.as_ref().map_or(0, |(number, _)| *number);
        statuses.push(result.unwrap_or_else(|error| {
            screen::report(&unmarked(error).context(format!("attempt {number} has failed")));
            status::FAILED
        }));
        if winner.is_some() && winner != attempt.worker.booking().session {
            attempt.set_aside(store).await?;
        }
    }
    let rows = attempts.iter().filter_map(|attempt| row(home, store, attempt, winner.as_deref()).transpose());
    show(&rows.collect::<Result<Vec<_>>>()?, json)?;
    let by_rank = [status::DONE, status::INTERRUPTED, status::LIMIT];
    Ok(by_rank.into_iter().find(|status| statuses.contains(status)).unwrap_or(status::FAILED))
}

fn row(home: &Home, store: &Store, attempt: &Attempt<'_>, winner: Option<&str>) -> Result<Option<Row>> {
    let booking = attempt.worker.booking();
    let Some(id) = &booking.session else { return Ok(None) };
    let session = Lookup { home, store }.named(id)?;
    let tally = Tally::of(store, &session)?;
    Ok(Some(Row {
        attempt: attempt.entry.order.race.as_ref().map_or(0, |(number, _)| *number),
        sandbox: booking.flags.within.clone(),
        agent: attempt.worker.title(),
        result: match session.outcome {
            _ if winner == Some(id) => "won",
            Some(store::Outcome::Failed) => "failed",
            Some(store::Outcome::Limit) => "limit",
            _ => "stopped",
        },
        iterations: tally.done,
        files: tally.files(store, &session)?,
        seconds: tally.worked.as_secs(),
        cost: session.cost,
        session: session.id,
    }))
}

fn show(rows: &[Row], json: bool) -> Result<()> {
    if json {
        return Page::result().json(&serde_json::json!({ "type": "race", "attempts": rows }))?.show();
    }
    let name = |row: &Row| row.sandbox.clone().unwrap_or(row.session.clone());
    let cells = |row: &Row| {
        let cost = row.cost.map_or("-".into(), dollars);
        let [attempt, iterations, files] =
            [row.attempt, row.iterations as usize, row.files].map(|count| count.to_string());
        [
            attempt,
            name(row),
            row.result.into(),
            iterations,
            files,
            format!("{} s", row.seconds),
            cost,
            row.agent.clone(),
        ]
    };
    table::show(
        ["#", "NAME", "RESULT", "ITERATIONS", "FILES", "TIME", "COST", "AGENT"],
        rows.iter().map(cells),
    )?;
    let advice = match rows.iter().find(|row| row.result == "won") {
        Some(won) => format!(
            "`steading apply {}` keeps the winner's changes. `steading diff NAME` shows any attempt's.",
            name(won)
        ),
        None => "None has passed. `steading diff NAME` shows an attempt's changes.".into(),
    };
    Page::progress().line(DIM, &advice).show()
}
