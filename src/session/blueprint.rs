//! A sandbox before anything of it exists.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandbox::pod::Pod;
use sandbox::vm::Vm;
use sandbox::{Access, Mount, Prepared, Spec};
use store::Store;
use workspace::{Options, Planning, Project, Storage};

use super::{Berth, Choices, current_project};
use crate::cli::SandboxFlags;
use crate::config::Config;
use crate::ending::bad_usage;
use crate::home::Home;
use crate::network::Wiring;
use crate::project_file::{ProjectFile, Standing};
use crate::provisions::{Equipment, Provisions};

/// After this long, the project may no longer be as it was scanned.
const SCAN_LIFETIME: Duration = Duration::from_secs(1);

/// What the flags and the config ask of a sandbox, checked before anything is made.
pub struct Blueprint {
    pub project: Project,
    pub(super) planning: Planning,
    pub(super) choices: Choices,
    pub(super) pointers: Option<String>,
    /// What `--in-place` means for a VM, which cannot reach the real folder.
    pub(super) applies_at_end: bool,
    pub wiring: Wiring,
    /// Why the project's own file has no effect.
    pub(super) distrust: Option<String>,
    /// What it is for, if that is one command. It is recorded while the sandbox starts.
    pub command: Option<Vec<String>>,
    /// Its command is all that runs, so nothing waits for the workspace to reach a machine's disk.
    pub is_in_a_hurry: bool,
    /// A machine that is starting already.
    pub(super) prepared: Option<Prepared>,
}

impl Blueprint {
    /// `searches` for the built-in agent, which alone has the tool.
    pub fn new(home: &Home, config: &Config, flags: &SandboxFlags, searches: bool) -> Result<Self> {
        Self::of(home, config, current_project(home)?, flags, searches, &[])
    }

    /// `foreign` are folders in the project that stay out.
    pub fn of(
        home: &Home,
        config: &Config,
        project: Project,
        flags: &SandboxFlags,
        searches: bool,
        foreign: &[PathBuf],
    ) -> Result<Self> {
        let root = &project.root;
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
        let choices = Choices::new(home, config, &project, flags, &own)?;
        let applies_at_end = flags.in_place && choices.backend.is_machine();
        let mut options = Options { in_place: flags.in_place && !applies_at_end, ..choices.options(home) };
        options.foreign.extend_from_slice(foreign);
        let planning = Planning::start(&project, options);
        let mut wiring = Wiring::new(home, config, root, &own, &flags.grants, searches).map_err(bad_usage)?;
        if flags.is_offline {
            wiring.go_offline();
        }
        Ok(Self {
            project,
            planning,
            choices,
            pointers: own.pointers(&[]),
            applies_at_end,
            wiring,
            distrust,
            command: None,
            is_in_a_hurry: false,
            prepared: None,
        })
    }

    /// For as long as a plan has not been accepted.
    pub fn forbid_changes(&mut self) -> Result<()> {
        ensure!(
            self.planning.options.backend.isolates(),
            "the host back end cannot keep the workspace read-only, as `approval = \"review\"` needs"
        );
        self.planning.options.is_read_only = true;
        self.close_mounts();
        self.wiring.forbid_writes();
        Ok(())
    }

    pub fn close_mounts(&mut self) {
        self.choices.mounts.iter_mut().for_each(|mount| mount.access = Access::ReadOnly);
    }

    pub async fn equip(&mut self, provisions: Provisions<'_>) -> Result<Equipment> {
        let (began, options) = (Instant::now(), &mut self.planning.options);
        let equipment = self.choices.equip(provisions).await?;
        options.image = equipment.image.as_ref().map(|image| image.id.clone());
        if began.elapsed() > SCAN_LIFETIME {
            self.planning = Planning::start(&self.project, options.clone());
        }
        Ok(equipment)
    }

    /// A virtual machine takes longer to start than all else, so it starts while the log opens.
    pub async fn open_store(&mut self, home: &Home, equipment: &Equipment, berth: &Berth) -> Result<Store> {
        if !equipment.backend.is_vm() {
            return home.store();
        }
        let prepared =
            self.prepared.insert(home.bare_sandbox(equipment.clone(), &berth.storage()?)?.prepare());
        let home = home.clone();
        prepared.meanwhile(move || home.store()).await?
    }
}

impl Home {
    /// One that starts again and again on the same files, with its workspace at `root`.
    pub fn lasting_sandbox(
        &self,
        equipment: Equipment,
        storage: &Storage,
        root: &Path,
        mounts: impl IntoIterator<Item = Mount>,
    ) -> Result<Spec> {
        let mut spec = self.bare_sandbox(equipment, storage)?;
        spec.mounts = storage.lasting_mounts(root)?.into_iter().chain(mounts).collect();
        (spec.directory, spec.overlays, spec.is_lasting) = (root.to_owned(), true, true);
        // An overlay's work folder serves once, and nothing in /run may outlast a start.
        let mut leftovers = spec
            .folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| !crate::named::is_kept(entry));
        leftovers.try_for_each(|entry| workspace::remove_tree(&entry.path())).map(|()| spec)
    }

    /// A sandbox with nothing of a project in it yet.
    pub fn bare_sandbox(
        &self,
        Equipment { backend, limits, image, vm, pod }: Equipment,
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
            is_lasting: false,
            executables: None,
            lodger: None,
            vm: vm.map(|vm| Vm { disk: storage.disk(), ..vm }),
            pod: pod.map(|pod| Pod { record: storage.disk(), ..pod }),
        })
    }
}
