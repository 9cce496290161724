//! The real secrets, and the placeholders that stand for them in one sandbox.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::rand::{SecureRandom, SystemRandom};
use secrecy::{ExposeSecret, SecretString};
use wire::system::{PLACEHOLDER_DIGITS, PLACEHOLDER_START};

use crate::scrub::{Scrubber, check_secret_length};

const ESCAPED_IN_URL: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b':');

/// Servers store or publish these, and none carries a credential.
const NEVER_SWAPPED: &[&str] = &[
    "accept",
    "content-",
    "forwarded",
    "from",
    "if-",
    "origin",
    "range",
    "referer",
    "sec-",
    "slug",
    "user-agent",
    "via",
    "x-forwarded-",
];

const REMEMBERED_TOKENS: usize = 64;
/// A sandbox can provoke a 401 at will, so one causes a refresh only this often.
const REJECTION_PAUSE: Duration = Duration::from_secs(60);

pub(crate) struct Keyring {
    keys: Vec<Key>,
    learnt: Mutex<Learnt>,
}

/// What changes as OAuth tokens are refreshed.
struct Learnt {
    /// Newest last.
    tokens: Vec<SecretString>,
    scrubber: Arc<Scrubber>,
    rejected: Vec<(SecretString, Instant)>,
}

struct Key {
    name: String,
    value: SecretString,
    placeholder: String,
}

impl Keyring {
    pub(super) fn new(secrets: Vec<(String, Option<SecretString>)>) -> Result<Self> {
        let mut keys = Vec::new();
        for (name, value) in secrets.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            check_secret_length(&name, value.expose_secret())?;
            let mut random = [0; 16];
            SystemRandom::new().fill(&mut random).ok().context("the system has no random numbers")?;
            keys.push(Key {
                name,
                value,
                placeholder: format!(
                    "{PLACEHOLDER_START}{:0PLACEHOLDER_DIGITS$x}",
                    u128::from_le_bytes(random)
                ),
            });
        }
        let scrubber = Arc::new(Scrubber::new(keys.iter().map(|key| key.value.expose_secret()))?);
        Ok(Self { keys, learnt: Mutex::new(Learnt { tokens: Vec::new(), scrubber, rejected: Vec::new() }) })
    }

    pub(crate) fn scrubber(&self) -> Arc<Scrubber> {
        self.learnt().scrubber.clone()
    }

    /// From now on these are scrubbed too.
    pub(super) fn learn(&self, tokens: [&str; 2]) -> Result<()> {
        let mut learnt = self.learnt();
        let is_new = |token: &&str| !learnt.tokens.iter().any(|known| known.expose_secret() == *token);
        if tokens.iter().any(is_new) {
            learnt.tokens.extend(tokens.map(SecretString::from));
            let surplus = learnt.tokens.len().saturating_sub(REMEMBERED_TOKENS);
            learnt.tokens.drain(..surplus);
            let all = self.keys.iter().map(|key| &key.value).chain(&learnt.tokens);
            learnt.scrubber = Arc::new(Scrubber::new(all.map(ExposeSecret::expose_secret))?);
        }
        Ok(())
    }

    /// A server has refused this access token before its time. Returns whether that causes a refresh.
    pub(crate) fn reject(&self, token: SecretString) -> bool {
        let rejected = &mut self.learnt().rejected;
        let counts = rejected.last().is_none_or(|(_, time)| time.elapsed() > REJECTION_PAUSE);
        if counts {
            rejected.drain(..rejected.len().saturating_sub(REMEMBERED_TOKENS));
            rejected.push((token, Instant::now()));
        }
        counts
    }

    pub(super) fn was_rejected(&self, token: &str) -> bool {
        self.learnt().rejected.iter().any(|(rejected, _)| rejected.expose_secret() == token)
    }

    pub(super) fn placeholder(&self, name: &str) -> Option<&str> {
        self.key(name).map(|key| key.placeholder.as_str())
    }

    pub(crate) fn value(&self, name: &str) -> Option<&SecretString> {
        self.key(name).map(|key| &key.value)
    }

    /// Returns whether the placeholder was there.
    pub(crate) fn swap_in_headers(&self, name: &str, real: &SecretString, headers: &mut HeaderMap) -> bool {
        let Some(key) = self.key(name) else { return false };
        let mut was_there = false;
        for (name, value) in headers {
            if !NEVER_SWAPPED.iter().any(|start| name.as_str().starts_with(start))
                && let Some(Ok(mut swapped)) = value
                    .to_str()
                    .ok()
                    .and_then(|text| key.swap_in_header(text, real))
                    .map(HeaderValue::try_from)
            {
                swapped.set_sensitive(true);
                (*value, was_there) = (swapped, true);
            }
        }
        was_there
    }

    /// Returns whether the placeholder was there.
    pub(crate) fn swap_in_url(&self, name: &str, real: &SecretString, url: &mut String) -> bool {
        let Some(key) = self.key(name).filter(|key| url.contains(&key.placeholder)) else { return false };
        *url = url.replace(
            &key.placeholder,
            &utf8_percent_encode(real.expose_secret(), ESCAPED_IN_URL).to_string(),
        );
        true
    }

    fn learnt(&self) -> MutexGuard<'_, Learnt> {
        self.learnt.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn key(&self, name: &str) -> Option<&Key> {
        self.keys.iter().find(|key| key.name == name)
    }
}

impl Key {
    fn swap_in_header(&self, value: &str, real: &SecretString) -> Option<String> {
        let swap = |text: &str| {
            text.contains(&self.placeholder).then(|| text.replace(&self.placeholder, real.expose_secret()))
        };
        swap(value).or_else(|| {
            let (scheme, login) =
                value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
            let login = String::from_utf8(BASE64_STANDARD.decode(login.trim()).ok()?).ok()?;
            Some(format!("{scheme} {}", BASE64_STANDARD.encode(swap(&login)?)))
        })
    }
}
