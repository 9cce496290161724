//! The owner at a terminal, by a socket in the agent's state folder. A post waits until somebody is there.

use std::cell::RefCell;
use std::convert::Infallible;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, mpsc};
use wire::frame;

use super::{Channel, Part, plain_name};
use crate::resident::Agent;
use crate::resident::mail::{Letter, Post, TERMINAL};
use crate::resident::reception::{Arrival, Reception};

const PIECE_BYTES: usize = 1 << 20;

/// To `steading chat --agent`, which sends a key and a text for each message.
#[derive(Clone, Serialize, Deserialize)]
pub enum Sight {
    Post(Post),
    Doing(Option<String>),
}

pub struct Terminal {
    agent: Agent,
    listener: UnixListener,
    screens: RefCell<Vec<mpsc::UnboundedSender<Sight>>>,
}

impl Terminal {
    pub fn open(agent: Agent) -> Result<Self> {
        Ok(Self { agent, listener: crate::background::listen(&agent.state())?, screens: Default::default() })
    }

    pub fn is_watched(&self) -> bool {
        self.screens.borrow().iter().any(|screen| !screen.is_closed())
    }

    pub fn show(&self, sight: Sight) {
        self.screens.borrow_mut().retain(|screen| screen.send(sight.clone()).is_ok());
    }

    /// It counts as somebody at a terminal for as long as the result is kept.
    pub fn watch(&self, reception: &Reception) -> mpsc::UnboundedReceiver<Sight> {
        let (screen, sights) = mpsc::unbounded_channel();
        self.screens.borrow_mut().retain(|screen| !screen.is_closed());
        self.screens.borrow_mut().push(screen);
        reception.is_connected(TERMINAL);
        sights
    }

    async fn attend(&self, connection: UnixStream, reception: &Reception) -> Result<()> {
        let ((mut input, mut output), mut sights) = (connection.into_split(), self.watch(reception));
        let left = Notify::new();
        let hearing = async {
            while let Ok((key, text)) = frame::receive(&mut input).await {
                hear(reception, key, text)?;
            }
            left.notify_one();
            std::future::pending().await
        };
        // A terminal that leaves still reads to the end, since what is on its way counts as sent.
        let showing = async {
            loop {
                tokio::select! {
                    () = left.notified() => sights.close(),
                    sight = sights.recv() => match sight {
                        Some(sight) => frame::send(&mut output, &sight).await?,
                        None => return Ok(()),
                    },
                }
            }
        };
        tokio::select! { failed = hearing => failed, ended = showing => ended }
    }
}

/// Names a message, so that its answer can be told from other posts.
pub fn new_key() -> String {
    format!("terminal {:x}", fastrand::u64(..))
}

pub fn hear(reception: &Reception, key: String, text: String) -> Result<()> {
    let letter = Letter { text, time: jiff::Timestamp::now(), ..Letter::default() };
    reception.admit(Arrival {
        chat: TERMINAL.into(),
        key,
        user: (0, String::new()),
        letter,
        attachments: Vec::new(),
    })
}

#[async_trait(?Send)]
impl Channel for Terminal {
    async fn listen(&self, reception: &Reception) -> Result<Infallible> {
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept() => connections.push(self.attend(accepted?.0, reception)),
                Some(_) = connections.next() => {}
            }
        }
    }

    fn split(&self, text: &str) -> Vec<String> {
        if text.len() > PIECE_BYTES {
            super::markup::split(text, PIECE_BYTES / 4, str::to_owned)
        } else {
            vec![text.to_owned()]
        }
    }

    async fn send(&self, _: &str, part: Part<'_>, nonce: &str) -> Result<String> {
        ensure!(self.is_watched(), "nobody is at a terminal");
        let mut post =
            Post { text: part.text, files: Vec::new(), ..part.end_of.cloned().unwrap_or_default() };
        if let Some((name, content)) = part.file {
            let folder = self.agent.folder().join("sent");
            post.files.push(folder.join(format!("{nonce}-{}", plain_name(&name))));
            fs_err::create_dir_all(folder).and_then(|()| fs_err::write(&post.files[0], content))?;
        }
        self.show(Sight::Post(post));
        Ok(nonce.into())
    }

    async fn react(&self, chat: &str, _: &str, emoji: &str) -> Result<()> {
        self.send(chat, Part { text: emoji.into(), ..Part::default() }, "").await.map(drop)
    }

    /// What a terminal has shown stays, and it has a line of its own for what goes on.
    async fn edit(&self, _: &str, _: &str, _: &str) -> Result<()> {
        Ok(())
    }

    async fn delete(&self, _: &str, _: &str) -> Result<()> {
        Ok(())
    }

    async fn show_typing(&self, _: &str) -> Result<()> {
        Ok(())
    }
}
