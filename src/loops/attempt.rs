//! One loop, from its settings to the end of its sandbox. A race has several.

use std::cell::{Cell, OnceCell};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use diagnostic::problem;
use store::{Event, Store};
use tokio::sync::watch;

use super::charter::Charter;
use super::course::Course;
use super::worker::Worker;
use super::{Entry, project_of};
use crate::background;
use crate::booking::Booking;
use crate::conversation::LinkLost;
use crate::ending::{Ending, Interrupted, bad_usage, status};
use crate::home::Home;
use crate::named::Named;
use crate::project_file::ProjectFile;
use crate::session::{Lookup, Session};

pub struct Attempt<'a> {
    pub entry: Entry,
    pub charter: Charter,
    pub worker: Worker<'a>,
    /// These two are the flags', the project's and the config's together.
    pub check: Option<String>,
    pub protect: Vec<String>,
}

/// It exists for as long as a detached loop should be running.
pub fn detached_mark(home: &Home, id: &str) -> PathBuf {
    home.session_folder(id).join("detached")
}

impl<'a> Attempt<'a> {
    /// Reads and checks everything, and starts nothing.
    pub fn new(home: &'a Home, store: &Store, mut entry: Entry, json: bool) -> Result<Self> {
        let mut booking = Booking::new(home, entry.flags.clone(), None, json)?;
        if let Some(id) = &entry.session {
            booking.recall(store, &Lookup { home, store }.named(id)?)?;
        }
        let in_place = problem(
            "a loop keeps a checkpoint of each iteration, so it works on a copy",
            "leave out --in-place",
        );
        ensure!(!booking.flags.in_place, bad_usage(in_place));
        let project = project_of(home, booking.flags.within.as_deref(), entry.folder.as_ref())?;
        let charter = entry.order.charter(&project)?;
        (booking.cost, booking.attempt) = (entry.order.cost.or(charter.cost), entry.order.race.clone());
        let own = match &booking.flags.within {
            Some(name) => Named::open(home, name)?.record()?.project_file()?,
            None => ProjectFile::in_force(&project.root, store).map_err(bad_usage)?,
        };
        let (usual, order) = (&booking.config.loops, &entry.order);
        let check =
            order.check.clone().or(own.loops.check.or(usual.check.clone()).filter(|_| !order.is_single));
        let protect = [&usual.protect[..], &own.loops.protect, &order.protect].concat();
        ensure!(
            check.as_ref().is_none_or(|line| !line.trim().is_empty()),
            bad_usage(anyhow::anyhow!("the check is empty"))
        );
        let unjudged = problem("a race needs a check to tell who has won", "add --check COMMAND");
        ensure!(check.is_some() || order.race.is_none(), bad_usage(unjudged));
        let worker = Worker::new(booking, &mut entry.order, &charter)?;
        Ok(Self { entry, charter, worker, check, protect })
    }

    /// `winner` is the id of the first to be done. `settled` is called once: with the session's id when
    /// nothing is left to go wrong at the start, or with `None` if it has ended before that.
    pub async fn run(
        &mut self,
        store: &OnceCell<Store>,
        winner: &watch::Sender<Option<String>>,
        settled: &dyn Fn(Option<&str>) -> Result<()>,
    ) -> Result<u8> {
        let is_open = Cell::new(false);
        let opened = |id: &str| if is_open.replace(true) { Ok(()) } else { settled(Some(id)) };
        let ended = loop {
            if let Some(ended) = self.run_in_one_sandbox(store, winner, &opened).await.transpose() {
                break ended;
            }
            // An eviction must not renew the limits.
            self.entry.is_renewed &= !is_open.get();
        };
        if is_open.get() { ended } else { settled(None).and(ended) }
    }

    /// `None` if it is to go on in another.
    async fn run_in_one_sandbox(
        &mut self,
        store: &OnceCell<Store>,
        winner: &watch::Sender<Option<String>>,
        opened: &dyn Fn(&str) -> Result<()>,
    ) -> Result<Option<u8>> {
        let home = self.worker.booking().home;
        let title = self.charter.prompt.trim_start_matches(['#', ' ']).lines().next().unwrap_or("ralph");
        let title = if self.entry.order.is_single { title.to_owned() } else { format!("loop: {title}") };
        let Some((mut running, mut signals)) = self.worker.start(store, &title).await? else {
            return Ok(Some(status::INTERRUPTED));
        };
        let (id, mut outrun) = (running.session.id().to_owned(), winner.subscribe());
        let folder = home.session_folder(&id);
        let listener = background::listen(&folder);
        let working = async {
            let _listener = listener?;
            let mut course = Box::pin(Course::open(self, &running)).await?;
            opened(&id)?;
            Box::pin(course.run()).await
        };
        let ended = tokio::select! {
            biased;
            () = signals.stopping() => Ok(Ending::Interrupted),
            _ = outrun.wait_for(Option::is_some) => Ok(Ending::Outrun),
            ended = working => ended,
        };
        if running.setting().is_ok_and(|setting| setting.backend == sandbox::Backend::Kubernetes) {
            // Where the cluster cannot be reached, the pod's lease sees to it.
            let _ = super::check::remove_pod(&folder, &self.worker.booking().config).await;
        }
        let ending = match ended {
            Ok(ending) => ending,
            Err(error) if error.is::<Interrupted>() => Ending::Interrupted,
            Err(error) if error.is::<LinkLost>() || running.sandbox.was_evicted() => {
                running.after_loss(error, &mut self.worker.booking_mut().evictions).await
            }
            Err(error) => Ending::Failed(error, status::FAILED),
        };
        if matches!(ending, Ending::Done) {
            winner.send_replace(Some(id.clone()));
        }
        // A shutdown may have ended a named sandbox first, and that is no reason to stay down.
        if !matches!(ending, Ending::Interrupted | Ending::Failed(..) | Ending::Paused) {
            let _ = std::fs::remove_file(detached_mark(home, &id));
        }
        if matches!(ending, Ending::Done | Ending::Outrun) {
            let _ = workspace::remove_tree(&folder.join("opening"));
        }
        let _ = workspace::remove_tree(&folder.join("check"));
        background::stop_listening(&folder);
        let goes_on = matches!(ending, Ending::Paused);
        running.finish(ending, &mut signals, status::FAILED).await.map(|status| (!goes_on).then_some(status))
    }

    /// So that `diff` and `apply` mean the winner.
    pub async fn set_aside(&self, store: &Store) -> Result<()> {
        let Booking { home, session: Some(id), flags, .. } = self.worker.booking() else { return Ok(()) };
        // One that has failed still has it.
        workspace::remove_tree(&detached_mark(home, id))?;
        if let Some(name) = &flags.within {
            return Named::take(home, name)?.0.stop().await.map(drop);
        }
        let mut session = Session::claim(home, store, id)?;
        if session.summary.work != store::Work::Unapplied {
            return Ok(());
        }
        // Its checkpoint has all that `diff` and `apply` need, and nothing would ever free the rest.
        session.record(Event::SetAside).and_then(|()| session.storage.remove_workspace())
    }
}
