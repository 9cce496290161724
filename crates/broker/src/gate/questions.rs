//! Asking the person. A question lives in the store, so any terminal can answer it, and it outlives
//! the request that raised it. An answer is a grant: whoever waits simply asks the rules again.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use store::{Effect, Grant, Question};

use super::{Admitted, Denial, Gate, Notice};
use crate::policy::place::{Access, Act};
use crate::policy::{Rule, Verdict};

const OPEN_QUESTIONS: usize = 20;
const POLL_PERIOD: Duration = Duration::from_millis(50);
/// The request gives up then. Its question stays open for the next try.
const PATIENCE: Duration = Duration::from_secs(10 * 60);
const REQUEST_CHARACTERS: usize = 300;

pub(super) struct Waiting {
    number: i64,
    access: Access,
    /// What a yes would allow.
    rules: Vec<Rule>,
}

impl Waiting {
    pub(super) fn remedy(&self) -> Option<String> {
        Denial::new("").lifted_by_rule_for(&self.access).remedy
    }
}

/// Logs a request whose client gave up while it waited.
struct Unanswered<'a>(&'a Gate, Option<(store::audit::Request, Denial)>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        if let Some((request, denial)) = self.1.take() {
            self.0.log_denial(request, Denial { remedy: None, ..denial });
        }
    }
}

impl Gate {
    pub(super) async fn ask(&self, admitted: &mut Admitted) -> Result<(), Denial> {
        let denied = |reason: &str, access: &Access| Denial::new(reason).lifted_by_rule_for(access);
        if self.0.person.is_none() || self.0.is_person_away.load(Ordering::Relaxed) {
            let Access { method, origin, .. } = &admitted.access;
            return Err(denied(
                &format!("no rule allows {method} to {origin}, and nobody is there to ask"),
                &admitted.access,
            ));
        }
        let late = denied("the user was asked, and has not answered yet", &admitted.access);
        let mut unanswered = Unanswered(self, Some((admitted.describe(), late.clone())));
        let waiting = async {
            let question = self.question_for(&admitted.access).await;
            while !self.decide(admitted)? {
                self.pose(&admitted.access, &question)?;
                tokio::time::sleep(POLL_PERIOD).await;
            }
            Ok(())
        };
        let decided = tokio::time::timeout(PATIENCE, waiting).await.unwrap_or(Err(late));
        unanswered.1 = None;
        decided
    }

    async fn question_for(&self, access: &Access) -> Question {
        let request =
            format!("{} {}", access.method, access.url()).chars().take(REQUEST_CHARACTERS).collect();
        let registries = match &self.0.person {
            Some(discovery) if access.act == Act::Read => discovery.offer_for(access, &self.upstream()).await,
            _ => None,
        };
        let (meaning, offer) = registries.unwrap_or_else(|| {
            let meaning = match access.act {
                Act::Read => format!("reading from {}", access.origin.authority()),
                Act::Write => format!("writing to {}, with this method and path", access.origin.authority()),
            };
            (meaning, vec![Grant { effect: Effect::Allow, subject: Rule::offered_for(access) }])
        });
        Question { request, meaning, offer }
    }

    /// Unless a question is open whose answer covers this request too.
    fn pose(&self, access: &Access, question: &Question) -> Result<(), Denial> {
        let mut state = self.state();
        if state.questions.iter().any(|open| open.rules.iter().any(|rule| rule.allows(access))) {
            return Ok(());
        }
        if state.questions.len() >= OPEN_QUESTIONS {
            return Err(
                Denial::new("too many questions wait for the user already").lifted_by_rule_for(access)
            );
        }
        let rules = question.offer.iter().filter_map(|grant| grant.subject.parse().ok()).collect();
        let open = state.store.ask(&self.0.session, question.clone())?;
        state.questions.push(Waiting { number: open.number, access: access.clone(), rules });
        let (gate, number) = (self.clone(), open.number);
        tokio::spawn(async move {
            let _ = gate.0.notices.send(Notice::Question(open)).await;
            gate.until_settled(number).await;
        });
        Ok(())
    }

    /// Returns once the question is answered, or a new rule has made it pointless.
    async fn until_settled(&self, number: i64) {
        while self.is_open(number).unwrap_or(true) {
            tokio::time::sleep(POLL_PERIOD).await;
        }
    }

    fn is_open(&self, number: i64) -> Result<bool> {
        let mut state = self.state();
        let policy = self.refresh(&mut state)?;
        let Some(place) = state.questions.iter().position(|open| open.number == number) else {
            return Ok(false);
        };
        let is_listed = state.store.questions()?.iter().any(|open| open.number == number);
        let is_open = is_listed && matches!(policy.decide(&state.questions[place].access), Verdict::Ask);
        if !is_open {
            state.store.withdraw(number)?;
            state.questions.remove(place);
        }
        Ok(is_open)
    }
}
