//! What a machine boots from: the guest and a few modules. It is packed for each cold boot, so an upgrade
//! needs no new image.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use cpio::newc::{Builder, ModeFileType};
use wire::machine::{BOOT_MODULES, MODPROBE_COMMAND, TOOLS};

use super::Kernel;
use crate::libraries::{Kit, loaded_length, segments};

struct Archive {
    sink: BufWriter<File>,
    folders: BTreeSet<PathBuf>,
}

pub(super) fn write(file: File, kit: &Kit, kernel: &Kernel) -> Result<()> {
    let mut archive = Archive { sink: BufWriter::new(file), folders: BTreeSet::new() };
    for (source, target) in &kit.files {
        archive.add(target, fs_err::File::open(source)?, loaded_length(source)?)?;
    }
    for module in fs_err::read_dir(kernel.boot_modules())? {
        let module = module?;
        let target = Path::new(BOOT_MODULES).join(module.file_name());
        archive.add(&target, fs_err::File::open(module.path())?, module.metadata()?.len())?;
    }
    let modprobe = format!("#!/bin/sh\nexec {} {MODPROBE_COMMAND} \"$@\"\n", wire::shell_line(&kit.command));
    archive.add(
        &Path::new(TOOLS).join("bin").join(MODPROBE_COMMAND),
        modprobe.as_bytes(),
        modprobe.len() as u64,
    )?;
    Ok(cpio::newc::trailer(archive.sink)?.flush()?)
}

pub(super) fn is_static(program: &Path) -> bool {
    segments(program)
        .is_ok_and(|segments| segments.iter().all(|segment| segment.p_type != elf::abi::PT_INTERP))
}

impl Archive {
    fn add(&mut self, path: &Path, content: impl Read, length: u64) -> Result<()> {
        let entry = |path: &Path, kind| {
            Builder::new(path.to_string_lossy().trim_start_matches('/')).mode(0o755).set_mode_file_type(kind)
        };
        let mut folders: Vec<_> =
            path.ancestors().skip(1).filter(|folder| folder.parent().is_some()).collect();
        folders.retain(|folder| self.folders.insert(folder.to_path_buf()));
        for folder in folders.into_iter().rev() {
            entry(folder, ModeFileType::Directory).write(&mut self.sink, 0).finish()?;
        }
        let mut file = entry(path, ModeFileType::Regular).write(&mut self.sink, length.try_into()?);
        io::copy(&mut content.take(length), &mut file)?;
        Ok(file.finish().map(drop)?)
    }
}
