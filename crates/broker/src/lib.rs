//! The sandbox's whole network. Every request is decided, given its secret, sent, scrubbed, metered
//! and logged here, so no sandbox ever holds a key.

pub mod fuzz;
mod gate;
pub mod model;
pub mod policy;
mod proxy;
pub mod registries;
mod scrub;
mod source;
mod upstream;

pub use crate::gate::{
    Cap, Caps, Denial, Gate, GateSettings, Notice, OverBudget, Reload, Setback, Subscription, oauth_folder,
};
pub use crate::proxy::{Furnishing, Proxy, serve_door};
pub use crate::scrub::check_secret_length;
pub use crate::source::{Source, Sources};
pub use crate::upstream::{Upstream, UpstreamSettings};

/// A path as the config file spells it: `~` is the home folder, and a relative one starts at `base`.
pub fn configured_path(path: &std::path::Path, base: &std::path::Path) -> std::path::PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}
