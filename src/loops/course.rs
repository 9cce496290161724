//! A loop's iterations, in its running sandbox.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use broker::Setback;
use diagnostic::problem;
use store::{Event, Iteration};
use wire::checkpoint::Stamp;
use wire::path::RelativePath;

use super::attempt::Attempt;
use super::check::{Check, Verdict};
use super::ground::{Ground, Work};
use super::pace::{self, Pace};
use super::tally::Tally;
use super::worker::Stint;
use super::{briefing, plan, signal};
use crate::ending::{Ending, bad_usage};
use crate::screen::text::some_of;
use crate::session::{Lookup, Running};

const LISTED_PROTECTED: usize = 1000;
const LOGGED_REPLY_CHARACTERS: usize = 20_000;

pub struct Course<'a, 'b> {
    attempt: &'a mut Attempt<'b>,
    ground: Ground<'a>,
    tally: Tally,
    pace: Pace,
    check: Option<Check>,
    /// The latest verdict, with the files and commits that it is on; and whether the start passes.
    verdict: Option<(String, Verdict)>,
    passed_at_start: Option<bool>,
    /// As it should be in the sandbox.
    plan: Option<String>,
    synced: Option<Stamp>,
    /// For the agent's next message.
    remarks: Vec<String>,
    conversation_began: Instant,
}

impl<'a, 'b: 'a> Course<'a, 'b> {
    pub async fn open(attempt: &'a mut Attempt<'b>, running: &'a Running<'a>) -> Result<Self> {
        running.ready().await?;
        let (session, booking) = (&running.session, attempt.worker.booking());
        let named = booking
            .flags
            .within
            .as_ref()
            .map(|name| crate::named::Named::open(booking.home, name))
            .transpose()?;
        let ground = Ground { running, named, bases: Default::default() };
        let mut course = Self {
            remarks: attempt.entry.message.iter().map(|text| format!("The user says: {text}")).collect(),
            attempt,
            synced: ground.synced(),
            ground,
            tally: Tally::of(session.store, &session.summary)?,
            pace: Pace::new(session)?,
            check: None,
            verdict: None,
            passed_at_start: None,
            plan: None,
            conversation_began: Instant::now(),
        };
        let work = course.ground.survey().await?;
        course.take_plan(&work).await?;
        let Attempt { entry, charter, worker, check, protect } = &mut *course.attempt;
        let make = |command: &String| Check::new(command, protect, &course.ground, &work, worker.booking());
        course.check = check.as_ref().map(make).transpose()?;
        worker.settle_in(running).await?;
        charter.warnings.iter().try_for_each(|warning| session.warn(warning.clone()))?;
        let protected = course.check.iter().flat_map(|check| &check.protected);
        let event = Event::Loop {
            order: serde_json::to_value(&entry.order)?,
            plan: charter.plan.clone(),
            check: check.clone(),
            protected_count: protected.clone().count(),
            protected: protected.take(LISTED_PROTECTED).cloned().collect(),
            is_renewed: entry.is_renewed,
            is_steered: entry.message.is_some(),
            state: course.state(&work),
        };
        course.log(event).map(|()| course)
    }

    pub async fn run(&mut self) -> Result<Ending> {
        let running = self.ground.running;
        loop {
            self.heed_sync().await?;
            if let Some(reason) = self.tally.limit(&self.attempt.charter) {
                return Ok(Ending::Limit(reason));
            }
            self.pace.take_call(&running.session, &self.attempt.charter).await?;
            let (began, mut stint) = (Instant::now(), self.work().await?);
            self.ground.hold_still().await?;
            let (tokens, setback) =
                (self.pace.count_tokens(&running.session)?, running.gate.setbacks().borrow().clone());
            match setback.filter(|_| stint.failure.is_some()) {
                Some(Setback::OverBudget(reason)) => {
                    (stint.failure, stint.ending) = (None, Some(Ending::Limit(reason)))
                }
                Some(Setback::Limited(wait)) => {
                    self.ground.survey().await?;
                    self.pace.sit_out(&running.session, wait).await?;
                    continue;
                }
                None => self.pace.note_success(),
            }
            if self.judge(&stint, began, tokens).await? {
                running.session.screen().result(&stint.reply);
                return Ok(Ending::Done);
            }
            let (tally, charter) = (&self.tally, &self.attempt.charter);
            if let Some(ending) =
                stint.ending.or(tally.limit(charter).or(tally.trip(&charter.breaker)).map(Ending::Limit))
            {
                return Ok(ending);
            }
            if !charter.pause.is_zero() {
                tokio::time::sleep(charter.pause).await;
            }
        }
    }

    async fn work(&mut self) -> Result<Stint> {
        self.heed_sync().await?;
        let (running, number) = (self.ground.running, self.tally.done + 1);
        let is_fresh = !self.attempt.worker.remembers()
            || self.conversation_began.elapsed() >= self.attempt.charter.continuity;
        if is_fresh {
            self.conversation_began = Instant::now();
        }
        self.log(Event::Iteration { number, is_fresh })?;
        let (tasks, patience) = (self.tasks(), self.patience());
        let Attempt { charter, worker, .. } = &mut *self.attempt;
        let pointers = running.pointers.as_deref().filter(|_| !worker.is_built_in());
        let remarks: Vec<_> =
            pointers.map(str::to_owned).into_iter().chain(self.remarks.iter().cloned()).collect();
        let message = briefing::message(charter, &self.tally, &tasks, self.check.as_ref(), &remarks);
        running.gate.note_setback(None);
        let is_built_in = worker.is_built_in();
        let halt = async {
            tokio::select! {
                // Ours ends its turn by itself, and its subagents may meet what it does not.
                reason = pace::setback(&running.gate), if !is_built_in => reason,
                () = tokio::time::sleep(patience) => format!("it was stopped after {:.0} s", patience.as_secs_f64()),
            }
        };
        worker.work(running, message, is_fresh, charter, halt).await
    }

    /// Records the iteration, and returns whether the work is done.
    async fn judge(&mut self, stint: &Stint, began: Instant, tokens: u64) -> Result<bool> {
        self.remarks.clear();
        self.heed_sync().await?;
        let is_plan_whole = self.review_plan().await?;
        let (work, tasks) = (self.ground.survey().await?, self.tasks());
        let (state, open) = (self.state(&work), tasks.iter().filter(|task| !task.is_done).count());
        let session = &self.ground.running.session;
        let ended = Iteration {
            number: self.tally.done + 1,
            has_progress: !self.tally.seen.contains(&state),
            state,
            files: work.changes().count(),
            tasks: tasks.len(),
            open_tasks: open,
            plan: self.plan.clone().filter(|_| self.plan != self.tally.plan),
            reply: (!self.attempt.worker.is_built_in() || self.attempt.entry.order.is_single)
                .then(|| format!("{:.LOGGED_REPLY_CHARACTERS$}", stint.reply.trim())),
            failure: stint.failure.clone(),
            was_denied: stint.was_denied,
            tokens,
            total_cost: Lookup { home: session.home, store: session.store }.named(session.id())?.cost,
            milliseconds: began.elapsed().as_millis() as u64,
            ended: jiff::Timestamp::now(),
        };
        self.log(Event::IterationEnded(ended))?;
        let is_cut_short =
            stint.failure.is_some() || stint.is_done.map_or(stint.ending.is_some(), |is_done| !is_done);
        let is_signalled =
            stint.is_done.unwrap_or_else(|| signal::is_given(&stint.reply, &self.attempt.charter));
        if self.check.is_none() {
            if is_signalled && open > 0 {
                self.remarks.push("You gave the signal, but the plan has open tasks.".into());
            }
            return Ok(is_signalled && open == 0 && !is_cut_short);
        }
        // A check that passed from the start says nothing of what is still to do.
        let is_unfinished = open > 0 || is_cut_short;
        Ok(self.passes(work).await? && is_plan_whole && !(is_unfinished && self.passed_at_start().await?))
    }

    async fn passes(&mut self, work: Work) -> Result<bool> {
        let (Some(check), booking) = (&self.check, self.attempt.worker.booking()) else { return Ok(false) };
        let commits: Vec<_> = work.parts.iter().map(|(_, checkpoint)| &checkpoint.commits).collect();
        let state = format!("{} {commits:?}", workspace::fingerprint(work.changes()));
        if let Some((_, verdict)) = self.verdict.as_ref().filter(|(checked, _)| *checked == state) {
            return Ok(verdict.passed);
        }
        let staged = check.stage(&self.ground, Some(work), booking)?;
        if !staged.put_back.is_empty() {
            let files = some_of(&staged.put_back);
            self.ground.running.session.warn(format!(
                "the agent has changed protected files, which the check sees as they were: {files}. \
                If that is its task, start the loop with `--protect '!PATH'`"
            ))?;
            self.remarks.push(format!("The check does not see your changes to: {files}"));
        }
        let verdict = check.run(staged, &self.ground, booking, self.check_patience()).await?;
        let Verdict { passed, output } = self.verdict.insert((state, verdict)).1.clone();
        self.log(Event::Check { passed, output }).map(|()| passed)
    }

    async fn passed_at_start(&mut self) -> Result<bool> {
        if let (None, Some(check)) = (self.passed_at_start, &self.check) {
            let booking = self.attempt.worker.booking();
            let staged = check.stage(&self.ground, None, booking)?;
            let passed = check.run(staged, &self.ground, booking, self.check_patience()).await?.passed;
            if *self.passed_at_start.insert(passed) {
                self.ground.running.session.note(
                    "the check passed before any work too, so the plan must be finished as well".into(),
                )?;
            }
        }
        Ok(self.passed_at_start == Some(true))
    }

    async fn take_plan(&mut self, work: &Work) -> Result<()> {
        let (Some(file), sandbox) = (self.plan_file()?, &self.ground.running.sandbox) else { return Ok(()) };
        // No checkpoint holds a plan that git ignores.
        let is_ignored = self.plan_path().is_some_and(|path| work.parts[0].1.leaves_alone(&path));
        if let Some(text) = self.tally.plan.as_ref().filter(|_| is_ignored && self.ground.named.is_none()) {
            plan::write(sandbox, &file, text).await?;
        }
        let name = self.attempt.charter.plan.as_deref().unwrap_or_default();
        let text = plan::read(sandbox, &file).await?.map(String::from_utf8).transpose();
        let text = text.ok().with_context(|| format!("{name} is not UTF-8 text")).map_err(bad_usage)?;
        self.plan = text.or(self.tally.plan.clone());
        let hint =
            if self.ground.named.is_some() { "`steading sync` brings it there" } else { "check --plan" };
        ensure!(self.plan.is_some(), bad_usage(problem(format!("the sandbox has no {name}"), hint)));
        Ok(())
    }

    /// Returns whether it still had all its tasks.
    async fn review_plan(&mut self) -> Result<bool> {
        let (Some(file), running) = (self.plan_file()?, self.ground.running) else { return Ok(true) };
        let now = plan::read(&running.sandbox, &file)
            .await?
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let (before, charter) = (self.plan.take().unwrap_or_default(), &self.attempt.charter);
        let mended = now
            .as_ref()
            .map_or(Some(before.clone()), |now| plan::mended(&before, now, &charter.optional_sections));
        if let Some(text) = &mended {
            let name = charter.plan.as_deref().unwrap_or_default();
            let what =
                if now.is_some() { format!("open tasks from {name}") } else { format!("the plan, {name}") };
            running.session.warn(format!("the agent has removed {what}; that is undone"))?;
            self.remarks.push(format!("You removed {what}. That is undone."));
            plan::write(&running.sandbox, &file, text).await?;
        }
        let is_whole = mended.is_none();
        self.plan = mended.or(now);
        Ok(is_whole)
    }

    /// What a `sync` has brought is the user's word.
    async fn heed_sync(&mut self) -> Result<()> {
        let (running, synced) = (self.ground.running, self.ground.synced());
        if std::mem::replace(&mut self.synced, synced) == synced {
            return Ok(());
        }
        match self.attempt.entry.order.charter(&running.project) {
            Ok(charter) => self.attempt.charter = charter,
            Err(error) => running
                .session
                .warn(format!("the old settings stay in force: {:#}", crate::ending::unmarked(error)))?,
        }
        (self.verdict, self.passed_at_start) = (None, None);
        if let Some(file) = self.plan_file()?
            && let Some(bytes) = plan::read(&running.sandbox, &file).await?
        {
            self.plan = Some(String::from_utf8_lossy(&bytes).into_owned());
        }
        running.session.note("the loop goes on with the plan and the settings that were synced".into())
    }

    fn tasks(&self) -> Vec<plan::Task> {
        plan::tasks(self.plan.as_deref().unwrap_or_default(), &self.attempt.charter.optional_sections)
    }

    /// Notes in the plan and in Ralph's own folder are no progress. A tick is.
    fn state(&self, work: &Work) -> String {
        let (plan, is_note) =
            (self.plan_path(), |path: &RelativePath| path.as_path().iter().any(|part| part == ".ralph"));
        let changes =
            work.changes().filter(|change| Some(&change.path) != plan.as_ref() && !is_note(&change.path));
        format!(
            "{} {}",
            workspace::fingerprint(changes),
            self.tasks().iter().filter(|task| task.is_done).count()
        )
    }

    fn plan_file(&self) -> Result<Option<PathBuf>> {
        let directory = self.ground.running.setting()?.directory;
        Ok(self.attempt.charter.plan.as_ref().map(|plan| directory.join(plan)))
    }

    fn plan_path(&self) -> Option<RelativePath> {
        let project = &self.ground.running.project;
        let path: PathBuf =
            project.directory.join(self.attempt.charter.plan.as_ref()?).components().collect();
        RelativePath::new(path.strip_prefix(&project.root).ok()?.to_str()?).ok()
    }

    /// A real Ralph times its own iterations.
    fn patience(&self) -> Duration {
        let (charter, for_good) = (&self.attempt.charter, Duration::from_secs(u32::MAX.into()));
        let left = if charter.runtime.is_zero() {
            for_good
        } else {
            charter.runtime.saturating_sub(self.tally.worked)
        };
        match charter.timeout {
            _ if self.attempt.worker.is_real_ralph() => left,
            Duration::ZERO => left.min(self.check_patience()),
            timeout => left.min(timeout),
        }
    }

    fn check_patience(&self) -> Duration {
        let usual = Duration::from_mins(self.attempt.worker.booking().config.limits.minutes.get().into());
        Some(self.attempt.charter.timeout).filter(|timeout| !timeout.is_zero()).unwrap_or(usual)
    }

    fn log(&mut self, event: Event) -> Result<()> {
        self.tally.add(&event);
        self.ground.running.session.log(event).map(drop)
    }
}
