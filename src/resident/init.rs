//! `steading init`

use std::os::unix::fs::DirBuilderExt;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use diagnostic::problem;
use toml::Value;

use super::{routines, settings};
use crate::cli::{Init, Preset};
use crate::ending::{Interrupted, bad_usage};
use crate::home::Home;
use crate::screen::{BOLD, DIM, PLAIN, Page};
use crate::terminal::{self, Keyboard};

pub const FOLDERS: [&str; 5] = ["blocks", "memories", "skills", "tasks", "workspace"];
pub const SETTINGS_HEAD: &str = "# An edit takes effect at once. docs/residents.md describes every key.";
const USUAL: &str = "assistant";
const FILES: [(&str, &str); 3] = [
    ("blocks/identity.md", "How I speak and work. I keep this up to date myself.\n"),
    ("blocks/person.md", "What I know about my owner. Nothing yet.\n"),
    (
        "tasks/HEARTBEAT.md",
        "# Heartbeat\n\n<!-- List what to check every half hour. While this is empty, it costs nothing. -->\n",
    ),
];

pub async fn init(home: &Home, mut flags: Init, json: bool) -> Result<()> {
    let asks = terminal::has_person() && !flags.yes && !json;
    let name = match flags.name.take() {
        None if asks => ask("What is its name?", USUAL, |name| free_name(home, name)).await?,
        name => free_name(home, name.as_deref().unwrap_or(USUAL))?,
    };
    let (mut files, mut text) =
        (FILES.map(|(path, text)| (path.to_owned(), text.to_owned())).to_vec(), String::new());
    if asks && flags.preset.is_none() {
        let parse = |name: &str| Preset::from_str(name, true).map_err(anyhow::Error::msg);
        flags.preset = Some(ask("Is it an assistant, a developer, or for a community?", USUAL, parse).await?);
    }
    routines::zone(flags.timezone.as_deref(), &jiff::tz::TimeZone::UTC).map_err(bad_usage)?;
    for (key, value) in [("model", &flags.model), ("timezone", &flags.timezone)] {
        text.extend(value.as_ref().map(|value| format!("{key} = {}\n", Value::from(value.trim()))));
    }
    text += "\n[limits]\nagent = { cost = 10.0 }  # dollars a day\n";
    let asks_for_services = asks && flags.telegram.is_empty() && flags.discord.is_empty();
    for (service, title, mut people) in
        [("telegram", "Telegram", flags.telegram), ("discord", "Discord", flags.discord)]
    {
        let mut token = format!("env = \"{}_TOKEN\"", service.to_uppercase());
        if asks_for_services
            && let secret =
                terminal::read_hidden(&format!("The token of its {title} bot (Enter for none): ")).await?
            && !secret.is_empty()
        {
            token = format!("file = \"{service}.token\"");
            files.push((format!("{service}.token"), secret));
            let question =
                format!("Your numeric {title} user id? With 0, `serve` logs that of whoever writes.");
            people.push(ask(&question, "0", |id| id.parse().context("that is not a number")).await?);
        }
        if !people.is_empty() {
            people.retain(|id| *id != 0);
            text += &format!(
                "\n[{service}]\ntoken = {{ {token} }}\nallow = {people:?}  # the first is the owner\n"
            );
        }
    }
    let core = match flags.preset.unwrap_or(Preset::Assistant) {
        Preset::Assistant => include_str!("presets/assistant.md"),
        Preset::Developer => include_str!("presets/developer.md"),
        Preset::Community => include_str!("presets/community.md"),
    };
    // Last, since a running service takes the folder for an agent once it is there.
    files.extend([
        ("core.md".into(), core.replacen("NAME", &name, 1)),
        (settings::FILE.into(), format!("{SETTINGS_HEAD}\n{text}")),
    ]);
    let folder = home.settings.join("agents").join(&name);
    for part in FOLDERS {
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder.join(part))
            .with_context(|| format!("could not make {}", folder.display()))?;
    }
    files.iter().try_for_each(|(path, text)| fs_err::write(folder.join(path), text))?;

    let mut page = Page::result();
    if json {
        page.json(&serde_json::json!({ "agent": name, "folder": folder }))?
    } else {
        page.line(PLAIN, &folder.to_string_lossy())
    }
    .show()?;
    let mut page = Page::progress();
    if let Err(error) = home.config().and_then(|config| config.model(flags.model.as_deref(), &home.settings))
    {
        let error = crate::ending::unmarked(error);
        crate::screen::explain(
            page.warning(&format!("it cannot start yet: {}", diagnostic::Report::of(&error).what)),
            &error,
        );
    }
    let advice = format!(
        "Its instructions are in core.md there. `steading chat --agent {name}` talks to it, and `steading serve` keeps it alive."
    );
    page.line(DIM, &advice).show()
}

fn free_name(home: &Home, name: &str) -> Result<String> {
    crate::named::check_name(name)?;
    let is_taken = name == crate::network::DEFAULT_AGENT || home.settings.join("agents").join(name).exists();
    ensure!(
        !is_taken,
        bad_usage(problem(format!("the name {name} is taken"), "give another: `steading init NAME`"))
    );
    Ok(name.into())
}

async fn ask<T>(question: &str, usual: &str, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
    loop {
        Page::progress().put(BOLD, question).put(DIM, &format!(" [{usual}] ")).show()?;
        let answer = Keyboard::new()?.line().await.ok_or(Interrupted)?;
        match parse(if answer.is_empty() { usual } else { &answer }) {
            Ok(value) => return Ok(value),
            Err(error) => crate::screen::report(&crate::ending::unmarked(error)),
        }
    }
}
