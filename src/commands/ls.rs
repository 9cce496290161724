//! `steading ls`

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use store::{Filter, Outcome, Session, Work};
use unicode_width::UnicodeWidthStr;

use crate::cli::Ls;
use crate::home::Home;
use crate::screen::text::{counted, dollars, fitted};
use crate::screen::{BOLD, DIM, PLAIN, Page};
use crate::session::is_running;
use crate::terminal;

const RECENT: usize = 20;
const PROJECT_COLUMNS: usize = 20;
const HEADINGS: [&str; 7] = ["SESSION", "AGE", "STATE", "CHANGES", "COST", "PROJECT", "TASK"];

pub fn run(home: &Home, flags: Ls, json: bool) -> Result<()> {
    let sessions = home.store()?.sessions(&Filter::default())?;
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
    if listed.is_empty() {
        return Page::progress()
            .line(PLAIN, "There are no sessions yet. Start one with `steading run TASK`.")
            .show();
    }

    let rows: Vec<_> = [HEADINGS.map(str::to_owned)]
        .into_iter()
        .chain(listed.iter().map(|session| row(home, session)))
        .collect();
    let widths: [usize; 6] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let columns = if io::stdout().is_terminal() {
        terminal::size(io::stdout()).columns.into()
    } else {
        usize::from(u16::MAX)
    };
    for (number, row) in rows.iter().enumerate() {
        let cells: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell}{}", " ".repeat(width + 2 - cell.width())))
            .collect();
        page.line(if number == 0 { BOLD } else { PLAIN }, &fitted(&format!("{cells}{}", row[6]), columns));
    }
    page.show()?;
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

fn age(started: Timestamp) -> String {
    let seconds = Timestamp::now().duration_since(started).as_secs().max(0);
    let (size, unit) = [(86_400, 'd'), (3600, 'h'), (60, 'm')]
        .into_iter()
        .find(|(size, _)| seconds >= *size)
        .unwrap_or((1, 's'));
    format!("{}{unit}", seconds / size)
}
