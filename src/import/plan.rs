//! All that an import would create, held in memory. It only ever adds: what the user has stays as it is.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use broker::Source;
use broker::policy::{Preset, Rule};
use secrecy::ExposeSecret;
use serde::Serialize;
use serde_json::{Value, json};
use store::Store;
use toml_edit::DocumentMut;

use super::document::{Document, Field};
use super::folder::{self, Folder};
use super::toml_text;
use crate::config::{self, Config};
use crate::home::Home;
use crate::network::{NEEDED_VARIABLES, SEARCH_SECRET};
use crate::provisions::Provisions;
use crate::skills::Skills;
use crate::vault::{Secrets, Stored, Vault};

/// With room for a number after it.
const NAME_BYTES: usize = 50;
const PATHS_NAMED: usize = 10;

pub struct Plan<'a> {
    pub home: &'a Home,
    pub source: PathBuf,
    /// As the user has it.
    pub config: Config,
    /// `None` if there was no file.
    pub config_before: Option<String>,
    /// With the additions.
    pub config_after: DocumentMut,
    stored: Secrets,
    /// The new ones.
    pub secrets: Secrets,
    pub folders: Vec<Folder>,
    /// Each new project's root, and its file.
    pub trusted: Vec<(PathBuf, String)>,
    /// The name that each secret and provider gets, by a bookmark for its place at the source. With those, a
    /// later import can tell one that the user has edited from another of the same name.
    pub names: BTreeMap<String, String>,
    pub store: OnceCell<Store>,
    pub lines: Vec<Line>,
}

#[derive(PartialEq, Serialize)]
pub struct Line {
    pub action: Action,
    pub kind: &'static str,
    pub name: String,
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Keep,
    Narrow,
    Omit,
}

/// What a name already stands for.
pub enum Holder {
    Nothing,
    Same,
    Other,
}

/// One that is safe as a file's, a secret's or a routine's. It is never empty.
pub fn plain_name(wanted: &str) -> String {
    let words: Vec<_> = wanted
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
        .collect();
    let name = words.join("-");
    let name = name.trim_start_matches(['_', '-']);
    if name.is_empty() { "imported".into() } else { format!("{name:.NAME_BYTES$}") }
}

/// `name`, then `name-2` and so on.
pub fn numbered(name: &str, is_free: impl Fn(&str) -> bool) -> String {
    std::iter::once(name.to_owned())
        .chain((2..).map(|number| format!("{name}-{number}")))
        .find(|name| is_free(name))
        .unwrap_or_default()
}

pub fn config_text(home: &Home) -> Result<Option<String>> {
    Ok(home.config_file().exists().then(|| fs_err::read_to_string(home.config_file())).transpose()?)
}

impl<'a> Plan<'a> {
    pub fn new(home: &'a Home, source: &Path) -> Result<Self> {
        let (config, config_before) = (home.config()?, config_text(home)?);
        let (secrets, folders, trusted, names, store, lines) = Default::default();
        Ok(Self {
            config_after: config_before.as_deref().unwrap_or_default().parse()?,
            stored: Vault::of(home).read()?,
            source: source.to_owned(),
            home,
            config,
            config_before,
            secrets,
            folders,
            trusted,
            names,
            store,
            lines,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.lines.iter().all(|line| line.action != Action::Create)
    }

    pub fn changes_config(&self) -> bool {
        self.lines
            .iter()
            .any(|line| line.action == Action::Create && matches!(line.kind, "setting" | "provider"))
    }

    pub fn check(&self) -> Result<()> {
        let checked = config::parse::<Config>(&self.config_after.to_string(), &self.home.config_file());
        checked.map(drop).context("the imported settings would not be valid, so nothing was imported")
    }

    pub fn say(&mut self, action: Action, kind: &'static str, name: &str, detail: impl Into<String>) {
        let line = Line { action, kind, name: name.into(), detail: detail.into() };
        if !self.lines.contains(&line) {
            self.lines.push(line);
        }
    }

    pub fn omit(&mut self, kind: &'static str, name: &str, reason: impl Into<String>) {
        self.say(Action::Omit, kind, name, reason);
    }

    pub fn narrow(&mut self, kind: &'static str, name: &str, detail: impl Into<String>) {
        self.say(Action::Narrow, kind, name, detail);
    }

    pub fn omit_unread(&mut self, document: &Document) {
        let keys = document.unread();
        if !keys.is_empty() {
            self.omit("keys", &self.shown(&document.file), keys.join(", "));
        }
    }

    pub fn omit_files(&mut self, paths: &[PathBuf], reason: &str) {
        let mut names: Vec<_> = paths.iter().take(PATHS_NAMED).map(|path| self.shown(path)).collect();
        names.extend((paths.len() > PATHS_NAMED).then(|| format!("and {} more", paths.len() - PATHS_NAMED)));
        if !names.is_empty() {
            self.omit("files", &names.join(", "), reason);
        }
    }

    /// Lists all else that the folder holds.
    pub fn omit_others(&mut self, folder: &Path, is_used: impl Fn(&str) -> bool) -> Result<()> {
        let mut others = folder::entries(folder)?;
        others.retain(|path| !is_used(&folder::name_of(path).to_lowercase()));
        self.omit_files(&others, "steading has no use for them");
        Ok(())
    }

    pub fn shown(&self, path: &Path) -> String {
        path.strip_prefix(&self.source).unwrap_or(path).display().to_string()
    }

    /// As the config would have it after the import.
    pub fn setting(&self, path: &[&str]) -> Result<Option<Value>> {
        let all: Value = toml::from_str(&self.config_after.to_string())?;
        Ok(path.iter().try_fold(&all, |table, key| table.get(key)).cloned())
    }

    /// Adds it to the config, unless that has the key.
    pub fn set(&mut self, path: &[&str], value: impl Serialize) -> Result<()> {
        let (Some(value), name) = (toml_text::without_nulls(&json!(value)), path.join(".")) else {
            return Ok(());
        };
        let shown = toml::Value::try_from(&value)?.to_string();
        match self.setting(path)? {
            Some(present) if present == value => {}
            Some(_) => self.say(Action::Keep, "setting", &name, format!("yours stays, and not {shown}")),
            None => {
                toml_text::insert(&mut self.config_after, path, &value)?;
                self.say(Action::Create, "setting", &name, shown);
            }
        }
        Ok(())
    }

    /// The name for what comes from `origin`, and whether it is still to be created.
    pub fn name_for(
        &mut self,
        kind: &'static str,
        origin: &str,
        wanted: &str,
        holder: impl Fn(&Self, &str) -> Holder,
    ) -> Result<(String, bool)> {
        let (mark, wanted) = (format!("import {kind} {origin}"), plain_name(wanted));
        let earlier: Option<String> = match holder(self, &wanted) {
            Holder::Other => self.home.store_in(&self.store)?.bookmark(&mark)?,
            Holder::Nothing | Holder::Same => None,
        };
        let name =
            earlier.unwrap_or_else(|| numbered(&wanted, |name| !matches!(holder(self, name), Holder::Other)));
        let is_new = matches!(holder(self, &name), Holder::Nothing);
        if !is_new && !self.lines.iter().any(|line| line.kind == kind && line.name == name) {
            self.say(Action::Keep, kind, &name, "it is here already");
        }
        self.names.insert(mark, name.clone());
        Ok((name, is_new))
    }

    /// Returns its name, which is another where the user has a secret called `wanted`.
    pub fn store_secret(
        &mut self,
        origin: &str,
        wanted: &str,
        mut secret: Stored,
        purpose: &str,
    ) -> Result<String> {
        let variable = secret.settings.variable(&plain_name(wanted));
        if NEEDED_VARIABLES.contains(&variable.as_str()) {
            secret.settings.env = format!("{variable}_TOKEN").try_into().ok();
        }
        let (name, is_new) = self.name_for("secret", origin, wanted, |plan, name| {
            // With no rules of its own, it would get those of a preset of that name.
            let is_reserved =
                name == SEARCH_SECRET || secret.settings.allow.is_none() && Preset::named(name).is_some();
            match plan.secrets.get(name).or(plan.stored.get(name)) {
                _ if is_reserved || plan.config.secrets.contains_key(name) => Holder::Other,
                Some(present) if json!(present) == json!(secret) => Holder::Same,
                Some(_) => Holder::Other,
                None => Holder::Nothing,
            }
        })?;
        if is_new {
            let rules: Vec<_> = secret.settings.rules().iter().map(Rule::to_string).collect();
            self.secrets.insert(name.clone(), secret);
            let purpose = self.with_variable(purpose, &name);
            let detail =
                if rules.is_empty() { purpose } else { format!("{purpose}, for {}", rules.join("; ")) };
            self.say(Action::Create, "secret", &name, detail);
        }
        Ok(name)
    }

    /// Puts the variable that holds the secret's placeholder in the place of `$NAME`.
    pub fn with_variable(&self, text: &str, name: &str) -> String {
        let secret = self.secrets.get(name).or(self.stored.get(name)).cloned().unwrap_or_default();
        text.replace("$NAME", &format!("${}", secret.settings.variable(name)))
    }

    /// The source for a key that only the host uses, which is stored unless `field` names a variable.
    pub fn key(&mut self, field: &Field<'_>, wanted: &str, purpose: &str) -> Result<Option<Value>> {
        if let Some(variable) = field.variable() {
            return Ok(Some(json!({ "env": variable })));
        }
        secret_in(field)?.map(|value| self.store_key(&field.origin(), wanted, value, purpose)).transpose()
    }

    pub fn store_key(&mut self, origin: &str, wanted: &str, value: String, purpose: &str) -> Result<Value> {
        let secret = Stored { value: Some(value), ..Stored::default() };
        Ok(json!({ "secret": self.store_secret(&format!("{origin} {wanted}"), wanted, secret, purpose)? }))
    }

    /// `None` if the place is taken, which it then says.
    pub fn new_folder(&mut self, kind: &'static str, target: PathBuf) -> Option<Folder> {
        let name = folder::name_of(&target);
        if self.folders.iter().any(|folder| folder.target == target) {
            self.omit(
                kind,
                &name,
                "a second one would get this name too; rename its folder, and import again",
            );
        } else if target.symlink_metadata().is_ok() {
            self.say(
                Action::Keep,
                kind,
                &name,
                format!("{} exists; move it away to import this one", target.display()),
            );
        } else {
            return Some(Folder::new(target));
        }
        None
    }

    pub fn gather(&mut self, folder: &mut Folder, source: &Path, place: &str) -> Result<()> {
        let left_out = folder.gather(source, place.as_ref())?;
        self.omit_links(&left_out);
        Ok(())
    }

    fn omit_links(&mut self, links: &[PathBuf]) {
        self.omit_files(links, "links and special files are not followed or copied");
    }

    /// The folders in `parent`, of which none is a link or hidden.
    pub fn folders_in(&mut self, parent: &Path) -> Result<Vec<PathBuf>> {
        let all = if parent.is_symlink() { vec![parent.to_owned()] } else { folder::entries(parent)? };
        let (links, mut folders): (Vec<_>, Vec<_>) = all.into_iter().partition(|path| path.is_symlink());
        self.omit_links(&links);
        folders.retain(|path| path.is_dir() && !folder::name_of(path).starts_with('.'));
        Ok(folders)
    }

    /// Says which of these skills steading will not be able to load.
    pub fn check_skills(&mut self, shelf: &Path, skills: &[PathBuf]) {
        let shelves = std::iter::once((shelf.to_owned(), Some(shelf)));
        for complaint in Skills::from(shelves, |skill| skills.iter().any(|known| known == skill)).complaints {
            self.omit("skill", &self.shown(shelf), format!("until its copy is repaired, {complaint}"));
        }
    }

    /// The back end for what ran in a Firecracker VM. One that cannot start would leave nothing that works.
    pub fn machine(&mut self, name: &str) -> Option<&'static str> {
        let provisions = Provisions { home: self.home, config: &self.config };
        if provisions.find_firecracker().is_some() && sandbox::vm::check_kvm().is_ok() {
            return Some("firecracker");
        }
        let remedy = "after `steading doctor --fix`, set backend = \"firecracker\" under [sandbox]";
        self.omit(
            "sandbox",
            name,
            format!("Firecracker is not ready here, so it gets your usual sandbox and no VM; {remedy}"),
        );
        None
    }
}

pub fn secret_in(field: &Field<'_>) -> Result<Option<String>> {
    field
        .text()?
        .map(|text| Ok(field.blame(Source::secret_in(&text))?.expose_secret().to_owned()))
        .transpose()
}
