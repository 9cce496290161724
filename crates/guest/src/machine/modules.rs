//! Loading kernel modules. An image has none, and perhaps no `modprobe` either.

use std::path::Path;

use anyhow::{Context, Result};
use rustix::io::Errno;
use wire::machine::{BOOT_MODULES, MODPROBE_COMMAND, MODULE_INDEX, TOOLS};

pub(super) const FOLDER: &str = "/run/steading/modules";

pub(super) fn load_for_boot() -> Result<()> {
    let mut files: Vec<_> = fs_err::read_dir(BOOT_MODULES)?.flatten().map(|entry| entry.path()).collect();
    files.sort();
    files.iter().try_for_each(|file| load(file).and_then(|()| Ok(fs_err::remove_file(file)?)))
}

/// From now on the kernel asks for what it needs, as it does when Docker starts.
pub(super) fn offer_on_demand() -> Result<()> {
    Ok(fs_err::write("/proc/sys/kernel/modprobe", format!("{TOOLS}/bin/{MODPROBE_COMMAND}"))?)
}

pub(crate) fn modprobe(arguments: &[String]) -> Result<()> {
    let index = fs_err::read_to_string(Path::new(FOLDER).join(MODULE_INDEX))?;
    for name in arguments.iter().filter(|word| !word.starts_with('-') && !word.contains('=')) {
        let wanted = name.replace('-', "_") + " ";
        let mut lines = index.lines().filter_map(|line| line.strip_prefix(&wanted)).peekable();
        lines.peek().with_context(|| format!("there is no module {name}"))?;
        for module in lines.flat_map(str::split_whitespace) {
            load(&Path::new(FOLDER).join(module))?;
        }
    }
    Ok(())
}

fn load(file: &Path) -> Result<()> {
    match rustix::system::finit_module(fs_err::File::open(file)?.file(), c"", 0) {
        // It is loaded already, or is for another processor.
        Err(Errno::EXIST | Errno::NODEV) => Ok(()),
        loaded => loaded.with_context(|| format!("could not load {}", file.display())),
    }
}
