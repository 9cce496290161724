//! File contents, each stored once under its hash.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use anyhow::Result;
use tempfile::NamedTempFile;

use crate::merge::Contents;
use crate::storage;

pub(crate) struct Blobs {
    folder: PathBuf,
}

pub(crate) struct Draft {
    file: NamedTempFile,
    hasher: blake3::Hasher,
}

impl Blobs {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub(crate) fn path(&self, id: &str) -> PathBuf {
        self.folder.join(id)
    }

    pub(crate) fn draft(&self) -> Result<Draft> {
        fs_err::create_dir_all(&self.folder)?;
        Ok(Draft { file: NamedTempFile::new_in(&self.folder)?, hasher: blake3::Hasher::new() })
    }

    pub(crate) fn keep(&self, draft: Draft) -> Result<String> {
        let (id, length) = (draft.id(), draft.file.as_file().metadata()?.len());
        // Renaming over a file makes ext4 write it out at once. One that a power cut has left short is replaced.
        if !self.path(&id).metadata().is_ok_and(|known| known.len() == length) {
            draft.file.persist(self.path(&id))?;
        }
        Ok(id)
    }

    pub(crate) fn add(&self, mut content: impl Read) -> Result<String> {
        let mut draft = self.draft()?;
        io::copy(&mut content, &mut draft)?;
        self.keep(draft)
    }

    pub(crate) fn sync<'a>(&self, ids: impl Iterator<Item = &'a str>) -> Result<()> {
        storage::sync(&self.folder, &ids.map(|id| self.path(id)).collect::<Vec<_>>())
    }
}

impl Contents for Blobs {
    fn read(&self, id: &str) -> Result<Vec<u8>> {
        Ok(fs_err::read(self.path(id))?)
    }

    fn write(&self, content: &[u8]) -> Result<String> {
        self.add(content)
    }
}

impl Draft {
    pub(crate) fn id(&self) -> String {
        self.hasher.finalize().to_string()
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.file.as_file_mut().write(bytes)?;
        self.hasher.update(&bytes[..length]);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
