//! What a session's sandboxes start from, whichever agent works in them.

use std::cell::OnceCell;

use anyhow::{Context, Result};
use diagnostic::problem;
use store::{Event, Store};
use workspace::Project;

use crate::cli::SandboxFlags;
use crate::config::{Config, Dollars};
use crate::conversation::history;
use crate::ending::{bad_usage, status};
use crate::home::Home;
use crate::named::Named;
use crate::named::calls::Visit;
use crate::network::Wiring;
use crate::provisions::Provisions;
use crate::screen::{Live, footer};
use crate::session::{Blueprint, Purpose, Running, Session, current_project};
use crate::signals::{STOPPING, Signals};

pub struct Booking<'a> {
    pub home: &'a Home,
    pub config: Config,
    pub flags: SandboxFlags,
    /// Where that is not the one around the current folder.
    pub project: Option<Project>,
    /// `None` until it has started.
    pub session: Option<String>,
    pub cost: Option<Dollars>,
    /// Its number in a race, and the name of the budget that the attempts share.
    pub attempt: Option<(usize, String)>,
    pub json: bool,
    pub evictions: u32,
}

impl<'a> Booking<'a> {
    pub fn new(home: &'a Home, flags: SandboxFlags, cost: Option<Dollars>, json: bool) -> Result<Self> {
        Ok(Self { flags, cost, json, ..Self::with(home, home.config()?) })
    }

    pub fn with(home: &'a Home, config: Config) -> Self {
        let (flags, project, session, cost, attempt) = Default::default();
        Self { home, config, flags, project, session, cost, attempt, json: true, evictions: 0 }
    }

    /// For a session that is taken up again: its flags count beneath the new ones. Returns the name of its model.
    pub fn recall(&mut self, store: &Store, session: &store::Session) -> Result<String> {
        let (model, earlier) = match store.latest(session, &["started", "resumed"])? {
            Some((_, Event::Resumed { model, flags, .. })) => (model, Some(flags)),
            Some((_, Event::Started { model: Some(model), flags, .. })) => (model, flags),
            _ => {
                let what = format!("session {} has no conversation", session.id);
                return Err(bad_usage(problem(what, "only those of `run`, `chat` and `loop` go on")));
            }
        };
        let flags = std::mem::take(&mut self.flags);
        let mut earlier: SandboxFlags = earlier.map(serde_json::from_value).transpose()?.unwrap_or_default();
        // A VM's `--in-place` works on a copy, which another back end must take over as one.
        earlier.in_place =
            history::is_in_place(store, session)? || earlier.in_place && flags.backend.is_none();
        if flags.in_place && !earlier.in_place {
            let what = format!("session {} works on a copy, so it cannot go on in place", session.id);
            return Err(bad_usage(problem(what, "`steading apply` brings its changes here")));
        }
        if let Some(agent) = crate::resident::agent_of(session) {
            let hint = format!("`steading chat --agent {agent}` talks to it");
            return Err(bad_usage(problem(format!("session {} is a resident agent's", session.id), hint)));
        }
        let around =
            |id: &String| Named::with_id(self.home, id).context("the session's sandbox has been removed");
        earlier.within = session.within.as_ref().map(around).transpose()?.map(|named| named.name);
        if flags.within.is_some() && flags.within != earlier.within {
            let what = format!("session {} cannot move to another sandbox", session.id);
            return Err(bad_usage(problem(what, "leave out --in")));
        }
        (self.flags, self.session) = (flags.anchored()?.over(earlier), Some(session.id.clone()));
        Ok(model)
    }

    /// Fails as a start would, for flags or settings that are wrong.
    pub fn check(&self, is_read_only: bool) -> Result<()> {
        match &self.flags.within {
            Some(name) => self.lodging(name, is_read_only).map(drop),
            None => self.blueprint(is_read_only).map(drop),
        }
    }

    /// Gets what a first use lacks, where its progress can be seen.
    pub async fn equip(&self) -> Result<()> {
        if self.flags.within.is_some() {
            return Ok(());
        }
        self.blueprint(false)?.equip(Provisions { home: self.home, config: &self.config }).await.map(drop)
    }

    /// A sandbox, or `None` if the user stopped it first. Only from its launch on are the signals caught.
    pub async fn start<'s>(
        &mut self,
        store: &'s OnceCell<Store>,
        title: Option<&str>,
        model: &str,
        is_read_only: bool,
    ) -> Result<Option<(Running<'s>, Signals)>>
    where
        'a: 's,
    {
        let purpose = self.purpose(model)?;
        if let Some(name) = self.flags.within.clone() {
            return Box::pin(self.join(&name, store, title, purpose, is_read_only)).await.map(Some);
        }
        let mut blueprint = self.blueprint(is_read_only)?;
        let equipment = {
            // A first use shows the progress of its downloads.
            let _room = footer::hide();
            blueprint.equip(Provisions { home: self.home, config: &self.config }).await?
        };
        let mut signals = Signals::catch(STOPPING)?;
        let session = self.open(self.home.store_in(store)?, &blueprint.project, title).await?;
        let started =
            Running::start(session, (blueprint, equipment), Some(purpose), &mut signals, status::FAILED);
        Ok(started.await?.map(|running| (running, signals)))
    }

    pub fn purpose(&self, model: &str) -> Result<Purpose> {
        Ok(Purpose { model: model.to_owned(), flags: serde_json::to_value(&self.flags)? })
    }

    async fn join<'s>(
        &mut self,
        name: &str,
        store: &'s OnceCell<Store>,
        title: Option<&str>,
        purpose: Purpose,
        is_read_only: bool,
    ) -> Result<(Running<'s>, Signals)>
    where
        'a: 's,
    {
        let (named, wiring) = self.lodging(name, is_read_only)?;
        let visit = Visit {
            is_attended: wiring.has_person,
            allow: self.flags.grants.allow.clone(),
            ..Visit::default()
        };
        let visiting = named.visit(visit).await?;
        visiting.setting.check(&self.flags, name)?;
        let mut project = named.record()?.project();
        let here = std::env::current_dir().ok().filter(|here| here.starts_with(&project.root));
        project.directory = here.unwrap_or(project.root.clone());
        let (signals, session) =
            (Signals::catch(STOPPING)?, self.open(self.home.store_in(store)?, &project, title).await?);
        Ok((Running::join(session, &named, visiting, wiring, purpose)?, signals))
    }

    /// The named sandbox, and the gate for the model's requests.
    fn lodging(&self, name: &str, is_read_only: bool) -> Result<(Named<'a>, Wiring)> {
        if is_read_only {
            let what = "a named sandbox cannot be kept read-only, as `approval = \"review\"` needs";
            return Err(bad_usage(problem(what, "leave out --in, or set `approval = \"auto\"`")));
        }
        let mut wiring = Wiring::for_model(self.home, &self.config)?;
        self.adjust(&mut wiring);
        Ok((Named::open(self.home, name)?, wiring))
    }

    /// The session, new or taken over.
    pub async fn open<'s>(
        &mut self,
        store: &'s Store,
        project: &Project,
        title: Option<&str>,
    ) -> Result<Session<'s>>
    where
        'a: 's,
    {
        let screen = match self.attempt {
            Some((number, _)) => Live::among_others(self.json, number),
            None => Live::new(self.json, false),
        };
        let session = match &self.session {
            Some(id) => Session::claim(self.home, store, id)?.reopen(screen).await?,
            None => Session::create(self.home, store, project, title.unwrap_or_default(), screen)?,
        };
        self.session = Some(session.id().to_owned());
        Ok(session)
    }

    fn blueprint(&self, is_read_only: bool) -> Result<Blueprint> {
        let project = self.project.clone().map_or_else(|| current_project(self.home), Ok)?;
        let mut blueprint = Blueprint::of(self.home, &self.config, project, &self.flags, true, &[])?;
        self.adjust(&mut blueprint.wiring);
        if is_read_only {
            blueprint.forbid_changes().map_err(bad_usage)?;
        }
        Ok(blueprint)
    }

    pub fn adjust(&self, wiring: &mut Wiring) {
        wiring.cap(self.cost);
        wiring.budget = self.attempt.as_ref().map(|(_, budget)| budget.clone());
        // One terminal cannot take the questions of several at once.
        wiring.has_person &= self.attempt.is_none();
    }
}
