//! Which of a project's ignored folders are of no use with an image's toolchains.

use std::path::Path;

use wire::path::RelativePath;

pub(crate) const COMPILED: &str =
    "it holds code that was compiled for the host; `npm rebuild` or `npm ci` replaces that";
/// Past this, an ignored folder is not copied into a virtual machine.
const MOST_DELIVERED_BYTES: u64 = 2 << 30;

/// Why this folder stays out, if it does.
pub(crate) fn why_out(folder: &Path, is_delivered: bool) -> Option<&'static str> {
    let holds = |names: &[&str]| names.iter().any(|name| folder.join(name).exists());
    if holds(&["pyvenv.cfg", "conda-meta"]) {
        Some("left out: it belongs to the host's Python")
    } else if holds(&[".rustc_info.json"]) {
        Some("left out: the host's Rust built it")
    } else {
        (is_delivered && holds_more(folder, MOST_DELIVERED_BYTES))
            .then_some("left out: it holds more than 2 GiB")
    }
}

/// The outermost `node_modules` around `file`, if that is a native addon.
pub(crate) fn holding_compiled(file: &RelativePath) -> Option<RelativePath> {
    let folders = file.name().ends_with(b".node").then(|| file.ancestors())?;
    RelativePath::new(
        folders.filter(|folder| folder.ends_with(b"node_modules")).min_by_key(|folder| folder.len())?,
    )
    .ok()
}

pub fn holds_more(folder: &Path, bytes: u64) -> bool {
    size(folder, 0, bytes) > bytes
}

/// Adds the folder's bytes to `sum`, but stops counting once they are too many.
fn size(folder: &Path, mut sum: u64, most: u64) -> u64 {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        sum = match entry.metadata() {
            _ if sum > most => break,
            Ok(metadata) if metadata.is_dir() => size(&entry.path(), sum, most),
            metadata => sum.saturating_add(metadata.map_or(0, |metadata| metadata.len())),
        };
    }
    sum
}
