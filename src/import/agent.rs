//! A resident agent's folder.

use anyhow::{Context, Result};
use broker::policy::Mode;
use serde_json::{Value, json};

use super::folder::{Content, Folder, name_of};
use super::plan::{Action, Plan, plain_name};
use super::toml_text;
use crate::network::DEFAULT_AGENT;
use crate::resident::{self, FOLDERS, SETTINGS_FILE, SETTINGS_HEAD};

/// `None` if there is one of that name.
pub fn begin(plan: &mut Plan<'_>, wanted: &str) -> Option<Folder> {
    let name = plain_name(wanted);
    let name = if name == DEFAULT_AGENT { format!("{name}-agent") } else { name };
    plan.new_folder("agent", plan.home.settings.join("agents").join(name))
}

/// By the service's own parser. It also takes a part of the settings.
pub fn check(settings: &Value) -> Result<()> {
    resident::check_text(&toml_text::render(settings)?)
}

pub fn finish(plan: &mut Plan<'_>, mut folder: Folder, mut settings: Value) -> Result<()> {
    let name = name_of(&folder.target);
    // It would inherit these from the config, which the user has loosened with other agents in mind.
    settings["plugins"] = json!([]);
    if !plan.config.network.allow.is_empty() {
        settings["network"]["allow"] = json!([]);
    }
    if !plan.config.network.private.is_empty() {
        settings["network"]["private"] = json!([]);
    }
    if settings["sandbox"]["mounts"].is_null() {
        settings["sandbox"]["mounts"] = json!([]);
    }
    if matches!(plan.config.network.mode, Mode::Read | Mode::Open) {
        settings["network"]["mode"] = json!("ask");
    }
    if !plan.config.sandbox.backend.isolates() && settings["sandbox"]["backend"].is_null() {
        settings["sandbox"]["backend"] = json!("bwrap");
    }
    check(&settings).with_context(|| format!("the agent {name} would not start, so nothing was imported"))?;

    let tools = settings["tools"].as_object().into_iter().flatten().filter(|(_, is_on)| **is_on == true);
    let tools: Vec<_> = tools.map(|(tool, _)| tool.as_str()).collect();
    let mut details = vec![folder.target.display().to_string()];
    details.extend(settings["model"].as_str().map(|model| format!("model {model}")));
    details.push(format!("tools: {}", if tools.is_empty() { "none".into() } else { tools.join(", ") }));
    let counts = FOLDERS.into_iter().map(|part| (part, folder.count(part))).filter(|(_, count)| *count > 0);
    details.extend(counts.map(|(part, count)| format!("{count} in {part}/")));
    plan.say(Action::Create, "agent", &name, details.join("; "));

    let text = format!("{SETTINGS_HEAD}\n{}", toml_text::render(&settings)?);
    folder.files.insert(SETTINGS_FILE.into(), Content::Text(text));
    for part in FOLDERS {
        folder.files.entry(part.into()).or_insert(Content::EmptyFolder);
    }
    plan.folders.push(folder);
    Ok(())
}
