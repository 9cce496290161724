//! `steading watch --status`

use anyhow::Result;
use serde_json::json;
use store::Store;

use super::TROUBLE;
use super::request::Request;
use crate::ending::status;
use crate::screen::text::age;
use crate::screen::{PLAIN, Page, table};

const RECENT: usize = 20;

pub fn show(store: &Store, is_running: bool, json: bool) -> Result<u8> {
    let troubles: Vec<String> = store.bookmark(TROUBLE)?.unwrap_or_default();
    let mut page = Page::result();
    if json {
        page.json(&json!({ "running": is_running, "troubles": troubles }))?;
    } else {
        page.line(PLAIN, if is_running { "The watcher is running." } else { "No watcher is running." });
        troubles.iter().fold(&mut page, |page, trouble| page.warning(trouble));
    }
    page.show()?;
    let all: Vec<Request> = store.requests(false)?;
    let older = if json { 0 } else { all.len().saturating_sub(RECENT) };
    let listed =
        all.into_iter().enumerate().filter(|(place, request)| *place >= older || request.outcome.is_none());
    list(&listed.map(|(_, request)| request).collect::<Vec<_>>(), json).map(|()| status::DONE)
}

pub fn list(requests: &[Request], json: bool) -> Result<()> {
    if json {
        return requests.iter().try_for_each(|request| Page::result().json(request)?.show());
    } else if requests.is_empty() {
        return Page::progress().line(PLAIN, "There are no requests.").show();
    }
    let row = |request: &Request| {
        let state = if request.session.is_some() { "under way" } else { "waiting" };
        let (session, outcome) =
            (request.session.clone().unwrap_or("-".into()), request.outcome.clone().unwrap_or(state.into()));
        [
            request.place(),
            age(request.asked),
            request.author.clone(),
            request.mode.to_string(),
            session,
            outcome,
        ]
    };
    table::show(["WHERE", "AGE", "FROM", "MODE", "SESSION", "RESULT"], requests.iter().map(row))
}
