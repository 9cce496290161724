//! A session with a living sandbox: how it starts and how it ends.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use broker::{Furnishing, Proxy};
use diagnostic::Report;
use sandbox::{Launched, NoOverlays, Sandbox, Spec};
use store::Event;
use tokio::task::JoinHandle;
use workspace::{Filled, Manifest, Options, Parcel, Plan};

use super::{Blueprint, Session};
use crate::asking::Asker;
use crate::ending::Ending;
use crate::network::Wiring;
use crate::provisions::Equipment;
use crate::screen::text::some_of;
use crate::screen::{self, DIM};
use crate::signals::Signals;

const MOST_WARNINGS: usize = 20;
/// `timeout` and its kin signal a process and then its group. That is one request to stop, not two.
const SAME_SIGNAL: Duration = Duration::from_millis(200);

pub struct Running<'a> {
    pub session: Session<'a>,
    pub sandbox: Sandbox,
    pub spec: Spec,
    pub is_repository: bool,
    pub asker: Asker,
    filling: Option<JoinHandle<Result<Filled>>>,
    manifest: Option<Manifest>,
    applies_at_end: bool,
}

impl<'a> Running<'a> {
    /// Returns once the guest answers, or with `None` if the user stopped it first. The workspace may still
    /// be filling. `failed` is the status with which a failure is recorded.
    pub async fn start(
        mut session: Session<'a>,
        (blueprint, equipment): (Blueprint, Equipment),
        model: Option<&str>,
        signals: &mut Signals,
        failed: u8,
    ) -> Result<Option<Self>> {
        let (named, applies_at_end) = (blueprint.mounts.clone(), blueprint.applies_at_end);
        let (launched, spec, plan, proxy, asker) = match launch(&mut session, blueprint, equipment, model) {
            Ok(launched) => launched,
            Err(error) => return abandon(session, Ending::Failed(error, failed)),
        };
        let is_repository = plan.is_repository();
        let mut filling =
            tokio::task::spawn_blocking(move || plan.fill().context("could not copy the project"));
        let connected = tokio::select! {
            biased;
            connected = launched.connect(&spec) => connected.map_err(|error| Ending::Failed(error, failed)),
            // Any other start is over before anyone could tell.
            () = signals.stopping(), if spec.vm.is_some() => Err(Ending::Interrupted),
        };
        let mut sandbox = match connected {
            Ok(sandbox) => sandbox,
            Err(ending) => {
                let _ = filling.await;
                return abandon(session, ending);
            }
        };
        sandbox.connections.take().map(|(relayed, direct)| tokio::spawn(proxy.serve(relayed, direct)));
        if spec.vm.is_some() {
            let (storage, link, hidden) =
                (session.storage.clone(), sandbox.link.clone(), spec.hidden.clone());
            filling = tokio::spawn(async move {
                let mut filled = filling.await??;
                let named = named.iter().map(|mount| Parcel::of(mount, hidden.clone()));
                let parcels = filled.parcels.drain(..).chain(named).collect();
                let delivered = storage.deliver(&link, parcels, &mut filled.manifest).await;
                delivered.context("could not copy the project into the VM").map(|()| filled)
            });
        }
        Ok(Some(Self {
            session,
            sandbox,
            spec,
            is_repository,
            asker,
            filling: Some(filling),
            manifest: None,
            applies_at_end,
        }))
    }

    /// Waits for the workspace. Nothing may run in the sandbox before.
    pub async fn ready(&mut self) -> Result<()> {
        let Some(filling) = &mut self.filling else { return Ok(()) };
        let filled = filling.await;
        self.filling = None;
        let Filled { manifest, withheld, tracked_secrets, warnings, to_install, .. } = filled??;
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
        if !to_install.is_empty() {
            let list = to_install[..to_install.len().min(MOST_WARNINGS)].join("\n");
            self.session
                .note(format!("the image has its own toolchains, so these need installing again:\n{list}"))?;
        }
        std::mem::take(&mut self.sandbox.warnings)
            .into_iter()
            .chain(warnings)
            .take(MOST_WARNINGS)
            .try_for_each(|warning| self.session.warn(warning))
    }

    /// Adds what the guest said to an error that came from its death.
    pub async fn lost_guest(&mut self, error: impl Into<anyhow::Error>) -> anyhow::Error {
        let error = self.sandbox.explain(error.into()).await;
        let hint = "what it had written is kept: `steading diff` shows it. If this happens again, run `steading doctor`";
        error.context("the sandbox died, or stopped making sense").context(diagnostic::Hint(hint.into()))
    }

    /// Saves the work, stops the sandbox and records the end, however the session went.
    pub async fn finish(mut self, mut ending: Ending, signals: &mut Signals, failed: u8) -> Result<u8> {
        if let Some(filling) = self.filling.take() {
            // Nothing has run, so there is nothing to save, and no point in finishing a delivery.
            if self.spec.vm.is_some() {
                self.sandbox.kill().await;
            }
            let _ = filling.await;
        }
        let Self { mut session, sandbox, spec, manifest, mut asker, applies_at_end, .. } = self;
        let _ = session.screen.fresh_line().show();
        let logs = sandbox.logs();
        let saved = tokio::select! {
            saved = session.save_work(sandbox, &spec, manifest) => saved,
            () = signals.stopping_again(SAME_SIGNAL) => Err(anyhow!("interrupted again")),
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

        if applies_at_end
            && let Some(checkpoint) = session.storage.checkpoint()?
            && let Err(error) = crate::commands::apply::land(&mut session, &checkpoint)
        {
            ending = Ending::Failed(error, failed);
        }
        for (source, mut text) in logs.texts() {
            asker.gate.scrub(&mut text);
            let _ = session.record(Event::MachineLog { source: source.into(), text });
        }
        if spec.image.is_some() {
            let _ = session.settle_stillborn().await;
        }
        asker.gate.finish_refreshing().await;
        let recorded = asker.finish(&mut session).and_then(|()| session.record(ending.event()));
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
    equipment: Equipment,
    model: Option<&str>,
) -> Result<(Launched, Spec, Plan, Proxy, Asker)> {
    let Blueprint { project, planning, mounts, wiring, distrust, .. } = blueprint;
    let Options { backend, in_place, .. } = planning.options;
    session.begin(backend, model, in_place)?;
    if !backend.isolates() {
        session.warn(
            "the host back end gives no isolation: commands run as you, with your files and network".into(),
        )?;
    }
    if project.root != project.directory && model.is_some() {
        session.note(format!("the workspace is the whole repository, {}", project.root.display()))?;
    }

    distrust.map_or(Ok(()), |warning| session.warn(warning))?;

    let mut spec = session.home.bare_sandbox(equipment, &session.storage)?;
    // A machine needs none of what follows until its guest answers.
    let booting = backend.is_machine().then(|| spec.launch());
    let (proxy, asker) = open_gate(session, wiring, &mut spec)?;
    let mut plan = Plan::new(planning, session.storage.clone())?;
    (spec.directory, spec.overlays) = (plan.inside(&project.directory), true);
    spec.mounts = [plan.mounts(), mounts.clone()].concat();
    let launched = match booting.unwrap_or_else(|| spec.launch()) {
        Err(error) if error.is::<NoOverlays>() && spec.image.is_none() => {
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
    Ok((launched?, spec, plan, proxy, asker))
}

/// Also gives `spec` what a sandbox needs in order to use the gate.
pub(super) fn open_gate(session: &Session<'_>, wiring: Wiring, spec: &mut Spec) -> Result<(Proxy, Asker)> {
    let (gate, notices) = wiring.open(session.home, &session.summary)?;
    let proxy = Proxy::new(gate.clone())?;
    let Furnishing { variables, forwarded, has_tunnels } = proxy.furnishing()?;
    let (certificate, is_sealed) = (proxy.certificate().to_owned(), !gate.can_admit()?);
    spec.network = sandbox::Network { certificate, has_tunnels, is_sealed, variables, forwarded };
    Ok((proxy, Asker::new(gate, notices)))
}

/// For a session in which nothing ran. The first error is the one that matters.
fn abandon<T>(mut session: Session<'_>, ending: Ending) -> Result<Option<T>> {
    let _ = session.keep(workspace::Checkpoint::default());
    let _ = session.record(ending.event());
    let _ = session.screen.fresh_line().show();
    ending.into_result().map(|_| None)
}
