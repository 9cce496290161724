//! The operating system inside a sandbox: the host's programs, and almost nothing of its `/etc`.

use std::path::Path;

use wire::system::{GIT_IDENTITY, name_files};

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

pub(crate) fn add_programs(view: &mut View) {
    PROGRAMS.iter().for_each(|folder| view.show(Path::new(folder), Access::ReadOnly));
}

pub(crate) fn add(view: &mut View, account: &Account) {
    add_programs(view);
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
        ("nsswitch.conf", "hosts: files dns\n".to_owned()),
    ];
    let common = name_files().into_iter().chain([(GIT_IDENTITY.0, GIT_IDENTITY.1.to_owned())]);
    // Joining leaves a whole path as it is.
    view.files
        .extend(files.into_iter().chain(common).map(|(name, text)| (etc.join(name), Content::Text(text))));
}
