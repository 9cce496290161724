//! A mount that the user named: `PATH[:INSIDE][:ro|:rw]`.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use sandbox::{Access, Mount};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NamedMount {
    pub source: PathBuf,
    target: Option<PathBuf>,
    access: Access,
}

impl FromStr for NamedMount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (paths, access) = match text.rsplit_once(':') {
            Some((paths, "rw")) => (paths, Access::Writable),
            Some((paths, "ro")) => (paths, Access::ReadOnly),
            _ => (text, Access::ReadOnly),
        };
        let (source, target) =
            paths.split_once(':').map_or((paths, None), |(source, target)| (source, Some(target)));
        let is_plain = |target: &str| target.starts_with('/') && !target.split('/').any(|name| name == "..");
        if source.is_empty() || !target.is_none_or(is_plain) {
            return Err("a mount is PATH, or PATH:/ABSOLUTE/PATH/INSIDE, and then :rw to make it writable");
        }
        Ok(Self { source: source.into(), target: target.map(Into::into), access })
    }
}

impl TryFrom<String> for NamedMount {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<NamedMount> for String {
    fn from(NamedMount { source, target, access }: NamedMount) -> Self {
        let target = target.map(|target| format!(":{}", target.display())).unwrap_or_default();
        format!("{}{target}:{}", source.display(), if access == Access::Writable { "rw" } else { "ro" })
    }
}

impl NamedMount {
    /// A relative path starts at `base`.
    pub fn resolve(&self, base: &Path, project: &Path) -> Result<Mount> {
        let named = broker::configured_path(&self.source, base);
        let source = named.canonicalize().with_context(|| format!("could not mount {}", named.display()))?;
        let target = self.target.clone().unwrap_or_else(|| source.clone());
        ensure!(target.parent().is_some(), "nothing can be mounted on /; name a place inside, as in /:/host");
        ensure!(
            target != project,
            "{} is the project; to work on it directly, use --in-place",
            target.display()
        );
        Ok(Mount { source, target, access: self.access })
    }
}
