//! Model calls. The agent says what to add to the conversation; all the rest happens here.

mod compaction;
mod dialect;
mod draft;
mod endpoint;
mod failure;
mod keys;
mod memo;
mod presets;
mod price;
pub(crate) mod reach;
mod remote;
mod replay;
mod settings;
mod tap;
mod transcript;
mod turns;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use wire::conversation::{Reply, Usage};

pub use self::compaction::excerpt;
pub use self::endpoint::Endpoint;
pub(crate) use self::endpoint::Errand;
pub(crate) use self::failure::{Failure, Kind as FailureKind};
pub use self::presets::built_in_provider;
pub(crate) use self::price::Pricing;
pub use self::price::Tariffs;
use self::remote::Remote;
use self::replay::Replay;
pub use self::replay::recording_line;
pub use self::settings::{Api, Catalog, ModelSettings, ProviderSettings};
pub(crate) use self::tap::{Inference, Tap};
pub use self::transcript::Transcript;
use crate::Gate;

/// The pseudo-provider that plays a file.
const REPLAY: &str = "replay/";

/// For a model that neither the config nor the table knows. A smaller window shows when a request is refused.
const DEFAULT_WINDOW: u64 = 200_000;

/// The provider found the request too long for the model's context window.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TooLong(String);

pub struct Model {
    name: String,
    source: Answers,
}

enum Answers {
    Remote(Box<Remote>),
    /// Shared with subagents, whose replies are in the same recording.
    Replay(Rc<RefCell<Replay>>),
}

/// What a screen can show while a reply is on its way.
#[derive(Debug)]
pub enum Progress {
    Text(String),
    Thinking(String),
    /// Whatever streamed since the request began is void.
    Retry {
        reason: String,
        wait: Duration,
    },
}

#[derive(Debug)]
pub struct Completion {
    pub reply: Reply,
    pub usage: Usage,
    /// In dollars. `None` for a model whose price is not known, which is not the same as free.
    pub cost: Option<f64>,
}

impl Model {
    /// `name` is `PROVIDER/MODEL`. Without one, the first provider whose key is set decides.
    pub fn open(name: Option<&str>, catalog: &Catalog<'_>) -> Result<Self> {
        let name = name.map_or_else(|| catalog.default_model(), |name| Ok(name.to_owned()))?;
        let source = match name.strip_prefix(REPLAY) {
            Some(file) => Answers::Replay(Rc::new(Replay::load(file.as_ref())?.into())),
            None => Answers::Remote(Box::new(Remote::new(catalog.target(&name)?, catalog.base)?)),
        };
        Ok(Self { name, source })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The same model, for another conversation.
    pub fn sibling(&self) -> Self {
        let source = match &self.source {
            Answers::Remote(remote) => Answers::Remote(Box::new(remote.sibling())),
            Answers::Replay(replay) => Answers::Replay(replay.clone()),
        };
        Self { name: self.name.clone(), source }
    }

    /// In tokens.
    pub fn context_window(&self) -> u64 {
        match &self.source {
            Answers::Remote(remote) => remote.context_window().unwrap_or(DEFAULT_WINDOW),
            // It could not answer a request for a summary.
            Answers::Replay(_) => u64::MAX >> 8,
        }
    }

    /// Gets ready for the first request while other things start.
    pub fn warm_up(&self, gate: &Gate) {
        if let Answers::Remote(remote) = &self.source {
            gate.upstream().warm_up(&remote.url);
        }
    }

    /// Winds a recording past the replies that it has given already.
    pub fn skip(&self, replies: usize) {
        if let Answers::Replay(replay) = &self.source {
            replay.borrow_mut().skip(replies);
        }
    }

    pub fn is_recording(&self) -> bool {
        matches!(self.source, Answers::Replay(_))
    }

    /// Gets one whole reply, retrying as needed, and adds it to the transcript. Fails with
    /// [`crate::OverBudget`] where a cap leaves no room for the request, and with [`TooLong`].
    pub async fn complete(
        &mut self,
        gate: &Gate,
        transcript: &mut Transcript,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Completion> {
        transcript.close_open_calls();
        let (draft, cost) = match &mut self.source {
            Answers::Remote(remote) => remote.complete(gate, transcript, progress).await?,
            Answers::Replay(replay) => (replay.borrow_mut().next(progress)?, Some(0.0)),
        };
        let usage = draft.usage;
        let reply = draft.into_reply(&self.name, transcript.replies());
        transcript.add_reply(reply.clone(), &usage);
        Ok(Completion { reply, usage, cost })
    }
}
