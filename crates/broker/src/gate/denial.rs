//! Why a request may not go, in words that an agent can act on.

use std::fmt;
use std::time::Duration;

use diagnostic::Report;
use store::{Effect, Grant};

use crate::policy::place::Access;
use crate::policy::{Host, Rule};

#[derive(Debug, Clone)]
pub struct Denial {
    pub(crate) reason: String,
    /// The command that lifts it.
    pub(crate) remedy: Option<String>,
    /// For a rate limit, which time lifts.
    pub(crate) retry_after: Option<Duration>,
    pub(crate) is_over_budget: bool,
}

impl Denial {
    pub(crate) fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), remedy: None, retry_after: None, is_over_budget: false }
    }

    pub(crate) fn lifted_by_rule_for(self, access: &Access) -> Self {
        self.lifted_by(Effect::Allow, Rule::offered_for(access))
    }

    fn lifted_by(self, effect: Effect, subject: String) -> Self {
        Self { remedy: Some(format!("steading allow {}", Grant { effect, subject }.as_arguments())), ..self }
    }

    pub(crate) fn private(host: &Host) -> Self {
        let reason =
            format!("{host} has a private address, and those are closed unless the user names the host");
        Self::new(reason).lifted_by(Effect::Private, host.to_string())
    }
}

/// Fails closed: what cannot be decided or logged does not go.
impl From<anyhow::Error> for Denial {
    fn from(error: anyhow::Error) -> Self {
        Self::new(Report::of(&error).summary())
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "steading denied this request: {}.", self.reason)?;
        match &self.remedy {
            Some(remedy) => write!(f, "\nThe user can lift that, outside the sandbox, with:\n{remedy}"),
            None => Ok(()),
        }
    }
}
