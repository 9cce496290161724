//! Resident agents. `serve` keeps each one's channels and clock. Its turns and sandboxes are in a worker process,
//! which exists only while there is work, and whose crash touches no other agent.

mod channel;
mod client;
mod courier;
mod init;
mod keeper;
mod mail;
mod reception;
mod routines;
mod service;
mod settings;
mod tenants;
mod visibility;
mod worker;

use std::path::PathBuf;

use anyhow::Result;
use diagnostic::{did_you_mean, problem};
use store::{Mailbox, Sight, Store, Window};

pub use self::channel::terminal::Sight as TerminalSight;
pub use self::client::chat;
pub use self::init::{FOLDERS, SETTINGS_HEAD, init};
pub use self::service::serve;
pub use self::settings::{FILE as SETTINGS_FILE, check_text};
pub use self::tenants::{Health, Tenants, conversation};
pub use self::visibility::{PRIVATE, PRIVATE_PATHS};
pub use self::worker::Talk;
use crate::cli::Search;
use crate::ending::bad_usage;
use crate::home::Home;
use crate::screen::{DIM, PLAIN, Page};

/// With the agent's name, it stands where a session has the id of its named sandbox.
const LODGING: &str = "agent:";

#[derive(Clone, Copy)]
struct Agent {
    home: &'static Home,
    store: &'static Store,
    name: &'static str,
}

pub fn agent_of(session: &store::Session) -> Option<&str> {
    session.within.as_ref()?.strip_prefix(LODGING)
}

/// The agent whose home this project is. Its chats and its sandboxes have that as theirs.
pub fn agent_at<'a>(home: &Home, project: &'a str) -> Option<&'a str> {
    let folder = std::path::Path::new(project);
    folder.file_name()?.to_str().filter(|_| folder.parent() == Some(&home.settings.join("agents")))
}

/// They last for as long as the process, whose tasks all share them.
fn open_for_good() -> Result<(&'static Home, &'static Store)> {
    let home = Box::leak(Box::new(Home::open()?));
    Ok((home, Box::leak(Box::new(home.store()?))))
}

pub fn names(home: &Home) -> Vec<String> {
    let folders = home.settings.join("agents").read_dir().into_iter().flatten().flatten();
    let names = folders
        .filter(|entry| entry.path().join(settings::FILE).exists())
        .flat_map(|entry| entry.file_name().into_string());
    let mut names: Vec<_> = names.filter(|name| crate::named::check_name(name).is_ok()).collect();
    names.sort();
    names
}

/// As it is spelt there.
fn find(home: &Home, name: &str) -> Result<String> {
    let names = names(home);
    let found = names
        .iter()
        .find(|known| *known == name)
        .or(names.iter().find(|known| known.eq_ignore_ascii_case(name)));
    found.cloned().ok_or_else(|| {
        let guess = did_you_mean(name, names.iter().map(String::as_str));
        bad_usage(problem(
            format!("there is no agent named `{name}`"),
            format!("{guess}`steading init {name}` makes one"),
        ))
    })
}

pub fn search(home: &Home, flags: &Search, json: bool) -> Result<()> {
    let (store, agent, mut page) = (home.store()?, find(home, &flags.agent)?, Page::result());
    let window = Window { skipped: 0, most: flags.limit };
    for saying in
        (Mailbox { store: &store, agent: &agent }).search(Sight::default(), &flags.words.join(" "), window)?
    {
        if json {
            page.json(&saying)?;
        } else {
            let place = format!("{} · {} · {}", saying.session, saying.chat, saying.time.strftime("%F"));
            page.line(DIM, &place).line(PLAIN, &saying.text);
        }
    }
    page.show()
}

fn mark(agent: &str, kind: &str, subject: &str) -> String {
    format!("{LODGING}{agent} {kind} {subject}")
}

impl Agent {
    /// Its home.
    fn folder(self) -> PathBuf {
        self.home.settings.join("agents").join(self.name)
    }

    /// What is kept for it that is not the user's to edit.
    fn state(self) -> PathBuf {
        self.home.data.join("residents").join(self.name)
    }

    fn mailbox(self) -> Mailbox<'static> {
        Mailbox { store: self.store, agent: self.name }
    }

    /// The name of one of its bookmarks.
    fn mark(self, kind: &str, subject: &str) -> String {
        mark(self.name, kind, subject)
    }

    fn log(self, text: &str) {
        crate::journal::write(&format!("{}: {text}", self.name));
    }
}
