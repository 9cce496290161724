//! The sandbox of one class of chats. It starts with their first turn and stops when they are idle, and its files stay.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use broker::{Gate, Notice};
use futures_util::FutureExt;
use sandbox::{Access, Mount, Sandbox};
use tokio::sync::Mutex;
use workspace::{Checkpoint, Parcel, Project, Storage};

use super::mirror::Mirror;
use super::{Worker, log};
use crate::cli::{Grants, SandboxFlags};
use crate::ending::Ending;
use crate::network::Wiring;
use crate::plugins::Plugins;
use crate::provisions::Provisions;
use crate::resident::Agent;
use crate::resident::settings::{self, Settings};
use crate::resident::visibility::Class;
use crate::screen::Live;
use crate::session::{Choices, Session, Setting};

const ROOT: &str = "/agent";

/// By the class's name, and whether it is the one in which a plan is awaited.
#[derive(Default)]
pub struct Rooms(RefCell<HashMap<(String, bool), Slot>>);

type Slot = Rc<Mutex<Option<Rc<Room>>>>;

pub struct Room {
    pub sandbox: Sandbox,
    pub setting: Setting,
    pub grants: Grants,
    pub plugins: Rc<Plugins>,
    /// Where the broker's questions go.
    pub owner_is_in: RefCell<String>,
    pub used: Cell<Instant>,
    agent: Agent,
    class: String,
    is_read_only: bool,
    session: Session<'static>,
    gate: Gate,
    /// All that a running sandbox cannot take over.
    design: String,
    idle: Option<Duration>,
    mirror: Mutex<Mirror>,
    /// How many syncs have begun, and the number of the latest that also delivered.
    syncs: Cell<(u64, u64)>,
}

impl Rooms {
    pub async fn enter(
        &self,
        worker: &'static Worker,
        settings: &Settings,
        class: &Class,
        is_read_only: bool,
    ) -> Result<Rc<Room>> {
        let slot = self.0.borrow_mut().entry((class.name.clone(), is_read_only)).or_default().clone();
        let mut slot = slot.lock().await;
        let config = fs_err::read_to_string(worker.agent.state().join("config.toml"))?;
        let design = format!(
            "{config} {:?}",
            (flags(settings, class), &settings.executables, class.plugin_share(worker.agent.name, settings))
        );
        let is_spent = |room: &mut Rc<Room>| {
            room.sandbox.ended().now_or_never().is_some()
                || room.design != design && Rc::strong_count(room) == 1
        };
        if let Some(spent) = slot.take_if(is_spent) {
            spent.close().await;
        }
        match &*slot {
            Some(room) => Ok(room.clone()),
            None => Ok(slot
                .insert(Box::pin(Room::open(worker, settings, class, is_read_only, design)).await?)
                .clone()),
        }
    }

    /// Stops those that are idle, or `all`. Returns whether none is left.
    pub async fn sweep(&self, all: bool) -> bool {
        let (slots, mut is_empty): (Vec<_>, _) = (self.0.borrow().values().cloned().collect(), true);
        for slot in slots {
            let Ok(mut slot) = slot.try_lock() else {
                is_empty = false;
                continue;
            };
            let is_idle = |room: &mut Rc<Room>| {
                Rc::strong_count(room) == 1 && room.idle.is_some_and(|idle| room.used.get().elapsed() >= idle)
            };
            if let Some(room) = slot.take_if(|room| all || is_idle(room)) {
                room.close().await;
            }
            is_empty &= slot.is_none();
        }
        is_empty
    }
}

/// The agent's own secrets and mounts are the private class's alone.
fn flags(settings: &Settings, class: &Class) -> SandboxFlags {
    let (mut secrets, mut mounts) = (class.settings.secrets.clone(), class.settings.mounts.clone());
    if class.is_private() {
        secrets.extend(settings.secrets.iter().cloned());
        mounts.extend(settings.sandbox.mounts.iter().cloned());
    }
    SandboxFlags { mounts, grants: Grants { secrets, allow: Vec::new() }, ..SandboxFlags::default() }
}

pub fn project(agent: Agent) -> Project {
    Project { root: agent.folder(), directory: agent.folder() }
}

impl Room {
    async fn open(
        worker: &'static Worker,
        settings: &Settings,
        class: &Class,
        is_read_only: bool,
        design: String,
    ) -> Result<Rc<Self>> {
        let (agent, home, flags) = (worker.agent, worker.agent.home, flags(settings, class));
        let (mut config, project) = (settings::config_in_force(agent)?, project(agent));
        config.plugin_share = class.plugin_share(agent.name, settings);
        config.sandbox.mounts.retain(|_| class.is_private());
        let mut choices = Choices::new(home, &config, &project, &flags, &Default::default())?;
        let isolates = choices.backend.isolates();
        ensure!(
            isolates || class.is_private() && !is_read_only,
            "the host back end can neither hide files nor keep them read-only"
        );
        let mut wiring = Wiring::new(home, &config, &project.root, &Default::default(), &flags.grants, true)?;
        if is_read_only {
            wiring.forbid_writes();
            choices.mounts.iter_mut().for_each(|mount| mount.access = Access::ReadOnly);
        }
        let equipment = choices.equip(Provisions { home, config: &config }).await?;
        // The layers over one image are of no use over another.
        let image = equipment.image.as_ref().map(|image| format!(" {:.20}", image.id)).unwrap_or_default();
        let name = format!(
            "{}{} {}{image}",
            class.name,
            if is_read_only { " review" } else { "" },
            choices.backend.name()
        );
        let storage = Storage::new(agent.state().join("sandboxes").join(name.replace(' ', "+")));
        let root = if isolates { PathBuf::from(ROOT) } else { storage.copy() };
        // The mirror carries only files, and the prompt speaks of these folders from the start.
        ["memories", "skills"]
            .iter()
            .try_for_each(|part| fs_err::create_dir_all(storage.copy().join(part)))?;
        let mut spec = home.lasting_sandbox(equipment, &storage, &root, choices.mounts.clone())?;
        spec.executables = settings.executables.clone();

        let title = format!("the {} sandbox of {}", class.name, agent.name);
        let mut session = Session::create(home, agent.store, &project, &title, Live::new(true, true))?;
        session.begin(spec.backend, None, false)?;
        let starting = async {
            let (proxy, gate, notices) = wiring.open_for(&mut spec, home, &session.summary)?;
            let mut sandbox = spec.launch_somehow()?.connect(&spec).await?;
            proxy.attend(sandbox.connections.take());
            if spec.backend.is_machine() {
                let folders = Mount::new(storage.copy(), &root, Access::Writable);
                let parcels = choices
                    .mounts
                    .iter()
                    .chain([&folders])
                    .map(|mount| Parcel::of(mount, spec.hidden.clone()));
                workspace::send_parcels(&sandbox.link, parcels.collect()).await?;
            }
            sandbox.warnings.iter().try_for_each(|warning| session.warn(warning.clone()))?;
            anyhow::Ok((Setting::of(&spec, &gate, root.clone())?, sandbox, gate, notices))
        };
        let (setting, sandbox, gate, mut notices) = match starting.await {
            Ok(started) => started,
            Err(error) => {
                return end(&mut session, &Ending::Failed(anyhow::anyhow!("{error:#}"), 1)).and(Err(error));
            }
        };
        let room = Rc::new(Self {
            plugins: Plugins::new(&session, &config, Some(&setting), &gate.policy()?.deny),
            mirror: Mirror::open(agent.folder(), root, storage.workspace().join("mirror.json")).into(),
            grants: Grants { allow: config.network.allow.clone(), ..flags.grants },
            owner_is_in: settings.owner_s_chats().swap_remove(0).into(),
            used: Instant::now().into(),
            class: class.name.clone(),
            idle: config.sandbox.idle(),
            syncs: Cell::default(),
            agent,
            sandbox,
            setting,
            is_read_only,
            session,
            gate,
            design,
        });
        let heard = Rc::downgrade(&room);
        tokio::task::spawn_local(async move {
            while let Some(notice) = notices.recv().await
                && let Some(room) = heard.upgrade()
            {
                crate::asking::record(&notice, &room.session)?;
                if let Notice::Question(open) = notice {
                    worker.put(&open, &room.owner_is_in.borrow())?;
                }
            }
            anyhow::Ok(())
        });
        Ok(room)
    }

    /// Returns what the agent should know. One that has begun since this was asked for serves for it too.
    pub async fn sync(&self, delivers: bool) -> Result<Vec<String>> {
        let (asked, mut mirror) = (self.syncs.get().0, self.mirror.lock().await);
        let (begun, delivered) = self.syncs.get();
        if asked < if delivers { delivered } else { begun } {
            return Ok(Vec::new());
        }
        self.syncs.set((begun + 1, delivered));
        let class = Class::named(&Settings::in_force(self.agent)?, &self.class);
        let remarks = mirror.sync(&self.sandbox, &class, !self.is_read_only, delivers).await?;
        self.syncs.set((begun + 1, if delivers { begun + 1 } else { delivered }));
        Ok(remarks)
    }

    async fn close(self: Rc<Self>) {
        self.plugins.close().await;
        if self.sandbox.quiesce().await.is_ok()
            && let Err(error) = self.sync(false).await
        {
            log(&format!("could not save the sandbox's last changes: {error:#}"));
        }
        let Some(Self { sandbox, mut session, gate, .. }) = Rc::into_inner(self) else { return };
        let logs = sandbox.logs();
        sandbox.stop().await;
        session.record_logs(&logs, &gate);
        gate.finish_refreshing().await;
        let _ = end(&mut session, &Ending::Done);
    }
}

fn end(session: &mut Session<'_>, ending: &Ending) -> Result<()> {
    session.keep(Checkpoint::default()).and_then(|()| session.record(ending.event()))
}
