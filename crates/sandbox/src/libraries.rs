//! What this executable needs in order to run where the host's system is absent.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;

/// The executable, its loader and its libraries, by their real paths.
pub(crate) fn loaded() -> Result<BTreeSet<PathBuf>> {
    let maps = fs_err::read_to_string("/proc/self/maps")?;
    let code = maps.lines().filter(|line| line.split(' ').nth(1).is_some_and(|access| access.contains('x')));
    Ok(code.filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..]))).collect())
}
