//! Sends an agent's posts, each chat's in order, and shows there that the agent is at work.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use http::{Request, StatusCode, header};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::Agent;
use super::channel::terminal::{Sight, Terminal};
use super::channel::{self, Channel, Part, Refusal};
use super::keeper::Backoff;
use super::mail::{self, Act, Post};

/// Most of a day, with the longest pauses.
const WEBHOOK_TRIES: u32 = 250;
const BEFORE_TYPING: Duration = Duration::from_millis(200);
const TYPING_PERIOD: Duration = Duration::from_secs(4);
const BEFORE_PROGRESS: Duration = Duration::from_secs(8);

pub struct Courier {
    agent: Agent,
    pub terminal: Rc<Terminal>,
    pub channels: RefCell<HashMap<&'static str, Rc<dyn Channel>>>,
    /// The chats whose posts are being sent.
    rounds: RefCell<HashSet<String>>,
    doings: RefCell<HashMap<String, watch::Sender<String>>>,
}

impl Courier {
    pub fn new(agent: Agent) -> Result<Rc<Self>> {
        let (terminal, (channels, rounds, doings)) = (Rc::new(Terminal::open(agent)?), Default::default());
        Ok(Rc::new(Self { agent, terminal, channels, rounds, doings }))
    }

    /// Call it whenever there may be a post, or a way for one.
    pub fn deliver(self: &Rc<Self>) {
        for chat in self.agent.mailbox().addressees().unwrap_or_default() {
            if self.rounds.borrow_mut().insert(chat.clone()) {
                let courier = self.clone();
                spawn_local(async move {
                    if let Err(error) = courier.make_round(&chat).await {
                        courier.agent.log(&format!("could not read its posts: {error:#}"));
                    }
                    courier.rounds.borrow_mut().remove(&chat);
                });
            }
        }
    }

    pub fn show_doing(self: &Rc<Self>, chat: String, doing: Option<String>) {
        if chat == mail::TERMINAL {
            return self.terminal.show(Sight::Doing(doing));
        }
        let mut doings = self.doings.borrow_mut();
        match (doing, doings.get(&chat), self.channel(&chat)) {
            (Some(doing), Some(shown), _) => drop(shown.send(doing)),
            (Some(doing), None, Some(channel)) => {
                let (shown, doing) = watch::channel(doing);
                doings.insert(chat.clone(), shown);
                spawn_local(be_present(channel, chat, doing));
            }
            _ => drop(doings.remove(&chat)),
        }
    }

    pub fn show_nothing(&self) {
        self.doings.take();
        self.terminal.show(Sight::Doing(None));
    }

    /// Nothing more is sent.
    pub fn dismiss(&self) {
        self.channels.take();
        self.show_nothing();
    }

    fn channel(&self, chat: &str) -> Option<Rc<dyn Channel>> {
        match mail::service_of(chat) {
            mail::TERMINAL => self.terminal.is_watched().then(|| self.terminal.clone() as _),
            service => self.channels.borrow().get(service).cloned(),
        }
    }

    async fn make_round(&self, chat: &str) -> Result<()> {
        let (mailbox, mut backoff, mut tries) = (self.agent.mailbox(), Backoff::default(), 0);
        // A webhook's address is its secret.
        let shown = if mail::is_webhook(chat) { "a webhook" } else { chat };
        while let Some((number, mut post)) = mailbox.next_post::<Post>(chat)? {
            let sent = match self.channel(chat) {
                Some(channel) => self.send(&*channel, chat, number, &mut post).await,
                None if mail::is_webhook(chat) => self.call_webhook(chat, number, &post).await,
                None => break,
            };
            tries += 1;
            match sent {
                Err(error) if error.is::<Refusal>() || mail::is_webhook(chat) && tries >= WEBHOOK_TRIES => {
                    self.agent.log(&format!("a post to {shown} is given up: {error:#}"))
                }
                Err(error) => {
                    if tries == 1 {
                        self.agent.log(&format!("a post to {shown} will be tried again: {error:#}"));
                    }
                    sleep(backoff.next()).await;
                    continue;
                }
                Ok(()) => {}
            }
            (backoff, tries) = Default::default();
            mailbox.revise_post::<Post>(number, None)?;
            post.files.iter().filter_map(|file| file.parent()).try_for_each(workspace::remove_tree)?;
        }
        Ok(())
    }

    async fn send(&self, channel: &dyn Channel, chat: &str, number: i64, post: &mut Post) -> Result<()> {
        let (store, latest) = (self.agent.store, self.agent.mark("reply", chat));
        match post.act {
            Act::React => {
                return channel.react(chat, post.reply_to.as_deref().unwrap_or_default(), &post.text).await;
            }
            Act::Retract => {
                for message in store.bookmark::<Vec<String>>(&latest)?.unwrap_or_default() {
                    channel
                        .delete(chat, &message)
                        .await
                        .or_else(|error| error.downcast::<Refusal>().map(drop))?;
                }
                return store.remove_bookmark(&latest).map(drop);
            }
            Act::Tell | Act::Reply => {}
        }
        let whole = post.clone();
        for (place, part) in channel::parts(channel, &whole)?.into_iter().enumerate().skip(whole.sent.len()) {
            post.sent.push(channel.send(chat, part, &format!("{number}-{place}")).await?);
            self.agent.mailbox().revise_post(number, Some(&*post))?;
        }
        if post.act == Act::Reply { store.set_bookmark(&latest, &post.sent) } else { Ok(()) }
    }

    async fn call_webhook(&self, url: &str, number: i64, post: &Post) -> Result<()> {
        let body = serde_json::json!({ "id": number, "agent": self.agent.name, "routine": post.answers, "text": post.text, "failed": post.failed });
        let request = Request::post(url)
            .header(header::CONTENT_TYPE, "application/json")
            .body(body.to_string().into())?;
        match channel::upstream(self.agent)?.ask(request).await?.status() {
            status if status.is_success() => Ok(()),
            status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                bail!("it answered {status}")
            }
            status => bail!(Refusal(format!("it answered {status}"))),
        }
    }
}

/// It types, and in a long turn keeps one message up to date, until `doing` is closed.
async fn be_present(channel: Rc<dyn Channel>, chat: String, doing: watch::Receiver<String>) {
    let (began, mut status, mut ending) = (Instant::now(), None::<(String, String)>, doing.clone());
    let mut pause = BEFORE_TYPING;
    loop {
        let typing = async {
            sleep(std::mem::replace(&mut pause, TYPING_PERIOD)).await;
            channel.show_typing(&chat).await
        };
        tokio::select! {
            _ = ending.wait_for(|_| false) => break,
            _ = typing => {}
        }
        let text = doing.borrow().clone();
        match &mut status {
            Some((_, shown)) if *shown == text => {}
            Some((message, shown)) => {
                let _ = channel.edit(&chat, message, &text).await;
                *shown = text;
            }
            None if began.elapsed() > BEFORE_PROGRESS && !text.is_empty() => {
                let (part, nonce) =
                    (Part { text: text.clone(), ..Part::default() }, format!("s{:x}", fastrand::u64(..)));
                status = channel.send(&chat, part, &nonce).await.ok().map(|message| (message, text));
            }
            None => {}
        }
    }
    if let Some((message, _)) = status {
        let _ = channel.delete(&chat, &message).await;
    }
}
