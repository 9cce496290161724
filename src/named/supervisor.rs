//! The process that owns a named sandbox: its guest, its broker and its ports. It does nothing while nobody calls.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use broker::policy::{Mode, Rule};
use broker::{Gate, Notice};
use sandbox::{Sandbox, Spec};
use store::Event;
use tokio::io::AsyncReadExt;
use tokio::sync::{broadcast, mpsc, oneshot};
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use wire::Open;
use wire::process::{Census, Id};
use workspace::remove_tree;

use super::record::Record;
use super::{Named, Port, snapshots};
use crate::background;
use crate::cli::{Grants, Supervise};
use crate::config::Config;
use crate::ending::{Ending, status, unmarked};
use crate::home::Home;
use crate::network::Wiring;
use crate::project_file::ProjectFile;
use crate::provisions::Provisions;
use crate::session::{Extensions, Session, Setting};
use crate::signals::{STOPPING, Signals};
use crate::vendor::{Hired, Lodging, Vendor};

/// How long programs have to end by themselves, and how often that is checked.
const GRACE: Duration = Duration::from_secs(5);
const GRACE_POLL: Duration = Duration::from_millis(20);
const QUEUED_NOTICES: usize = 64;

/// What the tasks that serve calls share.
pub(super) struct Supervisor {
    pub(super) session: Session<'static>,
    pub(super) sandbox: Sandbox,
    pub(super) spec: Spec,
    pub(super) record: Record,
    pub(super) gate: Gate,
    pub(super) is_brief: bool,
    hired: Vec<Hired>,
    /// For those agents.
    extensions: Extensions,
    /// Those of `hired` that have been found in the sandbox, with what they need.
    lodgers: tokio::sync::Mutex<(BTreeSet<String>, Lodging)>,
    /// It has as many receivers as there are people to ask.
    pub(super) notices: broadcast::Sender<Notice>,
    /// The rules of the visits under way, once for each.
    pub(super) lent: RefCell<Vec<Rule>>,
    pub(super) ports: RefCell<BTreeMap<Port, JoinHandle<()>>>,
    pub(super) followed: RefCell<BTreeSet<Id>>,
    /// While it is parked: what went on in it.
    pub(super) parked: RefCell<Option<Census>>,
    /// Each use holds a clone.
    users: Rc<()>,
    was_used: Cell<bool>,
    chores: mpsc::Sender<(Chore, oneshot::Sender<Result<()>>)>,
}

/// What takes the sandbox itself, and so is done one at a time.
pub(super) enum Chore {
    Wake,
    Capture(PathBuf),
}

pub async fn run(home: Home, Supervise { id, brief }: Supervise) -> Result<u8> {
    let (home, tasks) = (&*Box::leak(Box::new(home)), LocalSet::new());
    let (mut signals, named) = (Signals::catch(STOPPING)?, Named { home, name: String::new(), id });
    let started = tasks.run_until(start(&named, brief)).await.map_err(unmarked);
    background::announce(started.as_ref().map(drop))?;
    let Ok((supervisor, mut sandbox, mut chores)) = started else { return Ok(status::FAILED) };

    let idle =
        home.config().ok().and_then(|config| config.sandbox.idle()).filter(|_| sandbox.can_park() && !brief);
    let serving = async {
        let (mut ticks, mut input) = (0, tokio::io::stdin());
        loop {
            tokio::select! {
                () = signals.stopping() => return Ok(()),
                _ = input.read_u8(), if brief => return Ok(()),
                () = sandbox.ended() => anyhow::bail!("the sandbox died"),
                Some((chore, done)) = chores.recv() => drop(done.send(supervisor.perform(chore, &mut sandbox).await)),
                () = tokio::time::sleep(idle.unwrap_or_default()), if idle.is_some() && !sandbox.is_parked() => {
                    supervisor.park_if_idle(&mut sandbox, &mut ticks, idle.unwrap_or_default()).await?;
                }
            }
            // It could not be woken, and what it holds is safest on the disk.
            anyhow::ensure!(
                sandbox.is_parked() == supervisor.parked.borrow().is_some(),
                "the VM could not be woken"
            );
        }
    };
    let served: Result<()> = tasks.run_until(serving).await;
    background::stop_listening(&named.folder());
    let _ = tasks.run_until(supervisor.extensions.end(None, &supervisor.session, &Ending::Done)).await;
    let ending = match served {
        Ok(()) => {
            tasks.run_until(wind_down(&sandbox)).await;
            Ending::Done
        }
        Err(error) => Ending::Failed(sandbox.explain(error).await, status::FAILED),
    };
    drop(tasks);
    let Supervisor { mut session, gate, spec, .. } =
        Rc::into_inner(supervisor).context("a call is still served")?;
    let logs = sandbox.logs();
    sandbox.stop().await;
    if let (Ending::Done, Some(vm)) = (&ending, &spec.vm) {
        remove_tree(&sandbox::vm::memory_folder(&vm.disk))?;
    }
    if !brief {
        session.record_logs(&logs, &gate);
        gate.finish_refreshing().await;
        session.record(ending.event())?;
        rustix::fs::syncfs(fs_err::File::open(named.folder())?.file())?;
    }
    Ok(status::DONE)
}

type Chores = mpsc::Receiver<(Chore, oneshot::Sender<Result<()>>)>;

async fn start(named: &Named<'static>, is_brief: bool) -> Result<(Rc<Supervisor>, Sandbox, Chores)> {
    let (home, record) = (named.home, named.record()?);
    let mut session = Session::claim(home, Box::leak(Box::new(home.store()?)), &named.id)?;
    let config = if is_brief { Config::default() } else { home.config()? };
    let mut wiring = wiring(&session, &config, &record, is_brief)?;
    let hire = |name: &String| Vendor::open(home, name)?.hire(home, &config, None);
    let hired: Vec<_> =
        record.launch.vendors.iter().filter(|_| !is_brief).map(hire).collect::<Result<_>>()?;
    hired.iter().for_each(|hired| wiring.deny(hired.denials()));
    let mut spec =
        named.spec(Provisions { home, config: &home.config().unwrap_or_default() }, &record).await?;
    let (proxy, gate, mut notices) = wiring.open_for(&mut spec, home, &session.summary)?;
    gate.set_person_away(true);
    let mut sandbox = spec.launch_somehow()?.connect(&spec).await?;
    proxy.attend(sandbox.connections.take());

    let (listener, (chores, wanted)) = (background::listen(&named.folder())?, mpsc::channel(1));
    if !is_brief {
        if session.store.latest(&session.summary, &["up"])?.is_some() {
            session.settle().await?;
        }
        session.log(Event::Up { sandbox: spec.backend.name().into() })?;
        sandbox.warnings.iter().try_for_each(|warning| session.warn(warning.clone()))?;
    }
    let (lodgers, lent, ports, followed, parked, users, was_used) = Default::default();
    let setting = Setting::of(&spec, &gate, record.root.clone())?;
    let supervisor = Rc::new(Supervisor {
        extensions: Extensions::new(&session, &config, &setting, &gate, None)?,
        session,
        sandbox: Sandbox::elsewhere(sandbox.link.clone()),
        spec,
        record,
        gate,
        is_brief,
        hired,
        lodgers,
        notices: broadcast::Sender::new(QUEUED_NOTICES),
        lent,
        ports,
        followed,
        parked,
        users,
        was_used,
        chores,
    });
    if !is_brief {
        supervisor.follow_jobs(false).await?;
    }
    spawn_local(supervisor.clone().accept(listener));
    let hearer = supervisor.clone();
    spawn_local(async move {
        while let Some(notice) = notices.recv().await {
            let _ = crate::asking::record(&notice, &hearer.session);
            let _ = hearer.notices.send(notice);
        }
    });
    Ok((supervisor, sandbox, wanted))
}

fn wiring(
    &Session { home, store, .. }: &Session<'_>,
    config: &Config,
    record: &Record,
    is_brief: bool,
) -> Result<Wiring> {
    if is_brief {
        let mut closed = ProjectFile::default();
        closed.network.mode = Some(Mode::None);
        return Wiring::new(home, config, &home.data, &closed, &Grants::default(), false);
    }
    let is_trusted = store.trusted(&record.root.to_string_lossy())?.is_some();
    let own = if is_trusted { record.project_file()? } else { ProjectFile::default() };
    let mut wiring = Wiring::new(home, config, &record.root, &own, &record.launch.grants, true)?;
    // It lasts for months, so only the limits for a day apply.
    (wiring.caps.session.cost, wiring.caps.session.tokens, wiring.has_person) =
        (f64::MAX, u64::MAX >> 1, true);
    Ok(wiring)
}

/// Asks the programs to end, and ends those that do not.
async fn wind_down(sandbox: &Sandbox) {
    let asking = async {
        let is_empty = async || {
            sandbox.ask::<Census>(&Open::Census).await.map_or(true, |census| census.programs.is_empty())
        };
        if !is_empty().await {
            let _ = sandbox
                .run(
                    ["/bin/sh", "-c", "kill -TERM -1; kill -HUP -1"].map(str::to_owned).into(),
                    |_, _| Ok(()),
                )
                .await;
        }
        while !is_empty().await {
            tokio::time::sleep(GRACE_POLL).await;
        }
    };
    if !sandbox.is_parked() {
        let _ = tokio::time::timeout(GRACE, asking).await;
        let _ = sandbox.quiesce().await;
    }
}

impl Named<'_> {
    async fn spec(&self, provisions: Provisions<'_>, record: &Record) -> Result<Spec> {
        let (launch, storage) = (&record.launch, self.storage());
        let image = record.image_id().map(|id| provisions.shelf().open(id)).transpose()?;
        let equipment = match &launch.pod_image {
            Some(image) => provisions.equip_pod(Some(image), launch.resources),
            None => provisions.equip_with(launch.backend, image, launch.resources).await?,
        };
        let named = launch.mounts.iter().filter(|mount| mount.source.exists()).cloned();
        self.home.lasting_sandbox(equipment, &storage, &record.root, named)
    }
}

impl Supervisor {
    pub(super) fn setting(&self) -> Result<Setting> {
        Setting::of(&self.spec, &self.gate, self.record.root.clone())
    }

    /// An agent may be installed at any time, so one that is missing is looked for again.
    pub(super) async fn furnish(&self, command: &mut wire::process::Command) -> Result<()> {
        let (found, lodging) = &mut *self.lodgers.lock().await;
        for hired in &self.hired {
            let name = &hired.vendor.name;
            if !found.contains(name)
                && lodging
                    .take_in(hired, &self.sandbox, &self.gate, &self.setting()?, &self.extensions)
                    .await
                    .is_ok()
            {
                found.insert(name.clone());
            }
        }
        lodging.furnish(command);
        Ok(())
    }

    /// It is awake, and stays so, for as long as the result lives.
    pub(super) async fn begin_use(&self) -> Result<impl Sized + use<>> {
        let user = self.users.clone();
        self.was_used.set(true);
        if self.parked.borrow().is_some() {
            self.have_done(Chore::Wake).await?;
        }
        Ok(user)
    }

    pub(super) async fn have_done(&self, chore: Chore) -> Result<()> {
        let (done, result) = oneshot::channel();
        self.chores.send((chore, done)).await.ok().context("it is stopping")?;
        result.await.context("it is stopping")?
    }

    async fn perform(&self, chore: Chore, sandbox: &mut Sandbox) -> Result<()> {
        match chore {
            Chore::Wake => {
                self.parked.take();
                sandbox.wake().await
            }
            Chore::Capture(target) => {
                let (account, state) = (
                    self.spec.account.clone(),
                    self.session.home.session_folder(self.session.id()).join("state"),
                );
                let copying = async {
                    tokio::task::spawn_blocking(move || snapshots::copy_state(&account, &state, &target))
                        .await?
                };
                sandbox.holding_still(copying).await
            }
        }
    }

    /// Idle is a whole `period` with no use, no detached program, and under 1% of a processor.
    async fn park_if_idle(&self, sandbox: &mut Sandbox, ticks: &mut u64, period: Duration) -> Result<()> {
        let Ok(census) = sandbox.ask::<Census>(&Open::Census).await else { return Ok(()) };
        let is_calm = std::mem::replace(ticks, census.ticks).abs_diff(census.ticks) <= period.as_secs();
        let is_used = self.was_used.replace(Rc::strong_count(&self.users) > 1) || self.was_used.get();
        if is_used || !is_calm || census.jobs.iter().any(|job| job.exit.is_none()) {
            return Ok(());
        }
        self.parked.replace(Some(census));
        sandbox.park().await
    }
}
