//! Walking a project under git's ignore rules. The host does it to plan a copy, and the guest to
//! find what changed, so both agree on what is source.

mod rules;

use std::fs::DirEntry;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use wire::checkpoint::Stamp;
use wire::path::RelativePath;

pub use crate::rules::Patterns;
use crate::rules::Rules;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Folder,
    File,
    Symlink,
}

pub trait Visitor {
    /// `folder` holds a `.git`. Returning its outside ignore rules makes it a repository, where the
    /// rules of enclosing folders no longer count.
    fn repository(&mut self, folder: Option<&RelativePath>) -> Option<String>;

    /// For a folder, returns whether to enter it.
    fn entry(&mut self, path: &RelativePath, kind: Kind, ignored: bool) -> bool;

    /// A folder below the root could not be listed. Returning the error ends the walk.
    fn unreadable(&mut self, folder: &RelativePath, error: io::Error) -> io::Result<()>;
}

/// Visits everything below `root` but git's metadata and special files. Follows no symlink.
/// `excludes` apply unless the root is a repository.
pub fn walk(root: &Path, excludes: &str, visitor: &mut impl Visitor) -> io::Result<()> {
    let rules = Rules::new(excludes.as_bytes(), None, None);
    visit(list(root)?, None, false, &rules, visitor)
}

/// Whether the `.gitignore` files from `root` down to `folder` ignore it.
pub fn is_ignored_folder(root: &Path, folder: &RelativePath) -> bool {
    fn check(root: &Path, base: Option<&RelativePath>, rest: &[&[u8]], outer: Option<&Rules<'_>>) -> bool {
        let Some((name, rest)) = rest.split_first() else { return false };
        let Ok(path) = RelativePath::within(base, name) else { return true };
        let file = base.map_or(root.to_owned(), |base| root.join(base)).join(".gitignore");
        let rules = Rules::new(&std::fs::read(file).unwrap_or_default(), base, outer);
        rules.ignores(&path, true) || check(root, Some(&path), rest, Some(&rules))
    }
    let names: Vec<_> = folder.as_bytes().split(|&b| b == b'/').collect();
    check(root, None, &names, None)
}

/// Differs once git has moved a ref or written the index in `git_dir`.
pub fn fingerprint(git_dir: &Path) -> u64 {
    fn add(path: &Path, hasher: &mut DefaultHasher) {
        let Ok(metadata) = path.symlink_metadata() else { return };
        if !metadata.is_dir() {
            return Stamp::of(&metadata).hash(hasher);
        }
        let mut children: Vec<_> = list(path).unwrap_or_default().iter().map(DirEntry::path).collect();
        children.sort();
        children.iter().for_each(|child| add(child, hasher));
    }
    let mut hasher = DefaultHasher::new();
    for name in ["HEAD", "index", "packed-refs", "refs"] {
        add(&git_dir.join(name), &mut hasher);
    }
    hasher.finish()
}

fn list(folder: &Path) -> io::Result<Vec<DirEntry>> {
    let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", folder.display()));
    std::fs::read_dir(folder).and_then(Iterator::collect).map_err(named)
}

fn visit(
    entries: Vec<DirEntry>,
    folder: Option<&RelativePath>,
    mut inside_ignored: bool,
    outer: &Rules<'_>,
    visitor: &mut impl Visitor,
) -> io::Result<()> {
    let names: Vec<_> = entries.iter().map(DirEntry::file_name).collect();
    let named = |wanted: &str| names.iter().position(|name| name == wanted).map(|at| &entries[at]);

    let excludes = named(".git").and_then(|_| visitor.repository(folder));
    let repository = excludes.map(|excludes| Rules::new(excludes.as_bytes(), folder, None));
    inside_ignored &= repository.is_none();
    let outer = repository.as_ref().unwrap_or(outer);
    // Like git, take no rules from a symlink.
    let own = named(".gitignore").filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    let own = own.and_then(|entry| fs_err::read(entry.path()).ok());
    let own = own.map(|text| Rules::new(&text, folder, Some(outer)));
    let rules = own.as_ref().unwrap_or(outer);

    for (entry, name) in entries.iter().zip(&names) {
        let kind = match entry.file_type()? {
            kind if kind.is_dir() => Kind::Folder,
            kind if kind.is_file() => Kind::File,
            kind if kind.is_symlink() => Kind::Symlink,
            _ => continue,
        };
        let Ok(path) = RelativePath::within(folder, name.as_bytes()) else { continue };
        let ignored = inside_ignored || rules.ignores(&path, kind == Kind::Folder);
        if visitor.entry(&path, kind, ignored) && kind == Kind::Folder {
            match list(&entry.path()) {
                Ok(children) => visit(children, Some(&path), ignored, rules, visitor)?,
                Err(error) => visitor.unreadable(&path, error)?,
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Sources(Vec<String>);

    impl Visitor for Sources {
        fn repository(&mut self, _: Option<&RelativePath>) -> Option<String> {
            Some("*.swp".into())
        }

        fn entry(&mut self, path: &RelativePath, kind: Kind, ignored: bool) -> bool {
            if !ignored && kind != Kind::Folder && path.name() != b".gitignore" {
                self.0.push(path.to_string());
            }
            !ignored
        }

        fn unreadable(&mut self, _: &RelativePath, error: io::Error) -> io::Result<()> {
            Err(error)
        }
    }

    #[test]
    fn inner_rules_win_and_a_nested_repository_starts_afresh() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            (".gitignore", "\u{feff}*.log\r\n\r\n/build/\r\n"),
            ("a.log", ""),
            ("build/out", ""),
            ("src/.gitignore", "!keep.log\n/only-here\n"),
            ("src/keep.log", ""),
            ("src/other.log", ""),
            ("src/only-here", ""),
            ("src/build/only-here", ""),
            ("nested/.git/HEAD", ""),
            ("nested/b.log", ""),
            ("nested/c.swp", ""),
        ];
        for (name, text) in files {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let mut sources = Sources(Vec::new());
        walk(root.path(), "", &mut sources).unwrap();
        sources.0.sort();
        assert_eq!(sources.0, ["nested/b.log", "src/build/only-here", "src/keep.log"]);

        assert!(is_ignored_folder(root.path(), &RelativePath::new("build/deep").unwrap()));
        assert!(!is_ignored_folder(root.path(), &RelativePath::new("src/build").unwrap()));
    }
}
