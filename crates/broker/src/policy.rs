//! What a sandbox may ask of the network. Deciding takes no I/O.

pub(crate) mod address;
pub(crate) mod place;
pub(crate) mod rule;
mod secret;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use store::{Effect, Grant};

pub use self::place::Host;
use self::place::{Access, Act, Scheme};
pub use self::rule::Rule;
pub use self::secret::{OAuth, Preset, SecretSettings, Variable};
use crate::Denial;

/// What happens to a request that no rule speaks of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Nothing leaves, whatever the rules say, but the agent's own model calls.
    None,
    #[default]
    Ask,
    /// Public hosts may be read.
    Read,
    /// Any HTTP request may go to a public host.
    Open,
}

#[derive(Debug, Clone, Default)]
pub struct Policy {
    pub mode: Mode,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    /// The hosts that may have a private address.
    pub private: Vec<Host>,
    pub max_request_size: Option<Size>,
    pub max_response_size: Option<Size>,
    /// Only those that this sandbox was granted.
    pub secrets: BTreeMap<String, SecretSettings>,
    /// Until a plan is accepted, nothing outside may change either.
    pub awaits_plan: bool,
    once: Vec<Rule>,
    declined: Vec<Rule>,
}

pub(crate) enum Verdict {
    Allow { reason: String, spends: Option<Grant> },
    Ask,
    Deny(Denial),
}

impl Policy {
    /// Adds the person's answers.
    pub(crate) fn with_grants(&self, grants: &[Grant]) -> Self {
        let mut policy = self.clone();
        for Grant { effect, subject } in grants {
            match effect {
                Effect::Allow => policy.allow.extend(subject.parse()),
                Effect::Once => policy.once.extend(subject.parse()),
                Effect::Deny => policy.deny.extend(subject.parse()),
                Effect::Decline => policy.declined.extend(subject.parse()),
                Effect::Private => policy.private.extend(Host::parse(subject)),
            }
        }
        policy
    }

    pub(crate) fn decide(&self, access: &Access) -> Verdict {
        if self.mode == Mode::None {
            return Verdict::Deny(Denial::new(
                "the network mode is \"none\"; only a change of `mode` under [network] in the config lifts that",
            ));
        }
        if let Some(denial) = self.forbids(access) {
            return Verdict::Deny(denial);
        }
        if self.awaits_plan && access.act != place::Act::Read {
            return Verdict::Deny(Denial::new("nothing may be changed until the user has accepted a plan"));
        }
        let allowed = |reason| Verdict::Allow { reason, spends: None };
        let is_for_secret = |(name, secret): (&String, &SecretSettings)| {
            Some(format!("secret {name}: {}", secret.rules().iter().find(|rule| rule.allows(access))?))
        };
        let by_secret = self.secrets.iter().find_map(is_for_secret);
        if access.origin.scheme == Scheme::Ssh {
            let rule = Rule::offered_for(access);
            let denial = || {
                Denial::new(format!(
                    "git over SSH needs a granted secret whose `allow` has a rule such as \"{rule}\""
                ))
            };
            return by_secret.map_or_else(|| Verdict::Deny(denial()), allowed);
        }
        if let Some(reason) =
            by_secret.or_else(|| self.allow.iter().find(|rule| rule.allows(access)).map(Rule::to_string))
        {
            return allowed(reason);
        }
        if let Some(rule) = self.once.iter().find(|rule| rule.allows(access)) {
            return Verdict::Allow {
                reason: format!("once: {rule}"),
                spends: Some(Grant { effect: Effect::Once, subject: rule.to_string() }),
            };
        }

        let denied = |reason: &str| Verdict::Deny(Denial::new(reason).lifted_by_rule_for(access));
        match (self.mode, access.act) {
            _ if access.origin.scheme == Scheme::Tcp => {
                denied("plain TCP needs a rule that names the host and port")
            }
            _ if self.is_plainly_private(&access.origin.host) => {
                denied("private addresses are closed unless a rule names them")
            }
            (Mode::Open, _) => allowed("mode open".into()),
            (Mode::Read, Act::Read) => allowed("mode read".into()),
            (Mode::Read, Act::Write) => denied("the network mode is \"read\", and this is a write"),
            _ if self.declined.iter().any(|rule| rule.allows(access)) => denied("the user said no"),
            _ => Verdict::Ask,
        }
    }

    /// Whatever the mode would allow does not count.
    pub(crate) fn has_rule_for(&self, access: &Access) -> bool {
        self.mode != Mode::None && self.allow.iter().any(|rule| rule.allows(access))
    }

    /// The deny rules, which also bind model calls.
    pub(crate) fn forbids(&self, access: &Access) -> Option<Denial> {
        let rule = self.deny.iter().find(|rule| rule.denies(access))?;
        Some(Denial::new(format!(
            "the deny rule \"{rule}\" matches, and no `steading allow` overrides a deny rule"
        )))
    }

    /// Writing an address into a rule names it. Writing a name does not: anyone can point theirs anywhere.
    pub(crate) fn consents_to_private(&self, access: &Access) -> bool {
        let host = &access.origin.host;
        let names_address =
            |rule: &Rule| matches!(host, Host::Address(_)) && rule.origin().as_ref() == Some(&access.origin);
        self.private.contains(host) || self.rules().any(names_address)
    }

    /// Every rule that allows something.
    pub(crate) fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.allow.iter().chain(&self.once).chain(self.secrets.values().flat_map(SecretSettings::rules))
    }

    fn is_plainly_private(&self, host: &Host) -> bool {
        matches!(host, Host::Address(ip) if address::is_private(*ip)) && !self.private.contains(host)
    }
}

/// A number of bytes, written as in "8 GiB".
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Size(pub u64);

impl TryFrom<String> for Size {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        parse_size::parse_size(text).map(Self).map_err(|_| "expected a size such as \"8 GiB\"")
    }
}

impl From<Size> for String {
    fn from(size: Size) -> Self {
        size.0.to_string()
    }
}

impl<'de> Deserialize<'de> for Host {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
pub(crate) mod tests;
