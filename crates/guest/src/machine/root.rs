//! A virtual machine's file system: its own disk, as a layer over the shared image.

use std::ffi::{CStr, OsStr};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{self, MountFlags};
use wire::machine::{DISK, IMAGE_LABEL, MODULES_LABEL, OWN_LABEL, TOOLS};

use super::modules;

/// Where an ext4 file system keeps its label.
const LABEL_OFFSET: u64 = 1024 + 120;
/// Container engines mount overlays here, which cannot stand on another overlay.
const CONTAINER_FOLDERS: [&str; 3] = ["/var/lib/docker", "/var/lib/containerd", "/var/lib/containers"];
const DISKS: [&str; 3] = ["vda", "vdb", "vdc"];
/// Each disk is a file, whose requests the host orders and paces anyway.
const UNSCHEDULED: [(&str, &str); 2] = [("scheduler", "none"), ("wbt_lat_usec", "0")];
const DEVICE_LINKS: [(&str, &str); 4] = [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")];

/// A machine that may be given another image is told which it has.
pub(super) fn enter(image: Option<&String>) -> Result<()> {
    attach("devtmpfs", "/dev", "devtmpfs", c"")?;
    modules::load_for_boot()?;
    let shared = |label, target: &str| attach_with(disk(label)?, target, "ext4", MountFlags::RDONLY, c"");
    shared(IMAGE_LABEL, "/image")?;
    // The host made it sparse, so its tables are zero already. With the lock, a new file's blocks are recorded once.
    attach(disk(OWN_LABEL)?, "/own", "ext4", c"noinit_itable,no_prefetch_block_bitmaps,dioread_lock")?;
    image.map_or(Ok(()), |image| keep_only_homes_unless_on(image))?;
    for folder in ["/own/upper", "/own/work"] {
        fs_err::create_dir_all(folder)?;
    }
    attach(
        "overlay",
        "/new",
        "overlay",
        c"lowerdir=/image,upperdir=/own/upper,workdir=/own/work,redirect_dir=on",
    )?;
    attach("tmpfs", "/new/run", "tmpfs", c"mode=755")?;
    shared(MODULES_LABEL, &format!("/new{}", modules::FOLDER))?;
    for (source, target) in [("/dev", "/dev"), ("/own", DISK), (TOOLS, TOOLS)] {
        bind(source, format!("/new{target}"))?;
    }

    // The first root cannot be pivoted away from, so the new one is moved over it.
    rustix::process::chdir("/new")?;
    mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    attach("proc", "/proc", "proc", c"")?;
    attach("sysfs", "/sys", "sysfs", c"")?;
    attach("cgroup2", "/sys/fs/cgroup", "cgroup2", c"")?;
    attach("devpts", "/dev/pts", "devpts", c"ptmxmode=0666,mode=620")?;
    attach("tmpfs", "/dev/shm", "tmpfs", c"")?;
    for (name, descriptor) in DEVICE_LINKS {
        fs_err::os::unix::fs::symlink(format!("/proc/self/fd{descriptor}"), Path::new("/dev").join(name))?;
    }
    fs_err::create_dir_all("/run/lock")?;
    make_read_only(Path::new(TOOLS))?;
    for (setting, value) in UNSCHEDULED {
        // A kernel may lack either.
        DISKS.iter().for_each(|disk| _ = std::fs::write(format!("/sys/block/{disk}/queue/{setting}"), value));
    }
    CONTAINER_FOLDERS.iter().try_for_each(|folder| back_with_disk(Path::new(folder)))?;
    modules::offer_on_demand()
}

fn keep_only_homes_unless_on(image: &str) -> Result<()> {
    const NOTE: &str = "/own/image";
    if std::fs::read_to_string(NOTE).is_ok_and(|earlier| earlier == image) {
        return Ok(());
    }
    for entry in Path::new("/own/upper").read_dir().into_iter().flatten().flatten() {
        match entry.file_type()?.is_dir() {
            _ if wire::system::HOME_FOLDERS.iter().any(|home| entry.file_name() == *home) => {}
            true => fs_err::remove_dir_all(entry.path())?,
            false => fs_err::remove_file(entry.path())?,
        }
    }
    Ok(fs_err::write(NOTE, image)?)
}

pub(crate) fn back_with_disk(folder: &Path) -> Result<()> {
    let source = place_on_disk(folder);
    fs_err::create_dir_all(&source)?;
    bind(source, folder)
}

/// Flat, so that no folder's content shows in another.
pub(super) fn place_on_disk(folder: &Path) -> PathBuf {
    Path::new(DISK).join(wire::system::flat_name(folder))
}

pub(crate) fn make_read_only(path: &Path) -> Result<()> {
    // In a user namespace, the flags that it has cannot be taken off.
    let locked = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let flags = MountFlags::from_bits_truncate(rustix::fs::statvfs(path)?.f_flag.bits() as u32) & locked;
    let seal = || mount::mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | flags, "");
    // That fails unless it is a mount already.
    seal()
        .or_else(|_| mount::mount_bind(path, path).and_then(|()| seal()))
        .with_context(|| format!("could not make {} read-only", path.display()))
}

fn disk(label: &str) -> Result<PathBuf> {
    let has_label = |device: &PathBuf| {
        let mut found = [0; 16];
        let read =
            std::fs::File::open(device).and_then(|device| device.read_exact_at(&mut found, LABEL_OFFSET));
        read.is_ok() && found.split(|&b| b == 0).next() == Some(label.as_bytes())
    };
    let mut devices = DISKS.iter().map(|name| Path::new("/dev").join(name));
    devices.find(has_label).with_context(|| format!("the disk \"{label}\" is missing or damaged"))
}

fn attach(source: impl AsRef<OsStr>, target: &str, kind: &str, options: &CStr) -> Result<()> {
    attach_with(source, target, kind, MountFlags::NOATIME, options)
}

fn attach_with(
    source: impl AsRef<OsStr>,
    target: &str,
    kind: &str,
    flags: MountFlags,
    options: &CStr,
) -> Result<()> {
    fs_err::create_dir_all(target)?;
    mount::mount(source.as_ref(), target, kind, flags, options)
        .with_context(|| format!("could not mount {target}"))
}

fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
    let target = target.as_ref();
    fs_err::create_dir_all(target)?;
    mount::mount_bind(source.as_ref(), target)
        .with_context(|| format!("could not mount {}", target.display()))
}
