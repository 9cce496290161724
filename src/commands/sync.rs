//! `steading sync`

use anyhow::Result;
use diagnostic::problem;
use serde_json::json;
use workspace::Synced;

use super::apply::list_changes;
use super::diff::describe;
use crate::cli::Sync;
use crate::ending::{bad_usage, status};
use crate::home::Home;
use crate::named::Named;
use crate::screen::text::{counted, some_of};
use crate::screen::{self, DIM, Page};
use crate::session::{Choices, current_project};

pub async fn run(home: &Home, flags: Sync, json: bool) -> Result<u8> {
    let name = flags.name.or(flags.within).map_or_else(|| only_one_here(home), Ok)?;
    let (named, _turn) = Named::take(home, &name)?;
    let (record, is_up) = (named.record()?, named.is_up().await);
    let include = Choices::included(&home.config()?, &record.project(), &record.flags)?;
    let (visiting, _brief) = named.look_in().await?;
    let Synced { changes, combined, conflicts, withheld, mut notes } =
        named.storage().sync(&visiting.sandbox, &include).await?;
    workspace::save(&named.sync_mark(), &jiff::Timestamp::now())?;
    let mut failures = Vec::new();
    for part in named.parts()?.iter().filter(|_| is_up) {
        let Some(folder) = part.name().map(|name| record.root.join(name)) else { continue };
        match part.update_clone(&visiting.sandbox, &named.storage(), &folder).await {
            Ok(note) => notes.extend(note),
            Err(error) => failures.push(error),
        }
    }

    let [conflicts, withheld] =
        [conflicts, withheld].map(|paths| paths.iter().map(ToString::to_string).collect::<Vec<_>>());
    let mut page = Page::result();
    if json {
        let files: Vec<_> = changes.iter().map(describe).collect();
        page.json(&json!({ "name": name, "files": files, "conflicts": conflicts, "withheld": withheld, "notes": notes }))?;
    } else {
        list_changes(&changes, &combined, &mut page);
    }
    page.show()?;
    notes.extend(
        (!withheld.is_empty()).then(|| format!("withheld as likely secrets: {}", some_of(&withheld))),
    );
    let mut page = Page::progress();
    notes.iter().fold(&mut page, |page, note| page.note(note));
    page.line(DIM, &format!("Synced {} into {name}.", counted(changes.len(), "file"))).show()?;
    failures.extend((!conflicts.is_empty()).then(|| {
        let hint = format!("make the two agree, as with `steading cp FILE {name}:FILE`, and sync again");
        problem(
            format!("these have a conflict, and stay as the sandbox has them: {}", some_of(&conflicts)),
            hint,
        )
    }));
    failures.iter().for_each(screen::report);
    Ok(if failures.is_empty() { status::DONE } else { status::FAILED })
}

fn only_one_here(home: &Home) -> Result<String> {
    let (root, mut all) = (current_project(home)?.root, Named::all(home));
    all.retain(|named| named.record().is_ok_and(|record| record.root == root));
    match &all[..] {
        [only] => Ok(only.name.clone()),
        _ => Err(bad_usage(problem(
            format!("this project has {} sandboxes", all.len()),
            "name one; `steading ls` lists them",
        ))),
    }
}
