//! A mock of Telegram's Bot API, which enforces its documented limits and its rules for HTML.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{Answer, Request, Server};

pub const TELEGRAM_TOKEN: &str = "99:AAtoken-5e1c";
const TAGS: [&str; 8] = ["a", "b", "blockquote", "code", "i", "pre", "s", "u"];

pub struct Telegram {
    pub url: String,
    shared: Arc<(Mutex<Bot>, Condvar)>,
}

#[derive(Default)]
pub struct Bot {
    updates: Vec<Value>,
    count: i64,
    /// Each method that has succeeded, with its fields.
    pub calls: Vec<(String, Value)>,
    sent: Vec<(Instant, Value)>,
    /// Breaches of its rules.
    pub faults: Vec<String>,
    /// Each is given once, to the next call of its method.
    pub setbacks: Vec<(&'static str, u16, Value)>,
    pub polls: usize,
}

impl Telegram {
    pub fn start() -> std::io::Result<Self> {
        let shared = Arc::new((Mutex::new(Bot::default()), Condvar::new()));
        let mock = Self { url: String::new(), shared: shared.clone() };
        Ok(Self { url: Server::answering(move |request| mock.answer(request))?.url, shared })
    }

    pub fn bot(&self) -> MutexGuard<'_, Bot> {
        self.shared.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A chat below zero is a group. Returns the message's id.
    pub fn write(&self, user: i64, chat: i64, mut message: Value) -> i64 {
        let id = self.bot().count + 1;
        (message["message_id"], message["date"]) = (json!(id), json!(1_800_000_000));
        message["from"] = json!({ "id": user, "is_bot": false, "first_name": format!("User{user}") });
        message["chat"] = json!({ "id": chat, "type": if chat < 0 { "supergroup" } else { "private" } });
        self.update(json!({ "message": message }));
        id
    }

    pub fn update(&self, mut update: Value) {
        let mut bot = self.bot();
        bot.count += 1;
        update["update_id"] = json!(bot.count);
        bot.updates.push(update);
        self.shared.1.notify_all();
    }

    /// The fields of each call of it.
    pub fn calls(&self, method: &str) -> Vec<Value> {
        self.bot().calls.iter().filter(|(name, _)| name == method).map(|(_, fields)| fields.clone()).collect()
    }

    fn answer(&self, request: &Request) -> Answer {
        let reply = |status, body: Value| Answer::Status(status, Vec::new(), body.to_string());
        if let Some(file) = request.path.strip_prefix(&format!("/file/bot{TELEGRAM_TOKEN}/")) {
            return Answer::Status(200, Vec::new(), format!("content of {file}"));
        }
        let Some(method) = request.path.strip_prefix(&format!("/bot{TELEGRAM_TOKEN}/")) else {
            return reply(
                401,
                json!({ "ok": false, "description": format!("Unauthorized at {}", request.path) }),
            );
        };
        let (fields, mut bot) = (request.fields(), self.bot());
        if let Some(place) = bot.setbacks.iter().position(|setback| setback.0 == method) {
            let (_, status, body) = bot.setbacks.remove(place);
            return reply(status, body);
        } else if let Err(fault) = bot.check(method, &fields) {
            bot.faults.push(fault.clone());
            return reply(400, json!({ "ok": false, "description": fault }));
        }
        let result = match method {
            "getUpdates" => {
                bot.polls += 1;
                bot.updates.retain(|update| update["update_id"].as_i64() >= fields["offset"].as_i64());
                let patience = Duration::from_secs(fields["timeout"].as_u64().unwrap_or(0));
                let waited = self.shared.1.wait_timeout_while(bot, patience, |bot| bot.updates.is_empty());
                let updates: Value = waited
                    .unwrap_or_else(PoisonError::into_inner)
                    .0
                    .updates
                    .iter()
                    .take(100)
                    .cloned()
                    .collect();
                return reply(200, json!({ "ok": true, "result": updates }));
            }
            "getMe" => json!({ "id": 99, "is_bot": true, "first_name": "Bot", "username": "Test_bot" }),
            "getFile" => json!({ "file_path": fields["file_id"] }),
            _ if method.starts_with("send") && method != "sendChatAction" => {
                json!({ "message_id": 5000 + bot.sent.len(), "date": 1_800_000_000, "chat": { "id": fields["chat_id"], "type": "private" } })
            }
            _ => json!(true),
        };
        bot.calls.push((method.into(), fields));
        reply(200, json!({ "ok": true, "result": result }))
    }
}

impl Bot {
    fn check(&mut self, method: &str, fields: &Value) -> Result<(), String> {
        let ensure =
            |holds: bool, fault: &str| if holds { Ok(()) } else { Err(format!("{fault}: {fields:.300}")) };
        if !["sendMessage", "sendPhoto", "sendDocument", "editMessageText"].contains(&method) {
            return Ok(());
        }
        let recent = |seconds| {
            self.sent.iter().filter(move |(time, _)| time.elapsed() < Duration::from_millis(seconds))
        };
        let (chat, text) = (&fields["chat_id"], fields["text"].as_str().unwrap_or("-"));
        ensure(recent(900).count() < 30 && recent(500).all(|(_, other)| other != chat), "too many requests")?;
        ensure(
            chat.as_i64() >= Some(0) || recent(60_000).filter(|(_, other)| other == chat).count() < 20,
            "too many in a group",
        )?;
        ensure((1..=4096).contains(&text.encode_utf16().count()), "message is empty or too long")?;
        let buttons = fields["reply_markup"]["inline_keyboard"][0].as_array().into_iter().flatten();
        ensure(
            buttons.filter_map(|button| button["callback_data"].as_str()).all(|data| data.len() <= 64),
            "BUTTON_DATA_INVALID",
        )?;
        ensure(fields["parse_mode"] != "HTML" || is_sound(text), "can't parse entities")?;
        self.sent.push((Instant::now(), chat.clone()));
        Ok(())
    }
}

fn is_sound(html: &str) -> bool {
    let mut open = Vec::new();
    let has_sound_tags = html.split('<').skip(1).all(|piece| match piece.split_once('>') {
        Some((tag, text)) if !text.contains('>') => match tag.strip_prefix('/') {
            Some(name) => open.pop() == Some(name),
            None => TAGS.contains(open.push_mut(tag.split(' ').next().unwrap_or_default())),
        },
        _ => false,
    });
    let is_entity = |rest: &str| ["lt;", "gt;", "amp;", "quot;"].iter().any(|name| rest.starts_with(name));
    has_sound_tags && open.is_empty() && html.split('&').skip(1).all(is_entity)
}
