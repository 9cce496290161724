//! A clone's memory, in its VMM. The first read of a page stops the machine, and the first write stops it again
//! for a private copy. A page that has its copy already stops it only once.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Result;

/// An image's programs decide what is written, and every clone pays for it.
const MOST_PAGES: usize = 3072;
/// The kernel takes hold of no more before it begins to write.
const PAGES_PER_CALL: usize = 512;
/// In an entry of `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const FROM_FILE: u64 = 1 << 61;

pub(super) struct CloneMemory {
    process: libc::pid_t,
    parts: Vec<Part>,
}

/// In pages.
struct Part {
    in_file: Range<usize>,
    address: usize,
}

impl CloneMemory {
    /// Where `process` has mapped the file whose path ends with `name`.
    pub(super) fn of(process: libc::pid_t, name: &str) -> Result<Self> {
        let pages = |hex| Some(usize::from_str_radix(hex, 16).ok()? / rustix::param::page_size());
        let maps = fs_err::read_to_string(format!("/proc/{process}/maps"))?;
        let parts = maps.lines().filter(|line| line.ends_with(name)).filter_map(|line| {
            let mut fields = line.split(' ');
            let (start, end) = fields.next()?.split_once('-')?;
            let (address, end, offset) = (pages(start)?, pages(end)?, pages(fields.nth(1)?)?);
            Some(Part { in_file: offset..offset + end - address, address })
        });
        Ok(Self { process, parts: parts.collect() })
    }

    /// The numbers of the file's pages of which it has a copy.
    pub(super) fn written(&self) -> Result<Vec<usize>> {
        let (table, mut written) =
            (fs_err::File::open(format!("/proc/{}/pagemap", self.process))?, Vec::new());
        let mut entries = vec![[0; size_of::<u64>()]; 1 << 16];
        for Part { in_file, address } in &self.parts {
            for first in in_file.clone().step_by(entries.len()) {
                let count = entries.len().min(in_file.end - first);
                let place = (address + first - in_file.start) * size_of::<u64>();
                table.file().read_exact_at(entries[..count].as_flattened_mut(), place as u64)?;
                let is_copy = |n: &usize| u64::from_ne_bytes(entries[*n]) & (PRESENT | FROM_FILE) == PRESENT;
                written.extend((0..count).filter(is_copy).map(|n| first + n));
            }
        }
        written.truncate(MOST_PAGES);
        Ok(written)
    }

    pub(super) fn copy(&self, pages: &[usize]) {
        let (ours, theirs) = pages.split_at(pages.len() / 2);
        std::thread::scope(|scope| {
            let _ = std::thread::Builder::new().spawn_scoped(scope, || self.touch(theirs));
            self.touch(ours);
        });
    }

    /// The kernel makes its copies for a write, which then fails, having nothing to read from. So no byte changes.
    fn touch(&self, pages: &[usize]) {
        let size = rustix::param::page_size();
        for Part { in_file, address } in &self.parts {
            let pages: Vec<_> = pages.iter().filter(|page| in_file.contains(page)).collect();
            for run in pages.chunk_by(|a, b| *a + 1 == **b).flat_map(|run| run.chunks(PAGES_PER_CALL)) {
                let span = |page: usize| libc::iovec {
                    iov_base: std::ptr::without_provenance_mut(page * size),
                    iov_len: run.len() * size,
                };
                // SAFETY: the call only reads our memory, and none is at the address zero.
                unsafe {
                    libc::process_vm_writev(
                        self.process,
                        &span(0),
                        1,
                        &span(address + run[0] - in_file.start),
                        1,
                        0,
                    )
                };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn pages_are_copied_unchanged_and_found_by_their_place_in_the_file() {
        let (size, file) = (rustix::param::page_size(), tempfile::NamedTempFile::new().unwrap());
        let content: Vec<_> = (0..3000 * size).map(|n| (n % 251) as u8).collect();
        std::fs::write(&file, &content).unwrap();
        let (length, access) = (content.len() - size, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the mapping is new, private and never removed. It leaves out the file's first page.
        let mapped = unsafe {
            let start = libc::mmap(
                std::ptr::null_mut(),
                length,
                access,
                libc::MAP_PRIVATE,
                file.as_raw_fd(),
                size as _,
            );
            assert_ne!(start, libc::MAP_FAILED);
            std::slice::from_raw_parts_mut(start.cast::<u8>(), length)
        };
        let memory = CloneMemory::of(std::process::id() as _, file.path().to_str().unwrap()).unwrap();
        assert!(*mapped == content[size..] && memory.written().unwrap().is_empty());

        memory.copy(&(0..2500).chain([2999, 3000]).collect::<Vec<_>>());
        assert_eq!(memory.written().unwrap(), (1..2500).chain([2999]).collect::<Vec<_>>());
        assert!(*mapped == content[size..]);
    }
}
