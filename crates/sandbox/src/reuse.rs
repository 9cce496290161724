//! The files of a sandbox that starts more than once. Its commands have had them, so they are hostile.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use diagnostic::problem;

use crate::view::View;
use crate::vm::Jail;
use crate::{Access, Account, Image, Mount, Spec, install_hint, overlay};

/// What a bubblewrap sandbox in `folder` has changed in its image.
pub fn image_layer(folder: &Path, image: &Image) -> PathBuf {
    overlay::layer(folder, &image.root())
}

/// Call it while nothing runs. It removes whatever could steer the next start.
pub(crate) fn disarm(spec: &Spec, view: &View) -> Result<()> {
    if let Some(image) = &spec.image {
        // The guest's loader would obey it before any filter is in place.
        clear_way(&image_layer(&spec.folder, image), Path::new("etc/ld.so.preload"), false)?;
    }
    let is_own = |mount: &&Mount| {
        mount.access == Access::Writable && spec.hidden.iter().any(|own| mount.source.starts_with(own))
    };
    let places = view.mounts().map(|mount| (mount.target.clone(), mount.source.is_dir()));
    let others = view.links().map(|(link, _)| link).chain(view.files.iter().map(|(file, _)| file.clone()));
    for (place, is_folder) in places.chain(others.map(|place| (place, false))) {
        for outer in view.mounts().filter(is_own) {
            place
                .strip_prefix(&outer.target)
                .map_or(Ok(()), |rest| clear_way(&outer.source, rest, is_folder))?;
        }
    }
    Ok(())
}

/// Afterwards only folders lead from `root` to `path`, and at most a folder is there.
fn clear_way(root: &Path, path: &Path, keeps_folder: bool) -> Result<()> {
    let mut place = root.to_owned();
    for name in path {
        place.push(name);
        match place.symlink_metadata() {
            Ok(metadata) if metadata.is_dir() && (keeps_folder || place != root.join(path)) => {}
            Ok(metadata) if metadata.is_dir() => return Ok(fs_err::remove_dir_all(place)?),
            Ok(_) => return Ok(fs_err::remove_file(place)?),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => break,
            Err(error) => {
                return Err(error).with_context(|| format!("could not look at {}", place.display()));
            }
        }
    }
    Ok(())
}

/// Copies these entries of `source` into the folder `target`. Commands may be changing them meanwhile, so it is
/// done in a jail, where no symlink leads to anything of the user's.
pub fn copy_confined(account: &Account, source: &Path, entries: &[PathBuf], target: &Path) -> Result<()> {
    let program =
        account.find("cp").ok_or_else(|| problem("cp is not installed", install_hint("coreutils")))?;
    let mut jail = Jail::new(account, &program);
    jail.reads_everything = true;
    fs_err::create_dir_all(target)?;
    for entry in entries {
        jail.mount(Mount::new(source.join(entry), Path::new("/from").join(entry), Access::ReadOnly));
    }
    jail.mount(Mount::new(target, "/to", Access::Writable));
    let (status, said) =
        jail.output(&["-a", "--reflink=auto", "--no-preserve=ownership", "/from/.", "/to"])?;
    let is_whole = status.success()
        || !said.is_empty() && said.lines().all(|line| line.ends_with("No such file or directory"));
    anyhow::ensure!(is_whole, "{said:.2000}");
    Ok(())
}
