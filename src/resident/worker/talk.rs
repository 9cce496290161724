//! One letter, from when it is taken up until its answer is in the outbox.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;
use diagnostic::Report;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use store::{OpenQuestion, Saying};
use tokio::sync::Notify;
use wire::conversation::Call;

use super::room::Room;
use super::{Worker, commands, log};
use crate::ending::unmarked;
use crate::resident::mail::{self, Act, Kind, Letter, News, Post};
use crate::resident::routines::{ALL_IS_WELL, HEARTBEAT};
use crate::resident::settings::Settings;
use crate::resident::visibility::Class;
use crate::screen::text::{fenced, fitted};

/// A letter that has been under way in this many crashes may be their cause.
const CRASHES: u32 = 3;

pub struct Talk {
    pub(super) worker: &'static Worker,
    pub(super) settings: Settings,
    pub(super) class: Class,
    pub(super) chat: String,
    pub(super) key: String,
    pub(super) letter: RefCell<Letter>,
    /// Those that came before it, with their keys.
    pub(super) notes: Vec<(String, Letter)>,
    pub(super) thread: RefCell<Thread>,
    pub(super) room: RefCell<Option<Rc<Room>>>,
    pub(super) stop: Rc<Notify>,
    pub(super) posts: Cell<u32>,
    steps: Cell<u32>,
}

/// Where a chat stands. It is stored, so this shape may only grow.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Thread {
    pub session: Option<String>,
    pub class: String,
    pub model: Option<String>,
    /// The session works on a copy of this, and not at home.
    pub project: Option<PathBuf>,
}

/// The worker is ending, and the letter stays for the next.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Postponed;

impl Talk {
    pub(super) async fn hold(
        worker: &'static Worker,
        chat: String,
        (key, letter): (String, Letter),
        notes: Vec<(String, Letter)>,
        stop: Rc<Notify>,
    ) -> Result<()> {
        let (agent, settings) = (worker.agent, Settings::in_force(worker.agent)?);
        let is_own = mail::service_of(&chat) == "routine";
        let class = match &letter.kind {
            Kind::Routine { to, .. } if is_own => Class::of_routine(&settings, &chat, to.as_deref()),
            _ => Class::of(&settings, &chat),
        };
        let thread = agent.store.bookmark::<Thread>(&agent.mark("chat", &chat))?;
        let thread =
            thread.filter(|thread| thread.class == class.name && (!is_own || letter.begun.is_some()));
        let thread = thread.unwrap_or(Thread { class: class.name.clone(), ..Thread::default() }).into();
        let (room, posts, steps) = Default::default();
        let talk = Rc::new(Self {
            worker,
            settings,
            class,
            chat,
            key,
            letter: letter.into(),
            notes,
            thread,
            room,
            stop,
            posts,
            steps,
        });

        talk.revise(|letter| letter.crashes += 1)?;
        let letter = talk.letter.borrow().clone();
        let answered = match commands::parse(&letter.text).filter(|_| letter.kind == Kind::Message) {
            _ if letter.crashes > CRASHES => {
                Err(anyhow::anyhow!("steading has crashed {CRASHES} times while it worked on this"))
            }
            Some(Ok(command)) => talk.obey(command).await,
            Some(Err(error)) => {
                Ok(Post::failure(format!("{}. /help lists the commands.", Report::of(&error).summary())))
            }
            None => talk.take_turn(None).await,
        };
        match answered {
            Err(error) if error.is::<Postponed>() => talk.revise(|letter| letter.crashes -= 1),
            answered => talk.answer(answered.unwrap_or_else(|error| talk.failure(unmarked(error)))),
        }
    }

    pub fn is_at_home(&self) -> bool {
        self.thread.borrow().project.is_none()
    }

    pub fn put(&self, open: &OpenQuestion) -> Result<()> {
        self.worker.put(open, &self.owner_s_chat())
    }

    pub fn show_progress(&self, call: &Call) {
        self.steps.update(|steps| steps + 1);
        let arguments: serde_json::Value = serde_json::from_str(&call.arguments).unwrap_or_default();
        let subject =
            ["command", "path", "url", "query"].into_iter().find_map(|name| arguments[name].as_str());
        let step =
            fitted(&format!("{} {}", call.name, subject.unwrap_or_default()).replace(['`', '\n'], " "), 80);
        self.worker.tell(News::Doing(
            self.chat.clone(),
            Some(format!("Step {}: `{}`", self.steps.get(), step.trim())),
        ));
    }

    /// Returns what the model should hear of it.
    pub async fn write_back(&self) -> Result<Option<String>> {
        let Some(room) = self.room.borrow().clone() else { return Ok(None) };
        let remarks = room.sync(false).await?;
        Ok((!remarks.is_empty()).then(|| format!("[{:.2000}]", remarks.join(" "))))
    }

    pub(super) fn is_from_owner(&self) -> bool {
        self.letter.borrow().from.as_ref().is_some_and(|from| from.is_owner)
    }

    /// This one, if the owner is here.
    pub(super) fn owner_s_chat(&self) -> String {
        if self.is_from_owner() { self.chat.clone() } else { self.settings.owner_s_chats().swap_remove(0) }
    }

    /// Where its answer goes.
    pub(super) fn addressee(&self) -> Option<String> {
        match &self.letter.borrow().kind {
            Kind::Routine { to, .. } => to.clone(),
            _ => Some(self.chat.clone()),
        }
    }

    pub(super) fn revise(&self, change: impl FnOnce(&mut Letter)) -> Result<()> {
        change(&mut self.letter.borrow_mut());
        self.worker.agent.mailbox().revise_letter(&self.key, Some(&*self.letter.borrow()))
    }

    pub(super) fn change_thread(&self, change: impl FnOnce(&mut Thread)) -> Result<()> {
        change(&mut self.thread.borrow_mut());
        self.worker
            .agent
            .store
            .set_bookmark(&self.worker.agent.mark("chat", &self.chat), &*self.thread.borrow())
    }

    pub(super) fn remember(&self, text: &str, origin: Option<(i64, &str)>) -> Result<()> {
        let Some(session) = self.thread.borrow().session.clone() else { return Ok(()) };
        let saying = Saying { session, chat: self.chat.clone(), time: Timestamp::now(), text: text.into() };
        self.worker.agent.mailbox().remember(&self.class.name, &saying, origin)
    }

    /// Says something in the agent's name. Another chat's conversation learns of it.
    pub(super) fn say(&self, chat: &str, post: &Post) -> Result<()> {
        if !post.text.is_empty() {
            self.remember(&format!("[you]\n{}", post.text), None)?;
        }
        if chat != self.chat && !mail::is_webhook(chat) {
            let text = format!("(You have sent this here, from another session.)\n{}", post.text);
            let note = Letter { kind: Kind::Note, text, time: Timestamp::now(), ..Letter::default() };
            self.worker.agent.mailbox().put_letter(
                chat,
                &format!("sent {:x}", fastrand::u64(..)),
                false,
                &note,
            )?;
        }
        self.worker.post(chat, post)
    }

    fn failure(&self, error: anyhow::Error) -> Post {
        let report = Report::of(&error);
        let text = report.hint.iter().fold(report.summary(), |text, hint| format!("{text}\n{hint}"));
        log(&format!("a turn in {} has failed: {text}", self.chat));
        Post::failure(if self.class.is_private() {
            format!("That has failed.\n{}", fenced(&text))
        } else {
            "That has failed. My owner's log says why.".into()
        })
    }

    /// In one step with the letter's end, so that it is answered once.
    fn answer(&self, mut post: Post) -> Result<()> {
        let (agent, letter) = (self.worker.agent, self.letter.borrow().clone());
        post.reply_to = letter.message.filter(|_| mail::is_group(&self.chat));
        post.answers = Some(self.key.clone());
        let mut is_silent = post.text.trim().is_empty() && post.files.is_empty();
        if let Kind::Routine { id, .. } = letter.kind {
            let said = post.text.trim_matches(|c: char| !c.is_alphanumeric());
            // One that fails would say so every time.
            is_silent |= id == HEARTBEAT
                && (post.failed || said.starts_with(ALL_IS_WELL) || said.ends_with(ALL_IS_WELL));
            post.text = if post.failed { format!("The routine {id}: {}", post.text) } else { post.text };
            post.answers = Some(id);
        }
        agent.store.atomically(|| {
            match self.addressee() {
                // Somebody at a terminal waits for the turn's end.
                Some(_) if is_silent && letter.from.is_some() && self.chat == mail::TERMINAL => {
                    self.worker.post(&self.chat, &post)?
                }
                Some(chat) if !is_silent && post.act == Act::Reply => self.say(&chat, &post)?,
                Some(chat) if !is_silent => self.worker.post(&chat, &post)?,
                None if !is_silent => self.remember(&format!("[you]\n{}", post.text), None)?,
                _ => {}
            }
            agent.mailbox().revise_letter::<Letter>(&self.key, None)
        })?;
        agent.store.sync()
    }
}
