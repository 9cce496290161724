//! A mock of Discord's gateway and REST API, which enforces their documented limits.

use std::collections::HashMap;
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use testkit::{Answer, Request, Server};
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::{self, Message};

pub const TOKEN: &str = "MTIz.discord-token";
pub const BOT: &str = "99";
/// The guild is 5. A user's direct channel is their id, and a hundred.
pub const CHANNEL: u64 = 50;
const WINDOW: Duration = Duration::from_millis(400);
const PER_WINDOW: usize = 3;

pub struct Discord {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    gateway: String,
    messages: Vec<Value>,
    /// Those of the present session. Each one's number is its place, from 1.
    events: Vec<Value>,
    /// Each request's method and path, and its fields.
    pub calls: Vec<(String, Value)>,
    /// The opcodes that it has received.
    pub received: Vec<u64>,
    /// It closes the connection with this code.
    pub closes: Option<u16>,
    pub ignores_heartbeats: bool,
    pub refuses_once: bool,
    windows: HashMap<String, (Instant, usize)>,
    faults: Vec<String>,
}

impl Discord {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State {
            gateway: format!("ws://{}", listener.local_addr().unwrap()),
            ..State::default()
        }));
        let (for_rest, for_gateway) = (state.clone(), state.clone());
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|connection| drop(attend(connection, &for_gateway)))
        });
        Self {
            url: Server::answering(move |request| for_rest.lock().unwrap().answer(request)).unwrap().url,
            state,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Returns its id.
    pub fn write(&self, user: u64, channel: u64, text: &str, mut message: Value) -> String {
        let mut state = self.state();
        let id = state.next_id();
        (message["id"], message["channel_id"], message["content"]) =
            (json!(id), json!(channel.to_string()), json!(text));
        message["author"] = json!({ "id": user.to_string(), "username": format!("user{user}") });
        message["mentions"] =
            Value::from_iter(text.contains("<@99>").then(|| json!({ "id": BOT, "username": "bot" })));
        state.messages.push(message.clone());
        if channel == CHANNEL {
            message["guild_id"] = json!("5");
        }
        state.dispatch("MESSAGE_CREATE", message);
        id
    }

    pub fn delete(&self, id: &str) {
        let mut state = self.state();
        state.messages.retain(|message| message["id"] != id);
        state.dispatch("MESSAGE_DELETE", json!({ "id": id }));
    }

    pub fn calls(&self, start: &str) -> Vec<Value> {
        self.state()
            .calls
            .iter()
            .filter(|(call, _)| call.starts_with(start))
            .map(|(_, fields)| fields.clone())
            .collect()
    }
}

impl Drop for Discord {
    fn drop(&mut self) {
        let faults = self.state().faults.clone();
        assert!(std::thread::panicking() || faults.is_empty(), "{faults:?}");
    }
}

impl State {
    pub fn dispatch(&mut self, kind: &str, data: Value) {
        self.events.push(json!({ "op": 0, "t": kind, "s": self.events.len() + 1, "d": data }));
    }

    fn next_id(&self) -> String {
        let time = jiff::Timestamp::now().as_millisecond() as u64 - 1_420_070_400_000;
        (time << 22 | (self.calls.len() + self.events.len()) as u64).to_string()
    }

    fn answer(&mut self, request: &Request) -> Answer {
        let (fields, (path, query)) =
            (request.fields(), request.path.split_once('?').unwrap_or((&request.path, "")));
        let (message, parts) =
            (fields.get("payload_json").unwrap_or(&fields), Vec::from_iter(path[1..].split('/')));
        let window = self.windows.entry(format!("{} {path}", request.method)).or_insert((Instant::now(), 0));
        *window = if window.0.elapsed() < WINDOW { (window.0, window.1 + 1) } else { (Instant::now(), 1) };
        let (left, reset) =
            (PER_WINDOW.checked_sub(window.1), WINDOW.saturating_sub(window.0.elapsed()).as_secs_f64());
        let is_message = request.method == "POST" && parts.last() == Some(&"messages");
        let faults = [
            (left.is_none(), "past the rate limit"),
            (request.header("authorization") != Some(&format!("Bot {TOKEN}")), "no token"),
            (!request.header("user-agent").unwrap().starts_with("DiscordBot ("), "no user agent"),
            (message["content"].as_str().is_some_and(|text| text.chars().count() > 2000), "too long"),
            (is_message && message["allowed_mentions"] != json!({ "parse": [] }), "it could ping everyone"),
            (message["nonce"].as_str().is_some_and(|nonce| nonce.len() > 25), "the nonce is too long"),
            (
                fields.as_array().is_some_and(|all| {
                    all.iter().any(|one| one["description"].as_str().unwrap().len() > 100)
                }),
                "a long description",
            ),
        ];
        self.faults.extend(faults.iter().filter(|(is, _)| *is).map(|(_, fault)| format!("{path}: {fault}")));
        if is_message && std::mem::take(&mut self.refuses_once) {
            return Answer::Status(
                429,
                Vec::new(),
                json!({ "retry_after": 0.5, "global": true }).to_string(),
            );
        }
        let body = match (request.method.as_str(), &parts[..]) {
            ("GET", ["gateway", "bot"]) => {
                json!({ "url": self.gateway, "session_start_limit": { "remaining": 999 } })
            }
            ("POST", ["users", "@me", "channels"]) => {
                json!({ "id": (100 + fields["recipient_id"].as_str().unwrap().parse::<u64>().unwrap()).to_string() })
            }
            ("GET", ["channels", channel, "messages"]) => self.history(channel, query),
            _ => json!({ "id": self.next_id() }),
        };
        self.calls.push((format!("{} {path}", request.method), fields));
        let headers = vec![
            ("x-ratelimit-remaining", left.unwrap_or(0).to_string()),
            ("x-ratelimit-reset-after", format!("{:.3}", reset + 0.001)),
        ];
        Answer::Status(200, headers, body.to_string())
    }

    /// Newest first.
    fn history(&self, channel: &str, query: &str) -> Value {
        let given = |name| query.split('&').find_map(|pair| pair.strip_prefix(name)?.parse::<u64>().ok());
        let range = given("after=").unwrap_or(0) + 1..given("before=").unwrap_or(u64::MAX);
        let fits = |message: &&Value| {
            message["channel_id"] == channel
                && range.contains(&message["id"].as_str().unwrap().parse().unwrap())
        };
        let (all, most) = (
            Vec::from_iter(self.messages.iter().filter(fits).cloned()),
            given("limit=").unwrap().min(100) as usize,
        );
        let skipped = if given("after=").is_some() { 0 } else { all.len().saturating_sub(most) };
        all.into_iter().skip(skipped).take(most).rev().collect()
    }
}

fn attend(connection: TcpStream, state: &Mutex<State>) -> anyhow::Result<()> {
    let (mut socket, mut sent) = (tungstenite::accept(connection)?, None);
    socket.get_ref().set_read_timeout(Some(Duration::from_millis(5)))?;
    socket.send(json!({ "op": 10, "d": { "heartbeat_interval": 1000 } }).to_string().into())?;
    loop {
        let heard: Value = match socket.read() {
            Ok(Message::Text(json)) => serde_json::from_str(&json)?,
            Err(tungstenite::Error::Io(error)) if error.kind() == std::io::ErrorKind::WouldBlock => {
                Value::Null
            }
            other => other.map(|_| Value::Null)?,
        };
        let mut state = state.lock().unwrap();
        state.received.extend(heard["op"].as_u64());
        match heard["op"].as_u64() {
            Some(1) if !std::mem::take(&mut state.ignores_heartbeats) => {
                socket.send(json!({ "op": 11 }).to_string().into())?
            }
            Some(2) if heard["d"]["token"] == TOKEN => {
                let latest = state.messages.last().map(|message| message["id"].clone());
                let ready = json!({ "user": { "id": BOT }, "application": { "id": BOT }, "guilds": [{ "id": "5" }], "session_id": "s", "resume_gateway_url": state.gateway });
                (state.events, sent) = (Vec::new(), Some(0));
                state.dispatch("READY", ready);
                state.dispatch("GUILD_CREATE", json!({ "id": "5", "channels": [{ "id": CHANNEL.to_string(), "last_message_id": latest }] }));
            }
            Some(6) if heard["d"]["session_id"] == "s" => {
                sent = heard["d"]["seq"].as_u64().map(|count| count as usize);
                state.dispatch("RESUMED", json!({}));
            }
            _ => {}
        }
        if let Some(code) = sent.and_then(|_| state.closes.take()) {
            return Ok(socket.close(Some(CloseFrame { code: code.into(), reason: "".into() }))?);
        } else if let Some(sent) = &mut sent {
            state.events[std::mem::replace(sent, state.events.len())..]
                .iter()
                .try_for_each(|event| socket.send(event.to_string().into()))?;
        }
    }
}
