//! How much of the host a sandbox may use, and the defaults for that.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::Path;

use anyhow::{Result, ensure};
use broker::policy::Size;
use sandbox::Backend;
use wire::Confinement;

use crate::{config, project_file};

const GIB: u64 = 1 << 30;
const DEFAULT_PROCESSES: u64 = 4096;
const POD_MEMORY: u64 = 4 * GIB;
const POD_VOLUME: u64 = 20 * GIB;
const LEAST_MEMORY: u64 = 16 << 20;
const LEAST_VM_MEMORY: u64 = 192 << 20;
const LEAST_DISK: u64 = 64 << 20;
/// What an ext4 file can hold is a little more.
const MOST_DISK: u64 = 8 << 40;
/// Firecracker's limit.
const MOST_CPUS: u32 = 32;

#[derive(Debug, Clone, Copy, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Resources {
    memory: Option<Size>,
    processes: Option<NonZeroU64>,
    pub cpus: Option<NonZeroU32>,
    disk: Option<Size>,
}

impl Resources {
    pub fn of(&config::Sandbox { memory, processes, cpus, disk, .. }: &config::Sandbox) -> Self {
        Self { memory, processes, cpus, disk }
    }

    pub fn overridden_by(self, project: &project_file::Sandbox) -> Self {
        Self {
            memory: project.memory.or(self.memory),
            processes: project.processes.or(self.processes),
            cpus: project.cpus.or(self.cpus),
            disk: project.disk.or(self.disk),
        }
    }

    pub fn check(self, backend: Backend) -> Result<()> {
        if backend.is_vm() {
            let memory = self.confinement(backend).memory_bytes;
            ensure!(
                memory >= LEAST_VM_MEMORY,
                "a VM needs a sandbox.memory of at least {} MiB",
                LEAST_VM_MEMORY >> 20
            );
            ensure!(
                memory <= host_memory(),
                "sandbox.memory is more than this machine's {} MiB",
                host_memory() >> 20
            );
            ensure!(self.cpus() <= MOST_CPUS, "sandbox.cpus can be at most {MOST_CPUS}");
            let is_usable = |Size(bytes)| (LEAST_DISK..=MOST_DISK).contains(&bytes);
            ensure!(
                self.disk.is_none_or(is_usable),
                "sandbox.disk must be from {} MiB to {} TiB",
                LEAST_DISK >> 20,
                MOST_DISK >> 40
            );
        }
        Ok(())
    }

    pub fn confinement(self, backend: Backend) -> Confinement {
        // Rounded, since the host's total shifts a little, and each size of machine has its own snapshot.
        let for_machine = || (8 * GIB).min(host_memory() / 2 / (GIB / 8) * (GIB / 8));
        let default = || match backend {
            Backend::Firecracker | Backend::Qemu => for_machine(),
            Backend::Kubernetes => POD_MEMORY,
            Backend::Bwrap | Backend::Host => host_memory() / 4 * 3,
        };
        Confinement {
            memory_bytes: self.memory.map_or_else(default, |Size(bytes)| bytes.max(LEAST_MEMORY)),
            processes: self.processes.map_or(DEFAULT_PROCESSES, Into::into),
        }
    }

    pub fn cpus(self) -> u32 {
        let default = || rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count().min(4));
        self.cpus.map_or_else(default, Into::into)
    }

    pub fn volume_bytes(self) -> u64 {
        self.disk.map_or(POD_VOLUME, |Size(bytes)| bytes)
    }

    /// `folder` is where the disk will be.
    pub fn disk_bytes(self, folder: &Path) -> u64 {
        let half = || rustix::fs::statvfs(folder).map_or(u64::MAX, |disk| disk.f_blocks * disk.f_frsize / 2);
        self.disk.map_or_else(|| (half() / GIB).clamp(1, 20) * GIB, |Size(bytes)| bytes)
    }
}

fn host_memory() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram * u64::from(info.mem_unit)
}
