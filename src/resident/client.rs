//! `steading chat --agent`. Where no service runs, this process keeps the agent for as long as the chat lasts.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::CommandFactory;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::{Notify, watch};
use tokio::task::{LocalSet, spawn_local};
use wire::frame;

use super::Agent;
use super::channel::terminal::{Sight, new_key};
use super::keeper::Keeper;
use super::mail::Post;
use super::worker::Command;
use crate::background;
use crate::chat::console::{self, Console};
use crate::ending::{bad_usage, status};
use crate::person::{Desk, Input};
use crate::screen::{self, BOLD, DIM, PLAIN, Page, footer};
use crate::signals::{STOPPING, Signals};

pub async fn chat(name: &str, first: Option<String>, json: bool) -> Result<u8> {
    let (home, store) = super::open_for_good()?;
    let (agent, (closer, closing)) =
        (Agent { home, store, name: super::find(home, name)?.leak() }, watch::channel(()));
    let chatting = async {
        // Every connection counts as a terminal, so one that only looked would lose the posts that wait.
        let (connection, keeping) = match background::connect(&agent.state()).await {
            Some(connection) => (connection, None),
            None => {
                let keeping = spawn_local(Keeper::open(agent).map_err(bad_usage)?.run(false, closing));
                (
                    background::connect(&agent.state()).await.context("the agent does not listen")?,
                    Some(keeping),
                )
            }
        };
        let ended = attend(agent, connection, first, json).await;
        drop(closer);
        futures_util::future::join_all(keeping).await;
        ended
    };
    LocalSet::new().run_until(chatting).await
}

async fn attend(agent: Agent, connection: UnixStream, first: Option<String>, json: bool) -> Result<u8> {
    let desk = Desk::new(json || !crate::terminal::has_person() || !screen::is_capable(std::io::stderr()));
    let mut console =
        (!desk.is_scripted).then(|| Console::open(&desk, Command::command(), Vec::new())).transpose()?;
    footer::set(|panel| panel.gauges.model = agent.name.into());
    footer::redraw();
    first.as_deref().and_then(Input::of).into_iter().for_each(|input| desk.send(input, 0));
    let (mut signals, (mut input, mut output)) = (Signals::catch(STOPPING)?, connection.into_split());
    let (unanswered, has_failed, heard) = (RefCell::new(Vec::new()), Cell::new(false), Notify::new());
    let last_status = Cell::new(None);
    let speaking = async {
        loop {
            let text = tokio::select! {
                biased;
                input = desk.next() => match input {
                    Some(input) if !["/quit", "/exit"].contains(&input.text()) => input.text().to_owned(),
                    _ => break,
                },
                () = desk.until_interrupted() => if unanswered.borrow().is_empty() { continue } else { "/stop".into() },
            };
            let key = new_key();
            unanswered.borrow_mut().push(key.clone());
            frame::send(&mut output, &(key, text)).await?;
            if desk.is_scripted {
                heard.notified().await;
            }
        }
        while desk.is_scripted && !unanswered.borrow().is_empty() {
            heard.notified().await;
        }
        last_status.set(Some(if desk.is_scripted && has_failed.get() {
            status::FAILED
        } else {
            status::DONE
        }));
        // The service then sends what it has handed to this terminal already, and closes.
        output.shutdown().await?;
        std::future::pending().await
    };
    let hearing = async {
        loop {
            let sight = match frame::receive(&mut input).await {
                Err(error) => {
                    return last_status.get().ok_or(error).context("the agent's service has stopped");
                }
                Ok(sight) => sight,
            };
            match sight {
                Sight::Doing(doing) => desk.show_busy(doing.map(|_| ("working", Instant::now()))),
                Sight::Post(post) => {
                    show(&post, json)?;
                    let is_answer = unanswered
                        .borrow_mut()
                        .extract_if(.., |key| post.answers.as_ref() == Some(key))
                        .count()
                        > 0;
                    has_failed.update(|has| has || is_answer && post.failed);
                    // A script's next line may be the answer to a question.
                    if is_answer || !post.buttons.is_empty() {
                        heard.notify_waiters();
                    }
                }
            }
        }
    };
    let typing = async {
        match &mut console {
            Some(console) => console.attend().await,
            None => console::read_script(&desk).await,
        }
    };
    tokio::select! {
        biased;
        () = signals.stopping() => Ok(status::INTERRUPTED),
        ended = speaking => ended,
        failed = hearing => failed,
        failed = typing => failed.map(|never| match never {}),
    }
}

fn show(post: &Post, json: bool) -> Result<()> {
    let mut page = if post.failed && !json { Page::progress() } else { Page::result() };
    if json {
        return page.json(&serde_json::json!({ "text": post.text, "files": post.files, "buttons": post.buttons, "failed": post.failed }))?.show();
    } else if !post.text.is_empty() {
        if footer::exists() {
            page.markdown(&post.text)
        } else {
            page.line(PLAIN, &post.text)
        };
    }
    post.files.iter().for_each(|file| _ = page.labelled(BOLD, "file:", &file.to_string_lossy()));
    post.buttons.iter().for_each(|(label, command)| {
        _ = page.put(BOLD, &format!("  {command}")).line(DIM, &format!("  {label}"))
    });
    page.show()
}
