//! What the agent and the host say to each other. The host keeps the transcript, so each message
//! crosses the link once, and a provider's signatures never do.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

/// What the agent is told for one turn. The person's words go straight into the transcript.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    /// The project's standing instructions, outermost first.
    pub instructions: Vec<Instructions>,
    pub tools: Tools,
    pub place: Place,
    pub search: Option<Search>,
    /// Each one's name and description.
    pub skills: Vec<(String, String)>,
    /// The files that earlier turns left open.
    pub pinned: Vec<String>,
    pub manner: Manner,
    pub is_subagent: bool,
    /// Then each [`Request::Started`] is answered with [`Response::Served`]: the call's refusal, or nothing.
    pub has_hooks: bool,
    pub residence: Option<Residence>,
}

/// What a resident agent is told in place of what concerns a project.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Residence {
    pub system: String,
    /// The host carries them out.
    pub tools: Vec<ToolSpec>,
}

/// How the agent copes with a weak model.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Manner {
    /// Then only `respond` and `no_response` end a turn.
    pub forced_tool_use: bool,
    /// How often plain text is answered with a reminder of that.
    pub nudges: u32,
    pub failures_before_withdrawal: NonZeroU32,
    pub repeats_before_warning: NonZeroU32,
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
    /// Nothing can be changed until the person has accepted a plan.
    pub awaits_plan: bool,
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
    pub plan: bool,
    pub skill: bool,
    pub subagent: bool,
    /// And `close`.
    pub open: bool,
    /// Only a resident agent has these four.
    pub send: bool,
    pub react: bool,
    pub sessions: bool,
    pub schedule: bool,
    /// All of theirs. The host adds them to those that the agent offers.
    pub plugins: bool,
}

/// Between a plugin's name and its tool's.
pub const PLUGIN_MARK: &str = "__";
pub const LOAD_TOOLS: &str = "load_tools";

pub fn is_for_plugins(tool: &str) -> bool {
    tool.contains(PLUGIN_MARK) || tool == LOAD_TOOLS
}

impl Default for Tools {
    fn default() -> Self {
        Self::all(true)
    }
}

impl Tools {
    pub fn all(are_on: bool) -> Self {
        let [shell, read, write, edit, ask, web_fetch, web_search, http_request, plan, skill, subagent, open] =
            [are_on; 12];
        let [send, react, sessions, schedule, plugins] = [are_on; 5];
        Self {
            shell,
            read,
            write,
            edit,
            ask,
            web_fetch,
            web_search,
            http_request,
            plan,
            skill,
            subagent,
            open,
            send,
            react,
            sessions,
            schedule,
            plugins,
        }
    }

    /// `None` for a name that is no tool's.
    pub fn switch(&mut self, name: &str) -> Option<&mut bool> {
        Some(match name {
            "shell" => &mut self.shell,
            "read" => &mut self.read,
            "write" => &mut self.write,
            "edit" => &mut self.edit,
            "ask" => &mut self.ask,
            "web_fetch" => &mut self.web_fetch,
            "web_search" => &mut self.web_search,
            "http_request" => &mut self.http_request,
            "plan" => &mut self.plan,
            "skill" => &mut self.skill,
            "subagent" => &mut self.subagent,
            "open" | "close" => &mut self.open,
            "send" => &mut self.send,
            "react" => &mut self.react,
            "sessions" => &mut self.sessions,
            "schedule" => &mut self.schedule,
            _ if is_for_plugins(name) => &mut self.plugins,
            _ => return None,
        })
    }

    pub fn has(mut self, name: &str) -> bool {
        self.switch(name).is_some_and(|is_on| *is_on)
    }
}

/// From the agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Opens a turn, and comes again when the tools change.
    Begin(Preamble),
    /// Said to the model by the agent, not by the person.
    Say(String),
    /// The call with this id, from the latest reply, is about to run.
    Started(String),
    Finished(ToolResult),
    /// Answered with [`Response::Calls`].
    Complete,
    /// The host is to carry out these calls, all at once. Answered with [`Response::Served`].
    Serve(Vec<String>),
    /// An open file's text, or that it was closed.
    Pin {
        path: String,
        text: Option<String>,
    },
    /// The turn is over. Its result is this, or else the latest reply's text.
    Done(Option<String>),
}

/// From the host. It refuses a request by closing the stream.
#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    Calls {
        calls: Vec<Call>,
        cut_off: bool,
    },
    /// The results, which the agent is to pass on as any other.
    Served(Vec<ToolResult>),
}

/// The part of a request that comes before the conversation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Preamble {
    pub system: String,
    pub tools: Vec<ToolSpec>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub must_call: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ToolSpec {
    pub name: String,
    pub description: String,
    /// A JSON Schema.
    pub parameters: serde_json::Value,
}

impl ToolSpec {
    pub fn new(name: &str, description: &str, properties: serde_json::Value, required: &[&str]) -> Self {
        let parameters =
            serde_json::json!({ "type": "object", "properties": properties, "required": required });
        Self { name: name.into(), description: description.into(), parameters }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// As the model wrote them, which may not be JSON.
    pub arguments: String,
}

impl Call {
    pub fn parse<T: serde::de::DeserializeOwned>(&self) -> Result<T, String> {
        let refusal = |what: &str, error: serde_json::Error| {
            format!("the call was not run, because its arguments are {what}: {error}")
        };
        // Read as an object first: serde would also fill a struct from an array.
        let object: serde_json::Map<_, _> = serde_json::from_str(&self.arguments)
            .map_err(|error| refusal("not a valid JSON object", error))?;
        serde_json::from_value(object.into()).map_err(|error| refusal("invalid", error))
    }

    /// `outcome` is the text, or why there is none.
    pub fn result(&self, outcome: Result<String, impl std::fmt::Display>) -> ToolResult {
        let failed = outcome.is_err();
        ToolResult {
            call_id: self.id.clone(),
            text: outcome.unwrap_or_else(|error| format!("Error: {error:#}")),
            image: None,
            failed,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ToolResult {
    pub call_id: String,
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<Box<Image>>,
    /// The tool could not do its job. A command's exit code is not such a failure.
    pub failed: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub media_type: String,
    pub base64: String,
}

impl Image {
    /// By its first bytes. `None` unless every provider takes the format.
    pub fn media_type_of(start: &[u8]) -> Option<&'static str> {
        match start {
            [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
            [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
            [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
            _ => None,
        }
    }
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
    pub seal: Option<Box<serde_json::Value>>,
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
