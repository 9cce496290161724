//! An image while its layers are unpacked. They may be hostile. On the host its files are the user's own,
//! readable, and never set-user-id; their true owners and modes are noted, for the image's disk.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use diagnostic::problem;
use ring::digest::{self, SHA256};
use rustix::fs::FileType;
use sandbox::Image;
use tree::Tree;

use crate::download::hex;
use crate::shelf::{self, Owned};
use crate::workshop::Workshop;

const MOST_ENTRIES: u64 = 2_000_000;
const KIND_BITS: u32 = 0o170000;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// Other things are mounted on these, so they must be plain folders.
const MOUNT_POINTS: [(&str, u32); 6] =
    [("dev", 0o755), ("output", 0o755), ("proc", 0o755), ("run", 0o755), ("sys", 0o755), ("tmp", 0o1777)];

pub struct Draft {
    pub(crate) workshop: Workshop,
    pub(crate) tree: Tree,
    pub environment: BTreeMap<String, String>,
    /// Owner, group and mode, by inode: names can be aliases of each other.
    owners: HashMap<u64, (u32, u32, u32)>,
    entries: u64,
    bytes: u64,
}

impl Draft {
    /// What an image may hold, unpacked, in all its layers together.
    pub const MOST_BYTES: u64 = 32 << 30;

    pub(crate) fn new(workshop: Workshop) -> Result<Self> {
        fs_err::create_dir(workshop.folder.join("root"))?;
        let tree = Tree::at(&workshop.folder.join("root"))?;
        Ok(Self {
            workshop,
            tree,
            environment: BTreeMap::new(),
            owners: HashMap::new(),
            entries: 0,
            bytes: 0,
        })
    }

    /// `layer` is a tar stream, perhaps compressed. Returns the SHA-256 of the plain stream.
    pub fn add_layer(&mut self, layer: impl Read) -> Result<String> {
        let plain = tree::decompressed(layer)?.take(Self::MOST_BYTES);
        let mut archive = tar::Archive::new(Hashed(plain, digest::Context::new(&SHA256)));
        let mut placed = HashSet::new();
        for entry in archive.entries()? {
            let mut entry = entry.map_err(not_an_archive)?;
            let name = tree::name_of(&entry.path()?)?;
            (self.entries, self.bytes) = (self.entries + 1, self.bytes.saturating_add(entry.size()));
            ensure!(self.entries <= MOST_ENTRIES, "it holds more than {MOST_ENTRIES} files");
            ensure!(self.bytes <= Self::MOST_BYTES, "it holds more than {} GiB", Self::MOST_BYTES >> 30);
            match name.file_name().unwrap_or_default().as_bytes() {
                OPAQUE => self.remove_earlier(name.parent().unwrap_or(&name), &placed)?,
                leaf if leaf.starts_with(WHITEOUT) => {
                    let hidden = name.with_file_name(std::ffi::OsStr::from_bytes(&leaf[WHITEOUT.len()..]));
                    ensure!(
                        hidden.parent() == name.parent() && hidden.file_name().is_some(),
                        "the whiteout {name:?} names nothing"
                    );
                    if !placed.contains(&hidden) {
                        self.tree.remove(&hidden)?;
                    }
                }
                _ => {
                    self.place(&mut entry, &name)?;
                    name.ancestors().take_while(|name| placed.insert(name.to_path_buf())).for_each(drop);
                }
            }
        }
        // The padding counts for the hash, and a compressed stream's own checksum comes last.
        let mut rest = archive.into_inner();
        io::copy(&mut rest, &mut io::sink()).map_err(not_an_archive)?;
        Ok(hex(rest.1.finish()))
    }

    /// For what was built on `base` where only root exists: files that are as they were keep their owners.
    pub fn inherit_owners(&mut self, base: &Image) -> Result<()> {
        for (name, user, group, mode) in shelf::owners(base)? {
            if let Ok(status) = self.tree.status(Path::new(&std::ffi::OsString::from_vec(name)))
                && status.st_mode == mode & KIND_BITS | on_host(mode)
            {
                self.owners.insert(status.st_ino, (user, group, mode & 0o7777));
            }
        }
        Ok(())
    }

    /// Returns the owners to note, and the size.
    pub(crate) fn finish(&mut self) -> Result<(Vec<Owned>, u64)> {
        let root = self.workshop.folder.join("root");
        if !["bin", "usr"].iter().any(|folder| self.tree.has(folder)) {
            let hint =
                "/bin or /usr must be at the top of the archive, as `tar -C FOLDER -cf FILE .` puts them";
            return Err(problem("it is not a root file system", hint));
        }
        for (name, mode) in MOUNT_POINTS {
            self.tree.remove(name.as_ref())?;
            fs_err::create_dir(root.join(name))?;
            fs_err::set_permissions(root.join(name), PermissionsExt::from_mode(mode))?;
            self.owners.remove(&root.join(name).metadata()?.ino());
        }
        // The guest's loader would obey this file before any filter is in place.
        self.tree
            .make_folder("etc".as_ref())
            .ok()
            .filter(|_| !root.join("etc").is_symlink())
            .context("its /etc is not a folder")?;
        self.tree.remove("etc/ld.so.preload".as_ref())?;
        self.tree.finish();
        let shell = if self.tree.has("bin/bash") { "/bin/bash" } else { "/bin/sh" };
        self.environment.insert("SHELL".into(), shell.into());

        let (mut owners, mut bytes, mut pending) = (Vec::new(), 0, vec![PathBuf::new()]);
        while let Some(folder) = pending.pop() {
            for entry in fs_err::read_dir(root.join(&folder))? {
                let (metadata, name) =
                    entry.and_then(|entry| Ok((entry.metadata()?, folder.join(entry.file_name()))))?;
                bytes += metadata.blocks() * 512 / if metadata.is_dir() { 1 } else { metadata.nlink() };
                if let Some(&(user, group, mode)) = self.owners.get(&metadata.ino()) {
                    owners.push((
                        name.as_os_str().as_bytes().to_vec(),
                        user,
                        group,
                        metadata.mode() & KIND_BITS | mode,
                    ));
                }
                pending.extend(metadata.is_dir().then_some(name));
            }
        }
        Ok((owners, bytes))
    }

    fn place(&mut self, entry: &mut tar::Entry<'_, impl Read>, name: &Path) -> Result<()> {
        let header = entry.header();
        let id = |id: io::Result<u64>| id.ok().and_then(|id| id.try_into().ok()).unwrap_or(0);
        let (user, group, mode) =
            (id(header.uid()), id(header.gid()), header.mode().map_err(not_an_archive)? & 0o7777);
        let kind = match header.entry_type() {
            tar::EntryType::Directory => FileType::Directory,
            _ => FileType::RegularFile,
        };
        let safe = on_host(kind.as_raw_mode() | mode);
        if self.tree.place(entry, name, safe)? {
            // Inodes are reused, so an ordinary file must clear what was noted of an earlier one.
            let inode = self.tree.status(name)?.st_ino;
            self.owners.remove(&inode);
            self.owners.extend(((user, group, mode) != (0, 0, safe)).then_some((inode, (user, group, mode))));
        }
        Ok(())
    }

    /// Removes what the layers before this one put below `folder`.
    fn remove_earlier(&mut self, folder: &Path, placed: &HashSet<PathBuf>) -> Result<()> {
        for name in self.tree.list(folder) {
            if !placed.contains(&name) {
                self.tree.remove(&name)?;
            } else if FileType::from_raw_mode(self.tree.status(&name)?.st_mode).is_dir() {
                self.remove_earlier(&name, placed)?;
            }
        }
        Ok(())
    }
}

/// The permissions of the host's copy, given a file's kind and true ones.
fn on_host(mode: u32) -> u32 {
    mode & 0o1777 | if FileType::from_raw_mode(mode).is_dir() { 0o700 } else { 0o600 }
}

fn not_an_archive(error: io::Error) -> anyhow::Error {
    let cause: String =
        error.to_string().chars().filter(|c| c.is_ascii_graphic() || *c == ' ').take(100).collect();
    anyhow::anyhow!(cause).context("it is not a tar archive, or is damaged")
}

pub(crate) struct Hashed<R>(pub(crate) R, pub(crate) digest::Context);

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&length| self.1.update(&buffer[..length]))
    }
}
