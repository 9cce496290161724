//! `steading secret`

use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use broker::policy::{Preset, Rule, SecretSettings};
use broker::{Source, Sources};
use diagnostic::problem;
use secrecy::ExposeSecret;
use serde_json::json;

use crate::cli::{Secret, SetSecret};
use crate::ending::bad_usage;
use crate::home::Home;
use crate::network::{settings_of, stored_value};
use crate::screen::{BOLD, DIM, PLAIN, Page};
use crate::terminal;
use crate::vault::{Stored, Vault};

const VALUE_BYTES: u64 = 16 << 10;

pub async fn run(home: &Home, command: Secret, json: bool) -> Result<()> {
    let vault = Vault::of(home);
    match command {
        Secret::Set(flags) => set(home, &vault, *flags).await.map_err(bad_usage),
        Secret::Ls => list(home, &vault, json),
        Secret::Rm { name } => {
            let missing = || {
                problem(
                    format!("no secret named `{name}` is stored"),
                    "one in config.toml is removed by editing that file",
                )
            };
            vault.change(|secrets| secrets.remove(&name).map(drop).ok_or_else(missing))?;
            workspace::remove_tree(&broker::oauth_folder(&home.data, &name))?;
            Page::progress().line(PLAIN, &format!("Removed {name}.")).show()
        }
    }
}

async fn set(home: &Home, vault: &Vault, flags: SetSecret) -> Result<()> {
    let name = &flags.name;
    ensure!(
        Source::is_secret_name(name),
        "a secret's name has only letters, digits, - and _; its value is read from the input"
    );
    let file = flags.from_file.as_ref().map(std::path::absolute).transpose()?;
    let command =
        flags.from_command.map(|line| Source::Command(["sh", "-c", &line].map(str::to_owned).into()));
    let source = flags.from_env.map(Source::Env).or(file.map(Source::File)).or(command);
    let lends_ssh =
        !flags.allow.is_empty() && flags.allow.iter().all(Rule::is_ssh) && io::stdin().is_terminal();
    let value = if source.is_some() || lends_ssh { None } else { read_value(name).await? };

    let given = SecretSettings {
        preset: flags
            .preset
            .map(|name| Preset::named(&name).context("the presets are github, gitlab and notion"))
            .transpose()?,
        value: source.map(|source| Sources(vec![source])),
        env: flags.env.map(TryInto::try_into).transpose().map_err(anyhow::Error::msg)?,
        allow: Some(flags.allow).filter(|rules| !rules.is_empty()),
        push: Some(flags.push).filter(|refs| !refs.is_empty()),
        ..SecretSettings::default()
    };
    let config = crate::config::Config::load(&home.config_file())?;
    let merged = vault.change(|secrets| {
        // What is not given stays, so that a token can be replaced without its rules, or the other way round.
        let earlier = secrets.remove(name).unwrap_or_default();
        let kept = earlier.value.filter(|_| given.value.is_none());
        let mut settings = given.or(earlier.settings);
        settings.value = settings.value.filter(|_| value.is_none());
        secrets.insert(name.clone(), Stored { value: value.or(kept), settings });
        let merged = settings_of(name, &config, secrets)?.unwrap_or_default();
        let has_value = secrets[name].value.is_some() || secrets[name].settings.value.is_some();
        ensure!(
            has_value || !merged.rules().is_empty() && merged.rules().iter().all(Rule::is_ssh),
            "no value was given for {name}"
        );
        Ok(merged)
    })?;

    let mut page = Page::progress();
    page.line(
        PLAIN,
        &format!(
            "Stored {name}. `--secret {name}` gives a sandbox its placeholder, as ${}.",
            merged.variable(name)
        ),
    );
    if merged.rules().is_empty() {
        page.warning(&format!(
            "from a sandbox it can go nowhere yet: add --allow RULE, or `allow` under [secrets.{name}] in \
             config.toml. As a model's key or a bot's token, {{ secret = \"{name}\" }}, it needs no rule"
        ));
    }
    if config.secrets.get(name).is_some_and(|secret| secret.value.is_some()) {
        page.warning(&format!("the `value` under [secrets.{name}] in config.toml is used instead"));
    }
    page.show()
}

/// Never from an argument, which other users and the shell's history would see.
async fn read_value(name: &str) -> Result<Option<String>> {
    let mut text = String::new();
    if io::stdin().is_terminal() {
        text = terminal::read_hidden(&format!("Value of {name} (not shown): ")).await?;
    } else {
        io::stdin().take(VALUE_BYTES + 1).read_to_string(&mut text).context("the value is not UTF-8 text")?;
    }
    ensure!(text.len() as u64 <= VALUE_BYTES, "the value is longer than {} KiB", VALUE_BYTES >> 10);
    if text.trim().is_empty() {
        return Ok(None);
    }
    let value = Source::secret_in(&text).context("the value cannot be used")?.expose_secret().to_owned();
    broker::check_secret_length(name, &value)?;
    if value.lines().count() < text.trim().lines().count() {
        Page::progress().warning("only the first line is the secret; the others are not stored").show()?;
    }
    Ok(Some(value))
}

fn list(home: &Home, vault: &Vault, json: bool) -> Result<()> {
    let (config, stored) = (home.config()?, vault.read()?);
    let names: std::collections::BTreeSet<_> = config.secrets.keys().chain(stored.keys()).collect();
    let mut page = Page::result();
    for name in names {
        let settings = settings_of(name, &config, &stored)?.unwrap_or_default();
        let sources: Vec<_> = if stored_value(name, &config, &stored).is_some() {
            vec!["stored".to_owned()]
        } else {
            settings.sources().iter().map(Source::to_string).collect()
        };
        if json {
            page.json(&json!({ "name": name, "env": settings.variable(name), "sources": sources, "allow": settings.rules(), "push": settings.push }))?;
            continue;
        }
        page.put(BOLD, name).line(DIM, &format!("  ${}  {}", settings.variable(name), sources.join(", or ")));
        let pushes = settings.push.iter().flatten().map(|refs| format!("push {refs}"));
        for line in settings.rules().iter().map(Rule::to_string).chain(pushes) {
            page.line(PLAIN, &format!("  {line}"));
        }
    }
    page.show()
}
