//! What the flags, the project's file and the config ask of a sandbox, in that order.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use diagnostic::problem;
use images::DEFAULT_IMAGE;
use sandbox::{Access, Backend, Mount};
use workspace::{Options, Project};

use crate::cli::SandboxFlags;
use crate::config::Config;
use crate::ending::bad_usage;
use crate::home::Home;
use crate::project_file::ProjectFile;
use crate::provisions::{Equipment, Provisions};
use crate::resources::Resources;

pub struct Choices {
    pub backend: Backend,
    pub mounts: Vec<Mount>,
    pub image: Option<String>,
    /// Without a name, it is then the default one.
    pub needs_image: bool,
    /// They are added to the image, if there is one.
    pub packages: Vec<String>,
    pub resources: Resources,
    include: Vec<PathBuf>,
}

impl Choices {
    pub fn new(
        home: &Home,
        config: &Config,
        project: &Project,
        flags: &SandboxFlags,
        own: &ProjectFile,
    ) -> Result<Self> {
        let (root, here) = (&project.root, &project.directory);
        if home.own_folders().contains(root) {
            let what =
                format!("{} is steading's own folder, which is never given to a sandbox", root.display());
            return Err(bad_usage(problem(what, "run steading in a project's folder")));
        }
        let backend = flags.backend.or(own.sandbox.backend).unwrap_or(config.sandbox.backend);
        let configured = config.sandbox.mounts.iter().map(|mount| mount.resolve(&home.settings, root));
        let configured = configured.chain(own.sandbox.mounts.iter().map(|mount| mount.resolve(root, root)));
        let mounts = configured.chain(flags.mounts.iter().map(|mount| mount.resolve(here, root)));
        let mounts: Vec<Mount> = mounts.collect::<Result<_>>().map_err(bad_usage)?;
        let is_pod = backend == Backend::Kubernetes;
        let usual = config.kubernetes.image.clone().filter(|_| is_pod).or(config.sandbox.image.clone());
        let image = flags.image.clone().or(own.sandbox.image.clone()).or(usual);
        let unfit = problem(
            "`packages` cannot be added to a cluster's image",
            "name an image that has them, or use `setup`",
        );
        ensure!(!is_pod || own.sandbox.packages.is_empty(), bad_usage(unfit));
        check_support(backend, flags, &mounts).map_err(bad_usage)?;
        Ok(Self {
            backend,
            mounts,
            image: image.filter(|_| backend.isolates()),
            needs_image: backend.is_vm() || backend.isolates() && !own.sandbox.packages.is_empty(),
            packages: [&config.sandbox.packages[..], &own.sandbox.packages].concat(),
            resources: Resources::of(&config.sandbox).overridden_by(&own.sandbox),
            include: Self::included(config, project, flags)?,
        })
    }

    /// The paths below the root that go in although they look like secrets.
    pub fn included(config: &Config, project: &Project, flags: &SandboxFlags) -> Result<Vec<PathBuf>> {
        let in_project = |path: &PathBuf| {
            let real = project
                .directory
                .join(path)
                .canonicalize()
                .with_context(|| format!("could not --include {}", path.display()))?;
            Ok(real
                .strip_prefix(&project.root)
                .with_context(|| format!("{} is not in the project", real.display()))?
                .to_owned())
        };
        let configured =
            config.workspace.include.iter().map(|path| Ok(path.strip_prefix(".").unwrap_or(path).to_owned()));
        flags.include.iter().map(in_project).chain(configured).collect::<Result<_>>().map_err(bad_usage)
    }

    /// For a copy that can be written to.
    pub fn options(&self, home: &Home) -> Options {
        let targets =
            self.mounts.iter().filter(|_| self.backend.isolates()).map(|mount| mount.target.clone());
        let foreign = targets.chain(home.own_folders()).chain([home.of_user()]).collect();
        Options { backend: self.backend, include: self.include.clone(), foreign, ..Options::default() }
    }

    /// On a first use this can take minutes, so every other input should have been checked.
    pub async fn equip(&self, provisions: Provisions<'_>) -> Result<Equipment> {
        let image = self
            .image
            .as_deref()
            .or((self.needs_image && self.backend != Backend::Kubernetes).then_some(DEFAULT_IMAGE));
        provisions.equip_for(self.backend, image, &self.packages, self.resources).await
    }
}

fn check_support(backend: Backend, flags: &SandboxFlags, mounts: &[Mount]) -> Result<()> {
    if !backend.isolates() {
        ensure!(flags.image.is_none(), "the host back end cannot run in an image");
        if let Some(moved) = mounts.iter().find(|mount| mount.source != mount.target) {
            bail!("the host back end cannot show anything at {}", moved.target.display());
        }
    }
    let kind = if backend.is_vm() { "VM" } else { "pod" };
    match mounts.iter().find(|mount| mount.access == Access::Writable && backend.is_machine()) {
        Some(mount) => Err(problem(
            format!(
                "a {kind} shares no folder with the host, so it cannot write to {}",
                mount.source.display()
            ),
            "files that it leaves in /output are kept; or use `--sandbox bwrap`",
        )),
        None => Ok(()),
    }
}
