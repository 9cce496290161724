//! The page's one credential. It outlasts the service, so that bookmarks and scrapers do too.

use std::fs::Permissions;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use diagnostic::problem;
use rustix::rand::{GetRandomFlags, getrandom};

const RANDOM_BYTES: usize = 24;
const LEAST_CHARACTERS: usize = 32;

pub struct Token(String);

impl Token {
    /// Makes one if there is none.
    pub fn kept_in(file: &Path) -> Result<Self> {
        let text = match fs_err::read_to_string(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Self::create(file).context("could not make the web page's token");
            }
            read => read?.trim().to_owned(),
        };
        ensure!(
            text.len() >= LEAST_CHARACTERS && text.bytes().all(|b| b.is_ascii_alphanumeric()),
            problem(
                format!(
                    "{} does not hold a token of {LEAST_CHARACTERS} or more letters and digits",
                    file.display()
                ),
                "remove it, and a new one is made"
            )
        );
        fs_err::set_permissions(file, Permissions::from_mode(0o600))?;
        Ok(Self(text))
    }

    fn create(file: &Path) -> Result<Self> {
        let mut random = [0; RANDOM_BYTES];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let text: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
        // Only its owner can read a temporary file.
        let mut draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_data()?;
        draft.persist(file)?;
        Ok(Self(text))
    }

    /// BLAKE3's hashes are compared in constant time.
    pub fn is(&self, given: &str) -> bool {
        blake3::hash(given.as_bytes()) == blake3::hash(self.0.as_bytes())
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }
}
