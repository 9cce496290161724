//! Which files usually hold secrets. Names decide where they can; a few kinds need a look inside.

use std::io::Read;
use std::path::Path;

const SNIFF_BYTES: u64 = 32 << 10;

const EXAMPLE_WORDS: &[&str] =
    &["example", "sample", "template", "dist", "defaults", "schema", "tpl", "tmpl"];
const CODE_EXTENSIONS: &[&str] = &["js", "cjs", "mjs", "ts", "py", "rs", "go", "md", "map", "rb"];
const KEY_EXTENSIONS: &[&str] = &["key", "p8", "p12", "pfx", "ppk", "jks", "keystore", "kdbx"];
const KEY_NAMES: &[&str] = &["id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"];
const LOGIN_FILES: &[&str] = &[
    ".dev.vars",
    ".envrc",
    ".flaskenv",
    ".git-credentials",
    ".htpasswd",
    ".netrc",
    ".pgpass",
    ".pypirc",
    ".s3cfg",
    ".secrets",
    ".vault-token",
];
/// Settings that hold a token only sometimes.
const REGISTRY_FILES: &[&str] =
    &[".npmrc", "npmrc", ".yarnrc", ".yarnrc.yml", "pip.conf", ".condarc", "bunfig.toml"];
/// Packages use these names for ordinary data, so they count only among the user's own files.
const OWN_STEMS: &[&str] = &["credentials", "secrets", "secret", "kubeconfig"];
const OWN_FILES: &[&str] = &["auth.json", "token", "token.json"];
const DATA_EXTENSIONS: &[&str] = &["", "json", "toml", "yaml", "yml", "txt", "ini", "csv"];
const SECRET_FOLDERS: &[&str] = &[".aws", ".azure", ".gnupg", ".kube", ".secrets", ".ssh"];

/// How much of a suspicion it takes to open a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Among {
    /// Anything that could be a key under another name is opened.
    OwnFiles,
    /// Build output and the like: too many files to open without a hint in the name.
    Generated,
    Packages,
}

pub fn is_secret_folder(name: &[u8]) -> bool {
    SECRET_FOLDERS.iter().any(|folder| name.eq_ignore_ascii_case(folder.as_bytes()))
}

pub fn is_secret_file(path: &Path, among: Among) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let name = name.trim_end_matches('~');
    let name =
        [".bak", ".backup", ".old", ".orig"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name);
    let (stem, extension) = name.rsplit_once('.').filter(|(stem, _)| !stem.is_empty()).unwrap_or((name, ""));
    if CODE_EXTENSIONS.contains(&extension) || extension == "pub" {
        return false;
    }
    let is_example = || name.split(['.', '-', '_']).any(|word| EXAMPLE_WORDS.contains(&word));
    let is_env = extension == "env"
        || name.starts_with(".envrc.")
        || name.strip_prefix(".env").is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '-', '_']));
    let is_key = KEY_EXTENSIONS.contains(&extension) || KEY_NAMES.iter().any(|key| name.starts_with(key));
    let is_own_secret = OWN_FILES.contains(&name)
        || OWN_STEMS.contains(&stem.trim_start_matches('.')) && DATA_EXTENSIONS.contains(&extension)
        || matches!(extension, "tfstate" | "tfvars");
    if is_key || LOGIN_FILES.contains(&name) {
        return true;
    }
    if is_env || is_own_secret && among != Among::Packages {
        return !is_example();
    }

    if REGISTRY_FILES.contains(&name) {
        return holds_login(&start_of(path));
    }
    if extension == "pem" {
        let text = start_of(path);
        return text.contains("PRIVATE KEY") || !text.contains("-----BEGIN ");
    }
    let is_hinted = || ["key", "secret", "credential", "account"].iter().any(|word| stem.contains(word));
    let could_be_key = matches!(extension, "" | "json" | "txt" | "asc" | "crt")
        && (among == Among::OwnFiles || among == Among::Generated && is_hinted());
    could_be_key && is_private_key(&start_of(path))
}

pub(crate) fn is_secret_in_toolchain(path: &Path) -> bool {
    let is_program = || rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    is_secret_folder(path.file_name().unwrap_or_default().as_encoded_bytes())
        || is_secret_file(path, Among::Generated) && !path.is_dir() && !is_program()
}

/// The text with any `user:password@` taken out of its URLs. SSH's user name is no secret, and stays.
pub fn without_userinfo(text: &str) -> String {
    let mut pieces = text.split("://");
    let mut clean = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let authority = piece.split(['/', ' ', '\n']).next().unwrap_or_default();
        let userinfo = authority.rsplit_once('@').map(|(userinfo, _)| userinfo);
        let secret = userinfo.filter(|userinfo| userinfo.contains(':') || !clean.ends_with("ssh"));
        clean += "://";
        clean += &piece[secret.map_or(0, |userinfo| userinfo.len() + 1)..];
    }
    clean
}

fn holds_login(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let is_login = |line: &str| {
        // A reference to a variable is how a project avoids holding the token.
        ["_auth", "password", "token", "authident"].iter().any(|word| line.contains(word))
            && !line.contains("${")
    };
    text.lines().any(is_login) || without_userinfo(&text) != text
}

fn is_private_key(text: &str) -> bool {
    let is_header = |line: &str| {
        line.trim_start_matches('\u{feff}').starts_with("-----BEGIN ") && line.contains("PRIVATE KEY")
    };
    text.lines().any(is_header) || text.contains("\"private_key\"") && text.contains("PRIVATE KEY-----")
}

fn start_of(path: &Path) -> String {
    let mut bytes = Vec::new();
    // A pipe under such a name would block.
    if path.is_file() {
        let _ = std::fs::File::open(path).and_then(|file| file.take(SNIFF_BYTES).read_to_end(&mut bytes));
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "-----BEGIN OPENSSH PRIVATE KEY-----\r\nabc\r\n";

    fn is_secret(name: &str, text: &str, among: Among) -> bool {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), text).unwrap();
        is_secret_file(&folder.path().join(name), among)
    }

    #[test]
    fn usual_secrets_are_recognised() {
        let by_name =
            [".env", ".ENV", ".env.local", ".env.bak", "prod.env", "id_rsa", "tls.key", "credentials.json"];
        let by_content = [
            ("deploy", KEY),
            ("server.pem", KEY),
            (".npmrc", "//npm.example.test/:_authToken=abc"),
            ("pip.conf", "index-url = https://me:pw@pypi.example.test/"),
            ("project-1a2b.json", r#"{"private_key": "-----BEGIN PRIVATE KEY-----\nabc"}"#),
        ];
        for (name, text) in by_name.map(|name| (name, "")).into_iter().chain(by_content) {
            assert!(is_secret(name, text, Among::OwnFiles), "{name}");
        }
    }

    #[test]
    fn look_alikes_are_left_alone() {
        let files = [
            (".env.example", ""),
            (".env.local.sample", ""),
            (".environment", ""),
            (".env.d.ts", ""),
            ("id_rsa.pub", ""),
            ("secrets.py", KEY),
            ("cacert.pem", "-----BEGIN CERTIFICATE-----"),
            (".npmrc", "save-exact=true\n//npm.example.test/:_authToken=${NPM_TOKEN}"),
        ];
        for (name, text) in files {
            assert!(!is_secret(name, text, Among::OwnFiles), "{name}");
        }
        assert!(!is_secret("credentials.json", "{}", Among::Packages));
    }

    #[test]
    fn only_credentials_leave_a_url() {
        for (url, expected) in [
            ("https://me:p@ss@host/a@b", "https://host/a@b"),
            ("https://token@host", "https://host"),
            ("ssh://git@host/repo", "ssh://git@host/repo"),
            ("ssh://git:pw@host/repo", "ssh://host/repo"),
            ("git@host:repo", "git@host:repo"),
        ] {
            assert_eq!(without_userinfo(url), expected);
        }
    }
}
