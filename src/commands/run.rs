//! `steading run` and `steading resume`

use std::io::Read;

use anyhow::{Context, Result, ensure};
use diagnostic::problem;

use crate::cli::{Resume, Run};
use crate::ending::bad_usage;
use crate::engagement::{self, Engagement};
use crate::home::Home;
use crate::session::Lookup;

const TASK_BYTES: usize = 1 << 20;

pub async fn run(home: &Home, flags: Run, json: bool) -> Result<u8> {
    let mut engagement = Engagement::new(home, flags.agent, flags.sandbox, json)?;
    engagement.carry_out(Some(task_text(flags.task).map_err(bad_usage)?)).await
}

pub async fn resume(home: &Home, flags: Resume, json: bool) -> Result<u8> {
    let (store, message) = (home.store()?, flags.message.map(task_text).transpose().map_err(bad_usage)?);
    let session = Lookup { home, store: &store }.conversation(flags.session.as_deref())?;
    if crate::loops::Order::of(&store, &session)?.is_some() {
        return Box::pin(crate::loops::resume(
            home,
            &store,
            &session,
            message,
            (flags.agent, flags.sandbox),
            json,
        ))
        .await;
    }
    let mut engagement = engagement::recall(home, &store, &session, flags.agent, flags.sandbox, json)?;
    let transcript = &engagement.mind.transcript;
    // It may have been killed before its task was recorded.
    let is_unstarted = transcript.replies() == 0
        && !transcript.is_unfinished()
        && store.latest(&session, &["message"])?.is_none();
    let message = message.or(is_unstarted
        .then(|| session.title.clone())
        .filter(|title| title.chars().count() < crate::session::TITLE_CHARACTERS));
    if message.is_none() && !transcript.is_unfinished() {
        let what = format!("session {} has finished its turn", session.id);
        return Err(bad_usage(problem(what, "say what comes next: `steading resume MESSAGE`")));
    }
    engagement.carry_out(message).await
}

pub fn task_text(argument: String) -> Result<String> {
    let mut text = argument;
    if text == "-" {
        let mut bytes = Vec::new();
        std::io::stdin().take(TASK_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() <= TASK_BYTES,
            "the task is longer than {} MiB; put it in a file, and name that",
            TASK_BYTES >> 20
        );
        text = String::from_utf8(bytes).context("the task on standard input is not UTF-8 text")?;
    }
    let text = text_file::plain(&text).trim().to_owned();
    ensure!(!text.is_empty(), "the task is empty");
    Ok(text)
}
