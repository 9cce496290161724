//! The secrets that `steading secret set` stored, in a file that only its owner can read.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use broker::Source;
use broker::policy::SecretSettings;
use diagnostic::problem;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use crate::home::Home;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stored {
    /// `None` where the settings name a source instead.
    pub value: Option<String>,
    pub settings: SecretSettings,
}

pub type Secrets = BTreeMap<String, Stored>;

#[derive(Clone)]
pub struct Vault {
    pub file: PathBuf,
}

impl Vault {
    pub fn of(home: &Home) -> Self {
        Self { file: home.data.join("secrets.json") }
    }

    /// Lets `{ secret = "NAME" }` be a source in this process. Relative paths start at `base`.
    pub fn offer_as_source(self, base: PathBuf) {
        Source::use_store(move |name| self.value_of(name, &base));
    }

    fn value_of(&self, name: &str, base: &Path) -> Result<SecretString> {
        let Stored { value, settings } = self.read()?.remove(name).unwrap_or_default();
        // One stored secret cannot stand for another, so there is no circle.
        let source = settings.sources().iter().find(|source| !matches!(source, Source::Secret(_)));
        match (value, source) {
            (Some(value), _) => Ok(value.into()),
            (None, Some(source)) => source.read(base),
            (None, None) => {
                Err(anyhow!("no secret named `{name}` is stored; `steading secret set {name}` stores it"))
            }
        }
    }

    pub fn read(&self) -> Result<Secrets> {
        let file = self.file.display();
        match self.file.metadata() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Secrets::new()),
            Ok(metadata) if metadata.mode() & 0o077 != 0 => {
                return Err(problem(
                    format!("other users can read {file}"),
                    format!("run `chmod 600 {file}`, and consider its secrets exposed"),
                ));
            }
            _ => {}
        }
        // The parser's own message could quote a secret.
        serde_json::from_slice(&fs_err::read(&self.file)?).map_err(|error| {
            problem(
                format!("{file} is damaged at line {}", error.line()),
                "repair it, or remove it and set its secrets again",
            )
        })
    }

    /// Replaces the file in one step, while no other process can.
    pub fn change<T>(&self, change: impl FnOnce(&mut Secrets) -> Result<T>) -> Result<T> {
        let folder = self.file.parent().context("the secrets have no folder")?;
        let turn = fs_err::File::open(folder)?.into_file();
        turn.lock()?;
        let mut secrets = self.read()?;
        let result = change(&mut secrets)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&serde_json::to_vec_pretty(&secrets)?)?;
        draft.as_file().sync_data()?;
        draft.persist(&self.file)?;
        turn.sync_all()?;
        Ok(result)
    }
}
