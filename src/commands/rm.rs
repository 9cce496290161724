//! `steading rm`

use anyhow::Result;
use diagnostic::problem;
use store::{Event, Work};
use workspace::remove_tree;

use crate::cli::Rm;
use crate::ending::status;
use crate::home::Home;
use crate::named::Named;
use crate::provisions::Provisions;
use crate::screen::{self, PLAIN, Page};
use crate::session::{Lookup, Session};
use crate::terminal;

pub async fn run(home: &Home, flags: Rm, json: bool) -> Result<u8> {
    let store = home.store()?;
    let lookup = Lookup { home, store: &store };
    let resolve = |name: &String| match Named::find(home, name) {
        Some(named) => Ok((named.id.clone(), Some(named))),
        None => lookup.named(name).map(|session| (session.id.clone(), Named::with_id(home, &session.id))),
    };
    for (id, named) in flags.sessions.iter().map(resolve).collect::<Result<Vec<_>>>()? {
        let removal = match &named {
            Some(named) => remove_sandbox(&named.name, &lookup, flags.force).await?,
            None => remove_session(&id, &lookup, flags.force).await?,
        };
        let (name, mut page) = (named.map_or(id, |named| named.name), Page::result());
        match removal {
            Removal::Done if json => page.json(&serde_json::json!({ "removed": name }))?,
            Removal::Done => page.line(PLAIN, &format!("removed {name}")),
            Removal::Declined => continue,
            Removal::NeedsPerson => return Ok(status::NEEDS_PERSON),
        }
        .show()?;
    }
    Ok(status::DONE)
}

#[derive(PartialEq)]
enum Removal {
    Done,
    Declined,
    NeedsPerson,
}

async fn remove_sandbox(name: &str, &Lookup { home, store }: &Lookup<'_>, force: bool) -> Result<Removal> {
    let (named, _turn) = Named::take(home, name)?;
    let at_stake = if force { None } else { named.at_stake(store).await };
    let removal = ask(at_stake.map(|at_stake| format!("the sandbox {name} has {at_stake}"))).await?;
    if removal == Removal::Done {
        named.remove(store).await?;
        Provisions { home, config: &home.config().unwrap_or_default() }.sweep()?;
    }
    Ok(removal)
}

async fn remove_session(id: &str, &Lookup { home, store }: &Lookup<'_>, force: bool) -> Result<Removal> {
    let mut session = Session::claim(home, store, id)?;
    if !force {
        session.settle().await?;
    }
    let has_work = matches!(session.summary.work, Work::Unapplied | Work::Unknown);
    let at_stake = if has_work {
        Some("unapplied changes")
    } else {
        session.storage.output().exists().then_some("output files")
    };
    let removal =
        ask(at_stake.filter(|_| !force).map(|at_stake| format!("session {id} has {at_stake}"))).await?;
    if removal == Removal::Done {
        // Before the record, which needs room on the disk that this may be meant to make.
        session.storage.remove_workspace()?;
        remove_tree(&home.session_folder(id))?;
        if has_work {
            session.record(Event::Discarded)?;
        }
    }
    Ok(removal)
}

async fn ask(risk: Option<String>) -> Result<Removal> {
    let Some(risk) = risk else { return Ok(Removal::Done) };
    if !terminal::has_person() {
        screen::report(&problem(risk, "add --force to remove it anyway"));
        return Ok(Removal::NeedsPerson);
    }
    Ok(if terminal::confirm(&format!("{risk}. Remove it?")).await? {
        Removal::Done
    } else {
        Removal::Declined
    })
}
