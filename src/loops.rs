//! `steading loop`: an agent is run again and again, until the work is done.

mod attempt;
mod briefing;
mod charter;
mod check;
mod course;
mod detached;
mod earlier;
mod ground;
mod pace;
mod plan;
mod protection;
mod race;
mod scaffold;
mod signal;
mod standing;
mod tally;
mod worker;

use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use diagnostic::problem;
use serde::{Deserialize, Serialize};
use store::{Outcome, Session, Store};
use workspace::Project;

use self::attempt::Attempt;
use self::charter::Charter;
pub use self::check::is_lock_file;
pub use self::standing::Standing;
use self::tally::Tally;
use crate::cli::{AgentFlags, Loop, SandboxFlags};
use crate::commands::run::task_text;
use crate::config::Dollars;
use crate::ending::{bad_usage, status};
use crate::home::Home;
use crate::named::{Named, take_turn};
use crate::screen::text::clock;
use crate::screen::{Page, YELLOW};
use crate::session::{self, Lookup};

const MOST_ATTEMPTS: usize = 16;
const TRIES_AT_A_SINGLE_TASK: u32 = 10;

/// What the flags ask of a loop. It is stored, so this shape may only grow.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Order {
    task: Option<String>,
    agent: Option<String>,
    model: Option<String>,
    plan: Option<String>,
    check: Option<String>,
    protect: Vec<String>,
    iterations: Option<NonZeroU32>,
    steps: Option<NonZeroU32>,
    minutes: Option<NonZeroU32>,
    cost: Option<Dollars>,
    is_real_ralph: bool,
    /// The task is all there is: the project's Ralph files do not count, and no signal is needed.
    is_single: bool,
    /// The attempt's number, and the race's name.
    race: Option<(usize, String)>,
}

/// One start of a loop.
#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    order: Order,
    folder: String,
    flags: SandboxFlags,
    session: Option<String>,
    /// For the agent. It closes the circuit breaker.
    message: Option<String>,
    /// Iterations and time count from here.
    is_renewed: bool,
}

pub async fn run(home: &Home, mut flags: Loop, json: bool) -> Result<u8> {
    let (store, text) = (home.store()?, flags.task.take().map(task_text).transpose().map_err(bad_usage)?);
    if flags.supervise {
        return detached::supervise(home, &store).await;
    } else if flags.revive {
        return detached::revive(home, &store);
    } else if flags.init {
        return scaffold::write(text.as_deref());
    } else if let Some(id) = &flags.stop {
        return detached::stop(home, &store, id.as_deref()).await;
    }
    let order = Order {
        model: flags.models.first().cloned(),
        plan: flags.plan,
        check: flags.check,
        protect: flags.protect,
        iterations: flags.max_iterations,
        steps: flags.max_steps,
        minutes: flags.max_minutes,
        cost: flags.max_cost,
        is_real_ralph: flags.real_ralph,
        ..Order::default()
    };
    if let Some(id) = &flags.continued {
        let session = earlier::find(&Lookup { home, store: &store }, id.as_deref())?;
        let entries = continued(home, &store, &session, order, flags.sandbox, text)?;
        return start(home, &store, entries, flags.detach, json).await;
    }
    let mut project = project_of(home, flags.sandbox.within.as_deref(), &std::env::current_dir()?)?;
    if text.is_none() && order.plan.is_none() {
        project.directory = charter::folder(&project).to_owned();
    }
    let (order, folder) = (Order { task: text, ..order }, project.directory.to_string_lossy().into_owned());
    let first = Entry {
        order,
        folder,
        flags: flags.sandbox.anchored()?,
        session: None,
        message: None,
        is_renewed: true,
    };
    let count =
        flags.race.map_or(flags.agents.len().max(flags.models.len()).max(1), |count| count.get().into());
    ensure!(
        count <= MOST_ATTEMPTS,
        bad_usage(anyhow::anyhow!("a race has at most {MOST_ATTEMPTS} attempts"))
    );
    let race = format!("{:06x}", fastrand::u32(..1 << 24));
    let entry = |place: usize| {
        let (mut entry, nth) = (first.clone(), |list: &[String]| list.iter().cycle().nth(place).cloned());
        (entry.order.agent, entry.order.model) = (nth(&flags.agents), nth(&flags.models));
        entry.order.race = (count > 1).then(|| (place + 1, race.clone()));
        entry
    };
    start(home, &store, (0..count).map(entry).collect(), flags.detach, json).await
}

/// For `steading resume`.
pub async fn resume(
    home: &Home,
    store: &Store,
    session: &Session,
    message: Option<String>,
    (agent, flags): (AgentFlags, SandboxFlags),
    json: bool,
) -> Result<u8> {
    let AgentFlags { model, max_steps: steps, max_cost: cost, max_minutes: minutes } = agent;
    let entries = continued(
        home,
        store,
        session,
        Order { model, steps, cost, minutes, ..Order::default() },
        flags,
        message,
    )?;
    start(home, store, entries, false, json).await
}

/// Does a single task in `folder` with nobody there, or goes on with it in the `earlier` session. Returns the status.
pub async fn commission(
    home: &Home,
    store: &Store,
    folder: &Path,
    (order, flags): (Order, SandboxFlags),
    earlier: Option<&str>,
    opened: &dyn Fn(&[String]) -> Result<()>,
) -> Result<u8> {
    let entries = match earlier.map(|id| Lookup { home, store }.named(id)).transpose()? {
        Some(Session { outcome: Some(Outcome::Done | Outcome::Limit), .. }) => return Ok(status::DONE),
        Some(session) => earlier::entries(home, store, &session)?,
        None => vec![Entry {
            order,
            folder: folder.to_string_lossy().into_owned(),
            flags,
            session: None,
            message: None,
            is_renewed: true,
        }],
    };
    Box::pin(race::run(home, &mut prepare(home, store, entries, false).await?, false, opened)).await
}

/// Fails as [`commission`] would, for an agent, a model or a grant that is wrong.
pub fn check_agent(home: &Home, mut order: Order, flags: &SandboxFlags) -> Result<()> {
    let booking = crate::booking::Booking::new(home, flags.clone(), None, false)?;
    crate::network::Wiring::new(home, &booking.config, &home.data, &Default::default(), &flags.grants, false)
        .map_err(bad_usage)?;
    worker::Worker::new(booking, &mut order, &Charter::default()).map(drop)
}

/// What `later` says counts before what the loop was first told.
fn continued(
    home: &Home,
    store: &Store,
    session: &Session,
    later: Order,
    flags: SandboxFlags,
    message: Option<String>,
) -> Result<Vec<Entry>> {
    let is_over = session.outcome == Some(Outcome::Done) && message.is_none() && later.check.is_none();
    let finished =
        problem(format!("loop {} is done", session.id), "say what comes next: `steading resume MESSAGE`");
    ensure!(!is_over, bad_usage(finished));
    let (mut entries, flags) = (earlier::entries(home, store, session)?, flags.anchored()?);
    for Entry { order, flags: own_flags, message: own_message, is_renewed, .. } in &mut entries {
        *is_renewed |= later.iterations.or(later.minutes).is_some();
        (*own_flags, *own_message, *order) =
            (flags.clone(), message.clone(), later.clone().over(std::mem::take(order)));
    }
    Ok(entries)
}

async fn start(home: &Home, store: &Store, entries: Vec<Entry>, detaches: bool, json: bool) -> Result<u8> {
    let origin = std::env::current_dir();
    let mut attempts = prepare(home, store, entries, json).await?;
    if let [Attempt { entry: Entry { session: Some(id), message: None, .. }, charter, .. }] = &attempts[..]
        && let Some(until) =
            Tally::of(store, &Lookup { home, store }.named(id)?)?.cooling_until(&charter.breaker)
    {
        let text = format!(
            "the circuit breaker is open until {}. A word to the agent closes it: `steading resume MESSAGE`",
            clock(until)
        );
        return Page::progress().labelled(YELLOW.bold(), "stopped:", &text).show().map(|()| status::LIMIT);
    }
    if detaches {
        return detached::leave(home, store, attempts, origin.as_deref().unwrap_or("/".as_ref()), json).await;
    }
    if let [first, _, ..] = &attempts[..] {
        detached::settle_registries(first, store).await?;
    }
    race::run(home, &mut attempts, json, &|_| Ok(())).await
}

/// Enters the loop's folder, and readies the named sandboxes.
async fn prepare<'a>(
    home: &'a Home,
    store: &Store,
    entries: Vec<Entry>,
    json: bool,
) -> Result<Vec<Attempt<'a>>> {
    let mut attempts = entries
        .into_iter()
        .map(|entry| Attempt::new(home, store, entry, json))
        .collect::<Result<Vec<_>>>()?;
    for attempt in &mut attempts {
        session::enter(&attempt.entry.folder)?;
        let Some(name) = attempt.worker.booking().flags.within.clone() else { continue };
        let (named, _turn) = Named::take(home, &name)?;
        if attempt.entry.session.is_some() {
            named.start_if_down().await?;
        } else if let Some((number, race)) = &attempt.entry.order.race {
            let suffix = format!("-{race}-{number}");
            // A detached process is handed the copies that were made for it.
            if !name.ends_with(&suffix) {
                let name = format!("{name:.40}{suffix}");
                let _turn = take_turn(home, &name)?;
                named.copy(store, &name, None).await?.start_if_down().await?;
                attempt.entry.flags.within = Some(name.clone());
                attempt.worker.booking_mut().flags.within = Some(name);
            }
        }
    }
    Ok(attempts)
}

fn project_of(home: &Home, within: Option<&str>, folder: &Path) -> Result<Project> {
    let Some(name) = within else {
        return Project::around(folder.to_owned(), &home.of_user()).map_err(bad_usage);
    };
    let root = Named::open(home, name)?.record()?.root;
    Ok(Project { directory: if folder.starts_with(&root) { folder.to_owned() } else { root.clone() }, root })
}

impl Order {
    pub fn single(
        task: String,
        (agent, model): (Option<String>, Option<String>),
        check: Option<String>,
        (cost, minutes): (Option<Dollars>, NonZeroU32),
    ) -> Self {
        Self {
            task: Some(task),
            agent,
            model,
            check,
            cost,
            minutes: Some(minutes),
            iterations: NonZeroU32::new(TRIES_AT_A_SINGLE_TASK),
            is_single: true,
            ..Self::default()
        }
    }

    /// The project's own, beneath the flags.
    fn charter(&self, project: &Project) -> Result<Charter> {
        let mut charter = match &self.task {
            Some(task) if self.is_single => {
                Charter { prompt: task.clone(), promise: None, takes_status: false, ..Charter::default() }
            }
            task => Charter::read(project, task.as_deref()).map_err(bad_usage)?,
        };
        let below = |plan: &String| {
            Path::new(plan)
                .strip_prefix(&project.directory)
                .map_or(plan.clone(), |rest| rest.display().to_string())
        };
        charter.plan = self.plan.as_ref().or(charter.plan.as_ref()).map(below);
        // It has its own idea of when it is done.
        if charter.machinery.is_some() && self.plan.is_none() {
            charter.plan = None;
        }
        charter.iterations = self.iterations.map_or(charter.iterations, NonZeroU32::get);
        charter.runtime =
            self.minutes.map_or(charter.runtime, |minutes| Duration::from_mins(minutes.get().into()));
        Ok(charter)
    }

    fn over(self, earlier: Self) -> Self {
        Self {
            model: self.model.or(earlier.model),
            plan: self.plan.or(earlier.plan),
            check: self.check.or(earlier.check),
            protect: [earlier.protect, self.protect].concat(),
            iterations: self.iterations.or(earlier.iterations),
            steps: self.steps.or(earlier.steps),
            minutes: self.minutes.or(earlier.minutes),
            cost: self.cost.or(earlier.cost),
            ..earlier
        }
    }
}
