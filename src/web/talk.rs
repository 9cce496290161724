//! The owner's chat with a resident agent.

use std::time::Duration;

use anyhow::anyhow;
use diagnostic::problem;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::json;

use super::reply::{self, Failure, Reply};
use crate::resident::{Tenants, TerminalSight};

/// An empty line this often keeps a proxy from hanging up, and finds out a reader that has gone.
const HEARTBEAT: Duration = Duration::from_secs(15);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Message {
    text: String,
}

pub fn tell(tenants: &Tenants, name: &str, Message { text }: Message) -> Reply {
    check_exists(&tenants.names(), name)?;
    if text.trim().is_empty() {
        return Err(Failure::invalid(anyhow!("`text` is empty")));
    }
    reply::json(&json!({ "key": tenants.tell(name, text).map_err(Failure::conflict)? }))
}

/// JSON Lines, for as long as the agent is kept.
pub fn listen(tenants: &Tenants, name: &str) -> Reply {
    check_exists(&tenants.names(), name)?;
    let lines = stream::unfold(tenants.watch(name).map_err(Failure::conflict)?, |mut sights| async {
        let line = match tokio::time::timeout(HEARTBEAT, sights.recv()).await {
            Ok(sight) => reply::line(&describe(sight?)).ok()?,
            Err(_) => "\n".into(),
        };
        Some((line, sights))
    });
    // Some proxies hold the head back until a body begins.
    let mut response = reply::stream("application/x-ndjson", stream::iter(["\n".into()]).chain(lines));
    response.headers_mut().insert("x-accel-buffering", http::HeaderValue::from_static("no"));
    Ok(response)
}

pub fn check_exists<'a>(known: impl IntoIterator<Item = &'a String>, name: &str) -> Result<(), Failure> {
    let absent = || problem(format!("there is no agent named `{name}`"), "`steading init` makes one");
    known.into_iter().any(|known| known == name).then_some(()).ok_or_else(|| Failure::absent(absent()))
}

fn describe(sight: TerminalSight) -> serde_json::Value {
    match sight {
        TerminalSight::Doing(text) => json!({ "type": "doing", "text": text }),
        TerminalSight::Post(post) => {
            let files: Vec<_> = post.files.iter().map(|file| file.to_string_lossy()).collect();
            json!({
                "type": "post",
                "text": post.text,
                "files": files,
                "buttons": post.buttons,
                "answers": post.answers,
                "failed": post.failed,
            })
        }
    }
}
