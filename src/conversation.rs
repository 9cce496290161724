//! The host's side of the built-in agent's turn: it makes the model calls, keeps the record and enforces
//! the limits. Whatever the agent sends is hostile.

mod context;
pub mod history;
mod memo;
mod serving;
mod subagents;

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use broker::model::{Completion, Model, Progress, TooLong, Transcript};
use broker::{Cap, OverBudget};
use store::Event;
use wire::conversation::{Preamble, Request, Response, Task};
use wire::{Open, frame, limits};

use self::memo::Memo;
pub use self::serving::answer_to;
use crate::cli::Grants;
use crate::config::{AgentSettings, Limits};
use crate::ending::Ending;
use crate::person::Person;
use crate::session::{Extensions, Running};
use crate::skills::Skills;

/// What one message of the agent counts for at least, so that empty ones are not free.
const MESSAGE_OVERHEAD_BYTES: usize = 256;
/// A provider that still finds a request too long after this many compactions will not take it.
const FORCED_COMPACTIONS: u32 = 3;

/// The link failed, or the guest stopped making sense.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct LinkLost(std::io::Error);

/// All that a conversation keeps from one turn to the next.
pub struct Mind {
    pub model: Model,
    pub transcript: Transcript,
    /// In tokens, where the provider has shown it to be smaller than was thought.
    pub window: Option<u64>,
    /// In this turn.
    pub steps: u32,
    /// The person has been told so. Each iteration of a loop has a first reply.
    lacks_price: bool,
}

/// What a turn and its subagents share.
#[derive(Clone, Copy)]
pub struct Stage<'a> {
    pub running: &'a Running<'a>,
    pub person: &'a Person,
    pub skills: &'a Skills,
    pub extensions: &'a Extensions,
    pub settings: &'a AgentSettings,
    pub grants: &'a Grants,
}

pub enum TurnEnd {
    /// With the turn's result.
    Done(String),
    /// It goes on in a new sandbox, which has these grants too, and is writable once a plan is accepted.
    Restart(Grants),
    Stopped(Ending),
}

pub struct Conversation<'a> {
    stage: Stage<'a>,
    mind: &'a mut Mind,
    task: Task,
    limits: Limits,
    /// For a subagent: the id of its call, and what it may still spend.
    aside: Option<(&'a str, Cap)>,
    /// As the agent has it, without the plugins' tools.
    preamble: Preamble,
    has_plugin_tools: bool,
    /// These three are since the latest reply.
    received_bytes: usize,
    served: HashSet<String>,
    /// The calls that no hook has refused.
    cleared: HashSet<String>,
    /// The latest reply, after any that it carries on from.
    last_text: String,
    is_continued: bool,
}

/// What comes of one request.
enum Next {
    Listen,
    Respond(Response),
    End(TurnEnd),
}

impl Mind {
    pub fn new(model: Model, transcript: Transcript) -> Self {
        Self { model, transcript, window: None, steps: 0, lacks_price: false }
    }

    pub fn window(&self) -> u64 {
        self.window.unwrap_or_else(|| self.model.context_window())
    }

    pub fn context_percent(&self) -> u64 {
        self.transcript.tokens().saturating_mul(100) / self.window().max(1)
    }
}

impl<'a> Conversation<'a> {
    pub fn new(stage: Stage<'a>, mind: &'a mut Mind, task: Task, limits: Limits) -> Self {
        Self {
            stage,
            mind,
            task,
            limits,
            aside: None,
            received_bytes: 0,
            preamble: Preamble::default(),
            has_plugin_tools: false,
            served: HashSet::new(),
            cleared: HashSet::new(),
            last_text: String::new(),
            is_continued: false,
        }
    }

    /// Dropping it interrupts the agent, its command and its subagents.
    pub async fn take_turn(mut self) -> Result<TurnEnd> {
        let (minutes, setting) = (
            self.limits.minutes,
            if self.aside.is_some() { "agent.subagent_minutes" } else { "--max-minutes" },
        );
        let out_of_time = |_| {
            Ok(TurnEnd::Stopped(Ending::Limit(format!("reached the limit of {minutes} minutes ({setting})"))))
        };
        tokio::time::timeout(Duration::from_secs(u64::from(minutes.get()) * 60), self.attend())
            .await
            .unwrap_or_else(out_of_time)
    }

    async fn attend(&mut self) -> Result<TurnEnd> {
        let mut stream =
            self.stage.running.sandbox.open(&Open::Agent(self.task.clone())).await.map_err(LinkLost)?;
        loop {
            let request = frame::receive(&mut stream).await.map_err(LinkLost)?;
            self.received_bytes += MESSAGE_OVERHEAD_BYTES + size_of_content(&request);
            if self.received_bytes > limits::STEP_BYTES {
                return Ok(TurnEnd::Stopped(Ending::Limit(format!(
                    "one step passed {} MiB",
                    limits::STEP_BYTES >> 20
                ))));
            }
            match self.handle(request).await? {
                Next::Listen => {}
                Next::End(end) => return Ok(end),
                Next::Respond(response) => frame::send(&mut stream, &response).await.map_err(LinkLost)?,
            }
        }
    }

    async fn handle(&mut self, request: Request) -> Result<Next> {
        let transcript = &mut self.mind.transcript;
        let event = match request {
            Request::Begin(preamble) => {
                self.preamble = preamble;
                return self.introduce(true).await.map(|()| Next::Listen);
            }
            Request::Say(text) => {
                transcript.note(text.clone());
                Some(Event::Nudge { text })
            }
            Request::Started(id) => {
                let call = transcript
                    .open_call(&id)
                    .context("the agent ran a call that the model did not make")?
                    .clone();
                if let Person::Remote(talk) = self.stage.person {
                    talk.show_progress(&call);
                }
                self.log(Event::ToolCall(call.clone()))?;
                let refusal = self.stage.extensions.hooks.before(&self.stage.running.sandbox, &call).await;
                self.cleared.extend(refusal.is_none().then_some(id));
                let verdict = self.task.has_hooks.then(|| Response::Served(refusal.into_iter().collect()));
                return Ok(verdict.map_or(Next::Listen, Next::Respond));
            }
            Request::Finished(mut result) => {
                if let Some(call) =
                    transcript.open_call(&result.call_id).filter(|call| self.cleared.contains(&call.id))
                {
                    self.stage.extensions.hooks.after(&self.stage.running.sandbox, call, &mut result).await;
                }
                transcript.add_result(result.clone()).context("the agent spoke out of turn")?;
                Some(Event::ToolResult(result))
            }
            Request::Pin { path, text } => {
                let is_open = text.is_some();
                let was_open = match text {
                    Some(text) => transcript.pinned.insert(path.clone(), text),
                    None => transcript.pinned.remove(&path),
                };
                ensure!(transcript.pinned.len() <= limits::PINNED_FILES, "the agent opened too many files");
                (was_open.is_some() != is_open).then_some(Event::Pinned { path, is_open })
            }
            Request::Complete => return self.step().await,
            Request::Serve(ids) => return Box::pin(self.serve(&ids)).await,
            Request::Done(response) => {
                if response.is_none() && self.last_text.trim().is_empty() && self.aside.is_none() {
                    self.stage
                        .running
                        .session
                        .warn("the model ended with an empty reply, so the task may be unfinished".into())?;
                }
                return Ok(Next::End(TurnEnd::Done(response.unwrap_or(std::mem::take(&mut self.last_text)))));
            }
        };
        event.map_or(Ok(()), |event| self.log(event).map(drop)).map(|()| Next::Listen)
    }

    /// The plugins' tools can change at any step, and the agent's own only where `is_new`.
    async fn introduce(&mut self, is_new: bool) -> Result<()> {
        let Stage { extensions, running, .. } = self.stage;
        let offered = if self.task.tools.plugins { extensions.plugins.offer().await } else { Vec::new() };
        extensions.pass_remarks(&running.session)?;
        if !is_new && offered.is_empty() && !self.has_plugin_tools {
            return Ok(());
        }
        self.has_plugin_tools = !offered.is_empty();
        let mut preamble = self.preamble.clone();
        preamble.tools.extend(offered);
        if self.mind.transcript.introduce(&preamble) {
            self.log(Event::Preamble(preamble))?;
        }
        Ok(())
    }

    async fn step(&mut self) -> Result<Next> {
        let limit = |reason| Ok(Next::End(TurnEnd::Stopped(Ending::Limit(reason))));
        if let Some(talk) = self.stage.person.at_home().filter(|_| self.mind.steps > 0)
            && let Some(text) = Box::pin(talk.write_back()).await?
        {
            self.log(Event::Nudge { text: text.clone() })?;
            self.mind.transcript.note(text);
        }
        let (steps, setting) =
            (self.limits.steps, if self.aside.is_some() { "agent.subagent_steps" } else { "--max-steps" });
        if self.mind.steps >= steps.get() {
            return limit(format!("reached the limit of {steps} steps ({setting})"));
        }
        if self.aside.is_some_and(|(_, left)| left.cost < 0.0 || left.tokens == 0) {
            return limit("used up its share of the budget".into());
        }
        for text in if self.aside.is_none() { self.stage.person.take_steering() } else { Vec::new() } {
            self.log(Event::Message { text: text.clone(), steers: true })?;
            self.mind.transcript.say(text);
        }
        self.introduce(false).await?;
        let Completion { reply, usage, cost } = match self.complete().await {
            Err(error) => return error.downcast().and_then(|OverBudget(reason)| limit(reason)),
            Ok(completion) => completion,
        };
        let response = Response::Calls { calls: reply.calls().cloned().collect(), cut_off: reply.cut_off };
        if !std::mem::replace(&mut self.is_continued, reply.cut_off && reply.calls().next().is_none()) {
            self.last_text.clear();
        }
        self.last_text += &(reply.text() + "\n");
        let sequence = self.log(Event::Reply { reply, usage, cost })?;
        let running = self.stage.running;
        if let Some((_, left)) = &mut self.aside {
            *left = Cap {
                cost: left.cost - cost.unwrap_or(0.0),
                tokens: left.tokens.saturating_sub(usage.total()),
            };
        } else {
            // Without it, a resume only takes longer.
            let _ = Memo::write_if_due(self.mind, &running.session, sequence);
            running.session.screen().set_context(self.mind.context_percent());
            if cost.is_none()
                && self.mind.transcript.replies() == 1
                && !std::mem::replace(&mut self.mind.lacks_price, true)
            {
                let name = self.mind.model.name();
                running.session.note(format!("only the token limits apply: the price of {name} is not known. Set `price` under [models.\"{name}\"]"))?;
            }
        }
        (self.mind.steps, self.received_bytes) = (self.mind.steps + 1, 0);
        self.served.clear();
        self.cleared.clear();
        // The first request did not wait for the copy. Its calls must.
        running.ready().await?;
        self.stage.skills.deliver(running).await?;
        Ok(Next::Respond(response))
    }

    /// One reply, after as much compaction as it takes.
    async fn complete(&mut self) -> Result<Completion> {
        self.mind.transcript.close_open_calls();
        if self.is_nearly_full()? {
            Box::pin(self.compact(false)).await?;
        }
        let mut compactions = 0;
        loop {
            let (session, aside, mut recorded) =
                (&self.stage.running.session, self.aside.map(|(of, _)| of), Ok(0));
            let mut progress = |progress| match progress {
                Progress::Retry { reason, wait } => {
                    recorded =
                        session.log(wrapped(aside, Event::Retry { reason, wait_seconds: wait.as_secs_f64() }))
                }
                piece if aside.is_none() => session.screen().stream(&piece),
                _ => {}
            };
            let completed = self
                .mind
                .model
                .complete(&self.stage.running.gate, &mut self.mind.transcript, &mut progress)
                .await;
            recorded?;
            match completed {
                Err(error) if error.is::<TooLong>() && compactions < FORCED_COMPACTIONS => {
                    let tokens = self.mind.transcript.tokens();
                    self.mind.window = Some(self.mind.window().min(tokens));
                    Box::pin(self.compact(true)).await?;
                    if self.mind.transcript.tokens() >= tokens {
                        self.mind.window = None;
                        return Err(error);
                    }
                }
                completed => return completed,
            }
            compactions += 1;
        }
    }

    fn log(&self, event: Event) -> Result<i64> {
        self.stage.running.session.log(wrapped(self.aside.map(|(of, _)| of), event))
    }
}

fn wrapped(aside: Option<&str>, event: Event) -> Event {
    match aside {
        Some(of) => Event::Aside { of: of.to_owned(), event: Box::new(event) },
        None => event,
    }
}

fn size_of_content(request: &Request) -> usize {
    match request {
        Request::Say(text) => text.len(),
        Request::Begin(preamble) => serde_json::to_vec(preamble).map_or(0, |json| json.len()),
        Request::Pin { path, text } => path.len() + text.as_ref().map_or(0, String::len),
        Request::Finished(result) => {
            result.text.len()
                + result.image.as_ref().map_or(0, |image| image.base64.len() + image.media_type.len())
        }
        Request::Started(_) | Request::Serve(_) | Request::Complete | Request::Done(_) => 0,
    }
}
