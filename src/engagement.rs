//! The built-in agent at work on a session: its turns, and the sandboxes that they run in. A new sandbox
//! starts from the last one's checkpoint, so resuming, accepting a plan and granting a skill are one thing.

use std::cell::OnceCell;

use anyhow::Result;
use store::{Event, Store};
use wire::conversation::{Instructions, Manner, Place, Search, Task};

use crate::booking::Booking;
use crate::cli::{AgentFlags, SandboxFlags};
use crate::config::{Approval, Limits};
use crate::conversation::{Conversation, LinkLost, Mind, Stage, TurnEnd, answer_to, history};
use crate::ending::{Ending, bad_usage, status};
use crate::home::Home;
use crate::hooks::Moment;
use crate::person::Person;
use crate::resident::Talk;
use crate::session::{Extensions, Purpose, Running};
use crate::signals::Signals;
use crate::skills::Skills;

const SET_BACK: &str = "[The sandbox was lost. The files are as they were at its last checkpoint, so check what is missing of your latest work.]";

pub struct Engagement<'a> {
    pub booking: Booking<'a>,
    pub mind: Mind,
    pub person: Person,
    pub limits: Limits,
}

impl<'a> Engagement<'a> {
    pub fn new(home: &'a Home, agent: AgentFlags, flags: SandboxFlags, json: bool) -> Result<Self> {
        Self::of(Booking::new(home, flags, agent.max_cost, json)?, agent)
    }

    pub fn of(booking: Booking<'a>, agent: AgentFlags) -> Result<Self> {
        let model =
            booking.config.model(agent.model.as_deref(), &booking.home.settings).map_err(bad_usage)?;
        let mut limits = booking.config.limits;
        (limits.steps, limits.minutes) =
            (agent.max_steps.unwrap_or(limits.steps), agent.max_minutes.unwrap_or(limits.minutes));
        Ok(Self { booking, mind: Mind::new(model, Default::default()), person: Person::default(), limits })
    }

    pub fn remember(&mut self, store: &Store, session: &store::Session) -> Result<()> {
        let model = &self.mind.model;
        if model.is_recording() {
            model.skip(history::replies_of(model.name(), store, session)?);
        }
        history::transcript(self.booking.home, store, session)
            .map(|transcript| self.mind.transcript = transcript)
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

    /// A sandbox for the turn that `message` opens, or `None` if the user stopped it first.
    pub async fn start<'s>(
        &mut self,
        store: &'s OnceCell<Store>,
        message: Option<&str>,
    ) -> Result<Option<(Running<'s>, Signals)>>
    where
        'a: 's,
    {
        let is_read_only = if self.booking.flags.within.is_some() {
            self.awaits_plan()
        } else {
            self.awaits_plan_after(message)
        };
        self.booking.start(store, message, self.mind.model.name(), is_read_only).await
    }

    /// Fails as a start would, for flags or settings that are wrong.
    pub fn check(&self) -> Result<()> {
        self.booking.check(self.awaits_plan())
    }

    /// An answer may be what makes the workspace writable.
    pub fn awaits_plan_after(&self, message: Option<&str>) -> bool {
        let is_accepting =
            |events: Vec<Event>| events.iter().any(|event| matches!(event, Event::PlanAccepted));
        self.awaits_plan() && !message.and_then(|text| self.as_answer(text)).is_some_and(is_accepting)
    }

    pub fn awaits_plan(&self) -> bool {
        self.booking.config.approval == Some(Approval::Review) && !self.mind.transcript.is_accepted
    }

    pub fn change_model(&mut self, name: &str, running: Option<&Running<'_>>) -> Result<()> {
        let model = self.booking.config.model(Some(name), &self.booking.home.settings).map_err(bad_usage)?;
        (self.mind.model, self.mind.window) = (model, None);
        let Some(running) = running else { return Ok(()) };
        let (Purpose { model, flags }, sandbox) =
            (self.booking.purpose(self.mind.model.name())?, running.setting()?.backend.name().to_owned());
        running.session.log(Event::Resumed { sandbox, model, flags }).map(drop)
    }

    /// Returns whether there was anything to summarise.
    pub async fn compact(&mut self, running: &Running<'_>) -> Result<bool> {
        let (skills, extensions) = (self.skills(running), running.extensions(&self.booking.config).await?);
        self.conversation(running, &skills, extensions)?.compact(true).await
    }

    /// Shows a turn's result, and says how its sandbox is to end.
    pub async fn conclude(&mut self, running: &mut Running<'_>, ended: Result<TurnEnd>) -> Ending {
        match ended {
            Ok(TurnEnd::Done(result)) => {
                running.session.screen().result(&result);
                Ending::Done
            }
            Ok(TurnEnd::Restart(grants)) => {
                self.booking.flags.grants.add(grants);
                Ending::Paused
            }
            Ok(TurnEnd::Stopped(ending)) => ending,
            Err(error) if error.is::<LinkLost>() => {
                running.after_loss(error, &mut self.booking.evictions).await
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
        if session.is_set_back() {
            session.log(Event::Nudge { text: SET_BACK.into() })?;
            self.mind.transcript.note(SET_BACK.into());
        }
        message.map(|text| self.hear(running, text)).transpose()?;
        let skills = self.skills(running);
        skills.complaints.iter().try_for_each(|complaint| session.warn(complaint.clone()))?;
        let (person, period) = (self.person.clone(), self.booking.config.agent.checkpoint_period());
        let working = async {
            let extensions = running.extensions(&self.booking.config).await?;
            self.conversation(running, &skills, extensions)?.take_turn().await
        };
        tokio::select! {
            biased;
            ended = working => ended,
            failed = running.attend_questions(&person) => match failed? {},
            never = running.keep_saving(period) => match never {},
        }
    }

    /// Records a message, or the answer that it is. Returns the number of the event with its text.
    pub fn hear(&mut self, running: &Running<'_>, text: String) -> Result<i64> {
        let (session, mut first) = (&running.session, None);
        self.mind.steps = 0;
        for event in self.as_answer(&text).unwrap_or_else(|| vec![Event::Message { text, steers: false }]) {
            let sequence = *first.get_or_insert(session.log(event.clone())?);
            if matches!(event, Event::Message { .. }) && running.has_save_points() {
                session.storage.mark(sequence)?;
            }
            history::replay(&mut self.mind.transcript, event);
        }
        Ok(first.unwrap_or_default())
    }

    fn skills(&self, running: &Running<'_>) -> Skills {
        self.person
            .at_home()
            .map_or_else(|| Skills::read(self.booking.home, &running.project.root), Talk::skills)
    }

    fn conversation<'s>(
        &'s mut self,
        running: &'s Running<'s>,
        skills: &'s Skills,
        extensions: &'s Extensions,
    ) -> Result<Conversation<'s>> {
        let task = self.brief(running, skills, extensions)?;
        let (person, settings, grants) =
            (&self.person, &self.booking.config.agent, &self.booking.flags.grants);
        Ok(Conversation::new(
            Stage { running, person, skills, extensions, settings, grants },
            &mut self.mind,
            task,
            self.limits,
        ))
    }

    pub fn as_answer(&self, text: &str) -> Option<Vec<Event>> {
        answer_to(self.mind.transcript.unanswered()?, text, self.awaits_plan())
    }

    /// All that the agent is told.
    fn brief(&self, running: &Running<'_>, skills: &Skills, extensions: &Extensions) -> Result<Task> {
        let (setting, settings) = (running.setting()?, &self.booking.config.agent);
        let place = Place {
            directory: setting.directory.display().to_string(),
            output: setting.output.display().to_string(),
            date: jiff::ZonedDateTime::now().date().to_string(),
            isolated: setting.backend.isolates(),
            has_image: setting.has_image,
            in_place: self.booking.flags.in_place && !setting.backend.is_machine(),
            awaits_plan: self.awaits_plan(),
            is_repository: running.is_repository,
            has_network: setting.has_network,
            secrets: setting.secrets.into_iter().map(|(_, variable, rules)| (variable, rules)).collect(),
        };
        let placeholder = setting.search_placeholder;
        let pointers =
            running.pointers.clone().map(|text| Instructions { file: "steading.toml".into(), text });
        let search = self.booking.config.search().filter(|_| place.has_network);
        let search = search
            .map(|search| search.url().map(|url| Search { engine: search.engine, url, placeholder }))
            .transpose()?;
        let mut tools = self.booking.config.tools;
        tools.plan |= place.awaits_plan;
        // Nothing says which of their tools only read.
        tools.plugins &= !place.awaits_plan;
        let residence = self.person.at_home().map(Talk::residence).transpose()?;
        let instructions = residence.is_none().then(|| running.project.instructions());
        Ok(Task {
            instructions: instructions.into_iter().flatten().chain(pointers).collect(),
            residence,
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
            has_hooks: extensions.hooks.has(Moment::BeforeTool),
        })
    }
}

/// For a session that is taken up again.
pub fn recall<'a>(
    home: &'a Home,
    store: &Store,
    session: &store::Session,
    mut agent: AgentFlags,
    flags: SandboxFlags,
    json: bool,
) -> Result<Engagement<'a>> {
    let mut booking = Booking::new(home, flags, agent.max_cost, json)?;
    agent.model.get_or_insert(booking.recall(store, session)?);
    let mut engagement = Engagement::of(booking, agent)?;
    crate::session::enter(&session.folder)?;
    engagement.remember(store, session).map(|()| engagement)
}
