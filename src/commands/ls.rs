//! `steading ls`

pub mod sandboxes;

use std::path::Path;

use anyhow::Result;
use store::{Filter, Outcome, Session, Sort, Work};

use crate::cli::Ls;
use crate::home::Home;
use crate::screen::text::{age, counted, dollars, fitted};
use crate::screen::{DIM, PLAIN, Page, table};
use crate::session::is_running;

const RECENT: usize = 20;
const PROJECT_COLUMNS: usize = 20;
const HEADINGS: [&str; 7] = ["SESSION", "AGE", "STATE", "CHANGES", "COST", "PROJECT", "TASK"];

pub async fn run(home: &Home, flags: Ls, json: bool) -> Result<()> {
    let store = home.store()?;
    let sessions = store.sessions(&Filter { sort: Some(Sort::All), ..Filter::default() })?;
    let has_sandboxes = sandboxes::list(home, &store, json).await?;
    let is_listed = |(rank, session): &(usize, &Session)| {
        flags.all || json || *rank < RECENT || matches!(session.work, Work::Unapplied | Work::Unknown)
    };
    let listed: Vec<_> = sessions.iter().enumerate().filter(is_listed).map(|(_, session)| session).collect();
    let mut page = Page::result();
    if json {
        for session in listed {
            let mut object = serde_json::to_value(session)?;
            object["state"] = state(home, session).into();
            page.json(&object)?;
        }
        return page.show();
    }
    if has_sandboxes && listed.is_empty() {
        return Ok(());
    } else if has_sandboxes {
        page.line(PLAIN, "").show()?;
    } else if listed.is_empty() {
        return Page::progress()
            .line(PLAIN, "There are no sessions yet. Start one with `steading run TASK`.")
            .show();
    }

    table::show(HEADINGS, listed.iter().map(|session| row(home, session)))?;
    match sessions.len() - listed.len() {
        0 => Ok(()),
        older => Page::progress()
            .line(DIM, &format!("`steading ls --all` adds {}", counted(older, "older session")))
            .show(),
    }
}

fn row(home: &Home, session: &Session) -> [String; 7] {
    let changes = match session.work {
        Work::Unknown => "?",
        Work::Unchanged => "none",
        Work::Unapplied => "unapplied",
        Work::Applied => "applied",
        Work::Discarded => "discarded",
        Work::SetAside => "set aside",
        Work::Lasting => "in sandbox",
    };
    let project = Path::new(&session.project).file_name().unwrap_or_default().to_string_lossy();
    [
        session.id.clone(),
        age(session.started),
        state(home, session).to_owned(),
        changes.to_owned(),
        session.cost.map_or("-".to_owned(), dollars),
        fitted(&project, PROJECT_COLUMNS),
        session.title.clone(),
    ]
}

pub const STATES: [&str; 7] = ["running", "crashed", "done", "failed", "limit", "question", "interrupted"];

pub fn state(home: &Home, session: &Session) -> &'static str {
    match session.outcome {
        None if is_running(home, session) => "running",
        None => "crashed",
        Some(Outcome::Done) => "done",
        Some(Outcome::Failed) => "failed",
        Some(Outcome::Limit) => "limit",
        Some(Outcome::NeedsPerson) => "question",
        Some(Outcome::Interrupted) => "interrupted",
    }
}
