//! The stores of Nix and Guix. They also hold copies of the user's other projects and of the system's
//! configuration, so a sandbox gets only the closure of the programs that it is given.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use diagnostic::Advise;

use crate::view::View;
use crate::{Access, Account, Mount, Spec, environment, libraries};

struct Store {
    folder: &'static str,
    program: &'static str,
    /// They make the program list all that the paths which follow depend on.
    query: [&'static str; 2],
}

const STORES: [Store; 2] = [
    Store { folder: "/nix/store", program: "nix-store", query: ["--query", "--requisites"] },
    Store { folder: "/gnu/store", program: "guix", query: ["gc", "--requisites"] },
];
/// Scripts and foreign programs name these, and there they are links into the store.
const FIXED_PATHS: [&str; 3] = ["/bin/sh", "/usr/bin/env", "/lib64/ld-linux-x86-64.so.2"];

pub(crate) fn holds(path: &Path) -> bool {
    STORES.iter().any(|store| path.starts_with(store.folder))
}

/// Call it last: the closure is that of whatever has been looked up for the view, and of `also`.
pub(crate) fn add(
    view: &mut View,
    account: &Account,
    named: &[Mount],
    also: impl Fn() -> Vec<PathBuf>,
) -> Result<()> {
    let is_named =
        |store: &Store| named.iter().any(|mount| Path::new(store.folder).starts_with(&mount.target));
    for store in STORES.iter().filter(|store| Path::new(store.folder).is_dir() && !is_named(store)) {
        let wanted = also();
        let leads_there =
            |path: &&PathBuf| path.canonicalize().is_ok_and(|real| real.starts_with(store.folder));
        wanted.iter().filter(leads_there).for_each(|path| drop(view.resolve(path)));

        let item = |path: &Path| {
            path.ancestors().find(|item| item.parent() == Some(store.folder.as_ref())).map(Path::to_owned)
        };
        let roots: BTreeSet<_> = view.resolved().filter_map(item).collect();
        if !roots.is_empty() {
            let closure = store
                .closure(&roots, account)
                .with_context(|| format!("could not find what your programs need of {}", store.folder));
            let closure = closure.hint(format!(
                "`--mount {}` shows all of it, with any sources that it holds",
                store.folder
            ))?;
            closure.lines().for_each(|item| view.show(Path::new(item), Access::ReadOnly));
        }
    }
    Ok(())
}

/// What a sandbox needs beside its PATH: the guest's own libraries, and what its variables name.
pub(crate) fn needed_by(spec: &Spec) -> Vec<PathBuf> {
    let mut paths: Vec<_> = libraries::loaded().into_iter().map(|(path, _)| path).collect();
    paths.extend(FIXED_PATHS.map(PathBuf::from).into_iter().chain([spec.directory.join(".venv/bin/python")]));
    for (_, value) in environment::variables(spec) {
        let value = value.to_string_lossy();
        let words = value.split([' ', ':', '=', ',']);
        paths.extend(words.filter_map(|word| Some(PathBuf::from(&word[word.find('/')?..]))));
    }
    paths
}

impl Store {
    fn closure(&self, roots: &BTreeSet<PathBuf>, account: &Account) -> Result<String> {
        let system = ["/run/current-system/sw/bin", "/nix/var/nix/profiles/default/bin"];
        let installed = system
            .into_iter()
            .map(|folder| Path::new(folder).join(self.program))
            .find(|program| program.exists());
        let program = account
            .find(self.program)
            .or(installed)
            .with_context(|| format!("{} is not on the PATH", self.program))?;
        let output = Command::new(program).args(self.query).args(roots).current_dir("/").output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(output.stderr.trim_ascii()));
        Ok(String::from_utf8(output.stdout)?)
    }
}
