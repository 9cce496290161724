//! Takes out of an image what a sandbox that was lived in should not pass on.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use sandbox::secret_files::{self, Among};
use wire::system::{HOME_FOLDERS, PLACEHOLDER_DIGITS, PLACEHOLDER_START};

use crate::Draft;

const PIECE_BYTES: usize = 1 << 20;

impl Draft {
    /// Removes the likely secrets and the shells' histories from the homes, and blanks every placeholder. Returns
    /// what it has removed.
    pub fn clean(&mut self) -> Result<Vec<PathBuf>> {
        let (root, mut removed, mut buffer) =
            (self.workshop.folder.join("root"), Vec::new(), vec![0; PIECE_BYTES]);
        let mut pending = vec![PathBuf::new()];
        while let Some(folder) = pending.pop() {
            let is_home = HOME_FOLDERS.iter().any(|home| folder.starts_with(home));
            for entry in fs_err::read_dir(root.join(&folder))? {
                let entry = entry?;
                let (name, kind) = (folder.join(entry.file_name()), entry.file_type()?);
                if is_home && is_private(&entry.path(), kind) {
                    self.tree.remove(&name)?;
                    removed.push(Path::new("/").join(name));
                } else if kind.is_dir() {
                    pending.push(name);
                } else if kind.is_file() {
                    blank_placeholders(&entry.path(), &mut buffer)?;
                }
            }
        }
        Ok(removed)
    }
}

fn is_private(path: &Path, kind: std::fs::FileType) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let is_packages = path
        .iter()
        .any(|part| ["node_modules", "site-packages", "registry", "pkg"].iter().any(|name| part == *name));
    let is_history = name.starts_with(b".") && name.ends_with(b"_history");
    kind.is_dir() && secret_files::is_secret_folder(name)
        || kind.is_file()
            && !is_packages
            && (is_history || secret_files::is_secret_file(path, Among::Generated))
}

fn blank_placeholders(path: &Path, buffer: &mut [u8]) -> Result<()> {
    let (file, whole) = (fs_err::File::open(path)?.into_file(), PLACEHOLDER_START.len() + PLACEHOLDER_DIGITS);
    let mut offset = 0;
    loop {
        let length = file.read_at(buffer, offset)?;
        for start in memchr::memmem::find_iter(&buffer[..length], PLACEHOLDER_START) {
            let digits = buffer[..length].get(start + PLACEHOLDER_START.len()..start + whole);
            if digits.is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit)) {
                let writable = fs_err::OpenOptions::new().write(true).open(path)?.into_file();
                writable.write_all_at(&vec![b'x'; whole], offset + start as u64)?;
            }
        }
        if length < buffer.len() {
            return Ok(());
        }
        offset += (length - whole) as u64;
    }
}
