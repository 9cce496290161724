//! The supervisor's side of the calls. A visitor's streams are passed on to the guest as they are.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use broker::policy::Rule;
use diagnostic::{Report, problem};
use serde::Serialize;
use store::{Effect, Event, Grant, Scope};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{JoinSet, spawn_local};
use wire::frame::{self, Frame};
use wire::link::{Link, Side, Stream};
use wire::process::{Census, Exit, Id, Job};
use wire::{Open, limits};

use super::calls::{Call, Status, VERSION, Visit};
use super::supervisor::{Chore, Supervisor};
use crate::screen::text::Decoder;

const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// Of each job's output.
const LOGGED_BYTES: usize = 16 << 20;
const LOG_PERIOD: Duration = Duration::from_millis(100);
const TITLE_CHARACTERS: usize = 200;

/// What one visitor has started.
#[derive(Default)]
struct Started {
    programs: RefCell<HashSet<Id>>,
    has_job: Cell<bool>,
}

impl Supervisor {
    pub(super) async fn accept(self: Rc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => drop(spawn_local(self.clone().take_call(socket))),
                // Out of descriptors: the call waits in the backlog.
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    /// Logs the output of the jobs that are new: from their start, or else from now on.
    pub(super) async fn follow_jobs(self: &Rc<Self>, from_start: bool) -> Result<()> {
        for job in self.census().await?.jobs {
            if self.followed.borrow().len() < u16::MAX.into()
                && self.followed.borrow_mut().insert(job.id)
                && (from_start || job.exit.is_none())
            {
                spawn_local(self.clone().follow(job, from_start));
            }
        }
        Ok(())
    }

    async fn take_call(self: Rc<Self>, mut socket: UnixStream) -> Result<()> {
        let (release, link): (String, u32) = frame::receive(&mut socket).await?;
        let call: serde_json::Value = frame::receive(&mut socket).await?;
        if (release.as_str(), link) != VERSION {
            let other = problem(
                "another version of steading has started the sandbox",
                "`steading up NAME` restarts it",
            );
            return answer::<()>(&mut socket, Err(other)).await;
        }
        match serde_json::from_value(call)? {
            Call::Status => answer(&mut socket, self.status().await).await,
            Call::Capture(target) => answer(&mut socket, self.have_done(Chore::Capture(target)).await).await,
            Call::Publish(ports) => answer(&mut socket, Ok(self.publish(&ports).await)).await,
            Call::Use(visit) if self.is_brief && !visit.takes_brief => Ok(()),
            Call::Use(visit) => match self.begin_use().await {
                Ok(_use) => self.host(visit, socket).await,
                Err(error) => answer::<()>(&mut socket, Err(error)).await,
            },
        }
    }

    async fn census(&self) -> Result<Census> {
        let parked = self.parked.borrow().clone();
        let mut census = match parked {
            Some(census) => census,
            None => self.sandbox.ask(&Open::Census).await?,
        };
        census.jobs.truncate(limits::JOBS);
        census.jobs.iter_mut().for_each(|job| job.title = job.title.chars().take(TITLE_CHARACTERS).collect());
        Ok(census)
    }

    async fn status(&self) -> Result<Status> {
        if self.is_brief {
            bail!("it is not running");
        }
        let (census, ports) = (self.census().await?, self.ports.borrow().keys().copied().collect());
        Ok(Status { is_parked: self.parked.borrow().is_some(), census, ports })
    }

    async fn host(self: &Rc<Self>, visit: Visit, mut socket: UnixStream) -> Result<()> {
        let _loan = self.lend(visit.allow)?;
        answer(&mut socket, self.setting()).await?;
        let (link, mut incoming) = Link::connect(socket, Side::Guest).await?;
        let (started, mut streams) = (Rc::new(Started::default()), JoinSet::new());
        if visit.is_attended {
            streams.spawn_local(self.clone().pass_notices(link.clone()));
        }
        let mut command = visit.command;
        while let Some(stream) = incoming.next().await {
            while streams.try_join_next().is_some() {}
            streams.spawn_local(self.clone().pass(stream, started.clone(), command.take()));
        }
        // As when a terminal closes.
        for process in started.programs.take() {
            self.sandbox.open(&Open::Signal { process, signal: libc::SIGHUP }).await?;
        }
        streams.shutdown().await;
        self.gate.set_person_away(self.notices.receiver_count() == 0);
        if started.has_job.get() { self.follow_jobs(true).await } else { Ok(()) }
    }

    async fn pass(
        self: Rc<Self>,
        mut visitor: Stream,
        started: Rc<Started>,
        command: Option<Vec<String>>,
    ) -> Result<()> {
        let mut request: Open = frame::receive(&mut visitor).await?;
        if let Open::Exec(command) | Open::Detach(command) = &mut request {
            self.furnish(command).await?;
        }
        let program = if let Open::Exec(command) = &request { Some(command.id) } else { None };
        started.programs.borrow_mut().extend(program);
        started.has_job.update(|has_job| has_job || matches!(request, Open::Detach(_)));
        let mut guest = self.sandbox.open(&request).await?;
        if let Some(arguments) = command {
            // The guest starts it meanwhile.
            tokio::task::yield_now().await;
            self.session.log(Event::Command { arguments })?;
        }
        wire::link::splice(&mut visitor, &mut guest).await?;
        started.programs.borrow_mut().retain(|id| Some(*id) != program);
        Ok(())
    }

    async fn pass_notices(self: Rc<Self>, link: Link) -> Result<()> {
        let (mut notices, mut stream) = (self.notices.subscribe(), link.open().await?);
        self.gate.set_person_away(false);
        for open in
            self.session.store.questions()?.into_iter().filter(|open| open.session == self.session.id())
        {
            frame::send(&mut stream, &broker::Notice::Question(open)).await?;
        }
        loop {
            frame::send(&mut stream, &notices.recv().await?).await?;
        }
    }

    fn lend(self: &Rc<Self>, rules: Vec<Rule>) -> Result<Loan> {
        self.lent.borrow_mut().extend(rules.iter().cloned());
        let loan = Loan(self.clone(), rules);
        loan.1
            .iter()
            .try_for_each(|rule| self.session.store.grant(&loan.scope(), &allowing(rule)))
            .map(|()| loan)
    }

    async fn follow(self: Rc<Self>, Job { id, printed, .. }: Job, from_start: bool) -> Result<()> {
        let (pending, mut decoder) = (RefCell::new(Vec::new()), Decoder::default());
        let mut flush = || match decoder.decode(&pending.take()) {
            text if text.is_empty() => Ok(()),
            text => self.session.log(Event::Printed { job: id.0, text }).map(drop),
        };
        let hearing = async {
            let (mut from, mut logged) = (if from_start { 0 } else { printed }, 0);
            loop {
                let mut stream = self.sandbox.open(&Open::Watch { process: id, from: Some(from) }).await?;
                while logged <= LOGGED_BYTES || from == u64::MAX {
                    match frame::receive_frame::<Exit>(&mut stream).await? {
                        Some(Frame::Data(_, bytes)) if from != u64::MAX => {
                            logged += bytes.len();
                            pending.borrow_mut().extend(bytes);
                        }
                        Some(Frame::Message(exit)) => return Ok(exit),
                        _ => bail!("the link closed"),
                    }
                }
                pending.borrow_mut().extend(b"\n[The log keeps no more of this job's output.]\n");
                from = u64::MAX;
            }
        };
        // One event for each line would make a chatty job costly. A quiet one must cost nothing.
        let mut hearing = std::pin::pin!(hearing);
        let exit = loop {
            let due = async {
                std::future::poll_fn(|_| {
                    if pending.borrow().is_empty() { std::task::Poll::Pending } else { ().into() }
                })
                .await;
                tokio::time::sleep(LOG_PERIOD).await;
            };
            tokio::select! {
                biased;
                exit = &mut hearing => break exit?,
                () = due => flush()?,
            }
        };
        flush()?;
        self.session.note(format!("job {} ended with {}", id.0, exit.status()))
    }
}

/// Rules that hold for as long as this lives.
struct Loan(Rc<Supervisor>, Vec<Rule>);

impl Loan {
    fn scope(&self) -> Scope {
        Scope::Session(self.0.session.id().to_owned())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut lent = self.0.lent.borrow_mut();
        for rule in &self.1 {
            lent.iter().position(|other| other == rule).map(|place| lent.swap_remove(place));
            if !lent.contains(rule) {
                let _ = self.0.session.store.revoke(&self.scope(), &allowing(rule));
            }
        }
    }
}

fn allowing(rule: &Rule) -> Grant {
    Grant { effect: Effect::Allow, subject: rule.to_string() }
}

async fn answer<T: Serialize>(socket: &mut UnixStream, result: Result<T>) -> Result<()> {
    Ok(frame::send(socket, &result.map_err(|error| Report::of(&error))).await?)
}
