//! Carrying a plan out. All that is slow or likely to fail happens in drafts, and what follows can be undone.
//! Folders appear last and whole, so an import that was killed is finished by the next.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, RenameFlags};

use super::plan::{Plan, config_text};
use crate::screen::Page;
use crate::signals::{STOPPING, Signals};
use crate::vault::Vault;

const RACE: &str = "while the plan was shown; import again";

type Undo<'a> = Box<dyn FnOnce() -> Result<()> + 'a>;

pub fn carry_out(plan: &Plan<'_>) -> Result<()> {
    let _turn = images::take_turn(&plan.home.data.join("import.lock"), "an import")?;
    let mut undos = Vec::new();
    let outcome = draft(plan, &mut undos).and_then(|()| publish(plan, &mut undos));
    if outcome.is_err() {
        for error in undos.into_iter().rev().filter_map(|undo| undo().err()) {
            Page::progress()
                .warning(&format!("a part of the import could not be taken back: {error:#}"))
                .show()?;
        }
    }
    outcome
}

/// Beside its target, so on the same disk, under a name that is no agent's or skill's.
fn draft_of(target: &Path) -> PathBuf {
    target.with_file_name(format!(".import-{}", super::folder::name_of(target)))
}

fn make_parents(path: &Path, undos: &mut Vec<Undo<'_>>) -> Result<()> {
    let missing: Vec<_> =
        path.ancestors().skip(1).take_while(|folder| !folder.exists()).map(Path::to_owned).collect();
    for folder in missing.into_iter().rev() {
        fs_err::create_dir(&folder)?;
        undos.push(Box::new(move || Ok(fs_err::remove_dir(folder)?)));
    }
    Ok(())
}

fn draft<'a>(plan: &'a Plan<'_>, undos: &mut Vec<Undo<'a>>) -> Result<()> {
    for folder in &plan.folders {
        let draft = draft_of(&folder.target);
        make_parents(&draft, undos)?;
        workspace::remove_tree(&draft)?;
        undos.push(Box::new(|| workspace::remove_tree(&draft_of(&folder.target))));
        folder.write_to(&draft)?;
    }
    // No later import would fill a folder that a power cut had left with empty files.
    for folder in &plan.folders {
        rustix::fs::syncfs(fs_err::File::open(draft_of(&folder.target))?.file())?;
    }
    Ok(())
}

fn publish<'a>(plan: &'a Plan<'_>, undos: &mut Vec<Undo<'a>>) -> Result<()> {
    // The rest takes a moment, which Ctrl-C is not to cut in half.
    let _signals = Signals::catch(STOPPING)?;
    let (home, store) = (plan.home, plan.home.store_in(&plan.store)?);
    ensure!(config_text(home)? == plan.config_before, "config.toml has changed {RACE}");
    for (mark, name) in &plan.names {
        if store.bookmark::<String>(mark)?.is_none() {
            undos.push(Box::new(|| store.remove_bookmark(mark).map(drop)));
        }
        store.set_bookmark(mark, name)?;
    }
    for (root, text) in &plan.trusted {
        store.trust(&root.to_string_lossy(), Some(text))?;
        undos.push(Box::new(|| store.trust(&root.to_string_lossy(), None)));
    }
    store.sync()?;

    if !plan.secrets.is_empty() {
        let vault = Vault::of(home);
        let existed = vault.file.exists();
        vault.change(|secrets| {
            plan.secrets.iter().try_for_each(|(name, secret)| {
                ensure!(
                    secrets.insert(name.clone(), secret.clone()).is_none(),
                    "the secret {name} was stored {RACE}"
                );
                Ok(())
            })
        })?;
        undos.push(Box::new(move || {
            let is_empty = vault.change(|secrets| {
                secrets.retain(|name, _| !plan.secrets.contains_key(name));
                Ok(secrets.is_empty())
            })?;
            Ok(if is_empty && !existed { fs_err::remove_file(&vault.file) } else { Ok(()) }?)
        }));
    }
    if plan.changes_config() {
        // A link into the user's dotfiles stays a link.
        let file = home.config_file().canonicalize().unwrap_or(home.config_file());
        make_parents(&file, undos)?;
        replace(&file, &plan.config_after.to_string())
            .with_context(|| format!("could not write {}", file.display()))?;
        undos.push(Box::new(move || match &plan.config_before {
            Some(text) => replace(&file, text),
            None => Ok(fs_err::remove_file(&file)?),
        }));
    }
    for target in plan.folders.iter().map(|folder| &folder.target) {
        rustix::fs::renameat_with(CWD, draft_of(target), CWD, target, RenameFlags::NOREPLACE)
            .with_context(|| format!("could not create {}", target.display()))?;
        undos.push(Box::new(move || Ok(fs_err::rename(target, draft_of(target))?)));
    }
    Ok(())
}

fn replace(file: &Path, text: &str) -> Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(file.parent().context("it has no folder")?)?;
    if let Ok(found) = file.metadata() {
        draft.as_file().set_permissions(found.permissions())?;
    }
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_data()?;
    Ok(draft.persist(file).map(drop)?)
}
