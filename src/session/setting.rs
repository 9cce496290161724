//! What whoever works in a sandbox needs to know of it.

use std::path::PathBuf;

use anyhow::Result;
use broker::Gate;
use broker::policy::Rule;
use diagnostic::problem;
use sandbox::{Backend, Spec};
use serde::{Deserialize, Serialize};

use crate::cli::SandboxFlags;
use crate::ending::bad_usage;
use crate::network::SEARCH_SECRET;

/// Its paths are as the guest sees them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setting {
    pub backend: Backend,
    pub root: PathBuf,
    pub directory: PathBuf,
    pub output: PathBuf,
    pub temporary: PathBuf,
    /// The workspace's folder on the host, where that is a copy which another sandbox can share.
    pub copy: Option<PathBuf>,
    pub has_image: bool,
    pub has_network: bool,
    /// Each one's name, its variable, and the rules for its use.
    pub secrets: Vec<(String, String, Vec<String>)>,
    pub search_placeholder: Option<String>,
    /// The words that run the guest.
    pub guest: Vec<String>,
}

impl Setting {
    pub fn of(spec: &Spec, gate: &Gate, root: PathBuf) -> Result<Self> {
        let policy = gate.policy()?;
        let own = policy
            .secrets
            .iter()
            .filter(|(name, _)| *name != SEARCH_SECRET && gate.placeholder(name).is_some());
        let secrets = own.map(|(name, secret)| {
            (name.clone(), secret.variable(name), secret.rules().iter().map(Rule::to_string).collect())
        });
        let copy = spec.mounts.iter().find(|mount| mount.target == root && mount.source != root);
        Ok(Self {
            backend: spec.backend,
            copy: copy.filter(|_| !spec.backend.is_machine()).map(|mount| mount.source.clone()),
            root,
            directory: spec.directory.clone(),
            output: spec.output_inside().to_owned(),
            temporary: spec.temporary_inside(),
            has_image: spec.has_image(),
            has_network: !spec.network.is_sealed,
            secrets: secrets.collect(),
            search_placeholder: gate.placeholder(SEARCH_SECRET).map(str::to_owned),
            guest: spec.guest_command(),
        })
    }

    /// For the named sandbox `name`, which is as `up` has made it.
    pub fn check(&self, flags: &SandboxFlags, name: &str) -> Result<()> {
        let lacks = |wanted: &String| !self.secrets.iter().any(|(name, ..)| name == wanted);
        let unfit = [
            ("--sandbox", flags.backend.is_some_and(|backend| backend != self.backend)),
            ("--image", flags.image.is_some()),
            ("--in-place", flags.in_place),
            ("--mount", !flags.mounts.is_empty()),
            ("--include", !flags.include.is_empty()),
            ("--secret", flags.grants.secrets.iter().any(lacks)),
        ];
        match unfit.iter().find(|(_, is_unfit)| *is_unfit) {
            Some((flag, _)) => Err(bad_usage(problem(
                format!("{flag} cannot change a sandbox that is up"),
                format!("give it to `steading up {name}`"),
            ))),
            None => Ok(()),
        }
    }
}
