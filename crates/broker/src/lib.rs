//! The host's side of every request that leaves a sandbox. It holds the keys, so no sandbox has to.

pub mod model;
mod scrub;
mod source;
mod upstream;

pub use crate::source::{Source, Sources};
pub use crate::upstream::{Upstream, UpstreamSettings};

/// A path as the config file spells it: `~` is the home folder, and a relative one starts at `base`.
pub fn configured_path(path: &std::path::Path, base: &std::path::Path) -> std::path::PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}
