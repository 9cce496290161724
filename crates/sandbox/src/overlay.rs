//! Copy-on-write views of host folders. Bubblewrap before 0.11 cannot mount them, so they are mounted
//! just before it starts, in a namespace of its own. The sandbox never sees what lies beneath.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::MountFlags;
use rustix::thread::UnshareFlags;

/// The kernel, a security module or the file system refused an overlay.
#[derive(Debug, thiserror::Error)]
#[error("copy-on-write mounts are not available")]
pub struct NoOverlays(#[source] pub(crate) io::Error);

/// Everything is prepared in advance: the child that mounts may not allocate.
#[derive(Default)]
pub(crate) struct Overlays {
    /// Where to mount, and the options.
    mounts: Vec<(CString, CString)>,
}

impl Overlays {
    /// Returns where the view of `lower` will be, for bubblewrap to bind.
    pub(crate) fn add(&mut self, folder: &Path, lower: &Path) -> Result<PathBuf> {
        let upper = layer(folder, lower);
        let target = CString::new(upper.as_os_str().as_bytes())?;
        if self.mounts.iter().any(|(mounted, _)| *mounted == target) {
            return Ok(upper);
        }
        // The kernel refuses a work folder that an earlier attempt has used.
        let work = tempfile::Builder::new().prefix("work-").tempdir_in(folder)?.keep();
        fs_err::create_dir_all(&upper)?;
        let mut options = Vec::new();
        for (name, path) in [("lowerdir=", lower), (",upperdir=", &upper), (",workdir=", &work)] {
            options.extend(name.bytes());
            for &byte in path.as_os_str().as_bytes() {
                options.extend(matches!(byte, b'\\' | b',' | b':').then_some(b'\\'));
                options.push(byte);
            }
        }
        // Without `volatile`, unmounting syncs the whole file system that holds the layer.
        options.extend(b",userxattr,volatile");
        self.mounts.push((target, CString::new(options)?));
        Ok(upper)
    }

    /// For a child in a user namespace, before `exec`. It then has mounts of its own.
    pub(crate) fn mount(&self) -> io::Result<()> {
        // SAFETY: the child has one thread, and the table of descriptors is not unshared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS)? };
        for (target, options) in &self.mounts {
            let flags = MountFlags::NOSUID | MountFlags::NODEV;
            rustix::mount::mount(c"overlay", target.as_c_str(), c"overlay", flags, options.as_c_str())?;
        }
        Ok(())
    }
}

/// Makes `path` below `lower` absent for the sandbox in `folder`. Call it before any command has run:
/// the kernel remembers the names that it has looked up.
pub fn hide_in_overlay(folder: &Path, lower: &Path, path: &Path) -> Result<()> {
    let whiteout = layer(folder, lower).join(path);
    whiteout.parent().map_or(Ok(()), fs_err::create_dir_all)?;
    rustix::fs::mknodat(CWD, &whiteout, FileType::CharacterDevice, Mode::empty(), 0)
        .with_context(|| format!("could not withhold {}", lower.join(path).display()))
}

pub(crate) fn layer(folder: &Path, lower: &Path) -> PathBuf {
    folder.join(format!("layer-{}", wire::system::flat_name(lower)))
}
