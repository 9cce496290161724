//! Compares many files with their stamps, on every core.

use std::ffi::OsStr;
use std::num::NonZero;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use wire::checkpoint::Stamp;

const BATCH: usize = 1000;
const MOST_HELPERS: usize = 7;

type Stamped<'a> = (&'a [u8], Stamp);

/// The files that no longer have their stamps. This thread does `meanwhile` before it helps.
pub(crate) fn differing<'a, T>(
    root: &Path,
    files: &[Stamped<'a>],
    meanwhile: impl FnOnce() -> T,
) -> (T, Vec<Stamped<'a>>) {
    let next = AtomicUsize::new(0);
    let compare = || {
        let batches = std::iter::from_fn(|| files.chunks(BATCH).nth(next.fetch_add(1, Ordering::Relaxed)));
        let stamp_of =
            |path| root.join(OsStr::from_bytes(path)).symlink_metadata().ok().map(|found| Stamp::of(&found));
        batches.flatten().filter(|(path, stamp)| stamp_of(path) != Some(*stamp)).copied().collect::<Vec<_>>()
    };
    let helpers = match files.len() / BATCH {
        0 => 0,
        batches => batches.min(MOST_HELPERS).min(thread::available_parallelism().map_or(1, NonZero::get) - 1),
    };
    thread::scope(|scope| {
        // The agent may have used up the processes.
        let helpers: Vec<_> =
            (0..helpers).flat_map(|_| thread::Builder::new().spawn_scoped(scope, compare)).collect();
        let (result, mut found) = (meanwhile(), compare());
        for helper in helpers {
            found.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        (result, found)
    })
}
