//! The operating system inside a sandbox: the host's programs, and almost nothing of its `/etc`.

use std::path::Path;

use crate::view::{Content, View};
use crate::{Access, Account};

const PROGRAMS: &[&str] = &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"];

/// What programs need from `/etc`. The rest says who the user is and often holds credentials.
const SETTINGS: &[&str] = &[
    "R",
    "alternatives",
    "crypto-policies",
    "fonts",
    "java",
    "ld.so.cache",
    "localtime",
    "maven/logging/simplelogger.properties",
    "maven/m2.conf",
    "os-release",
    "php",
    "pki/tls/openssl.cnf",
    "protocols",
    "services",
    "ssl/openssl.cnf",
];

pub(crate) const HOST_NAME: &str = "steading";

pub(crate) fn add(view: &mut View, account: &Account) {
    for folder in PROGRAMS {
        view.show(Path::new(folder), Access::ReadOnly);
    }
    let etc = Path::new("/etc");
    for name in SETTINGS {
        view.show_setting(&etc.join(name));
    }
    // Debian keeps part of each Java runtime here, under a name with its version.
    for entry in etc.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(b"java-") {
            view.show(&entry.path(), Access::ReadOnly);
        }
    }

    let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    let (name, home) = (&account.name, account.home.display());
    let files = [
        ("passwd", format!("{name}:x:{uid}:{gid}::{home}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")),
        ("group", format!("{name}:x:{gid}:\nnogroup:x:65534:\n")),
        ("hosts", format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n")),
        ("nsswitch.conf", "hosts: files dns\n".to_owned()),
        ("gitconfig", "[user]\n\tname = steading\n\temail = steading@localhost\n".to_owned()),
    ];
    view.files.extend(files.map(|(name, text)| (etc.join(name), Content::Text(text))));
}
