//! What a request cost.

use genai_prices::{Calculator, PriceRequest, UsageKey};
use serde::{Deserialize, Deserializer, de};
use wire::conversation::Usage;

use super::settings::Target;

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

/// The table takes tens of milliseconds to decode, so that happens while the model thinks.
pub(super) fn warm_up(target: &Target) {
    if uses_table(target) {
        std::thread::spawn(Calculator::bundled);
    }
}

/// The user's own price counts first, then what the provider said that it charged, then the table.
pub(super) fn cost(target: &Target, usage: &Usage, charged: Option<f64>) -> Option<f64> {
    if let Some(Price { input, output, cache_read, cache_write }) = target.settings.price {
        let parts = [
            (usage.input, input),
            (usage.cache_read, cache_read.unwrap_or(input)),
            (usage.cache_write, cache_write.unwrap_or(input)),
            (usage.output, output),
        ];
        return Some(parts.iter().map(|(tokens, Dollars(price))| *tokens as f64 * price).sum::<f64>() / 1e6);
    }
    let free = target.preset.is_some_and(|preset| preset.is_local).then_some(0.0);
    charged.filter(|charged| *charged >= 0.0).or(free).or_else(|| listed(target, usage))
}

fn uses_table(target: &Target) -> bool {
    // Behind a provider of the user's own, only the makers' names can be recognised.
    let is_known_family =
        ["claude", "gpt-", "gemini", "grok", "deepseek"].iter().any(|family| target.model.contains(family));
    target.settings.price.is_none()
        && target.preset.map_or(is_known_family, |preset| preset.priced_as.is_some())
}

fn listed(target: &Target, usage: &Usage) -> Option<f64> {
    let counts = [
        (UsageKey::INPUT_TOKENS, usage.prompt()),
        (UsageKey::CACHE_READ_TOKENS, usage.cache_read),
        (UsageKey::CACHE_WRITE_TOKENS, usage.cache_write),
        (UsageKey::OUTPUT_TOKENS, usage.output),
    ];
    let usage = genai_prices::Usage::from(counts.map(|(key, tokens)| (key, tokens as f64)));
    let calculator = uses_table(target).then(Calculator::bundled)?;
    let anywhere = || PriceRequest::new(&target.model, &usage);
    let here = target.preset.and_then(|preset| Some(anywhere().with_provider_id(preset.priced_as?)));
    here.into_iter()
        .chain([anywhere()])
        .find_map(|request| Some(calculator.calculate(&request).ok()?.total_price))
}

#[cfg(test)]
mod tests {
    use super::super::presets::PRESETS;
    use super::*;

    #[test]
    fn every_default_model_has_a_price_so_that_the_default_budget_binds() {
        for preset in PRESETS {
            let (Some(model), Some(provider)) = (preset.default_model, preset.priced_as) else { continue };
            let usage = genai_prices::Usage::from([(UsageKey::INPUT_TOKENS, 1000.0)]);
            let price = genai_prices::calculate(&PriceRequest::new(model, &usage).with_provider_id(provider));
            assert!(price.is_ok_and(|price| price.total_price > 0.0), "{provider}/{model}");
        }
    }
}
