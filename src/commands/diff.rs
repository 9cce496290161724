//! `steading diff`

use std::io::{self, IsTerminal};

use anyhow::Result;
use serde_json::json;
use workspace::{Change, Checkpoint, PatchStyle, Storage};

use super::apply::{checkpoint_of, named_with_work, nothing_in, unapplied, warn_of};
use crate::cli::Diff;
use crate::home::Home;
use crate::named::Named;
use crate::screen::{self, CYAN, PLAIN, Page};
use crate::session::Session;

pub async fn run(home: &Home, flags: Diff, json: bool) -> Result<()> {
    let store = home.store()?;
    if let Some(named) = named_with_work(home, &store, &flags.of).await? {
        let (named, _turn) = Named::take(home, &named.name)?;
        let work = named.work(flags.of.repository.as_deref()).await?;
        if work.is_empty() {
            return nothing_in(&named);
        }
        return work.into_iter().try_for_each(|(part, mut checkpoint)| {
            part.name()
                .filter(|_| flags.of.repository.is_none())
                .map_or(Ok(()), |name| checkpoint.move_below(name))?;
            show(&named.id, &part.storage, &checkpoint, flags.stat, json)
        });
    }
    let Some(session) = unapplied(home, &store, flags.of.session.as_deref()).await? else { return Ok(()) };
    show(session.id(), &session.storage, &checkpoint_of(&session)?, flags.stat, json)
}

/// For a session that still runs.
pub fn show_present(session: &Session<'_>, stat: bool, json: bool) -> Result<()> {
    match session.storage.checkpoint()? {
        Some(checkpoint) => show(session.id(), &session.storage, &checkpoint, stat, json),
        None => Page::progress().line(PLAIN, "There are no changes.").show(),
    }
}

fn show(id: &str, storage: &Storage, checkpoint: &Checkpoint, stat: bool, json: bool) -> Result<()> {
    let for_person = io::stdout().is_terminal() && !json;
    let style = match (stat, for_person) {
        (true, _) => PatchStyle::Summary,
        (false, true) => PatchStyle::Readable,
        (false, false) => PatchStyle::Complete,
    };
    let patch = storage.patch(checkpoint, style)?;
    let commits: Vec<_> =
        checkpoint.commits.iter().flat_map(|commits| commits.subjects.iter().rev()).collect();
    if json {
        let (files, patch) =
            (checkpoint.changes.iter().map(describe).collect::<Vec<_>>(), String::from_utf8_lossy(&patch));
        Page::result()
            .json(&json!({ "session": id, "files": files, "commits": commits, "patch": patch }))?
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
    warn_of(&storage.hazards(checkpoint), &mut page).show()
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
