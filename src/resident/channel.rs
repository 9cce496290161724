//! The places where people talk to an agent.

mod discord;
mod markup;
mod pace;
mod telegram;
pub mod terminal;

use std::convert::Infallible;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use broker::Upstream;
use bytes::Bytes;
use serde_json::Value;

use super::mail::Post;
use super::reception::Reception;
use super::{Agent, settings};

/// A longer text goes as a file.
const MOST_PIECES: usize = 20;

#[async_trait(?Send)]
pub trait Channel {
    /// Hands over what arrives, until it cannot go on.
    async fn listen(&self, reception: &Reception) -> Result<Infallible>;

    /// Markdown, in pieces that each fit one message.
    fn split(&self, text: &str) -> Vec<String>;

    /// Returns the message's id. `nonce` is the same when this is tried again.
    async fn send(&self, chat: &str, part: Part<'_>, nonce: &str) -> Result<String>;

    async fn edit(&self, chat: &str, message: &str, text: &str) -> Result<()>;

    async fn delete(&self, chat: &str, message: &str) -> Result<()>;

    async fn react(&self, chat: &str, message: &str, emoji: &str) -> Result<()>;

    /// It lasts for five seconds or more.
    async fn show_typing(&self, chat: &str) -> Result<()>;
}

/// One message.
#[derive(Default)]
pub struct Part<'a> {
    pub text: String,
    pub file: Option<(String, Bytes)>,
    pub reply_to: Option<&'a str>,
    /// In a post's last part.
    pub end_of: Option<&'a Post>,
}

/// Another try would be refused too.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

pub fn open(agent: Agent, name: &str, service: &settings::Service) -> Result<Rc<dyn Channel>> {
    let source = service.token.0.first().context("it has no token")?;
    let token = source.read(&agent.folder()).context("could not get its token")?;
    let (upstream, url) = (upstream(agent)?, service.api_url.as_deref().map(|url| url.trim_end_matches('/')));
    Ok(match name {
        "telegram" => Rc::new(telegram::Telegram::new(upstream, url, token)),
        _ => Rc::new(discord::Discord::new(upstream, url, token)),
    })
}

pub fn upstream(agent: Agent) -> Result<Upstream> {
    Upstream::new(&settings::config_in_force(agent)?.upstream(&agent.home.settings))
}

/// The largest file that a bot may send there.
pub fn file_bytes(service: &str) -> u64 {
    if service == "discord" { 10 << 20 } else { 50_000_000 }
}

pub fn parts<'a>(channel: &dyn Channel, post: &'a Post) -> Result<Vec<Part<'a>>> {
    let mut parts: Vec<_> =
        channel.split(&post.text).into_iter().map(|text| Part { text, ..Part::default() }).collect();
    let of_file =
        |name: &str, content: Vec<u8>| Part { file: Some((name.into(), content.into())), ..Part::default() };
    if parts.len() > MOST_PIECES {
        parts.truncate(1);
        parts.push(of_file("whole-reply.md", post.text.clone().into()));
    }
    for file in &post.files {
        let content = fs_err::read(file).map_err(|error| Refusal(error.to_string()))?;
        parts.push(of_file(&file.file_name().unwrap_or_default().to_string_lossy(), content));
    }
    parts.iter_mut().take(1).for_each(|first| first.reply_to = post.reply_to.as_deref());
    parts.iter_mut().rev().take(1).for_each(|last| last.end_of = Some(post));
    Ok(parts)
}

/// Safe in a path, a header and a command line.
pub fn plain_name(name: &str) -> String {
    let name = Path::new(name).file_name().unwrap_or_default().to_string_lossy();
    let name: Vec<_> =
        name.chars().map(|c| if c.is_alphanumeric() || ".-".contains(c) { c } else { '_' }).collect();
    let end = String::from_iter(&name[name.len().saturating_sub(50)..]);
    Some(end.trim_start_matches(['.', '-'])).filter(|name| !name.is_empty()).unwrap_or("file").to_owned()
}

/// A body and its type: `fields` as JSON, or with a file, as a form.
fn body(fields: &Value, file: Option<(&str, &(String, Bytes))>) -> (Bytes, String) {
    let Some((field, (name, content))) = file else {
        return (fields.to_string().into(), "application/json".into());
    };
    let boundary = format!("{:032x}", fastrand::u128(..));
    let head = |name: &str| format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"");
    let text = |(name, value): (&String, &Value)| {
        format!("{}\r\n\r\n{}\r\n", head(name), value.as_str().map_or(value.to_string(), str::to_owned))
    };
    let texts: String = fields.as_object().into_iter().flatten().map(text).collect();
    let start = format!("{texts}{}; filename=\"{}\"\r\n\r\n", head(field), plain_name(name));
    let whole = [start.as_bytes(), content, format!("\r\n--{boundary}--\r\n").as_bytes()].concat();
    (whole.into(), format!("multipart/form-data; boundary={boundary}"))
}

/// Ids come as numbers and as text.
pub fn id(value: &Value) -> String {
    value.as_str().map_or(value.to_string(), str::to_owned)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
