//! Writing files to a tar stream, with their modes, owners, hard links and exact times.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read, Take, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::OFlags;
use tar::{Builder, EntryType, Header};

/// Without the bits that make a program run as its owner.
pub(crate) const PLAIN_MODE: u32 = 0o777;

pub struct Packer<W: Write> {
    archive: Builder<W>,
    /// The first name of each file that has several.
    linked: HashMap<(u64, u64), PathBuf>,
    /// Owner, group and mode by inode, where the files' own are not the true ones. Any other file is root's.
    pub owners: Option<HashMap<u64, (u32, u32, u32)>>,
}

impl<W: Write> Packer<W> {
    pub fn new(sink: W) -> Self {
        Self { archive: Builder::new(sink), linked: HashMap::new(), owners: None }
    }

    /// Adds `source` and all that `admits` below it, under the name `target`. It follows no symlink, and
    /// leaves out special files and those that cannot be read.
    pub fn add(
        &mut self,
        source: &Path,
        target: &Path,
        admits: &dyn Fn(&Path, &Metadata) -> bool,
    ) -> Result<()> {
        // Whatever is added next may end up on another file system.
        self.linked.clear();
        let mut pending = vec![(source.to_owned(), name_in_stream(target))];
        while let Some((source, target)) = pending.pop() {
            let Some(metadata) = source.symlink_metadata().ok().filter(|metadata| admits(&source, metadata))
            else {
                continue;
            };
            self.add_one(&source, &target, &metadata)
                .with_context(|| format!("could not send {}", source.display()))?;
            if metadata.is_dir() {
                let entries = source.read_dir().into_iter().flatten().flatten();
                pending.extend(entries.map(|entry| (entry.path(), target.join(entry.file_name()))));
            }
        }
        Ok(())
    }

    /// Adds a regular file that had `metadata`, and of which only `content` is left. It does not run as its owner.
    pub fn add_content(
        &mut self,
        target: &Path,
        metadata: &Metadata,
        content: Take<impl Read>,
    ) -> io::Result<()> {
        let mut header = self.header(metadata, EntryType::Regular)?;
        header.set_mode(metadata.mode() & PLAIN_MODE);
        header.set_size(content.limit());
        self.archive.append_data(&mut header, name_in_stream(target), content)
    }

    pub fn finish(self) -> io::Result<()> {
        self.archive.into_inner()?.flush()
    }

    fn add_one(&mut self, source: &Path, target: &Path, metadata: &Metadata) -> io::Result<()> {
        if metadata.is_dir() {
            let mut header = self.header(metadata, EntryType::Directory)?;
            return self.archive.append_data(&mut header, target, io::empty());
        }
        if metadata.is_symlink() {
            let (destination, mut header) = (source.read_link()?, self.header(metadata, EntryType::Symlink)?);
            // The library would tidy a short one, and `a/./b` must stay as it is.
            return match header.set_link_name_literal(destination.as_os_str().as_encoded_bytes()) {
                Ok(()) => self.archive.append_data(&mut header, target, io::empty()),
                Err(_) => self.archive.append_link(&mut header, target, destination),
            };
        }
        if !metadata.is_file() {
            return Ok(());
        }
        let identity = (metadata.dev(), metadata.ino());
        if let Some(first) = self.linked.get(&identity).cloned() {
            let mut header = self.header(metadata, EntryType::Link)?;
            return self.archive.append_link(&mut header, target, first);
        }
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file = match File::options().read(true).custom_flags(flags.bits() as i32).open(source) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
                return Ok(());
            }
            opened => opened?,
        };
        self.linked.extend((metadata.nlink() > 1).then(|| (identity, target.to_owned())));
        let mut header = self.header(metadata, EntryType::Regular)?;
        header.set_size(metadata.len());
        // A file that changes meanwhile must not put the stream out of step.
        self.archive.append_data(&mut header, target, file.chain(io::repeat(0)).take(metadata.len()))
    }

    fn header(&mut self, metadata: &Metadata, kind: EntryType) -> io::Result<Header> {
        if metadata.mtime_nsec() != 0 && kind == EntryType::Regular {
            let time = format!("{}.{:09}", metadata.mtime(), metadata.mtime_nsec());
            self.archive.append_pax_extensions([("mtime", time.as_bytes())])?;
        }
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(0);
        let (user, group, mode) = match &self.owners {
            Some(owners) => owners.get(&metadata.ino()).copied().unwrap_or((0, 0, metadata.mode())),
            None => (metadata.uid(), metadata.gid(), metadata.mode()),
        };
        header.set_mode(mode & 0o7777);
        header.set_uid(user.into());
        header.set_gid(group.into());
        header.set_mtime(metadata.mtime().max(0).unsigned_abs());
        Ok(header)
    }
}

fn name_in_stream(target: &Path) -> PathBuf {
    Path::new(".").join(target.strip_prefix("/").unwrap_or(target))
}
