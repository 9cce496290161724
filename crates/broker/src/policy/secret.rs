//! A secret's settings: where it comes from, and where it may go.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use super::Size;
use super::rule::Rule;
use crate::{Source, Sources};

/// Each key that is missing comes from the stored secret of the same name, and then from its preset.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretSettings {
    pub preset: Option<Preset>,
    /// The first source that works counts.
    pub value: Option<Sources>,
    /// With this the value is a refresh token, and requests get the access token that it yields.
    pub oauth: Option<OAuth>,
    /// The variable that holds the placeholder inside.
    pub env: Option<Variable>,
    pub allow: Option<Vec<Rule>>,
    /// The refs that may be pushed to.
    pub push: Option<Vec<String>>,
    /// Whether the placeholder is also swapped in a URL's path and query.
    pub in_url: Option<bool>,
    pub rate: Option<Rate>,
    pub max_request_size: Option<Size>,
    pub max_response_size: Option<Size>,
    /// Added to a request that lacks them.
    pub default_headers: Option<Headers>,
    /// The sandbox's own are dropped, so only a default can set them.
    pub protected_headers: Option<Vec<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OAuth {
    pub(crate) token_url: String,
    pub(crate) client_id: String,
    pub(crate) client_secret: Option<Sources>,
    pub(crate) scope: Option<String>,
    /// The server takes JSON, and not a form.
    #[serde(default)]
    pub(crate) json: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    Github,
    Gitlab,
    Notion,
}

impl Preset {
    pub fn named(name: &str) -> Option<Self> {
        toml::Value::from(name.to_lowercase()).try_into().ok()
    }

    pub fn settings(self) -> anyhow::Result<SecretSettings> {
        Ok(toml::from_str(match self {
            Self::Github => include_str!("presets/github.toml"),
            Self::Gitlab => include_str!("presets/gitlab.toml"),
            Self::Notion => include_str!("presets/notion.toml"),
        })?)
    }
}

impl SecretSettings {
    pub fn or(self, other: Self) -> Self {
        Self {
            preset: self.preset.or(other.preset),
            value: self.value.or(other.value),
            oauth: self.oauth.or(other.oauth),
            env: self.env.or(other.env),
            allow: self.allow.or(other.allow),
            push: self.push.or(other.push),
            in_url: self.in_url.or(other.in_url),
            rate: self.rate.or(other.rate),
            max_request_size: self.max_request_size.or(other.max_request_size),
            max_response_size: self.max_response_size.or(other.max_response_size),
            default_headers: self.default_headers.or(other.default_headers),
            protected_headers: self.protected_headers.or(other.protected_headers),
        }
    }

    pub fn rules(&self) -> &[Rule] {
        self.allow.as_deref().unwrap_or_default()
    }

    pub fn sources(&self) -> &[Source] {
        self.value.as_ref().map_or(&[], |Sources(sources)| sources)
    }

    pub fn variable(&self, name: &str) -> String {
        let derived = || name.to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        self.env.as_ref().map_or_else(derived, |Variable(variable)| variable.clone())
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Variable(String);

impl TryFrom<String> for Variable {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let is_name = !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        if is_name { Ok(Self(name)) } else { Err("expected the name of a variable") }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rate {
    pub(crate) requests: u32,
    pub(crate) period: Duration,
}

const PERIODS: [(&str, u64); 4] = [("second", 1), ("minute", 60), ("hour", 3600), ("day", 86_400)];

impl TryFrom<String> for Rate {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = || {
            let (requests, period) = text.split_once('/')?;
            let period = period.trim().to_lowercase();
            let (_, seconds) =
                PERIODS.iter().find(|(name, _)| !period.is_empty() && name.starts_with(&period))?;
            Some(Self {
                requests: requests.trim().parse().ok().filter(|&count| count > 0)?,
                period: Duration::from_secs(*seconds),
            })
        };
        parse().ok_or("expected a rate such as \"60/minute\", by the second, minute, hour or day")
    }
}

impl From<Rate> for String {
    fn from(rate: Rate) -> Self {
        let name = PERIODS
            .iter()
            .find(|(_, seconds)| *seconds == rate.period.as_secs())
            .map_or("", |(name, _)| name);
        format!("{}/{name}", rate.requests)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Headers(BTreeMap<String, String>);

impl Headers {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        self.0.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)))
    }
}

impl TryFrom<BTreeMap<String, String>> for Headers {
    type Error = &'static str;

    fn try_from(headers: BTreeMap<String, String>) -> Result<Self, Self::Error> {
        let headers = Self(headers);
        if headers.iter().count() == headers.0.len() {
            Ok(headers)
        } else {
            Err("one of these is not a valid header")
        }
    }
}
