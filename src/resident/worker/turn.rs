//! A letter's turn: at home in its class's sandbox, or on a project in one of its own.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Instant;

use anyhow::Result;
use store::{Event, Store, Work};
use tokio::sync::mpsc;
use workspace::Project;

use super::talk::{Postponed, Talk};
use super::{briefing, room};
use crate::booking::Booking;
use crate::cli::AgentFlags;
use crate::conversation::TurnEnd;
use crate::ending::{Ending, status};
use crate::engagement::Engagement;
use crate::named::calls::Visiting;
use crate::network::Wiring;
use crate::person::Person;
use crate::resident::mail::{Act, Kind, Letter, Post};
use crate::resident::{LODGING, settings};
use crate::session::{Lookup, Running};
use crate::signals::Signals;

const RESTARTED: &str =
    "[Steading was restarted during this turn. Go on. No final answer of yours has been sent.]";

impl Talk {
    pub(super) fn session(&self) -> Result<Option<store::Session>> {
        let lookup = Lookup { home: self.worker.agent.home, store: self.worker.agent.store };
        self.thread.borrow().session.as_deref().map(|id| lookup.named(id)).transpose()
    }

    pub(super) fn engage(self: &Rc<Self>) -> Result<Engagement<'static>> {
        let (agent, thread) = (self.worker.agent, self.thread.borrow().clone());
        let mut booking = Booking::with(agent.home, settings::config_in_force(agent)?);
        if self.letter.borrow().kind != Kind::Message {
            booking.config.tools.ask = false;
            booking.config.approval.take_if(|_| thread.project.is_none());
        }
        booking.config.plugin_share = self.class.plugin_share(agent.name, &self.settings);
        booking.project =
            thread.project.map(|folder| Project::around(folder, &agent.home.of_user())).transpose()?;
        (booking.session, booking.flags.grants.secrets) = (thread.session, self.settings.secrets.clone());
        let mut engagement = Engagement::of(
            booking,
            AgentFlags { model: thread.model, max_steps: None, max_cost: None, max_minutes: None },
        )?;
        engagement.person = Person::Remote(self.clone());
        self.session()?
            .iter()
            .try_for_each(|session| engagement.remember(agent.store, session))
            .map(|()| engagement)
    }

    /// `given` is said as it is, in place of the letter, and has that key.
    pub(super) async fn take_turn(self: &Rc<Self>, given: Option<(String, String)>) -> Result<Post> {
        let (mut engagement, store) = (self.engage()?, OnceCell::new());
        let is_resumed = self.has_begun()?;
        let (text, key) = given.unwrap_or_else(|| {
            let letter = self.letter.borrow();
            if letter.kind != Kind::Message {
                engagement.mind.transcript.close_open_calls();
            }
            // Nobody else's can be taken for a yes.
            let is_answer = self.is_from_owner()
                && letter.files.is_empty()
                && engagement.as_answer(&letter.text).is_some();
            (
                if is_answer { letter.text.clone() } else { briefing::message(&letter, &self.settings) },
                self.key.clone(),
            )
        });
        let mut message = (!is_resumed).then_some(text);
        loop {
            let running = self.start(&mut engagement, &store, message.as_deref()).await?;
            let working = async {
                match message.take() {
                    Some(text) => self.hear(&mut engagement, &running, text, &key)?,
                    None if is_resumed => {
                        running.session.log(Event::Nudge { text: RESTARTED.into() })?;
                        engagement.mind.transcript.note(RESTARTED.into());
                    }
                    None => {}
                }
                engagement.take_turn(&running, None).await
            };
            let ended = self.unless_stopped(working).await;
            let post = match &ended {
                Ok(TurnEnd::Done(text)) => Post { act: Act::Reply, ..Post::of(text.trim()) },
                Ok(TurnEnd::Stopped(Ending::NeedsPerson)) => question(&engagement, &running)?,
                Ok(TurnEnd::Stopped(Ending::Limit(reason))) => {
                    Post::failure(format!("I have stopped: {reason}."))
                }
                _ => Post::default(),
            };
            let goes_on = matches!(ended, Ok(TurnEnd::Restart(_)));
            self.finish(&mut engagement, running, ended).await?;
            if !goes_on {
                return self.offer_changes(post);
            }
        }
    }

    /// Returns whether there was anything to summarise.
    pub(super) async fn summarise(self: &Rc<Self>) -> Result<bool> {
        let (mut engagement, store, mut has_summarised) = (self.engage()?, OnceCell::new(), false);
        let running = self.start(&mut engagement, &store, None).await?;
        let working = async {
            has_summarised = engagement.compact(&running).await?;
            Ok(TurnEnd::Done(String::new()))
        };
        let ended = self.unless_stopped(working).await;
        self.finish(&mut engagement, running, ended).await.map(|()| has_summarised)
    }

    /// Whether the letter's text is in the log already.
    pub(super) fn has_begun(&self) -> Result<bool> {
        let Some(session) = self.session()? else { return Ok(false) };
        let latest = self
            .worker
            .agent
            .store
            .latest(&session, &["message", "answer"])?
            .map_or(0, |(sequence, _)| sequence);
        Ok(self
            .letter
            .borrow()
            .begun
            .as_ref()
            .is_some_and(|(id, before)| *id == session.id && latest > *before))
    }

    fn hear(
        &self,
        engagement: &mut Engagement<'_>,
        running: &Running<'_>,
        text: String,
        key: &str,
    ) -> Result<()> {
        let (session, mailbox) = (&running.session, self.worker.agent.mailbox());
        for (key, note) in &self.notes {
            let text = briefing::message(note, &self.settings);
            let sequence = session.log(Event::Message { text: text.clone(), steers: true })?;
            self.remember(&text, Some((sequence, key)))
                .and_then(|()| mailbox.revise_letter::<Letter>(key, None))?;
            engagement.mind.transcript.say(text);
        }
        let before = session
            .store
            .latest(&session.summary, &["message", "answer"])?
            .map_or(0, |(sequence, _)| sequence);
        self.revise(|letter| letter.begun = Some((session.id().into(), before)))?;
        self.remember(&text, Some((engagement.hear(running, text.clone())?, key)))
    }

    async fn start<'s>(
        &self,
        engagement: &mut Engagement<'static>,
        store: &'s OnceCell<Store>,
        message: Option<&str>,
    ) -> Result<Running<'s>> {
        let agent = self.worker.agent;
        let running = if self.is_at_home() {
            let room = self
                .worker
                .rooms
                .enter(self.worker, &self.settings, &self.class, engagement.awaits_plan_after(message))
                .await?;
            room.owner_is_in.replace(self.owner_s_chat());
            room.sync(true).await?;
            let (booking, project) = (&mut engagement.booking, room::project(agent));
            let (mut wiring, purpose) = (
                Wiring::for_model(agent.home, &booking.config)?,
                booking.purpose(engagement.mind.model.name())?,
            );
            booking.flags.grants = room.grants.clone();
            let session = booking
                .open(agent.store, &project, Some(&format!("{} in {}", agent.name, self.chat)))
                .await?;
            // A chat's session can last for months.
            wiring.budget = Some(format!("{} {}", session.id(), jiff::ZonedDateTime::now().date()));
            let (sandbox, setting) =
                (sandbox::Sandbox::elsewhere(room.sandbox.link.clone()), room.setting.clone());
            let plugins = room.plugins.clone();
            self.room.replace(Some(room));
            let visiting = Visiting { sandbox, setting, notices: mpsc::channel(1).1 };
            let mut running = Running::visit(
                session,
                (&format!("{LODGING}{}", agent.name), project),
                visiting,
                wiring,
                purpose,
            )?;
            running.lent_plugins = Some(plugins);
            running
        } else {
            engagement.start(store, message).await?.ok_or(Postponed)?.0
        };
        self.change_thread(|thread| thread.session = Some(running.session.id().into())).map(|()| running)
    }

    async fn unless_stopped(&self, work: impl Future<Output = Result<TurnEnd>>) -> Result<TurnEnd> {
        let mut is_closing = self.worker.is_closing.subscribe();
        tokio::select! {
            biased;
            _ = is_closing.wait_for(|is| *is) => Ok(TurnEnd::Stopped(Ending::Paused)),
            ended = work => ended,
            () = self.stop.notified() => Ok(TurnEnd::Stopped(Ending::Interrupted)),
        }
    }

    async fn finish(
        &self,
        engagement: &mut Engagement<'_>,
        mut running: Running<'_>,
        ended: Result<TurnEnd>,
    ) -> Result<()> {
        let (is_postponed, saved) =
            (matches!(ended, Ok(TurnEnd::Stopped(Ending::Paused))), self.write_back().await);
        self.room.take().inspect(|room| room.used.set(Instant::now()));
        let ending = engagement.conclude(&mut running, ended).await;
        let finished = running.finish(ending, &mut Signals::catch(&[])?, status::FAILED).await;
        if is_postponed { Err(Postponed.into()) } else { finished.and(saved).map(drop) }
    }

    fn offer_changes(&self, mut post: Post) -> Result<Post> {
        let Some(session) =
            self.session()?.filter(|session| session.work == Work::Unapplied && post.buttons.is_empty())
        else {
            return Ok(post);
        };
        post.text += &format!("\n\n{}", self.describe_changes(&session)?);
        Ok(Post {
            buttons: vec![
                ("Apply".into(), format!("/apply {}", self.version(&session, "checkpoint")?)),
                ("Diff".into(), "/diff".into()),
            ],
            ..post
        })
    }

    /// Names the latest event of a kind, so that a button means what was shown beside it.
    pub(super) fn version(&self, session: &store::Session, kind: &str) -> Result<String> {
        version(self.worker.agent.store, session, kind)
    }
}

fn version(store: &Store, session: &store::Session, kind: &str) -> Result<String> {
    Ok(format!("{}.{}", session.id, store.latest(session, &[kind])?.map_or(0, |(sequence, _)| sequence)))
}

fn question(engagement: &Engagement<'_>, Running { session, .. }: &Running<'_>) -> Result<Post> {
    let transcript = &engagement.mind.transcript;
    if let Some(plan) =
        transcript.plan.as_ref().filter(|_| transcript.unanswered().is_some_and(|call| call.name == "plan"))
    {
        let buttons = vec![(
            "Accept".into(),
            format!("/accept {}", version(session.store, &session.summary, "question")?),
        )];
        return Ok(Post {
            act: Act::Reply,
            buttons,
            ..Post::of(format!("{plan}\n\nMy owner can accept this plan, or say what to change."))
        });
    }
    Ok(match session.store.latest(&session.summary, &["question"])? {
        Some((_, Event::Question { text })) => Post { act: Act::Reply, ..Post::of(text) },
        _ => Post::default(),
    })
}
