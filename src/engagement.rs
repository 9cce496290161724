//! The built-in agent at work on a session: its turns, and the sandboxes that they run in. A new sandbox
//! starts from the last one's checkpoint, so resuming, accepting a plan and granting a skill are one thing.

use std::cell::OnceCell;
use std::time::Duration;

use anyhow::{Context, Result};
use store::{Event, Store};
use wire::conversation::{Instructions, Manner, Place, Search, Task};
use workspace::Project;

use crate::cli::{AgentFlags, SandboxFlags};
use crate::config::{Approval, Config, Dollars, Limits};
use crate::conversation::{Conversation, LinkLost, Mind, Stage, TurnEnd, answer_to, history};
use crate::ending::{Ending, bad_usage, status};
use crate::home::Home;
use crate::named::Named;
use crate::named::calls::Visit;
use crate::network::Wiring;
use crate::person::Person;
use crate::provisions::Provisions;
use crate::screen::{Live, footer};
use crate::session::{Blueprint, Purpose, Running, Session};
use crate::signals::{STOPPING, Signals};
use crate::skills::Skills;

pub struct Engagement<'a> {
    pub home: &'a Home,
    pub config: Config,
    pub flags: SandboxFlags,
    pub mind: Mind,
    pub person: Person,
    /// `None` until it has started.
    pub session: Option<String>,
    limits: Limits,
    cost: Option<Dollars>,
    json: bool,
}

impl<'a> Engagement<'a> {
    /// `model` counts unless the flags name one.
    pub fn new(
        home: &'a Home,
        agent: AgentFlags,
        flags: SandboxFlags,
        model: Option<String>,
        json: bool,
    ) -> Result<Self> {
        let config = home.config()?;
        let model = config.model(agent.model.or(model).as_deref(), &home.settings).map_err(bad_usage)?;
        let mut limits = config.limits;
        (limits.steps, limits.minutes) =
            (agent.max_steps.unwrap_or(limits.steps), agent.max_minutes.unwrap_or(limits.minutes));
        let mind = Mind::new(model, Default::default());
        Ok(Self {
            home,
            config,
            flags,
            mind,
            person: Person::default(),
            session: None,
            limits,
            cost: agent.max_cost,
            json,
        })
    }

    /// One turn, from the start of its sandbox to the end of its last. Returns the exit status.
    pub async fn carry_out(&mut self, mut message: Option<String>) -> Result<u8> {
        let store = OnceCell::new();
        loop {
            let Some((mut running, mut signals)) = self.start(&store, message.as_deref()).await? else {
                return Ok(status::INTERRUPTED);
            };
            let ended = tokio::select! {
                ended = self.take_turn(&running, message.take()) => ended,
                () = signals.stopping() => Ok(TurnEnd::Stopped(Ending::Interrupted)),
            };
            let ending = self.conclude(&mut running, ended).await;
            let goes_on = matches!(ending, Ending::Paused);
            let status = running.finish(ending, &mut signals, status::FAILED).await?;
            if !goes_on {
                return Ok(status);
            }
        }
    }

    /// A sandbox for the turn that `message` opens, or `None` if the user stopped it first. Only from its launch
    /// on are the signals caught.
    pub async fn start<'s>(
        &mut self,
        store: &'s OnceCell<Store>,
        message: Option<&str>,
    ) -> Result<Option<(Running<'s>, Signals)>>
    where
        'a: 's,
    {
        if let Some(name) = self.flags.within.clone() {
            return Box::pin(self.join(&name, store, message)).await.map(Some);
        }
        let mut blueprint = self.blueprint(self.awaits_plan_after(message))?;
        let equipment = {
            // A first use shows the progress of its downloads.
            let _room = footer::hide();
            blueprint.equip(Provisions { home: self.home, config: &self.config }).await?
        };
        let mut signals = Signals::catch(STOPPING)?;
        let session = self.open(store, &blueprint.project, message).await?;
        let purpose = Some(self.purpose()?);
        let started =
            Running::start(session, (blueprint, equipment), purpose, &mut signals, status::FAILED).await?;
        Ok(started.map(|running| (running, signals)))
    }

    async fn join<'s>(
        &mut self,
        name: &str,
        store: &'s OnceCell<Store>,
        message: Option<&str>,
    ) -> Result<(Running<'s>, Signals)>
    where
        'a: 's,
    {
        let (named, mut wiring) = self.lodging(name)?;
        let visit = Visit {
            is_attended: self.person.is_there(),
            allow: self.flags.grants.allow.clone(),
            ..Visit::default()
        };
        let visiting = named.visit(visit).await?;
        visiting.setting.check(&self.flags, name)?;
        self.cap(&mut wiring);
        let mut project = named.record()?.project();
        project.directory = std::env::current_dir()
            .ok()
            .filter(|here| here.starts_with(&project.root))
            .unwrap_or(project.root.clone());
        let (signals, session) = (Signals::catch(STOPPING)?, self.open(store, &project, message).await?);
        Ok((Running::join(session, &named, visiting, wiring, self.purpose()?)?, signals))
    }

    /// The named sandbox, and the gate for the model's requests.
    fn lodging(&self, name: &str) -> Result<(Named<'a>, Wiring)> {
        if self.awaits_plan() {
            let what = "a named sandbox cannot be kept read-only, as `approval = \"review\"` needs";
            return Err(bad_usage(diagnostic::problem(what, "leave out --in, or set `approval = \"auto\"`")));
        }
        let wiring = Wiring::new(
            self.home,
            &self.config,
            &self.home.data,
            &Default::default(),
            &Default::default(),
            false,
        );
        Ok((Named::open(self.home, name)?, wiring.map_err(bad_usage)?))
    }

    /// The session, new or taken over.
    async fn open<'s>(
        &mut self,
        store: &'s OnceCell<Store>,
        project: &Project,
        title: Option<&str>,
    ) -> Result<Session<'s>>
    where
        'a: 's,
    {
        let (store, screen) = (self.home.store_in(store)?, Live::new(self.json, false));
        let session = match &self.session {
            Some(id) => Session::claim(self.home, store, id)?.reopen(screen).await?,
            None => Session::create(self.home, store, project, title.unwrap_or_default(), screen)?,
        };
        self.session = Some(session.id().to_owned());
        Ok(session)
    }

    /// Fails as a start would, for flags or settings that are wrong.
    pub fn check(&self) -> Result<()> {
        match &self.flags.within {
            Some(name) => self.lodging(name).map(drop),
            None => self.blueprint(self.awaits_plan()).map(drop),
        }
    }

    fn cap(&self, wiring: &mut Wiring) {
        let cap = &mut wiring.caps.session.cost;
        *cap = self.cost.map_or(*cap, |Dollars(cost)| cost);
    }

    /// An answer may be what makes the workspace writable.
    pub fn awaits_plan_after(&self, message: Option<&str>) -> bool {
        let is_accepting =
            |events: Vec<Event>| events.iter().any(|event| matches!(event, Event::PlanAccepted));
        self.awaits_plan() && !message.and_then(|text| self.as_answer(text)).is_some_and(is_accepting)
    }

    fn awaits_plan(&self) -> bool {
        self.config.approval == Some(Approval::Review) && !self.mind.transcript.is_accepted
    }

    fn blueprint(&self, awaits_plan: bool) -> Result<Blueprint> {
        let mut blueprint = Blueprint::new(self.home, &self.config, &self.flags, true)?;
        self.cap(&mut blueprint.wiring);
        if awaits_plan {
            blueprint.forbid_changes().map_err(bad_usage)?;
        }
        Ok(blueprint)
    }

    fn purpose(&self) -> Result<Purpose> {
        Ok(Purpose { model: self.mind.model.name().to_owned(), flags: serde_json::to_value(&self.flags)? })
    }

    pub fn change_model(&mut self, name: &str, running: Option<&Running<'_>>) -> Result<()> {
        let model = self.config.model(Some(name), &self.home.settings).map_err(bad_usage)?;
        (self.mind.model, self.mind.window) = (model, None);
        let Some(running) = running else { return Ok(()) };
        let (Purpose { model, flags }, sandbox) =
            (self.purpose()?, running.setting()?.backend.name().to_owned());
        running.session.log(Event::Resumed { sandbox, model, flags }).map(drop)
    }

    /// Returns whether there was anything to summarise.
    pub async fn compact(&mut self, running: &Running<'_>) -> Result<bool> {
        let skills = Skills::read(self.home, &running.project.root);
        self.conversation(running, &skills)?.compact(true).await
    }

    /// Shows a turn's result, and says how its sandbox is to end.
    pub async fn conclude(&mut self, running: &mut Running<'_>, ended: Result<TurnEnd>) -> Ending {
        match ended {
            Ok(TurnEnd::Done(result)) => {
                running.session.screen().result(&result);
                Ending::Done
            }
            Ok(TurnEnd::Restart(grants)) => {
                self.flags.grants.add(grants);
                Ending::Paused
            }
            Ok(TurnEnd::Stopped(ending)) => ending,
            Err(error) if error.is::<LinkLost>() => {
                Ending::Failed(running.lost_guest(error).await, status::FAILED)
            }
            Err(error) => Ending::Failed(error, status::FAILED),
        }
    }

    /// Without a message, the agent carries on from where it was.
    pub async fn take_turn(&mut self, running: &Running<'_>, message: Option<String>) -> Result<TurnEnd> {
        let session = &running.session;
        self.mind.model.warm_up(&running.gate);
        if self.mind.model.is_recording() && self.mind.transcript.replies() == 0 {
            session.note("this is a recording: no model is asked, but every command really runs".into())?;
        }
        let lost = session.lost.take();
        if !lost.is_empty() {
            let text = format!(
                "[This is a new sandbox. What you changed in these ignored paths is gone: {}]",
                lost.join(", ")
            );
            session.log(Event::Nudge { text: text.clone() })?;
            self.mind.transcript.note(text);
        }
        if let Some(text) = message {
            self.mind.steps = 0;
            for event in self.as_answer(&text).unwrap_or_else(|| vec![Event::Message { text, steers: false }])
            {
                let opens_turn = matches!(event, Event::Message { .. });
                let sequence = session.log(event.clone())?;
                if opens_turn {
                    session.storage.mark(sequence)?;
                }
                history::replay(&mut self.mind.transcript, event);
            }
        }
        let skills = Skills::read(self.home, &running.project.root);
        skills.complaints.iter().try_for_each(|complaint| session.warn(complaint.clone()))?;
        let period = Duration::from_secs(self.config.agent.checkpoint_seconds.get().into());
        let saving = async {
            loop {
                tokio::time::sleep(period).await;
                // Files may change under it. The next one, or the session's last, makes up for that.
                let _ = running.save_point().await;
            }
        };
        let person = self.person.clone();
        tokio::select! {
            biased;
            ended = self.conversation(running, &skills)?.take_turn() => ended,
            failed = running.attend_questions(&person) => match failed? {},
            never = saving => never,
        }
    }

    fn conversation<'s>(
        &'s mut self,
        running: &'s Running<'s>,
        skills: &'s Skills,
    ) -> Result<Conversation<'s>> {
        let task = self.brief(running, skills)?;
        let (person, settings, grants) = (&self.person, &self.config.agent, &self.flags.grants);
        Ok(Conversation::new(
            Stage { running, person, skills, settings, grants },
            &mut self.mind,
            task,
            self.limits,
        ))
    }

    fn as_answer(&self, text: &str) -> Option<Vec<Event>> {
        answer_to(self.mind.transcript.unanswered()?, text, self.awaits_plan())
    }

    /// All that the agent is told.
    fn brief(&self, running: &Running<'_>, skills: &Skills) -> Result<Task> {
        let (setting, settings) = (running.setting()?, &self.config.agent);
        let place = Place {
            directory: setting.directory.display().to_string(),
            output: setting.output.display().to_string(),
            date: jiff::ZonedDateTime::now().date().to_string(),
            isolated: setting.backend.isolates(),
            has_image: setting.has_image,
            in_place: self.flags.in_place && !setting.backend.is_machine(),
            awaits_plan: self.awaits_plan(),
            is_repository: running.is_repository,
            has_network: setting.has_network,
            secrets: setting.secrets.into_iter().map(|(_, variable, rules)| (variable, rules)).collect(),
        };
        let placeholder = setting.search_placeholder;
        let pointers =
            running.pointers.clone().map(|text| Instructions { file: "steading.toml".into(), text });
        let search = self.config.search().filter(|_| place.has_network);
        let search = search
            .map(|search| search.url().map(|url| Search { engine: search.engine, url, placeholder }))
            .transpose()?;
        let mut tools = self.config.tools;
        tools.plan |= place.awaits_plan;
        Ok(Task {
            instructions: running.project.instructions().into_iter().chain(pointers).collect(),
            tools,
            place,
            search,
            skills: skills.catalog(),
            pinned: self.mind.transcript.pinned.keys().cloned().collect(),
            manner: Manner {
                forced_tool_use: settings.forced_tool_use,
                nudges: settings.nudges,
                failures_before_withdrawal: settings.failures_before_withdrawal,
                repeats_before_warning: settings.repeats_before_warning,
            },
            is_subagent: false,
        })
    }
}

/// For a session that is taken up again: its folder becomes the current one, and its flags count beneath `flags`.
pub fn recall<'a>(
    home: &'a Home,
    store: &Store,
    session: &store::Session,
    agent: AgentFlags,
    flags: SandboxFlags,
    json: bool,
) -> Result<Engagement<'a>> {
    let (model, earlier) = match store.latest(session, &["started", "resumed"])? {
        Some((_, Event::Resumed { model, flags, .. })) => (model, Some(flags)),
        Some((_, Event::Started { model: Some(model), flags, .. })) => (model, flags),
        _ => {
            return Err(bad_usage(diagnostic::problem(
                format!("session {} has no conversation", session.id),
                "only those of `run` and `chat` go on",
            )));
        }
    };
    let mut earlier: SandboxFlags = earlier.map(serde_json::from_value).transpose()?.unwrap_or_default();
    // A VM's `--in-place` works on a copy, which another back end must take over as one.
    earlier.in_place = history::is_in_place(store, session)? || earlier.in_place && flags.backend.is_none();
    if flags.in_place && !earlier.in_place {
        let what = format!("session {} works on a copy, so it cannot go on in place", session.id);
        return Err(bad_usage(diagnostic::problem(what, "`steading apply` brings its changes here")));
    }
    let within = session
        .within
        .as_ref()
        .map(|id| Named::with_id(home, id).context("the session's sandbox has been removed"))
        .transpose()?;
    earlier.within = within.map(|named| named.name);
    if flags.within.is_some() && flags.within != earlier.within {
        let what = format!("session {} cannot move to another sandbox", session.id);
        return Err(bad_usage(diagnostic::problem(what, "leave out --in")));
    }
    let mut engagement = Engagement::new(home, agent, flags.anchored()?.over(earlier), Some(model), json)?;
    let model = &engagement.mind.model;
    if model.is_recording() {
        model.skip(history::replies_of(model.name(), store, session)?);
    }
    std::env::set_current_dir(&session.folder)
        .with_context(|| format!("could not enter the session's folder, {}", session.folder))?;
    (engagement.mind.transcript, engagement.session) =
        (history::transcript(store, session)?.0, Some(session.id.clone()));
    Ok(engagement)
}
