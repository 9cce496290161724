//! A project's earlier conversations, as `chat` offers and recalls them.

use anyhow::Result;
use store::{Event, Session, Store, Work};

use crate::person::{Desk, echo};
use crate::screen::text::{age, counted, fitted};
use crate::screen::{self, BOLD, DIM, PLAIN, Page};
use crate::session::Lookup;

const OFFERED: usize = 15;
const RECALLED_TURNS: usize = 3;
const HISTORY: usize = 100;

/// `None` if the person picks none.
pub(super) async fn pick(lookup: &Lookup<'_>, desk: &Desk, present: Option<&str>) -> Result<Option<Session>> {
    let sessions: Vec<_> = lookup.conversations()?.take(OFFERED).collect();
    let mut page = Page::progress();
    for (number, session) in (1..).zip(&sessions) {
        let state = match session.work {
            _ if Some(&*session.id) == present => "this one",
            Work::Unapplied => "unapplied",
            Work::Applied => "applied",
            _ => "",
        };
        let details = format!("  {}  {:>3}  {state:<9}  ", session.id, age(session.started));
        let title = fitted(&session.title, screen::columns().saturating_sub(details.len() + 5).max(10));
        page.put(BOLD, &format!("{number:>4}")).put(DIM, &details).line(PLAIN, &title);
    }
    page.show()?;
    let prompt = "Which one? Type its number, or press Esc.";
    let answer = desk.attend("", desk.reply(prompt, |_| true)).await.flatten();
    answer
        .map(|answer| match answer.parse::<usize>() {
            Ok(number) if (1..=sessions.len()).contains(&number) => Ok(sessions[number - 1].clone()),
            _ => lookup.named(&answer),
        })
        .transpose()
}

/// Shows the latest turns: what the person said, and the last that the agent did.
pub(super) fn recap(store: &Store, session: &Session) -> Result<()> {
    let (mut turns, mut answer) = (Vec::new(), None);
    store.read_lineage(session, &["message", "reply", "question"], |_, event| {
        match event {
            Event::Message { text, .. } => turns.push((text, answer.take())),
            Event::Reply { reply, .. } => drop(answer.get_or_insert_with(|| reply.text())),
            Event::Question { text } => drop(answer.get_or_insert(text)),
            _ => {}
        }
        turns.len() < RECALLED_TURNS
    })?;
    let heading = format!("session {}, from its last {}", session.id, counted(turns.len(), "turn"));
    Page::progress().line(DIM, &heading).show()?;
    turns
        .iter()
        .rev()
        .try_for_each(|(said, answer)| echo(said).markdown(answer.as_deref().unwrap_or_default()).show())
}

/// What the person has said in this project, oldest first.
pub(super) fn history(lookup: &Lookup<'_>) -> Result<Vec<String>> {
    let mut said = Vec::new();
    for session in lookup.conversations().into_iter().flatten().take(OFFERED) {
        said.extend(lookup.store.messages(&session, HISTORY - said.len())?);
    }
    said.dedup();
    said.reverse();
    Ok(said)
}
