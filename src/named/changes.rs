//! A named sandbox's work: that in its copy of the project, and that in each repository that was cloned there.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use diagnostic::{Advise, problem};
use sandbox::Sandbox;
use store::{Store, Work};
use wire::path::RelativePath;
use wire::process::Exit;
use workspace::{Checkpoint, Storage};

use super::Named;
use crate::ending::bad_usage;
use crate::home::Home;
use crate::project_file::Repository;
use crate::session::Lookup;

/// One workspace of a sandbox.
pub struct Part {
    pub clone: Option<Repository>,
    pub storage: Storage,
}

impl<'a> Named<'a> {
    /// The sandbox that `diff` or `apply` means, if it means one: by `--in`, by its name or one of its sessions'
    /// ids, or else the latest here for which `has_work` holds, unless a later session's changes wait.
    pub async fn meant(
        lookup: &Lookup<'a>,
        within: Option<&str>,
        name: Option<&str>,
        has_work: impl AsyncFn(&Self, bool) -> Result<bool>,
    ) -> Result<Option<Self>> {
        let home: &'a Home = lookup.home;
        let around = |session: &store::Session| Self::with_id(home, session.within.as_ref()?);
        match (within, name) {
            (Some(name), _) => return Self::open(home, name).map(Some),
            (_, Some(name)) => {
                return Self::find(home, name)
                    .map_or_else(|| Ok(around(&lookup.named(name)?)), |named| Ok(Some(named)));
            }
            _ if Self::all(home).is_empty() => return Ok(None),
            _ => {}
        }
        let (here, mut seen) = (lookup.here().unwrap_or_default(), HashSet::new());
        let later =
            here.iter().take_while(|session| !matches!(session.work, Work::Unknown | Work::Unapplied));
        for named in later.filter_map(around).filter(Self::is_made) {
            if seen.insert(named.id.clone()) && has_work(&named, seen.len() == 1).await? {
                return Ok(Some(named));
            }
        }
        Ok(None)
    }

    pub fn parts(&self) -> Result<Vec<Part>> {
        let storage = self.storage();
        let clones = self
            .record()?
            .clones
            .into_iter()
            .map(|clone| Part { storage: storage.of_clone(clone.name()), clone: Some(clone) });
        Ok([Part { clone: None, storage: storage.clone() }].into_iter().chain(clones).collect())
    }

    /// The parts that have work, each with its checkpoint. `only` is a repository's folder, from the project's root.
    pub async fn work(&self, only: Option<&str>) -> Result<Vec<(Part, Checkpoint)>> {
        let (mut parts, mut nested) = (self.parts()?, None);
        if let Some(wanted) = only.map(|name| name.trim_start_matches("./").trim_end_matches('/')) {
            let is_clone = parts.iter().any(|part| part.name() == Some(wanted));
            parts.retain(|part| part.name() == is_clone.then_some(wanted));
            if !is_clone {
                let folder = RelativePath::new(wanted).ok();
                let is_known = wanted == "."
                    || folder.is_some() && self.storage().base()?.has_repository(folder.as_ref());
                ensure!(
                    is_known,
                    bad_usage(problem(
                        format!("{} has no repository `{wanted}`", self.name),
                        "name its folder, or . for the project itself"
                    ))
                );
                nested = Some(folder);
            }
        }
        let ((visiting, _brief), mut work) = (self.look_in().await?, Vec::new());
        for part in parts {
            let output = part.clone.is_none().then_some(visiting.setting.output.as_path());
            let mut checkpoint = part.storage.survey(&visiting.sandbox, output).await?;
            if let Some(folder) = &nested {
                checkpoint.keep_repository(&part.storage.base()?, folder.as_ref());
            }
            work.extend(checkpoint.has_work().then_some((part, checkpoint)));
        }
        Ok(work)
    }

    /// What would be lost with it, if anything would.
    pub async fn at_stake(&self, store: &Store) -> Option<&'static str> {
        match self.state_in(store).ok()? {
            super::State::Unfinished => None,
            _ => match self.work(None).await {
                Ok(work) if !work.is_empty() => Some("unapplied changes"),
                Ok(_) if self.storage().output().exists() => Some("output files"),
                Ok(_) => (!self.snapshots().is_empty()).then_some("snapshots"),
                Err(_) => Some("files that could not be looked at"),
            },
        }
    }
}

impl Part {
    /// Its folder in the project. The project itself has none.
    pub fn name(&self) -> Option<&str> {
        self.clone.as_ref().map(Repository::name)
    }

    /// A clone's changes go to a checkout of the user's, at the same place. Their own git makes it, if need be.
    pub fn prepare_checkout(&self, folder: &Path) -> Result<bool> {
        let Some(Repository { url, branch, .. }) = self.clone.as_ref().filter(|_| !folder.exists()) else {
            return Ok(false);
        };
        let mut git = std::process::Command::new("git");
        git.args(["clone", "--quiet"])
            .args(branch.iter().flat_map(|branch| ["--branch", branch]))
            .args(["--", url])
            .arg(folder);
        let output = git.stdin(std::process::Stdio::inherit()).output().context("could not run git")?;
        let failure = anyhow::anyhow!("{}", String::from_utf8_lossy(output.stderr.trim_ascii()));
        output
            .status
            .success()
            .then_some(true)
            .ok_or(failure)
            .with_context(|| format!("could not clone {url} here, to apply to it"))
            .hint(format!("clone it to {} yourself, or push from the sandbox", folder.display()))
    }

    /// Fetches, and moves on to what has come unless there is work. Returns what to tell the person.
    pub async fn update_clone(
        &self,
        sandbox: &Sandbox,
        around: &Storage,
        folder: &Path,
    ) -> Result<Option<String>> {
        const FETCH: &str =
            r#"cd "$0"; git fetch --quiet; git rev-list --count 'HEAD..@{upstream}' 2> /dev/null || echo 0"#;
        let run = async |script: &str| {
            let words = ["/bin/sh", "-ec", script, &folder.to_string_lossy()].map(str::to_owned).into();
            let (exit, said) = sandbox.output(words, &mut tokio::io::empty()).await?;
            ensure!(exit == Exit::Code(0), "{said:.1000}");
            Ok(said)
        };
        let name = self.name().unwrap_or_default();
        let behind: usize = run(FETCH)
            .await
            .with_context(|| format!("could not fetch {name}"))?
            .lines()
            .last()
            .unwrap_or_default()
            .parse()
            .unwrap_or(0);
        let commits = crate::screen::text::counted(behind, "new commit");
        if behind == 0 {
            return Ok(None);
        }
        if self.storage.survey(sandbox, None).await?.has_work()
            || run(r#"git -C "$0" merge --quiet --ff-only '@{upstream}'"#).await.is_err()
        {
            return Ok(Some(format!(
                "{name} has work of its own, so {commits} of its remote's are only fetched"
            )));
        }
        self.storage.begin_clone(sandbox, around, folder).await?;
        Ok(Some(format!("{name} has {commits}")))
    }
}
