//! The providers that need no entry in the config file.

use super::settings::Api;

pub(super) struct Preset {
    pub(super) name: &'static str,
    pub(super) api: Api,
    /// `{NAME}` stands for that variable.
    pub(super) base_url: &'static str,
    /// The provider's usual variable for another address, and what its value leaves out.
    pub(super) other_url: Option<(&'static str, &'static str)>,
    /// The first that is set counts.
    pub(super) key_variables: &'static [&'static str],
    /// For when its key is set and no model is named.
    pub(super) default_model: Option<&'static str>,
    /// Its name in the table of prices.
    pub(super) priced_as: Option<&'static str>,
    /// It runs on the user's own machine, where a key is optional and a request costs nothing.
    pub(super) is_local: bool,
}

const fn service(
    name: &'static str,
    api: Api,
    base_url: &'static str,
    key_variables: &'static [&'static str],
) -> Preset {
    Preset {
        name,
        api,
        base_url,
        other_url: None,
        key_variables,
        default_model: None,
        priced_as: Some(name),
        is_local: false,
    }
}

const fn local(name: &'static str, base_url: &'static str, key_variables: &'static [&'static str]) -> Preset {
    Preset { priced_as: None, is_local: true, ..service(name, Api::Openai, base_url, key_variables) }
}

const BEDROCK_KEY: &[&str] = &["AWS_BEARER_TOKEN_BEDROCK"];

/// In the order in which a default model is looked for.
pub(super) const PRESETS: &[Preset] = &[
    Preset {
        other_url: Some(("ANTHROPIC_BASE_URL", "/v1")),
        default_model: Some("claude-sonnet-5-5"),
        ..service("anthropic", Api::Anthropic, "https://api.anthropic.com/v1", &["ANTHROPIC_API_KEY"])
    },
    Preset {
        other_url: Some(("OPENAI_BASE_URL", "")),
        default_model: Some("gpt-6.1-sol"),
        ..service("openai", Api::OpenaiResponses, "https://api.openai.com/v1", &["OPENAI_API_KEY"])
    },
    Preset {
        other_url: Some(("GOOGLE_GEMINI_BASE_URL", "/v1beta")),
        default_model: Some("gemini-3.8-flash"),
        priced_as: Some("google"),
        ..service(
            "gemini",
            Api::Gemini,
            "https://generativelanguage.googleapis.com/v1beta",
            &["GEMINI_API_KEY", "GOOGLE_API_KEY"],
        )
    },
    Preset {
        default_model: Some("anthropic/claude-sonnet-5.5"),
        ..service("openrouter", Api::Openai, "https://openrouter.ai/api/v1", &["OPENROUTER_API_KEY"])
    },
    Preset {
        default_model: Some("deepseek-v4-pro"),
        ..service("deepseek", Api::Openai, "https://api.deepseek.com/v1", &["DEEPSEEK_API_KEY"])
    },
    Preset {
        default_model: Some("openai/gpt-oss-120b"),
        ..service("groq", Api::Openai, "https://api.groq.com/openai/v1", &["GROQ_API_KEY"])
    },
    Preset {
        priced_as: Some("x-ai"),
        ..service("xai", Api::Openai, "https://api.x.ai/v1", &["XAI_API_KEY"])
    },
    service("azure", Api::OpenaiResponses, "{AZURE_OPENAI_ENDPOINT}/openai/v1", &["AZURE_OPENAI_API_KEY"]),
    Preset {
        priced_as: Some("aws"),
        ..service(
            "bedrock",
            Api::Anthropic,
            "https://bedrock-mantle.{AWS_REGION}.api.aws/anthropic/v1",
            BEDROCK_KEY,
        )
    },
    Preset {
        priced_as: Some("aws"),
        ..service(
            "bedrock-openai",
            Api::OpenaiResponses,
            "https://bedrock-mantle.{AWS_REGION}.api.aws/openai/v1",
            BEDROCK_KEY,
        )
    },
    Preset {
        priced_as: Some("google"),
        ..service(
            "vertex",
            Api::Gemini,
            "https://aiplatform.googleapis.com/v1/publishers/google",
            &["GOOGLE_CLOUD_API_KEY", "GOOGLE_API_KEY"],
        )
    },
    local("ollama", "http://127.0.0.1:11434/v1", &[]),
    local("llama.cpp", "http://127.0.0.1:8080/v1", &["LLAMA_API_KEY"]),
    local("lmstudio", "http://127.0.0.1:1234/v1", &["LM_API_TOKEN"]),
    local("vllm", "http://127.0.0.1:8000/v1", &["VLLM_API_KEY"]),
];

/// Spelling does not matter: `llamacpp`, `llama-cpp` and `LM-Studio` all count.
pub(super) fn find(name: &str) -> Option<&'static Preset> {
    let letters = |name: &str| name.to_lowercase().replace(['.', '-', '_'], "");
    let name = if name == "google" { "gemini" } else { name };
    PRESETS.iter().find(|preset| letters(preset.name) == letters(name))
}

/// A built-in provider's API, and its address unless that depends on a variable.
pub fn built_in_provider(name: &str) -> Option<(Api, Option<&'static str>)> {
    find(name).map(|preset| (preset.api, Some(preset.base_url).filter(|url| !url.contains('{'))))
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

impl Preset {
    pub(super) fn key_variable(&self) -> Option<&'static str> {
        self.key_variables.iter().copied().find(|name| variable(name).is_some())
    }

    pub(super) fn moved_url(&self) -> Option<String> {
        let (name, version) = self.other_url?;
        let url = variable(name)?;
        let url = url.trim_end_matches('/');
        Some(format!("{}{version}", url.strip_suffix(version).unwrap_or(url)))
    }

    /// Fails with the name of a variable that is needed and not set.
    pub(super) fn usual_url(&self) -> Result<String, &'static str> {
        let Some((before, (name, after))) =
            self.base_url.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
        else {
            return Ok(self.base_url.to_owned());
        };
        let value = variable(name).ok_or(name)?;
        Ok(format!("{before}{}{after}", value.trim_end_matches('/').trim_end_matches(after)))
    }
}
