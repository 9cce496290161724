//! Starting and stopping a sandbox's supervisor.

use std::process::Child;

use anyhow::Result;

use super::Named;
use super::calls::{Visit, Visiting};
use crate::background;

/// A sandbox that was started only to be looked at. It stops when this is dropped, or we die.
pub struct Brief(Child);

impl Drop for Brief {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

impl Named<'_> {
    pub async fn is_up(&self) -> bool {
        background::connect(&self.folder()).await.is_some()
    }

    /// Returns once the guest answers.
    pub(super) fn start(&self) -> Result<()> {
        self.spawn(false).map(drop)
    }

    /// As `up` last left it. The caller has its turn.
    pub async fn start_if_down(&self) -> Result<()> {
        if self.is_up().await {
            return Ok(());
        }
        self.start()?;
        self.publish(&self.record()?.ports, &[]).await
    }

    /// One that is not up is started for as long as the second result lives, with no secret and no network.
    pub async fn look_in(&self) -> Result<(Visiting, Option<Brief>)> {
        let brief = if self.is_up().await { None } else { Some(Brief(self.spawn(true)?)) };
        Ok((self.visit(Visit { takes_brief: true, ..Visit::default() }).await?, brief))
    }

    /// Returns whether it was up.
    pub async fn stop(&self) -> Result<bool> {
        background::stop(&self.folder()).await
    }

    fn spawn(&self, is_brief: bool) -> Result<Child> {
        let mut command = background::command(self.home, &["supervise", &self.id])?;
        command.args(is_brief.then_some("--brief")).current_dir("/");
        background::start(&mut command, (!is_brief).then_some(b"")).map(|(child, ())| child)
    }
}
