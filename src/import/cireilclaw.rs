//! CireilClaw: each of its agents becomes a resident.

mod conditions;
mod discord;
mod engine;
mod routines;

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use self::conditions::Conditions;
use super::agent;
use super::document::{Document, Field, Format, broken, read_text};
use super::folder::{Content, Folder, entries, find, name_of};
use super::plan::{Action, Plan, numbered, plain_name};
use crate::mount::NamedMount;
use crate::resident::{FOLDERS, SETTINGS_FILE};

const SETTINGS: [&str; 7] = [
    "engine.toml",
    "tools.toml",
    "sandbox.toml",
    "heartbeat.toml",
    "cron.toml",
    "conditions.toml",
    "channels",
];
/// Each of our tools, and those of which it does the work.
const TOOLS: [(&str, &[&str]); 12] = [
    ("read", &["read"]),
    ("write", &["write"]),
    ("edit", &["edit", "str-replace"]),
    ("open", &["open-file"]),
    ("skill", &["read-skill"]),
    ("send", &["respond"]),
    ("react", &["react"]),
    ("sessions", &["read-session", "query-sessions"]),
    ("schedule", &["schedule"]),
    ("web_fetch", &[]),
    ("http_request", &[]),
    ("subagent", &[]),
];
/// Their work is part of one of those, or needs no tool here.
const ABSORBED_TOOLS: [&str; 8] = [
    "close-file",
    "download-attachments",
    "list-dir",
    "list-sessions",
    "no-response",
    "read-history",
    "read-sections",
    "session-info",
];

pub fn recognises(folder: &Path) -> bool {
    is_agent(folder)
        || entries(&find(folder, "agents")).unwrap_or_default().iter().any(|agent| is_agent(agent))
}

fn is_agent(folder: &Path) -> bool {
    let config = find(folder, "config");
    find(folder, "core.md").exists() && !folder.join(SETTINGS_FILE).exists()
        || SETTINGS.iter().any(|name| find(&config, name).exists())
}

pub fn read(plan: &mut Plan<'_>, folder: &Path) -> Result<()> {
    let is_root = find(folder, "agents").is_dir()
        || !FOLDERS.iter().chain(&["core.md"]).any(|name| find(folder, name).exists());
    let root = if is_root {
        Some(folder)
    } else {
        folder.parent().filter(|parent| parent.ends_with("agents")).and_then(Path::parent)
    };
    let shared = find(root.unwrap_or(folder), "config");
    let system = Document::open(&shared, "system.toml", Format::Toml)?;
    let zone = system.get("timezone").text()?;
    system.get("timezone").blame(agent::check(&json!({ "timezone": zone })))?;
    let has_own_engine = !is_root && find(&find(folder, "config"), "engine.toml").exists();
    let usual = if has_own_engine { engine::Choice::default() } else { engine::read(plan, &shared)? };
    if !is_root {
        return read_agent(plan, folder, &usual, zone.as_deref());
    }
    plan.set(&["model"], &usual.model)?;
    for agent in plan.folders_in(&find(folder, "agents"))? {
        read_agent(plan, &agent, &usual, zone.as_deref())?;
    }
    plan.omit_unread(&system);
    omit_other_settings(plan, &shared, &["engine.toml", "system.toml"])?;
    plan.omit_others(folder, |name| ["agents", "config"].contains(&name))
}

fn omit_other_settings(plan: &mut Plan<'_>, config: &Path, used: &[&str]) -> Result<()> {
    let names = ["plugins.toml", "plugins"];
    let plugins: Vec<_> = names.iter().map(|name| find(config, name)).filter(|path| path.exists()).collect();
    plan.omit_files(&plugins, "its plugins are not MCP servers, as steading's are");
    plan.omit_others(config, |name| used.contains(&name) || names.contains(&name))
}

fn read_agent(plan: &mut Plan<'_>, source: &Path, usual: &engine::Choice, zone: Option<&str>) -> Result<()> {
    let Some(mut folder) = agent::begin(plan, &name_of(source)) else { return Ok(()) };
    let (name, config) = (name_of(&folder.target), find(source, "config"));
    let open = |file| Document::open(&config, file, Format::Toml);
    let (tools, sandbox, rules) = (open("tools.toml")?, open("sandbox.toml")?, open("conditions.toml")?);
    let (cron, heartbeat) = (open("cron.toml")?, open("heartbeat.toml")?);
    let choice = if find(&config, "engine.toml").exists() { &engine::read(plan, &config)? } else { usual };
    if choice.model.is_none() {
        plan.omit("model", &name, "it has none that can come along, and takes your config's");
    }
    let discord = discord::read(plan, &name, &find(&config, "channels"))?;
    let clock =
        routines::Clock { agent: &name, has_discord: discord.is_some(), has_own_zone: zone.is_some() };
    let jobs = clock.jobs(plan, &cron.get("jobs"))?;
    let isolated = jobs.iter().flatten().filter(|job| job["session"] == "own");
    let isolated: Vec<_> = isolated.filter_map(|job| job["id"].as_str()).collect();
    let conditions = Conditions::read(&rules, discord.as_ref(), &isolated)?;

    plan.gather(&mut folder, &find(source, "core.md"), "core.md")?;
    for part in FOLDERS {
        plan.gather(&mut folder, &find(source, part), part)?;
    }
    let shelf = find(source, "skills");
    let skills = plan.folders_in(&shelf)?;
    plan.check_skills(&shelf, &skills);
    let blocks = convert_blocks(&mut folder)?;
    conditions.move_workspace_files(plan, &name, &mut folder);

    let (tools_here, executables) = self::tools(plan, &name, &tools, &sandbox)?;
    let mounts = mounts(plan, &name, &sandbox.get("mounts"), &conditions)?;
    let settings = json!({
        "model": choice.model,
        "timezone": zone,
        "executables": executables,
        "tools": tools_here,
        "agent": { "failures_before_withdrawal": choice.failures },
        // A VM shares no folder with the host.
        "sandbox": mounts.as_ref().map(|mounts| json!({ "backend": "bwrap", "mounts": mounts })),
        "discord": discord.as_ref().map(|discord| &discord.settings),
        "heartbeat": clock.heartbeat(plan, &heartbeat.root())?,
        "cron": jobs,
        "visibility": conditions.visibility(plan, &name, &blocks, mounts.as_deref()),
    });
    agent::finish(plan, folder, settings)?;
    for document in [&tools, &sandbox, &rules, &cron, &heartbeat] {
        plan.omit_unread(document);
    }
    omit_other_settings(plan, &config, &SETTINGS)?;
    plan.omit_others(source, |name| FOLDERS.contains(&name) || ["core.md", "config"].contains(&name))
}

/// Makes each block's front matter its first line, and puts the conditional ones among the others. Returns the
/// name that each of those had, and its path now.
fn convert_blocks(folder: &mut Folder) -> Result<Vec<(String, String)>> {
    let is_block = |path: &PathBuf| {
        path.starts_with("blocks") && path.extension().is_some_and(|end| end.eq_ignore_ascii_case("md"))
    };
    let mut blocks: Vec<_> = folder.files.keys().filter(|path| is_block(path)).cloned().collect();
    blocks.sort_by_key(|path| path.iter().count());
    let mut conditional = Vec::new();
    for mut path in blocks {
        let Some(Content::Copy(file)) = folder.files.get(&path) else { continue };
        let text = block_text(file)?;
        if path.parent().is_some_and(|parent| parent.as_os_str().eq_ignore_ascii_case("blocks/conditional")) {
            folder.files.remove(&path);
            let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let place = |name: &str| format!("blocks/{name}.md");
            let is_free = |name: &str| {
                !folder.files.keys().any(|taken| taken.as_os_str().eq_ignore_ascii_case(place(name)))
            };
            let place = place(&numbered(&plain_name(&name), is_free));
            path = place.clone().into();
            conditional.push((name, place));
        }
        folder.files.insert(path, Content::Text(text));
    }
    Ok(conditional)
}

fn block_text(file: &Path) -> Result<String> {
    let text = read_text(file)?;
    let Some(rest) = text.trim_start().strip_prefix("+++") else { return Ok(text) };
    // So that a line's number is the file's.
    let lead = &text[..text.len() - text.trim_start().len()];
    let unclosed = || broken(file, lead.matches('\n').count() + 1, "no second `+++` ends this front matter");
    let (head, body) = rest.split_once("+++").ok_or_else(unclosed)?;
    let description = Document::parse(file.to_owned(), &format!("{lead}{head}"), Format::Toml)?
        .get("description")
        .text()?;
    Ok(format!("{}{}\n", description.map(|text| format!("> {text}\n\n")).unwrap_or_default(), body.trim()))
}

/// Also returns the programs that the shell may start.
fn tools(
    plan: &mut Plan<'_>,
    agent: &str,
    tools: &Document,
    sandbox: &Document,
) -> Result<(Value, Option<Vec<String>>)> {
    let exec = tools.get("exec");
    let shell = if exec.is_table() { exec.get("enabled") } else { exec.clone() }.flag(false)?;
    let mut switches = json!({ "shell": shell, "web_search": false });
    for (ours, theirs) in TOOLS {
        switches[ours] = json!(
            theirs
                .iter()
                .try_fold(false, |is_on, tool| tools.get(tool).flag(false).map(|flag| is_on || flag))?
        );
    }
    ABSORBED_TOOLS.iter().for_each(|tool| tools.get(tool).dismiss());

    let mut programs = sandbox.get("bwrap.binaries").texts()?;
    if exec.is_table() {
        // Where older versions have them.
        programs.extend(exec.get("binaries").texts()?);
    }
    let is_incus = sandbox.get("backend").choice(&["bwrap", "incus"])? == "incus";
    if is_incus {
        plan.omit("sandbox", agent, "steading has no Incus back end, so it gets your usual sandbox");
    }
    if shell {
        plan.narrow("network", agent, "its commands now need your yes for each host");
    }
    Ok((switches, (shell && !is_incus).then_some(programs)))
}

/// Each keeps the path that it had inside.
fn mounts(
    plan: &mut Plan<'_>,
    agent: &str,
    mounts: &Field<'_>,
    conditions: &Conditions,
) -> Result<Option<Vec<String>>> {
    let mut kept = Vec::new();
    for mount in mounts.list()? {
        let (source, target) = (mount.get("source").needed_text()?, mount.get("target").needed_text()?);
        if target.contains("..") {
            return Err(mount.get("target").error("must stay below /workspace"));
        } else if !source.starts_with(['/', '~']) {
            return Err(mount.get("source").error("must start with / or ~/"));
        }
        let target = target.trim_prefix("/workspace/").trim_matches('/');
        let text = format!("{source}:/workspace/{target}:{}", mount.get("mode").choice(&["ro", "rw"])?);
        let usable = text.parse::<NamedMount>().ok().filter(|mount| mount.source == Path::new(&source));
        let flaw = match usable.map(|mount| mount.resolve(&plan.source, &plan.source)) {
            None => "a mount's path cannot hold a colon",
            Some(Err(_)) => "it is not on this machine",
            Some(Ok(_)) if !conditions.owner_sees_all_of(target) => {
                "conditions.toml keeps it from the owner's chats"
            }
            Some(Ok(_)) => {
                plan.say(Action::Create, "mount", &text, format!("for {agent}, in its owner's chats"));
                kept.push(text);
                continue;
            }
        };
        plan.omit("mount", &source, flaw);
    }
    Ok(Some(kept).filter(|kept| !kept.is_empty()))
}
