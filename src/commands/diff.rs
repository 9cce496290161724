//! `steading diff`

use std::io::{self, IsTerminal};

use anyhow::Result;
use serde_json::json;
use store::Work;
use workspace::{Change, Checkpoint, Hazard, PatchStyle, Storage};

use super::apply::{checkpoint_of, named_with_work, nothing_in, unapplied, warn_of};
use crate::cli::Diff;
use crate::home::Home;
use crate::named::Named;
use crate::screen::{self, CYAN, PLAIN, Page};
use crate::session::{Lookup, Session, is_running};

/// Of a patch for the web page.
const REVIEW_BYTES: usize = 2 << 20;

#[derive(Clone, Copy)]
struct Form {
    stat: bool,
    json: bool,
    review: bool,
}

pub async fn run(home: &Home, flags: Diff, json: bool) -> Result<()> {
    let (store, form) = (home.store()?, Form { stat: flags.stat, json, review: flags.review });
    if let Some(named) = named_with_work(home, &store, &flags.of).await? {
        let (named, _turn) = Named::take(home, &named.name)?;
        let work = named.work(flags.of.repository.as_deref()).await?;
        if work.is_empty() {
            return nothing_in(&named);
        }
        return work.into_iter().try_for_each(|(part, mut checkpoint)| {
            let version = version(&checkpoint)?;
            part.name()
                .filter(|_| flags.of.repository.is_none())
                .map_or(Ok(()), |name| checkpoint.move_below(name))?;
            show(&named.id, &part.storage, &checkpoint, &version, form)
        });
    }
    if let Some(name) = flags.of.session.as_deref().filter(|_| flags.review) {
        let session = Lookup { home, store: &store }.named(name)?;
        // Only one that crashed has to be claimed, to get its work out.
        if session.work != Work::Unknown || is_running(home, &session) {
            return show_kept(&session.id, &Storage::new(home.session_folder(&session.id)), form);
        }
    }
    let Some(session) = unapplied(home, &store, flags.of.session.as_deref()).await? else { return Ok(()) };
    let checkpoint = checkpoint_of(&session)?;
    show(session.id(), &session.storage, &checkpoint, &version(&checkpoint)?, form)
}

/// For a session that still runs.
pub fn show_present(session: &Session<'_>, stat: bool, json: bool) -> Result<()> {
    show_kept(session.id(), &session.storage, Form { stat, json, review: false })
}

fn show_kept(id: &str, storage: &Storage, form: Form) -> Result<()> {
    match storage.checkpoint()?.filter(|checkpoint| checkpoint.has_work() || !form.review) {
        Some(checkpoint) => show(id, storage, &checkpoint, &version(&checkpoint)?, form),
        None => Page::progress().line(PLAIN, "There are no changes.").show(),
    }
}

fn show(id: &str, storage: &Storage, checkpoint: &Checkpoint, version: &str, form: Form) -> Result<()> {
    let for_person = io::stdout().is_terminal() && !form.json;
    let style = match (form.stat, for_person || form.review) {
        (true, _) => PatchStyle::Summary,
        (false, true) => PatchStyle::Readable,
        (false, false) => PatchStyle::Complete,
    };
    let (mut patch, hazards) = (storage.patch(checkpoint, style)?, storage.hazards(checkpoint));
    let commits: Vec<_> =
        checkpoint.commits.iter().flat_map(|commits| commits.subjects.iter().rev()).collect();
    if form.json {
        let is_cut = form.review && patch.len() > REVIEW_BYTES;
        patch.truncate(if is_cut { REVIEW_BYTES } else { patch.len() });
        let files: Vec<_> = checkpoint.changes.iter().map(describe).collect();
        let mut object = json!({
            "session": id,
            "files": files,
            "commits": commits,
            "patch": String::from_utf8_lossy(&patch),
            "review": describe_hazards(&hazards),
            "version": version,
        });
        if is_cut {
            object["is_cut"] = true.into();
        }
        Page::result().json(&object)?.show()?;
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
    warn_of(&hazards, &mut page).show()
}

/// Names what a diff shows, so that `apply --expect` applies nothing else.
pub fn version(checkpoint: &Checkpoint) -> Result<String> {
    let subjects: Vec<_> = checkpoint.commits.iter().map(|commits| &commits.subjects).collect();
    Ok(blake3::hash(&serde_json::to_vec(&(&checkpoint.changes, subjects))?).to_hex()[..32].to_owned())
}

pub fn describe_hazards(hazards: &[Hazard]) -> serde_json::Value {
    hazards
        .iter()
        .map(|Hazard { path, reason }| json!({ "path": path.to_string(), "reason": reason }))
        .collect()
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
