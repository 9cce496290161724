//! A folder that an import creates, and the files at the source that go into it.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::home::create_private;

pub struct Folder {
    pub target: PathBuf,
    /// By their paths within it.
    pub files: BTreeMap<PathBuf, Content>,
}

pub enum Content {
    Text(String),
    Copy(PathBuf),
    EmptyFolder,
}

/// The entry of that name, in whichever letter case it has.
pub fn find(folder: &Path, name: &str) -> PathBuf {
    let exact = folder.join(name);
    if exact.symlink_metadata().is_ok() {
        return exact;
    }
    entries(folder)
        .unwrap_or_default()
        .into_iter()
        .find(|path| name_of(path).eq_ignore_ascii_case(name))
        .unwrap_or(exact)
}

/// In order. A missing folder has none.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let mut paths = fs_err::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Folder {
    pub fn new(target: PathBuf) -> Self {
        Self { target, files: BTreeMap::new() }
    }

    /// Adds the file or the tree at `source`, if there is one. Returns what is left out: the agent that wrote there
    /// could have made a link to any file of the user's, so none is followed.
    pub fn gather(&mut self, source: &Path, place: &Path) -> Result<Vec<PathBuf>> {
        let (mut waiting, mut left_out) = (vec![(source.to_owned(), place.to_owned())], Vec::new());
        while let Some((source, place)) = waiting.pop() {
            match fs_err::symlink_metadata(&source) {
                Ok(found) if found.is_file() => drop(self.files.insert(place, Content::Copy(source))),
                Ok(found) if found.is_dir() => {
                    let inner = entries(&source)?;
                    self.files.extend(inner.is_empty().then(|| (place.clone(), Content::EmptyFolder)));
                    waiting.extend(
                        inner
                            .into_iter()
                            .map(|path| (path.clone(), place.join(path.file_name().unwrap_or_default()))),
                    );
                }
                Ok(_) => left_out.push(source),
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                Err(error) => return Err(error.into()),
            }
        }
        left_out.sort();
        Ok(left_out)
    }

    pub fn count(&self, part: &str) -> usize {
        self.files
            .iter()
            .filter(|(path, content)| path.starts_with(part) && !matches!(content, Content::EmptyFolder))
            .count()
    }

    /// Only the user can read what it makes.
    pub fn write_to(&self, draft: &Path) -> Result<()> {
        create_private(draft).with_context(|| format!("could not create {}", draft.display()))?;
        let mut made = draft.to_owned();
        for (place, content) in &self.files {
            let path = draft.join(place);
            let mut write = || {
                if let Some(parent) = path.parent().filter(|parent| *parent != made) {
                    create_private(parent)?;
                    made = parent.to_owned();
                }
                content.write(&path)
            };
            write().with_context(|| match content {
                Content::Copy(source) => format!("could not copy {}", source.display()),
                _ => format!("could not create {}", self.target.join(place).display()),
            })?;
        }
        Ok(())
    }
}

impl Content {
    fn write(&self, path: &Path) -> std::io::Result<()> {
        let create = |mode| std::fs::File::options().write(true).create_new(true).mode(mode).open(path);
        match self {
            Self::Text(text) => create(0o600)?.write_all(text.as_bytes()),
            Self::EmptyFolder => create_private(path),
            Self::Copy(source) => {
                // It may have become a link or a pipe since it was listed.
                let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
                let mut source = std::fs::File::options().read(true).custom_flags(flags).open(source)?;
                let found = source.metadata()?;
                let mut copy = create(0o600 | found.mode() & 0o100)?;
                std::io::copy(&mut source, &mut copy)?;
                copy.set_modified(found.modified()?)
            }
        }
    }
}
