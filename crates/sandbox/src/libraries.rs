//! What this executable needs in order to run where the host's system is absent.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use elf::ElfStream;
use elf::endian::AnyEndian;
use elf::segment::ProgramHeader;
use wire::machine::TOOLS;

use crate::GUEST_COMMAND;

/// The loader and the libraries, under the names by which they were found. None if it is linked statically.
pub(crate) fn loaded() -> Vec<(PathBuf, Role)> {
    extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `found` is the list below.
        let (object, found) = unsafe { (&*object, &mut *found.cast::<Vec<(PathBuf, Role)>>()) };
        // SAFETY: the name is a C string, and the other call takes no pointers.
        let (name, loader) = unsafe { (CStr::from_ptr(object.dlpi_name), libc::getauxval(libc::AT_BASE)) };
        let role = if object.dlpi_addr == loader { Role::Loader } else { Role::Library };
        found.push((OsStr::from_bytes(name.to_bytes()).into(), role));
        0
    }
    let mut found: Vec<(PathBuf, Role)> = Vec::new();
    // SAFETY: `note` only runs during the call, while the list lives.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut found).cast()) };
    // Neither the executable nor the kernel's own library has a path.
    found.retain(|(path, _)| path.is_absolute());
    found
}

/// The rest of the file can be a hundred megabytes of debugging information.
pub(crate) fn loaded_length(program: &Path) -> Result<u64> {
    Ok(segments(program)?.iter().map(|segment| segment.p_offset + segment.p_filesz).max().unwrap_or(0))
}

pub(crate) fn segments(program: &Path) -> Result<Vec<ProgramHeader>> {
    Ok(ElfStream::<AnyEndian, _>::open_stream(fs_err::File::open(program)?)?.segments().clone())
}

#[derive(PartialEq)]
pub(crate) enum Role {
    Loader,
    Library,
}

/// The guest, packed to run in any image.
pub(crate) struct Kit {
    /// Each file on the host, and its place inside.
    pub(crate) files: Vec<(PathBuf, PathBuf)>,
    pub(crate) command: Vec<String>,
}

impl Kit {
    pub(crate) fn new(guest: &Path) -> Self {
        let (inside, libraries) = (format!("{TOOLS}/guest"), format!("{TOOLS}/lib"));
        let mut kit = Self { files: vec![(guest.to_owned(), inside.clone().into())], command: Vec::new() };
        for (path, role) in loaded() {
            let place = Path::new(&libraries).join(path.file_name().unwrap_or_default());
            if role == Role::Loader {
                kit.command = vec![place.display().to_string(), "--library-path".into(), libraries.clone()];
            }
            kit.files.push((path, place));
        }
        kit.command.extend([inside, GUEST_COMMAND.into()]);
        kit
    }
}
