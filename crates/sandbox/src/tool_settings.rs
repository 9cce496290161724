//! The settings that make a build warm, such as which registry a cache came from, copied without the
//! credentials that share their files. Only known keys are copied.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use crate::Account;
use crate::secret_files::without_userinfo;

const CARGO_TABLES: &[&str] =
    &["alias", "build", "patch", "profile", "registries", "source", "target", "unstable"];
const MISE_TABLES: &[&str] = &["alias", "tools"];

/// Each file's path on the host, and its text for the sandbox.
pub(crate) fn without_credentials(account: &Account) -> Vec<(PathBuf, String)> {
    let cargo = account.variable("CARGO_HOME").map_or(account.home.join(".cargo"), Path::to_owned);
    copies(&account.home, &cargo, CARGO_TABLES)
}

/// For an image, which lacks the linkers and wrappers that cargo's other tables may name.
pub(crate) fn registries(account: &Account) -> Vec<(PathBuf, String)> {
    copies(&account.home, &account.home.join(".cargo"), &["registries", "source"])
}

fn copies(home: &Path, cargo: &Path, cargo_tables: &[&str]) -> Vec<(PathBuf, String)> {
    let copy = |path: PathBuf, filter: &dyn Fn(&str) -> Option<String>| {
        let text = filter(std::fs::read_to_string(&path).ok()?.trim_start_matches('\u{feff}'))?;
        Some((path, text)).filter(|(_, text)| !text.is_empty())
    };
    let files = [
        copy(cargo.join("config.toml"), &|text| tables(text, cargo_tables)),
        copy(cargo.join("config"), &|text| tables(text, cargo_tables)),
        copy(home.join(".config/mise/config.toml"), &|text| tables(text, MISE_TABLES)),
        copy(home.join(".npmrc"), &|text| Some(npm_registries(text))),
        copy("/etc/pip.conf".into(), &pip_indexes),
        copy(home.join(".config/pip/pip.conf"), &pip_indexes),
        copy(home.join(".pip/pip.conf"), &pip_indexes),
        copy(home.join(".tool-versions"), &|text| Some(text.to_owned())),
    ];
    files.into_iter().flatten().collect()
}

fn tables(text: &str, wanted: &[&str]) -> Option<String> {
    let mut table: Table = text.parse().ok()?;
    table.retain(|key, _| wanted.contains(&key));
    strip(&mut table);
    toml::to_string(&table).ok()
}

fn strip(table: &mut Table) {
    table.retain(|key, _| {
        !["token", "secret", "credential", "password"].iter().any(|word| key.contains(word))
    });
    for (_, value) in table.iter_mut() {
        match value {
            Value::Table(inner) => strip(inner),
            Value::String(text) => *text = without_userinfo(text),
            _ => {}
        }
    }
}

fn npm_registries(text: &str) -> String {
    let settings =
        text.lines().filter_map(|line| line.split_once('=')).map(|(key, url)| (key.trim(), url.trim()));
    settings
        .filter(|(key, _)| *key == "registry" || key.starts_with('@') && key.ends_with(":registry"))
        .map(|(key, url)| format!("{key}={}\n", without_userinfo(url)))
        .collect()
}

fn pip_indexes(text: &str) -> Option<String> {
    let (mut kept, mut is_wanted) = (String::new(), false);
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        // An indented line carries on the value before it.
        if !line.starts_with(char::is_whitespace) {
            let key = line.split(['=', ':']).next()?.trim().replace('_', "-").to_lowercase();
            is_wanted = key.starts_with('[')
                || ["index-url", "extra-index-url", "trusted-host"].contains(&key.as_str());
        }
        kept.extend(is_wanted.then(|| without_userinfo(line) + "\n"));
    }
    kept.contains("://").then_some(kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cargo_keeps_its_mirror_and_loses_every_credential() {
        let text = r#"
            [env]
            KEY = "hunter2"
            [registry]
            token = "hunter2"
            [registries.work]
            index = "sparse+https://me:hunter2@crates.example.test/"
            token = "hunter2"
        "#;
        let expected = "[registries.work]\nindex = \"sparse+https://crates.example.test/\"\n";
        assert_eq!(tables(text, CARGO_TABLES).unwrap(), expected);
    }

    #[test]
    fn npm_keeps_only_its_registries() {
        let text = "//npm.example.test/:_authToken=hunter2\r\n@work:registry = https://hunter2@npm.example.test/\r\n";
        assert_eq!(npm_registries(text), "@work:registry=https://npm.example.test/\n");
    }
}
