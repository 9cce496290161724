//! Who the sandbox's user is, and the few variables that it starts with.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use diagnostic::problem;

use crate::secret_files::without_userinfo;
use crate::{Image, Spec, network, toolchains};

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

const IMAGE_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Variables that say how to show text.
const DISPLAY: &[&str] = &["COLORTERM", "NO_COLOR", "TERM", "TZ"];

/// Variables that say where one of the host's tools or languages is. None of them holds a secret.
const PASSED: &[&str] = &[
    "ASDF_DIR",
    "CC",
    "CONDA_PREFIX",
    "CXX",
    "GOPATH",
    "JAVA_HOME",
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LC_CTYPE",
    "LOCALE_ARCHIVE",
    "NIX_CFLAGS_COMPILE",
    "NIX_LD",
    "NIX_LDFLAGS",
    "NIX_LD_LIBRARY_PATH",
    "PKG_CONFIG_PATH",
    "PYENV_VERSION",
    "RUSTFLAGS",
    "RUSTUP_TOOLCHAIN",
    "VIRTUAL_ENV",
];

/// Variables that name a package index. They go in without any login.
const INDEXES: &[&str] = &[
    "GOPROXY",
    "NPM_CONFIG_REGISTRY",
    "PIP_EXTRA_INDEX_URL",
    "PIP_INDEX_URL",
    "PIP_TRUSTED_HOST",
    "UV_DEFAULT_INDEX",
    "UV_INDEX_URL",
    "npm_config_registry",
];

/// Each of these would be a request that nobody asked for; npm's audit would even be a write.
const QUIET: &[(&str, &str)] = &[
    ("npm_config_audit", "false"),
    ("npm_config_update_notifier", "false"),
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
];

/// The user on the host, with the environment that steading was started in.
#[derive(Debug, Clone)]
pub struct Account {
    pub name: String,
    pub home: PathBuf,
    variables: Vec<(OsString, OsString)>,
}

impl Account {
    pub fn current() -> Result<Self> {
        let home = std::env::home_dir().filter(|home| home.is_absolute() && home.parent().is_some());
        let home =
            home.ok_or_else(|| problem("the home folder is unknown", "set HOME to a folder of your own"))?;
        Ok(Self::new(home, std::env::vars_os().collect()))
    }

    pub fn new(home: PathBuf, variables: Vec<(OsString, OsString)>) -> Self {
        let mut account = Self { name: String::new(), home, variables };
        let is_plain = |name: &&str| !name.is_empty() && !name.contains([':', '\n']);
        let name = account.variable("USER").and_then(|name| name.to_str()).filter(is_plain);
        let default = if rustix::process::getuid().is_root() { "root" } else { "user" };
        account.name = name.unwrap_or(default).to_owned();
        account
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&Path> {
        let found = self.variables.iter().find(|(key, value)| key == name && !value.is_empty());
        found.map(|(_, value)| Path::new(value))
    }

    pub(crate) fn path(&self) -> impl Iterator<Item = PathBuf> {
        std::env::split_paths(self.variable("PATH").unwrap_or(Path::new(DEFAULT_PATH)))
    }

    /// The program of that name on the user's PATH. Relative entries would find the project's files.
    pub fn find(&self, program: &str) -> Option<PathBuf> {
        let folders =
            self.path().filter(|folder| folder.is_absolute()).chain(["/usr/sbin".into(), "/sbin".into()]);
        let mut candidates = folders.map(|folder| folder.join(program));
        candidates.find(|candidate| candidate.is_file())
    }
}

pub(crate) fn variables(spec: &Spec) -> Vec<(OsString, OsString)> {
    let account = &spec.account;
    let temporary = spec.temporary_inside();
    let mut variables: Vec<(&str, &Path)> = vec![
        ("HOME", if spec.has_image() { wire::system::IMAGE_HOME.as_ref() } else { &account.home }),
        ("PWD", &spec.directory),
        ("TMPDIR", &temporary),
        ("STEADING_OUTPUT", spec.output_inside()),
    ];
    variables.extend(DISPLAY.iter().filter_map(|name| Some((*name, account.variable(name)?))));
    let bundle = spec.bundle_file();
    variables.extend(network::BUNDLE_VARIABLES.iter().map(|name| (*name, bundle.as_path())));
    variables.extend(QUIET.iter().map(|(name, value)| (*name, Path::new(value))));
    if spec.backend.isolates() {
        // The record of which projects mise may trust stays on the host. In here, all may be.
        variables.push(("MISE_TRUSTED_CONFIG_PATHS", Path::new("/")));
    }
    if spec.network.is_sealed {
        let offline =
            [("npm_config_prefer_offline", "true"), ("CARGO_NET_OFFLINE", "true"), ("UV_OFFLINE", "1")];
        variables.extend(offline.map(|(name, value)| (name, Path::new(value))));
    }
    let index = |name: &&str| Some((name.to_string(), without_userinfo(account.variable(name)?.to_str()?)));
    let texts = INDEXES.iter().filter_map(index).chain(spec.network.variables.iter().cloned());
    let paths = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
    let mut all: BTreeMap<OsString, OsString> = match &spec.image {
        Some(image) => of_image(image, spec),
        // Only the guest knows what else the image sets.
        None if spec.has_image() => ["USER", "LOGNAME"].map(|name| (name.into(), "root".into())).into(),
        None => of_host(account),
    };
    all.extend(paths.chain(texts.map(|(name, value)| (name.into(), value.into()))));
    if let Some(lodger) = &spec.lodger {
        // Its caches are its own, below its home.
        for cache in ["npm_config_cache", "UV_CACHE_DIR", "XDG_CACHE_HOME", "XDG_DATA_HOME"] {
            all.remove(std::ffi::OsStr::new(cache));
        }
        let places = toolchains::pinned(account).into_iter().chain([("HOME", lodger.home.clone())]);
        all.extend(places.map(|(name, path)| (name.into(), path.into())));
    }
    all.into_iter().collect()
}

fn of_host(account: &Account) -> BTreeMap<OsString, OsString> {
    let own = [
        ("PATH", account.variable("PATH").unwrap_or(Path::new(DEFAULT_PATH))),
        ("USER", Path::new(&account.name)),
        ("LOGNAME", Path::new(&account.name)),
        ("SHELL", Path::new(if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" })),
    ];
    let passed = PASSED.iter().copied().chain(toolchains::location_variables());
    let passed = passed.filter_map(|name| Some((name, account.variable(name)?)));
    own.into_iter().chain(passed).map(|(name, value)| (name.into(), value.into())).collect()
}

fn of_image(image: &Image, spec: &Spec) -> BTreeMap<OsString, OsString> {
    let tools =
        if spec.backend.is_machine() { format!("{}/bin:", wire::machine::TOOLS) } else { String::new() };
    let path = tools + image.environment.get("PATH").map_or(IMAGE_PATH, String::as_str);
    let own = image.environment.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let all = [("LANG", "C.UTF-8")].into_iter().chain(own).chain([
        ("PATH", &*path),
        ("USER", "root"),
        ("LOGNAME", "root"),
    ]);
    all.map(|(name, value)| (name.into(), value.into())).collect()
}
