//! One file or folder on its way to the other side of the link, as `cp` would place it.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::pack::PLAIN_MODE;
use crate::{Packer, Tree, name_of};

const ITEM: &str = "item";

#[derive(Clone, Copy, PartialEq)]
pub enum Git {
    Kept,
    LeftOut,
}

/// Follows `source` itself, if it is a symlink.
pub fn pack_copy(packer: &mut Packer<impl Write>, source: &Path) -> Result<()> {
    let real = fs_err::canonicalize(source)?;
    fs_err::File::open(&real)?;
    packer.add(&real, ITEM.as_ref(), &|_, _| true)
}

/// A copy of something called `name` goes into `place` if that is a folder, and otherwise becomes it.
pub fn target_of(place: &Path, name: Option<&OsStr>) -> Result<PathBuf> {
    let is_folder = place.is_dir();
    ensure!(
        is_folder || !place.as_os_str().as_encoded_bytes().ends_with(b"/"),
        "there is no folder {}",
        place.display()
    );
    Ok(name.filter(|_| is_folder).map_or(place.to_owned(), |name| place.join(name)))
}

/// Nothing but `target` and what is below it changes, whatever the stream holds. Folders merge, and a file
/// appears whole or not at all. Returns whether a `.git` was left out.
pub fn unpack_copy(stream: impl Read, target: &Path, git: Git) -> Result<bool> {
    let mut archive = tar::Archive::new(stream);
    let mut entries = archive.entries()?;
    let mut first = entries.next().context("nothing came")??;
    let mode = first.header().mode()? & PLAIN_MODE;
    if !first.header().entry_type().is_dir() {
        ensure!(first.header().entry_type().is_file(), "it is neither a file nor a folder");
        ensure!(!target.is_dir(), "{} is a folder", target.display());
        let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let draft = tempfile::Builder::new().prefix(".steading-").tempfile_in(folder)?.into_temp_path();
        Tree::at(folder)?.place(&mut first, draft.file_name().unwrap_or_default().as_ref(), mode)?;
        return Ok(draft.persist(target).map(|()| false)?);
    }
    if !target.is_dir() {
        fs_err::create_dir(target)?;
    }
    let (mut tree, mut is_left_out) = (Tree::at(target)?.below(ITEM), false);
    for entry in entries {
        let mut entry = entry?;
        let (name, mode) = (name_of(&entry.path()?)?, entry.header().mode()? & PLAIN_MODE);
        if git == Git::LeftOut && name.iter().any(|part| part.eq_ignore_ascii_case(".git")) {
            is_left_out = true;
            continue;
        }
        let needed = if entry.header().entry_type().is_dir() { 0o700 } else { 0 };
        tree.place(&mut entry, name.strip_prefix(ITEM)?, mode | needed)?;
    }
    tree.finish();
    Ok(is_left_out)
}

#[cfg(test)]
mod tests {
    use tar::EntryType::{Directory, Link, Regular, Symlink};

    use super::*;

    #[test]
    fn a_hostile_stream_reaches_nothing_beside_its_target() {
        let attempts: [&[_]; 4] = [
            &[(Directory, "item", ""), (Symlink, "item/up", ".."), (Regular, "item/up/beside", "")],
            &[(Directory, "item", ""), (Regular, "beside", "")],
            &[(Directory, "item", ""), (Link, "item/same", "beside")],
            &[(Symlink, "item", "."), (Regular, "item/beside", "")],
        ];
        for entries in attempts {
            let (folder, mut archive) = (tempfile::tempdir().unwrap(), tar::Builder::new(Vec::new()));
            std::fs::write(folder.path().join("beside"), "mine").unwrap();
            for &(kind, name, destination) in entries {
                let mut header = tar::Header::new_gnu();
                header.set_entry_type(kind);
                header.set_size(0);
                header.set_mode(0o755);
                header.set_link_name_literal(destination).unwrap();
                archive.append_data(&mut header, name, std::io::empty()).unwrap();
            }
            let _ =
                unpack_copy(&archive.into_inner().unwrap()[..], &folder.path().join("target"), Git::LeftOut);
            assert_eq!(std::fs::read_to_string(folder.path().join("beside")).unwrap(), "mine");
            assert!(
                !folder.path().join("target/same").exists() && !folder.path().join("target").is_symlink()
            );
        }
    }
}
