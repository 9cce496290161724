//! Telegram's Bot API, by long polling. An update is confirmed only once it is on the disk.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use broker::Upstream;
use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::pace::Pace;
use super::{Channel, Part, Refusal, id, list, markup, text};
use crate::resident::mail::{self, Kind, Letter};
use crate::resident::reception::{Arrival, Attachment, Reception};
use crate::resident::worker::menu;

const API_URL: &str = "https://api.telegram.org";
const MESSAGE_LENGTH: usize = 4096;
const POLL_SECONDS: u32 = 50;
/// After a poll that brought nothing, in case it was not held.
const POLL_PAUSE: Duration = Duration::from_millis(100);
/// A message a second in a chat, 20 a minute in a group, and 30 a second in all.
const CHAT_GAP: Duration = Duration::from_secs(1);
const GROUP_GAP: Duration = Duration::from_secs(3);
const GAP: Duration = Duration::from_millis(35);
const TRIES: usize = 5;
const MEDIA: [(&str, &str); 7] = [
    ("document", "file"),
    ("photo", "photo.jpg"),
    ("voice", "voice.ogg"),
    ("audio", "audio.mp3"),
    ("video", "video.mp4"),
    ("video_note", "video.mp4"),
    ("sticker", "sticker.webp"),
];

pub struct Telegram {
    upstream: Upstream,
    url: String,
    token: SecretString,
    pace: Pace,
}

impl Telegram {
    pub fn new(upstream: Upstream, url: Option<&str>, token: SecretString) -> Self {
        Self { upstream, url: url.unwrap_or(API_URL).into(), token, pace: Pace::default() }
    }

    async fn call(&self, method: &str, fields: Value) -> Result<Value> {
        self.upload(method, &fields, None).await
    }

    async fn upload(
        &self,
        method: &str,
        fields: &Value,
        file: Option<(&str, &(String, Bytes))>,
    ) -> Result<Value> {
        let ((body, kind), chat) = (super::body(fields, file), fields.get("chat_id").map(id));
        let is_message =
            method.starts_with("send") && method != "sendChatAction" || method.starts_with("edit");
        let limit = chat.filter(|_| is_message).unwrap_or(method.into());
        let gap = match limit.as_bytes() {
            [b'-', ..] => GROUP_GAP,
            _ if is_message => CHAT_GAP,
            _ if method == "sendChatAction" => GAP,
            _ => Duration::ZERO,
        };
        for _ in 0..TRIES {
            self.pace.take(&limit, gap).await;
            if is_message {
                self.pace.take("", GAP).await;
            }
            let request = Request::post(self.address("bot", method)).header(header::CONTENT_TYPE, &kind);
            let response = self.ask(request.body(body.clone())).await?;
            self.pace.hold(&limit, gap.as_secs_f64());
            let (status, mut answer) =
                (response.status(), serde_json::from_slice::<Value>(response.body()).unwrap_or_default());
            let reason =
                self.scrubbed(&format!("Telegram answered {status}: {:.300}", text(&answer["description"])));
            match status {
                _ if answer["ok"] == true => return Ok(answer["result"].take()),
                StatusCode::TOO_MANY_REQUESTS => {
                    self.pace.hold(&limit, answer["parameters"]["retry_after"].as_f64().unwrap_or(5.0))
                }
                StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN | StatusCode::PAYLOAD_TOO_LARGE => {
                    bail!(Refusal(reason))
                }
                _ => bail!(reason),
            }
        }
        bail!("Telegram has put {method} off {TRIES} times")
    }

    fn address(&self, start: &str, end: &str) -> String {
        format!("{}/{start}{}/{end}", self.url, self.token.expose_secret())
    }

    /// The address holds the token, and an error may hold the address.
    async fn ask(&self, request: http::Result<Request<Bytes>>) -> Result<Response<Bytes>> {
        let answer =
            self.upstream.ask(request.context("its token or api_url cannot be part of an address")?).await;
        answer.map_err(|error| anyhow!(self.scrubbed(&format!("{error:#}"))))
    }

    fn scrubbed(&self, text: &str) -> String {
        text.replace(self.token.expose_secret(), "[the token]")
    }

    async fn download(&self, file: &str) -> Result<Bytes> {
        let found = self.call("getFile", json!({ "file_id": file })).await?;
        let response = self
            .ask(Request::get(self.address("file/bot", text(&found["file_path"]))).body(Bytes::new()))
            .await?;
        ensure!(response.status().is_success(), "Telegram answered {}", response.status());
        Ok(response.into_body())
    }

    async fn hear(&self, update: &Value, me: &Value, reception: &Reception) -> Result<()> {
        let (press, reaction) = (&update["callback_query"], &update["message_reaction"]);
        let message =
            [&update["message"], &press["message"], reaction].into_iter().find(|part| part.is_object());
        let Some(message) = message else { return Ok(()) };
        let from =
            [&press["from"], &reaction["user"], &message["from"]].into_iter().find(|user| user.is_object());
        let (from, place, number) =
            (from.unwrap_or(&Value::Null), id(&message["chat"]["id"]), id(&message["message_id"]));
        let topic = if message["is_topic_message"] == true {
            format!(":{}", message["message_thread_id"])
        } else {
            String::new()
        };
        let chat = if message["chat"]["type"] == "private" {
            format!("telegram:dm:{place}")
        } else {
            format!("telegram:group:{place}{topic}")
        };
        let time = message["date"]
            .as_i64()
            .and_then(|date| jiff::Timestamp::from_second(date).ok())
            .unwrap_or_default();
        let mut arrival = Arrival {
            key: format!("telegram {} {place} {number}", me["id"]),
            user: (from["id"].as_u64().unwrap_or_default(), text(&from["first_name"]).into()),
            letter: Letter { time, ..Letter::default() },
            attachments: Vec::new(),
            chat,
        };
        if press.is_object() {
            (arrival.key, arrival.letter.text) =
                (format!("telegram press {}", id(&press["id"])), text(&press["data"]).into());
            let refusal = reception.press(arrival)?;
            let _ = self
                .call(
                    "answerCallbackQuery",
                    json!({ "callback_query_id": press["id"], "text": refusal.unwrap_or_default() }),
                )
                .await;
            if refusal.is_none() {
                let _ = self
                    .call(
                        "editMessageReplyMarkup",
                        json!({ "chat_id": message["chat"]["id"], "message_id": message["message_id"] }),
                    )
                    .await;
            }
            return Ok(());
        } else if reaction.is_object() {
            let emoji: String =
                list(&reaction["new_reaction"]).iter().map(|one| text(&one["emoji"])).collect();
            return reception.note_reaction(arrival, &number, &emoji);
        }
        // In a topic, each message replies to the one that opened it.
        let replied = Some(&message["reply_to_message"])
            .filter(|earlier| earlier.is_object() && earlier.get("forum_topic_created").is_none());
        let (said, mention) = (words(message), format!("@{}", text(&me["username"])).to_lowercase());
        let command =
            said.split_whitespace().next().filter(|word| word.starts_with('/')).map(str::to_lowercase);
        let is_named = said
            .to_lowercase()
            .split(|c: char| !c.is_alphanumeric() && !"_@".contains(c))
            .any(|word| word.ends_with(&mention));
        let wakes = !mail::is_group(&arrival.chat)
            || is_named
            || command.as_ref().is_some_and(|word| !word.contains('@'))
            || replied.is_some_and(|earlier| earlier["from"]["id"] == me["id"]);
        arrival.letter = Letter {
            kind: if wakes { Kind::Message } else { Kind::Note },
            text: match command.as_ref().and_then(|word| word.strip_suffix(&mention)) {
                Some(name) => {
                    format!("{name} {}", said.split_once(char::is_whitespace).unwrap_or_default().1)
                }
                None => said.into(),
            },
            message: Some(number),
            quote: replied
                .map(|earlier| format!("{}: {}", text(&earlier["from"]["first_name"]), words(earlier))),
            ..arrival.letter
        };
        let attachment = |(kind, name): (&str, &str)| {
            // A photo comes in several sizes, the largest last.
            let file = list(&message[kind]).last().unwrap_or(&message[kind]);
            let name = file["file_name"].as_str().unwrap_or(name).into();
            Some(Attachment {
                name,
                bytes: file["file_size"].as_u64().unwrap_or(0),
                source: file["file_id"].as_str()?.into(),
            })
        };
        arrival.attachments = MEDIA.into_iter().filter_map(attachment).collect();
        reception.receive(arrival, async |file| self.download(file).await).await
    }
}

fn words(message: &Value) -> &str {
    message["text"].as_str().unwrap_or(text(&message["caption"]))
}

/// `more`, with the chat's id and perhaps its topic.
fn to(chat: &str, mut more: Value) -> Value {
    for (name, part) in ["chat_id", "message_thread_id"].into_iter().zip(chat.split(':').skip(2)) {
        more[name] = number(part);
    }
    more
}

fn number(id: &str) -> Value {
    id.parse::<i64>().ok().into()
}

#[async_trait(?Send)]
impl Channel for Telegram {
    async fn listen(&self, reception: &Reception) -> Result<Infallible> {
        let (me, mut offset) = (self.call("getMe", json!({})).await?, 0);
        let commands: Vec<_> =
            menu().iter().map(|(name, about)| json!({ "command": name, "description": about })).collect();
        let _ = self.call("setMyCommands", json!({ "commands": commands })).await;
        let mut timeout = 0;
        loop {
            let wanted = ["message", "callback_query", "message_reaction"];
            let updates = self
                .call(
                    "getUpdates",
                    json!({ "offset": offset, "timeout": timeout, "allowed_updates": wanted }),
                )
                .await?;
            reception.is_connected("telegram");
            // After a quiet week the numbers start anywhere, so no offset is kept once it has been heard.
            (offset, timeout) = (0, POLL_SECONDS);
            for update in list(&updates) {
                self.hear(update, &me, reception).await?;
                offset = update["update_id"].as_i64().unwrap_or_default() + 1;
            }
            if offset == 0 { tokio::time::sleep(POLL_PAUSE).await } else { reception.agent.store.sync()? }
        }
    }

    fn split(&self, text: &str) -> Vec<String> {
        // Either form may be the one that is sent.
        markup::split(text, MESSAGE_LENGTH, |piece| {
            std::cmp::max_by_key(markup::html(piece), piece.to_owned(), |text| text.encode_utf16().count())
        })
    }

    async fn send(&self, chat: &str, part: Part<'_>, _: &str) -> Result<String> {
        let mut fields = to(chat, json!({}));
        if let Some(message) = part.reply_to.map(number).filter(Value::is_number) {
            fields["reply_parameters"] =
                json!({ "message_id": message, "allow_sending_without_reply": true });
        }
        if let Some(post) = part.end_of.filter(|post| !post.buttons.is_empty()) {
            let row: Vec<_> = post
                .buttons
                .iter()
                .map(|(label, command)| json!({ "text": label, "callback_data": command }))
                .collect();
            fields["reply_markup"] = json!({ "inline_keyboard": [row] });
        }
        let ways = match &part.file {
            Some(file) => {
                let is_photo =
                    [".png", ".jpg", ".jpeg", ".webp"].iter().any(|end| file.0.to_lowercase().ends_with(end));
                let ways = [
                    ("sendPhoto", fields.clone(), Some(("photo", file))),
                    ("sendDocument", fields, Some(("document", file))),
                ];
                ways.into_iter().skip(usize::from(!is_photo)).collect()
            }
            None => {
                // Telegram would fetch the link, past the broker.
                (fields["link_preview_options"], fields["text"]) =
                    (json!({ "is_disabled": true }), json!(part.text));
                let mut marked = fields.clone();
                (marked["text"], marked["parse_mode"]) = (json!(markup::html(&part.text)), json!("HTML"));
                vec![("sendMessage", marked, None), ("sendMessage", fields, None)]
            }
        };
        let mut sent = Ok(Value::Null);
        for (method, fields, file) in ways {
            sent = self.upload(method, &fields, file).await;
            if !sent.as_ref().is_err_and(|error| error.is::<Refusal>()) {
                break;
            }
        }
        Ok(id(&sent?["message_id"]))
    }

    async fn edit(&self, chat: &str, message: &str, text: &str) -> Result<()> {
        let more = json!({ "message_id": number(message), "text": markup::html(text), "parse_mode": "HTML", "link_preview_options": { "is_disabled": true } });
        self.call("editMessageText", to(chat, more)).await.map(drop)
    }

    async fn delete(&self, chat: &str, message: &str) -> Result<()> {
        self.call("deleteMessage", to(chat, json!({ "message_id": number(message) }))).await.map(drop)
    }

    async fn react(&self, chat: &str, message: &str, emoji: &str) -> Result<()> {
        let reaction = json!([{ "type": "emoji", "emoji": emoji.trim_end_matches('\u{fe0f}') }]);
        self.call(
            "setMessageReaction",
            to(chat, json!({ "message_id": number(message), "reaction": reaction })),
        )
        .await
        .map(drop)
    }

    async fn show_typing(&self, chat: &str) -> Result<()> {
        self.call("sendChatAction", to(chat, json!({ "action": "typing" }))).await.map(drop)
    }
}
