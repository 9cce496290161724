//! From a blueprint to a sandbox that is starting, and a workspace that is filling.

use std::path::PathBuf;

use anyhow::{Context, Result};
use broker::{Gate, Proxy};
use diagnostic::Report;
use sandbox::{Launched, NoOverlays, Spec};
use store::Event;
use tokio::task::JoinHandle;
use workspace::{Filled, Options, Plan};

use super::{Blueprint, Choices, Purpose, Session};
use crate::asking::Asker;
use crate::provisions::Equipment;

pub(super) struct Launch {
    pub(super) launched: Launched,
    pub(super) spec: Spec,
    pub(super) filling: JoinHandle<Result<Filled>>,
    pub(super) is_repository: bool,
    pub(super) root_inside: PathBuf,
    pub(super) doorkeepers: (Proxy, Gate, Asker),
}

pub(super) async fn launch(
    session: &mut Session<'_>,
    blueprint: Blueprint,
    equipment: Equipment,
    purpose: Option<Purpose>,
) -> Result<Launch> {
    let Blueprint {
        project,
        planning,
        choices: Choices { mounts, .. },
        wiring,
        distrust,
        prepared,
        command,
        ..
    } = blueprint;
    let Options { backend, in_place, .. } = planning.options;
    let is_new_conversation = purpose.is_some() && !session.is_resumed;
    session.begin(backend, purpose, in_place)?;
    if !backend.isolates() {
        session.warn(
            "the host back end gives no isolation: commands run as you, with your files and network".into(),
        )?;
    }
    if project.root != project.directory && is_new_conversation {
        session.note(format!("the workspace is the whole repository, {}", project.root.display()))?;
    }

    distrust.map_or(Ok(()), |warning| session.warn(warning))?;

    let mut spec = session.home.bare_sandbox(equipment, &session.storage)?;
    spec.overlays = true;
    let mut prepared = prepared.unwrap_or_else(|| spec.prepare());
    let (home, summary, storage) = (session.home.clone(), session.summary.clone(), session.storage.clone());
    let arranging = move || {
        let doorkeepers = wiring.open_for(&mut spec, &home, &summary)?;
        anyhow::Ok((spec, doorkeepers, Plan::new(planning, storage)?))
    };
    let (mut spec, (proxy, gate, notices), plan) = prepared.meanwhile(arranging).await??;
    command.map_or(Ok(()), |arguments| session.record(Event::Command { arguments }))?;
    let (is_repository, root_inside) = (plan.is_repository(), plan.inside(&project.root));
    spec.directory = plan.inside(&project.directory);
    spec.mounts = [plan.mounts(), mounts.clone()].concat();
    let fill =
        |plan: Plan| tokio::task::spawn_blocking(move || plan.fill().context("could not copy the project"));
    let mut early = if plan.can_fill_early() { Ok(fill(plan)) } else { Err(plan) };
    let launched = match prepared.launch(&spec) {
        Err(error) if error.is::<NoOverlays>() && spec.image.is_none() => {
            if let Err(plan) = &mut early {
                plan.forgo_overlays();
                spec.mounts = [plan.mounts(), mounts].concat();
            }
            spec.overlays = false;
            let cause = Report::of(&error).causes.join(": ");
            let warning = format!(
                "{cause}. Ignored folders are copied, and caches are read-only; see `steading doctor`"
            );
            session.warn(warning).and_then(|()| spec.launch())
        }
        launched => launched,
    };
    match launched {
        Ok(launched) => {
            let (filling, doorkeepers) =
                (early.unwrap_or_else(fill), (proxy, gate.clone(), Asker::new(gate, notices)));
            Ok(Launch { launched, spec, filling, is_repository, root_inside, doorkeepers })
        }
        Err(error) => {
            futures_util::future::join_all(early).await;
            Err(error)
        }
    }
}
