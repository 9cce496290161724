//! `steading rewind` and `steading fork`. Neither needs a sandbox: both only choose among checkpoints.

use anyhow::{Context, Result};
use diagnostic::problem;
use serde_json::json;
use store::audit::{Decision, Kind};
use store::{Event, Work};
use workspace::Project;

use crate::cli::{Fork, Rewind, Turns};
use crate::conversation::history;
use crate::ending::{Ending, bad_usage};
use crate::home::Home;
use crate::screen::text::{counted, fitted};
use crate::screen::{Live, PLAIN, Page, typed};
use crate::session::{Lookup, Session};

const WRITES_LISTED: usize = 50;

/// Returns the session's id.
pub async fn run(home: &Home, flags: Rewind, json: bool) -> Result<String> {
    let store = home.store()?;
    let id = Lookup { home, store: &store }.conversation(flags.session.as_deref())?.id;
    let mut session = Session::claim(home, &store, &id)?;
    session.settle().await?;
    *session.screen() = Live::new(json, true);
    let said = match flags.turns {
        Turns { summary: true, .. } => undo_summary(&session)?,
        Turns { undo: true, .. } => undo(&mut session)?,
        Turns { count, .. } => rewind(&mut session, count.map_or(1, |count| count.get() as usize))?,
    };
    Page::progress().line(PLAIN, &said).show().map(|()| id)
}

/// Returns the fork's id.
pub async fn fork(home: &Home, flags: Fork, json: bool) -> Result<String> {
    let store = home.store()?;
    let id = Lookup { home, store: &store }.conversation(flags.session.as_deref())?.id;
    let mut source = Session::claim(home, &store, &id)?;
    source.settle().await?;
    let project = Project {
        root: source.summary.project.clone().into(),
        directory: source.summary.folder.clone().into(),
    };
    let mut fork = Session::create(home, &store, &project, &source.summary.title, Live::new(false, true))?;
    source.summary.within.iter().try_for_each(|sandbox| store.lodge(&mut fork.summary, sandbox))?;
    store.copy_events(&source.summary, &fork.summary)?;
    fork.log(Event::Forked { from: id.clone() })?;
    // What was applied is in the project, where the fork finds it too.
    if matches!(source.summary.work, Work::Unapplied | Work::Unchanged | Work::SetAside) {
        source.storage.share_changes(&fork.storage)?;
    }
    fork.keep_earlier()?;
    fork.record(Ending::Done.event())?;
    store.sync()?;
    let mut page = Page::result();
    if json { page.json(&json!({ "session": fork.id(), "from": id }))? } else { page.line(PLAIN, fork.id()) }
        .show()?;
    Page::progress()
        .line(PLAIN, &format!("Forked session {id}. The next message goes to the fork."))
        .show()?;
    Ok(fork.id().to_owned())
}

/// Returns what to tell the person.
pub fn rewind(session: &mut Session<'_>, turns: usize) -> Result<String> {
    let mut openings = Vec::new();
    session.store.read_lineage(&session.summary, &["message"], |sequence, event| {
        if let Event::Message { text, steers: false } = event {
            openings.push((sequence, text));
        }
        openings.len() < turns
    })?;
    let too_few = || {
        bad_usage(problem(
            format!("session {} has only {}", session.id(), counted(openings.len(), "turn")),
            "`steading log` shows them",
        ))
    };
    let (to, text) = openings.get(turns - 1).ok_or_else(too_few)?;
    let since = session.store.time_of(&session.summary, *to)?;
    go_back(session, *to, turns)?;

    let mut writes = Vec::new();
    session.store.read_audit(&session.summary, 0, |entry| {
        if entry.time >= since
            && entry.request.kind == Kind::Write
            && entry.request.decision == Decision::Allowed
        {
            writes.push(format!(
                "{} {} {}",
                entry.request.method,
                entry.request.url,
                entry.request.detail.unwrap_or_default()
            ));
        }
        Ok(true)
    })?;
    if !writes.is_empty() {
        let more = if writes.len() > WRITES_LISTED { "\n`steading log --network` has the rest" } else { "" };
        session.warn(format!(
            "these writes to the outside cannot be taken back:\n{}{more}",
            writes[..writes.len().min(WRITES_LISTED)].join("\n")
        ))?;
    }
    Ok(format!(
        "Went back {}, to before \"{}\". {} takes that back.",
        counted(turns, "turn"),
        fitted(text, 40),
        typed("rewind --undo")
    ))
}

pub fn undo(session: &mut Session<'_>) -> Result<String> {
    // Once the conversation has gone on, this would drop that in turn.
    match session.store.latest(&session.summary, &["rewound", "message"])? {
        Some((sequence, Event::Rewound { .. })) => {
            go_back(session, sequence, 0).map(|()| "Took the rewind back.".into())
        }
        _ => Err(problem("there is no rewind to undo", "one can be undone until the next message")),
    }
}

pub fn undo_summary(session: &Session<'_>) -> Result<String> {
    let compaction = history::latest_compaction(session.store, &session.summary)?
        .context("the conversation has not been compacted")?;
    session.log(Event::Uncompacted { compaction })?;
    Ok("The latest compaction is undone. If the conversation does not fit, it is compacted again.".into())
}

fn go_back(session: &mut Session<'_>, to: i64, turns: usize) -> Result<()> {
    // Its other conversations share its files.
    if crate::resident::agent_of(&session.summary).is_some() {
        return session.log(Event::Rewound { to, turns }).and_then(|_| session.store.sync());
    }
    if session.summary.within.is_some() {
        return Err(problem(
            "the session works in a named sandbox, whose files are not its alone",
            "`steading snapshot` goes back there",
        ));
    }
    if history::is_in_place(session.store, &session.summary)? {
        return Err(problem("the session worked in place, so its files cannot go back", "git may have them"));
    }
    if let Some((sequence, event)) =
        session.store.latest(&session.summary, &["applied", "discarded", "undone"])?
        && sequence > to
        && !matches!(event, Event::Undone)
    {
        let hint =
            "`steading apply --undo` takes an apply back, as long as the session has not gone on since";
        return Err(problem(
            "the session's changes have been applied or removed since then, so its files cannot go back",
            hint,
        ));
    }
    let sequence = session.log(Event::Rewound { to, turns })?;
    session.storage.mark(sequence)?;
    let checkpoint = session.storage.return_to(to)?;
    session.keep(checkpoint)?;
    session.store.sync()
}
