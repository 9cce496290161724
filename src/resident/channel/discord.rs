//! Discord's REST API. Events come over its gateway.

mod events;
mod gateway;

use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use broker::Upstream;
use bytes::Bytes;
use http::{HeaderValue, Method, Request, StatusCode, header};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::pace::Pace;
use super::{Channel, Part, Refusal, id, markup, plain_name, text};
use crate::resident::reception::Reception;

const API_URL: &str = "https://discord.com/api/v10";
const USER_AGENT: &str = concat!("DiscordBot (steading, ", env!("CARGO_PKG_VERSION"), ")");
const MESSAGE_LENGTH: usize = 2000;
/// Fifty requests a second in all.
const GAP: Duration = Duration::from_millis(21);
const TRIES: usize = 5;
/// Discord would fetch a link, past the broker.
const SUPPRESS_EMBEDS: u32 = 1 << 2;

pub struct Discord {
    upstream: Upstream,
    url: String,
    token: SecretString,
    pace: Pace,
    /// Each user's channel for direct messages.
    directs: RefCell<HashMap<String, String>>,
}

impl Discord {
    pub fn new(upstream: Upstream, url: Option<&str>, token: SecretString) -> Self {
        Self {
            upstream,
            url: url.unwrap_or(API_URL).into(),
            token,
            pace: Pace::default(),
            directs: Default::default(),
        }
    }

    async fn call(&self, method: Method, path: &str, fields: Value) -> Result<Value> {
        self.upload(method, path, &fields, None).await
    }

    async fn upload(
        &self,
        method: Method,
        path: &str,
        fields: &Value,
        file: Option<&(String, Bytes)>,
    ) -> Result<Value> {
        let (body, kind) = match file {
            Some(file) => super::body(&json!({ "payload_json": fields }), Some(("files[0]", file))),
            None => super::body(fields, None),
        };
        // Routes can share a limit, but only within one channel.
        let limit = path
            .split(['/', '?'])
            .take(if path.starts_with("channels/") { 2 } else { 1 })
            .collect::<Vec<_>>()
            .join("/");
        let mut login = HeaderValue::try_from(format!("Bot {}", self.token.expose_secret()))
            .context("its token cannot be one")?;
        login.set_sensitive(true);
        for _ in 0..TRIES {
            self.pace.take(&limit, Duration::ZERO).await;
            self.pace.take("", GAP).await;
            let request = Request::builder().method(&method).uri(format!("{}/{path}", self.url));
            let request =
                request.header(header::AUTHORIZATION, &login).header(header::USER_AGENT, USER_AGENT);
            let request = if fields.is_null() {
                request.header(header::CONTENT_LENGTH, 0).body(Bytes::new())
            } else {
                request.header(header::CONTENT_TYPE, &kind).body(body.clone())
            };
            let response = self.upstream.ask(request?).await?;
            let number = |name| response.headers().get(name)?.to_str().ok()?.parse::<f64>().ok();
            if number("x-ratelimit-remaining") == Some(0.0) {
                self.pace.hold(&limit, number("x-ratelimit-reset-after").unwrap_or(1.0));
            }
            let (status, answer) =
                (response.status(), serde_json::from_slice::<Value>(response.body()).unwrap_or_default());
            let reason = format!("Discord answered {status}: {:.300}", text(&answer["message"]));
            match status {
                _ if status.is_success() => return Ok(answer),
                StatusCode::TOO_MANY_REQUESTS => {
                    let wait = answer["retry_after"].as_f64().or(number("retry-after")).unwrap_or(5.0);
                    self.pace.hold(if answer["global"] == false { &limit } else { "" }, wait);
                }
                _ if status.is_client_error() && status != StatusCode::UNAUTHORIZED => bail!(Refusal(reason)),
                _ => bail!(reason),
            }
        }
        bail!("Discord has put a request off {TRIES} times")
    }

    /// Its path.
    async fn channel(&self, chat: &str) -> Result<String> {
        let last = chat.rsplit(':').next().unwrap_or_default();
        if chat.starts_with("discord:dm:") && !self.directs.borrow().contains_key(last) {
            let channel =
                self.call(Method::POST, "users/@me/channels", json!({ "recipient_id": last })).await?;
            self.directs.borrow_mut().insert(last.into(), id(&channel["id"]));
        }
        Ok(format!("channels/{}", self.directs.borrow().get(last).map_or(last, String::as_str)))
    }

    async fn message(&self, chat: &str, message: &str) -> Result<String> {
        let number: u64 = message.parse().map_err(|_| Refusal("that is no message's id".into()))?;
        Ok(format!("{}/messages/{number}", self.channel(chat).await?))
    }
}

/// It pings nobody.
fn content(text: &str) -> Value {
    json!({ "content": text, "allowed_mentions": { "parse": [] }, "flags": SUPPRESS_EMBEDS })
}

#[async_trait(?Send)]
impl Channel for Discord {
    async fn listen(&self, reception: &Reception) -> Result<Infallible> {
        // Handling an event takes requests, which must not hold the heartbeats up.
        let (dispatches, received) = tokio::sync::mpsc::unbounded_channel();
        tokio::select! {
            failed = gateway::attend(self, reception, dispatches) => failed,
            failed = events::handle(self, reception, received) => failed,
        }
    }

    fn split(&self, text: &str) -> Vec<String> {
        markup::split(text, MESSAGE_LENGTH, str::to_owned)
    }

    async fn send(&self, chat: &str, part: Part<'_>, nonce: &str) -> Result<String> {
        let mut fields = content(&part.text);
        (fields["nonce"], fields["enforce_nonce"]) = (json!(nonce), json!(true));
        if let Some(message) = part.reply_to.filter(|message| message.parse::<u64>().is_ok()) {
            fields["message_reference"] = json!({ "message_id": message, "fail_if_not_exists": false });
        }
        if let Some(post) = part.end_of.filter(|post| !post.buttons.is_empty()) {
            let button = |(label, command): &(String, String)| json!({ "type": 2, "style": 2, "label": label, "custom_id": command });
            fields["components"] =
                json!([{ "type": 1, "components": post.buttons.iter().map(button).collect::<Vec<_>>() }]);
        }
        if let Some((name, _)) = &part.file {
            fields["attachments"] = json!([{ "id": 0, "filename": plain_name(name) }]);
        }
        let path = format!("{}/messages", self.channel(chat).await?);
        Ok(id(&self.upload(Method::POST, &path, &fields, part.file.as_ref()).await?["id"]))
    }

    async fn edit(&self, chat: &str, message: &str, text: &str) -> Result<()> {
        self.call(Method::PATCH, &self.message(chat, message).await?, content(text)).await.map(drop)
    }

    async fn delete(&self, chat: &str, message: &str) -> Result<()> {
        self.call(Method::DELETE, &self.message(chat, message).await?, Value::Null).await.map(drop)
    }

    async fn react(&self, chat: &str, message: &str, emoji: &str) -> Result<()> {
        let emoji: String = url::form_urlencoded::byte_serialize(emoji.replace('.', "").as_bytes()).collect();
        let path = format!("{}/reactions/{emoji}/@me", self.message(chat, message).await?);
        self.call(Method::PUT, &path, Value::Null).await.map(drop)
    }

    async fn show_typing(&self, chat: &str) -> Result<()> {
        self.call(Method::POST, &format!("{}/typing", self.channel(chat).await?), Value::Null).await.map(drop)
    }
}
