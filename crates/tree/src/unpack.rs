//! Placing the entries of a tar stream that may be hostile. The kernel resolves every name as if the
//! tree were the root, so no `..` and no link leads out of it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec, Timestamps};
use rustix::io::Errno;
use tar::{Entry, EntryType};

const BUFFER_BYTES: usize = 256 << 10;
const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY);

pub struct Tree {
    root: OwnedFd,
    /// The folder of the last entry, which is usually that of the next too.
    recent: Option<(PathBuf, OwnedFd)>,
    /// Set last, since each entry changes its folder's time.
    folder_times: Vec<(PathBuf, Timestamps)>,
    buffer: Vec<u8>,
    /// The stream's name for the root.
    prefix: &'static str,
}

/// An entry's name below the root. The root's own is empty.
pub fn name_of(path: &Path) -> Result<PathBuf> {
    ensure!(
        !path.components().any(|part| part == Component::ParentDir),
        "the name {path:?} leads out of the archive"
    );
    ensure!(path.as_os_str().len() < wire::limits::PATH_BYTES, "a name is longer than a path may be");
    Ok(path.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

impl Tree {
    pub fn at(root: &Path) -> Result<Self> {
        let root = fs_err::File::open(root)?.into_file().into();
        Ok(Self { root, recent: None, folder_times: Vec::new(), buffer: Vec::new(), prefix: "" })
    }

    /// For a stream whose hard links name their files with this in front. No symlink is then followed at all.
    pub(crate) fn below(self, prefix: &'static str) -> Self {
        Self { prefix, ..self }
    }

    /// Places everything as the stream has it, but for the owners.
    pub fn unpack(&mut self, stream: impl Read) -> Result<()> {
        for entry in tar::Archive::new(stream).entries()? {
            let mut entry = entry?;
            let (name, mode) = (name_of(&entry.path()?)?, entry.header().mode()?);
            self.place(&mut entry, &name, mode)?;
        }
        self.finish();
        Ok(())
    }

    /// Replaces whatever is at `name`, except that folders merge. Returns whether it made a file, a folder or
    /// a symlink: a hard link is none of them, and special files are left out.
    pub fn place(&mut self, entry: &mut Entry<'_, impl Read>, name: &Path, mode: u32) -> Result<bool> {
        let mode = Mode::from_raw_mode(mode & 0o7777);
        self.try_to_place(entry, name, mode).with_context(|| format!("could not unpack {name:?}"))
    }

    /// Opens a regular file for reading.
    pub fn read(&self, name: &Path) -> io::Result<File> {
        Ok(self.open(name, OFlags::RDONLY)?.into())
    }

    pub fn has(&self, name: impl AsRef<Path>) -> bool {
        self.open(name.as_ref(), OFlags::PATH).is_ok()
    }

    /// Of `name` itself, even if it is a symlink.
    pub fn status(&self, name: &Path) -> io::Result<fs::Stat> {
        Ok(fs::fstat(self.open(name, OFlags::PATH | OFlags::NOFOLLOW)?)?)
    }

    /// The names of what a folder holds.
    pub fn list(&self, name: &Path) -> Vec<PathBuf> {
        let Ok(folder) = self.open(name, FOLDER) else { return Vec::new() };
        let entries = by_descriptor(&folder).read_dir().into_iter().flatten().flatten();
        entries.map(|entry| name.join(entry.file_name())).collect()
    }

    /// It need not exist.
    pub fn remove(&mut self, name: &Path) -> io::Result<()> {
        self.recent = None;
        match (name.parent().and_then(|folder| self.open(folder, FOLDER).ok()), name.file_name()) {
            (Some(folder), Some(name)) => remove(&folder, name),
            _ => Ok(()),
        }
    }

    /// Also makes the folders on the way.
    pub fn make_folder(&self, name: &Path) -> io::Result<OwnedFd> {
        let existing = name.ancestors().find_map(|start| Some((start, self.open(start, FOLDER).ok()?)));
        let (start, mut folder) = existing.ok_or(Errno::NOENT)?;
        for part in name.strip_prefix(start).unwrap_or(name) {
            fs::mkdirat(&folder, part, 0o755.into())?;
            folder = fs::openat(&folder, part, FOLDER | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        }
        Ok(folder)
    }

    pub fn finish(&mut self) {
        for (name, times) in std::mem::take(&mut self.folder_times) {
            // A later entry may have replaced it.
            let _ = self.open(&name, FOLDER).and_then(|folder| fs::futimens(folder, &times));
        }
    }

    fn try_to_place(&mut self, entry: &mut Entry<'_, impl Read>, name: &Path, mode: Mode) -> Result<bool> {
        let (Some(parent), Some(leaf)) = (name.parent(), name.file_name()) else { return Ok(false) };
        let times = times(entry)?;
        let folder = match self.recent.take() {
            Some((recent, folder)) if recent == parent => folder,
            _ => self.make_folder(parent).context("something that is not a folder is in its way")?,
        };
        let destination = entry.link_name()?.unwrap_or_default().into_owned();
        let kind = entry.header().entry_type();
        match kind {
            EntryType::Directory => {
                let make = || {
                    let made = fs::mkdirat(&folder, leaf, mode);
                    match fs::statat(&folder, leaf, AtFlags::SYMLINK_NOFOLLOW) {
                        Ok(status) if FileType::from_raw_mode(status.st_mode).is_dir() => Ok(status),
                        other => made.and(other),
                    }
                };
                if !has_mode(replacing(&folder, leaf, make)?, mode) {
                    fs::chmodat(&folder, leaf, mode, AtFlags::empty())?;
                }
                self.folder_times.push((name.to_owned(), times));
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file =
                    File::from(replacing(&folder, leaf, || fs::openat(&folder, leaf, flags, mode))?);
                let mut left = entry.size();
                self.buffer.resize(self.buffer.len().max(BUFFER_BYTES.min(left as usize)), 0);
                while left > 0 {
                    let length = entry.read(&mut self.buffer)?;
                    ensure!(length > 0, "the archive ends in the middle of it");
                    io::Write::write_all(&mut file, &self.buffer[..length])?;
                    left -= length as u64;
                }
                if !has_mode(fs::fstat(&file)?, mode) {
                    fs::fchmod(&file, mode)?;
                }
                fs::futimens(&file, &times)?;
            }
            EntryType::Symlink => {
                replacing(&folder, leaf, || fs::symlinkat(&destination, &folder, leaf))?;
                fs::utimensat(&folder, leaf, &times, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            EntryType::Link => {
                let first = name_of(&destination)?.strip_prefix(self.prefix)?.to_owned();
                let (Some(its_folder), Some(its_name)) = (first.parent(), first.file_name()) else {
                    bail!("it is a hard link to nothing")
                };
                let link =
                    || fs::linkat(self.open(its_folder, FOLDER)?, its_name, &folder, leaf, AtFlags::empty());
                if first != name {
                    replacing(&folder, leaf, link)
                        .with_context(|| format!("it is a hard link to {first:?}"))?;
                }
            }
            _ => return Ok(false),
        }
        self.recent = Some((parent.to_owned(), folder));
        Ok(kind != EntryType::Link)
    }

    fn open(&self, name: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let links =
            if self.prefix.is_empty() { ResolveFlags::NO_MAGICLINKS } else { ResolveFlags::NO_SYMLINKS };
        let inside = ResolveFlags::IN_ROOT | links;
        loop {
            match fs::openat2(
                &self.root,
                Path::new(".").join(name),
                flags | OFlags::CLOEXEC,
                Mode::empty(),
                inside,
            ) {
                // Something was renamed or mounted, anywhere, while a link's `..` was being followed.
                Err(Errno::AGAIN) => {}
                opened => return opened,
            }
        }
    }
}

fn times(entry: &mut Entry<'_, impl Read>) -> io::Result<Timestamps> {
    let whole = Timespec { tv_sec: entry.header().mtime().unwrap_or(0) as i64, tv_nsec: 0 };
    let exact = entry.pax_extensions()?.into_iter().flatten().flatten().find_map(|extension| {
        let (seconds, fraction) =
            extension.value().ok().filter(|_| extension.key() == Ok("mtime"))?.split_once('.')?;
        let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
        Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: nanoseconds.into() })
    });
    let time = exact.unwrap_or(whole);
    Ok(Timestamps { last_access: time, last_modification: time })
}

/// It usually has, and to look is cheaper than to write to a journal.
fn has_mode(status: fs::Stat, mode: Mode) -> bool {
    Mode::from_raw_mode(status.st_mode) == mode
}

fn replacing<T>(folder: &OwnedFd, name: &OsStr, create: impl Fn() -> rustix::io::Result<T>) -> io::Result<T> {
    match create() {
        Err(Errno::EXIST) => remove(folder, name).and_then(|()| Ok(create()?)),
        created => Ok(created?),
    }
}

fn remove(folder: &OwnedFd, name: &OsStr) -> io::Result<()> {
    match fs::unlinkat(folder, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => std::fs::remove_dir_all(by_descriptor(folder).join(name)),
        Err(Errno::NOENT) => Ok(()),
        removed => Ok(removed?),
    }
}

fn by_descriptor(folder: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", folder.as_raw_fd()).into()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::Packer;

    fn sh(folder: &Path, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    #[test]
    fn a_tree_arrives_as_it_left() {
        let folder = tempfile::tempdir().unwrap();
        let long = "n".repeat(200);
        let script = format!(
            "mkdir -p to from/empty from/{long}; cd from; seq 99999 > {long}/{long}; ln {long}/{long} hard; ln -s a/./b// short
             ln -s ../{long} long; printf x > \"$(printf 'a\\377\\nb')\"; chmod 4751 a*; touch -d '2001-02-03 4:5:6.000000007' a*"
        );
        sh(folder.path(), &script);
        let mut stream = Vec::new();
        let mut packer = Packer::new(&mut stream);
        packer.add(&folder.path().join("from"), Path::new("/deep/er"), &|_, _| true).unwrap();
        packer.finish().unwrap();
        Tree::at(&folder.path().join("to")).unwrap().unpack(&stream[..]).unwrap();

        let listing =
            r"find . -printf '%p %y %m %l %Ts\n' -type f -printf '%p %n %s %T@\n' | sort; cksum hard";
        assert_eq!(sh(&folder.path().join("to/deep/er"), listing), sh(&folder.path().join("from"), listing));
    }
}
