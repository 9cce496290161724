//! How the host learns what changed in a workspace without looking at it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use crate::frame::{self, Channel, Frame};
use crate::limits::CHUNK_BYTES;
use crate::link::Stream;
use crate::path::RelativePath;

/// The longest that Linux is built with.
const TICK_NANOSECONDS: i64 = 10_000_000;

#[derive(Debug, Serialize, Deserialize)]
pub struct Survey {
    pub root: OsString,
    /// The folder whose files are kept with the session.
    pub output: Option<OsString>,
    /// Only the sources that the host lists are looked at.
    pub is_partial: bool,
    /// A larger file is passed over.
    pub file_bytes: Option<u64>,
    /// Ignore rules for the root where it is not a repository.
    pub excludes: String,
    pub repositories: Vec<Repository>,
}

/// A git repository in the workspace, as it was at the start.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Repository {
    /// `None` is the root.
    pub folder: Option<RelativePath>,
    /// The ignore rules that live outside the work tree.
    pub excludes: String,
    /// While the metadata still has this fingerprint, there is no need to run git.
    pub fingerprint: u64,
    pub refs: Refs,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Refs {
    /// The full name of the branch that is checked out.
    pub branch: Option<String>,
    /// `None` before the first commit.
    pub head: Option<ObjectId>,
    pub tips: BTreeMap<String, ObjectId>,
}

impl Refs {
    /// Reads the output of `git show-ref --head`.
    pub fn parse(listing: &[u8], branch: Option<String>) -> Self {
        let mut tips: BTreeMap<_, _> = String::from_utf8_lossy(listing)
            .lines()
            .filter_map(|line| {
                let (id, name) = line.split_once(' ')?;
                Some((name.to_owned(), ObjectId::try_from(id.to_owned()).ok()?))
            })
            .collect();
        Self { branch, head: tips.remove("HEAD"), tips }
    }
}

/// Only hex digits, so git can never take it for an option or a revision expression.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ObjectId(String);

#[derive(Debug, thiserror::Error)]
#[error("not an object id")]
pub struct NotAnObjectId;

impl ObjectId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for ObjectId {
    type Error = NotAnObjectId;

    fn try_from(id: String) -> Result<Self, NotAnObjectId> {
        let is_hash = matches!(id.len(), 40 | 64) && id.bytes().all(|b| b.is_ascii_hexdigit());
        if is_hash { Ok(Self(id)) } else { Err(NotAnObjectId) }
    }
}

impl std::fmt::Display for ObjectId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// The paths that were there at the start. JSON would take longer than looking at them all.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Known<'a> {
    #[serde(borrow)]
    pub sources: Vec<(&'a [u8], Stamp)>,
    /// Files have a stamp, so that a change which will not be kept can be reported.
    #[serde(borrow)]
    pub ignored: Vec<(&'a [u8], Option<Stamp>)>,
}

impl<'a> Known<'a> {
    pub async fn send(&self, stream: &mut Stream) -> io::Result<()> {
        for piece in postcard::to_vec(self).map_err(io::Error::other)?.chunks(CHUNK_BYTES) {
            frame::send_data(stream, Channel::Output, piece).await?;
        }
        frame::send(stream, &()).await
    }

    pub async fn receive(stream: &mut Stream, buffer: &'a mut Vec<u8>) -> io::Result<Self> {
        while let Some(Frame::<()>::Data(_, piece)) = frame::receive_frame(stream).await? {
            buffer.extend(piece);
        }
        postcard::from_bytes(buffer).map_err(io::Error::other)
    }
}

/// Differs whenever a file was written, replaced or moved. No program can set a change time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp(u64, u64, i64, i64);

impl Stamp {
    /// No file has it, so whichever is there counts as changed.
    pub const NONE: Self = Self(0, 0, 0, 0);

    /// Whether any later write would change it. One within the same tick of the kernel's clock might not.
    pub fn is_settled(self) -> bool {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        now.as_nanos() as i64 - self.3 > TICK_NANOSECONDS
    }

    pub fn of(metadata: &Metadata) -> Self {
        let nanoseconds = |seconds: i64, rest| seconds.wrapping_mul(1_000_000_000).wrapping_add(rest);
        Self(
            metadata.ino(),
            // The kernel's clock is coarse, so the mode can change within one tick of the copy.
            metadata.size() << 12 | u64::from(metadata.mode() & 0o7777),
            nanoseconds(metadata.mtime(), metadata.mtime_nsec()),
            nanoseconds(metadata.ctime(), metadata.ctime_nsec()),
        )
    }
}

/// The kinds of file that git tells apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    File,
    Executable,
    /// Its content is the link's target.
    Symlink,
}

impl Mode {
    /// `None` for a folder or a special file.
    pub fn of(metadata: &Metadata) -> Option<Self> {
        match metadata.file_type() {
            kind if kind.is_symlink() => Some(Self::Symlink),
            kind if !kind.is_file() => None,
            _ if metadata.mode() & 0o100 != 0 => Some(Self::Executable),
            _ => Some(Self::File),
        }
    }
}

/// One finding of a survey. Content follows its message as data frames.
#[derive(Debug, Serialize, Deserialize)]
pub enum Found {
    /// A file that may have changed, with its stamp and whether that is settled, then its content.
    File(RelativePath, Mode, #[serde(default)] (Stamp, bool)),
    Deleted(RelativePath),
    /// A file in the output folder, then its content.
    Output(RelativePath),
    /// The refs that moved in the survey's nth repository, then a pack of their new objects.
    Commits {
        repository: usize,
        refs: Refs,
        subjects: Vec<String>,
    },
    /// Git failed in the nth repository. This voids any `Commits` for it.
    CommitsLost {
        repository: usize,
        reason: String,
    },
    /// Something new or changed that a checkpoint does not hold, such as an ignored file.
    LeftOut(String),
    Failed(String),
    End,
}

/// A file of the workspace that the host changes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Replacement {
    pub path: RelativePath,
    /// What must be there.
    pub expected: Option<Stamp>,
    /// `None` removes it.
    pub mode: Option<Mode>,
}
