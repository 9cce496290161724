//! A session with a living sandbox: how it starts and how it ends.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use diagnostic::{Report, problem};
use sandbox::{Backend, Launched, Mount, NoOverlays, Sandbox, Spec};
use store::Event;
use tokio::task::JoinHandle;
use wire::Confinement;
use workspace::{Filled, Manifest, Options, Plan, Planning, Project, Storage};

use super::{Session, current_project};
use crate::cli::SandboxFlags;
use crate::config::Config;
use crate::ending::{Ending, bad_usage};
use crate::home::Home;
use crate::screen::text::some_of;
use crate::screen::{self, DIM};
use crate::signals::Signals;

/// What the flags and the config ask of a sandbox, checked before anything is made.
pub struct Blueprint {
    pub project: Project,
    planning: Planning,
    mounts: Vec<Mount>,
    limits: Confinement,
}

impl Blueprint {
    pub fn new(home: &Home, config: &Config, flags: &SandboxFlags) -> Result<Self> {
        let project = current_project(home)?;
        let (root, here) = (&project.root, &project.directory);
        if home.own_folders().contains(root) {
            let what =
                format!("{} is steading's own folder, which is never given to a sandbox", root.display());
            return Err(bad_usage(problem(what, "run steading in a project's folder")));
        }
        let backend = flags.backend.unwrap_or(config.sandbox.backend);
        let configured = config.sandbox.mounts.iter().map(|mount| mount.resolve(&home.settings, root));
        let mounts = configured.chain(flags.mounts.iter().map(|mount| mount.resolve(here, root)));
        let mounts: Vec<Mount> = mounts.collect::<Result<_>>().map_err(bad_usage)?;
        if let Some(moved) = mounts.iter().find(|mount| !backend.isolates() && mount.source != mount.target) {
            return Err(bad_usage(anyhow!(
                "the host back end cannot show anything at {}",
                moved.target.display()
            )));
        }

        let in_project = |path: &PathBuf| {
            let real = fs_err::canonicalize(here.join(path))?;
            Ok(real
                .strip_prefix(root)
                .with_context(|| format!("{} is not in the project", real.display()))?
                .to_owned())
        };
        let mut include =
            flags.include.iter().map(in_project).collect::<Result<Vec<_>>>().map_err(bad_usage)?;
        include.extend(
            config.workspace.include.iter().map(|path| path.strip_prefix(".").unwrap_or(path).to_owned()),
        );
        let targets = mounts.iter().filter(|_| backend.isolates()).map(|mount| mount.target.clone());
        let foreign = targets.chain(home.own_folders()).chain([home.of_user()]).collect();
        let planning =
            Planning::start(&project, Options { backend, in_place: flags.in_place, include, foreign });
        Ok(Self { project, planning, mounts, limits: config.sandbox.confinement() })
    }
}

impl Home {
    /// A sandbox with nothing of a project in it yet.
    pub fn bare_sandbox(&self, backend: Backend, storage: &Storage, limits: Confinement) -> Result<Spec> {
        Ok(Spec {
            backend,
            account: self.account.clone(),
            guest: std::env::current_exe().context("could not find steading's own executable")?,
            folder: storage.sandbox(),
            output: storage.guest_output(),
            directory: "/".into(),
            mounts: Vec::new(),
            hidden: self.own_folders(),
            limits,
            overlays: false,
        })
    }
}

pub struct Running<'a> {
    pub session: Session<'a>,
    pub sandbox: Sandbox,
    pub spec: Spec,
    pub is_repository: bool,
    filling: Option<JoinHandle<Result<Filled>>>,
    manifest: Option<Manifest>,
}

impl<'a> Running<'a> {
    /// Returns once the guest answers. The workspace may still be filling. `failed` is the status with
    /// which a failure is recorded.
    pub async fn start(
        mut session: Session<'a>,
        blueprint: Blueprint,
        model: Option<&str>,
        failed: u8,
    ) -> Result<Self> {
        let (launched, spec, plan) = match launch(&mut session, blueprint, model) {
            Ok(launched) => launched,
            Err(error) => return Err(abandon(session, error, failed)),
        };
        let is_repository = plan.is_repository();
        let filling = tokio::task::spawn_blocking(move || plan.fill().context("could not copy the project"));
        match launched.connect().await {
            Ok(sandbox) => {
                Ok(Self { session, sandbox, spec, is_repository, filling: Some(filling), manifest: None })
            }
            Err(error) => {
                let _ = filling.await;
                Err(abandon(session, error, failed))
            }
        }
    }

    /// Waits for the workspace. Nothing may run in the sandbox before.
    pub async fn ready(&mut self) -> Result<()> {
        let Some(filling) = &mut self.filling else { return Ok(()) };
        let filled = filling.await;
        self.filling = None;
        let Filled { manifest, withheld, tracked_secrets, warnings } = filled??;
        self.manifest = Some(manifest);
        if !withheld.is_empty() {
            self.session.note(format!(
                "withheld as likely secrets: {} (--include PATH lets one in)",
                some_of(&withheld)
            ))?;
        }
        if !tracked_secrets.is_empty() {
            self.session.warn(format!(
                "likely secrets are tracked by git, so the sandbox can read them: {}",
                some_of(&tracked_secrets)
            ))?;
        }
        warnings.into_iter().take(20).try_for_each(|warning| self.session.warn(warning))
    }

    /// Adds what the guest said to an error that came from its death.
    pub async fn lost_guest(&mut self, error: impl Into<anyhow::Error>) -> anyhow::Error {
        let error = self.sandbox.last_words().await.map_or(error.into(), anyhow::Error::msg);
        let hint = "what it had written is kept: `steading diff` shows it. If this happens again, run `steading doctor`";
        error.context("the sandbox died, or stopped making sense").context(diagnostic::Hint(hint.into()))
    }

    /// Saves the work, stops the sandbox and records the end, however the session went.
    pub async fn finish(mut self, mut ending: Ending, signals: &mut Signals, failed: u8) -> Result<u8> {
        if let Some(filling) = self.filling.take() {
            // Nothing has run, so there is nothing to save.
            let _ = filling.await;
        }
        let Self { mut session, sandbox, spec, manifest, .. } = self;
        let _ = session.screen.fresh_line().show();
        let saved = tokio::select! {
            saved = session.save_work(sandbox, &spec, manifest) => saved,
            () = signals.stopping() => Err(anyhow!("interrupted again")),
        };
        if let Err(error) = saved {
            let hint = format!("`steading diff {}` tries again", session.id());
            let error = error
                .context("could not save the session's changes yet; its workspace is kept")
                .context(diagnostic::Hint(hint));
            match ending {
                Ending::Failed(..) | Ending::Interrupted => screen::report(&error),
                _ => ending = Ending::Failed(error, failed),
            }
        }

        let recorded = session.record(ending.event());
        if session.summary.work == store::Work::Unapplied && !session.screen.is_json() {
            let advice = "Review them with `steading diff`, and keep them with `steading apply`.";
            session.screen.fresh_line().line(DIM, advice).show()?;
        }
        // A command that changed nothing has nothing to lose to a power cut, and should be quick.
        let is_trivial =
            matches!(ending, Ending::Exited(_)) && session.summary.work == store::Work::Unchanged;
        let status = ending.into_result()?;
        recorded.and_then(|()| if is_trivial { Ok(()) } else { session.store.sync() }).map(|()| status)
    }
}

fn launch(
    session: &mut Session<'_>,
    blueprint: Blueprint,
    model: Option<&str>,
) -> Result<(Launched, Spec, Plan)> {
    let Blueprint { project, planning, mounts, limits } = blueprint;
    let Options { backend, in_place, .. } = planning.options;
    session.record(Event::Started {
        session: session.id().to_owned(),
        project: session.summary.project.clone(),
        sandbox: backend.name().to_owned(),
        model: model.map(str::to_owned),
        in_place,
    })?;
    if !backend.isolates() {
        session.warn(
            "the host back end gives no isolation: commands run as you, with your files and network".into(),
        )?;
    }
    if project.root != project.directory && model.is_some() {
        session.note(format!("the workspace is the whole repository, {}", project.root.display()))?;
    }

    let mut plan = Plan::new(planning, session.storage.clone())?;
    let mut spec = session.home.bare_sandbox(backend, &session.storage, limits)?;
    (spec.directory, spec.overlays) = (plan.inside(&project.directory), true);
    spec.mounts = [plan.mounts(), mounts.clone()].concat();
    let launched = match spec.launch() {
        Err(error) if error.is::<NoOverlays>() => {
            let cause = Report::of(&error).causes.join(": ");
            session.warn(format!(
                "{cause}. Ignored folders are copied, and caches are read-only; see `steading doctor`"
            ))?;
            plan.forgo_overlays();
            (spec.mounts, spec.overlays) = ([plan.mounts(), mounts].concat(), false);
            spec.launch()
        }
        launched => launched,
    };
    Ok((launched?, spec, plan))
}

/// For a session in which nothing ran. The first error is the one that matters.
fn abandon(mut session: Session<'_>, error: anyhow::Error, failed: u8) -> anyhow::Error {
    let _ = session.keep(workspace::Checkpoint::default());
    let reason = Some(Report::of(&error).summary());
    let _ = session.record(Event::Ended { outcome: store::Outcome::Failed, exit_code: failed, reason });
    let _ = session.screen.fresh_line().show();
    error
}
