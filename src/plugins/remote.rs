//! A plugin at a URL. Its client holds only placeholders, and its requests pass a gate as a sandbox's would.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow};
use broker::Proxy;
use broker::policy::Host;
use diagnostic::Report;
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use tokio::task::JoinSet;

use super::client::{Client, Era, MESSAGE_BYTES};
use super::plugin::{Instance, Plugin};
use super::scratch::Scratch;
use super::settings::expand;
use crate::background;
use crate::cli::Grants;
use crate::network::Wiring;

const FAILURE_BYTES: usize = 2000;

/// The socket that leads to the gate. Dropping it closes that.
pub struct Door {
    _serving: JoinSet<()>,
    _scratch: Scratch,
}

pub async fn connect(plugin: &Plugin, url: &str, era: Era) -> Result<Instance> {
    let (Plugin { keys, context, config, .. }, home) = (plugin, &plugin.context.home);
    let place = url::Url::parse(url)?;
    let rule = format!("GET,POST,DELETE {}", &place[..url::Position::AfterPath])
        .parse()
        .map_err(anyhow::Error::msg)?;
    let grants = Grants { allow: vec![rule], secrets: keys.secrets.clone() };
    // The user has named it, as they would a model's server.
    let mut wiring =
        Wiring::for_plugin(home, config, &plugin.name, &grants, Host::of_url(url).into_iter().collect())?;
    wiring.deny(&context.deny);
    let (gate, _) = wiring.open(home, &context.session)?;
    let proxy = Proxy::new(gate.clone())?;
    let placeholders = proxy.furnishing()?.variables;

    let usual =
        keys.secrets.first().and_then(|secret| gate.placeholder(secret)).filter(|_| keys.headers.is_empty());
    let usual = usual.map(|placeholder| ("authorization", format!("Bearer {placeholder}")));
    let own = keys.headers.iter().map(|(name, value)| (name.as_str(), expand(value, &placeholders)));
    let header = |(name, value): (&str, String)| {
        name.parse().ok().zip(value.parse().ok()).with_context(|| format!("its header {name} is not valid"))
    };
    let headers: HashMap<_, _> = usual.into_iter().chain(own).map(header).collect::<Result<_>>()?;

    let (scratch, mut serving) = (Scratch::new(&plugin.folder())?, JoinSet::new());
    serving.spawn(proxy.serve_socket(background::listen(scratch.path())?));
    let settings = StreamableHttpClientTransportConfig::with_uri(expand(url, &placeholders))
        .custom_headers(headers)
        .max_sse_event_size(MESSAGE_BYTES)
        .max_json_response_size(MESSAGE_BYTES);
    let socket = background::socket_in(scratch.handle());
    let client =
        Client::connect(StreamableHttpClientTransport::from_unix_socket_with_config(&socket, settings), era)
            .await?;
    Ok(Instance { client, gate, keeper: None, _door: Some(Door { _serving: serving, _scratch: scratch }) })
}

/// Without the names of the library's types.
pub fn explain(error: anyhow::Error) -> anyhow::Error {
    let text = Report::of(&error).summary();
    let cause = text.rsplit_once("] error: ").map_or(&*text, |(_, cause)| cause);
    let cause = cause.rsplit_once(", when send").map_or(cause, |(cause, _)| cause).trim();
    anyhow!(broker::model::excerpt(cause, FAILURE_BYTES))
}
