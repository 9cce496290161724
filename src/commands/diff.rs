//! `steading diff`

use std::io::{self, IsTerminal};

use anyhow::Result;
use serde_json::json;
use workspace::{Change, Checkpoint, PatchStyle};

use super::apply::{checkpoint_of, unapplied, warn_of};
use crate::cli::Diff;
use crate::home::Home;
use crate::screen::{self, CYAN, PLAIN, Page};
use crate::session::Session;

pub async fn run(home: &Home, flags: Diff, json: bool) -> Result<()> {
    let store = home.store()?;
    let Some(session) = unapplied(home, &store, flags.session.as_deref()).await? else { return Ok(()) };
    show(&session, &checkpoint_of(&session)?, flags.stat, json)
}

/// For a session that still runs.
pub fn show_present(session: &Session<'_>, stat: bool, json: bool) -> Result<()> {
    match session.storage.checkpoint()? {
        Some(checkpoint) => show(session, &checkpoint, stat, json),
        None => Page::progress().line(PLAIN, "There are no changes.").show(),
    }
}

fn show(session: &Session<'_>, checkpoint: &Checkpoint, stat: bool, json: bool) -> Result<()> {
    let for_person = io::stdout().is_terminal() && !json;
    let style = match (stat, for_person) {
        (true, _) => PatchStyle::Summary,
        (false, true) => PatchStyle::Readable,
        (false, false) => PatchStyle::Complete,
    };
    let patch = session.storage.patch(checkpoint, style)?;
    let commits: Vec<_> =
        checkpoint.commits.iter().flat_map(|commits| commits.subjects.iter().rev()).collect();
    if json {
        let (files, patch) =
            (checkpoint.changes.iter().map(describe).collect::<Vec<_>>(), String::from_utf8_lossy(&patch));
        Page::result()
            .json(&json!({ "session": session.id(), "files": files, "commits": commits, "patch": patch }))?
            .show()?;
    } else if for_person {
        let (text, mut page) = (String::from_utf8_lossy(&patch), Page::result());
        screen::patch::coloured(&text)
            .fold(&mut page, |page, (style, line)| page.line(style, line))
            .show()?;
    } else {
        screen::write_result(&patch)?;
    }

    let mut page = Page::progress();
    for commit in commits {
        page.labelled(CYAN.bold(), "commit", commit);
    }
    warn_of(&session.storage.hazards(checkpoint), &mut page).show()
}

pub fn describe(change: &Change) -> serde_json::Value {
    json!({ "path": change.path.to_string(), "change": verb(change) })
}

pub fn verb(change: &Change) -> &'static str {
    match (&change.before, &change.after) {
        (None, _) => "added",
        (_, None) => "deleted",
        _ => "changed",
    }
}
