//! What a request cost.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Deserializer, de};
use wire::conversation::Usage;

use super::presets::Preset;
use crate::policy::place::Origin;

/// Dollars per million tokens. Cached tokens cost as much as other input unless said otherwise.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Price {
    input: Dollars,
    output: Dollars,
    cache_read: Option<Dollars>,
    cache_write: Option<Dollars>,
}

#[derive(Debug, Clone, Copy)]
struct Dollars(f64);

impl<'de> Deserialize<'de> for Dollars {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let amount =
            Some(f64::deserialize(deserializer)?).filter(|amount| amount.is_finite() && *amount >= 0.0);
        amount.map(Self).ok_or_else(|| de::Error::custom("a price is a number of dollars, zero or more"))
    }
}

/// Dollars per million tokens of input, cache reads, cache writes and output.
type Rates = [f64; 4];

/// Its names are places in one text: pointers would have to be relocated at every start.
struct Listing {
    provider: Range<usize>,
    model: Range<usize>,
    /// In tokens, or zero if it is not known.
    window: u64,
    usual: Rates,
    /// From a prompt of this many tokens on, the whole request costs more.
    long_from: u64,
    long: Rates,
}

/// From the genai-prices database, by Pydantic, under the MIT licence.
#[allow(clippy::approx_constant, reason = "a price can happen to look like one")]
const TABLE: (&str, &[Listing]) = include!(concat!(env!("OUT_DIR"), "/prices.rs"));

/// Endings that name another release of the same model, at the same price.
const RELEASE_WORDS: &[&str] = &["latest", "preview", "exp", "chat", "codex", "max", "v1:0"];

/// How one model at one provider is priced.
#[derive(Clone)]
pub(crate) struct Pricing {
    pub(super) own: Option<Price>,
    pub(super) preset: Option<&'static Preset>,
    pub(super) model: String,
}

impl Pricing {
    /// The user's own price counts first, then what the provider said that it charged, then the table.
    pub(crate) fn cost(&self, usage: &Usage, charged: Option<f64>) -> Option<f64> {
        if let Some(Price { input, output, cache_read, cache_write }) = self.own {
            let rates = [input, cache_read.unwrap_or(input), cache_write.unwrap_or(input), output];
            return Some(at_rates(usage, rates.map(|Dollars(rate)| rate)));
        }
        let free = self.preset.is_some_and(|preset| preset.is_local).then_some(0.0);
        let provider = self.preset.and_then(|preset| preset.priced_as);
        charged.filter(|charged| *charged >= 0.0).or(free).or_else(|| listed(provider, &self.model, usage))
    }
}

/// What it takes to price a request by where it goes.
#[derive(Default)]
pub struct Tariffs {
    /// Each provider's place and name. The user's own come first.
    pub(super) providers: Vec<(Origin, String)>,
    /// By `PROVIDER/MODEL`.
    pub(super) prices: BTreeMap<String, Price>,
}

impl Tariffs {
    /// At a provider, a request that hides its model's name is metered all the same.
    pub(super) fn pricing(&self, origin: &Origin, model: Option<String>) -> Option<Pricing> {
        let mut here =
            self.providers.iter().filter(|(place, _)| place == origin).map(|(_, name)| name).peekable();
        let preset = here.peek().and_then(|name| super::presets::find(name));
        let model = model.or(here.peek().map(|_| String::new()))?;
        let own = here.find_map(|provider| self.prices.get(&format!("{provider}/{model}"))).copied();
        Some(Pricing { own, preset, model })
    }

    pub(crate) fn at(&self, provider: &str, model: String) -> Pricing {
        let own = self.prices.get(&format!("{provider}/{model}")).copied();
        Pricing { own, preset: super::presets::find(provider), model }
    }
}

fn at_rates(usage: &Usage, rates: Rates) -> f64 {
    let tokens = [usage.input, usage.cache_read, usage.cache_write, usage.output];
    tokens.iter().zip(rates).map(|(tokens, rate)| *tokens as f64 * rate).sum::<f64>() / 1e6
}

fn listed(provider: Option<&str>, model: &str, usage: &Usage) -> Option<f64> {
    let listing = listing(provider, model)?;
    Some(at_rates(usage, if usage.prompt() >= listing.long_from { listing.long } else { listing.usual }))
}

pub(super) fn listed_window(provider: Option<&str>, model: &str) -> Option<u64> {
    listing(provider, model).map(|listing| listing.window).filter(|window| *window > 0)
}

fn listing(provider: Option<&str>, model: &str) -> Option<&'static Listing> {
    let model = model.to_lowercase();
    // Bedrock puts the maker, and perhaps a region, before the name.
    let bare =
        ["anthropic.", "openai."].iter().find_map(|maker| Some(model.split_once(maker)?.1)).unwrap_or(&model);
    let (names, listings) = TABLE;
    let name = |place: &Range<usize>| &names[place.clone()];
    let matching = listings
        .iter()
        .filter(|listing| [&model, bare].iter().any(|asked| is_release_of(asked, name(&listing.model))));
    matching.rev().max_by_key(|listing| (Some(name(&listing.provider)) == provider, listing.model.len()))
}

fn is_release_of(name: &str, listed: &str) -> bool {
    let listed = listed.strip_suffix("-latest").unwrap_or(listed);
    let Some((start, rest)) = name.split_at_checked(listed.len()) else { return false };
    let is_separator = |b| matches!(b, b'.' | b'-');
    // A single digit would be another version, not a date.
    let is_release = |word: &str| {
        RELEASE_WORDS.contains(&word) || word.len() > 1 && word.bytes().all(|b| b.is_ascii_digit())
    };
    start
        .bytes()
        .zip(listed.bytes())
        .all(|(a, b)| a == b.to_ascii_lowercase() || is_separator(a) && is_separator(b))
        && (rest.is_empty()
            || rest.strip_prefix(['-', '@']).is_some_and(|rest| rest.split('-').all(is_release)))
}

#[cfg(test)]
mod tests {
    use genai_prices::{PriceRequest, UsageKey};

    use super::super::presets::PRESETS;
    use super::*;

    fn usage(input: u64) -> Usage {
        Usage { input, cache_read: 20_000, cache_write: 3000, output: 500, reasoning: 0 }
    }

    #[test]
    fn the_table_agrees_with_the_database_that_it_came_from() {
        let models = [
            ("anthropic", "claude-sonnet-4-5-20250929"),
            ("anthropic", "claude-opus-5-5"),
            ("anthropic", "claude-3-5-haiku-20241022"),
            ("openai", "gpt-5-codex"),
            ("openai", "gpt-5-mini-2025-08-07"),
            ("openai", "gpt-5.4"),
            ("openai", "gpt-4o"),
            ("google", "gemini-2.5-pro"),
            ("google", "gemini-2.5-flash-lite"),
        ];
        for ((provider, model), input) in
            models.into_iter().flat_map(|model| [10, 177_000, 177_001, 900_000].map(|input| (model, input)))
        {
            let usage = usage(input);
            let counts = [
                (UsageKey::INPUT_TOKENS, usage.prompt()),
                (UsageKey::CACHE_READ_TOKENS, usage.cache_read),
                (UsageKey::CACHE_WRITE_TOKENS, usage.cache_write),
                (UsageKey::OUTPUT_TOKENS, usage.output),
            ];
            let counts = genai_prices::Usage::from(counts.map(|(key, tokens)| (key, tokens as f64)));
            let expected =
                genai_prices::calculate(&PriceRequest::new(model, &counts).with_provider_id(provider))
                    .unwrap();
            for provider in [Some(provider), None] {
                let ours = listed(provider, model, &usage).unwrap();
                assert!(
                    (ours - expected.total_price).abs() < 1e-7,
                    "{model} at {input}: {ours}, not {}",
                    expected.total_price
                );
            }
        }
    }

    #[test]
    fn an_unknown_model_or_version_is_unpriced_and_not_free() {
        for model in ["coder", "gpt-5.99", "claude-opus-5-9", "gpt-5-ultra"] {
            assert_eq!(listed(Some("openai"), model, &usage(1)), None, "{model}");
        }
    }

    #[test]
    fn every_default_model_has_a_price_so_that_the_default_budget_binds() {
        for (preset, model) in PRESETS.iter().filter_map(|preset| Some((preset, preset.default_model?))) {
            assert!(listed(preset.priced_as, model, &usage(1)).is_some_and(|cost| cost > 0.0), "{model}");
        }
    }
}
