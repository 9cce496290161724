//! Agent Foundry: each of its projects becomes a folder in which `steading up` makes the sandbox.

mod repositories;
mod watcher;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sandbox::secret_files::{Among, is_secret_file};
use serde_json::{Value, json};

use super::document::{Document, Format, broken, read_text};
use super::folder::{Content, Folder, entries, find, name_of};
use super::plan::{Action, Plan, plain_name};
use super::toml_text;
use crate::project_file::ProjectFile;

const CONFIG: &str = "config.conf";
const PACKAGES: &str = "packages.txt";
const REPOSITORIES: &str = "git-config.json";
const AGENTS: &str = "agents.json";
const WATCHER: &str = "gh-watcher.json";
const VENDOR_FOLDERS: [&str; 3] = [".claude", ".codex", ".gemini"];
/// A vendor's or Ralph's settings with one of these in them are taken to hold a login.
const LOGIN_WORDS: [&str; 7] = ["api_key", "apikey", "token\"", "token =", "token=", "secret\"", "bearer "];

pub fn recognises(folder: &Path) -> bool {
    is_project(folder)
        || find(folder, CONFIG).exists()
        || entries(&find(folder, "projects")).unwrap_or_default().iter().any(|project| is_project(project))
}

fn is_project(folder: &Path) -> bool {
    [REPOSITORIES, AGENTS, WATCHER].iter().any(|name| find(folder, name).exists())
}

pub fn read(plan: &mut Plan<'_>, folder: &Path) -> Result<()> {
    let is_alone = is_project(folder);
    let around =
        folder.parent().filter(|parent| is_alone && parent.ends_with("projects")).and_then(Path::parent);
    let root = around.unwrap_or(folder);
    let config = Document::open(root, CONFIG, Format::Shell)?;
    let size = |key, unit| anyhow::Ok(config.get(key).count()?.map(|size| format!("{size} {unit}")));
    let cpus = config.get("DEFAULT_CPUS");
    let mut sandbox = json!({
        "cpus": if cpus.text()?.is_some_and(|text| text == "null") { None } else { cpus.count()? },
        "memory": size("DEFAULT_MEMORY", "MiB")?,
        "disk": size("DEFAULT_DISK", "GiB")?,
        "packages": packages(&find(root, PACKAGES))?,
    });
    let projects =
        if is_alone { vec![folder.to_owned()] } else { plan.folders_in(&find(folder, "projects"))? };
    if projects.is_empty() {
        sandbox
            .as_object()
            .into_iter()
            .flatten()
            .try_for_each(|(key, value)| plan.set(&["sandbox", key], value))?;
    } else {
        sandbox["backend"] = json!(plan.machine("each project"));
    }
    let mut watch = watcher::Watch::default();
    for project in projects {
        read_project(plan, &project, &sandbox, &mut watch)?;
    }
    watch.add_to(plan)?;
    plan.omit_unread(&config);
    if is_alone {
        Ok(())
    } else {
        plan.omit_others(folder, |name| [CONFIG, PACKAGES, "projects"].contains(&name))
    }
}

fn packages(file: &Path) -> Result<Option<Vec<String>>> {
    let text = file.exists().then(|| read_text(file)).transpose()?.unwrap_or_default();
    let mut packages = Vec::new();
    for (index, line) in text.lines().enumerate() {
        for name in line.split('#').next().unwrap_or_default().split_whitespace() {
            let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "+-._:=~@/".contains(c));
            anyhow::ensure!(is_plain, broken(file, index + 1, "that is not the name of a package"));
            packages.push(name.to_owned());
        }
    }
    Ok(Some(packages).filter(|packages| !packages.is_empty()))
}

fn read_project(
    plan: &mut Plan<'_>,
    source: &Path,
    sandbox: &Value,
    watch: &mut watcher::Watch,
) -> Result<()> {
    let name = plain_name(&name_of(source));
    let open = |file| Document::open(source, file, Format::Json);
    let (git, agents, watcher) = (open(REPOSITORIES)?, open(AGENTS)?, open(WATCHER)?);
    let mut vendors = Vec::new();
    for agent in agents.get("agents").texts()? {
        match vendor_of(&agent) {
            Some(vendor) => vendors.push(vendor),
            None => {
                plan.omit("agent", &agent, "steading does not drive it, though `steading exec` can run it")
            }
        }
    }
    let mut secret_files =
        Vec::from_iter(watch.read(plan, &name, source, &watcher, vendors.first().copied())?);
    let Some(mut folder) = plan.new_folder("project", plan.home.data.join("projects").join(&name)) else {
        return Ok(());
    };
    git.get("name").dismiss();
    let clones = repositories::read(plan, &name, source, &git.get("repositories"))?;
    secret_files.extend(clones.key_files);
    let context = gather(plan, source, &mut folder, &secret_files)?;

    let listed = |items: &[_]| (!items.is_empty()).then(|| Value::from(items));
    let settings = json!({ "context": listed(&context), "secrets": listed(&clones.secrets), "sandbox": sandbox, "repositories": listed(&clones.repositories) });
    let text = toml_text::render(&settings)?;
    let file = ProjectFile::parse(&text, &folder.target)
        .with_context(|| format!("{} cannot be used", git.file.display()))?;
    let mut details = vec![format!("{}, trusted", folder.target.display())];
    details.extend(file.repositories.iter().map(|repository| format!("clones {}", repository.url)));
    details.extend(
        toml_text::without_nulls(sandbox)
            .map(toml::Value::try_from)
            .transpose()?
            .map(|sandbox| format!("sandbox {sandbox}")),
    );
    let work = vendors
        .first()
        .map(|vendor| format!(" and `steading loop --in {name} --agent {vendor}`"))
        .unwrap_or_default();
    details.push(format!("there, run `steading up {name}`{work}"));
    plan.say(Action::Create, "project", &name, details.join("; "));
    plan.narrow("network", "each project", "its VM could reach any host, and a sandbox asks for each");

    folder.files.insert(ProjectFile::path("".as_ref()), Content::Text(text.clone()));
    plan.trusted.push((folder.target.clone(), text));
    plan.folders.push(folder);
    plan.omit_unread(&git);
    plan.omit_unread(&agents);
    Ok(())
}

/// From a package's, a repository's or Foundry's own name for it. Both Ralphs drive Claude Code by default.
fn vendor_of(agent: &str) -> Option<&'static str> {
    let agent = agent.to_lowercase();
    let known = [("claude", "claude"), ("codex", "codex"), ("gemini", "gemini"), ("ralph", "claude")];
    known
        .into_iter()
        .find(|(word, _)| agent.contains(word) && !agent.contains("kimi"))
        .map(|(_, vendor)| vendor)
}

/// Copies what Foundry put in a VM, less the logins. Returns the context documents.
fn gather(
    plan: &mut Plan<'_>,
    source: &Path,
    folder: &mut Folder,
    secret_files: &[PathBuf],
) -> Result<Vec<Value>> {
    let is_wanted = |name: &str| {
        name.ends_with(".md")
            || name.starts_with("ralph") && name.ends_with(".yml")
            || [".ralph", ".ralphrc"].contains(&name)
            || VENDOR_FOLDERS.contains(&name)
    };
    for path in entries(source)?.iter().filter(|path| is_wanted(&name_of(path).to_lowercase())) {
        plan.gather(folder, path, &name_of(path))?;
    }
    let mut logins = Vec::new();
    folder.files.retain(|place, content| match content {
        Content::Copy(file) if secret_files.contains(file) => false,
        Content::Copy(file) if holds_login(file, place) => {
            logins.push(file.clone());
            false
        }
        _ => true,
    });
    plan.omit_files(&logins, "they seem to hold a login, which no sandbox may have");
    let is_read = |name: &str| {
        [REPOSITORIES, AGENTS, WATCHER].contains(&name)
            || secret_files.iter().any(|file| file.starts_with(find(source, name)))
    };
    plan.omit_others(source, |name| is_wanted(name) || is_read(name))?;

    let names = folder.files.keys().filter(|place| place.iter().count() == 1).map(|place| name_of(place));
    let is_context = |name: &str| name.ends_with(".md") && name != "prompt.md";
    Ok(names.filter(|name| is_context(&name.to_lowercase())).map(Value::from).collect())
}

fn holds_login(file: &Path, place: &Path) -> bool {
    let is_vendor_s = VENDOR_FOLDERS
        .iter()
        .any(|folder| place.iter().next().is_some_and(|first| first.eq_ignore_ascii_case(folder)));
    let is_ralph_s = place == ".ralphrc" || place.extension().is_some_and(|end| end == "yml") && !is_vendor_s;
    let is_settings =
        is_ralph_s || is_vendor_s && place.extension().is_some_and(|end| end == "json" || end == "toml");
    let speaks_of_one = || {
        read_text(file)
            .map(|text| text.to_lowercase())
            .map_or(true, |text| LOGIN_WORDS.iter().any(|word| text.contains(word)))
    };
    is_secret_file(file, Among::OwnFiles) || is_settings && speaks_of_one()
}

/// The real path of a file that a project names, unless that is missing or lies outside the project.
fn file_within(project: &Path, named: &str) -> Option<PathBuf> {
    broker::configured_path(named.as_ref(), project)
        .canonicalize()
        .ok()
        .filter(|file| file.starts_with(project))
}

fn secret_of(file: &Path) -> Result<String> {
    let secret = broker::Source::secret_in(&read_text(file)?).map_err(|error| broken(file, 1, error))?;
    Ok(secrecy::ExposeSecret::expose_secret(&secret).to_owned())
}
