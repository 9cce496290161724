//! What a named sandbox is, as `up` last settled it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sandbox::{Backend, Mount};
use serde::{Deserialize, Serialize};
use workspace::Project;

use super::Port;
use crate::cli::{Grants, SandboxFlags};
use crate::project_file::{ProjectFile, Repository};
use crate::resources::Resources;

const FILE: &str = "sandbox.json";

/// It is stored, so this shape may only grow.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub root: PathBuf,
    pub directory: PathBuf,
    /// All that `up` has been given so far.
    pub flags: SandboxFlags,
    pub own_ports: Vec<Port>,
    /// The project's steading.toml, as it was last trusted.
    pub project_file: String,
    pub launch: Launch,
    /// With the project's.
    pub ports: Vec<Port>,
    pub clones: Vec<Repository>,
    /// The set-up commands that have run on this image.
    pub set_up: Vec<String>,
}

/// A change to any of this takes a restart.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub backend: Backend,
    /// Its name, for people, and its id.
    pub image: Option<(String, String)>,
    /// In place of that, the one that a cluster pulls.
    #[serde(default)]
    pub pod_image: Option<String>,
    pub resources: Resources,
    pub mounts: Vec<Mount>,
    pub grants: Grants,
    /// The agents that every program in it can start.
    #[serde(default)]
    pub vendors: BTreeSet<String>,
}

impl Record {
    pub(super) fn load(state: &Path) -> Result<Self> {
        let file = state.join(FILE);
        serde_json::from_slice(&fs_err::read(&file)?)
            .with_context(|| format!("{} is damaged", file.display()))
    }

    pub(super) fn save(&self, state: &Path) -> Result<()> {
        workspace::save(&state.join(FILE), self)
    }

    pub fn project(&self) -> Project {
        Project { root: self.root.clone(), directory: self.directory.clone() }
    }

    pub fn project_file(&self) -> Result<ProjectFile> {
        ProjectFile::parse(&self.project_file, &self.root)
    }

    pub fn image_id(&self) -> Option<&str> {
        self.launch.image.as_ref().map(|(_, id)| id.as_str())
    }
}
