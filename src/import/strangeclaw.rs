//! strangeClaw: one agent, whose settings become those of `run` and `chat`, and a resident for its Telegram bot.

mod credentials;

use std::path::Path;

use anyhow::Result;
use broker::model::{Api, built_in_provider};
use serde_json::{Value, json};

use self::credentials::Granted;
use super::agent;
use super::document::{Document, Field, Format};
use super::folder::{Content, find, name_of};
use super::models::Provider;
use super::plan::{Action, Plan};

const CONFIG: &str = "config.yaml";
const SECRETS: &str = "secrets.yaml";
const AGENT: &str = "strangeclaw";
const SEARCH_CREDENTIAL: &str = "_web_search";

pub fn recognises(folder: &Path) -> bool {
    [CONFIG, SECRETS].iter().any(|name| find(folder, name).exists())
}

pub fn read(plan: &mut Plan<'_>, folder: &Path) -> Result<()> {
    let mut config = Document::open(folder, CONFIG, Format::Yaml)?;
    config.has_variables = true;
    let secrets = Document::open(folder, SECRETS, Format::Yaml)?;
    let granted = credentials::read(plan, &secrets.get("credentials"))?;
    if config.file.exists() {
        let settings = settings(plan, &config, &secrets)?;
        share(plan, &settings)?;
        telegram(plan, &config, settings, &granted)?;
    }
    let shelf = skills(plan, folder, &config.get("skills.directory"))?;
    plan.omit_unread(&config);
    plan.omit_unread(&secrets);
    plan.omit_others(folder, |name| [CONFIG, SECRETS, &shelf].contains(&name))
}

/// In the shape that both config.toml and agent.toml have.
fn settings(plan: &mut Plan<'_>, config: &Document, secrets: &Document) -> Result<Value> {
    let model = model(plan, &config.get("llm"))?;
    let is_on = |tool: &str| config.get("tools").get(tool).flag(true);
    let (shell, web_fetch, http_request) = (is_on("shell")?, is_on("web_fetch")?, is_on("http_request")?);
    let web_search = is_on("web_search")?;
    if web_search {
        search(plan, config, secrets)?;
    }
    let subagent =
        config.get("tools.spawn_subagent").flag(false)? & config.get("subagents.enabled").flag(false)?;
    let is_public = config.get("broker.public_policy.enabled").flag(true)?;
    if shell || web_fetch || http_request && is_public {
        let remedy = "mode = \"read\" under [network] lets it read any without a question";
        plan.narrow(
            "network",
            "public hosts",
            format!("it could reach any, and now asks for each; {remedy}"),
        );
    }

    let mut sandbox = Value::Null;
    if config.get("mode").choice(&["yolo", "fire"])? == "fire" {
        let memory = config.get("firecracker.mem_mb").count()?.map(|size| format!("{size} MiB"));
        sandbox = json!({ "backend": plan.machine("fire"), "cpus": config.get("firecracker.vcpu").count()?, "memory": memory });
    } else {
        plan.narrow("sandbox", "yolo", "commands ran on the host, and now run in a sandbox");
    }
    let subagent_minutes =
        config.get("subagents.timeout_seconds").count()?.map(|seconds| seconds.div_ceil(60));
    let subagent_steps = config.get("subagents.max_iterations").count()?;
    Ok(json!({
        "model": model,
        "approval": config.get("approval_mode").choice(&["auto", "review"])?,
        "limits": { "steps": config.get("loop.max_iterations").count()? },
        // Its only way to a file was the shell.
        "tools": {
            "shell": shell, "read": shell, "write": shell, "edit": shell, "web_fetch": web_fetch,
            "web_search": web_search, "http_request": http_request, "subagent": subagent,
        },
        "agent": subagent.then(|| json!({ "subagent_steps": subagent_steps, "subagent_minutes": subagent_minutes })),
        "sandbox": sandbox,
    }))
}

/// Puts those in the config that differ from the defaults.
fn share(plan: &mut Plan<'_>, settings: &Value) -> Result<()> {
    for (key, value) in settings.as_object().into_iter().flatten() {
        match value {
            Value::Object(table) => table
                .iter()
                .filter(|(_, value)| **value != true)
                .try_for_each(|(inner, value)| plan.set(&[key, inner], value))?,
            _ if value == "auto" => {}
            _ => plan.set(&[key], value)?,
        }
    }
    Ok(())
}

/// Its names for models are LiteLLM's.
fn model(plan: &mut Plan<'_>, llm: &Field<'_>) -> Result<Option<String>> {
    let full = llm.get("model").needed_text()?;
    let maker = if full.starts_with("claude") { "anthropic" } else { "openai" };
    let (prefix, model) = full.split_once('/').unwrap_or((maker, &full));
    if model.is_empty() {
        return Err(llm.get("model").error("must be PROVIDER/MODEL"));
    }
    let prefix = prefix.to_lowercase();
    let name = prefix.trim_suffix("_chat").trim_prefix("hosted_");
    let given = llm.get("api_base").url()?.or(llm.get("provider_settings.api_base").url()?);
    let (api, url) = match (given, built_in_provider(name)) {
        (Some(url), built_in) => {
            let (url, api) = (url.trim_end_matches('/'), built_in.map(|(api, _)| api));
            match name {
                "anthropic" | "ollama" => {
                    (api.unwrap_or(Api::Openai), format!("{}/v1", url.trim_suffix("/v1")))
                }
                "azure" => (Api::Openai, format!("{}/openai/v1", url.trim_suffix("/openai/v1"))),
                _ => (api.filter(|api| *api == Api::Gemini).unwrap_or(Api::Openai), url.to_owned()),
            }
        }
        (None, Some((api, Some(url)))) => (api, url.to_owned()),
        (None, _) => {
            llm.dismiss();
            plan.omit(
                "model",
                &full,
                "the address of its provider is not known; describe that under [providers] in config.toml",
            );
            return Ok(None);
        }
    };
    let key =
        plan.key(&llm.get("api_key"), &format!("{name}-key"), "a provider's key, which no sandbox gets")?;
    // With neither, it is the built-in provider as it stands, with the key in its usual variable.
    let is_usual = key.is_none() && built_in_provider(name).is_some_and(|(_, usual)| usual == Some(&url));
    let provider = if is_usual {
        name.into()
    } else {
        Provider { name, api, url, keys: Vec::from_iter(key) }.add_to(plan, &llm.origin())?
    };
    let full = format!("{provider}/{model}");
    plan.set(&["models", &full, "max_output_tokens"], llm.get("max_tokens").count()?)?;
    let calls = llm.get("structured_output").choice(&["native", "prompt"])?;
    plan.set(&["models", &full, "tool_calls"], Some(calls).filter(|calls| *calls == "prompt"))?;
    Ok(Some(full))
}

fn search(plan: &mut Plan<'_>, config: &Document, secrets: &Document) -> Result<()> {
    let engine = config.get("web_search.format").choice(&["brave", "searxng"])?;
    let (url, credential) =
        (config.get("web_search.endpoint").url()?, secrets.get("credentials").get(SEARCH_CREDENTIAL));
    let token = credential.get("token");
    if plan.setting(&["search"])?.is_some() {
        plan.say(Action::Keep, "setting", "search", "you have a search engine");
        return Ok(());
    }
    // SearXNG's token is only there because strangeClaw insists on one.
    let api_key =
        if engine == "brave" { plan.key(&token, "search-key", "the search engine's key")? } else { None };
    if engine == "brave" && api_key.is_none() || engine == "searxng" && url.is_none() {
        plan.omit("setting", "web_search", "it has no key or address; [search] in config.toml sets it up");
    } else {
        plan.set(&["search"], json!({ "engine": engine, "url": url, "api_key": api_key }))?;
    }
    Ok(())
}

fn telegram(plan: &mut Plan<'_>, config: &Document, mut settings: Value, granted: &[Granted]) -> Result<()> {
    let (token, chats) = (config.get("telegram.token"), config.get("telegram.allowed_chat_ids").ids()?);
    let is_enabled = config
        .get("adapters.enabled")
        .texts_or(&["telegram"])?
        .iter()
        .any(|name| name.eq_ignore_ascii_case("telegram"));
    if !token.is_given() {
        return Ok(());
    } else if !is_enabled {
        plan.omit("channel", "telegram", "it is not among `adapters.enabled`, so its bot stays off");
        return Ok(());
    }
    let Some(mut folder) = agent::begin(plan, AGENT) else { return Ok(()) };
    let (people, groups): (Vec<_>, Vec<_>) = chats.iter().copied().partition(|id| *id > 0);
    let name = format!("{AGENT} on telegram");
    let token = plan.key(&token, &format!("{AGENT}-telegram"), "a bot's token, which no sandbox gets")?;
    let remedy = "put users' ids in `allow` under [telegram] in its agent.toml";
    if chats.is_empty() {
        plan.narrow("channel", &name, format!("anyone could use the bot, and now nobody can; {remedy}"));
    } else if !groups.is_empty() {
        plan.narrow("channel", &name, format!("anyone in the groups {groups:?} could use the bot; {remedy}"));
    }
    if people.len() > 1 {
        plan.narrow(
            "channel",
            &name,
            format!("only {}, as its owner, has the secrets and accepts plans", people[0]),
        );
    }
    plan.say(Action::Create, "channel", &name, format!("it hears the users {people:?}"));

    let granted = if settings["tools"]["http_request"] == true { granted } else { &[] };
    let mut core = include_str!("../resident/presets/assistant.md").replacen("NAME", AGENT, 1);
    core.extend(
        granted.iter().map(|secret| format!("\nFor {}, send the header `{}`.\n", secret.name, secret.header)),
    );
    folder.files.insert("core.md".into(), Content::Text(core));
    settings["secrets"] = granted.iter().map(|secret| secret.name.as_str()).collect();
    for tool in ["sessions", "schedule"] {
        settings["tools"][tool] = json!(false);
    }
    settings["heartbeat"] = json!({ "enabled": false });
    settings["telegram"] = json!({ "token": token, "allow": people });
    agent::finish(plan, folder, settings)
}

/// Returns the name of the entry in `folder` that holds them.
fn skills(plan: &mut Plan<'_>, folder: &Path, directory: &Field<'_>) -> Result<String> {
    let given = directory.text()?;
    let shelf = given.as_ref().map_or(find(folder, "skills"), |path| {
        broker::configured_path(path.as_ref(), folder).components().collect()
    });
    if let Some(given) = given.filter(|_| !shelf.is_dir()) {
        plan.omit(
            "skill",
            &given,
            format!("there is no folder {}; give `skills.directory` as a whole path", shelf.display()),
        );
    }
    let shelf = shelf.canonicalize().ok().filter(|_| !shelf.is_symlink()).unwrap_or(shelf);
    let mut skills = plan.folders_in(&shelf)?;
    skills.retain(|skill| find(skill, "SKILL.md").symlink_metadata().is_ok());
    plan.check_skills(&shelf, &skills);
    for skill in skills {
        let name = name_of(&skill);
        let Some(mut copy) = plan.new_folder("skill", plan.home.settings.join("skills").join(&name)) else {
            continue;
        };
        plan.gather(&mut copy, &skill, "")?;
        plan.say(Action::Create, "skill", &name, copy.target.display().to_string());
        plan.folders.push(copy);
    }
    Ok(name_of(&shelf).to_lowercase())
}
