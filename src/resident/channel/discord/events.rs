//! What Discord's events mean. A new session of the gateway does not replay what was missed, so that is read from
//! the channels' histories.

use std::collections::HashSet;
use std::convert::Infallible;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Method, Request};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::super::{Refusal, id, list, text};
use super::Discord;
use crate::resident::mail::{self, Kind, Letter};
use crate::resident::reception::{Arrival, Attachment, Reception};
use crate::resident::worker::menu;

/// An id starts with its time, in milliseconds since this one.
const EPOCH: u64 = 1_420_070_400_000;
const TIME_SHIFT: u32 = 22;
const MINUTE: u64 = 60_000 << TIME_SHIFT;
const MISSED_AT_MOST: u64 = 7 * 24 * 60 * MINUTE;
const MISSED_PAGES: usize = 50;
const PAGE: usize = 100;
const HISTORY: usize = 20;
const EPHEMERAL: u32 = 1 << 6;

struct Listener<'a> {
    discord: &'a Discord,
    reception: &'a Reception,
    me: String,
    /// Every message up to this id has been seen.
    seen: u64,
    /// The guilds whose missed messages are still to be read.
    awaited: HashSet<String>,
}

pub async fn handle(
    discord: &Discord,
    reception: &Reception,
    mut events: UnboundedReceiver<Value>,
) -> Result<Infallible> {
    let mut listener = Listener { discord, reception, me: String::new(), seen: 0, awaited: HashSet::new() };
    loop {
        let event = events.recv().await.context("the gateway is gone")?;
        listener.handle(text(&event["t"]), &event["d"]).await?;
    }
}

fn number(id: &Value) -> u64 {
    text(id).parse().unwrap_or(0)
}

fn key(message: &Value) -> String {
    format!("discord {}", id(message))
}

fn chat_of(event: &Value, user: &Value) -> String {
    match event["guild_id"].as_str() {
        Some(guild) => format!("discord:guild:{guild}:{}", id(&event["channel_id"])),
        None => format!("discord:dm:{}", id(user)),
    }
}

fn name(user: &Value) -> &str {
    user["global_name"].as_str().unwrap_or(text(&user["username"]))
}

/// Without its text.
fn arrival(event: &Value, chat: String, user: &Value) -> Arrival {
    let time = Timestamp::from_millisecond(((number(&event["id"]) >> TIME_SHIFT) + EPOCH) as i64)
        .unwrap_or_default();
    let (user, letter) = ((number(&user["id"]), name(user).into()), Letter { time, ..Letter::default() });
    Arrival { chat, key: key(&event["id"]), user, letter, attachments: Vec::new() }
}

impl Listener<'_> {
    async fn handle(&mut self, kind: &str, event: &Value) -> Result<()> {
        let mailbox = self.reception.agent.mailbox();
        match kind {
            "READY" => self.begin(event).await?,
            "RESUMED" => self.reception.is_connected("discord"),
            "GUILD_CREATE" if self.awaited.remove(text(&event["id"])) => {
                let channels = list(&event["channels"]).iter().chain(list(&event["threads"]));
                for channel in channels.filter(|channel| number(&channel["last_message_id"]) > self.seen) {
                    self.catch_up(&format!("discord:guild:{}:{}", id(&event["id"]), id(&channel["id"])))
                        .await?;
                }
            }
            "MESSAGE_CREATE" => {
                self.hear(chat_of(event, &event["author"]["id"]), event).await?;
                if self.awaited.is_empty() && number(&event["id"]) > self.seen + MINUTE {
                    // Ids of one moment can come out of order.
                    self.note_seen(number(&event["id"]) - MINUTE / 6)?;
                }
            }
            "MESSAGE_DELETE" | "MESSAGE_DELETE_BULK" => {
                let mut keys = list(&event["ids"]).iter().chain(event.get("id")).map(key);
                keys.try_for_each(|key| if mailbox.knows(&key)? { mailbox.forget(&key) } else { Ok(()) })?
            }
            "MESSAGE_REACTION_ADD" => {
                let user = json!({ "id": event["user_id"], "username": event["member"]["user"]["username"] });
                let arrival =
                    arrival(&json!({ "id": event["message_id"] }), chat_of(event, &user["id"]), &user);
                self.reception.note_reaction(
                    arrival,
                    text(&event["message_id"]),
                    text(&event["emoji"]["name"]),
                )?;
            }
            "INTERACTION_CREATE" => self.interact(event).await?,
            _ => {}
        }
        Ok(())
    }

    async fn begin(&mut self, ready: &Value) -> Result<()> {
        let (agent, now) = (
            self.reception.agent,
            (Timestamp::now().as_millisecond() as u64).saturating_sub(EPOCH) << TIME_SHIFT,
        );
        (self.me, self.awaited) =
            (id(&ready["user"]["id"]), list(&ready["guilds"]).iter().map(|guild| id(&guild["id"])).collect());
        let seen = agent.store.bookmark(&agent.mark("discord", &self.me))?.unwrap_or(now);
        self.note_seen(now.saturating_sub(MISSED_AT_MOST).max(seen))?;
        self.reception.is_connected("discord");
        for user in self.reception.people("discord") {
            self.catch_up(&format!("discord:dm:{user}")).await?;
        }
        let option =
            json!({ "type": 3, "name": "text", "description": "What the command takes, if anything" });
        let command = |(name, about): &(String, String)| json!({ "name": name, "description": about, "options": [option] });
        let path = format!("applications/{}/commands", id(&ready["application"]["id"]));
        let _ = self.discord.call(Method::PUT, &path, menu().iter().map(command).collect()).await;
        Ok(())
    }

    fn note_seen(&mut self, seen: u64) -> Result<()> {
        self.seen = seen;
        self.reception.agent.store.set_bookmark(&self.reception.agent.mark("discord", &self.me), &seen)
    }

    async fn catch_up(&self, chat: &str) -> Result<()> {
        let mut after = self.seen;
        for _ in 0..MISSED_PAGES {
            let page = self.history(chat, &format!("after={after}&limit={PAGE}")).await?;
            for message in &page {
                self.hear(chat.into(), message).await?;
                after = number(&message["id"]);
            }
            if page.len() < PAGE {
                break;
            }
        }
        Ok(())
    }

    /// Oldest first. It is empty where the bot may not read it.
    async fn history(&self, chat: &str, query: &str) -> Result<Vec<Value>> {
        let reading = async {
            self.discord
                .call(
                    Method::GET,
                    &format!("{}/messages?{query}", self.discord.channel(chat).await?),
                    Value::Null,
                )
                .await
        };
        let mut messages = match reading.await {
            Err(error) if error.is::<Refusal>() => Vec::new(),
            read => list(&read?).to_vec(),
        };
        messages.sort_by_key(|message| number(&message["id"]));
        Ok(messages)
    }

    async fn hear(&self, chat: String, message: &Value) -> Result<()> {
        let arrival = self.read(&chat, message);
        if arrival.letter.kind == Kind::Note || !self.reception.is_new(&arrival)? {
            return Ok(());
        }
        if mail::is_group(&chat) {
            let earlier =
                self.history(&chat, &format!("before={}&limit={HISTORY}", id(&message["id"]))).await?;
            for note in earlier
                .iter()
                .map(|message| self.read(&chat, message))
                .filter(|note| note.letter.kind == Kind::Note)
            {
                self.reception.receive(note, async |url| self.download(url).await).await?;
            }
        }
        self.reception.receive(arrival, async |url| self.download(url).await).await?;
        self.reception.agent.store.sync()
    }

    fn read(&self, chat: &str, message: &Value) -> Arrival {
        let (mut arrival, replied) =
            (arrival(message, chat.into(), &message["author"]), &message["referenced_message"]);
        let is_me = |user: &Value| user["id"] == *self.me;
        // The other types are Discord's own notices.
        let is_said = matches!(message["type"].as_u64(), None | Some(0 | 19)) && !is_me(&message["author"]);
        let wakes =
            !mail::is_group(chat) || list(&message["mentions"]).iter().chain([&replied["author"]]).any(is_me);
        let named = |said: String, user: &Value| {
            said.replace(&format!("<@{}>", id(&user["id"])), &format!("@{}", name(user)))
        };
        let said =
            text(&message["content"]).trim().trim_start_matches(&format!("<@{}>", self.me)).trim_start();
        let said = if said.is_empty() { text(&message["content"]) } else { said };
        arrival.letter = Letter {
            kind: if wakes && is_said { Kind::Message } else { Kind::Note },
            text: list(&message["mentions"]).iter().fold(said.into(), named),
            message: Some(id(&message["id"])),
            quote: replied
                .is_object()
                .then(|| format!("{}: {}", name(&replied["author"]), text(&replied["content"]))),
            ..arrival.letter
        };
        let attachment = |file: &Value| Attachment {
            name: text(&file["filename"]).into(),
            bytes: file["size"].as_u64().unwrap_or(0),
            source: text(&file["url"]).into(),
        };
        arrival.attachments = list(&message["attachments"]).iter().map(attachment).collect();
        arrival
    }

    async fn download(&self, url: &str) -> Result<Bytes> {
        let response = self.discord.upstream.ask(Request::get(url).body(Bytes::new())?).await?;
        ensure!(response.status().is_success(), "Discord answered {}", response.status());
        Ok(response.into_body())
    }

    /// A command, or a button. Discord wants an answer within three seconds.
    async fn interact(&self, event: &Value) -> Result<()> {
        let (user, data) = (event.get("user").unwrap_or(&event["member"]["user"]), &event["data"]);
        let (mut arrival, button) =
            (arrival(event, chat_of(event, &user["id"]), user), data["custom_id"].as_str());
        let command = format!("/{} {}", text(&data["name"]), text(&data["options"][0]["value"]));
        arrival.letter.text = button.unwrap_or(command.trim()).into();
        let aside = |text: &str| json!({ "type": 4, "data": { "content": text, "flags": EPHEMERAL, "allowed_mentions": { "parse": [] } } });
        let answer = match button {
            Some(_) => self
                .reception
                .press(arrival)?
                .map_or(json!({ "type": 7, "data": { "components": [] } }), aside),
            None if self.reception.is_new(&arrival)? => {
                self.reception.admit(arrival).map(|()| aside(&command))?
            }
            None => aside("This agent does not listen to you."),
        };
        let path = format!("interactions/{}/{}/callback", id(&event["id"]), text(&event["token"]));
        let _ = self.discord.call(Method::POST, &path, answer).await;
        Ok(())
    }
}
