//! A login that a vendor's program keeps in the user's home. That file stays the truth: a refresh token may serve
//! only once, so a new one is written back, and the user's own copy of the program goes on working.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::{HeaderMap, HeaderName};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::oauth::{MARGIN, Tokens};
use crate::policy::OAuth;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Subscription {
    pub(crate) base_url: String,
    /// The paths below it that the program needs, beside inference and token counting.
    #[serde(default)]
    pub(crate) calls: Vec<String>,
    /// It holds a token that needs no refreshing, and comes before the file.
    pub(crate) variable: Option<String>,
    folder: PathBuf,
    /// It names another folder.
    folder_variable: Option<String>,
    file: PathBuf,
    /// These are JSON pointers into the file. The expiry is in milliseconds; without one, the token says it.
    access: String,
    refresh: String,
    expiry: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    pub(super) oauth: OAuth,
}

impl Subscription {
    pub(super) fn path(&self) -> PathBuf {
        let moved =
            self.folder_variable.as_ref().and_then(std::env::var_os).filter(|folder| !folder.is_empty());
        let folder = moved.map_or_else(|| crate::configured_path(&self.folder, "/".as_ref()), PathBuf::from);
        let path = folder.join(&self.file);
        path.canonicalize().unwrap_or(path)
    }

    pub(crate) fn exists(&self) -> bool {
        self.tokens().is_ok()
    }

    pub(crate) fn headers(&self) -> Result<HeaderMap> {
        let document = if self.headers.is_empty() { Value::Null } else { self.document()? };
        let found =
            self.headers.iter().filter_map(|(name, at)| Some((name, document.pointer(at)?.as_str()?)));
        found.map(|(name, value)| Ok((HeaderName::try_from(name)?, value.try_into()?))).collect()
    }

    pub(super) fn tokens(&self) -> Result<Tokens> {
        let document = self.document()?;
        let text = |at: &str| {
            let found = document.pointer(at).and_then(Value::as_str).map(str::to_owned);
            found.with_context(|| format!("{} holds no login", self.path().display()))
        };
        let access = text(&self.access)?;
        let milliseconds = match &self.expiry {
            Some(at) => document.pointer(at).and_then(Value::as_i64),
            None => claimed_expiry(&access),
        };
        let expiry = milliseconds.and_then(|milliseconds| Timestamp::from_millisecond(milliseconds).ok());
        Ok(Tokens {
            access,
            refresh: text(&self.refresh)?,
            renew_at: expiry.and_then(|expiry| expiry.checked_sub(MARGIN).ok()),
        })
    }

    /// The file's new content, with all else in it as it is.
    pub(super) fn with(&self, tokens: &Tokens) -> Result<Vec<u8>> {
        let mut document = self.document()?;
        let expiry =
            tokens.renew_at.and_then(|time| time.checked_add(MARGIN).ok()).map(Timestamp::as_millisecond);
        let texts = [(&self.access, &tokens.access), (&self.refresh, &tokens.refresh)];
        let values = texts.map(|(at, text)| (at, Value::from(text.as_str())));
        for (at, value) in values.into_iter().chain(self.expiry.iter().map(|at| (at, expiry.into()))) {
            document.pointer_mut(at).into_iter().for_each(|place| *place = value.clone());
        }
        Ok(serde_json::to_vec_pretty(&document)?)
    }

    fn document(&self) -> Result<Value> {
        let path = self.path();
        serde_json::from_slice(&fs_err::read(&path)?)
            .ok()
            .with_context(|| format!("{} is damaged", path.display()))
    }
}

/// In milliseconds, for a JSON web token.
fn claimed_expiry(token: &str) -> Option<i64> {
    let claims: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    claims["exp"].as_i64()?.checked_mul(1000)
}
