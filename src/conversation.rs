//! The host's side of the built-in agent's run: it makes the model calls, keeps the record and enforces
//! the limits. Whatever the agent sends is hostile.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use broker::OverBudget;
use broker::model::{Completion, Model, Progress, Transcript};
use store::Event;
use wire::conversation::{Request, Response, Task};
use wire::link::Stream;
use wire::{Open, frame, limits};

use crate::config::Limits;
use crate::ending::Ending;
use crate::screen::BOLD;
use crate::session::Running;
use crate::terminal;

/// What one message of the agent counts for at least, so that empty ones are not free.
const MESSAGE_OVERHEAD_BYTES: usize = 256;

pub struct Conversation<'a, 's> {
    running: &'a mut Running<'s>,
    model: Model,
    limits: Limits,
    may_ask: bool,
    transcript: Option<Transcript>,
    steps: u32,
    received_bytes: usize,
    /// The latest reply, after any that it carries on from.
    last_text: String,
    is_continued: bool,
}

/// What comes of one request.
enum Next {
    Listen,
    Respond(Response),
    End(Ending),
}

impl<'a, 's> Conversation<'a, 's> {
    pub async fn hold(
        running: &'a mut Running<'s>,
        task: Task,
        model: Model,
        limits: Limits,
    ) -> Result<Ending> {
        let may_ask = task.tools.ask;
        let stream = match running.sandbox.open(&Open::Agent(task)).await {
            Ok(stream) => stream,
            Err(error) => return Err(running.lost_guest(error).await),
        };
        let conversation = Self {
            running,
            model,
            limits,
            may_ask,
            transcript: None,
            steps: 0,

            received_bytes: 0,
            last_text: String::new(),
            is_continued: false,
        };
        let time = Duration::from_secs(u64::from(limits.minutes.get()) * 60);
        let out_of_time =
            || Ok(Ending::Limit(format!("reached the limit of {} minutes (--max-minutes)", limits.minutes)));
        tokio::time::timeout(time, conversation.serve(stream)).await.unwrap_or_else(|_| out_of_time())
    }

    async fn serve(mut self, mut stream: Stream) -> Result<Ending> {
        loop {
            let Running { asker, session, .. } = &mut *self.running;
            let received = tokio::select! {
                biased;
                received = frame::receive(&mut stream) => received,
                failed = asker.attend(session) => match failed? {},
            };
            let request = match received {
                Ok(request) => request,
                Err(error) => return Err(self.running.lost_guest(error).await),
            };
            self.received_bytes += MESSAGE_OVERHEAD_BYTES + size_of_content(&request);
            if self.received_bytes > limits::CONVERSATION_BYTES {
                return Ok(Ending::Limit(format!(
                    "the conversation passed {} MiB",
                    limits::CONVERSATION_BYTES >> 20
                )));
            }
            match self.handle(request).await? {
                Next::Listen => {}
                Next::End(ending) => return Ok(ending),
                Next::Respond(response) => {
                    if let Err(error) = frame::send(&mut stream, &response).await {
                        return Err(self.running.lost_guest(error).await);
                    }
                }
            }
        }
    }

    async fn handle(&mut self, request: Request) -> Result<Next> {
        let event = match (request, &mut self.transcript) {
            (Request::Begin(preamble), transcript @ None) => {
                *transcript = Some(Transcript::new(preamble.clone()));
                Event::Preamble(preamble)
            }
            (Request::Begin(_), Some(_)) | (_, None) => anyhow::bail!("the agent spoke out of turn"),
            (Request::Say(text), Some(transcript)) => {
                transcript.say(text.clone());
                Event::Message { text }
            }
            (Request::Started(id), Some(transcript)) => Event::ToolCall(
                transcript
                    .open_call(&id)
                    .context("the agent ran a call that the model did not make")?
                    .clone(),
            ),
            (Request::Finished(result), Some(transcript)) => {
                transcript.add_result(result.clone()).context("the agent spoke out of turn")?;
                Event::ToolResult(result)
            }
            (Request::Complete, _) => return self.step().await,
            (Request::Ask(question), _) => return self.ask(question).await,
            (Request::Done, _) => {
                if self.last_text.trim().is_empty() {
                    self.running
                        .session
                        .warn("the model ended with an empty reply, so the task may be unfinished".into())?;
                }
                self.running.session.screen.result(&self.last_text);
                return Ok(Next::End(Ending::Done));
            }
        };
        self.running.session.record(event).map(|()| Next::Listen)
    }

    async fn step(&mut self) -> Result<Next> {
        let steps = self.limits.steps;
        if self.steps >= steps.get() {
            return Ok(Next::End(Ending::Limit(format!("reached the limit of {steps} steps (--max-steps)"))));
        }

        let session = &mut self.running.session;
        let mut recorded = Ok(());
        let mut progress = |progress| match progress {
            Progress::Retry { reason, wait } => {
                recorded = session.record(Event::Retry { reason, wait_seconds: wait.as_secs_f64() })
            }
            piece => session.screen.stream(&piece),
        };
        let transcript = self.transcript.as_mut().context("the agent spoke out of turn")?;
        let Completion { reply, usage, cost } =
            match self.model.complete(&self.running.asker.gate, transcript, &mut progress).await {
                Err(error) => {
                    return error.downcast().map(|OverBudget(reason)| Next::End(Ending::Limit(reason)));
                }
                Ok(completion) => completion,
            };
        recorded?;
        let response = Response::Calls { calls: reply.calls().cloned().collect(), cut_off: reply.cut_off };
        if !std::mem::replace(&mut self.is_continued, reply.cut_off && reply.calls().next().is_none()) {
            self.last_text.clear();
        }
        self.last_text += &(reply.text() + "\n");
        session.record(Event::Reply { reply, usage, cost })?;
        if cost.is_none() && self.steps == 0 {
            let name = self.model.name();
            session.note(format!("only the token limits apply: the price of {name} is not known. Set `price` under [models.\"{name}\"]"))?;
        }
        self.steps += 1;
        // The first request did not wait for the copy. Its calls must.
        self.running.ready().await?;
        Ok(Next::Respond(response))
    }

    async fn ask(&mut self, question: String) -> Result<Next> {
        ensure!(self.may_ask, "the agent asked a question, but that tool is switched off");
        let session = &mut self.running.session;
        session.record(Event::Question { text: question.clone() })?;
        while terminal::has_person() {
            session.screen.fresh_line().put(BOLD, "> ").show()?;
            match terminal::Keyboard::new()?.line().await {
                Some(text) if text.is_empty() => {}
                Some(text) => {
                    return session
                        .record(Event::Answer { text: text.clone() })
                        .map(|()| Next::Respond(Response::Answer(text)));
                }
                None => break,
            }
        }
        session.screen.result(&question);
        Ok(Next::End(Ending::NeedsPerson))
    }
}

fn size_of_content(request: &Request) -> usize {
    match request {
        Request::Say(text) | Request::Ask(text) => text.len(),
        Request::Finished(result) => {
            result.text.len()
                + result.image.as_ref().map_or(0, |image| image.base64.len() + image.media_type.len())
        }
        Request::Begin(_) | Request::Started(_) | Request::Complete | Request::Done => 0,
    }
}
