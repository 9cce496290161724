//! Where a secret comes from.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use secrecy::SecretString;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Env(String),
    File(PathBuf),
    Command(Vec<String>),
    /// By its name in the secret store.
    Secret(String),
}

const FILE_MEBIBYTES: usize = 1;

type StoreReader = Box<dyn Fn(&str) -> Result<SecretString> + Send + Sync>;

/// A process has one secret store, as it has one environment.
static STORE: OnceLock<StoreReader> = OnceLock::new();

/// One source, or a list of them.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Sources(pub Vec<Source>);

impl Source {
    /// Says how stored secrets are read. The first call counts.
    pub fn use_store(reader: impl Fn(&str) -> Result<SecretString> + Send + Sync + 'static) {
        STORE.get_or_init(|| Box::new(reader));
    }

    /// A relative path starts at `base`, and a command runs there: never in the project.
    pub fn read(&self, base: &Path) -> Result<SecretString> {
        let text = match self {
            Self::Env(name) => std::env::var(name).ok().with_context(|| format!("{self} is not set"))?,
            Self::File(path) => text_file::read(&crate::configured_path(path, base), FILE_MEBIBYTES)?,
            Self::Secret(name) => return STORE.get().context("there is no secret store")?(name),
            Self::Command(words) => {
                let (program, arguments) = words.split_first().context("the command is empty")?;
                let mut command = Command::new(program);
                // A password manager may need to ask on the terminal, but must not eat a piped task.
                command.args(arguments).stdin(Stdio::null()).stderr(Stdio::inherit());
                command.current_dir(if base.is_dir() { base } else { Path::new("/") });
                let output = command.output().with_context(|| format!("could not run {self}"))?;
                ensure!(output.status.success(), "{self} failed: {}", output.status);
                String::from_utf8(output.stdout).ok().with_context(|| format!("{self} did not print text"))?
            }
        };
        Self::secret_in(&text).with_context(|| format!("{self} cannot be used"))
    }

    pub fn is_secret_name(name: &str) -> bool {
        !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    }

    /// The secret in what a file, a command or a person gave.
    pub fn secret_in(text: &str) -> Result<SecretString> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.starts_with("-----BEGIN ") {
            return Ok((text.replace("\r\n", "\n") + "\n").into());
        }
        // `pass` and its kin put notes below the secret.
        let Some(secret) = text.lines().next() else { bail!("it is empty") };
        ensure!(!secret.contains(char::is_control), "it holds a control character");
        Ok(secret.trim().into())
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env(name) => write!(f, "the variable {name}"),
            Self::File(path) => write!(f, "the file {}", path.display()),
            Self::Command(words) => write!(f, "the command `{}`", words.first().map_or("", String::as_str)),
            Self::Secret(name) => write!(f, "the stored secret {name}"),
        }
    }
}

const EXPECTED: &str =
    "{ env = \"NAME\" }, { file = \"PATH\" }, { command = [\"PROGRAM\", …] } or { secret = \"STORED_NAME\" }";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    env: Option<String>,
    file: Option<PathBuf>,
    command: Option<Vec<String>>,
    secret: Option<String>,
}

impl<'de> Deserialize<'de> for Sources {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SourcesVisitor)
    }
}

struct SourcesVisitor;

impl<'de> Visitor<'de> for SourcesVisitor {
    type Value = Sources;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(EXPECTED)
    }

    // The default message would quote the string, which is probably the secret itself.
    fn visit_str<E: de::Error>(self, _: &str) -> Result<Sources, E> {
        Err(E::custom(format!("a secret is not written here; name its source: {EXPECTED}")))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Sources, A::Error> {
        let is_name = |name: &str| name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        let source = match Fields::deserialize(de::value::MapAccessDeserializer::new(map))? {
            Fields { env: Some(name), .. } if !is_name(&name) => {
                return Err(de::Error::custom("`env` takes the name of a variable, not its value"));
            }
            Fields { env: Some(name), file: None, command: None, secret: None } => Source::Env(name),
            Fields { env: None, file: Some(path), command: None, secret: None } => Source::File(path),
            Fields { env: None, file: None, command: Some(words), secret: None } => Source::Command(words),
            Fields { secret: Some(name), .. } if !Source::is_secret_name(&name) => {
                return Err(de::Error::custom("`secret` takes the name of a stored secret, not its value"));
            }
            Fields { env: None, file: None, command: None, secret: Some(name) } => Source::Secret(name),
            _ => return Err(de::Error::custom(format!("expected exactly one of {EXPECTED}"))),
        };
        Ok(Sources(vec![source]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Sources, A::Error> {
        let mut all = Vec::new();
        while let Some(Sources(sources)) = list.next_element()? {
            all.extend(sources);
        }
        Ok(Sources(all))
    }
}
