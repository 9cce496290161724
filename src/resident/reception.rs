//! Where whatever a channel has heard is let in or turned away.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use diagnostic::Report;
use store::Answer;
use tokio::sync::mpsc;

use super::Agent;
use super::channel::plain_name;
use super::courier::Courier;
use super::mail::{self, Kind, Letter, Order, Post, Sender};
use super::settings::Settings;
use super::visibility::Class;
use super::worker::{Command, parse};
use crate::screen::text::megabytes;

/// Telegram gives a bot no larger one.
const FILE_BYTES: u64 = 20 << 20;
const WAITING_IN_A_CHAT: u32 = 50;
const WAITING_IN_ALL: u32 = 2000;
/// Between two remarks on one flood or one stranger.
const QUIET: Duration = Duration::from_secs(60);
const REMARKS_REMEMBERED: usize = 1000;
const OWNER_S_ALONE: &str = "Only the agent's owner can do that.";

pub struct Reception {
    pub agent: Agent,
    pub settings: RefCell<Rc<Settings>>,
    pub courier: Rc<Courier>,
    pub orders: mpsc::UnboundedSender<Order>,
    /// What is wrong, by what it concerns.
    pub troubles: RefCell<BTreeMap<String, String>>,
    pub remarks: RefCell<HashMap<String, Instant>>,
}

pub struct Arrival {
    pub chat: String,
    /// The same each time that it arrives.
    pub key: String,
    /// Their id and their name.
    pub user: (u64, String),
    pub letter: Letter,
    pub attachments: Vec<Attachment>,
}

pub struct Attachment {
    pub name: String,
    pub bytes: u64,
    pub source: String,
}

impl Reception {
    pub fn people(&self, service: &str) -> Vec<u64> {
        self.settings.borrow().service(service).map(|service| service.people().collect()).unwrap_or_default()
    }

    pub fn is_connected(&self, service: &str) {
        if self.troubles.borrow_mut().remove(service).is_some() {
            self.agent.log(&format!("{service} is connected"));
        }
        self.courier.deliver();
    }

    /// Returns whether that is news.
    pub fn is_cut_off(&self, subject: &str, error: &anyhow::Error) -> bool {
        let report = Report::of(error);
        let text = report.hint.iter().fold(report.summary(), |text, hint| format!("{text} ({hint})"));
        let is_news = self.troubles.borrow_mut().insert(subject.into(), text.clone()).as_ref() != Some(&text);
        if is_news {
            self.agent.log(&format!("{subject}: {text}"));
        }
        is_news
    }

    /// From somebody who is heard, and not seen before.
    pub fn is_new(&self, Arrival { chat, key, user: (user, _), letter, .. }: &Arrival) -> Result<bool> {
        let is_heard = chat == mail::TERMINAL
            || self
                .settings
                .borrow()
                .service(mail::service_of(chat))
                .is_some_and(|service| service.hears(*user, chat));
        if !is_heard && letter.kind != Kind::Note && self.may_remark(&user.to_string()) {
            self.agent.log(&format!("user {user} in {chat} is not in `allow`, and is not heard"));
        }
        Ok(is_heard && !self.agent.mailbox().knows(key)?)
    }

    pub async fn receive(
        &self,
        mut arrival: Arrival,
        download: impl AsyncFn(&str) -> Result<Bytes>,
    ) -> Result<()> {
        if !self.is_new(&arrival)? || arrival.letter.text.trim().is_empty() && arrival.attachments.is_empty()
        {
            return Ok(());
        }
        let attachments = std::mem::take(&mut arrival.attachments);
        if arrival.letter.kind == Kind::Note || self.is_flooded(&arrival.chat)? {
            arrival
                .letter
                .text
                .extend(attachments.iter().map(|file| format!(" (with a file, {})", plain_name(&file.name))));
            return self.admit(arrival);
        } else if let Some(large) = attachments.iter().find(|file| file.bytes > FILE_BYTES) {
            let (name, most) = (plain_name(&large.name), FILE_BYTES >> 20);
            return self.answer(
                &arrival,
                Post::failure(format!(
                    "`{name}` has {}, and I can take {most} MiB. I have not read that message.",
                    megabytes(large.bytes)
                )),
            );
        }
        let workspace =
            self.agent.folder().join(Class::of(&self.settings.borrow(), &arrival.chat).workspace());
        for file in attachments {
            let path = format!("inbox/{:06x}-{}", fastrand::u32(..1 << 24), plain_name(&file.name));
            let saving = async {
                let content = download(&file.source).await?;
                anyhow::Ok(
                    fs_err::create_dir_all(workspace.join("inbox"))
                        .and_then(|()| fs_err::write(workspace.join(&path), content))?,
                )
            };
            if let Err(error) = saving.await {
                self.agent.log(&format!("could not fetch a file in {}: {error:#}", arrival.chat));
                return self
                    .answer(&arrival, Post::failure("I could not fetch that file. Please send it again."));
            }
            arrival.letter.files.push(path);
        }
        self.admit(arrival)
    }

    /// Returns why not, if it is refused.
    pub fn press(&self, mut arrival: Arrival) -> Result<Option<&'static str>> {
        if !self.is_owner(&arrival) {
            return Ok(Some(OWNER_S_ALONE));
        }
        arrival.letter.time = jiff::Timestamp::now();
        if self.is_new(&arrival)? { self.admit(arrival) } else { Ok(()) }.map(|()| None)
    }

    pub fn note_reaction(&self, mut arrival: Arrival, message: &str, emoji: &str) -> Result<()> {
        arrival.key += &format!(" {} {emoji}", arrival.user.0);
        let text = format!("(reacted with {emoji} to message {message})");
        arrival.letter = Letter { kind: Kind::Note, text, time: jiff::Timestamp::now(), ..Letter::default() };
        if !emoji.is_empty() && self.is_new(&arrival)? { self.admit(arrival) } else { Ok(()) }
    }

    /// For one that [`Self::is_new`]. What cannot wait for the turn that is under way is done here.
    pub fn admit(&self, mut arrival: Arrival) -> Result<()> {
        let (is_owner, wakes, mailbox) =
            (self.is_owner(&arrival), arrival.letter.kind != Kind::Note, self.agent.mailbox());
        match parse(&arrival.letter.text).and_then(Result::ok).filter(|_| wakes) {
            Some(command) if command.is_owner_s() && !is_owner => {
                return self.answer(&arrival, Post::failure(OWNER_S_ALONE));
            }
            Some(Command::Permit { question, answer }) => {
                return self.answer(&arrival, Post::of(self.permit(question, answer.into())?));
            }
            Some(Command::Stop) => {
                let is_busy = mailbox.waiting()?.iter().any(|(chat, _)| *chat == arrival.chat);
                let _ = self.orders.send(Order::Stop(arrival.chat.clone()));
                return self
                    .answer(&arrival, Post::of(if is_busy { "Stopping." } else { "Nothing is under way." }));
            }
            _ if wakes && self.is_flooded(&arrival.chat)? => {
                let text = "Too many messages are waiting, so I have not taken this one, and will take no more until I have caught up.";
                let is_due = arrival.chat == mail::TERMINAL || self.may_remark(&arrival.chat);
                return self.answer(&arrival, Post::failure(if is_due { text } else { "" }));
            }
            _ => {}
        }
        arrival.letter.from = Some(Sender { name: arrival.user.1, is_owner });
        mailbox.put_letter(&arrival.chat, &arrival.key, wakes, &arrival.letter)?;
        let _ = self.orders.send(Order::Look);
        Ok(())
    }

    fn permit(&self, number: i64, answer: Answer) -> Result<&'static str> {
        let (agent, store) = (self.agent, self.agent.store);
        // An owner answers only for their own agent.
        let is_put = store.remove_bookmark(&agent.mark("question", &number.to_string()))?;
        let open = store.questions()?.into_iter().find(|open| is_put && open.number == number);
        Ok(match open.map(|open| store.answer(&open, answer)).transpose()? {
            Some(true) if answer == Answer::No => "Refused.",
            Some(true) => "Allowed.",
            _ => "That question is no longer open.",
        })
    }

    /// It is dealt with, and the agent never sees it.
    fn answer(&self, Arrival { chat, key, letter, .. }: &Arrival, post: Post) -> Result<()> {
        let mailbox = self.agent.mailbox();
        self.agent.store.atomically(|| {
            mailbox.put_letter(chat, key, true, &()).and_then(|()| mailbox.revise_letter::<()>(key, None))?;
            let post = Post { reply_to: letter.message.clone(), answers: Some(key.clone()), ..post };
            if post.text.is_empty() { Ok(()) } else { mailbox.put_post(chat, &post) }
        })?;
        self.courier.deliver();
        Ok(())
    }

    fn is_owner(&self, arrival: &Arrival) -> bool {
        let owner = self
            .settings
            .borrow()
            .service(mail::service_of(&arrival.chat))
            .and_then(|service| service.owner());
        arrival.chat == mail::TERMINAL || owner == Some(arrival.user.0)
    }

    /// Other people's floods do not shut the owner's own chats.
    fn is_flooded(&self, chat: &str) -> Result<bool> {
        let (waiting, is_owner_s) = (
            self.agent.mailbox().waiting()?,
            self.settings.borrow().owner_s_chats().iter().any(|own| own == chat),
        );
        let is_full = !is_owner_s && waiting.iter().map(|(_, count)| count).sum::<u32>() >= WAITING_IN_ALL;
        Ok(is_full || waiting.iter().any(|(other, count)| other == chat && *count >= WAITING_IN_A_CHAT))
    }

    fn may_remark(&self, subject: &str) -> bool {
        let mut remarks = self.remarks.borrow_mut();
        remarks.retain(|_, made| made.elapsed() < QUIET);
        let may = remarks.len() < REMARKS_REMEMBERED && !remarks.contains_key(subject);
        remarks.extend(may.then(|| (subject.into(), Instant::now())));
        may
    }
}
