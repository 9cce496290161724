//! Turning a distribution's kernel package into what a VMM boots.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sandbox::Account;
use sandbox::vm::{Kernel, arch, disk};
use tree::Tree;
use workspace::remove_tree;

use crate::Progress;
use crate::modules::Modules;
use crate::workshop::Workshop;

/// Those that are not built in lead to the disks and the link.
const BOOT_MODULES: &[&str] = &[
    "virtio_mmio",
    "virtio_blk",
    "virtio_console",
    "vmw_vsock_virtio_transport",
    "crc32c_generic",
    "ext4",
    "overlay",
];

/// A kernel that is being prepared.
pub struct KernelDraft(Workshop);

impl KernelDraft {
    /// `package` is a tar stream with `boot/vmlinuz-VERSION` and `lib/modules/VERSION`, the latter perhaps below `usr`.
    pub fn unpack(kernel: &Kernel, package: impl Read) -> Result<Self> {
        let workshop = Workshop::new(kernel.0.parent().context("the kernel has no folder")?)?;
        fs_err::create_dir(workshop.folder.join("package"))?;
        Tree::at(&workshop.folder.join("package"))?.unpack(package)?;
        Ok(Self(workshop))
    }

    pub fn install(self, kernel: &Kernel, account: &Account) -> Result<()> {
        let _progress = Progress::waiting("Preparing the kernel");
        let (folder, draft) = (&self.0.folder, Kernel(self.0.folder.clone()));
        let package = Tree::at(&folder.join("package"))?;
        let version = |name: PathBuf| Some(name.file_name()?.to_str()?.strip_prefix("vmlinuz-")?.to_owned());
        let version = package
            .list("boot".as_ref())
            .into_iter()
            .filter_map(version)
            .max()
            .context("the package holds no kernel")?;

        let mut image = Vec::new();
        package.read(&Path::new("boot").join(format!("vmlinuz-{version}")))?.read_to_end(&mut image)?;
        let (payload, size) = arch::kernel_payload(&image)?;
        let written = io::copy(
            &mut tree::decompressed(payload)?.take(size),
            &mut fs_err::File::create(draft.executable())?,
        )?;
        ensure!(written == size, "the kernel is compressed in an unknown way");

        let roots =
            ["lib", "usr/lib"].map(|top| Path::new(top).join("modules").join(&version).join("kernel"));
        let modules = Modules::extract(
            &package,
            roots.iter().find(|root| package.has(root)).context("the package holds no modules")?,
            folder.join("loose"),
        )?;
        modules.link_in_order(BOOT_MODULES, &draft.boot_modules())?;
        disk::create_from(
            account,
            &folder.join("loose"),
            wire::machine::MODULES_LABEL,
            &[],
            &draft.modules(),
        )?;
        fs_err::write(folder.join("version"), version)?;
        ["package", "loose"].iter().try_for_each(|name| remove_tree(&folder.join(name)))?;
        self.0.finish(&kernel.0).map(drop)
    }
}

/// `None` unless it is installed.
pub fn version(kernel: &Kernel) -> Option<String> {
    std::fs::read_to_string(kernel.0.join("version")).ok()
}
