//! What a person can type after a slash, in any chat. A button gives one of these too.

use std::num::NonZeroU32;
use std::rc::Rc;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, ValueEnum};
use store::{Answer, Event, Work};
use workspace::{PatchStyle, Storage};

use super::talk::{Talk, Thread};
use crate::commands::{apply, rewind};
use crate::person::Input;
use crate::resident::channel::file_bytes;
use crate::resident::mail::{self, Act, Post};
use crate::screen::Page;
use crate::screen::text::{dollars, fenced};
use crate::session::Session;

const CHANGES_CHARACTERS: usize = 1500;

#[derive(Debug, Parser)]
#[command(multicall = true, disable_help_subcommand = true, disable_help_flag = true)]
pub enum Command {
    /// Start a new session
    #[command(alias = "clear")]
    New,
    /// Stop the turn that is under way
    Stop,
    /// Show the model, or change to PROVIDER/MODEL or default
    Model { name: Option<String> },
    /// Summarise the conversation, or undo that
    #[command(alias = "summarize", alias = "compact")]
    Summarise { undo: Option<Undo> },
    /// Go back N turns, or undo that
    Rewind {
        #[arg(value_parser = turns)]
        turns: Option<Turns>,
    },
    /// Answer the last message again
    Reroll,
    /// Delete the last reply, and forget its turn
    Delete,
    /// Show what has been spent
    Cost,
    /// Show this chat's address, class and session
    Status,
    /// Work on a copy of the project NAME, until /new
    Project { name: Option<String> },
    /// Send the changes to the project, as a patch
    Diff,
    /// Bring the changes to the project
    Apply { version: Option<String> },
    /// List the commands
    #[command(alias = "start")]
    Help,
    #[command(hide = true)]
    Accept { version: String },
    #[command(hide = true)]
    Permit { question: i64, answer: Permission },
}

#[derive(Debug, Clone, ValueEnum)]
pub enum Undo {
    Undo,
}

#[derive(Debug, Clone)]
pub enum Turns {
    Undo,
    Count(NonZeroU32),
}

#[derive(Debug, Clone, ValueEnum)]
pub enum Permission {
    Once,
    Now,
    Always,
    No,
}

impl From<Permission> for Answer {
    fn from(permission: Permission) -> Self {
        match permission {
            Permission::Once => Self::Once,
            Permission::Now => Self::Session,
            Permission::Always => Self::Project,
            Permission::No => Self::No,
        }
    }
}

fn turns(word: &str) -> Result<Turns, &'static str> {
    if word.eq_ignore_ascii_case("undo") {
        Ok(Turns::Undo)
    } else {
        word.parse().map(Turns::Count).map_err(|_| "give a number, or undo")
    }
}

/// `None` for a text that is no command.
pub fn parse(text: &str) -> Option<Result<Command>> {
    matches!(Input::of(text)?, Input::Command(_)).then(|| crate::chat::commands::parse(text.trim()))
}

/// Each one's name and what it does.
pub fn menu() -> Vec<(String, String)> {
    let all = crate::chat::commands::starting_with(&Command::command(), "/");
    all.into_iter().map(|(name, about)| (name[1..].to_owned(), about)).collect()
}

impl Command {
    pub fn is_owner_s(&self) -> bool {
        use Command::{Accept, Apply, Diff, Model, Permit, Project};
        matches!(
            self,
            Model { name: Some(_) } | Project { .. } | Diff | Apply { .. } | Accept { .. } | Permit { .. }
        )
    }
}

impl Talk {
    pub(super) async fn obey(self: &Rc<Self>, command: Command) -> Result<Post> {
        let (agent, session) = (self.worker.agent, self.session()?);
        Ok(Post::of(match (command, session) {
            // The turn that it began goes on.
            _ if self.has_begun()? => return self.take_turn(None).await,
            (Command::Help | Command::Stop | Command::Permit { .. }, _) => {
                menu().iter().map(|(name, about)| format!("- /{name}: {about}\n")).collect()
            }
            (Command::New, _) => self.begin_anew(None).map(|()| "This is a new session.".into())?,
            (Command::Model { name }, _) => {
                let earlier = self.thread.borrow().model.clone();
                self.thread.borrow_mut().model =
                    name.map_or(earlier, |name| Some(name).filter(|name| name != "default"));
                let name = self.engage()?.mind.model.name().to_owned();
                self.change_thread(|_| ()).map(|()| format!("The model is {name}."))?
            }
            (Command::Cost, session) => {
                let today = agent.store.spent(&format!(
                    "agent {} {}",
                    agent.name,
                    jiff::ZonedDateTime::now().date()
                ))?;
                let own = dollars(session.and_then(|session| session.cost).unwrap_or(0.0));
                format!(
                    "This session has cost {own}. Today, all of mine have cost {} and {} tokens.",
                    dollars(today.cost),
                    today.tokens
                )
            }
            (Command::Status, session) => {
                let session = session.map_or("none yet".into(), |session| session.id);
                format!("Chat `{}`, class {}, session {session}.", self.chat, self.class.name)
            }
            (Command::Project { name }, _) => self.go_to_project(name.as_deref())?,
            (_, None) => "This session has not begun.".into(),
            (Command::Summarise { undo: None }, _) if self.summarise().await? => {
                "Summarised. `/summarise undo` takes that back.".into()
            }
            (Command::Summarise { undo: None }, _) => "There is nothing old enough to summarise.".into(),
            (Command::Accept { version }, Some(session)) => {
                let engagement = self.engage()?;
                if version != self.version(&session, "question")?
                    || !engagement.awaits_plan()
                    || engagement.awaits_plan_after(Some("yes"))
                {
                    return Ok(Post::failure("That plan is no longer open."));
                }
                return self.take_turn(Some(("yes".into(), self.key.clone()))).await;
            }
            (command, Some(session)) => {
                let mut session = Session::claim(agent.home, agent.store, &session.id)?;
                session.settle().await?;
                if !matches!(command, Command::Reroll) {
                    return Ok(self.revise_session(command, &mut session).unwrap_or_else(|error| {
                        Post::failure(diagnostic::Report::of(&crate::ending::unmarked(error)).summary())
                    }));
                }
                let again = self.retract(&mut session)?;
                drop(session);
                return self.take_turn(Some(again)).await;
            }
        }))
    }

    fn revise_session(&self, command: Command, session: &mut Session<'_>) -> Result<Post> {
        Ok(Post::of(match command {
            Command::Summarise { .. } => rewind::undo_summary(session)?,
            Command::Rewind { turns: Some(Turns::Undo) } => rewind::undo(session)?,
            Command::Rewind { turns } => {
                rewind::rewind(
                    session,
                    if let Some(Turns::Count(count)) = turns { count.get() as usize } else { 1 },
                )?;
                format!(
                    "Went back{}. `/rewind undo` takes that back.",
                    if self.is_at_home() { "; my files stay as they are" } else { ", files too" }
                )
            }
            Command::Delete => self.retract(session).map(|_| String::new())?,
            _ if session.summary.work != Work::Unapplied => "There are no changes to a project.".into(),
            Command::Apply { version }
                if version.as_ref().is_some_and(|shown| {
                    self.version(&session.summary, "checkpoint").ok().as_ref() != Some(shown)
                }) =>
            {
                return Ok(Post::failure("The changes are no longer those that were shown there."));
            }
            Command::Apply { .. } => {
                let applied = apply::land(session, &apply::checkpoint_of(session)?)?;
                format!(
                    "Applied {}.",
                    crate::screen::transcript::changed(applied.changes.len(), applied.commits.len(), true)
                )
            }
            _ => {
                let patch = session.storage.patch(&apply::checkpoint_of(session)?, PatchStyle::Readable)?;
                if patch.len() as u64 > file_bytes(mail::service_of(&self.chat)) {
                    return Ok(Post::of(format!(
                        "It is too large to send. `steading diff {}` shows it.",
                        session.id()
                    )));
                }
                let file = self.parcel()?.keep().join(format!("{}.diff", session.id()));
                return fs_err::write(&file, patch)
                    .map(|()| Post { files: vec![file], ..Post::default() })
                    .map_err(Into::into);
            }
        }))
    }

    /// Takes the latest turn back. Returns its message, and that one's key.
    fn retract(&self, session: &mut Session<'_>) -> Result<(String, String)> {
        let mut opening = None;
        session.store.read_lineage(&session.summary, &["message"], |sequence, event| {
            if let Event::Message { text, steers: false } = event {
                opening = Some((sequence, text));
            }
            opening.is_none()
        })?;
        let (sequence, text) = opening.context("there is no turn to take back")?;
        rewind::rewind(session, 1)?;
        self.worker.post(&self.chat, &Post { act: Act::Retract, ..Post::default() })?;
        Ok((text, self.worker.agent.mailbox().key_of(session.id(), sequence)?.unwrap_or(self.key.clone())))
    }

    fn go_to_project(&self, name: Option<&str>) -> Result<String> {
        let projects = &self.settings.projects;
        Ok(
            match projects.iter().find(|(known, _)| name.is_some_and(|name| name.eq_ignore_ascii_case(known)))
            {
                _ if !self.class.is_private() => "Projects are for private chats.".into(),
                None if projects.is_empty() => {
                    "I have no projects. They go under `[projects]` in my agent.toml.".into()
                }
                None => {
                    format!("Name one of these: {}.", Vec::from_iter(projects.keys().cloned()).join(", "))
                }
                Some((name, folder)) => {
                    self.begin_anew(Some(fs_err::canonicalize(broker::configured_path(
                        folder,
                        &self.worker.agent.folder(),
                    ))?))?;
                    format!("I now work on a copy of {name}. /new brings me home.")
                }
            },
        )
    }

    fn begin_anew(&self, project: Option<std::path::PathBuf>) -> Result<()> {
        self.change_thread(|thread| *thread = Thread { session: None, project, ..thread.clone() })
    }

    pub(super) fn describe_changes(&self, session: &store::Session) -> Result<String> {
        let storage = Storage::new(self.worker.agent.home.session_folder(&session.id));
        let (checkpoint, mut warnings) = (storage.checkpoint()?.unwrap_or_default(), Page::plain());
        apply::warn_of(&storage.hazards(&checkpoint), &mut warnings);
        let summary = String::from_utf8_lossy(&storage.patch(&checkpoint, PatchStyle::Summary)?).into_owned();
        Ok(fenced(&format!("{summary:.CHANGES_CHARACTERS$}\n{:.CHANGES_CHARACTERS$}", warnings.into_text())))
    }
}
