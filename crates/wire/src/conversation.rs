//! What the agent and the host say to each other. The host keeps the transcript, so each message
//! crosses the link once, and a provider's signatures never do.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    pub text: String,
    /// The project's standing instructions, outermost first.
    pub instructions: Vec<Instructions>,
    pub tools: Tools,
    pub place: Place,
    pub search: Option<Search>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Search {
    pub engine: SearchEngine,
    pub url: String,
    /// Stands for the key.
    pub placeholder: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SearchEngine {
    Brave,
    Searxng,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Instructions {
    pub file: String,
    pub text: String,
}

/// What the agent tells the model about where it is.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Place {
    pub directory: String,
    pub output: String,
    pub date: String,
    pub isolated: bool,
    /// The system is an image's, not the user's.
    pub has_image: bool,
    pub in_place: bool,
    pub is_repository: bool,
    pub has_network: bool,
    /// For each secret, its variable and the rules for its use.
    pub secrets: Vec<(String, Vec<String>)>,
}

/// Which tools the model is offered.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tools {
    pub shell: bool,
    pub read: bool,
    pub write: bool,
    pub edit: bool,
    pub ask: bool,
    pub web_fetch: bool,
    pub web_search: bool,
    pub http_request: bool,
}

impl Default for Tools {
    fn default() -> Self {
        Self {
            shell: true,
            read: true,
            write: true,
            edit: true,
            ask: true,
            web_fetch: true,
            web_search: true,
            http_request: true,
        }
    }
}

/// From the agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Opens the conversation.
    Begin(Preamble),
    Say(String),
    /// The call with this id, from the latest reply, is about to run.
    Started(String),
    Finished(ToolResult),
    /// Answered with [`Response::Calls`].
    Complete,
    /// Answered with [`Response::Answer`].
    Ask(String),
    /// The turn is over.
    Done,
}

/// From the host. It refuses a request by closing the stream.
#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    Calls { calls: Vec<Call>, cut_off: bool },
    Answer(String),
}

/// The part of a request that never changes.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Preamble {
    pub system: String,
    pub tools: Vec<ToolSpec>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ToolSpec {
    pub name: String,
    pub description: String,
    /// A JSON Schema.
    pub parameters: serde_json::Value,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// As the model wrote them, which may not be JSON.
    pub arguments: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ToolResult {
    pub call_id: String,
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
    /// The tool could not do its job. A command's exit code is not such a failure.
    pub failed: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub media_type: String,
    pub base64: String,
}

/// One model reply, as the host records it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    /// `PROVIDER/MODEL`. Only this model is ever sent the blocks' seals.
    pub model: String,
    /// In the order in which the model wrote them.
    pub blocks: Vec<Block>,
    /// The model ran into its output limit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cut_off: bool,
}

impl Reply {
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.blocks.iter().filter_map(|block| match &block.content {
            Content::Call(call) => Some(call),
            _ => None,
        })
    }

    pub fn text(&self) -> String {
        let texts = self.blocks.iter().filter_map(|block| match &block.content {
            Content::Text { text } => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Block {
    #[serde(flatten)]
    pub content: Content,
    /// Signatures and encrypted reasoning that the provider wants back unchanged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seal: Option<serde_json::Value>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Content {
    Text { text: String },
    Thinking { text: String },
    Call(Call),
}

/// Tokens of one request. The first four do not overlap.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub output: u64,
    /// The part of `output` that was reasoning.
    pub reasoning: u64,
}

impl Usage {
    pub fn prompt(&self) -> u64 {
        self.input.saturating_add(self.cache_read).saturating_add(self.cache_write)
    }

    pub fn total(&self) -> u64 {
        self.prompt().saturating_add(self.output)
    }
}
