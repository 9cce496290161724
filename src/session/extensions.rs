//! What the user has added to an agent's session: plugins and hooks.

use std::rc::Rc;

use anyhow::Result;
use broker::Gate;
use sandbox::Sandbox;
use serde_json::json;

use super::{Session, Setting};
use crate::config::Config;
use crate::ending::Ending;
use crate::hooks::{Hooks, Moment};
use crate::plugins::Plugins;

pub struct Extensions {
    pub plugins: Rc<Plugins>,
    pub hooks: Rc<Hooks>,
    /// Then the plugins go on afterwards.
    is_lent: bool,
}

impl Extensions {
    /// Nothing starts yet. What `gate` denies the session, it denies its plugins too.
    pub fn new(
        session: &Session<'_>,
        config: &Config,
        setting: &Setting,
        gate: &Gate,
        lent: Option<Rc<Plugins>>,
    ) -> Result<Self> {
        let (is_lent, policy) = (lent.is_some(), gate.policy()?);
        let plugins = lent.unwrap_or_else(|| Plugins::new(session, config, Some(setting), &policy.deny));
        let hooks = Hooks::new(config.hooks.clone(), session.id(), &setting.directory);
        Ok(Self { plugins, hooks: Rc::new(hooks), is_lent })
    }

    pub async fn start(&self, sandbox: &Sandbox, session: &Session<'_>) -> Result<()> {
        self.hooks.mark(sandbox, session, Moment::Start, json!({})).await
    }

    /// Without a `sandbox`, no hook runs.
    pub async fn end(&self, sandbox: Option<&Sandbox>, session: &Session<'_>, ending: &Ending) -> Result<()> {
        if !self.is_lent {
            self.plugins.close().await;
        }
        self.pass_remarks(session)?;
        let (Some(sandbox), store::Event::Ended { outcome, .. }) = (sandbox, ending.event()) else {
            return Ok(());
        };
        self.hooks.mark(sandbox, session, Moment::End, json!({ "outcome": outcome })).await
    }

    pub fn pass_remarks(&self, session: &Session<'_>) -> Result<()> {
        self.plugins.take_remarks().into_iter().try_for_each(|remark| session.warn(remark))
    }
}
