//! The agents that the service keeps, and the web page's way to them. It shares their chat with the terminal.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use diagnostic::Report;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use store::{Mailbox, Saying, Store, Window};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, spawn_local};

use super::Agent;
use super::channel::terminal::{self, Sight};
use super::keeper::Keeper;
use super::mail::TERMINAL;
use super::reception::Reception;
use crate::home::Home;

/// For an agent that could not start.
const RETRY: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Tenants {
    home: &'static Home,
    store: &'static Store,
    all: Rc<RefCell<BTreeMap<String, Tenant>>>,
}

#[derive(Serialize, Deserialize)]
pub struct Health {
    pub agent: String,
    pub channels: Vec<String>,
    pub waiting: u32,
    pub troubles: Vec<String>,
}

/// One side's turn in a conversation.
#[derive(Serialize)]
pub struct Line {
    time: Timestamp,
    from: &'static str,
    text: String,
}

enum Tenant {
    /// It ends when the sender is dropped.
    Kept(Rc<Reception>, watch::Sender<()>, JoinHandle<()>),
    Failed(Agent, String, Instant),
}

impl Tenants {
    pub(super) fn new(home: &'static Home, store: &'static Store) -> Self {
        Self { home, store, all: Rc::default() }
    }

    pub fn names(&self) -> Vec<String> {
        self.all.borrow().keys().cloned().collect()
    }

    pub fn health(&self) -> Vec<Health> {
        self.all.borrow().values().map(Tenant::health).collect()
    }

    /// As its owner. Returns the key that the answer will have.
    pub fn tell(&self, name: &str, text: String) -> Result<String> {
        let key = terminal::new_key();
        terminal::hear(&*self.reception(name)?, key.clone(), text).map(|()| key)
    }

    /// Its posts, from the first that has found nobody at a terminal.
    pub fn watch(&self, name: &str) -> Result<mpsc::UnboundedReceiver<Sight>> {
        self.reception(name).map(|reception| reception.courier.terminal.watch(&reception))
    }

    /// Brings the agents into line with their folders. Returns why each that was tried could not start.
    pub(super) fn take_in(&self) -> Vec<anyhow::Error> {
        let (Self { home, store, .. }, mut tenants, mut errors) = (self, self.all.borrow_mut(), Vec::new());
        // An editor may move the file aside while it saves.
        tenants.retain(|name, _| home.settings.join("agents").join(name).exists());
        for name in super::names(home) {
            let (agent, known) = match tenants.get(&name) {
                None => (Agent { home, store, name: name.clone().leak() }, None),
                Some(Tenant::Failed(agent, reason, tried)) if tried.elapsed() > RETRY => {
                    (*agent, Some(reason.clone()))
                }
                _ => continue,
            };
            let tenant = match Keeper::open(agent) {
                Ok(keeper) => {
                    let (closer, closing) = watch::channel(());
                    Tenant::Kept(keeper.reception.clone(), closer, spawn_local(keeper.run(true, closing)))
                }
                Err(error) => {
                    let reason = Report::of(&error).summary();
                    if known.as_ref() != Some(&reason) {
                        agent.log(&format!("it cannot start: {reason}"));
                    }
                    errors.push(error);
                    Tenant::Failed(agent, reason, Instant::now())
                }
            };
            tenants.insert(name, tenant);
        }
        errors
    }

    /// Returns once all have ended.
    pub(super) async fn close(&self) {
        let ending = |tenant| if let Tenant::Kept(_, _, task) = tenant { Some(task) } else { None };
        let tasks: Vec<_> = self.all.take().into_values().filter_map(ending).collect();
        futures_util::future::join_all(tasks).await;
    }

    fn reception(&self, name: &str) -> Result<Rc<Reception>> {
        match self.all.borrow().get(name) {
            Some(Tenant::Kept(reception, ..)) => Ok(reception.clone()),
            Some(Tenant::Failed(_, reason, _)) => Err(anyhow!("{name} cannot start: {reason}")),
            None => Err(anyhow!("there is no agent named `{name}`")),
        }
    }
}

impl Tenant {
    fn health(&self) -> Health {
        let (agent, channels, troubles) = match self {
            Self::Kept(reception, closer, _) => {
                let troubles = reception.troubles.borrow();
                let troubles = troubles.iter().map(|(subject, text)| format!("{subject}: {text}"));
                let mut channels: Vec<_> =
                    reception.courier.channels.borrow().keys().map(|&name| name.to_owned()).collect();
                channels.sort();
                (
                    reception.agent,
                    channels,
                    troubles.chain(closer.is_closed().then(|| "it has ended".into())).collect(),
                )
            }
            Self::Failed(agent, reason, _) => (*agent, Vec::new(), vec![reason.clone()]),
        };
        let waiting = agent.mailbox().waiting().unwrap_or_default().iter().map(|(_, count)| count).sum();
        Health { agent: agent.name.into(), channels, waiting, troubles }
    }
}

/// The session that the terminal's chat is in, and the latest that was said there, oldest first.
pub fn conversation(store: &Store, agent: &str, most: u32) -> Result<(Option<String>, Vec<Line>)> {
    let thread = store.bookmark::<super::worker::Thread>(&super::mark(agent, "chat", TERMINAL))?;
    let Some(session) = thread.and_then(|thread| thread.session) else { return Ok((None, Vec::new())) };
    let said = Mailbox { store, agent }.said_in(Default::default(), &session, Window { skipped: 0, most })?;
    Ok((Some(session), said.into_iter().rev().map(Line::of).collect()))
}

impl Line {
    /// A first line in brackets tells the model who speaks. Only the owner's answer to a question has none.
    fn of(Saying { time, text, .. }: Saying) -> Self {
        let heads = [("[you]", "agent"), ("[owner", "owner"), ("[routine", "routine"), ("[note", "note")];
        match (heads.into_iter().find(|(head, _)| text.starts_with(head)), text.split_once('\n')) {
            (Some((_, from)), Some((_, rest))) => Self { time, from, text: rest.into() },
            _ => Self { time, from: "owner", text },
        }
    }
}
