//! A project's `steading.toml`. It grants nothing until `steading trust` has shown and recorded it.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use broker::policy::{Host, Mode, Rule, Size};
use sandbox::Backend;
use serde::{Deserialize, Serialize};
use store::Store;

use crate::cli::Grants;
use crate::config;
use crate::ending::unmarked;
use crate::mount::NamedMount;
use crate::named::{Port, check_name};

const MOST_BYTES: u64 = 64 << 10;

/// Providers, `[vm]`, the sources of secrets and fixed addresses are the user's alone, so they have no key here.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProjectFile {
    /// The names of the user's secrets that its sandboxes get.
    pub secrets: Vec<String>,
    /// Documents that every agent is told to read, from the root.
    pub context: Vec<String>,
    pub sandbox: Sandbox,
    pub network: Network,
    pub repositories: Vec<Repository>,
    #[serde(rename = "loop")]
    pub loops: config::Loops,
}

/// One that is cloned into a named sandbox. It is stored, so this shape may only grow.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Repository {
    pub url: String,
    pub branch: Option<String>,
    name: Option<String>,
}

impl Repository {
    /// That of its folder in the project's root.
    pub fn name(&self) -> &str {
        let last = || {
            self.url
                .trim_end_matches('/')
                .rsplit(['/', ':'])
                .next()
                .unwrap_or_default()
                .trim_end_matches(".git")
        };
        self.name.as_deref().unwrap_or_else(last)
    }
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
    pub packages: Vec<String>,
    /// These two are for named sandboxes.
    pub setup: Vec<String>,
    pub ports: Vec<Port>,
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
        Ok(Some(text_file::plain(&text)))
    }

    pub fn parse(text: &str, root: &Path) -> Result<Self> {
        let file: Self = config::parse(text, &Self::path(root))?;
        ensure!(
            file.sandbox.backend.is_none_or(Backend::isolates),
            "a project cannot choose the host back end"
        );
        for (place, repository) in file.repositories.iter().enumerate() {
            let name = repository.name();
            check_name(name).map_err(unmarked).context("a repository needs a `name`")?;
            ensure!(
                file.repositories[..place].iter().all(|other| other.name() != name),
                "two repositories are called {name}; give one a `name`"
            );
            let url = &repository.url;
            ensure!(
                sandbox::secret_files::without_userinfo(url) == *url,
                "the URL of {name} holds a login; name a secret under `secrets` instead"
            );
        }
        Ok(file)
    }

    /// Beside the flags', for a named sandbox: its secrets, and reading the repositories that it is to clone.
    pub fn lasting_grants(&self) -> Grants {
        let over_http = self.repositories.iter().filter(|repository| repository.url.starts_with("http"));
        let allow = over_http
            .flat_map(|repository| format!("READ {}/**", repository.url.trim_end_matches('/')).parse());
        Grants { allow: allow.collect(), secrets: self.secrets.clone() }
    }

    /// What an agent is told of the context documents, and of the `clones` in its sandbox.
    pub fn pointers(&self, clones: &[Repository]) -> Option<String> {
        let names: Vec<_> = clones.iter().map(|clone| format!("{}/", clone.name())).collect();
        let documents = (!self.context.is_empty()).then(|| {
            format!("Before you work, read these, from the project's root: {}", self.context.join(", "))
        });
        let clones = (!names.is_empty()).then(|| {
            format!(
                "These folders are repositories of their own, and may have their own AGENTS.md: {}",
                names.join(", ")
            )
        });
        [documents, clones].into_iter().flatten().reduce(|first, second| format!("{first}\n{second}"))
    }

    /// Empty unless it is trusted.
    pub fn in_force(root: &Path, store: &Store) -> Result<Self> {
        Ok(match Self::standing(root, store)? {
            Standing::Trusted(file) => *file,
            _ => Self::default(),
        })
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
