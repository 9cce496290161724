//! A checkpoint as a git patch. Git makes it in a scratch repository that holds only the changed files.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::blobs::Blobs;
use crate::change::{self, Change, Renames};
use crate::git::Git;
use crate::{Checkpoint, Storage};

#[derive(Debug, Clone, Copy)]
pub enum PatchStyle {
    /// Whole, for `git apply`.
    Complete,
    /// Binary files are only named.
    Readable,
    /// One line a file.
    Summary,
}

impl Storage {
    pub fn patch(&self, checkpoint: &Checkpoint, style: PatchStyle) -> Result<Vec<u8>> {
        let style: &[&str] = match style {
            PatchStyle::Complete => &["--patch", "--binary"],
            PatchStyle::Readable => &["--patch"],
            PatchStyle::Summary => &["--stat=100", "--summary"],
        };
        compare(&checkpoint.changes, &self.blobs(), style)
    }
}

pub(crate) fn find_renames(changes: &[Change], blobs: &Blobs) -> Result<Renames> {
    let moved: Vec<_> =
        changes.iter().filter(|change| change.before.is_some() != change.after.is_some()).cloned().collect();
    Ok(change::parse_raw_diff(&compare(&moved, blobs, &["-z"])?)?.1)
}

fn compare(changes: &[Change], blobs: &Blobs, style: &[&str]) -> Result<Vec<u8>> {
    let folder = TempDir::new().context("could not make a temporary folder")?;
    let git = Git::scratch(folder.path())?;
    git.feed(&["fast-import", "--quiet", "--depth=0"], |stdin| {
        let mut stream = BufWriter::new(stdin);
        import(&mut stream, "before", changes.iter().map(Change::reversed), blobs)?;
        import(&mut stream, "after", changes.iter().cloned(), blobs)?;
        Ok(stream.flush()?)
    })?;
    git.output(&[&["diff-tree", "-r", "-M", "-l10000"], style, &["before", "after"]].concat())
}

/// Writes the commit that holds each change's result.
fn import(
    stream: &mut impl Write,
    branch: &str,
    changes: impl Iterator<Item = Change>,
    blobs: &Blobs,
) -> Result<()> {
    write!(stream, "commit refs/heads/{branch}\ncommitter <> 0 +0000\ndata 0\n")?;
    for Change { path, after, .. } in changes {
        let Some(version) = after else { continue };
        let mut content = fs_err::File::open(blobs.path(&version.id))
            .with_context(|| format!("{path} is no longer kept"))?;
        let quoted: String = path.as_bytes().iter().map(|byte| format!("\\{byte:03o}")).collect();
        write!(stream, "M {:o} inline \"{quoted}\"\ndata {}\n", version.mode, content.metadata()?.len())?;
        io::copy(&mut content, stream)?;
    }
    Ok(writeln!(stream)?)
}
