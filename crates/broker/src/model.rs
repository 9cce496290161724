//! Model calls. The agent says what to add to the conversation; all the rest happens here.

mod dialect;
mod draft;
mod failure;
mod keys;
mod presets;
mod price;
mod remote;
mod replay;
mod settings;
mod tap;
mod transcript;

use std::time::Duration;

use anyhow::Result;
use wire::conversation::{Reply, Usage};

pub(crate) use self::price::Pricing;
pub use self::price::Tariffs;
use self::remote::Remote;
use self::replay::Replay;
pub use self::replay::recording_line;
pub use self::settings::{Catalog, ModelSettings, ProviderSettings};
pub(crate) use self::tap::{Inference, Tap};
pub use self::transcript::Transcript;
use crate::Gate;

/// The pseudo-provider that plays a file.
const REPLAY: &str = "replay/";

pub struct Model {
    name: String,
    source: Answers,
}

enum Answers {
    Remote(Box<Remote>),
    Replay(Replay),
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
            Some(file) => Answers::Replay(Replay::load(file.as_ref())?),
            None => Answers::Remote(Box::new(Remote::new(catalog.target(&name)?, catalog.base)?)),
        };
        Ok(Self { name, source })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Gets ready for the first request while other things start.
    pub fn warm_up(&self, gate: &Gate) {
        if let Answers::Remote(remote) = &self.source {
            gate.upstream().warm_up(&remote.url);
        }
    }

    pub fn is_recording(&self) -> bool {
        matches!(self.source, Answers::Replay(_))
    }

    /// Gets one whole reply, retrying as needed, and adds it to the transcript. Fails with
    /// [`crate::OverBudget`] where a cap leaves no room for the request.
    pub async fn complete(
        &mut self,
        gate: &Gate,
        transcript: &mut Transcript,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Completion> {
        transcript.close_open_calls();
        let (draft, cost) = match &mut self.source {
            Answers::Remote(remote) => remote.complete(gate, transcript, progress).await?,
            Answers::Replay(replay) => (replay.next(progress)?, Some(0.0)),
        };
        let usage = draft.usage;
        let reply = draft.into_reply(&self.name, transcript.replies());
        transcript.add_reply(reply.clone());
        Ok(Completion { reply, usage, cost })
    }
}
