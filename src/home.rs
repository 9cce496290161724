//! Where steading keeps its own files.

use std::cell::OnceCell;
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use diagnostic::Advise;
use sandbox::Account;
use store::Store;

use crate::config::Config;
use crate::ending::bad_usage;

#[derive(Clone)]
pub struct Home {
    pub account: Account,
    /// Holds config.toml, and need not exist.
    pub settings: PathBuf,
    /// Holds the log and the sessions. Only its owner may enter it.
    pub data: PathBuf,
}

impl Home {
    pub fn open() -> Result<Self> {
        let account = Account::current().map_err(bad_usage)?;
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let standard = |name, default| {
            variable(name)
                .filter(|folder| folder.is_absolute())
                .unwrap_or_else(|| account.home.join(default))
                .join("steading")
        };
        let (settings, data) = match variable("STEADING_HOME") {
            Some(home) => (home.clone(), home),
            None => (standard("XDG_CONFIG_HOME", ".config"), standard("XDG_DATA_HOME", ".local/share")),
        };
        create_private(&data.join("sessions"))
            .with_context(|| format!("could not create {}", data.display()))
            .hint("set STEADING_HOME to a folder that you can write to")?;
        let home = Self { account, settings: real(&settings), data: real(&data) };
        crate::vault::Vault::of(&home).offer_as_source(home.settings.clone());
        Ok(home)
    }

    pub fn config_file(&self) -> PathBuf {
        self.settings.join("config.toml")
    }

    pub fn config(&self) -> Result<Config> {
        Config::load(&self.config_file()).map_err(bad_usage)
    }

    /// Keeps the comments and the permissions, and a link to the file stays one.
    pub fn edit_config(&self, edit: impl FnOnce(&mut toml_edit::DocumentMut) -> Result<()>) -> Result<()> {
        let file = real(&self.config_file());
        let folder = file.parent().context("the config file has no folder")?;
        fs_err::create_dir_all(folder)?;
        let turn = fs_err::File::open(folder)?.into_file();
        turn.lock()?;
        self.config()?;
        let text = if file.exists() { fs_err::read_to_string(&file)? } else { String::new() };
        let mut document = text.parse()?;
        edit(&mut document)?;
        let text = document.to_string();
        crate::config::parse::<Config>(&text, &file).map_err(bad_usage)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(text.as_bytes())?;
        file.metadata().map_or(Ok(()), |earlier| draft.as_file().set_permissions(earlier.permissions()))?;
        draft.as_file().sync_data()?;
        Ok(draft.into_temp_path().persist(&file)?)
    }

    /// Opens it unless `slot` holds it already.
    pub fn store_in<'a>(&self, slot: &'a OnceCell<Store>) -> Result<&'a Store> {
        match slot.get() {
            Some(store) => Ok(store),
            None => self.store().map(|store| slot.get_or_init(|| store)),
        }
    }

    pub fn store(&self) -> Result<Store> {
        Store::open(&self.data.join("log.db"))
    }

    pub fn session_folder(&self, id: &str) -> PathBuf {
        self.data.join("sessions").join(id)
    }

    /// The folders that no sandbox may see.
    pub fn own_folders(&self) -> Vec<PathBuf> {
        let mut folders = vec![self.settings.clone(), self.data.clone()];
        folders.dedup();
        folders
    }

    /// The user's home folder, without symlinks.
    pub fn of_user(&self) -> PathBuf {
        real(&self.account.home)
    }
}

pub fn create_private(folder: &Path) -> std::io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}
