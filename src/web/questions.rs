//! Requests that wait for the person's word.

use anyhow::anyhow;
use serde::{Deserialize, Serialize};
use store::{Answer, OpenQuestion};

use super::reply::{self, Failure, Reply};
use crate::commands::allow::open_questions;
use crate::resident::agent_at;
use crate::session::Lookup;

#[derive(Serialize)]
struct Listing<'a> {
    #[serde(flatten)]
    open: &'a OpenQuestion,
    agent: Option<&'a str>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Answering {
    answer: Answer,
}

pub fn list(Lookup { home, store }: &Lookup<'_>) -> Reply {
    let all = open_questions(home, store)?;
    reply::json(&Vec::from_iter(
        all.iter().map(|open| Listing { open, agent: agent_at(home, &open.project) }),
    ))
}

pub fn answer(Lookup { home, store }: &Lookup<'_>, number: &str, Answering { answer }: Answering) -> Reply {
    match open_questions(home, store)?.into_iter().find(|open| number.parse() == Ok(open.number)) {
        Some(open) if store.answer(&open, answer)? => store.sync().map(|()| reply::json(&open))?,
        _ => Err(Failure::absent(anyhow!("that question is no longer open"))),
    }
}
