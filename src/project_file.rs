//! A project's `steading.toml`. It grants nothing until `steading trust` has shown and recorded it.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use broker::policy::{Host, Mode, Rule, Size};
use sandbox::Backend;
use serde::Deserialize;
use store::Store;

use crate::config;
use crate::mount::NamedMount;

const MOST_BYTES: u64 = 64 << 10;

/// Providers, `[vm]`, the sources of secrets and fixed addresses are the user's alone, so they have no key here.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProjectFile {
    /// The names of the user's secrets that its sandboxes get.
    pub secrets: Vec<String>,
    pub sandbox: Sandbox,
    pub network: Network,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandbox {
    pub backend: Option<Backend>,
    pub mounts: Vec<NamedMount>,
    pub memory: Option<Size>,
    pub processes: Option<NonZeroU64>,
    pub image: Option<String>,
    pub cpus: Option<NonZeroU32>,
    pub disk: Option<Size>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub mode: Option<Mode>,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub private: Vec<Host>,
}

pub enum Standing {
    Absent,
    Trusted(Box<ProjectFile>),
    /// With the warning to give.
    Untrusted(String),
}

impl ProjectFile {
    pub fn path(root: &Path) -> PathBuf {
        root.join("steading.toml")
    }

    /// The same however the file's lines end, so that a checkout's settings do not undo the trust.
    pub fn text(root: &Path) -> Result<Option<String>> {
        let path = Self::path(root);
        let Ok(metadata) = path.symlink_metadata() else { return Ok(None) };
        ensure!(
            metadata.is_file() && metadata.len() <= MOST_BYTES,
            "{} is not a plain file of at most 64 KiB",
            path.display()
        );
        let text = std::fs::read_to_string(&path)
            .with_context(|| format!("could not read {} as UTF-8", path.display()))?;
        Ok(Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n")))
    }

    pub fn parse(text: &str, root: &Path) -> Result<Self> {
        let file: Self = config::parse(text, &Self::path(root))?;
        ensure!(
            file.sandbox.backend.is_none_or(Backend::isolates),
            "a project cannot choose the host back end"
        );
        Ok(file)
    }

    /// A file that is not trusted is not even parsed.
    pub fn standing(root: &Path, store: &Store) -> Result<Standing> {
        let Some(text) = Self::text(root).transpose() else { return Ok(Standing::Absent) };
        let state = match (text, store.trusted(&root.to_string_lossy())?) {
            (Ok(text), Some(trusted)) if text == trusted => {
                return Ok(Standing::Trusted(Box::new(Self::parse(&text, root)?)));
            }
            (_, Some(_)) => "has changed since you trusted it",
            (_, None) => "is not trusted",
        };
        Ok(Standing::Untrusted(format!(
            "steading.toml {state}, so it has no effect; `steading trust` shows it"
        )))
    }
}
