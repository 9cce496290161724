//! Which code answers which request.

use std::sync::Arc;

use anyhow::Context;
use diagnostic::problem;
use http::{Method, Request};
use hyper::body::Incoming;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::guard::Guard;
use super::query::{self, Query};
use super::reply::{self, Failure, Reply, Response};
use super::{assets, changes, metrics, questions, sessions, spending, talk};
use crate::commands::{ls, receipt};
use crate::home::Home;
use crate::resident::{self, Health, Tenants};
use crate::session::Lookup;

/// Threads that have the log open. Further requests wait.
const READERS: usize = 4;
/// The same for `diff` and `apply`.
const COMMANDS: usize = 4;

pub struct Site {
    pub guard: Guard,
    home: &'static Home,
    tenants: Tenants,
    readers: Arc<Semaphore>,
    commands: Semaphore,
}

type Work = Box<dyn FnOnce(&Lookup<'_>) -> Reply + Send>;

impl Site {
    pub fn new(home: &'static Home, guard: Guard, tenants: Tenants) -> Self {
        Self {
            guard,
            home,
            tenants,
            readers: Arc::new(Semaphore::new(READERS)),
            commands: Semaphore::new(COMMANDS),
        }
    }

    pub async fn answer(&self, request: Request<Incoming>) -> Response {
        self.route(request).await.unwrap_or_else(Failure::into_response)
    }

    async fn route(&self, request: Request<Incoming>) -> Reply {
        let (head, body) = request.into_parts();
        self.guard.check_source(&head)?;
        let (path, query) = (head.uri.path(), Query::of(&head.uri));
        let admitted = self.guard.check_token(&head, &query);
        let method = if head.method == Method::HEAD { "GET" } else { head.method.as_str() };
        if let Some(asset) = assets::find(path).filter(|_| method == "GET") {
            // They hold no data. Without the token in its address, the page uses the one that it has kept.
            return Ok(match admitted {
                Err(refusal) if path == "/" => refusal.mark(asset),
                _ => asset,
            });
        }
        admitted?;
        match (method, &segments(path)[..]) {
            ("GET", ["api", "sessions", id, "diff"]) => self.command(id, changes::Action::Diff).await,
            ("POST", ["api", "sessions", id, "apply"]) => {
                self.command(id, changes::Action::Apply(query::json(body).await?)).await
            }
            ("POST", ["api", "sessions", id, "undo"]) => self.command(id, changes::Action::Undo).await,
            ("GET", ["api", "agents", name, "posts"]) if head.method == Method::GET => {
                talk::listen(&self.tenants, name)
            }
            ("POST", ["api", "agents", name, "messages"]) => {
                talk::tell(&self.tenants, name, query::json(body).await?)
            }
            ("POST", ["api", "questions", number]) => {
                let (number, answer) = (number.to_string(), query::json(body).await?);
                self.with_log(Box::new(move |lookup| questions::answer(lookup, &number, answer))).await
            }
            ("GET", _) => {
                let (path, agents) = (path.to_owned(), self.tenants.health());
                self.with_log(Box::new(move |lookup| read(lookup, &path, &query, &agents))).await
            }
            _ => Err(unknown(method, path)),
        }
    }

    async fn with_log(&self, work: Work) -> Reply {
        let (home, turn) = (self.home, self.readers.clone().acquire_owned().await);
        let reading = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work(&Lookup { home, store: &home.store()? })
        });
        reading.await.context("could not read the log")?
    }

    async fn command(&self, name: &str, action: changes::Action) -> Reply {
        let _turn = self.commands.acquire().await;
        changes::run(self.home, name, action).await
    }
}

fn segments(path: &str) -> Vec<&str> {
    path.split('/').skip(1).collect()
}

fn unknown(method: &str, path: &str) -> Failure {
    Failure::absent(problem(format!("there is no {method} {path}"), "docs/web.md describes the API"))
}

/// On a thread that may block.
fn read(lookup: &Lookup<'_>, path: &str, query: &Query, agents: &[Health]) -> Reply {
    let Lookup { home, store } = lookup;
    let sandboxes = || Handle::current().block_on(ls::sandboxes::all(home, store));
    let find = |name| sessions::find(lookup, name);
    match segments(path)[..] {
        ["metrics"] => Ok(reply::whole(metrics::MEDIA_TYPE, metrics::gather(lookup, agents, &sandboxes()?)?)),
        ["api", "sandboxes"] => reply::json(&sandboxes()?),
        ["api", "agents"] => spending::of_agents(store, agents),
        ["api", "agents", name, "messages"] => {
            talk::check_exists(agents.iter().map(|health| &health.agent), name)?;
            let (session, messages) = resident::conversation(store, name, query.limit()?)?;
            reply::json(&json!({ "session": session, "messages": messages }))
        }
        ["api", "questions"] => questions::list(lookup),
        ["api", "spending"] => spending::by_day(store, query),
        ["api", "races"] => sessions::races(lookup, query),
        ["api", "sessions"] => sessions::list(lookup, query),
        ["api", "sessions", id] => sessions::one(lookup, find(id)?),
        ["api", "sessions", id, "events"] => sessions::events(store, &find(id)?, query),
        ["api", "sessions", id, "events", number] => sessions::event(store, &find(id)?, number),
        ["api", "sessions", id, "requests"] => sessions::requests(store, &find(id)?, query),
        ["api", "sessions", id, "receipt"] => reply::json(&receipt::gather(home, store, &find(id)?, true)?),
        _ => Err(unknown("GET", path)),
    }
}
