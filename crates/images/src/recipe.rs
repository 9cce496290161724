//! What `image build` makes an image from.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::download::hex;

pub const DEFAULT_IMAGE: &str = "dev";
/// What a recipe with no base starts from, where the host has no apt.
pub const FALLBACK_BASE: &str = "debian:stable-slim";

const BUILT_IN: [(&str, &str); 2] =
    [("base", include_str!("recipes/base.toml")), ("dev", include_str!("recipes/dev.toml"))];

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    /// Without one, the image is a minimal Debian or Ubuntu.
    pub base: Option<String>,
    pub packages: Vec<String>,
    /// For `sh`, as root, in order.
    pub commands: Vec<String>,
    pub env: BTreeMap<String, String>,
}

impl Recipe {
    /// The text of each, by name.
    pub fn built_in() -> BTreeMap<&'static str, &'static str> {
        BUILT_IN.into()
    }

    pub fn check(&self) -> Result<()> {
        for package in &self.packages {
            let is_name = package.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '@')
                && !package.contains(char::is_whitespace);
            ensure!(is_name, "{package:?} is not the name of a package");
        }
        for (name, value) in &self.env {
            ensure!(
                !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0'),
                "{name:?} cannot be a variable"
            );
        }
        Ok(())
    }

    /// The same for the same content, on the image with the id `base`.
    pub fn key(&self, base: Option<&str>) -> Result<String> {
        let packages: std::collections::BTreeSet<_> = self.packages.iter().collect();
        Ok(hex(digest(&SHA256, &serde_json::to_vec(&(base, packages, &self.commands, &self.env))?)))
    }

    /// The command that installs the packages, with whatever manager the image has.
    pub fn installation(&self) -> Option<Vec<String>> {
        (!self.packages.is_empty())
            .then(|| crate::apt::script(include_str!("recipes/install.sh"), &self.packages))
    }
}
