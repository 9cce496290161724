//! Finding the session that a command means.

use anyhow::{Context, Result};
use diagnostic::problem;
use store::{Event, Filter, Session, Store};
use workspace::Project;

use crate::ending::bad_usage;
use crate::home::Home;
use crate::named::Named;
use crate::screen::text::some_of;

pub struct Lookup<'a> {
    pub home: &'a Home,
    pub store: &'a Store,
}

pub fn current_project(home: &Home) -> Result<Project> {
    let directory = std::env::current_dir().context("could not find the current folder")?;
    Project::around(directory, &home.of_user()).map_err(bad_usage)
}

pub fn enter(folder: &str) -> Result<()> {
    std::env::set_current_dir(folder)
        .with_context(|| format!("could not enter the session's folder, {folder}"))
}

impl Lookup<'_> {
    /// `name` is an id, or the start of only one.
    pub fn named(&self, name: &str) -> Result<Session> {
        let prefix = name.to_lowercase();
        let mut found = self.store.sessions(&Filter { id_prefix: Some(&prefix), ..Filter::default() })?;
        let ids: Vec<_> = found.iter().map(|session| session.id.clone()).collect();
        match found.pop() {
            Some(session) if found.is_empty() && !name.is_empty() => Ok(session),
            Some(_) => Err(bad_usage(problem(
                format!("more than one session starts with `{name}`"),
                format!("name one of {}", some_of(&ids)),
            ))),
            None => {
                Err(bad_usage(problem(format!("there is no session `{name}`"), "`steading ls` lists them")))
            }
        }
    }

    /// This project's sessions, newest first. There is at least one.
    pub fn here(&self) -> Result<Vec<Session>> {
        let none = || {
            problem(
                "no session was started from this folder",
                "`steading ls` lists every session, to name one by its id",
            )
        };
        let root = current_project(self.home).map_err(|_| none())?.root;
        let sessions = self.store.sessions(&Filter { project: root.to_str(), ..Filter::default() })?;
        if sessions.is_empty() { Err(none()) } else { Ok(sessions) }
    }

    /// Those of [`Self::here`] that had an agent.
    pub fn conversations(&self) -> Result<impl Iterator<Item = Session>> {
        let is_command = |session: &Session| {
            matches!(
                self.store.latest(session, &["started", "resumed"]),
                Ok(None | Some((_, Event::Started { model: None, .. })))
            )
        };
        Ok(self.here()?.into_iter().filter(move |session| !is_command(session)))
    }

    /// The named session, or else the latest conversation here.
    pub fn conversation(&self, name: Option<&str>) -> Result<Session> {
        let none =
            || problem("no conversation was started from this folder", "`steading run TASK` starts one");
        name.map_or_else(|| self.conversations()?.next().ok_or_else(none), |name| self.named(name))
    }

    /// `name` may be a sandbox's too.
    pub fn named_or_latest(&self, name: Option<&str>) -> Result<Session> {
        let named = |name| self.named(Named::find(self.home, name).as_ref().map_or(name, |named| &named.id));
        name.map_or_else(|| Ok(self.here()?.swap_remove(0)), named)
    }
}
