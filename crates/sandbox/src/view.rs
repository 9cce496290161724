//! The file system that a sandbox sees: mounts, symlinks and a few made-up files.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use crate::{Access, Mount};

/// The kernel's own bound on symlinks in one path.
const MOST_LINKS: usize = 40;

#[derive(Debug, Default)]
pub(crate) struct View {
    /// By target, so that every mount comes after those that hold it. Bytes compare faster than paths.
    mounts: BTreeMap<OsString, Mount>,
    links: BTreeMap<PathBuf, PathBuf>,
    resolved: HashMap<OsString, PathBuf>,
    pub(crate) files: Vec<(PathBuf, Content)>,
}

#[derive(Debug)]
pub(crate) enum Content {
    Text(String),
    /// The host's file at the same path.
    Copied,
}

/// What stands at one path of a sandbox.
pub(crate) enum Part {
    Bind {
        source: PathBuf,
        is_writable: bool,
    },
    /// An empty folder that cannot be written to.
    Mask,
    Link(PathBuf),
    File(Vec<u8>),
}

impl Mount {
    /// With `source`, which may stand in for its own.
    pub(crate) fn part(&self, source: PathBuf) -> (PathBuf, Part) {
        (self.target.clone(), Part::Bind { source, is_writable: self.access != Access::ReadOnly })
    }
}

impl View {
    /// Replaces whatever was planned at the same place.
    pub(crate) fn mount(&mut self, mount: Mount) {
        self.mounts.insert(mount.target.components().collect::<PathBuf>().into(), mount);
    }

    /// Shows a host path, if it exists, at its own place.
    pub(crate) fn show(&mut self, path: &Path, access: Access) {
        if let Some(real) = self.resolve(path) {
            self.mounts.entry(real.clone().into()).or_insert_with(|| Mount::new(&real, &real, access));
        }
    }

    /// Like [`Self::show`], but a file is copied, which takes a tenth of the time of a mount.
    pub(crate) fn show_setting(&mut self, path: &Path) {
        match self.resolve(path).filter(|real| !self.shows(real)) {
            Some(real) if real.is_file() => self.files.push((real, Content::Copied)),
            Some(real) => self.show(&real, Access::ReadOnly),
            None => {}
        }
    }

    /// The real path. The symlinks on the way are kept, so that the name works inside too.
    pub(crate) fn resolve(&mut self, path: &Path) -> Option<PathBuf> {
        let mut links = Vec::new();
        let known = path.ancestors().find_map(|start| {
            Some((self.resolved.get(start.as_os_str())?.clone(), path.strip_prefix(start).ok()?))
        });
        let (start, rest) = known.unwrap_or((PathBuf::from("/"), path));
        let real = follow(start, rest, &mut links)?;
        self.links.extend(links);
        self.resolved.insert(path.into(), real.clone());
        Some(real)
    }

    /// Every real path that has been looked up.
    pub(crate) fn resolved(&self) -> impl Iterator<Item = &Path> {
        self.resolved.values().map(PathBuf::as_path)
    }

    /// Whether the host's own file at this real path is visible.
    pub(crate) fn shows(&self, path: &Path) -> bool {
        self.holder(path).is_some_and(|mount| mount.source == mount.target)
    }

    /// Without those that repeat what is there anyway.
    pub(crate) fn mounts(&self) -> impl Iterator<Item = &Mount> {
        let is_plain = |mount: &Mount| mount.access == Access::ReadOnly && mount.source == mount.target;
        self.mounts.values().filter(move |mount| {
            !(is_plain(mount)
                && mount.target.parent().and_then(|parent| self.holder(parent)).is_some_and(is_plain))
        })
    }

    /// The symlinks that no mount brings along or covers.
    pub(crate) fn links(&self) -> impl Iterator<Item = (PathBuf, Part)> {
        let is_needed =
            |link| !self.shows(link) && !self.mounts.values().any(|mount| mount.target.starts_with(link));
        let needed = self.links.iter().filter(move |(link, _)| is_needed(link));
        needed.map(|(link, target)| (link.clone(), Part::Link(target.clone())))
    }

    fn holder(&self, path: &Path) -> Option<&Mount> {
        path.ancestors().find_map(|folder| self.mounts.get(folder.as_os_str()))
    }
}

fn follow(mut real: PathBuf, path: &Path, links: &mut Vec<(PathBuf, PathBuf)>) -> Option<PathBuf> {
    for component in path.components() {
        match component {
            Component::ParentDir => drop(real.pop()),
            Component::CurDir => {}
            _ => real.push(component),
        }
        if matches!(component, Component::Normal(_)) && real.symlink_metadata().ok()?.is_symlink() {
            let target = real.read_link().ok().filter(|_| links.len() < MOST_LINKS)?;
            links.push((real.clone(), target.clone()));
            real.pop();
            real = follow(real, &target, links)?;
        }
    }
    Some(real)
}
