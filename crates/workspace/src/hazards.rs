//! Changes that will run on the host later, without anyone calling them by name.

use serde_json::Value;
use wire::path::RelativePath;

use crate::blobs::Blobs;
use crate::change::{Change, SYMLINK, Version};
use crate::merge::Contents;
use crate::{Checkpoint, Storage};

/// A pattern is a run of whole path components, anywhere in the path. `*` ends a name's prefix.
const KINDS: &[(&str, &[&str])] = &[
    (
        "runs in CI",
        &[
            ".buildkite",
            ".ci",
            ".circleci",
            ".drone.yml",
            ".forgejo",
            ".gitea",
            ".github/actions",
            ".github/workflows",
            ".gitlab-ci*",
            ".travis.yml",
            ".woodpecker*",
            "azure-pipelines*",
            "bitbucket-pipelines.yml",
            "jenkinsfile",
        ],
    ),
    (
        "runs when you enter the folder",
        &[".envrc*", ".mise*", "mise.toml", "mise.local.toml", "flake.nix", "shell.nix", "devenv.nix"],
    ),
    (
        "your editor may run it",
        &[".devcontainer*", ".dir-locals.el", ".exrc", ".idea", ".nvim.lua", ".vimrc", ".vscode", ".zed"],
    ),
    (
        "git acts on it",
        &[
            ".gitattributes",
            ".gitconfig",
            ".githooks",
            ".gitmodules",
            ".husky",
            ".pre-commit-config.yaml",
            "lefthook*",
        ],
    ),
    (
        "other agents act on it",
        &[".agents", ".claude", ".codex", ".cursor", ".gemini", ".mcp.json", "steading.toml"],
    ),
    (
        "runs when you build or install",
        &[
            ".cargo/config*",
            ".npmrc",
            ".pnpmfile.cjs",
            ".yarnrc*",
            "build.rs",
            "gradlew",
            "justfile",
            "makefile",
            "mvnw",
            "rust-toolchain*",
            "setup.py",
        ],
    ),
];

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hazard {
    pub path: RelativePath,
    pub reason: &'static str,
}

impl Storage {
    pub fn hazards(&self, checkpoint: &Checkpoint) -> Vec<Hazard> {
        among(&checkpoint.changes, &self.blobs())
    }
}

pub(crate) fn among(changes: &[Change], blobs: &Blobs) -> Vec<Hazard> {
    let content =
        |version: &Option<Version>| version.as_ref().and_then(|version| blobs.read(&version.id).ok());
    let scripts = |version: &Option<Version>| {
        let manifest: Value = serde_json::from_slice(&content(version)?).ok()?;
        manifest.get("scripts").cloned()
    };
    let hazard = |Change { path, before, after }: &Change| {
        let reason = if after.as_ref()?.mode == SYMLINK && leaves_project(path, &content(after)?) {
            "is a link that leads out of the project"
        } else if path.name() == b"package.json" && scripts(before) != scripts(after) {
            "its scripts changed"
        } else {
            return by_name(path);
        };
        Some(Hazard { path: path.clone(), reason })
    };
    changes.iter().filter_map(hazard).collect()
}

pub(crate) fn by_name(path: &RelativePath) -> Option<Hazard> {
    let enclosed = format!("/{}/", path.to_string().to_ascii_lowercase());
    let matches = |pattern: &&str| match pattern.strip_suffix('*') {
        Some(prefix) => enclosed.contains(&format!("/{prefix}")),
        None => enclosed.contains(&format!("/{pattern}/")),
    };
    let reason = match KINDS.iter().find(|(_, patterns)| patterns.iter().any(matches)) {
        Some((reason, _)) => reason,
        None if path.name() == b"HEAD" => {
            "can make git take its folder for a repository, and obey the config there"
        }
        None => return None,
    };
    Some(Hazard { path: path.clone(), reason })
}

/// After a name, which may itself be a link, `..` could lead anywhere.
fn leaves_project(link: &RelativePath, target: &[u8]) -> bool {
    let names = || target.split(|&b| b == b'/').filter(|name| !matches!(*name, b"" | b"."));
    let climbs = names().take_while(|name| *name == b"..").count();
    target.starts_with(b"/")
        || climbs > link.ancestors().count()
        || names().skip(climbs).any(|name| name == b".." || name == b".git")
}
