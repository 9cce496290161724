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

/// For a file that a person or an agent writes, so that a wrong one cannot fill the memory.
pub fn read_text(file: &std::path::Path, mebibytes: usize) -> std::io::Result<String> {
    use std::io::{Error, Read};
    let (mut bytes, most) = (Vec::new(), mebibytes << 20);
    fs_err::File::open(file)?.take(most as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > most {
        return Err(Error::other(format!("{} is larger than {mebibytes} MiB", file.display())));
    }
    String::from_utf8(bytes).map_err(|_| Error::other(format!("{} is not UTF-8 text", file.display())))
}

/// A path as the config file spells it: `~` is the home folder, and a relative one starts at `base`.
pub fn configured_path(path: &std::path::Path, base: &std::path::Path) -> std::path::PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}
