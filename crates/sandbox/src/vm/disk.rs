//! Making ext4 disks without root. Outside a jail, the host never looks into one that a guest has had.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use diagnostic::problem;
use rustix::io::Errno;
use wire::machine::OWN_LABEL;

use super::jail::Jail;
use crate::{Access, Account, Mount, install_hint};

const BLOCK_BYTES: u64 = 4096;
const SPARE_BYTES: u64 = 64 << 20;
const SPARE_INODES: u64 = 1000;

/// A file whose owner or mode on the disk is not what the host's copy has.
pub struct Exception {
    pub path: PathBuf,
    pub owner: (u32, u32),
    /// With its kind.
    pub mode: u32,
}

/// A disk for reading, with what `folder` holds. The files belong to root, but for the exceptions.
pub fn create_from(
    account: &Account,
    folder: &Path,
    label: &str,
    exceptions: &[Exception],
    disk: &Path,
) -> Result<()> {
    let (bytes, entries) = measure(folder)?;
    let draft = draft(disk, bytes + bytes / 8 + SPARE_BYTES)?;
    let inodes = (entries + SPARE_INODES).to_string();
    let options = ["-L", label, "-N", &inodes, "-O", "^has_journal", "-E", "no_copy_xattrs", "-d", "/files"];
    format(account, &draft, &options, &[Mount::new(folder, "/files", Access::ReadOnly)])?;

    let mut script = tempfile::NamedTempFile::new_in(disk.parent().unwrap_or(disk))?;
    for Exception { path, owner: (user, group), mode } in exceptions {
        // Its scripts have no way to spell these.
        let name = path.as_os_str().as_bytes();
        if name.len() < 900 && !name.iter().any(|b| b"\n\r\"".contains(b)) {
            for setting in [format!("uid {user}"), format!("gid {group}"), format!("mode 0{mode:o}")] {
                script
                    .write_all(&[b"set_inode_field \"/", name, b"\" ", setting.as_bytes(), b"\n"].concat())?;
            }
        }
    }
    run(
        account,
        "debugfs",
        &draft,
        &["-w", "-f", "/script"],
        &[Mount::new(script.path(), "/script", Access::ReadOnly)],
    )?;
    File::open(&draft)?.sync_data()?;
    Ok(draft.persist(disk)?)
}

/// It takes about a megabyte on the host, whatever its size.
pub(super) fn create_blank(account: &Account, disk: &Path, bytes: u64) -> Result<()> {
    let draft = draft(disk, bytes)?;
    let sparse = "lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,packed_meta_blocks=1";
    // With many groups of blocks as one, a new folder does not start on a group that must first be set up.
    format(account, &draft, &["-L", OWN_LABEL, "-O", "sparse_super2", "-G", "1024", "-E", sparse], &[])?;
    Ok(draft.persist(disk)?)
}

/// A disk that is that large already stays as it is.
pub(super) fn grow(account: &Account, disk: &Path, bytes: u64) -> Result<()> {
    let (bytes, wanted) = (bytes / BLOCK_BYTES * BLOCK_BYTES, disk.with_extension("growing"));
    if fs_err::metadata(disk)?.len() >= bytes {
        return Ok(());
    }
    // On a copy, since a resize that is cut short leaves a broken disk.
    let draft = tempfile::TempPath::try_from_path(wanted)?;
    copy_sparse(disk, &draft)?;
    fs_err::OpenOptions::new().write(true).open(&draft)?.set_len(bytes)?;
    // It reports what it has mended as a failure. If anything is left, the resize refuses.
    let _ = run(account, "e2fsck", &draft, &["-f", "-y"], &[]);
    run(account, "resize2fs", &draft, &[], &[])?;
    File::open(&draft)?.sync_data()?;
    Ok(draft.persist(disk)?)
}

/// Keeps the holes, and shares the rest where the file system can.
pub fn copy_sparse(source: &Path, target: &Path) -> Result<()> {
    begin_copy(source, target)?()
}

/// Gives `target` its size. The result gives it its content.
pub(super) fn begin_copy(source: &Path, target: &Path) -> Result<impl FnOnce() -> Result<()> + use<>> {
    let (mut source, mut copy) =
        (fs_err::File::open(source)?.into_file(), fs_err::File::create(target)?.into_file());
    copy.set_len(source.metadata()?.len())?;
    let mut end = 0;
    Ok(move || {
        loop {
            let start = match rustix::fs::seek(&source, rustix::fs::SeekFrom::Data(end)) {
                Err(Errno::NXIO) => return Ok(()),
                start => start?,
            };
            end = rustix::fs::seek(&source, rustix::fs::SeekFrom::Hole(start))?;
            source.seek(SeekFrom::Start(start)).and(copy.seek(SeekFrom::Start(start)))?;
            io::copy(&mut (&source).take(end - start), &mut copy)?;
        }
    })
}

fn draft(disk: &Path, bytes: u64) -> Result<tempfile::TempPath> {
    // A fixed name, so that what a killed process left is reused. Callers take turns.
    let path = disk.with_extension("new");
    fs_err::File::create(&path)?.set_len(bytes / BLOCK_BYTES * BLOCK_BYTES)?;
    Ok(tempfile::TempPath::try_from_path(path)?)
}

fn format(account: &Account, disk: &Path, options: &[&str], mounts: &[Mount]) -> Result<()> {
    let usual = ["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0", "-O", "^resize_inode"];
    run(account, "mke2fs", disk, &[&usual, options].concat(), mounts)
}

/// In a jail, where the user is root, and an image's files can lead nowhere.
fn run(account: &Account, tool: &str, disk: &Path, options: &[&str], mounts: &[Mount]) -> Result<()> {
    let program = account
        .find(tool)
        .ok_or_else(|| problem(format!("{tool} is not installed"), install_hint("e2fsprogs")))?;
    let mut jail = Jail::new(account, &program);
    jail.mount(Mount::new(disk, "/disk", Access::Writable));
    mounts.iter().for_each(|mount| jail.mount(mount.clone()));
    jail.run(&[options, &["/disk"]].concat())
        .map(drop)
        .with_context(|| format!("{tool} could not make a disk"))
}

/// The room that a folder's content takes, and its number of entries.
fn measure(folder: &Path) -> Result<(u64, u64)> {
    let (mut bytes, mut entries, mut pending) = (0, 0, vec![folder.to_owned()]);
    while let Some(folder) = pending.pop() {
        for entry in fs_err::read_dir(folder)? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            (bytes, entries) =
                (bytes + metadata.len().next_multiple_of(BLOCK_BYTES) + BLOCK_BYTES, entries + 1);
            pending.extend(metadata.is_dir().then(|| entry.path()));
        }
    }
    Ok((bytes, entries))
}
