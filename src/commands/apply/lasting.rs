//! `steading apply` for a named sandbox. Each of its repositories is applied whole or not at all.

use anyhow::{Context, Result};
use diagnostic::{Advise, Hint, problem};
use store::{Event, Store};
use workspace::Conflicts;

use super::{applies, check_is_expected, list, remark_on};
use crate::cli::Changes;
use crate::ending::bad_usage;
use crate::home::Home;
use crate::named::Named;
use crate::screen::transcript::changed;
use crate::screen::{DIM, PLAIN, Page};
use crate::session::{Lookup, Session};
use crate::signals::{STOPPING, Signals};

/// Of those that are down, only the latest is started in order to find out.
pub async fn named_with_work<'a>(
    home: &'a Home,
    store: &'a Store,
    of: &Changes,
) -> Result<Option<Named<'a>>> {
    let has_work = async |named: &Named<'a>, is_latest| {
        let (named, _turn) = Named::take(home, &named.name)?;
        Ok((is_latest || named.is_up().await) && !named.work(None).await?.is_empty())
    };
    let named =
        Named::meant(&Lookup { home, store }, of.within.as_deref(), of.session.as_deref(), has_work).await?;
    if named.is_none() && of.repository.is_some() {
        return Err(bad_usage(problem("--repository is for a named sandbox", "name it too")));
    }
    Ok(named)
}

/// The sandbox whose apply `--undo` means, unless it means a session's.
pub(super) async fn last_applied<'a>(
    home: &'a Home,
    store: &'a Store,
    of: &Changes,
) -> Result<Option<Named<'a>>> {
    let lookup = Lookup { home, store };
    if of.within.is_some() || of.session.is_some() {
        return Named::meant(&lookup, of.within.as_deref(), of.session.as_deref(), async |_, _| Ok(true))
            .await;
    }
    let here = lookup.here()?;
    let time =
        |named: &Named<'_>| named.parts().ok()?.iter().filter_map(|part| part.storage.applied_at()).max();
    let own = Named::all(home).into_iter().filter(|named| here.iter().any(|session| session.id == named.id));
    let latest = own.max_by_key(time);
    let others = applies(home, here).first().and_then(|(_, storage)| storage.applied_at());
    Ok(latest.filter(|named| time(named) > others))
}

pub fn nothing_in(named: &Named<'_>) -> Result<()> {
    Page::progress().line(PLAIN, &format!("There are no unapplied changes in {}.", named.name)).show()
}

pub(super) async fn apply(
    named: &Named<'_>,
    store: &Store,
    only: Option<&str>,
    expected: &[String],
    json: bool,
) -> Result<()> {
    let ((named, _turn), name) = (Named::take(named.home, &named.name)?, &named.name);
    let (work, session) = (named.work(only).await?, Session::beside(named.home, store, &named.id)?);
    if work.is_empty() {
        return nothing_in(&named);
    }
    work.iter().try_for_each(|(_, checkpoint)| check_is_expected(checkpoint, expected))?;
    for (part, checkpoint) in work {
        if part.prepare_checkout(&checkpoint.project)? {
            Page::progress()
                .line(DIM, &format!("Cloned {} here.", part.name().unwrap_or_default()))
                .show()?;
        }
        let (_signals, what) =
            (Signals::catch(STOPPING)?, part.name().map_or(name.clone(), |part| format!("{part} of {name}")));
        let applied = part.storage.apply_and_go_on(&checkpoint, name).map_err(|error| {
            let remedy = match error.is::<Conflicts>() {
                true => format!("set your own changes to those files aside and apply again, or merge by hand from `steading diff {name}`"),
                false => "if your checkout is behind the sandbox's, fetch first".to_owned(),
            };
            error.context(format!("could not apply {what}; its files here are as they were")).context(Hint(remedy))
        })?;
        session.log(Event::Applied { files: applied.changes.len(), commits: applied.commits.len() })?;
        remark_on(&applied, name, Page::progress())?;
        list(&named.id, &applied, json)?;
        let summary = changed(applied.changes.len(), applied.commits.len(), true);
        Page::progress()
            .line(DIM, &format!("Applied {what}: {summary}. `steading apply {name} --undo` takes it back."))
            .show()?;
    }
    Ok(())
}

pub(super) fn undo(named: &Named<'_>, store: &Store, only: Option<&str>, json: bool) -> Result<()> {
    let ((named, _turn), name) = (Named::take(named.home, &named.name)?, &named.name);
    let mut parts = named.parts()?;
    let is_clone = only.is_some() && parts.iter().any(|part| part.name() == only);
    parts.retain(|part| {
        part.storage.applied_at().is_some() && (only.is_none() || part.name() == only.filter(|_| is_clone))
    });
    let none = || {
        problem(format!("there is no apply of {name} to undo"), "the latest of each repository can be undone")
    };
    let part = parts.into_iter().max_by_key(|part| part.storage.applied_at()).ok_or_else(none)?;
    let _signals = Signals::catch(STOPPING)?;
    let undone = (part.storage.undo_and_go_on(name))
        .with_context(|| format!("could not undo the apply of {name}; your files are as they were"))
        .hint("take back your later changes first")?;
    Session::beside(named.home, store, &named.id)?.log(Event::Undone)?;
    list(&named.id, &undone, json)?;
    Page::progress().line(DIM, &format!("Took back the apply. {name} still has the changes.")).show()
}
