//! Limits which programs can be started, with Landlock.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use landlock::{
    AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
};
use wire::Setup;

/// The `shell` tool's, and what the kernel starts for any program.
const ALWAYS: [&str; 5] =
    ["bash", "/bin/sh", "/usr/bin/env", "/lib64/ld-linux-x86-64.so.2", "/lib/ld-musl-x86_64.so.1"];

/// It holds for this thread and all that it starts. Returns a warning for each name that is not found.
pub(crate) fn limit(setup: &Setup) -> Result<Vec<String>> {
    let Some(names) = &setup.executables else { return Ok(Vec::new()) };
    let path = setup
        .environment
        .iter()
        .find(|(name, _)| name == "PATH")
        .map(|(_, value)| value.clone())
        .unwrap_or_default();
    let places = |name: &str| -> Vec<PathBuf> {
        std::env::split_paths(&path).map(|folder| folder.join(name)).filter(|file| file.exists()).collect()
    };
    let restrict = || {
        // Without `Refer`, no file could be moved to another folder.
        let handled = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::Execute | AccessFs::Refer)?;
        let mut rules =
            handled.create()?.add_rule(PathBeneath::new(PathFd::new(Path::new("/"))?, AccessFs::Refer))?;
        for file in names.iter().map(String::as_str).chain(ALWAYS).flat_map(places) {
            rules = rules.add_rule(PathBeneath::new(PathFd::new(file)?, AccessFs::Execute))?;
        }
        anyhow::Ok(rules.restrict_self()?)
    };
    restrict().context("`executables` needs Linux 5.19 or later, with Landlock")?;
    let missing = names.iter().filter(|name| places(name).is_empty());
    Ok(missing.map(|name| format!("{name} is among the `executables`, but not in the sandbox")).collect())
}
