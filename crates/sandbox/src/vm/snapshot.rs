//! Where an image's snapshots are kept: one for each guest, VMM, kernel and size of machine.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};

use anyhow::Result;
use wire::checkpoint::Stamp;

use super::Plan;
use crate::{Access, Mount};

/// For each image. Those that were used longest ago go.
const KEPT: usize = 3;
const DRAFT_NAME: &str = "new";
const WRITTEN: &str = "written";

pub(super) struct Snapshot(PathBuf);

/// A snapshot that is being taken. Unless it is kept, it is removed.
pub(super) struct Draft {
    pub(super) files: Snapshot,
    target: PathBuf,
    _turn: File,
}

impl Snapshot {
    pub(super) fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    pub(super) fn of(plan: &Plan<'_>) -> Result<Self> {
        let stamp = |file: &Path| fs_err::metadata(file).map(|metadata| Stamp::of(&metadata));
        let programs =
            [stamp(&plan.spec.guest)?, stamp(&plan.vm.monitor)?, stamp(&plan.vm.kernel.executable())?];
        let (size, host) = ((plan.vm.cpus, plan.memory_mib(), plan.vm.disk_bytes), rustix::system::uname());
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((
            programs,
            size,
            host.release(),
            host.nodename(),
        ));
        Ok(Self(plan.image.snapshots().join(format!("{key:016x}"))))
    }

    /// The machine's own disk, as its memory remembers it.
    pub(super) fn disk(&self) -> PathBuf {
        self.0.join("disk")
    }

    /// The pages of memory that a clone writes as it starts. None, if that is not known.
    pub(super) fn written_pages(&self) -> Vec<usize> {
        let list = std::fs::read(self.0.join(WRITTEN)).unwrap_or_default();
        list.as_chunks().0.iter().copied().map(usize::from_ne_bytes).collect()
    }

    pub(super) fn note_written_pages(&self, pages: &[usize]) -> Result<()> {
        let list: Vec<_> = pages.iter().flat_map(|page| page.to_ne_bytes()).collect();
        Ok(fs_err::write(self.0.join(WRITTEN), list)?)
    }

    /// Takes the places of the state and of the memory.
    pub(super) fn mounts(&self, [state, memory]: [&str; 2], access: Access) -> [Mount; 2] {
        [("state", state), ("memory", memory)]
            .map(|(name, target)| Mount::new(self.0.join(name), target, access))
    }

    /// `None` if it exists, or has come to while this waited for its turn.
    pub(super) async fn draft(&self) -> Result<Option<Draft>> {
        if File::open(&self.0).and_then(|folder| folder.set_modified(std::time::SystemTime::now())).is_ok() {
            return Ok(None);
        }
        let files = Self(self.0.with_file_name(DRAFT_NAME));
        let all = self.0.parent().unwrap_or(&self.0);
        fs_err::create_dir_all(all)?;
        let turn = fs_err::File::open(all)?.into_file();
        let turn = tokio::task::spawn_blocking(move || turn.lock().map(|()| turn)).await??;
        if self.0.exists() {
            return Ok(None);
        }
        let _ = std::fs::remove_dir_all(&files.0);
        let mut others: Vec<_> = fs_err::read_dir(all)?.flatten().collect();
        others.sort_by_key(|other| {
            std::cmp::Reverse(other.metadata().and_then(|metadata| metadata.modified()).ok())
        });
        others.iter().skip(KEPT - 1).try_for_each(|other| fs_err::remove_dir_all(other.path()))?;
        fs_err::create_dir(&files.0)?;
        Ok(Some(Draft { files, target: self.0.clone(), _turn: turn }))
    }

    /// Also removes `clone`, the disk that was copied from it.
    pub(super) fn discard(&self, clone: &Path) -> Result<()> {
        let _ = std::fs::remove_dir_all(&self.0);
        Ok(if clone.exists() { fs_err::remove_file(clone) } else { Ok(()) }?)
    }
}

impl Draft {
    pub(super) fn keep(self) -> Result<()> {
        // Firecracker has synced the other two.
        fs_err::File::open(self.files.disk())?.sync_data()?;
        Ok(fs_err::rename(&self.files.0, &self.target)?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.files.0);
    }
}
