//! A session with a living sandbox: how it starts and how it ends.

use std::cell::OnceCell;
use std::convert::Infallible;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use broker::Gate;
use sandbox::{Sandbox, Spec};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use wire::link::Link;
use workspace::{Filled, Manifest, Parcel, Project, Undelivered};

use super::launch::{Launch, launch};
use super::{Blueprint, Extensions, Purpose, Session, Setting};
use crate::asking::Asker;
use crate::config::Config;
use crate::ending::Ending;
use crate::hooks::Moment;
use crate::named::Named;
use crate::named::calls::Visiting;
use crate::network::Wiring;
use crate::person::Person;
use crate::plugins::Plugins;
use crate::provisions::Equipment;
use crate::screen::{self, DIM};
use crate::signals::Signals;

/// `timeout` and its kin signal a process and then its group. That is one request to stop, not two.
const SAME_SIGNAL: Duration = Duration::from_millis(200);

/// For one command. Then something is wrong with the cluster.
const EVICTIONS: u32 = 10;

pub struct Running<'a> {
    pub session: Session<'a>,
    pub sandbox: Sandbox,
    tenure: Tenure,
    pub is_repository: bool,
    pub project: Project,
    /// What the model is to read first.
    pub pointers: Option<String>,
    pub gate: Gate,
    pub asker: Mutex<Asker>,
    filling: Mutex<Option<JoinHandle<Result<Filled>>>>,
    /// From when a machine has its files until they are on its disk.
    securing: Mutex<Option<JoinHandle<Result<Manifest>>>>,
    manifest: OnceCell<Manifest>,
    /// Whatever the guest says it has changed does not count.
    pub is_read_only: bool,
    applies_at_end: bool,
    is_in_a_hurry: bool,
    /// Set once an agent works in it.
    extensions: OnceCell<Extensions>,
    /// Those of a resident agent's sandbox, which outlast a turn.
    pub lent_plugins: Option<Rc<Plugins>>,
}

enum Tenure {
    /// With the project's root, as the guest sees it.
    Own(Box<Spec>, PathBuf),
    /// A named sandbox or a resident agent's, which goes on afterwards.
    Visit(Setting),
}

impl<'a> Running<'a> {
    pub fn join(
        session: Session<'a>,
        named: &Named<'_>,
        mut visiting: Visiting,
        wiring: Wiring,
        purpose: Purpose,
    ) -> Result<Self> {
        let record = named.record()?;
        let project = Project { directory: session.summary.folder.clone().into(), ..record.project() };
        visiting.setting.directory = project.directory.clone();
        let (is_repository, pointers) =
            (project.root.join(".git").exists(), record.project_file()?.pointers(&record.clones));
        Ok(Self {
            is_repository,
            pointers,
            ..Self::visit(session, (&named.id, project), visiting, wiring, purpose)?
        })
    }

    /// In the sandbox with this id. The session's own gate serves only its model; all else passes the sandbox's.
    pub fn visit(
        mut session: Session<'a>,
        (id, project): (&str, Project),
        Visiting { sandbox, setting, notices }: Visiting,
        wiring: Wiring,
        purpose: Purpose,
    ) -> Result<Self> {
        session.store.lodge(&mut session.summary, id)?;
        session.begin(setting.backend, Some(purpose), false)?;
        Ok(Self {
            gate: wiring.open(session.home, &session.summary)?.0,
            session,
            sandbox,
            tenure: Tenure::Visit(setting),
            is_repository: false,
            pointers: None,
            project,
            asker: Asker::of_supervisor(notices).into(),
            filling: None.into(),
            securing: None.into(),
            manifest: OnceCell::new(),
            is_read_only: false,
            applies_at_end: false,
            is_in_a_hurry: false,
            extensions: OnceCell::new(),
            lent_plugins: None,
        })
    }

    pub fn setting(&self) -> Result<Setting> {
        match &self.tenure {
            Tenure::Own(spec, root) => Setting::of(spec, &self.gate, root.clone()),
            Tenure::Visit(setting) => Ok(setting.clone()),
        }
    }

    /// Returns once the guest answers, or with `None` if the user stopped it first. The workspace may still
    /// be filling. `failed` is the status with which a failure is recorded.
    pub async fn start(
        mut session: Session<'a>,
        (blueprint, equipment): (Blueprint, Equipment),
        purpose: Option<Purpose>,
        signals: &mut Signals,
        failed: u8,
    ) -> Result<Option<Self>> {
        let (named, applies_at_end) = (blueprint.choices.mounts.clone(), blueprint.applies_at_end);
        let (pointers, is_in_a_hurry) = (blueprint.pointers.clone(), blueprint.is_in_a_hurry);
        let (project, is_read_only) = (blueprint.project.clone(), blueprint.planning.options.is_read_only);
        let Launch { launched, spec, filling, is_repository, root_inside, doorkeepers: (proxy, gate, asker) } =
            match launch(&mut session, blueprint, equipment, purpose).await {
                Ok(launch) => launch,
                Err(error) => return abandon(session, Ending::Failed(error, failed)),
            };
        let mut filling = Some(filling);
        let deliver = |link: &Link| {
            let Some(copying) = filling.take_if(|_| spec.backend.is_machine()) else { return };
            let (link, hidden) = (link.clone(), spec.hidden.clone());
            filling = Some(tokio::spawn(async move {
                let mut filled = copying.await??;
                let named = named.iter().map(|mount| Parcel::of(mount, hidden.clone()));
                let parcels = filled.parcels.drain(..).chain(named).collect();
                let delivered = workspace::deliver(&link, parcels, &mut filled.manifest, is_in_a_hurry).await;
                Ok(Filled { delivered: Some(delivered.context(Undelivered)?), ..filled })
            }));
        };
        let connected = tokio::select! {
            biased;
            connected = launched.connect_and(&spec, deliver) => connected.map_err(|error| Ending::Failed(error, failed)),
            // Any other start is over before anyone could tell.
            () = signals.stopping(), if spec.backend.is_machine() => Err(Ending::Interrupted),
        };
        let mut sandbox = match connected {
            Ok(sandbox) => sandbox,
            Err(ending) => {
                futures_util::future::join_all(filling).await;
                return abandon(session, ending);
            }
        };
        proxy.attend(sandbox.connections.take());
        Ok(Some(Self {
            session,
            sandbox,
            tenure: Tenure::Own(Box::new(spec), root_inside),
            is_repository,
            project,
            pointers,
            gate,
            asker: asker.into(),
            filling: filling.into(),
            securing: None.into(),
            manifest: OnceCell::new(),
            is_read_only,
            applies_at_end,
            is_in_a_hurry,
            extensions: OnceCell::new(),
            lent_plugins: None,
        }))
    }

    /// The first call runs the hooks for a start.
    pub async fn extensions(&self, config: &Config) -> Result<&Extensions> {
        if let Some(extensions) = self.extensions.get() {
            return Ok(extensions);
        }
        let (setting, lent) = (self.setting()?, self.lent_plugins.clone());
        let made = Extensions::new(&self.session, config, &setting, &self.gate, lent)?;
        let extensions = self.extensions.get_or_init(|| made);
        if extensions.hooks.has(Moment::Start) {
            self.ready().await?;
            extensions.start(&self.sandbox, &self.session).await?;
        }
        Ok(extensions)
    }

    /// Waits until the workspace would survive a crash.
    pub async fn ready(&self) -> Result<()> {
        self.filled().await?;
        let mut slot = self.securing.lock().await;
        let Some(securing) = &mut *slot else { return Ok(()) };
        let secured = securing.await;
        *slot = None;
        let _ = self.manifest.set(secured?.context(Undelivered)?);
        Ok(())
    }

    /// Waits until a command may run. In a hurry, the guest holds its output back for as long as that must wait.
    pub async fn usable(&self) -> Result<()> {
        if self.is_in_a_hurry { self.filled().await } else { self.ready().await }
    }

    async fn filled(&self) -> Result<()> {
        let mut slot = self.filling.lock().await;
        let Some(filling) = &mut *slot else { return Ok(()) };
        let filled = filling.await;
        *slot = None;
        let mut filled = filled??;
        let (manifest, storage) = (std::mem::take(&mut filled.manifest), self.session.storage.clone());
        match filled.delivered.take() {
            Some(delivered) => {
                let securing = async move { storage.secure(delivered, &manifest).await.map(|()| manifest) };
                *self.securing.lock().await = Some(tokio::spawn(securing));
            }
            None => drop(self.manifest.set(manifest)),
        }
        filled.warnings.splice(..0, self.sandbox.warnings.iter().cloned());
        self.session.tell_of(&filled)
    }

    /// For a sandbox of its own that is ready.
    pub fn manifest(&self) -> Result<&Manifest> {
        self.manifest.get().context("the workspace was never filled")
    }

    /// Stops a sandbox whose files nobody wants.
    pub async fn discard(mut self) {
        self.sandbox.kill().await;
        if let Some(filling) = self.filling.get_mut().take() {
            let _ = filling.await;
        }
        futures_util::future::join_all(self.securing.get_mut().take()).await;
        self.gate.finish_refreshing().await;
    }

    /// Puts the gate's questions to the person, for as long as it is polled.
    pub async fn attend_questions(&self, person: &Person) -> Result<Infallible> {
        self.asker.lock().await.attend(&self.session, person).await
    }

    /// In place, a checkpoint is an apply, which only a sandbox's end may be.
    pub fn has_save_points(&self) -> bool {
        matches!(self.tenure, Tenure::Own(..))
            && self.manifest.get().is_none_or(|manifest| !manifest.in_place)
    }

    /// A checkpoint that stops nothing in the sandbox.
    pub async fn save_point(&self) -> Result<()> {
        let Some(manifest) = self.manifest.get().filter(|_| self.has_save_points() && !self.is_read_only)
        else {
            return Ok(());
        };
        self.session.storage.take_checkpoint(manifest, &self.sandbox, Some(&self.setting()?.output)).await?;
        self.session.storage.forget_unused()?;
        self.session.store.sync()
    }

    pub async fn keep_saving(&self, period: Duration) -> Infallible {
        loop {
            tokio::time::sleep(period).await;
            // Files may change under it. The next one, or the session's last, makes up for that.
            let _ = self.save_point().await;
        }
    }

    /// How it ends after a failure of its link. After an eviction it goes on, in a new pod.
    pub async fn after_loss(&mut self, error: anyhow::Error, evictions: &mut u32) -> Ending {
        let error = self.lost_guest(error).await;
        *evictions += 1;
        if self.sandbox.was_evicted() && *evictions <= EVICTIONS {
            let _ = self
                .session
                .note("the cluster has taken the pod away, so the session goes on in a new one".into());
            return Ending::Paused;
        }
        Ending::Failed(error, crate::ending::status::FAILED)
    }

    /// Adds what the guest said to an error that came from its death.
    pub async fn lost_guest(&mut self, error: impl Into<anyhow::Error>) -> anyhow::Error {
        let error = self.sandbox.explain(error.into()).await;
        let hint = "what it had written is kept: `steading diff` shows it. If this happens again, run `steading doctor`";
        error.context("the sandbox died, or stopped making sense").context(diagnostic::Hint(hint.into()))
    }

    /// Saves the work, stops the sandbox and records the end, however the session went.
    pub async fn finish(mut self, mut ending: Ending, signals: &mut Signals, failed: u8) -> Result<u8> {
        ending = match ending {
            Ending::Failed(error, status) if error.is::<Undelivered>() => {
                Ending::Failed(self.sandbox.explain(error).await, status)
            }
            other => other,
        };
        if let Some(extensions) = self.extensions.take() {
            let has_run = self.filling.get_mut().is_none();
            tokio::select! {
                // The work is saved whatever becomes of them.
                _ = extensions.end(has_run.then_some(&self.sandbox), &self.session, &ending) => {}
                () = signals.stopping_again(SAME_SIGNAL) => {}
            }
        }
        let Tenure::Own(spec, _) = self.tenure else {
            let _ = self.session.screen().fresh_line().show();
            self.session.record(ending.event())?;
            return self.session.store.sync().and(ending.into_result());
        };
        if let Some(filling) = self.filling.get_mut().take() {
            // Nothing has run, so there is nothing to save, and no point in finishing a delivery.
            if spec.backend.is_machine() {
                self.sandbox.kill().await;
            }
            let _ = filling.await;
        }
        // If this fails, no work was shown, and the disk cannot be trusted to have the project.
        if let Some(securing) = self.securing.get_mut().take()
            && let Ok(Ok(manifest)) = securing.await
        {
            let _ = self.manifest.set(manifest);
        }
        let Self { mut session, sandbox, manifest, gate, asker, is_read_only, applies_at_end, .. } = self;
        let manifest = manifest.into_inner().filter(|_| !is_read_only);
        let _ = session.screen().fresh_line().show();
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
        session.record_logs(&logs, &gate);
        if spec.image.is_some() {
            let _ = session.settle_stillborn().await;
        }
        gate.finish_refreshing().await;
        let recorded = asker.into_inner().finish(&session).and_then(|()| session.record(ending.event()));
        if session.summary.work == store::Work::Unapplied
            && session.screen().gives_advice()
            && !matches!(ending, Ending::Paused)
            && !session.summary.project.starts_with(&*crate::watcher::folder(session.home).to_string_lossy())
        {
            let advice = "Review them with `steading diff`, and keep them with `steading apply`.";
            session.screen().fresh_line().line(DIM, advice).show()?;
        }
        // A command that changed nothing has nothing to lose to a power cut, and should be quick.
        let is_trivial =
            matches!(ending, Ending::Exited(_)) && session.summary.work == store::Work::Unchanged;
        let status = ending.into_result()?;
        recorded.and_then(|()| if is_trivial { Ok(()) } else { session.store.sync() }).map(|()| status)
    }
}

/// For a session in which nothing ran. The first error is the one that matters.
fn abandon<T>(mut session: Session<'_>, ending: Ending) -> Result<Option<T>> {
    let _ = session.keep_earlier();
    let _ = session.record(ending.event());
    let _ = session.screen().fresh_line().show();
    ending.into_result().map(|_| None)
}
