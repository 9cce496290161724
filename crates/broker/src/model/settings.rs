//! The config file's providers and models, and how a model's name becomes somewhere to send a request.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::Path;

use anyhow::{Context, Result};
use diagnostic::{Advise, did_you_mean, problem};
use http::Uri;
use serde::Deserialize;

use super::keys::Keys;
use super::presets::{self, PRESETS, Preset};
use super::price::{Price, Pricing, Tariffs};
use crate::policy::place::Origin;
use crate::{Source, Sources};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    Openai,
    OpenaiResponses,
    Anthropic,
    Gemini,
}

impl Api {
    pub fn name(self) -> &'static str {
        match self {
            Self::Openai => "openai",
            Self::OpenaiResponses => "openai-responses",
            Self::Anthropic => "anthropic",
            Self::Gemini => "gemini",
        }
    }
}

/// An entry with a preset's name needs only the keys that differ.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProviderSettings {
    api: Option<Api>,
    base_url: Option<String>,
    api_key: Option<Sources>,
    /// How long a reply may fall silent before it is asked for again.
    stall_seconds: Option<NonZeroU32>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSettings {
    pub(super) context_window: Option<NonZeroU64>,
    pub(super) max_output_tokens: Option<NonZeroU64>,
    pub(super) price: Option<Price>,
    pub(super) reasoning: Option<Reasoning>,
    #[serde(default)]
    pub(super) tool_calls: ToolCalls,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ToolCalls {
    #[default]
    Native,
    Prompt,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Reasoning {
    #[serde(rename(serialize = "none"))]
    Off,
    Low,
    Medium,
    High,
}

impl Reasoning {
    /// For the APIs that take a number of tokens.
    pub(super) fn budget(self) -> u64 {
        match self {
            Self::Off => 0,
            Self::Low => 2048,
            Self::Medium => 8192,
            Self::High => 16_384,
        }
    }
}

pub struct Catalog<'a> {
    pub providers: &'a BTreeMap<String, ProviderSettings>,
    pub models: &'a BTreeMap<String, ModelSettings>,
    /// The config file's folder.
    pub base: &'a Path,
}

/// One model at one provider.
#[derive(Clone)]
pub(super) struct Target {
    /// `PROVIDER/MODEL`.
    pub(super) name: String,
    pub(super) provider: String,
    pub(super) model: String,
    pub(super) preset: Option<&'static Preset>,
    pub(super) api: Api,
    /// Without a closing slash or a query.
    pub(super) base_url: String,
    pub(super) query: Option<String>,
    pub(super) keys: Vec<Source>,
    pub(super) stall_seconds: Option<NonZeroU32>,
    pub(super) settings: ModelSettings,
}

impl Target {
    pub(super) fn pricing(&self) -> Pricing {
        Pricing { own: self.settings.price, preset: self.preset, model: self.model.clone() }
    }

    pub(super) fn read_keys(&self, base: &Path) -> Result<Keys> {
        Keys::read(&self.keys, base)
            .with_context(|| format!("could not get the key for {}", self.provider))
            .hint(format!(
                "provide it, or change `api_key` under [providers.{}] in config.toml",
                self.provider
            ))
    }

    pub(super) fn is_preset(&self, name: &str) -> bool {
        self.preset.is_some_and(|preset| preset.name == name)
    }
}

impl Catalog<'_> {
    pub fn tariffs(&self) -> Tariffs {
        let own = self.providers.iter().map(|(name, provider)| (provider.base_url.clone(), name.as_str()));
        let presets = PRESETS
            .iter()
            .map(|preset| (preset.moved_url().or_else(|| preset.usual_url().ok()), preset.name));
        let place = |(url, name): (Option<String>, &str)| {
            Some((Origin::of(&url?.trim().parse().ok()?).ok()?, name.to_owned()))
        };
        let prices = self.models.iter().filter_map(|(name, model)| Some((name.clone(), model.price?)));
        Tariffs { providers: own.chain(presets).filter_map(place).collect(), prices: prices.collect() }
    }

    pub(super) fn default_model(&self) -> Result<String> {
        let has_key =
            |preset: &&Preset| preset.key_variable().is_some() || self.providers.contains_key(preset.name);
        let mut usable = PRESETS.iter().filter(has_key);
        usable.find_map(|preset| Some(format!("{}/{}", preset.name, preset.default_model?))).ok_or_else(|| {
            problem(
                "no model is set up",
                format!(
                    "set ANTHROPIC_API_KEY, OPENAI_API_KEY, GEMINI_API_KEY or OPENROUTER_API_KEY; or name one with \
                     `--model PROVIDER/MODEL`, or as `model` in {}",
                    self.base.join("config.toml").display()
                ),
            )
        })
    }

    pub(super) fn target(&self, name: &str) -> Result<Target> {
        let Some((provider, model)) = name.split_once('/').filter(|(_, model)| !model.is_empty()) else {
            return Err(problem(
                format!("{name:?} is not a model's name"),
                "write PROVIDER/MODEL, as in ollama/qwen3",
            ));
        };
        let (configured, preset) = (self.providers.get(provider), presets::find(provider));
        if configured.is_none() && preset.is_none() {
            let known =
                self.providers.keys().map(String::as_str).chain(PRESETS.iter().map(|preset| preset.name));
            let guess = did_you_mean(provider, known);
            let hint = format!("{guess}a provider of your own needs [providers.{provider}] in config.toml");
            return Err(problem(format!("there is no provider named `{provider}`"), hint));
        }
        let own = configured.cloned().unwrap_or_default();
        let lacks = |key: &str, hint: &str| problem(format!("[providers.{provider}] has no `{key}`"), hint);

        let moved_url = own.base_url.clone().or_else(|| preset?.moved_url());
        let api = match (own.api, preset.map(|preset| preset.api), &moved_url) {
            (Some(api), ..) => api,
            // Servers that stand in for OpenAI all speak its older API.
            (None, Some(Api::OpenaiResponses), Some(url))
                if provider == "openai" && !url.contains(".openai.") =>
            {
                Api::Openai
            }
            (None, Some(api), _) => api,
            (None, None, _) => {
                return Err(lacks("api", "set it to openai, openai-responses, anthropic or gemini"));
            }
        };
        let url = match (moved_url, preset.map(Preset::usual_url)) {
            (Some(url), _) | (None, Some(Ok(url))) => url,
            (None, Some(Err(variable))) => {
                return Err(problem(
                    format!("the address of {provider} is not known"),
                    format!("set {variable}"),
                ));
            }
            (None, None) => {
                return Err(lacks(
                    "base_url",
                    "give the URL up to its version, as in http://127.0.0.1:8080/v1",
                ));
            }
        };
        let (base_url, query) = split_url(url.trim(), provider)?;

        // A preset's key is not sent to a server that the config file describes all by itself.
        let preset = preset.filter(|_| own.api.is_none() || own.base_url.is_none() || own.api_key.is_some());
        let keys = match (own.api_key, preset.and_then(Preset::key_variable), preset) {
            (Some(Sources(sources)), ..) => sources,
            (None, Some(variable), _) => vec![Source::Env(variable.into())],
            (None, None, Some(Preset { is_local: false, key_variables: [variable, ..], .. })) => {
                let hint =
                    format!("set {variable}, or give [providers.{provider}] an `api_key` in config.toml");
                return Err(problem(format!("there is no key for {provider}"), hint));
            }
            (None, None, _) => Vec::new(),
        };
        let settings = self.models.get(name).cloned().unwrap_or_default();
        let (name, provider, model) = (name.to_owned(), provider.to_owned(), model.to_owned());
        Ok(Target {
            name,
            provider,
            model,
            preset,
            api,
            base_url,
            query,
            keys,
            stall_seconds: own.stall_seconds,
            settings,
        })
    }
}

fn split_url(url: &str, provider: &str) -> Result<(String, Option<String>)> {
    let is_plain = |uri: &Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.authority().is_some_and(|host| !host.as_str().contains('@'))
    };
    if !url.parse().is_ok_and(|uri| is_plain(&uri)) {
        return Err(problem(
            format!("the base_url of {provider} is not a URL that can be used"),
            "it starts with http:// or https://, has no user or password, and ends with the version, such as /v1",
        ));
    }
    let (base, query) =
        url.split_once('?').map_or((url, None), |(base, query)| (base, Some(query.to_owned())));
    Ok((base.trim_end_matches('/').to_owned(), query))
}
