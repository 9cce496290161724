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
