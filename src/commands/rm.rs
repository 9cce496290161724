//! `steading rm`

use anyhow::Result;
use diagnostic::problem;
use store::{Event, Work};
use workspace::remove_tree;

use crate::cli::Rm;
use crate::ending::status;
use crate::home::Home;
use crate::screen::{self, PLAIN, Page};
use crate::session::{Lookup, Session};
use crate::terminal;

pub async fn run(home: &Home, flags: Rm, json: bool) -> Result<u8> {
    let store = home.store()?;
    let lookup = Lookup { home, store: &store };
    let named = flags.sessions.iter().map(|name| lookup.named(name)).collect::<Result<Vec<_>>>()?;
    for store::Session { id, .. } in named {
        let mut session = Session::claim(home, &store, &id)?;
        if !flags.force {
            session.settle().await?;
        }
        let has_work = matches!(session.summary.work, Work::Unapplied | Work::Unknown);
        let at_stake = if has_work {
            Some("unapplied changes")
        } else {
            session.storage.output().exists().then_some("output files")
        };
        if let Some(at_stake) = at_stake.filter(|_| !flags.force) {
            let risk = format!("session {id} has {at_stake}");
            if !terminal::has_person() {
                screen::report(&problem(risk, "add --force to remove it anyway"));
                return Ok(status::NEEDS_PERSON);
            }
            if !terminal::confirm(&format!("{risk}. Remove it?")).await? {
                continue;
            }
        }
        // Before the record, which needs room on the disk that this may be meant to make.
        session.storage.remove_workspace()?;
        remove_tree(&home.session_folder(&id))?;
        if has_work {
            session.record(Event::Discarded)?;
        }
        let mut page = Page::result();
        if json {
            page.json(&serde_json::json!({ "removed": id }))?
        } else {
            page.line(PLAIN, &format!("removed {id}"))
        }
        .show()?;
    }
    Ok(status::DONE)
}
