//! CireilClaw's `engine.toml`.

use std::path::Path;

use anyhow::Result;
use broker::model::Api;

use crate::import::document::{Document, Field, Format};
use crate::import::models::Provider;
use crate::import::plan::Plan;

const NO_KEY: &str = "not-needed";

/// The default model.
#[derive(Default)]
pub struct Choice {
    pub model: Option<String>,
    /// Of one tool, before it is withdrawn.
    pub failures: Option<u32>,
}

pub fn read(plan: &mut Plan<'_>, config: &Path) -> Result<Choice> {
    let engine = Document::open(config, "engine.toml", Format::Toml)?;
    let (mut providers, mut chosen) = (engine.root().entries()?, None);
    // That table chooses models for single guilds.
    providers.retain(|(name, table)| *name != "channel" || table.get("apiBase").is_given());
    for (name, provider) in &providers {
        let (choice, mark) = (read_provider(plan, name, provider)?, provider.get("isGlobalDefault"));
        if (mark.flag(false)? || providers.len() == 1) && chosen.replace(choice).is_some() {
            return Err(mark.error("is true for a second provider"));
        }
    }
    if chosen.is_none() && !providers.is_empty() {
        return Err(engine.root().error("has no provider with `isGlobalDefault = true`"));
    }
    plan.omit_unread(&engine);
    Ok(chosen.unwrap_or_default())
}

fn read_provider(plan: &mut Plan<'_>, name: &str, provider: &Field<'_>) -> Result<Choice> {
    let api =
        match provider.get("kind").choice(&["openai", "anthropic", "anthropic-oauth", "openai-codex"])? {
            "openai" => Api::Openai,
            "anthropic" => Api::Anthropic,
            kind => {
                provider.dismiss();
                plan.omit(
                    "provider",
                    name,
                    format!(
                        "{kind} is a subscription's login; name another `model` for the agents that used it"
                    ),
                );
                return Ok(Choice::default());
            }
        };
    let url = provider.get("apiBase").url()?.ok_or_else(|| provider.get("apiBase").error("is missing"))?;
    let mut keys = Vec::new();
    for (place, key) in provider.get("apiKey").list()?.iter().enumerate() {
        if key.text()?.is_some_and(|text| text != NO_KEY) {
            let number = if place == 0 { String::new() } else { (place + 1).to_string() };
            keys.extend(plan.key(
                key,
                &format!("{name}-key{number}"),
                "a provider's key, which no sandbox gets",
            )?);
        }
    }
    let name = Provider { name, api, url, keys }.add_to(plan, &provider.origin())?;
    let usual = provider.get("defaultModel").needed_text()?;
    let mut failures = None;
    for (model, settings) in provider.get("models").entries()? {
        let full = format!("{name}/{model}");
        plan.set(&["models", &full, "context_window"], settings.get("contextWindow").count()?)?;
        let effort = match settings
            .get("reasoning")
            .choice(&["true", "false", "none", "minimal", "low", "medium", "high", "xhigh"])?
        {
            "true" | "false" => None,
            "none" => Some("off"),
            "minimal" => Some("low"),
            "xhigh" => Some("high"),
            effort => Some(effort),
        };
        plan.set(&["models", &full, "reasoning"], effort)?;
        if model == usual {
            failures = settings.get("toolFailThreshold").count()?;
        }
    }
    Ok(Choice { model: Some(format!("{name}/{usual}")), failures })
}
