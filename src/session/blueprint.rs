//! A sandbox before anything of it exists.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use diagnostic::problem;
use sandbox::vm::Vm;
use sandbox::{Access, Backend, Mount, Spec};
use workspace::{Options, Planning, Project, Storage};

use super::current_project;
use crate::cli::SandboxFlags;
use crate::config::Config;
use crate::ending::bad_usage;
use crate::home::Home;
use crate::network::Wiring;
use crate::project_file::{ProjectFile, Standing};
use crate::provisions::{Equipment, Provisions};
use crate::resources::Resources;

/// After this long, the project may no longer be as it was scanned.
const SCAN_LIFETIME: Duration = Duration::from_secs(1);

/// What the flags and the config ask of a sandbox, checked before anything is made.
pub struct Blueprint {
    pub project: Project,
    pub(super) planning: Planning,
    pub(super) mounts: Vec<Mount>,
    /// What `--in-place` means for a VM, which cannot reach the real folder.
    pub(super) applies_at_end: bool,
    image: Option<String>,
    resources: Resources,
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
        let image = flags.image.clone().or(own.sandbox.image.clone()).or(config.sandbox.image.clone());
        let image = image.filter(|_| backend.isolates());
        check_support(backend, flags, &mounts).map_err(bad_usage)?;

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
        let applies_at_end = flags.in_place && backend.is_machine();
        let planning = Planning::start(
            &project,
            Options {
                backend,
                image: None,
                is_read_only: false,
                in_place: flags.in_place && !applies_at_end,
                include,
                foreign,
            },
        );
        let resources = Resources::of(&config.sandbox).overridden_by(&own.sandbox);
        let wiring = Wiring::new(home, config, root, &own, &flags.grants, searches).map_err(bad_usage)?;
        Ok(Self { project, planning, mounts, applies_at_end, image, resources, wiring, distrust })
    }

    /// For as long as a plan has not been accepted.
    pub fn forbid_changes(&mut self) -> Result<()> {
        ensure!(
            self.planning.options.backend.isolates(),
            "the host back end cannot keep the workspace read-only, as `approval = \"review\"` needs"
        );
        self.planning.options.is_read_only = true;
        self.mounts.iter_mut().for_each(|mount| mount.access = Access::ReadOnly);
        self.wiring.forbid_writes();
        Ok(())
    }

    /// On a first use this can take minutes, so every other input should have been checked.
    pub async fn equip(&mut self, provisions: Provisions<'_>) -> Result<Equipment> {
        let (began, options) = (Instant::now(), &mut self.planning.options);
        let equipment = provisions.equip(options.backend, self.image.as_deref(), self.resources).await?;
        options.image = equipment.image.as_ref().map(|image| image.id.clone());
        if began.elapsed() > SCAN_LIFETIME {
            self.planning = Planning::start(&self.project, options.clone());
        }
        Ok(equipment)
    }
}

fn check_support(backend: Backend, flags: &SandboxFlags, mounts: &[Mount]) -> Result<()> {
    if !backend.isolates() {
        ensure!(flags.image.is_none(), "the host back end cannot run in an image");
        if let Some(moved) = mounts.iter().find(|mount| mount.source != mount.target) {
            bail!("the host back end cannot show anything at {}", moved.target.display());
        }
    }
    match mounts.iter().find(|mount| mount.access == Access::Writable && backend.is_machine()) {
        Some(mount) => Err(problem(
            format!("a VM shares no folder with the host, so it cannot write to {}", mount.source.display()),
            "files that it leaves in /output are kept; or use `--sandbox bwrap`",
        )),
        None => Ok(()),
    }
}

impl Home {
    /// A sandbox with nothing of a project in it yet.
    pub fn bare_sandbox(
        &self,
        Equipment { backend, limits, image, vm }: Equipment,
        storage: &Storage,
    ) -> Result<Spec> {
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
            image,
            vm: vm.map(|vm| Vm { disk: storage.disk(), ..vm }),
        })
    }
}
