//! Turns the genai-prices database into a small static table. Decoding it at run time would take tens of
//! milliseconds, and more memory than all the rest of steading.

use std::error::Error;
use std::fmt::Write;
use std::time::{Duration, SystemTime};

use genai_prices::{Calculator, PriceRequest, Usage, UsageKey};

/// The makers come first: they price a model that is reached through a provider of the user's own.
const PROVIDERS: &[&str] =
    &["anthropic", "openai", "google", "x-ai", "deepseek", "groq", "azure", "aws", "openrouter"];
const LONGEST_PROMPT: u64 = 4_000_000;
const SAMPLE: f64 = 100.0;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let (mut table, mut names) = (String::new(), String::new());
    for provider in PROVIDERS {
        let listed =
            Calculator::bundled().find_provider(Some(provider), None)?.ok_or("a provider is not listed")?;
        for model in listed.models() {
            // Where the price depends on the hour, the dearest keeps a budget safe.
            let times = (0..8).map(|n| SystemTime::now() + Duration::from_secs(n * 3 * 3600));
            let probes = times.map(|time| Probe { provider, model: model.id(), time });
            let priced = probes.filter_map(|probe| Some((probe.rates(1000)?, probe)));
            let Some((usual, probe)) = priced.max_by(|a, b| a.0[3].total_cmp(&b.0[3])) else { continue };
            let long = probe.rates(LONGEST_PROMPT).unwrap_or(usual);
            let (mut short_up_to, mut long_from) = (1000, LONGEST_PROMPT);
            while long != usual && long_from - short_up_to > 1 {
                let middle = short_up_to.midpoint(long_from);
                *if probe.rates(middle) == Some(usual) { &mut short_up_to } else { &mut long_from } = middle;
            }
            let window = model.context_window().unwrap_or(0);
            let [provider, name] = [provider, model.id()].map(|name| {
                names += name;
                names.len() - name.len()..names.len()
            });
            writeln!(
                table,
                "Listing {{ provider: {provider:?}, model: {name:?}, window: {window}, usual: {usual:?}, long_from: {long_from}, long: {long:?} }},"
            )?;
        }
    }
    let table = format!("({names:?}, &[\n{table}])");
    Ok(std::fs::write(std::path::Path::new(&std::env::var("OUT_DIR")?).join("prices.rs"), table)?)
}

struct Probe<'a> {
    provider: &'a str,
    model: &'a str,
    time: SystemTime,
}

impl Probe<'_> {
    /// Dollars per million tokens of input, cache reads, cache writes and output, for a prompt of this size.
    fn rates(&self, prompt: u64) -> Option<[f64; 4]> {
        let price = |extra: UsageKey, tokens| {
            let usage = Usage::from([(UsageKey::INPUT_TOKENS, prompt as f64), (extra, tokens)]);
            let request = PriceRequest::new(self.model, &usage)
                .with_provider_id(self.provider)
                .with_timestamp(self.time);
            Some(genai_prices::calculate(&request).ok()?.total_price)
        };
        let plain = price(UsageKey::OUTPUT_TOKENS, 0.0)?;
        let change = |key| Some((price(key, SAMPLE)? - plain) / SAMPLE);
        let input = plain / prompt as f64;
        let rates = [
            input,
            input + change(UsageKey::CACHE_READ_TOKENS)?,
            input + change(UsageKey::CACHE_WRITE_TOKENS)?,
            change(UsageKey::OUTPUT_TOKENS)?,
        ];
        Some(rates.map(|rate| (rate * 1e12).round() / 1e6))
    }
}
