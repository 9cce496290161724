//! A sandbox before anything of it exists.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use diagnostic::problem;
use sandbox::{Backend, Mount, Spec};
use wire::Confinement;
use workspace::{Options, Planning, Project, Storage};

use super::current_project;
use crate::cli::SandboxFlags;
use crate::config::{self, Config};
use crate::ending::bad_usage;
use crate::home::Home;
use crate::network::Wiring;
use crate::project_file::{ProjectFile, Standing};

/// What the flags and the config ask of a sandbox, checked before anything is made.
pub struct Blueprint {
    pub project: Project,
    pub(super) planning: Planning,
    pub(super) mounts: Vec<Mount>,
    pub(super) limits: Confinement,
    pub wiring: Wiring,
    /// Why the project's own file has no effect.
    pub(super) distrust: Option<String>,
}

impl Blueprint {
    /// `searches` for the built-in agent, which alone has the tool.
    pub fn new(home: &Home, config: &Config, flags: &SandboxFlags, searches: bool) -> Result<Self> {
        let project = current_project(home)?;
        let (root, here) = (&project.root, &project.directory);
        if home.own_folders().contains(root) {
            let what =
                format!("{} is steading's own folder, which is never given to a sandbox", root.display());
            return Err(bad_usage(problem(what, "run steading in a project's folder")));
        }
        // Most projects have no file, and then the log is not needed before the scan has started.
        let early = ProjectFile::path(root).symlink_metadata().is_ok().then(|| home.store()).transpose()?;
        let (own, distrust) = match early
            .as_ref()
            .map(|store| ProjectFile::standing(root, store))
            .transpose()
            .map_err(bad_usage)?
        {
            Some(Standing::Trusted(file)) => (*file, None),
            Some(Standing::Untrusted(warning)) => (ProjectFile::default(), Some(warning)),
            Some(Standing::Absent) | None => (ProjectFile::default(), None),
        };
        let backend = flags.backend.or(own.sandbox.backend).unwrap_or(config.sandbox.backend);
        let configured = config.sandbox.mounts.iter().map(|mount| mount.resolve(&home.settings, root));
        let configured = configured.chain(own.sandbox.mounts.iter().map(|mount| mount.resolve(root, root)));
        let mounts = configured.chain(flags.mounts.iter().map(|mount| mount.resolve(here, root)));
        let mounts: Vec<Mount> = mounts.collect::<Result<_>>().map_err(bad_usage)?;
        if let Some(moved) = mounts.iter().find(|mount| !backend.isolates() && mount.source != mount.target) {
            return Err(bad_usage(anyhow!(
                "the host back end cannot show anything at {}",
                moved.target.display()
            )));
        }

        let in_project = |path: &PathBuf| {
            let real = here
                .join(path)
                .canonicalize()
                .with_context(|| format!("could not --include {}", path.display()))?;
            Ok(real
                .strip_prefix(root)
                .with_context(|| format!("{} is not in the project", real.display()))?
                .to_owned())
        };
        let mut include =
            flags.include.iter().map(in_project).collect::<Result<Vec<_>>>().map_err(bad_usage)?;
        include.extend(
            config.workspace.include.iter().map(|path| path.strip_prefix(".").unwrap_or(path).to_owned()),
        );
        let targets = mounts.iter().filter(|_| backend.isolates()).map(|mount| mount.target.clone());
        let foreign = targets.chain(home.own_folders()).chain([home.of_user()]).collect();
        let planning =
            Planning::start(&project, Options { backend, in_place: flags.in_place, include, foreign });
        let (memory, processes) = (
            own.sandbox.memory.or(config.sandbox.memory),
            own.sandbox.processes.or(config.sandbox.processes),
        );
        let limits = config::Sandbox { memory, processes, ..Default::default() }.confinement();
        let wiring = Wiring::new(home, config, root, &own, flags, searches).map_err(bad_usage)?;
        Ok(Self { project, planning, mounts, limits, wiring, distrust })
    }
}

impl Home {
    /// A sandbox with nothing of a project in it yet.
    pub fn bare_sandbox(&self, backend: Backend, storage: &Storage, limits: Confinement) -> Result<Spec> {
        Ok(Spec {
            backend,
            account: self.account.clone(),
            guest: std::env::current_exe().context("could not find steading's own executable")?,
            folder: storage.sandbox(),
            output: storage.guest_output(),
            directory: "/".into(),
            mounts: Vec::new(),
            hidden: self.own_folders(),
            limits,
            overlays: false,
            network: sandbox::Network::default(),
        })
    }
}
