//! The real secrets, and the placeholders that stand for them in one sandbox.

use std::sync::Arc;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::rand::{SecureRandom, SystemRandom};
use secrecy::{ExposeSecret, SecretString};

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

pub(crate) struct Keyring {
    keys: Vec<Key>,
    pub(crate) scrubber: Arc<Scrubber>,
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
                placeholder: format!("steading_{:032x}", u128::from_le_bytes(random)),
            });
        }
        Ok(Self {
            scrubber: Arc::new(Scrubber::new(keys.iter().map(|key| key.value.expose_secret()))?),
            keys,
        })
    }

    pub(super) fn placeholder(&self, name: &str) -> Option<&str> {
        self.key(name).map(|key| key.placeholder.as_str())
    }

    pub(crate) fn value(&self, name: &str) -> Option<&SecretString> {
        self.key(name).map(|key| &key.value)
    }

    /// Returns whether the placeholder was there.
    pub(crate) fn swap_in_headers(&self, name: &str, headers: &mut HeaderMap) -> bool {
        let Some(key) = self.key(name) else { return false };
        let mut was_there = false;
        for (name, value) in headers {
            if !NEVER_SWAPPED.iter().any(|start| name.as_str().starts_with(start))
                && let Some(Ok(mut swapped)) =
                    value.to_str().ok().and_then(|text| key.swap_in_header(text)).map(HeaderValue::try_from)
            {
                swapped.set_sensitive(true);
                (*value, was_there) = (swapped, true);
            }
        }
        was_there
    }

    /// Returns whether the placeholder was there.
    pub(crate) fn swap_in_url(&self, name: &str, url: &mut String) -> bool {
        let Some(key) = self.key(name).filter(|key| url.contains(&key.placeholder)) else { return false };
        *url = url.replace(
            &key.placeholder,
            &utf8_percent_encode(key.value.expose_secret(), ESCAPED_IN_URL).to_string(),
        );
        true
    }

    fn key(&self, name: &str) -> Option<&Key> {
        self.keys.iter().find(|key| key.name == name)
    }
}

impl Key {
    fn swap_in_header(&self, value: &str) -> Option<String> {
        let swap = |text: &str| {
            text.contains(&self.placeholder)
                .then(|| text.replace(&self.placeholder, self.value.expose_secret()))
        };
        swap(value).or_else(|| {
            let (scheme, login) =
                value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
            let login = String::from_utf8(BASE64_STANDARD.decode(login.trim()).ok()?).ok()?;
            Some(format!("{scheme} {}", BASE64_STANDARD.encode(swap(&login)?)))
        })
    }
}
