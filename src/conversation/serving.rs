//! The tools that the host carries out. It takes each call from its own transcript, never from the agent.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use store::Event;
use wire::conversation::{Call, Response, is_for_plugins};

use super::{Conversation, Next, TurnEnd, history};
use crate::cli::Grants;
use crate::ending::Ending;

const PLAN_QUESTION: &str = "Accept this plan? Answer yes, or say what to change.";
const ACCEPTED: &str = "The user accepted the plan. You can now make changes: carry it out.";

#[derive(Deserialize)]
struct Question {
    question: String,
}

#[derive(Deserialize)]
struct Plan {
    plan: String,
}

#[derive(Deserialize)]
struct Skill {
    name: String,
}

/// What a person's answer to an open call amounts to, if that call is a question.
pub fn answer_to(call: &Call, answer: &str, awaits_plan: bool) -> Option<Vec<Event>> {
    let result = |text: String| Event::ToolResult(call.result(Ok::<_, String>(text)));
    let said = Event::Answer { text: answer.to_owned() };
    match call.name.as_str() {
        "ask" => Some(vec![said, result(answer.to_owned())]),
        "plan" if awaits_plan && is_yes(answer) => {
            Some(vec![said, Event::PlanAccepted, result(ACCEPTED.into())])
        }
        "plan" if awaits_plan => Some(vec![
            said,
            result(format!(
                "The user did not accept the plan. Revise it, and call `plan` again. They said: {answer}"
            )),
        ]),
        _ => None,
    }
}

fn is_yes(answer: &str) -> bool {
    let word = answer.trim().trim_end_matches(['.', '!']).to_lowercase();
    ["y", "yes", "ok", "okay", "accept", "accepted", "approve", "approved", "go", "go ahead", "lgtm"]
        .contains(&word.as_str())
}

impl Conversation<'_> {
    pub(super) async fn serve(&mut self, ids: &[String]) -> Result<Next> {
        let call = |id: &String| {
            self.mind
                .transcript
                .open_call(id)
                .cloned()
                .context("the agent ran a call that the model did not make")
        };
        let calls = ids.iter().map(call).collect::<Result<Vec<_>>>()?;
        ensure!(
            calls.iter().all(|call| self.task.tools.has(&call.name)),
            "the agent used a tool that is switched off"
        );
        ensure!(
            !self.task.has_hooks || calls.iter().all(|call| self.cleared.contains(&call.id)),
            "the agent went past a hook"
        );
        let mut is_new = |call: &Call| self.served.insert(call.id.clone());
        ensure!(calls.iter().all(&mut is_new), "the agent had one call served twice");
        let served = |result| Ok(Next::Respond(Response::Served(vec![result])));
        match &calls[..] {
            _ if calls.iter().all(|call| call.name == "subagent") => {
                Ok(Next::Respond(Response::Served(self.delegate(&calls).await?)))
            }
            [call] if call.name == "ask" => match call.parse() {
                Ok(Question { question }) => self.ask(call, question).await,
                Err(refusal) => served(call.result(Err(refusal))),
            },
            [call] if call.name == "plan" => match call.parse() {
                Ok(Plan { plan }) => {
                    self.enter(Event::Plan { text: plan })?;
                    if self.task.place.awaits_plan {
                        return self.ask(call, PLAN_QUESTION.into()).await;
                    }
                    served(call.result(Ok::<_, String>("Noted.".into())))
                }
                Err(refusal) => served(call.result(Err(refusal))),
            },
            [call] if call.name == "skill" => {
                match call.parse().and_then(|Skill { name }| self.stage.skills.named(&name)) {
                    Ok(skill) => self.load(call, skill).await,
                    Err(refusal) => served(call.result(Err(refusal))),
                }
            }
            [call] if is_for_plugins(&call.name) => served(self.stage.extensions.plugins.serve(call).await),
            [call] if let Some(talk) = self.stage.person.at_home() => {
                served(call.result(talk.serve(call, self.task.place.awaits_plan).await))
            }
            _ => anyhow::bail!("the agent spoke out of turn"),
        }
    }

    async fn ask(&mut self, call: &Call, question: String) -> Result<Next> {
        let Some(answer) = self.put(&question).await? else {
            self.stage.running.session.screen().result(
                self.mind.transcript.plan.as_ref().filter(|_| call.name == "plan").unwrap_or(&question),
            );
            return Ok(Next::End(TurnEnd::Stopped(Ending::NeedsPerson)));
        };
        for event in answer_to(call, &answer, self.task.place.awaits_plan).into_iter().flatten() {
            match event {
                Event::ToolResult(result)
                    if self.task.place.awaits_plan && self.mind.transcript.is_accepted =>
                {
                    self.enter(Event::ToolResult(result))?
                }
                Event::ToolResult(result) => return Ok(Next::Respond(Response::Served(vec![result]))),
                event => self.enter(event)?,
            }
        }
        Ok(Next::End(TurnEnd::Restart(Grants::default())))
    }

    /// A skill that needs more than the session has gets it only by the person's word.
    async fn load(&mut self, call: &Call, skill: &crate::skills::Skill) -> Result<Next> {
        let setting = self.stage.running.setting()?;
        let mut text = self.stage.skills.instructions(skill, &setting);
        let mut lacking = skill.needs.without(self.stage.grants);
        lacking.secrets.retain(|wanted| !setting.secrets.iter().any(|(name, ..)| name == wanted));
        if !lacking.is_empty() {
            let question = format!(
                "The skill {} needs {}. Grant that to this session? (yes or no)",
                skill.name,
                lacking.as_flags()
            );
            let can_ask = self.aside.is_none() && self.stage.person.is_there();
            if let Some(answer) = if can_ask { self.put(&question).await? } else { None } {
                self.log(Event::Answer { text: answer.clone() })?;
                if is_yes(&answer) {
                    self.enter(Event::ToolResult(call.result(Ok::<_, String>(text))))?;
                    return Ok(Next::End(TurnEnd::Restart(lacking)));
                }
            }
            text += &format!(
                "\n[This skill needs {}, which the user has not granted. Do without, or tell them.]",
                lacking.as_flags()
            );
        }
        Ok(Next::Respond(Response::Served(vec![call.result(Ok::<_, String>(text))])))
    }

    /// `None` with nobody there.
    async fn put(&self, question: &str) -> Result<Option<String>> {
        self.log(Event::Question { text: question.to_owned() })?;
        self.stage.person.answer(&self.stage.running.session).await
    }

    /// Records an event that also changes the transcript.
    fn enter(&mut self, event: Event) -> Result<()> {
        self.log(event.clone())?;
        history::replay(&mut self.mind.transcript, event);
        Ok(())
    }
}
