//! Where a vendor's agent has its model, and with which credential.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use diagnostic::problem;
use http::{HeaderMap, HeaderName, HeaderValue};
use secrecy::{ExposeSecret, SecretString};

use super::keys::Keys;
use super::settings::{Api, Catalog, Target};
use super::{Inference, dialect, presets};
use crate::gate::Subscription;
use crate::policy::rule::is_plain_word;
use crate::scrub::Scrubber;
use crate::{Gate, Source};

/// The client's own are dropped, so that it cannot act as another account.
const CREDENTIAL_HEADERS: &[&str] =
    &["api-key", "authorization", "chatgpt-account-id", "cookie", "x-api-key", "x-goog-api-key"];

pub struct Endpoint {
    /// The provider's, or the vendor's for a subscription.
    pub name: String,
    /// The one that the user has chosen at this provider, if they have.
    pub model: Option<String>,
    pub is_subscription: bool,
    pub(crate) api: Api,
    base_url: String,
    query: Option<String>,
    /// Beside inference and token counting.
    calls: Vec<String>,
    header: (&'static str, &'static str),
    credential: Credential,
    steps_left: AtomicU64,
}

enum Credential {
    Keys(Mutex<Keys>),
    Login(Box<Subscription>),
}

/// What a request to an endpoint is for.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Errand {
    Inference(Inference),
    /// It costs nothing, as counting tokens does.
    Free,
    Other,
}

impl Catalog<'_> {
    /// The provider that speaks `api`: that of `chosen`, which must fit, or else that of `default`, `usual`, or any
    /// other in the config. The first two are `PROVIDER/MODEL`.
    pub fn endpoint(
        &self,
        api: Api,
        usual: Option<&str>,
        chosen: Option<&str>,
        default: Option<&str>,
    ) -> Result<Option<Endpoint>> {
        let fits = |target: &Target| target.api == api || usual.is_some_and(|usual| target.is_preset(usual));
        if let Some(name) = chosen {
            let target = self.target(name)?;
            if !fits(&target) {
                let what = format!("the provider {} does not speak this agent's API", target.provider);
                return Err(problem(what, format!("name a model at one whose `api` is {}", api.name())));
            }
            return self.open(api, target, true).map(Some);
        }
        if let Some(target) = default.and_then(|name| self.target(name).ok()).filter(fits) {
            return self.open(api, target, true).map(Some);
        }
        let configured = self.providers.keys().map(String::as_str);
        let is_set_up = |name: &&str| {
            self.providers.contains_key(*name)
                || presets::find(name).is_some_and(|preset| preset.key_variable().is_some())
        };
        let (first, last) = usual.map_or((None, None), |name| match self.providers.contains_key(name) {
            true => (Some(name), None),
            false => (None, Some(name).filter(is_set_up)),
        });
        let mut targets = first
            .into_iter()
            .chain(configured)
            .chain(last)
            .flat_map(|name| self.target(&format!("{name}/any")));
        targets.find(fits).map(|target| self.open(api, target, false)).transpose()
    }

    fn open(&self, api: Api, target: Target, has_model: bool) -> Result<Endpoint> {
        Ok(Endpoint {
            header: dialect::of(api).key_header(&target),
            credential: Credential::Keys(target.read_keys(self.base)?.into()),
            name: target.provider,
            model: has_model.then_some(target.model),
            is_subscription: false,
            api,
            base_url: target.base_url,
            query: target.query,
            calls: Vec::new(),
            steps_left: u64::MAX.into(),
        })
    }
}

impl Endpoint {
    /// `None` unless the user has logged in with the vendor's program.
    pub fn subscribed(name: &str, api: Api, subscription: &Subscription) -> Result<Option<Self>> {
        let variable = subscription.variable.clone().filter(|name| presets::variable(name).is_some());
        let credential = match variable {
            Some(name) => Credential::Keys(Keys::read(&[Source::Env(name)], "/".as_ref())?.into()),
            None if subscription.exists() => Credential::Login(Box::new(subscription.clone())),
            None => return Ok(None),
        };
        Ok(Some(Self {
            name: name.to_owned(),
            model: None,
            is_subscription: true,
            api,
            base_url: subscription.base_url.clone(),
            query: None,
            calls: subscription.calls.clone(),
            header: ("authorization", "Bearer "),
            credential,
            steps_left: u64::MAX.into(),
        }))
    }

    pub fn limit_steps(&self, most: u32) {
        self.steps_left.store(most.into(), Ordering::Relaxed);
    }

    /// Returns whether one was left.
    pub(crate) fn take_step(&self) -> bool {
        self.steps_left.try_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)).is_ok()
    }

    /// For a client's path, which starts with a version of its own.
    pub(crate) fn route(&self, asked: &http::Uri) -> (String, Errand) {
        let path = asked.path();
        let rest = path.strip_prefix("/v1").map_or(path, |rest| rest.trim_start_matches(char::is_alphabetic));
        let query: Vec<_> = [self.query.as_deref(), asked.query()].into_iter().flatten().collect();
        let query = if query.is_empty() { String::new() } else { format!("?{}", query.join("&")) };
        let action = match rest.strip_prefix("/models/").and_then(|rest| rest.rsplit_once(':')) {
            Some((model, action)) if is_plain_word(model) && !model.contains('/') => {
                &rest[rest.len() - action.len() - 1..]
            }
            _ => rest,
        };
        let errand = match (self.api, action) {
            (Api::Anthropic, "/messages")
            | (Api::Openai, "/chat/completions")
            | (Api::OpenaiResponses, "/responses" | "/responses/compact")
            | (Api::Gemini, ":generateContent" | ":streamGenerateContent") => {
                Errand::Inference(Inference(self.api))
            }
            (Api::Anthropic, "/messages/count_tokens")
            | (Api::OpenaiResponses, "/responses/input_tokens")
            | (Api::Gemini, ":countTokens") => Errand::Free,
            _ if self.calls.iter().any(|call| call == rest) => Errand::Free,
            _ => Errand::Other,
        };
        // Nothing that the client wrote may become part of the host's name.
        let slash = if rest.starts_with('/') || !matches!(errand, Errand::Other) { "" } else { "/" };
        (format!("{}{slash}{rest}{query}", self.base_url), errand)
    }

    /// Returns the credential that is now in the headers, and what scrubs it.
    pub(crate) async fn sign(
        &self,
        gate: &Gate,
        headers: &mut HeaderMap,
    ) -> Result<(Option<SecretString>, Arc<Scrubber>)> {
        CREDENTIAL_HEADERS.iter().for_each(|name| drop(headers.remove(*name)));
        let (secret, scrubber) = match &self.credential {
            Credential::Keys(keys) => {
                let keys = locked(keys);
                (keys.current().map(|key| key.secret.clone()), keys.scrubber.clone())
            }
            Credential::Login(subscription) => {
                let token = gate.subscription_token(&self.name, subscription).await?;
                headers.extend(subscription.headers()?);
                (Some(token), gate.keyring().scrubber())
            }
        };
        if let Some(secret) = &secret {
            let value = HeaderValue::try_from(format!("{}{}", self.header.1, secret.expose_secret()));
            let mut value = value.ok().context("the key cannot be sent in a header")?;
            value.set_sensitive(true);
            headers.insert(HeaderName::from_static(self.header.0), value);
        }
        Ok((secret, scrubber))
    }

    /// Returns how long it is until some key may be used again.
    pub(crate) fn rest(&self, wait: Duration) -> Duration {
        match &self.credential {
            Credential::Keys(keys) => locked(keys).rotate(wait),
            Credential::Login(_) => wait,
        }
    }

    /// Returns whether another credential is worth a try.
    pub(crate) fn give_up(&self, gate: &Gate, rejected: SecretString) -> bool {
        match &self.credential {
            Credential::Keys(keys) => locked(keys).discard().is_some(),
            Credential::Login(_) => gate.keyring().reject(rejected),
        }
    }
}

fn locked(keys: &Mutex<Keys>) -> MutexGuard<'_, Keys> {
    keys.lock().unwrap_or_else(PoisonError::into_inner)
}
