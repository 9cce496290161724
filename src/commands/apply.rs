//! `steading apply`

mod lasting;

use std::cmp::Reverse;

use anyhow::{Context, Result, ensure};
use diagnostic::{Advise, Hint, problem};
use serde_json::json;
use store::{Event, Filter, Store, Work};
use wire::path::RelativePath;
use workspace::{Applied, Change, Checkpoint, Conflicts, Hazard, Storage};

pub use self::lasting::{named_with_work, nothing_in};
use super::diff::{describe, describe_hazards, verb, version};
use crate::cli::Apply;
use crate::home::Home;
use crate::screen::transcript::changed;
use crate::screen::{DIM, GREEN, PLAIN, Page, typed};
use crate::session::{Lookup, Session, is_running};
use crate::signals::{STOPPING, Signals};

/// Older applies give up their means of undoing, so that they do not pile up.
const UNDOABLE_APPLIES: usize = 20;
const FILES_LISTED: usize = 100;

pub async fn run(home: &Home, flags: Apply, json: bool) -> Result<()> {
    let store = home.store()?;
    if flags.undo {
        return match lasting::last_applied(home, &store, &flags.of).await? {
            Some(named) => lasting::undo(&named, &store, flags.of.repository.as_deref(), json),
            None => undo(home, &store, flags.of.session.as_deref(), json).await,
        };
    }
    if let Some(named) = named_with_work(home, &store, &flags.of).await? {
        return lasting::apply(&named, &store, flags.of.repository.as_deref(), &flags.expect, json).await;
    }
    let Some(mut session) = unapplied(home, &store, flags.of.session.as_deref()).await? else {
        return Ok(());
    };
    let id = session.id().to_owned();
    if session.summary.work == Work::Applied {
        return Page::progress().line(PLAIN, &format!("Session {id} is applied already.")).show();
    }
    // From here Ctrl-C is held off: the change is short, and must not stop halfway.
    let _signals = Signals::catch(STOPPING)?;
    let checkpoint = checkpoint_of(&session)?;
    check_is_expected(&checkpoint, &flags.expect)?;
    let applied = land(&mut session, &checkpoint)?;
    list(&id, &applied, json)?;
    let summary = changed(applied.changes.len(), applied.commits.len(), true);
    Page::progress()
        .line(DIM, &format!("Applied session {id}: {summary}. {} takes it back.", typed("apply --undo")))
        .show()
}

/// With no versions, any changes will do.
fn check_is_expected(checkpoint: &Checkpoint, versions: &[String]) -> Result<()> {
    ensure!(
        versions.is_empty() || versions.contains(&version(checkpoint)?),
        problem(
            "the changes are no longer those that were shown, so nothing was applied",
            "look at the diff again"
        )
    );
    Ok(())
}

/// Applies the checkpoint, says what deserves attention, and frees the workspace.
pub fn land(session: &mut Session<'_>, checkpoint: &Checkpoint) -> Result<Applied> {
    let id = session.id().to_owned();
    let applied = session.storage.apply(checkpoint, &id).map_err(|error| {
        let remedy = format!("set your own changes to those files aside and apply again, or merge by hand from `steading diff {id}`");
        let error = error.context(format!("could not apply session {id}; your files are as they were"));
        if error.is::<Conflicts>() { error.context(Hint(remedy)) } else { error }
    })?;
    session.record(Event::Applied { files: applied.changes.len(), commits: applied.commits.len() })?;
    session.store.sync()?;

    remark_on(&applied, &id, session.screen().fresh_line())?;
    session.storage.remove_workspace()?;
    let applies = applies(
        session.home,
        session.store.sessions(&Filter { work: Some(Work::Applied), ..Filter::default() })?,
    );
    applies.iter().skip(UNDOABLE_APPLIES).try_for_each(|(_, storage)| storage.remove_changes())?;
    Ok(applied)
}

fn remark_on(applied: &Applied, id: &str, mut page: Page) -> Result<()> {
    for note in &applied.notes {
        page.note(note);
    }
    let locks = applied
        .changes
        .iter()
        .filter(|change| change.after.is_some() && crate::loops::is_lock_file(&change.path));
    if let Some(path) = locks.map(|change| &change.path).min() {
        page.note(&format!("{path} has changed, so you may need to install the dependencies again"));
    }
    for path in &applied.skipped {
        page.warning(&format!(
            "{path} stays as it is, because it is withheld or ignored; `steading diff {id}` has the session's"
        ));
    }
    warn_of(&applied.hazards, &mut page).show()
}

async fn undo(home: &Home, store: &Store, name: Option<&str>, json: bool) -> Result<()> {
    let lookup = Lookup { home, store };
    let candidates = || name.map_or_else(|| lookup.here(), |name| Ok(vec![lookup.named(name)?]));
    // A crashed session may have worked in place, and so be the latest apply.
    for crashed in
        candidates()?.iter().filter(|session| session.work == Work::Unknown && !is_running(home, session))
    {
        Session::claim(home, store, &crashed.id)?.settle().await?;
    }
    let none = || {
        problem(
            "there is no apply to undo",
            format!("the latest {UNDOABLE_APPLIES} can be undone; `steading ls` shows what is applied"),
        )
    };
    let (id, _) = applies(home, candidates()?).into_iter().next().ok_or_else(none)?;
    let mut session = Session::claim(home, store, &id)?;
    if session.storage.late_mark().exists() {
        return Err(problem(
            format!(
                "session {id} crashed while it worked in place, so its changes cannot be told from your later ones"
            ),
            format!("revert by hand from `steading diff {id}`"),
        ));
    }
    let _signals = Signals::catch(STOPPING)?;
    let undone = (session.storage.undo(&checkpoint_of(&session)?, &id))
        .with_context(|| format!("could not undo session {id}; your files are as they were"))
        .hint(format!("take back your later changes first, or revert by hand from `steading diff {id}`"))?;
    session.record(Event::Undone)?;
    store.sync()?;
    list(&id, &undone, json)?;
    Page::progress()
        .line(DIM, &format!("Took back session {id}. `steading apply {id}` applies it again."))
        .show()
}

/// Those of `sessions` that can be undone, the latest apply first.
fn applies(home: &Home, sessions: Vec<store::Session>) -> Vec<(String, Storage)> {
    let applied = sessions.into_iter().filter(|session| session.work == Work::Applied);
    let mut applies: Vec<_> =
        applied.map(|session| (session.id.clone(), Storage::new(home.session_folder(&session.id)))).collect();
    applies.retain(|(_, storage)| storage.applied_at().is_some());
    applies.sort_by_cached_key(|(_, storage)| Reverse(storage.applied_at()));
    applies
}

/// The named session if it has changes, or else the latest here whose changes wait. Says so if there is none.
pub async fn unapplied<'a>(
    home: &'a Home,
    store: &'a Store,
    name: Option<&str>,
) -> Result<Option<Session<'a>>> {
    let lookup = Lookup { home, store };
    let mut page = Page::progress();
    if let Some(name) = name {
        let mut session = Session::claim(home, store, &lookup.named(name)?.id)?;
        session.settle().await?;
        if session.summary.work != Work::Unchanged {
            return Ok(Some(session));
        }
        return page.line(PLAIN, &format!("Session {} changed nothing.", session.id())).show().map(|()| None);
    }
    for candidate in
        lookup.here()?.iter().filter(|session| matches!(session.work, Work::Unknown | Work::Unapplied))
    {
        if is_running(home, candidate) {
            page.note(&format!("session {} is still running", candidate.id)).show()?;
            continue;
        }
        let mut session = Session::claim(home, store, &candidate.id)?;
        session.settle().await?;
        if session.summary.work == Work::Unapplied {
            return Ok(Some(session));
        }
    }
    page.line(PLAIN, "There are no unapplied changes for this folder.").show().map(|()| None)
}

pub fn checkpoint_of(session: &Session<'_>) -> Result<Checkpoint> {
    let id = session.id();
    let gone = || {
        problem(
            format!("the changes of session {id} are no longer kept"),
            format!("`steading log {id}` shows what it did"),
        )
    };
    session.storage.checkpoint()?.ok_or_else(gone)
}

pub fn warn_of<'a>(hazards: &[Hazard], page: &'a mut Page) -> &'a mut Page {
    for Hazard { path, reason } in hazards {
        page.warning(&format!("review {path}: {reason}"));
    }
    page
}

fn list(id: &str, applied: &Applied, json: bool) -> Result<()> {
    let mut page = Page::result();
    if json {
        let files: Vec<_> = applied.changes.iter().map(describe).collect();
        let skipped: Vec<_> = applied.skipped.iter().map(ToString::to_string).collect();
        let review = describe_hazards(&applied.hazards);
        return page.json(&json!({ "session": id, "files": files, "commits": applied.commits, "skipped": skipped, "review": review }))?.show();
    }
    list_changes(&applied.changes, &applied.combined, &mut page);
    for commit in &applied.commits {
        page.labelled(GREEN, " commit", commit);
    }
    page.show()
}

pub fn list_changes(changes: &[Change], combined: &[RelativePath], page: &mut Page) {
    for change in changes.iter().take(FILES_LISTED) {
        let verb = if combined.contains(&change.path) { "merged" } else { verb(change) };
        page.labelled(GREEN, &format!("{verb:>7}"), &change.path.to_string());
    }
    if changes.len() > FILES_LISTED {
        page.line(DIM, &format!("        and {} more", changes.len() - FILES_LISTED));
    }
}
