//! What a sandbox may need beyond the host's system: an image, a kernel and a VMM. Whatever is missing is
//! prepared when it is first needed, once.

mod build;

use std::io::{Read, Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use broker::Upstream;
use diagnostic::{Advise, did_you_mean, problem};
use images::kernel::KernelDraft;
use images::{DEFAULT_IMAGE, Downloads, FALLBACK_BASE, Progress, Recipe, Shelf, apt, take_turn};
use sandbox::pod::Pod;
use sandbox::vm::{self, Kernel, Vm, arch};
use sandbox::{Backend, Image};
use store::{Filter, Work};
use wire::Confinement;
use workspace::Storage;

pub use self::build::Build;
use crate::cli::Grants;
use crate::config::{self, Config};
use crate::ending::bad_usage;
use crate::home::Home;
use crate::named::Named;
use crate::resources::Resources;
use crate::session::{Errand, Steps};

#[derive(Clone, Copy)]
pub struct Provisions<'a> {
    pub home: &'a Home,
    pub config: &'a Config,
}

/// A back end with all that it needs.
#[derive(Clone)]
pub struct Equipment {
    pub backend: Backend,
    pub limits: Confinement,
    pub image: Option<Image>,
    /// Its disk is still to be named.
    pub vm: Option<Vm>,
    /// And so is its record.
    pub pod: Option<Pod>,
}

impl Provisions<'_> {
    pub fn shelf(self) -> Shelf {
        Shelf::new(self.home.data.join("images"))
    }

    /// A virtual machine without an `image` gets the default one.
    pub async fn equip(
        self,
        backend: Backend,
        image: Option<&str>,
        resources: Resources,
    ) -> Result<Equipment> {
        self.equip_for(backend, image.or(backend.is_vm().then_some(DEFAULT_IMAGE)), &[], resources).await
    }

    /// The `packages` are added to the image, which is built once for each list.
    pub async fn equip_for(
        self,
        backend: Backend,
        image: Option<&str>,
        packages: &[String],
        resources: Resources,
    ) -> Result<Equipment> {
        // What is quick to find wanting comes before what takes minutes.
        resources.check(backend).map_err(bad_usage)?;
        if backend == Backend::Kubernetes {
            return Ok(self.equip_pod(image, resources));
        } else if backend.is_vm() {
            self.monitor(backend).await?;
        }
        let image = match image {
            Some(name) if packages.is_empty() => Some(self.image(name).await?),
            Some(name) => Some(Box::pin(self.with_packages(name, packages)).await?),
            None => None,
        };
        self.equip_with(backend, image, resources).await
    }

    pub async fn equip_with(
        self,
        backend: Backend,
        image: Option<Image>,
        resources: Resources,
    ) -> Result<Equipment> {
        if backend == Backend::Kubernetes {
            ensure!(image.is_none(), "a pod cannot run in one of steading's own images");
            return Ok(self.equip_pod(None, resources));
        }
        let mut equipment =
            Equipment { backend, limits: resources.confinement(backend), image, vm: None, pod: None };
        if let Some(image) = equipment.image.as_ref().filter(|_| backend.is_vm()) {
            let (monitor, kernel) = (self.monitor(backend).await?, Box::pin(self.kernel()).await?);
            self.shelf().prepare_disk(image, &self.home.account)?;
            equipment.vm = Some(Vm {
                monitor,
                kernel,
                cpus: resources.cpus(),
                disk_bytes: resources.disk_bytes(&self.home.data),
                disk: PathBuf::new(),
                kvm_note: self.kvm_note(),
                uses_snapshot: self.config.vm.snapshots,
            });
        }
        Ok(equipment)
    }

    /// `image` is one that the cluster can pull.
    pub fn equip_pod(self, image: Option<&str>, resources: Resources) -> Equipment {
        let (backend, settings) = (Backend::Kubernetes, self.config.kubernetes.clone());
        let pod = Pod {
            image: image.or(settings.image.as_deref()).unwrap_or(sandbox::pod::DEFAULT_IMAGE).to_owned(),
            settings,
            cpus: resources.cpus.map(Into::into),
            disk_bytes: resources.volume_bytes(),
            record: PathBuf::new(),
            is_taken_over: false,
        };
        Equipment { backend, limits: resources.confinement(backend), image: None, vm: None, pod: Some(pod) }
    }

    /// One of ours is built, and one that is named like a registry's is pulled.
    pub async fn image(self, name: &str) -> Result<Image> {
        images::check_name(name).map_err(bad_usage)?;
        let (shelf, built_in) = (self.shelf(), Recipe::built_in());
        if let Some(image) = shelf.named(name)? {
            return Ok(image);
        }
        let image = if let Some(text) = built_in.get(name) {
            let _turn = take_turn(&self.vm_folder().join(format!("{name}.lock")), "the image")?;
            let recipe = config::parse(text, name.as_ref())?;
            let build = Build {
                name,
                recipe,
                backend: Backend::Bwrap,
                grants: &Grants::default(),
                is_fresh: false,
                is_shown: false,
            };
            Box::pin(self.build(build)).await.with_context(|| format!("could not build the image {name}"))?
        } else if name.contains(['/', ':']) {
            self.pull(name).await?
        } else {
            let known = shelf.names();
            let guess = did_you_mean(name, known.keys().map(String::as_str).chain(built_in.into_keys()));
            let hint = format!(
                "{guess}`steading image ls` lists them, and `steading image pull {name}` gets a registry's"
            );
            return Err(bad_usage(problem(format!("there is no image `{name}`"), hint)));
        };
        shelf.name(name, &image).map(|()| image)
    }

    /// It gets a name, so that it is kept.
    async fn with_packages(self, base: &str, packages: &[String]) -> Result<Image> {
        let recipe = Recipe { base: Some(base.to_owned()), packages: packages.to_vec(), ..Recipe::default() };
        recipe.check().map_err(bad_usage)?;
        let name = format!("{base}-with-{:.8}", recipe.key(None)?);
        let _turn = take_turn(&self.vm_folder().join("packages.lock"), "an image")?;
        let build = Build {
            name: &name,
            recipe,
            backend: Backend::Bwrap,
            grants: &Grants::default(),
            is_fresh: false,
            is_shown: false,
        };
        let image = self
            .build(build)
            .await
            .with_context(|| format!("could not add {} to the image {base}", packages.join(", ")))?;
        self.shelf().name(&name, &image).map(|()| image)
    }

    pub async fn pull(self, reference: &str) -> Result<Image> {
        self.shelf()
            .pull(reference, &self.downloads()?)
            .await
            .with_context(|| format!("could not pull {reference}"))
    }

    /// Frees the images that nothing needs any more. Returns how many without a name are left.
    pub fn sweep(self) -> Result<usize> {
        let unsaved =
            self.home.store()?.sessions(&Filter { work: Some(Work::Unknown), ..Filter::default() })?;
        let image_of = |session: &store::Session| {
            Storage::new(self.home.session_folder(&session.id)).manifest().ok()??.image
        };
        let lasting = Named::all(self.home).into_iter().flat_map(|named| named.images());
        self.shelf().sweep(&unsaved.iter().filter_map(image_of).chain(lasting).collect::<Vec<_>>())
    }

    pub fn kernel_place(self) -> Kernel {
        Kernel(self.vm_folder().join("kernel"))
    }

    pub async fn kernel(self) -> Result<Kernel> {
        let kernel = self.kernel_place();
        if !kernel.0.exists() {
            let _turn = take_turn(&self.vm_folder().join("kernel.lock"), "the kernel")?;
            if !kernel.0.exists() {
                let unpacked = self.download_kernel(|package| KernelDraft::unpack(&kernel, package)).await;
                unpacked
                    .and_then(|draft| draft.install(&kernel, &self.home.account))
                    .context("could not get a kernel")?;
            }
        }
        Ok(kernel)
    }

    pub fn kvm_note(self) -> PathBuf {
        self.vm_folder().join("kvm-does-not-work")
    }

    /// The configured one, or else the one on the PATH, or else our own copy.
    pub fn find_firecracker(self) -> Option<PathBuf> {
        let configured = self
            .config
            .vm
            .firecracker
            .as_ref()
            .map(|path| broker::configured_path(path, &self.home.settings));
        let own = Some(self.own_firecracker()).filter(|own| own.exists());
        let has_own = own.is_some();
        let is_better = |found: &PathBuf| !has_own || vm::check_version(&self.home.account, found).is_ok();
        configured.or_else(|| self.home.account.find("firecracker").filter(is_better).or(own))
    }

    pub async fn install_firecracker(self) -> Result<PathBuf> {
        let (own, downloads) = (self.own_firecracker(), self.downloads()?);
        let installed =
            self.config.vm.release.install(&downloads, &own).await.context("could not download Firecracker");
        installed
            .map(|()| own)
            .hint("try again, or install it yourself and name it as `firecracker` under [vm] in config.toml")
    }

    pub async fn monitor(self, backend: Backend) -> Result<PathBuf> {
        arch::check()?;
        if backend == Backend::Qemu {
            let configured =
                self.config.vm.qemu.as_ref().map(|path| broker::configured_path(path, &self.home.settings));
            let missing = || {
                problem(format!("{} is not installed", arch::QEMU), sandbox::install_hint(arch::QEMU_PACKAGE))
            };
            return configured.or_else(|| self.home.account.find(arch::QEMU)).ok_or_else(missing);
        }
        vm::check_kvm()?;
        match self.find_firecracker() {
            Some(found) => Ok(found),
            None => self.install_firecracker().await,
        }
    }

    fn has_apt(self) -> bool {
        self.home.account.find("apt-get").is_some()
    }

    async fn download_kernel<T>(self, consume: impl FnOnce(&mut dyn Read) -> Result<T>) -> Result<T> {
        if self.has_apt() {
            Progress::announce("Downloading a kernel with apt");
            return apt::run_here(&apt::kernel(), &self.home.data.join("downloads/kernel"), consume);
        }
        let image = Some(Box::pin(self.image(FALLBACK_BASE)).await?);
        let equipment = self.equip_with(Backend::Bwrap, image, Resources::default()).await?;
        let (mut package, _progress) =
            (tempfile::tempfile_in(&self.home.data)?, Progress::waiting("Downloading a kernel"));
        let download = async |steps: Steps<'_>| {
            steps.run("download", apt::kernel(), |bytes| Ok(package.write_all(bytes)?)).await
        };
        Errand::carry_out(self, "download a kernel", equipment, &Grants::default(), download).await?;
        package.rewind()?;
        consume(&mut package)
    }

    fn downloads(self) -> Result<Downloads> {
        let upstream = Upstream::new(&self.config.upstream(&self.home.settings))?;
        Ok(Downloads { folder: self.home.data.join("downloads"), upstream })
    }

    fn own_firecracker(self) -> PathBuf {
        self.vm_folder().join("firecracker")
    }

    fn vm_folder(self) -> PathBuf {
        self.home.data.join("vm")
    }
}
