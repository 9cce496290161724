//! A path inside a workspace that is safe to act on, whoever named it.

use std::borrow::Borrow;
use std::ffi::{CString, OsStr};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::limits;

/// Relative, with no `.`, `..` or `.git` in it. The bytes need not be UTF-8.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RelativePath(Vec<u8>);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a path inside the workspace")]
pub struct UnsafePath(String);

impl RelativePath {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Result<Self, UnsafePath> {
        let bytes = bytes.into();
        let is_plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !is_git_name(name);
        if bytes.len() > limits::PATH_BYTES
            || bytes.contains(&0)
            || !bytes.split(|&b| b == b'/').all(is_plain)
        {
            return Err(UnsafePath(String::from_utf8_lossy(&bytes).chars().take(200).collect()));
        }
        Ok(Self(bytes))
    }

    /// `name` below `folder`, where `None` is the workspace itself.
    pub fn within(folder: Option<&Self>, name: &[u8]) -> Result<Self, UnsafePath> {
        match folder {
            Some(folder) => Self::new([&folder.0, &b"/"[..], name].concat()),
            None => Self::new(name),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    pub fn name(&self) -> &[u8] {
        self.0.rsplit(|&b| b == b'/').next().unwrap_or_default()
    }

    /// The folders that hold it, outermost first.
    pub fn ancestors(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        (0..self.0.len()).filter(|&at| self.0[at] == b'/').map(|at| &self.0[..at])
    }

    pub fn parent(&self) -> Option<Self> {
        self.ancestors().next_back().map(|folder| Self(folder.to_vec()))
    }

    /// The range, in byte order, of every path below this one.
    pub fn descendants(&self) -> std::ops::Range<Self> {
        let followed_by = |byte| Self([&self.0[..], &[byte]].concat());
        followed_by(b'/')..followed_by(b'/' + 1)
    }
}

/// Case-folding and FAT-like file systems take all of these for `.git`.
fn is_git_name(name: &[u8]) -> bool {
    let end = name.iter().rposition(|b| !matches!(b, b'.' | b' ')).map_or(0, |last| last + 1);
    name[..end].eq_ignore_ascii_case(b".git") || name[..end].eq_ignore_ascii_case(b"git~1")
}

impl AsRef<Path> for RelativePath {
    fn as_ref(&self) -> &Path {
        self.as_path()
    }
}

impl Borrow<[u8]> for RelativePath {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for RelativePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A line break in a name could pose as another line of a report.
        f.write_str(&String::from_utf8_lossy(&self.0).replace('\n', "\\n"))
    }
}

impl fmt::Debug for RelativePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_path().fmt(f)
    }
}

/// As text, or else as a list of bytes.
impl Serialize for RelativePath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(&self.0) {
            Ok(text) => serializer.serialize_str(text),
            Err(_) => serializer.serialize_bytes(&self.0),
        }
    }
}

impl<'de> Deserialize<'de> for RelativePath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // It takes either form, and refuses a NUL as we do.
        Self::new(CString::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_leaves_the_workspace_or_enters_git_does_not_decode() {
        let names = ["", "/etc/passwd", "../x", "a/../../x", "a//b", "a/.", "a/", "a\0b"];
        let git = [".git/hooks/pre-commit", "sub/.git/config", ".GIT/config", ".git./config", "git~1/config"];
        for name in names.iter().chain(&git) {
            assert!(serde_json::from_value::<RelativePath>((*name).into()).is_err(), "{name:?}");
        }
    }

    #[test]
    fn odd_but_harmless_names_survive_the_wire() {
        for name in [&b".gitignore"[..], b"a b/..c", b"caf\xe9", b"line\nbreak"] {
            let json = serde_json::to_string(&RelativePath::new(name).unwrap()).unwrap();
            assert_eq!(serde_json::from_str::<RelativePath>(&json).unwrap().as_bytes(), name);
        }
    }
}
