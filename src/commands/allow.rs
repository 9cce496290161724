//! `steading allow`

use anyhow::Result;
use broker::Upstream;
use broker::registries::Discovery;
use diagnostic::problem;
use serde_json::json;
use store::{Effect, Filter, Grant, OpenQuestion, Scope, Store};

use crate::asking::{self, Sharing};
use crate::cli::Allow;
use crate::ending::bad_usage;
use crate::home::Home;
use crate::named::Named;
use crate::network::check_plain_rules;
use crate::screen::{BOLD, GREEN, PLAIN, Page};
use crate::session::{Lookup, current_project, is_running};
use crate::terminal;

pub async fn run(home: &Home, flags: Allow, json: bool) -> Result<()> {
    let store = home.store()?;
    if !flags.deny && !flags.remove {
        check_plain_rules(&flags.rules).map_err(bad_usage)?;
    }
    let effect = match (flags.deny, flags.once) {
        (true, _) => Effect::Deny,
        (_, true) => Effect::Once,
        _ => Effect::Allow,
    };
    let mut grants: Vec<_> =
        flags.rules.iter().map(|rule| Grant { effect, subject: rule.to_string() }).collect();
    grants.extend(
        flags.private.iter().map(|host| Grant { effect: Effect::Private, subject: host.to_string() }),
    );
    if flags.registries {
        let upstream = Upstream::new(&home.config()?.upstream(&home.settings))?;
        let (_, found) = Discovery::new(home.account.home.clone()).grants(&upstream).await;
        anyhow::ensure!(!found.is_empty(), "none of npm, pip, cargo and apt names a registry");
        grants.extend(found);
    }
    if flags.list {
        return list(home, &store, json);
    }
    if grants.is_empty() {
        return answer(home, &store, json).await;
    }

    let scope = scope(home, &store, &flags)?;
    let mut page = Page::result();
    for grant in &grants {
        if !flags.remove {
            store.grant(&scope, grant)?;
        } else if !store.revoke(&scope, grant)? {
            return Err(problem(
                format!("\"{}\" is not granted for {scope}", grant.subject),
                "`steading allow --list` shows each grant and its scope; a deny rule takes --remove --deny",
            ));
        }
        describe(&scope, grant, flags.remove, json, &mut page)?;
    }
    store.sync()?;
    page.show()
}

fn scope(home: &Home, store: &Store, flags: &Allow) -> Result<Scope> {
    let lookup = Lookup { home, store };
    // In a named sandbox, a session's requests pass that sandbox's gate.
    let gate_of = |store::Session { id, within, .. }: store::Session| {
        within.filter(|sandbox| Named::with_id(home, sandbox).is_some()).unwrap_or(id)
    };
    if flags.always {
        return Ok(Scope::Always);
    }
    if let Some(Some(name)) = &flags.session {
        return Ok(Scope::Session(gate_of(lookup.named(name)?)));
    }
    // The other terminal is often in another folder.
    let here = lookup.here().unwrap_or_default();
    let asking = open_questions(home, store)?.pop().filter(|_| here.is_empty());
    if flags.session.is_none() && !flags.once {
        let project = asking.map_or_else(
            || current_project(home).map(|project| project.root.to_string_lossy().into_owned()),
            |open| Ok(open.project),
        );
        return project.map(Scope::Project);
    }
    let running = here.into_iter().find(|session| is_running(home, session)).map(gate_of);
    let none = || {
        bad_usage(problem(
            "no session is running in this project",
            "name one with --session=ID, or leave the scope to be the project",
        ))
    };
    running.or(asking.map(|open| open.session)).map(Scope::Session).ok_or_else(none)
}

/// Those of sessions that still run.
pub fn open_questions(home: &Home, store: &Store) -> Result<Vec<OpenQuestion>> {
    let mut open = store.questions()?;
    open.retain(|open| {
        Lookup { home, store }.named(&open.session).is_ok_and(|session| is_running(home, &session))
    });
    Ok(open)
}

async fn answer(home: &Home, store: &Store, json: bool) -> Result<()> {
    let questions = open_questions(home, store)?;
    if questions.is_empty() {
        return Page::progress()
            .line(PLAIN, "No question is waiting. `steading allow --help` shows how to add a rule.")
            .show();
    }
    for open in questions {
        if json {
            Page::result().json(&open)?.show()?;
        } else if terminal::has_person() {
            Page::progress().line(PLAIN, &format!("Session {}, in {}", open.session, open.project)).show()?;
            let Some(answer) = asking::put(&open, &Sharing::default()).await? else { break };
            if !store.answer(&open, answer)? {
                Page::progress().line(PLAIN, "That question was settled meanwhile.").show()?;
            }
        } else {
            let words = open.question.offer.iter().map(Grant::as_arguments).collect::<Vec<_>>().join(" ");
            let command = format!("  steading allow --session={} {words}", open.session);
            Page::result()
                .labelled(BOLD, &open.session, &open.question.request)
                .line(PLAIN, &command)
                .show()?;
        }
    }
    Ok(())
}

fn list(home: &Home, store: &Store, json: bool) -> Result<()> {
    let root = current_project(home).ok().map(|project| project.root.to_string_lossy().into_owned());
    let sessions = store.sessions(&Filter { project: root.as_deref(), ..Filter::default() })?;
    let running = sessions
        .into_iter()
        .filter(|session| is_running(home, session))
        .map(|session| Scope::Session(session.id));
    let mut page = Page::result();
    for scope in [Scope::Always].into_iter().chain(root.map(Scope::Project)).chain(running) {
        store.grants(&scope)?.iter().try_for_each(|grant| describe(&scope, grant, false, json, &mut page))?;
    }
    page.show()
}

fn describe(scope: &Scope, grant: &Grant, is_removed: bool, json: bool, page: &mut Page) -> Result<()> {
    let effect = serde_json::to_value(grant.effect)?;
    if json {
        page.json(&json!({ "effect": effect, "subject": grant.subject, "scope": scope.to_string(), "removed": is_removed }))?;
    } else {
        let label =
            format!("{}{}", if is_removed { "removed: " } else { "" }, effect.as_str().unwrap_or_default());
        page.labelled(GREEN, &label, &format!("{} ({scope})", grant.subject));
    }
    Ok(())
}
