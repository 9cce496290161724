//! The virtual machine back ends. Both boot one kernel, image and guest, with three disks and no network
//! device, and share no folder with the host.

pub mod arch;
mod clone_memory;
pub mod disk;
mod firecracker;
mod initramfs;
mod jail;
mod monitor;
mod parking;
mod qemu;
mod rehearsal;
mod snapshot;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use diagnostic::{Advise, problem};
use rustix::rand::GetRandomFlags;
use wire::link::{Incoming, Link};
use wire::machine::Machine;

pub use self::firecracker::check_version;
pub(crate) use self::jail::Jail;
pub use self::monitor::Logs;
pub(crate) use self::monitor::Monitor;
pub use self::parking::{is_parked, memory_folder};
use crate::libraries::Kit;
use crate::{Access, Backend, Image, Mount, Spec};

/// As the VMM sees them. A snapshot names its disks, so every clone has its own under the same name.
const KERNEL: &str = "/vm/kernel";
const INITRAMFS: &str = "/vm/initramfs";
const OWN_DISK: &str = "/vm/own";
const SHARED_DISKS: [&str; 2] = ["/vm/image", "/vm/modules"];
const KVM: &str = "/dev/kvm";

/// What a virtual machine needs beyond a [`Spec`].
#[derive(Debug, Clone)]
pub struct Vm {
    /// The executable of Firecracker or QEMU.
    pub monitor: PathBuf,
    pub kernel: Kernel,
    pub cpus: u32,
    pub disk_bytes: u64,
    /// The machine's own disk. Where it exists already, the machine boots with what it holds.
    pub disk: PathBuf,
    /// Where QEMU notes that KVM does not work here.
    pub kvm_note: PathBuf,
    /// Otherwise Firecracker boots afresh.
    pub uses_snapshot: bool,
}

/// The folder of a kernel that is ready to boot.
#[derive(Debug, Clone)]
pub struct Kernel(pub PathBuf);

impl Kernel {
    pub fn executable(&self) -> PathBuf {
        self.0.join("vmlinux")
    }

    /// The modules that the initramfs needs.
    pub fn boot_modules(&self) -> PathBuf {
        self.0.join("boot")
    }

    /// A disk with the modules that can be loaded later.
    pub fn modules(&self) -> PathBuf {
        self.0.join("modules")
    }
}

/// A machine whose guest has answered.
pub(crate) type Started = (Monitor, (Link, Incoming));

struct Plan<'a> {
    spec: &'a Spec,
    vm: &'a Vm,
    image: &'a Image,
}

pub(crate) async fn start(spec: &Spec) -> Result<Started> {
    let plan = Plan::of(spec)?;
    fs_err::create_dir_all(&spec.folder)?;
    plan.vm.disk.parent().map_or(Ok(()), fs_err::create_dir_all)?;
    match spec.backend {
        Backend::Firecracker if spec.is_lasting => parking::start(&plan).await,
        Backend::Firecracker => firecracker::start(&plan).await,
        _ => qemu::start(&plan).await,
    }
}

pub(crate) fn identity(spec: &Spec) -> Result<Machine> {
    let mut seed = [0; 32];
    rustix::rand::getrandom(&mut seed, GetRandomFlags::empty())?;
    Ok(Machine { time: SystemTime::now(), seed, folders: spec.folders() })
}

/// That it opens does not mean that a guest will boot.
pub fn check_kvm() -> Result<()> {
    let Err(error) = fs_err::OpenOptions::new().read(true).write(true).open(KVM) else { return Ok(()) };
    if error.kind() == ErrorKind::PermissionDenied {
        return Err(problem(
            format!("you may not open {KVM}"),
            "run `sudo usermod -aG kvm $USER`, and log in again",
        ));
    }
    Err(error).hint("turn on virtualization in the firmware, or nested virtualization for this machine; `--sandbox qemu` needs neither")
}

impl<'a> Plan<'a> {
    fn of(spec: &'a Spec) -> Result<Self> {
        let (vm, image) =
            spec.vm.as_ref().zip(spec.image.as_ref()).context("a VM needs a kernel and an image")?;
        Ok(Self { spec, vm, image })
    }

    fn memory_mib(&self) -> u64 {
        self.spec.limits.memory_bytes >> 20
    }

    /// A jail with the machine's disks in it.
    fn jail(&self, own_disk: &Path) -> Jail<'_> {
        let mut jail = Jail::new(&self.spec.account, &self.vm.monitor);
        jail.mount(Mount::new(own_disk, OWN_DISK, Access::Writable));
        for (source, target) in [self.image.disk(), self.vm.kernel.modules()].into_iter().zip(SHARED_DISKS) {
            jail.mount(Mount::new(source, target, Access::ReadOnly));
        }
        jail
    }

    /// The same with all that a cold boot needs. The initramfs lasts as long as the second result.
    fn boot_jail(&self, own_disk: &Path) -> Result<(Jail<'_>, tempfile::TempPath)> {
        if !own_disk.exists() {
            disk::create_blank(&self.spec.account, own_disk, self.vm.disk_bytes)?;
        } else if self.spec.is_lasting {
            disk::grow(&self.spec.account, own_disk, self.vm.disk_bytes)?;
        }
        let (file, initramfs) = tempfile::NamedTempFile::new_in(&self.spec.folder)?.into_parts();
        initramfs::write(file, &Kit::new(&self.spec.guest), &self.vm.kernel)
            .context("could not pack the guest")?;
        let mut jail = self.jail(own_disk);
        jail.mount(Mount::new(self.vm.kernel.executable(), KERNEL, Access::ReadOnly));
        jail.mount(Mount::new(&*initramfs, INITRAMFS, Access::ReadOnly));
        Ok((jail, initramfs))
    }

    /// Commands are root in there, so the kernel's defences against its own processes would only cost time.
    /// Huge pages would make a clone copy, and keep, 2 MiB for each byte. Slabs of many pages do the like.
    fn kernel_arguments(&self, own: &str, job: &str) -> String {
        let guest = Kit::new(&self.spec.guest).command;
        let image = if self.spec.is_lasting {
            format!("{} {}", wire::machine::ON_IMAGE, self.image.id)
        } else {
            String::new()
        };
        format!(
            "{} {own} quiet panic=-1 mitigations=off init_on_alloc=0 hardened_usercopy=off lsm=landlock audit=0 \
             sysctl.kernel.watchdog=0 sysctl.vm.compaction_proactiveness=0 psi=0 \
             slub_max_order=0 cgroup.memory=nokmem transparent_hugepage=madvise cryptomgr.notests rdinit={} -- {} {} {job} {image}",
            arch::KERNEL_ARGUMENTS,
            guest[0],
            guest[1..].join(" "),
            wire::machine::INIT_COMMAND,
        )
    }
}
