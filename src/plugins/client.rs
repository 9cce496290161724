//! Speaking MCP to a plugin that has started.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use broker::model::excerpt;
use rmcp::model::{
    CallToolRequestParams, CallToolResult, ClientConfig, ContentBlock, Implementation, JsonObject,
    ProtocolVersion, ResourceContents, Tool,
};
use rmcp::service::{ClientLifecycleMode, NotificationContext, RunningService, serve_client_with_lifecycle};
use rmcp::transport::IntoTransport;
use rmcp::{ClientHandler, RoleClient, ServiceError};
use wire::conversation::{Call, Image, ToolResult};
use wire::limits::{IMAGE_BYTES, RESULT_BYTES};

pub const MESSAGE_BYTES: usize = 16 << 20;
const PAGES: usize = 100;
const TOOLS: usize = 2000;

/// MCP has had no handshake since 2026-07-28.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Era {
    Handshake,
    Stateless,
}

pub struct Client(RunningService<RoleClient, Listener>);

/// It declares no capability, so a plugin can reach neither the model nor the person.
struct Listener {
    era: Era,
    has_new_tools: AtomicBool,
}

impl Client {
    pub async fn connect<E, A>(transport: impl IntoTransport<RoleClient, E, A>, era: Era) -> Result<Self>
    where
        E: std::error::Error + Send + Sync + 'static,
    {
        let lifecycle = match era {
            Era::Handshake => ClientLifecycleMode::Initialize,
            Era::Stateless => {
                ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] }
            }
        };
        let listener = Listener { era, has_new_tools: false.into() };
        Ok(Self(serve_client_with_lifecycle(listener, transport, lifecycle).await?))
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed() || self.0.is_transport_closed()
    }

    pub fn close(&self) {
        self.0.cancellation_token().cancel();
    }

    pub fn has_new_tools(&self) -> bool {
        self.0.service().has_new_tools.load(Ordering::Relaxed)
    }

    pub async fn tools(&self) -> Result<Vec<Tool>> {
        self.0.service().has_new_tools.store(false, Ordering::Relaxed);
        let tools = self.0.list_all_tools_with_max_pages(PAGES).await?.items;
        ensure!(tools.len() <= TOOLS, "it has more than {TOOLS} tools");
        Ok(tools)
    }

    pub async fn call(&self, tool: &str, arguments: JsonObject) -> Result<CallToolResult, ServiceError> {
        self.0.call_tool(CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments)).await
    }
}

impl ClientHandler for Listener {
    fn get_info(&self) -> ClientConfig {
        let mut config = ClientConfig::default();
        config.client_info = Implementation::new("steading", env!("CARGO_PKG_VERSION"));
        if self.era == Era::Handshake {
            config.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
        }
        config
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.has_new_tools.store(true, Ordering::Relaxed);
    }
}

/// As a model can take it: text within the limit, and one image.
pub fn result_of(call: &Call, answer: CallToolResult) -> ToolResult {
    let (mut texts, mut image) = (Vec::new(), None);
    for block in answer.content {
        texts.push(match block {
            ContentBlock::Text(content) => content.text,
            ContentBlock::Image(content) => match checked(&content.data).filter(|_| image.is_none()) {
                Some(checked) => format!("[an image, {}]", image.insert(checked).media_type),
                None => "[an image that cannot be shown]".into(),
            },
            ContentBlock::Resource(embedded) => match embedded.resource {
                ResourceContents::TextResourceContents { uri, text, .. } => format!("[{uri}]\n{text}"),
                _ => "[a binary resource]".into(),
            },
            ContentBlock::ResourceLink(link) => format!("[{}: {}]", link.name, link.uri),
            _ => "[content that cannot be shown]".into(),
        });
    }
    if texts.is_empty() {
        texts.push(answer.structured_content.map_or("[no output]".into(), |content| content.to_string()));
    }
    let text = excerpt(&texts.join("\n"), RESULT_BYTES);
    ToolResult {
        image: image.map(Box::new),
        ..call.result(if answer.is_error == Some(true) { Err(text) } else { Ok(text) })
    }
}

/// A provider would refuse the whole conversation for an image that is none.
fn checked(base64: &str) -> Option<Image> {
    let bytes = BASE64_STANDARD.decode(base64).ok().filter(|bytes| bytes.len() as u64 <= IMAGE_BYTES)?;
    Some(Image { media_type: Image::media_type_of(&bytes)?.into(), base64: base64.into() })
}
