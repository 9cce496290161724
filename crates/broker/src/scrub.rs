//! Takes secrets out of text that a server sent.

use secrecy::{ExposeSecret, SecretString};

/// A shorter key, like the "x" or "ollama" that local servers are given, is a word and not a secret.
const SHORTEST_SECRET: usize = 8;

#[derive(Default)]
pub(crate) struct Scrubber(Vec<SecretString>);

impl Scrubber {
    pub(crate) fn new<'a>(secrets: impl Iterator<Item = &'a SecretString>) -> Self {
        Self(secrets.filter(|secret| secret.expose_secret().len() >= SHORTEST_SECRET).cloned().collect())
    }

    pub(crate) fn scrub(&self, text: &mut String) {
        for secret in self.0.iter().map(ExposeSecret::expose_secret) {
            if text.contains(secret) {
                *text = text.replace(secret, "[secret]");
            }
        }
    }
}
