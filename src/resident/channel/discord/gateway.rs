//! The connection that Discord's events come over: heartbeats, and resuming after a break.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{SinkExt, StreamExt};
use http::Method;
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::Role;
use url::Url;

use super::super::{Refusal, text};
use super::Discord;
use crate::resident::keeper::Backoff;
use crate::resident::reception::Reception;

/// Guilds, messages and reactions there and in direct chats, and the messages' content.
const INTENTS: u32 = 1 | 1 << 9 | 1 << 10 | 1 << 12 | 1 << 13 | 1 << 15;
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
const IDENTIFY_GAP: Duration = Duration::from_secs(5);

mod op {
    pub const DISPATCH: u64 = 0;
    pub const HEARTBEAT: u64 = 1;
    pub const IDENTIFY: u64 = 2;
    pub const RESUME: u64 = 6;
    pub const RECONNECT: u64 = 7;
    pub const INVALID_SESSION: u64 = 9;
    pub const HELLO: u64 = 10;
    pub const ACKNOWLEDGED: u64 = 11;
}

struct Session {
    id: String,
    url: String,
    sequence: Value,
    /// Tries since it last worked.
    failures: u32,
}

pub async fn attend(
    discord: &Discord,
    reception: &Reception,
    dispatches: UnboundedSender<Value>,
) -> Result<Infallible> {
    let (mut session, mut backoff) = (None::<Session>, Backoff::default());
    loop {
        match connect(discord, &mut session, &dispatches).await {
            Err(error) if error.is::<Refusal>() || session.is_none() => return Err(error),
            Err(error) => _ = reception.is_cut_off("discord", &error),
            Ok(()) => {}
        }
        // Its own address may be gone for good.
        session.take_if(|session| session.failures > 3);
        sleep(backoff.next()).await;
    }
}

/// Returns when Discord asks for a new connection. Ours ends without a closing frame, which would end the session.
async fn connect(
    discord: &Discord,
    session: &mut Option<Session>,
    dispatches: &UnboundedSender<Value>,
) -> Result<()> {
    let address = match session {
        Some(session) => session.url.clone(),
        None => first_address(discord).await?,
    };
    session.iter_mut().for_each(|session| session.failures += 1);
    let mut url: Url = address.replacen("ws", "http", 1).parse().context("Discord named no gateway")?;
    ensure!(
        url.scheme() == "https" || discord.url.starts_with("http:"),
        "Discord named a gateway without TLS"
    );
    url.set_query(Some("v=10&encoding=json"));
    let mut socket =
        WebSocketStream::from_raw_socket(discord.upstream.open_socket(&url).await?, Role::Client, None).await;
    let (mut period, mut beat, mut is_answered) = (HELLO_TIMEOUT, Instant::now() + HELLO_TIMEOUT, false);
    loop {
        let frame = tokio::select! {
            biased;
            frame = socket.next() => frame.context("the gateway hung up")??,
            () = sleep_until(beat) => {
                ensure!(std::mem::take(&mut is_answered), "the gateway has stopped answering");
                beat = Instant::now() + period;
                json!({ "op": op::HEARTBEAT }).to_string().into()
            }
        };
        let event: Value = match frame {
            Message::Text(json) => serde_json::from_str(&json)?,
            Message::Close(close) => return closed(close.map_or(0, |close| close.code.into()), session),
            _ => continue,
        };
        let token = discord.token.expose_secret();
        let (op, data) = match event["op"].as_u64().unwrap_or(u64::MAX) {
            op::HEARTBEAT => {
                (op::HEARTBEAT, session.as_ref().map_or(Value::Null, |session| session.sequence.clone()))
            }
            op::HELLO => {
                period = Duration::from_millis(
                    event["d"]["heartbeat_interval"].as_u64().context("the gateway gave no interval")?,
                );
                (beat, is_answered) = (Instant::now() + period.mul_f64(fastrand::f64()), true);
                match session {
                    Some(Session { id, sequence, .. }) => {
                        (op::RESUME, json!({ "token": token, "session_id": id, "seq": sequence }))
                    }
                    None => {
                        let properties =
                            json!({ "os": "linux", "browser": "steading", "device": "steading" });
                        (
                            op::IDENTIFY,
                            json!({ "token": token, "intents": INTENTS, "properties": properties }),
                        )
                    }
                }
            }
            op::RECONNECT => return Ok(()),
            op::INVALID_SESSION => {
                session.take_if(|_| event["d"] != true);
                return Ok(());
            }
            other => {
                is_answered |= other == op::ACKNOWLEDGED;
                if other == op::DISPATCH {
                    note(&event, session);
                    dispatches.send(event)?;
                }
                continue;
            }
        };
        socket.send(json!({ "op": op, "d": data }).to_string().into()).await?;
    }
}

async fn first_address(discord: &Discord) -> Result<String> {
    discord.pace.take("identify", IDENTIFY_GAP).await;
    let gateway = discord.call(Method::GET, "gateway/bot", Value::Null).await?;
    // Past its daily starts, Discord would reset the token.
    let starts = &gateway["session_start_limit"];
    ensure!(starts["remaining"] != 0, "the bot has used up today's connections");
    Ok(text(&gateway["url"]).to_owned())
}

fn note(event: &Value, session: &mut Option<Session>) {
    if event["t"] == "READY" {
        let (id, url) =
            (text(&event["d"]["session_id"]).into(), text(&event["d"]["resume_gateway_url"]).into());
        *session = Some(Session { id, url, sequence: Value::Null, failures: 0 });
    }
    session.iter_mut().for_each(|session| (session.sequence, session.failures) = (event["s"].clone(), 0));
}

fn closed(code: u16, session: &mut Option<Session>) -> Result<()> {
    match code {
        4004 => bail!(Refusal("Discord does not take the token".into())),
        4014 => {
            bail!(Refusal("turn on the bot's Message Content Intent, in Discord's developer portal".into()))
        }
        4010..=4013 => bail!(Refusal(format!("the gateway has refused the bot, with {code}"))),
        4007 | 4009 => *session = None,
        _ => {}
    }
    Ok(())
}
