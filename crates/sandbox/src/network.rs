//! What a sandbox needs in order to use the broker: whom to trust, and the user's package sources.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use wire::system::{BUNDLES, IMAGE_BUNDLE};

use crate::Spec;
use crate::secret_files::without_userinfo;
use crate::view::{Content, View};

/// For the programs that bring roots of their own.
pub(crate) const BUNDLE_VARIABLES: &[&str] = &[
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];
/// The system is read-only, but apt can still update its lists and download.
const APT_SETTINGS: &str = r#"Dir::State "/tmp/apt/"; Dir::State::status "/dev/null"; Dir::Cache "/tmp/apt/"; APT::Sandbox::User "root";"#;

#[derive(Debug, Clone, Default)]
pub struct Network {
    /// The broker's authority, in PEM.
    pub certificate: String,
    /// Some TLS goes through untouched, so the system's roots are needed too. They make every start of
    /// an OpenSSL program slower.
    pub has_tunnels: bool,
    /// No request could get through, so tools had better not try.
    pub is_sealed: bool,
    /// The placeholders, and the settings that use them.
    pub variables: Vec<(String, String)>,
    pub forwarded: Vec<(String, SocketAddr)>,
}

impl Spec {
    pub(crate) fn bundle(&self) -> String {
        let own = self.account.variable("SSL_CERT_FILE").into_iter().chain(BUNDLES.map(Path::new));
        let system =
            own.filter(|_| self.network.has_tunnels).find_map(|file| std::fs::read_to_string(file).ok());
        self.network.certificate.clone() + &system.unwrap_or_default()
    }

    /// As the guest sees it.
    pub(crate) fn bundle_file(&self) -> PathBuf {
        match (self.has_image(), self.backend.isolates()) {
            (true, _) => IMAGE_BUNDLE.into(),
            (false, true) => BUNDLES[0].into(),
            (false, false) => self.folder.join("roots.pem"),
        }
    }
}

pub(crate) fn add(view: &mut View, spec: &Spec) {
    let bundle = spec.bundle();
    view.files.extend(BUNDLES.map(|file| (file.into(), Content::Text(bundle.clone()))));

    let apt = Path::new("/etc/apt");
    if spec.network.is_sealed || !apt.is_dir() {
        return;
    }
    let files_in = |name| apt.join(name).read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    for sources in files_in("sources.list.d").chain([apt.join("sources.list")]) {
        view.files.extend(
            std::fs::read_to_string(&sources)
                .ok()
                .map(|text| (sources, Content::Text(without_userinfo(&text)))),
        );
    }
    files_in("trusted.gpg.d").chain(files_in("keyrings")).for_each(|key| view.show_setting(&key));
    for (file, text) in [("apt.conf.d/steading", APT_SETTINGS), ("preferences.d/steading", "")] {
        view.files.push((apt.join(file), Content::Text(text.into())));
    }
}
