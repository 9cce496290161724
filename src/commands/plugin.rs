//! `steading plugin`

use anyhow::{Context, Result, anyhow, ensure};
use diagnostic::problem;
use serde_json::json;
use toml_edit::{DocumentMut, Item};
use workspace::remove_tree;

use crate::cli::{AddPlugin, Plugin};
use crate::ending::bad_usage;
use crate::home::Home;
use crate::plugins::{self, Catalog, Keys, Name, Plugins, Settings, Tool, Workspace};
use crate::screen::text::counted;
use crate::screen::{GREEN, PLAIN, Page, table};
use crate::session::Errand;

pub async fn run(home: &Home, command: Plugin, json: bool) -> Result<()> {
    let keys_of = |name: &str| plugins::settings_of(&home.config()?, name).cloned().map_err(bad_usage);
    match command {
        Plugin::Add(flags) => add(home, *flags, json).await,
        Plugin::Ls => list(home, json),
        Plugin::Tools { name } => show(&try_out(home, &name, keys_of(&name)?).await?, json),
        Plugin::Update { name } => update(home, &name, keys_of(&name)?, json).await,
        Plugin::Allow { name, rules, private } => {
            crate::network::check_plain_rules(&rules).map_err(bad_usage)?;
            keys_of(&name)?;
            home.edit_config(|config| {
                let plugin = &mut config["plugins"][&name];
                extend(&mut plugin["allow"], &rules).and_then(|()| extend(&mut plugin["private"], &private))
            })?;
            Page::progress().line(GREEN, &format!("Allowed for {name}, from its next call on.")).show()
        }
        Plugin::Rm { name, purge } => remove(home, &name, purge),
    }
}

async fn add(home: &Home, flags: AddPlugin, json: bool) -> Result<()> {
    let AddPlugin { name, npm, pip, folder, url, grants, mut mounts, workspace, env, timeout_seconds, words } =
        flags;
    let wrong = |fault: String| bad_usage(problem(fault, "see `steading plugin add --help`"));
    let name = Name::try_from(name).map_err(wrong)?;
    let taken =
        problem(format!("there is a plugin named {} already", name.0), "`steading plugin rm` removes it");
    ensure!(!home.config()?.plugins.contains_key(&name), bad_usage(taken));
    for mount in mounts.iter_mut().filter(|mount| !mount.source.starts_with("~")) {
        mount.source = std::path::absolute(&mount.source)?;
    }
    let (command, arguments) = match (&npm, &pip, &folder) {
        (None, None, None) => (words.into_iter().map(anchored).collect(), Vec::new()),
        (None, None, Some(_)) => (words, Vec::new()),
        _ => (Vec::new(), words),
    };
    let (folder, env) = (folder.map(std::path::absolute).transpose()?, env.into_iter().collect());
    let (allow, secrets) = (grants.allow, grants.secrets);
    let keys = Keys {
        npm,
        pip,
        folder,
        url,
        command,
        arguments,
        env,
        allow,
        secrets,
        mounts,
        workspace,
        timeout_seconds,
        ..Keys::default()
    };
    let (Name(name), Settings(keys)) = (name, keys.try_into().map_err(wrong)?);
    let data = plugins::folder(home, &name);
    let is_new = !data.exists();
    let tools =
        try_out(home, &name, keys.clone()).await.inspect_err(|_| drop(is_new.then(|| remove_tree(&data))))?;
    home.edit_config(|config| {
        let mut own: DocumentMut = toml::to_string(&keys)?.parse()?;
        own.retain(|_, item| {
            !item.as_array().is_some_and(|list| list.is_empty())
                && !item.as_table().is_some_and(|table| table.is_empty())
        });
        own.iter_mut().for_each(|(_, item)| item.make_value());
        own.fmt();
        if !config.contains_key("plugins") {
            config["plugins"]
                .or_insert(toml_edit::table())
                .as_table_mut()
                .into_iter()
                .for_each(|all| all.set_implicit(true));
        }
        config["plugins"][&name] = Item::Table(own.iter().map(|(key, item)| (key, item.clone())).collect());
        Ok(())
    })?;
    show(&tools, json)?;
    Page::progress().line(GREEN, &format!("Added {name}, with {}.", counted(tools.len(), "tool"))).show()
}

/// The config is read in other folders too.
fn anchored(word: String) -> String {
    let file = std::path::absolute(&word).ok().filter(|file| file.is_file() && word.contains(['/', '.']));
    file.map_or(word, |file| file.to_string_lossy().into_owned())
}

async fn update(home: &Home, name: &str, keys: Keys, json: bool) -> Result<()> {
    let packages = plugins::packages(home, name);
    // If the new version does not start, the old one stays.
    let old = packages.with_extension("old");
    remove_tree(&old)?;
    let _ = std::fs::rename(&packages, &old);
    let tools = try_out(home, name, keys).await;
    if tools.is_err() && old.exists() {
        remove_tree(&packages).and_then(|()| Ok(fs_err::rename(&old, &packages)?))?;
    }
    remove_tree(&old).and_then(|()| show(&tools?, json))
}

fn remove(home: &Home, name: &str, purge: bool) -> Result<()> {
    let folder =
        plugins::folder(home, &Name::try_from(name.to_owned()).map_err(|fault| bad_usage(anyhow!(fault)))?.0);
    match plugins::settings_of(&home.config()?, name) {
        Err(_) if purge && folder.exists() => {}
        Err(error) => return Err(bad_usage(error)),
        Ok(_) => home.edit_config(|config| {
            config["plugins"].as_table_like_mut().map(|all| all.remove(name));
            Ok(())
        })?,
    }
    let state = folder.join("state");
    let is_kept = |path: &std::path::PathBuf| *path == state && !purge;
    let entries = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    entries.filter(|path| !is_kept(path)).try_for_each(|path| remove_tree(&path))?;
    let kept = std::fs::remove_dir(&folder).is_err() && state.exists();
    let more = if kept {
        format!(" `steading plugin rm {name} --purge` deletes its state too.")
    } else {
        String::new()
    };
    Page::progress().line(PLAIN, &format!("Removed {name}.{more}")).show()
}

fn extend(list: &mut Item, more: &[impl ToString]) -> Result<()> {
    for text in more.iter().map(ToString::to_string) {
        let list = list
            .or_insert(toml_edit::value(toml_edit::Array::new()))
            .as_array_mut()
            .context("it is not a list")?;
        if !list.iter().any(|known| known.as_str() == Some(&text)) {
            list.push(text);
        }
    }
    Ok(())
}

/// In a session of its own, which has the record of its requests.
async fn try_out(home: &Home, name: &str, keys: Keys) -> Result<Vec<Tool>> {
    let (store, config) = (home.store()?, home.config()?);
    let mut session =
        Errand::begin(home, &store, &format!("start the plugin {name}"), sandbox::Backend::Bwrap)?;
    let plugins = Plugins::new(&session, &config, None, &[]);
    let tools = {
        let _progress = images::Progress::waiting(&format!("Starting {name}"));
        plugins.try_out(name, keys, config).await
    };
    plugins.close().await;
    plugins.take_remarks().into_iter().try_for_each(|remark| session.warn(remark))?;
    Errand::end(&mut session, tools)
}

fn show(tools: &[Tool], json: bool) -> Result<()> {
    if json {
        let mut page = Page::result();
        return tools.iter().try_for_each(|tool| page.json(&tool.spec).map(drop)).and_then(|()| page.show());
    }
    let row = |Tool { spec, .. }: &Tool| {
        [spec.name.clone(), spec.description.split_whitespace().collect::<Vec<_>>().join(" ")]
    };
    table::show(["TOOL", "DESCRIPTION"], tools.iter().map(row))
}

fn list(home: &Home, json: bool) -> Result<()> {
    let (config, mut page, mut rows) =
        (home.config()?, if json { Page::result() } else { Page::progress() }, Vec::new());
    for (Name(name), Settings(keys)) in &config.plugins {
        let Catalog { tools, change, failure, .. } = Catalog::read(&plugins::folder(home, name));
        let (tools, grants) = (tools.map(|tools| tools.len()), grants(keys));
        if json {
            let change = change.map(|(time, what)| json!({ "time": time, "what": what }));
            page.json(&json!({ "name": name, "source": keys.source(), "grants": grants, "tools": tools, "change": change, "failure": failure }))?;
            continue;
        }
        let grants = if grants.is_empty() { "none".into() } else { grants.join(", ") };
        rows.push([name.clone(), tools.map_or("?".into(), |count| count.to_string()), grants, keys.source()]);
        change.map(|(time, what)| {
            page.warning(&format!("the tools of {name} changed on {} ({what})", time.strftime("%F")))
        });
        failure.map(|failure| page.warning(&format!("{name} did not start: {failure}")));
    }
    if !rows.is_empty() {
        table::show(["NAME", "TOOLS", "GRANTS", "SOURCE"], rows.into_iter())?;
    } else if !json {
        page.line(PLAIN, "There are no plugins. `steading plugin add` adds one.");
    }
    page.show()
}

fn grants(keys: &Keys) -> Vec<String> {
    let kinds = [
        (keys.workspace == Some(Workspace::Read), "workspace (read)"),
        (keys.workspace == Some(Workspace::Write), "workspace (write)"),
        (keys.is_downloaded_at_start(), "package registries"),
    ];
    let kinds = kinds.into_iter().filter(|(has, _)| *has).map(|(_, kind)| kind.to_owned());
    let mounts = keys.mounts.iter().map(|mount| format!("mount {}", String::from(mount.clone())));
    let secrets = keys.secrets.iter().map(|secret| format!("secret {secret}"));
    kinds.chain(mounts).chain(secrets).chain(keys.allow.iter().map(ToString::to_string)).collect()
}
