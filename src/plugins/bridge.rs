//! The plugins for a vendor's agent: one MCP server with all their tools, at a port in its sandbox.

use std::rc::Rc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use sandbox::Sandbox;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use wire::conversation::{Call, ToolResult, ToolSpec};
use wire::link::{Incoming, Stream};

use super::Plugins;
use super::client::MESSAGE_BYTES;
use crate::hooks::Hooks;

const CONNECTIONS: usize = 32;
/// More are refused.
const ERRANDS: usize = 32;

/// The plugins stay on their own thread, which the library's handlers may not assume.
enum Errand {
    List(oneshot::Sender<Vec<ToolSpec>>),
    Call(Call, oneshot::Sender<ToolResult>),
}

struct Server(mpsc::Sender<Errand>);

/// Returns once the door has closed.
pub async fn serve(plugins: Rc<Plugins>, mut incoming: Incoming, (hooks, sandbox): (Rc<Hooks>, Sandbox)) {
    let carry_out = async |errand| match errand {
        Errand::List(answer) => drop(answer.send(plugins.all_tools().await)),
        Errand::Call(call, answer) => {
            let result = match hooks.before(&sandbox, &call).await {
                Some(refusal) => ToolResult { failed: true, ..refusal },
                None => {
                    let mut result = plugins.serve(&call).await;
                    hooks.after(&sandbox, &call, &mut result).await;
                    result
                }
            };
            drop(answer.send(result));
        }
    };
    let ((errands, mut wanted), mut connections, mut under_way) =
        (mpsc::channel(ERRANDS), JoinSet::new(), FuturesUnordered::new());
    loop {
        tokio::select! {
            stream = incoming.next(), if connections.len() < CONNECTIONS => match stream {
                Some(stream) => drop(connections.spawn(converse(Server(errands.clone()), stream))),
                None => return,
            },
            Some(errand) = wanted.recv(), if under_way.len() < ERRANDS => under_way.push(carry_out(errand)),
            Some(()) = under_way.next() => {}
            Some(_) = connections.join_next() => {}
        }
    }
}

async fn converse(server: Server, mut stream: Stream) {
    // The library reads and writes from different tasks, which a link's stream does not allow.
    let (mut ours, theirs) = tokio::io::duplex(wire::limits::CHUNK_BYTES);
    let (input, output) = tokio::io::split(theirs);
    let transport = AsyncRwTransport::new_server(input, output).with_max_line_length(MESSAGE_BYTES);
    let serving = async { server.serve(transport).await.ok()?.waiting().await.ok() };
    let _ = tokio::join!(serving, wire::link::splice(&mut ours, &mut stream));
}

impl Server {
    async fn ask<T>(&self, errand: impl FnOnce(oneshot::Sender<T>) -> Errand) -> Result<T, ErrorData> {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.try_send(errand(answer));
        answered.await.map_err(|_| ErrorData::internal_error("too many calls at once", None))
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("steading", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let convert = |ToolSpec { name, description, parameters }| {
            Tool::new(name, description, parameters.as_object().cloned().unwrap_or_default())
        };
        Ok(ListToolsResult::with_all_items(self.ask(Errand::List).await?.into_iter().map(convert).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let arguments = serde_json::Value::from(request.arguments.unwrap_or_default()).to_string();
        let call = Call { id: String::new(), name: request.name.into_owned(), arguments };
        let ToolResult { text, image, failed, .. } = self.ask(|answer| Errand::Call(call, answer)).await?;
        let image = image.map(|image| ContentBlock::image(image.base64, image.media_type));
        let content = [ContentBlock::text(text)].into_iter().chain(image).collect();
        Ok(if failed { CallToolResult::error(content) } else { CallToolResult::success(content) }.into())
    }
}
