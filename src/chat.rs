//! `steading chat`. A sandbox starts with the first message and stays between turns, so what the agent has
//! installed or left running is still there. It ends for whatever needs the session at rest.

pub mod commands;
mod composer;
pub mod console;
mod sessions;

use std::cell::OnceCell;
use std::rc::Rc;

use anyhow::{Context, Result};
use store::{Store, Work};

use self::commands::Command;
use self::console::Console;
use crate::cli::{self, AgentFlags, SandboxFlags};
use crate::commands::{apply, diff, rewind};
use crate::conversation::{LinkLost, history};
use crate::ending::{Ending, bad_usage, status, unmarked};
use crate::engagement::{self, Engagement};
use crate::home::Home;
use crate::person::{Desk, Input, Person};
use crate::screen::transcript::changed;
use crate::screen::{self, DIM, PLAIN, Page, footer};
use crate::session::{Lookup, Running};
use crate::signals::{STOPPING, Signals};
use crate::terminal;

struct Chat<'a> {
    home: &'a Home,
    store: &'a OnceCell<Store>,
    lookup: Lookup<'a>,
    desk: Rc<Desk>,
    /// As on the command line. They count for every session that the chat goes to.
    flags: (AgentFlags, SandboxFlags),
    json: bool,
    engagement: Engagement<'a>,
    running: Option<Running<'a>>,
}

pub async fn run(home: &Home, flags: cli::Chat, json: bool) -> Result<u8> {
    if let Some(name) = &flags.resident {
        return Box::pin(crate::resident::chat(name, flags.message, json)).await;
    }
    let store = OnceCell::new();
    let lookup = Lookup { home, store: home.store_in(&store)? };
    let is_scripted = json || !terminal::has_person() || !screen::is_capable(std::io::stderr());
    let (desk, sandbox) = (Rc::new(Desk::new(is_scripted)), flags.sandbox.anchored()?);
    let earlier = (flags.is_continued || flags.session.is_some())
        .then(|| lookup.conversation(flags.session.as_deref()));
    let (first, flags) = (flags.message.as_deref().and_then(Input::of), (flags.agent, sandbox));
    let earlier = earlier.transpose()?;
    let engagement = engage(&lookup, earlier.as_ref(), &flags, &desk, json)?;
    // Bad flags are told now, and not after a message has been typed.
    engagement.check()?;

    let mut signals = Signals::catch(STOPPING)?;
    let mut console = (!is_scripted)
        .then(|| {
            anyhow::Ok(Console::open(
                &desk,
                <Command as clap::CommandFactory>::command(),
                sessions::history(&lookup)?,
            )?)
        })
        .transpose()?;
    let mut chat =
        Chat { home, store: &store, lookup, desk: desk.clone(), flags, json, engagement, running: None };
    chat.introduce()?;
    first.into_iter().for_each(|input| desk.send(input, 0));
    let listening = async {
        match &mut console {
            Some(console) => console.attend().await,
            None => console::read_script(&desk).await,
        }
    };
    let mut conversing = Box::pin(chat.converse());
    let ended = tokio::select! {
        biased;
        () = signals.stopping() => {
            desk.hang_up();
            (&mut conversing).await.map(|_| status::INTERRUPTED)
        }
        failed = listening => failed.map(|never| match never {}),
        ended = &mut conversing => ended,
    };
    drop(conversing);
    drop(console);
    let closed = chat.leave().await;
    ended.and_then(|status| closed.map(|()| status))
}

/// With `earlier`, or else for a new session.
fn engage<'a>(
    Lookup { home, store }: &Lookup<'a>,
    earlier: Option<&store::Session>,
    flags: &(AgentFlags, SandboxFlags),
    desk: &Rc<Desk>,
    json: bool,
) -> Result<Engagement<'a>> {
    let (agent, sandbox) = flags.clone();
    let mut engagement = match earlier {
        Some(session) => engagement::recall(home, store, session, agent, sandbox, json)?,
        None => Engagement::new(home, agent, sandbox, json)?,
    };
    engagement.person = Person::Chatting(desk.clone());
    Ok(engagement)
}

impl<'a> Chat<'a> {
    /// Until the person leaves, or a script's line does not end well. Returns the exit status.
    async fn converse(&mut self) -> Result<u8> {
        while let Some(input) = self.next().await? {
            let done = match input {
                Input::Message(text) => self.take_turn(text).await,
                Input::Command(text) => match commands::parse(&text) {
                    Ok(Command::Quit) => break,
                    Ok(command) => self.obey(command).await.map(|()| status::DONE),
                    Err(error) => Err(bad_usage(error)),
                },
            };
            match done {
                Ok(status::DONE) => {}
                stopped if self.desk.is_scripted => return stopped,
                Ok(_) => {}
                Err(error) => screen::report(&unmarked(error)),
            }
            self.show_gauges()?;
        }
        Ok(status::DONE)
    }

    /// A background job's request may need an answer meanwhile.
    async fn next(&self) -> Result<Option<Input>> {
        let Some(running) = &self.running else { return Ok(self.desk.next().await) };
        tokio::select! {
            biased;
            input = self.desk.next() => Ok(input),
            failed = running.attend_questions(&self.engagement.person) => match failed? {},
        }
    }

    async fn take_turn(&mut self, text: String) -> Result<u8> {
        let (desk, mut message) = (self.desk.clone(), Some(text));
        loop {
            let Some(mut running) = self.start(message.as_deref()).await? else {
                return Ok(status::INTERRUPTED);
            };
            let ended = desk
                .attend("waiting for the model", self.engagement.take_turn(&running, message.take()))
                .await;
            let is_lost = matches!(&ended, Some(Err(error)) if error.is::<LinkLost>());
            let ending = match ended {
                Some(ended) => self.engagement.conclude(&mut running, ended).await,
                None => Ending::Interrupted,
            };
            let goes_on = matches!(ending, Ending::Paused);
            if is_lost || goes_on || desk.is_scripted && !matches!(ending, Ending::Done) {
                let status = finish(running, ending).await?;
                if goes_on { continue } else { return Ok(status) }
            }
            let running = self.running.insert(running);
            if let Some(reason) = ending.reason().filter(|_| !matches!(ending, Ending::Failed(..))) {
                running.session.note(reason)?;
            }
            let _ = running.session.screen().fresh_line().show();
            running.save_point().await.context("could not save the turn's changes")?;
            return ending.into_result();
        }
    }

    /// A sandbox that suits `message`. `None` if the person stopped it first.
    async fn start(&mut self, message: Option<&str>) -> Result<Option<Running<'a>>> {
        let awaits_plan = self.engagement.awaits_plan_after(message);
        match self.running.take() {
            Some(running) if running.is_read_only == awaits_plan => return Ok(Some(running)),
            Some(running) => drop(finish(running, Ending::Paused).await?),
            None => {}
        }
        let starting = self.engagement.start(self.store, message);
        let started = self.desk.attend("starting the sandbox", starting).await.transpose()?.flatten();
        Ok(started.map(|(running, _)| running))
    }

    async fn obey(&mut self, command: Command) -> Result<()> {
        let (home, json, id) = (self.home, self.json, self.engagement.booking.session.clone());
        let session = || id.clone().map(Some).context("this session has not begun: send a message first");
        match command {
            Command::Help | Command::Quit => commands::help(),
            Command::Model { name } => self.change_model(name.as_deref()),
            Command::Compact => {
                session()?;
                self.compact().await
            }
            Command::Diff { stat } => {
                let session = session()?;
                if let Some(running) = self.running.as_ref().filter(|running| running.has_save_points()) {
                    running.save_point().await?;
                    return diff::show_present(&running.session, stat, json);
                }
                self.rest(Ending::Paused).await?;
                diff::run(
                    home,
                    cli::Diff { of: cli::Changes { session, ..Default::default() }, stat, review: false },
                    json,
                )
                .await
            }
            Command::Apply { undo } => {
                let session = session()?;
                self.rest(Ending::Paused).await?;
                apply::run(
                    home,
                    cli::Apply {
                        of: cli::Changes { session, ..Default::default() },
                        undo,
                        expect: Vec::new(),
                    },
                    json,
                )
                .await
            }
            Command::Rewind(turns) => {
                let session = session()?;
                self.rest(Ending::Paused).await?;
                let id = rewind::run(home, cli::Rewind { turns, session }, json).await?;
                self.engagement.mind.transcript =
                    history::transcript(home, self.lookup.store, &self.lookup.named(&id)?)?;
                Ok(())
            }
            Command::Fork => {
                let session = session()?;
                self.rest(Ending::Paused).await?;
                self.engagement.booking.session =
                    Some(rewind::fork(home, cli::Fork { session }, json).await?);
                Ok(())
            }
            Command::New => self.go_to(None).await,
            Command::Sessions { id: Some(name) } => self.go_to(Some(self.lookup.named(&name)?)).await,
            Command::Sessions { id: None } => {
                match sessions::pick(&self.lookup, &self.desk, id.as_deref()).await? {
                    Some(picked) => self.go_to(Some(picked)).await,
                    None => Ok(()),
                }
            }
        }
    }

    fn change_model(&mut self, name: Option<&str>) -> Result<()> {
        if let Some(name) = name {
            self.engagement.change_model(name, self.running.as_ref())?;
            self.flags.0.model = Some(name.to_owned());
        }
        let (mut page, present) = (Page::progress(), self.engagement.mind.model.name());
        page.line(PLAIN, &format!("The model is {present}."));
        let others: Vec<_> =
            self.engagement.booking.config.models.keys().filter(|other| *other != present).collect();
        if name.is_none() && !others.is_empty() {
            page.line(DIM, &format!("Your config also names {}.", screen::text::some_of(&others)));
        }
        page.show()
    }

    async fn compact(&mut self) -> Result<()> {
        let Some(running) = self.start(None).await? else { return Ok(()) };
        let running = self.running.insert(running);
        match self.desk.attend("summarising", self.engagement.compact(running)).await.transpose()? {
            Some(false) => Page::progress().line(PLAIN, "There is nothing old enough to summarise.").show(),
            _ => Ok(()),
        }
    }

    async fn go_to(&mut self, session: Option<store::Session>) -> Result<()> {
        self.rest(Ending::Done).await?;
        self.engagement = engage(&self.lookup, session.as_ref(), &self.flags, &self.desk, self.json)?;
        self.introduce()
    }

    fn introduce(&self) -> Result<()> {
        self.show_gauges()?;
        match self.session()? {
            _ if self.desk.is_scripted => Ok(()),
            Some(session) => sessions::recap(self.lookup.store, &session),
            None => {
                Page::progress().line(DIM, "A new session. /help lists the commands and the keys.").show()
            }
        }
    }

    fn show_gauges(&self) -> Result<()> {
        let (session, mind) = (self.session()?, &self.engagement.mind);
        let waiting =
            session.as_ref().filter(|session| matches!(session.work, Work::Unapplied | Work::Unknown));
        let storage = waiting.map(|session| workspace::Storage::new(self.home.session_folder(&session.id)));
        let checkpoint = storage.map(|storage| storage.checkpoint()).transpose()?.flatten();
        footer::set(|panel| {
            panel.gauges = screen::panel::Gauges {
                model: mind.model.name().to_owned(),
                context_percent: Some(mind.context_percent()),
                cost: session.and_then(|session| session.cost),
                changes: checkpoint
                    .map(|checkpoint| changed(checkpoint.changes.len(), checkpoint.commit_count(), true)),
            };
        });
        footer::redraw();
        Ok(())
    }

    fn session(&self) -> Result<Option<store::Session>> {
        self.engagement.booking.session.as_deref().map(|id| self.lookup.named(id)).transpose()
    }

    /// Ends the sandbox, and with it every subagent and background job.
    async fn rest(&mut self, ending: Ending) -> Result<()> {
        let Some(running) = self.running.take() else { return Ok(()) };
        finish(running, ending).await.map(drop)
    }

    async fn leave(&mut self) -> Result<()> {
        self.rest(Ending::Done).await?;
        let Some(id) = self.engagement.booking.session.as_ref().filter(|_| !self.desk.is_scripted) else {
            return Ok(());
        };
        Page::progress().line(DIM, &format!("`steading chat --session {id}` goes on with it.")).show()
    }
}

async fn finish(running: Running<'_>, ending: Ending) -> Result<u8> {
    running.finish(ending, &mut Signals::catch(STOPPING)?, status::FAILED).await
}
