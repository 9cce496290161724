//! The user's own tools inside a sandbox: read-only, with copy-on-write caches and no credentials.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::view::{Content, View};
use crate::{Access, Account, package_store, secret_files, tool_settings};

/// A folder that a tool keeps in the user's home, unless a variable moves it.
struct Location {
    variable: &'static str,
    default: &'static str,
    /// Below the folder. The empty path is all of it.
    programs: &'static [&'static str],
    /// What the tool must be able to write to.
    caches: &'static [&'static str],
}

const fn location(
    variable: &'static str,
    default: &'static str,
    programs: &'static [&'static str],
    caches: &'static [&'static str],
) -> Location {
    Location { variable, default, programs, caches }
}

const LOCATIONS: &[Location] = &[
    location("ASDF_DATA_DIR", ".asdf", &[""], &[]),
    location("BUN_INSTALL", ".bun", &["bin", "install/global"], &["install/cache"]),
    location("CARGO_HOME", ".cargo", &["bin"], &["registry", "git"]),
    location("FNM_DIR", ".local/share/fnm", &[""], &[]),
    location("GOPATH", "go", &["bin"], &["pkg/mod"]),
    location("GOROOT", "sdk/go", &[""], &[]),
    location("GRADLE_USER_HOME", ".gradle", &[], &["caches/modules-2", "wrapper"]),
    location("MISE_DATA_DIR", ".local/share/mise", &["installs", "plugins", "shims"], &[]),
    location("NVM_DIR", ".nvm", &[""], &[]),
    location("PYENV_ROOT", ".pyenv", &[""], &["shims"]),
    location("RBENV_ROOT", ".rbenv", &[""], &["shims"]),
    location("RUSTUP_HOME", ".rustup", &[""], &[]),
    location("SDKMAN_DIR", ".sdkman", &["candidates"], &[]),
    location("UV_CACHE_DIR", ".cache/uv", &[], &[""]),
    location("VOLTA_HOME", ".volta", &[""], &[]),
    location("npm_config_cache", ".npm", &[], &["_cacache"]),
    location(
        "XDG_CACHE_HOME",
        ".cache",
        &["ms-playwright", "node-gyp"],
        &["go-build", "node/corepack", "pip", "pnpm", "pypoetry", "uv", "yarn"],
    ),
    location("XDG_DATA_HOME", ".local/share", &["pipx/shared", "uv/python"], &["pnpm/store"]),
    location("", "", &[], &[".m2/repository", ".yarn/berry/cache"]),
];

/// From `.nvm` down to `versions/node/v22/etc`.
const SETTINGS_DEPTH: u32 = 4;
/// One of these beside a `bin` folder marks an installation.
const INSTALL_MARKS: &[&str] = &["lib", "lib64", "libexec", "share", "include", "pkg/tool"];
/// What is shown of a prefix that also holds the user's own things.
const INSTALL_PARTS: &[&str] = &["lib", "lib64", "libexec", "include", "pyvenv.cfg"];

pub(crate) fn location_variables() -> impl Iterator<Item = &'static str> {
    LOCATIONS.iter().map(|location| location.variable).filter(|variable| !variable.is_empty())
}

/// For a sandbox whose home is elsewhere: where the tools and their settings still are.
pub(crate) fn pinned(account: &Account) -> Vec<(&'static str, PathBuf)> {
    let is_installation =
        |location: &&Location| location.programs.iter().any(|part| ["", "installs"].contains(part));
    let tools =
        LOCATIONS.iter().filter(is_installation).map(|location| (location.variable, location.default));
    let settings = [
        ("npm_config_userconfig", ".npmrc"),
        ("PIP_CONFIG_FILE", ".pip/pip.conf"),
        ("PIP_CONFIG_FILE", ".config/pip/pip.conf"),
        ("MISE_GLOBAL_CONFIG_FILE", ".config/mise/config.toml"),
    ];
    let usual = tools.filter(|(variable, _)| account.variable(variable).is_none()).chain(settings);
    usual
        .map(|(variable, path)| (variable, account.home.join(path)))
        .filter(|(_, path)| path.exists())
        .collect()
}

pub(crate) struct Toolchains<'a> {
    pub(crate) view: &'a mut View,
    pub(crate) account: &'a Account,
    /// The real path of the home folder.
    pub(crate) home: PathBuf,
    /// Folders that the sandbox gets in another way, or never: the project and steading's own.
    pub(crate) private: Vec<&'a Path>,
    /// Without one, no cache is shown.
    pub(crate) cache_access: Option<Access>,
}

impl Toolchains<'_> {
    /// `named` are programs beside those on the PATH.
    pub(crate) fn add(mut self, named: &[PathBuf]) {
        for location in LOCATIONS {
            let moved = self.account.variable(location.variable).filter(|folder| folder.is_absolute());
            let folder = moved.map_or_else(|| self.account.home.join(location.default), Path::to_owned);
            if self.view.resolve(&folder).is_none() {
                continue;
            }
            location.programs.iter().for_each(|part| self.show_without_secrets(&folder.join(part)));
            for cache in location.caches {
                if let Some(access) = self.cache_access
                    && let Some(real) = self.admit(&folder.join(cache)).filter(|real| real.is_dir())
                {
                    self.view.show(&real, access);
                }
            }
        }
        let mut seen = HashSet::new();
        for folder in self.account.path().filter(|folder| folder.is_absolute()) {
            self.add_programs(&folder, &mut seen);
        }
        named.iter().for_each(|program| self.add_named(program, &mut seen));
        for (path, text) in tool_settings::without_credentials(self.account) {
            let path =
                path.strip_prefix(&self.account.home).map_or(path.clone(), |rest| self.home.join(rest));
            // Where its folder is a symlink or a mount, there is nowhere to put a copy.
            let is_own = |folder: &Path| folder.canonicalize().is_ok_and(|real| real == folder);
            if path.parent().is_some_and(is_own) && !self.view.shows(&path) && !self.is_private(&path) {
                self.view.files.push((path, Content::Text(text)));
            }
        }
    }

    /// A link and what it leads to may each have an installation, and a virtual environment leads to its Python's.
    fn add_named(&mut self, program: &Path, seen: &mut HashSet<PathBuf>) {
        let Some(real) = self.view.resolve(program) else { return };
        for folder in [program, &real].into_iter().filter_map(Path::parent) {
            if folder.with_file_name("pyvenv.cfg").exists() {
                self.add_programs(folder, seen);
            } else if !self.view.shows(folder) && !self.is_private(folder) {
                self.add_installation(folder);
            }
        }
        if !self.view.shows(&real) {
            self.view.show(&real, Access::ReadOnly);
        }
    }

    /// A folder of programs, with what they need to run.
    fn add_programs(&mut self, folder: &Path, seen: &mut HashSet<PathBuf>) {
        let Some(real) = self.view.resolve(folder).filter(|real| !self.is_private(real)) else { return };
        let is_system =
            real.starts_with("/usr") && !real.starts_with("/usr/local") || package_store::holds(&real);
        if is_system || !seen.insert(real.clone()) {
            return;
        }
        if !self.view.shows(&real) {
            self.add_installation(&real);
            self.show_without_secrets(&real);
        }
        for link in entries(&real).filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())) {
            // Most links name a neighbour, which is visible already.
            let leads_away = link.path().read_link().is_ok_and(|target| target.components().count() > 1);
            if leads_away && self.view.shows(&real) {
                self.add_program(&link.path(), seen);
            }
        }
    }

    fn add_program(&mut self, link: &Path, seen: &mut HashSet<PathBuf>) {
        let Some(program) = self.admit(link).filter(|program| !self.view.shows(program)) else { return };
        let is_program =
            program.is_file() && rustix::fs::access(&program, rustix::fs::Access::EXEC_OK).is_ok();
        let Some(folder) = program.parent().filter(|_| is_program) else { return };
        if is_bin(folder) {
            self.add_programs(folder, seen);
        } else {
            self.add_installation(folder);
        }
        self.view.show(&program, Access::ReadOnly);
    }

    /// The installation that a folder of programs belongs to.
    fn add_installation(&mut self, folder: &Path) {
        let packages = folder.ancestors().filter(|folder| folder.ends_with("node_modules")).last();
        let vendor = folder.ancestors().find(|folder| folder.parent() == Some(Path::new("/opt")));
        if let Some(whole) = packages.or(vendor.filter(|vendor| !self.holds_private(vendor))) {
            return self.show_without_secrets(whole);
        }
        let Some(prefix) = folder.parent().filter(|prefix| is_bin(folder) && *prefix != self.home) else {
            return;
        };
        // A hidden folder in the home is where a tool keeps its login, under any name.
        let is_hidden = prefix.parent() == Some(&self.home)
            && prefix.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let is_mixed = is_hidden || prefix.join(".git").exists() || self.holds_private(prefix);
        if is_mixed {
            INSTALL_PARTS.iter().for_each(|part| self.show_without_secrets(&prefix.join(part)));
        } else if INSTALL_MARKS.iter().any(|mark| prefix.join(mark).is_dir()) {
            self.show_without_secrets(prefix);
        }
    }

    /// One mount where the folder is clean; otherwise one for each thing in it that is.
    fn show_without_secrets(&mut self, folder: &Path) {
        let Some(real) = self.admit(folder).filter(|real| !self.view.shows(real)) else { return };
        let secrets = secrets_in(&real, SETTINGS_DEPTH);
        self.show_around(&real, &secrets);
    }

    fn show_around(&mut self, path: &Path, secrets: &[PathBuf]) {
        if path.is_symlink() {
            self.view.resolve(path);
        } else if !secrets.iter().any(|secret| secret.starts_with(path)) {
            self.view.show(path, Access::ReadOnly);
        } else if !secrets.iter().any(|secret| secret == path) {
            entries(path).for_each(|entry| self.show_around(&entry.path(), secrets));
        }
    }

    /// The real path, unless showing it would show more than a tool.
    fn admit(&mut self, path: &Path) -> Option<PathBuf> {
        let is_shared =
            |real: &Path| real.starts_with("/proc") || real.starts_with("/dev") || real == Path::new("/tmp");
        self.view
            .resolve(path)
            .filter(|real| !self.holds_private(real) && !self.is_private(real) && !is_shared(real))
    }

    fn holds_private(&self, folder: &Path) -> bool {
        self.home.starts_with(folder) || self.private.iter().any(|private| private.starts_with(folder))
    }

    fn is_private(&self, path: &Path) -> bool {
        self.private.iter().any(|private| path.starts_with(private))
    }
}

/// Looks where a prefix keeps its settings, and likewise in the prefixes that a version manager holds.
fn secrets_in(folder: &Path, depth: u32) -> Vec<PathBuf> {
    let mut secrets = Vec::new();
    let holds_prefixes = folder
        .ancestors()
        .take(2)
        .any(|folder| ["versions", "installs"].iter().any(|name| folder.ends_with(name)));
    for entry in entries(folder) {
        let (path, name) = (entry.path(), entry.file_name());
        let leads_on = holds_prefixes && !["bin", "include", "lib", "share"].iter().any(|part| name == *part)
            || ["etc", "versions", "installs"].iter().any(|part| name == *part);
        if secret_files::is_secret_in_toolchain(&path) {
            secrets.push(path);
        } else if leads_on && depth > 0 && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            secrets.extend(secrets_in(&path, depth - 1));
        }
    }
    secrets
}

fn entries(folder: &Path) -> impl Iterator<Item = std::fs::DirEntry> + use<> {
    folder.read_dir().into_iter().flatten().flatten()
}

fn is_bin(folder: &Path) -> bool {
    folder.ends_with("bin") || folder.ends_with("sbin")
}
