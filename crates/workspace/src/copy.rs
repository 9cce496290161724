//! Copying files with their permissions and times. Never a hard link: a write would reach the host.

use std::fs::{File, FileTimes, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Take, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, OFlags, Timespec, Timestamps};
use serde::{Deserialize, Serialize};
use tree::Packer;
use wire::checkpoint::{Mode, Stamp};
use worktree::Kind;

/// Up to here a file is read once and written twice. A larger one is left to the kernel, which shares
/// its blocks where the file system can.
const SMALL_BYTES: u64 = 64 << 10;
const BLOCK_BYTES: u64 = 4096;

/// The content of every source file at the start, in one file. Merging needs it after both the user
/// and the agent have changed theirs.
pub(crate) struct Originals {
    path: PathBuf,
    file: fs_err::File,
    end: AtomicU64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Extent {
    offset: u64,
    length: u64,
}

/// Source files that a machine gets straight from the originals.
pub(crate) struct Uncopied {
    pub(crate) originals: PathBuf,
    /// Each with its path in the machine.
    pub(crate) files: Vec<(PathBuf, Box<Metadata>, Extent)>,
}

pub(crate) struct Copied {
    pub(crate) mode: Mode,
    /// Of the user's, if it is settled.
    pub(crate) source_stamp: Stamp,
    pub(crate) original: Option<Extent>,
    /// Of the copy, or of the source where none was made.
    pub(crate) metadata: Metadata,
}

impl Uncopied {
    pub(crate) fn pack(&self, packer: &mut Packer<impl Write>) -> Result<()> {
        let originals = fs_err::File::open(&self.originals)?;
        for (path, metadata, extent) in &self.files {
            packer.add_content(path, metadata, extent.of(&originals)?)?;
        }
        Ok(())
    }
}

impl Extent {
    fn of<F: Read + Seek>(self, mut originals: F) -> io::Result<Take<F>> {
        originals.seek(SeekFrom::Start(self.offset))?;
        Ok(originals.take(self.length))
    }
}

impl Originals {
    pub(crate) fn create(path: PathBuf) -> Result<Self> {
        Ok(Self { file: fs_err::File::create(&path)?, path, end: AtomicU64::new(0) })
    }

    /// To add to it.
    pub(crate) fn reopen(path: PathBuf) -> Result<Self> {
        let file = fs_err::OpenOptions::new().write(true).open(&path)?;
        Ok(Self { end: file.metadata()?.len().into(), file, path })
    }

    pub(crate) fn add(&self, path: &Path) -> Result<Extent> {
        let file = fs_err::File::open(path)?;
        Ok(match file.metadata()?.len() {
            0..=SMALL_BYTES => self.add_bytes(&fs_err::read(path)?),
            length => self.add_file(file.file(), length),
        }?)
    }

    pub(crate) fn open(path: &Path, extent: Extent) -> Result<impl Read> {
        Ok(extent.of(fs_err::File::open(path)?)?)
    }

    fn add_bytes(&self, bytes: &[u8]) -> io::Result<Extent> {
        let length = bytes.len() as u64;
        let offset = self.end.fetch_add(length, Ordering::Relaxed);
        self.file.file().write_all_at(bytes, offset)?;
        Ok(Extent { offset, length })
    }

    fn add_file(&self, mut source: &File, length: u64) -> io::Result<Extent> {
        // Only aligned blocks can be shared.
        let offset =
            self.end.fetch_add(length + BLOCK_BYTES, Ordering::Relaxed).next_multiple_of(BLOCK_BYTES);
        let mut archive = File::options().write(true).open(&self.path)?;
        archive.seek(SeekFrom::Start(offset))?;
        source.rewind()?;
        Ok(Extent { offset, length: io::copy(&mut source.take(length), &mut archive)? })
    }
}

/// Copies a file or symlink to `target`, to `originals`, or both. `None` if it is gone or not ours to read.
pub(crate) fn copy_entry(
    source: &Path,
    kind: Kind,
    target: Option<&Path>,
    originals: Option<&Originals>,
) -> Result<Option<Copied>> {
    let copied = match kind {
        Kind::Symlink => copy_symlink(source, target, originals),
        _ => copy_regular(source, target, originals),
    };
    copied.with_context(|| format!("could not copy {}", source.display()))
}

/// Copies the regular files below a folder that is the host's own, if it exists.
pub(crate) fn copy_files(source: &Path, target: &Path) -> Result<()> {
    let Ok(entries) = source.read_dir() else { return Ok(()) };
    fs_err::create_dir_all(target)?;
    for entry in entries.flatten() {
        let (source, target) = (entry.path(), target.join(entry.file_name()));
        if source.is_dir() {
            copy_files(&source, &target)?;
        } else {
            copy_entry(&source, Kind::File, Some(&target), None)?;
        }
    }
    Ok(())
}

fn copy_symlink(
    source: &Path,
    target: Option<&Path>,
    originals: Option<&Originals>,
) -> io::Result<Option<Copied>> {
    let (Ok(destination), Ok(metadata)) = (source.read_link(), source.symlink_metadata()) else {
        return Ok(None);
    };
    if let Some(target) = target {
        in_its_folder(target, || std::os::unix::fs::symlink(&destination, target))?;
        copy_times(&metadata, target)?;
    }
    let metadata = target.unwrap_or(source).symlink_metadata()?;
    let original = originals.map(|originals| originals.add_bytes(&destination.into_os_string().into_vec()));
    Ok(Some(Copied {
        mode: Mode::Symlink,
        metadata,
        source_stamp: Stamp::NONE,
        original: original.transpose()?,
    }))
}

fn copy_regular(
    source: &Path,
    target: Option<&Path>,
    originals: Option<&Originals>,
) -> io::Result<Option<Copied>> {
    // It may have become a link or a pipe since the scan.
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file = match File::options().read(true).custom_flags(flags.bits() as i32).open(source) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            return Ok(None);
        }
        opened => opened?,
    };
    let metadata = file.metadata()?;
    let Some(mode) = Mode::of(&metadata) else { return Ok(None) };
    let source_stamp = Some(Stamp::of(&metadata)).filter(|stamp| stamp.is_settled()).unwrap_or_default();
    let mut small = None;
    if metadata.len() <= SMALL_BYTES {
        (&file)
            .take(metadata.len())
            .read_to_end(small.insert(Vec::with_capacity(metadata.len() as usize)))?;
    }
    let (file, metadata) = match target {
        Some(target) => {
            let copy = copy_file(&file, &metadata, small.as_deref(), target)?;
            let metadata = copy.metadata()?;
            (copy, metadata)
        }
        None => (file, metadata),
    };
    let original = originals.map(|originals| match &small {
        Some(bytes) => originals.add_bytes(bytes),
        None => originals.add_file(&file, metadata.len()),
    });
    Ok(Some(Copied { mode, metadata, source_stamp, original: original.transpose()? }))
}

/// `content` is the file's, where it has been read already.
pub(crate) fn copy_file(
    mut source: &File,
    metadata: &Metadata,
    content: Option<&[u8]>,
    target: &Path,
) -> io::Result<File> {
    let mut copy = in_its_folder(target, || File::create_new(target))?;
    match content {
        Some(bytes) => copy.write_all(bytes)?,
        None => drop(io::copy(&mut source, &mut copy)?),
    }
    copy.set_permissions(permissions(metadata))?;
    copy.set_times(FileTimes::new().set_modified(metadata.modified()?))?;
    Ok(copy)
}

/// Call it once the folder is full, since that changes its time.
pub(crate) fn finish_folder(source: &Path, target: &Path) -> Result<()> {
    fs_err::create_dir_all(target)?;
    if let Ok(metadata) = source.symlink_metadata() {
        fs_err::set_permissions(target, permissions(&metadata))?;
        copy_times(&metadata, target)?;
    }
    Ok(())
}

fn permissions(metadata: &Metadata) -> Permissions {
    Permissions::from_mode(metadata.permissions().mode() & 0o777)
}

fn copy_times(metadata: &Metadata, target: &Path) -> io::Result<()> {
    use std::os::unix::fs::MetadataExt;
    let modified = Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() };
    let times = Timestamps { last_access: modified, last_modification: modified };
    Ok(rustix::fs::utimensat(CWD, target, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Folders are made when first needed, so that no thread waits for another.
fn in_its_folder<T>(target: &Path, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match (create(), target.parent()) {
        (Err(error), Some(folder)) if error.kind() == ErrorKind::NotFound => {
            std::fs::create_dir_all(folder)?;
            create()
        }
        (created, _) => created,
    }
}
