//! What every sandbox has in its `/etc`, whether the system is the host's or an image's.

use crate::network::{HOST_NAME, NAME_SERVER};

/// Where the distributions keep their roots. Inside, each of these has the broker's.
pub const BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];
/// In an image, whose package manager may write the usual ones anew.
pub const IMAGE_BUNDLE: &str = "/run/steading/roots.pem";
/// Commands are an image's root user, whose files its tools expect here.
pub const IMAGE_HOME: &str = "/root";
pub const GIT_IDENTITY: (&str, &str) =
    ("/etc/gitconfig", "[user]\n\tname = steading\n\temail = steading@localhost\n");

pub fn name_files() -> [(&'static str, String); 2] {
    [
        ("/etc/hosts", format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n")),
        ("/etc/resolv.conf", format!("nameserver {NAME_SERVER}\n")),
    ]
}

/// Below the root. They outlast a change of image.
pub const HOME_FOLDERS: [&str; 2] = ["home", "root"];

/// What stands for a secret in a sandbox: this, and then hexadecimal digits.
pub const PLACEHOLDER_START: &str = "steading_";
pub const PLACEHOLDER_DIGITS: usize = 32;

/// One name that stands for a path. It is FNV-1a, which no upgrade will change.
pub fn flat_name(path: &std::path::Path) -> String {
    let hash = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", path.as_os_str().as_encoded_bytes().iter().fold(0xcbf2_9ce4_8422_2325, hash))
}
