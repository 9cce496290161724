//! The person whom a turn can ask, and who can steer it.

mod desk;

use std::rc::Rc;

use anyhow::Result;

pub use self::desk::{Desk, Input, echo};
use crate::resident::Talk;
use crate::screen::BOLD;
use crate::session::Session;
use crate::terminal;

#[derive(Clone, Default)]
pub enum Person {
    /// There if the input is a terminal, and only listened to after a question.
    #[default]
    Watching,
    Chatting(Rc<Desk>),
    /// The work must not wait for them. They may still answer the gate's questions.
    Away,
    /// In a chat with a resident agent. A question ends the turn, and their next message answers it.
    Remote(Rc<Talk>),
}

impl Person {
    pub fn is_there(&self) -> bool {
        !matches!(self, Self::Away | Self::Remote(_)) && terminal::has_person()
    }

    /// Unless the talk is about a project.
    pub fn at_home(&self) -> Option<&Talk> {
        if let Self::Remote(talk) = self
            && talk.is_at_home()
        {
            Some(talk)
        } else {
            None
        }
    }

    /// What was typed while the agent worked.
    pub fn take_steering(&self) -> Vec<String> {
        if let Self::Chatting(desk) = self { desk.take_steering() } else { Vec::new() }
    }

    /// To the question that has just been shown. `None` with nobody there.
    pub async fn answer(&self, session: &Session<'_>) -> Result<Option<String>> {
        if let Self::Chatting(desk) = self {
            return Ok(desk.reply("The agent waits for your answer.", |_| true).await);
        }
        while self.is_there() {
            session.screen().fresh_line().put(BOLD, "> ").show()?;
            match terminal::Keyboard::new()?.line().await {
                Some(text) if text.is_empty() => {}
                answer => return Ok(answer),
            }
        }
        Ok(None)
    }
}
