//! Builds a sandbox's root before bubblewrap starts, in the namespace that the overlays need anyway.
//! Bubblewrap reads the whole table of mounts again for each one that it makes, which took a third of a
//! start. Here each takes a few system calls, and bubblewrap binds the finished tree.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags};

use crate::view::Part;

const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];
const NO_SETUID: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID;
const NO_DEVICES: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NODEV.union(NO_SETUID);
const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;

type Options = &'static [(&'static CStr, &'static CStr)];

/// Everything is prepared in advance: the child that does the work may not allocate.
pub(crate) struct Assembly {
    root: CString,
    /// What the root starts as, if not empty. It is then left writable.
    base: Option<CString>,
    steps: Vec<Step>,
    folders: HashSet<CString>,
}

struct Step {
    folder: CString,
    name: CString,
    action: Action,
}

enum Action {
    Folder,
    File(Vec<u8>),
    /// Makes it only if it is not there, and never writes to it.
    MountPoint,
    Link(CString),
    Bind(CString, MountAttrFlags),
    Fresh(&'static CStr, Options, MountAttrFlags),
    /// Last of all, since other mounts may need their places made inside.
    Seal,
}

impl Assembly {
    /// `root` is an empty folder. `parts` come after whatever holds them.
    pub(crate) fn new(root: &Path, base: Option<&Path>, parts: &[(PathBuf, Part)]) -> Result<Self> {
        let mut assembly = Self::with_devices(root, DEVICES)?;
        assembly.base = base.map(text).transpose()?;
        assembly.add(Path::new("/proc"), Action::Folder)?;
        assembly.add_fresh("/dev/shm", c"tmpfs", &[], NO_DEVICES)?;
        assembly.add_fresh("/dev/pts", c"devpts", &[(c"ptmxmode", c"0666"), (c"mode", c"620")], NO_SETUID)?;
        for (link, target) in DEVICE_LINKS {
            assembly.add(Path::new(link), Action::Link(CString::new(target)?))?;
        }
        assembly.with_parts(parts)
    }

    /// One with nothing else in it.
    pub(crate) fn with_devices<'a>(root: &Path, devices: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let mut assembly = Self { root: text(root)?, base: None, steps: Vec::new(), folders: HashSet::new() };
        for device in devices.into_iter().map(Path::new) {
            // That does not stop writing to a device. It stops root from changing its permissions.
            assembly.add_bind(device, device, NO_SETUID | READ_ONLY)?;
        }
        Ok(assembly)
    }

    pub(crate) fn with_parts(mut self, parts: &[(PathBuf, Part)]) -> Result<Self> {
        for (path, part) in parts {
            match part {
                Part::Bind { source, is_writable: true } => self.add_bind(source, path, NO_DEVICES)?,
                Part::Bind { source, .. } => self.add_bind(source, path, NO_DEVICES | READ_ONLY)?,
                Part::Mask => self.add_fresh(path, c"tmpfs", &[], NO_DEVICES)?,
                Part::Link(target) => self.add(path, Action::Link(text(target)?))?,
                Part::File(content) => self.add(path, Action::File(content.clone()))?,
            }
        }
        let mut masks = parts.iter().filter(|(_, part)| matches!(part, Part::Mask));
        masks.try_for_each(|(path, _)| self.add(path, Action::Seal))?;
        Ok(self)
    }

    /// For a child that is in namespaces of its own, before `exec`.
    pub(crate) fn build(&self) -> io::Result<()> {
        let root = match &self.base {
            Some(base) => mount::open_tree(
                CWD,
                &**base,
                OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
            )?,
            None => fresh(c"tmpfs", &[(c"mode", c"755")], NO_DEVICES)?,
        };
        mount::move_mount(&root, c"", CWD, &*self.root, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        for Step { folder, name, action } in &self.steps {
            // A symlink on the way is followed as the sandbox would follow it, and never out to the host.
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let folder = rustix::fs::openat2(&root, &**folder, flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
            let create = || {
                rustix::fs::openat(
                    &folder,
                    &**name,
                    OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
                    0o644.into(),
                )
            };
            let attach = |tree: OwnedFd| {
                mount::move_mount(tree, c"", &folder, &**name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            };
            let done = match action {
                Action::Folder => rustix::fs::mkdirat(&folder, &**name, 0o755.into()),
                Action::MountPoint => create().map(drop),
                Action::File(content) => create().and_then(|file| rustix::io::write(file, content)).map(drop),
                Action::Link(target) => rustix::fs::symlinkat(&**target, &folder, &**name),
                Action::Fresh(kind, options, flags) => attach(fresh(kind, options, *flags)?),
                Action::Seal => restrict(&folder, name, READ_ONLY, 0),
                Action::Bind(source, flags) => {
                    let whole = OpenTreeFlags::OPEN_TREE_CLONE
                        | OpenTreeFlags::OPEN_TREE_CLOEXEC
                        | OpenTreeFlags::AT_RECURSIVE;
                    let tree = mount::open_tree(CWD, &**source, whole)?;
                    restrict(&tree, c"", *flags, libc::AT_RECURSIVE).and_then(|()| attach(tree))
                }
            };
            done.or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })?;
        }
        if self.base.is_none() { Ok(restrict(&root, c"", READ_ONLY, 0)?) } else { Ok(()) }
    }

    fn add_bind(&mut self, source: &Path, target: &Path, flags: MountAttrFlags) -> Result<()> {
        // An overlay's folders do not exist until it is mounted.
        let is_file = source.metadata().is_ok_and(|metadata| !metadata.is_dir());
        self.add(target, if is_file { Action::MountPoint } else { Action::Folder })?;
        self.add(target, Action::Bind(text(source)?, flags))
    }

    fn add_fresh(
        &mut self,
        target: impl AsRef<Path>,
        kind: &'static CStr,
        options: Options,
        flags: MountAttrFlags,
    ) -> Result<()> {
        self.add(target.as_ref(), Action::Folder)?;
        self.add(target.as_ref(), Action::Fresh(kind, options, flags))
    }

    fn add(&mut self, path: &Path, action: Action) -> Result<()> {
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        if self.folders.insert(text(folder)?) {
            self.add(folder, Action::Folder)?;
        }
        self.steps.push(Step { folder: text(folder)?, name: text(name.as_ref())?, action });
        Ok(())
    }
}

fn text(path: &Path) -> Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

fn fresh(kind: &CStr, options: Options, flags: MountAttrFlags) -> rustix::io::Result<OwnedFd> {
    let system = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    options.iter().try_for_each(|(key, value)| mount::fsconfig_set_string(&system, *key, *value))?;
    mount::fsconfig_create(&system)?;
    mount::fsmount(&system, FsMountFlags::FSMOUNT_CLOEXEC, flags)
}

fn restrict(
    at: &impl AsFd,
    name: &CStr,
    flags: MountAttrFlags,
    depth: libc::c_int,
) -> rustix::io::Result<()> {
    let change =
        libc::mount_attr { attr_set: flags.bits().into(), attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (at, how) = (at.as_fd().as_raw_fd(), libc::AT_EMPTY_PATH | libc::AT_SYMLINK_NOFOLLOW | depth);
    // SAFETY: the name and the change outlive the call, which only reads them.
    match unsafe {
        libc::syscall(libc::SYS_mount_setattr, at, name.as_ptr(), how, &change, size_of_val(&change))
    } {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::INVAL)),
    }
}
