//! The person whom a turn can ask, and who can steer it.

use std::cell::RefCell;

use anyhow::Result;

use crate::screen::BOLD;
use crate::session::Session;
use crate::terminal;

#[derive(Default)]
pub struct Person {
    steering: RefCell<Vec<String>>,
}

impl Person {
    pub fn is_there(&self) -> bool {
        terminal::has_person()
    }

    /// What was typed while the agent worked.
    pub fn take_steering(&self) -> Vec<String> {
        self.steering.take()
    }

    /// To the question that has just been shown. `None` with nobody there.
    pub async fn answer(&self, session: &Session<'_>) -> Result<Option<String>> {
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
