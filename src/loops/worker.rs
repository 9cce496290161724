//! Whoever does a loop's iterations: the built-in agent, a vendor's, or a real Ralph with a vendor's.

use std::cell::OnceCell;
use std::num::NonZeroU32;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, ensure};
use diagnostic::{Report, problem};
use sandbox::command_of;
use store::{Event, Store};
use wire::Open;
use wire::frame::Channel;
use wire::process::Exit;

use super::Order;
use super::charter::Charter;
use crate::booking::Booking;
use crate::cli::AgentFlags;
use crate::conversation::{LinkLost, TurnEnd};
use crate::ending::{Ending, bad_usage};
use crate::engagement::Engagement;
use crate::person::Person;
use crate::screen::text::Decoder;
use crate::session::Running;
use crate::signals::Signals;
use crate::vendor::{Hired, Lodging, Vendor};

pub const BUILT_IN: &str = "builtin";
/// For a program that has been asked to end.
const GRACE: Duration = Duration::from_secs(2);
const RALPH_LOG_BYTES: usize = 16 << 20;

pub enum Worker<'a> {
    BuiltIn(Box<Engagement<'a>>, Option<u32>),
    Outside(Box<Outsider<'a>>),
}

pub struct Outsider<'a> {
    booking: Booking<'a>,
    hired: Hired,
    lodging: Lodging,
    conversation: Option<String>,
    /// The command of the real Ralph that starts the agent.
    ralph: Option<Vec<String>>,
}

/// How an iteration's work ended.
#[derive(Default)]
pub struct Stint {
    pub reply: String,
    pub failure: Option<String>,
    pub was_denied: bool,
    /// A real Ralph's own word on whether it is done.
    pub is_done: Option<bool>,
    /// It ends the loop, unless the work is done.
    pub ending: Option<Ending>,
}

impl<'a> Worker<'a> {
    /// Settles the order's agent and model.
    pub fn new(mut booking: Booking<'a>, order: &mut Order, charter: &Charter) -> Result<Self> {
        let (home, is_real_ralph) = (booking.home, order.is_real_ralph || charter.machinery.is_some());
        let has_own_model = || booking.config.model(order.model.as_deref(), &home.settings).is_ok();
        let has_claude = || {
            Vendor::open(home, "claude").and_then(|claude| claude.hire(home, &booking.config, None)).is_ok()
        };
        let usual =
            || if is_real_ralph || !has_own_model() && has_claude() { "claude" } else { BUILT_IN }.to_owned();
        let name = order.agent.clone().or(charter.agent.clone()).unwrap_or_else(usual).to_lowercase();
        order.agent = Some(name.clone());
        if name == BUILT_IN {
            let hint = "name a vendor's agent, as in --agent claude";
            ensure!(!is_real_ralph, bad_usage(problem("a real Ralph cannot start the built-in agent", hint)));
            // The plan is the user's own, and nobody will be there.
            (booking.config.approval, booking.config.tools.ask) = (None, false);
            let flags = AgentFlags {
                model: order.model.clone(),
                max_steps: None,
                max_cost: None,
                max_minutes: Some(NonZeroU32::MAX),
            };
            let mut engagement = Engagement::of(booking, flags)?;
            (engagement.person, order.model) = (Person::Away, Some(engagement.mind.model.name().to_owned()));
            return Ok(Self::BuiltIn(Box::new(engagement), order.steps.map(NonZeroU32::get)));
        }
        let model = order.model.as_deref().or(charter.claude_model.as_deref().filter(|_| name == "claude"));
        let hired = Vendor::open(home, &name)?.hire(home, &booking.config, model)?;
        order.steps.iter().for_each(|most| hired.endpoint.limit_steps(most.get()));
        let ralph = is_real_ralph.then(|| ralph_command(order, charter, &name));
        // ralph-claude-code installs itself there, and only a wrapper on the PATH.
        let installed = home.account.home.join(".ralph");
        if order.is_real_ralph && booking.flags.within.is_none() && installed.join("ralph_loop.sh").exists() {
            let mount = installed.to_string_lossy().parse().map_err(anyhow::Error::msg)?;
            booking.flags.mounts.retain(|other| *other != mount);
            booking.flags.mounts.push(mount);
        }
        Ok(Self::Outside(Box::new(Outsider {
            booking,
            hired,
            lodging: Lodging::default(),
            conversation: None,
            ralph,
        })))
    }

    pub fn booking(&self) -> &Booking<'a> {
        match self {
            Self::BuiltIn(engagement, _) => &engagement.booking,
            Self::Outside(outsider) => &outsider.booking,
        }
    }

    pub fn booking_mut(&mut self) -> &mut Booking<'a> {
        match self {
            Self::BuiltIn(engagement, _) => &mut engagement.booking,
            Self::Outside(outsider) => &mut outsider.booking,
        }
    }

    pub fn is_built_in(&self) -> bool {
        matches!(self, Self::BuiltIn(..))
    }

    pub fn title(&self) -> String {
        match self {
            Self::BuiltIn(engagement, _) => engagement.mind.model.name().to_owned(),
            Self::Outside(outsider) => outsider.hired.title(),
        }
    }

    pub fn is_real_ralph(&self) -> bool {
        matches!(self, Self::Outside(outsider) if outsider.ralph.is_some())
    }

    /// Whether it has a conversation to go on with.
    pub fn remembers(&self) -> bool {
        match self {
            Self::BuiltIn(engagement, _) => engagement.mind.transcript.replies() > 0,
            Self::Outside(outsider) => outsider.conversation.is_some(),
        }
    }

    pub async fn start<'s>(
        &mut self,
        store: &'s OnceCell<Store>,
        task: &str,
    ) -> Result<Option<(Running<'s>, Signals)>>
    where
        'a: 's,
    {
        let title = self.title();
        self.booking_mut().start(store, Some(task), &title, false).await
    }

    pub async fn settle_in(&mut self, running: &Running<'_>) -> Result<()> {
        let outsider = match self {
            Self::BuiltIn(engagement, _) => {
                return engagement.remember(running.session.store, &running.session.summary);
            }
            Self::Outside(outsider) => outsider,
        };
        if let Some(words) = &outsider.ralph {
            let probe = ["/bin/sh", "-c", "command -v ralph"].map(str::to_owned).into();
            let which = if words.len() > 1 { "ralph-orchestrator" } else { "ralph-claude-code" };
            let missing = problem(
                "ralph is not in the sandbox",
                format!("this project needs {which}: put it on your PATH, or in the image"),
            );
            ensure!(running.sandbox.run(probe, |_, _| Ok(())).await? == Exit::Code(0), missing);
        }
        let (setting, extensions) = (running.setting()?, running.extensions(&outsider.booking.config).await?);
        outsider.lodging = Lodging::default();
        outsider.lodging.take_in(&outsider.hired, &running.sandbox, &running.gate, &setting, extensions).await
    }

    /// `halt` gives the reason for ending it early.
    pub async fn work(
        &mut self,
        running: &Running<'_>,
        message: String,
        is_fresh: bool,
        charter: &Charter,
        halt: impl Future<Output = String>,
    ) -> Result<Stint> {
        match self {
            Self::BuiltIn(engagement, steps_left) => {
                if is_fresh {
                    engagement.mind.transcript = Default::default();
                }
                take_turn(engagement, steps_left, running, message, halt).await
            }
            Self::Outside(outsider) => {
                outsider.conversation.take_if(|_| is_fresh);
                running
                    .session
                    .storage
                    .mark(running.session.log(Event::Message { text: message.clone(), steers: false })?)?;
                let period = outsider.booking.config.agent.checkpoint_period();
                tokio::select! {
                    biased;
                    stint = outsider.work(running, &message, charter, halt) => stint,
                    failed = running.attend_questions(&Person::Watching) => match failed? {},
                    never = running.keep_saving(period) => match never {},
                }
            }
        }
    }
}

async fn take_turn(
    engagement: &mut Engagement<'_>,
    steps_left: &mut Option<u32>,
    running: &Running<'_>,
    message: String,
    halt: impl Future<Output = String>,
) -> Result<Stint> {
    if let Some(left) = *steps_left {
        let Some(left) = NonZeroU32::new(left) else {
            return Ok(Stint {
                ending: Some(Ending::Limit("reached the limit of steps (--max-steps)".into())),
                ..Stint::default()
            });
        };
        engagement.limits.steps = left;
    }
    let ended = tokio::select! {
        biased;
        ended = engagement.take_turn(running, Some(message)) => ended.map_err(Ok),
        reason = halt => Err(Err(reason)),
    };
    steps_left.iter_mut().for_each(|left| *left = left.saturating_sub(engagement.mind.steps));
    let failed = |reason| Ok(Stint { failure: Some(reason), ..Stint::default() });
    match ended {
        Ok(TurnEnd::Done(reply)) => Ok(Stint { reply, ..Stint::default() }),
        Ok(TurnEnd::Stopped(ending)) => Ok(Stint { ending: Some(ending), ..Stint::default() }),
        Ok(TurnEnd::Restart(_)) => failed("it asked for more than the loop was granted".into()),
        Err(Ok(error)) if error.is::<LinkLost>() => Err(error),
        Err(Ok(error)) => failed(Report::of(&error).summary()),
        Err(Err(reason)) => failed(reason),
    }
}

impl Outsider<'_> {
    async fn work(
        &mut self,
        running: &Running<'_>,
        message: &str,
        charter: &Charter,
        halt: impl Future<Output = String>,
    ) -> Result<Stint> {
        if let Some(words) = &self.ralph {
            let (mut decoder, mut logged) = (Decoder::default(), 0);
            let hear = |_, bytes: &[u8]| {
                logged += bytes.len();
                let printed = Event::Printed { job: 0, text: decoder.decode(bytes) };
                if logged <= RALPH_LOG_BYTES { running.session.log(printed).map(drop) } else { Ok(()) }
            };
            let ended = self.run(running, words.clone(), "", hear, halt).await?;
            return Ok(ralph_s_stint(ended, words.len() > 1));
        }
        let (words, input) =
            self.hired.headless(message, self.conversation.as_deref(), charter.tools.as_deref());
        let mut listener = self.hired.listener();
        let hear = |channel, bytes: &[u8]| {
            listener
                .hear(channel, bytes)
                .into_iter()
                .try_for_each(|call| running.session.log(Event::ToolCall(call)).map(drop))
        };
        let ended = self.run(running, words, input, hear, halt).await?;
        let heard = listener.finish(*ended.as_ref().unwrap_or(&0));
        let failure = ended.err().or(heard.failure);
        // The conversation may be what made it fail.
        self.conversation = heard.conversation.filter(|_| failure.is_none());
        Ok(Stint { reply: heard.reply, failure, was_denied: heard.was_denied, ..Stint::default() })
    }

    /// Returns its status, or why it was halted.
    async fn run(
        &self,
        running: &Running<'_>,
        words: Vec<String>,
        input: &str,
        hear: impl FnMut(Channel, &[u8]) -> Result<()>,
        halt: impl Future<Output = String>,
    ) -> Result<Result<u8, String>> {
        let (mut command, mut input) = (command_of(words), input.as_bytes());
        command.directory = Some(running.setting()?.directory.into());
        self.lodging.furnish(&mut command);
        let (process, mut program) = (command.id, pin!(running.sandbox.run_fed(command, &mut input, hear)));
        let reason = tokio::select! {
            exit = &mut program => return Ok(Ok(exit?.status())),
            reason = halt => reason,
        };
        for signal in [libc::SIGTERM, libc::SIGKILL] {
            running.sandbox.open(&Open::Signal { process, signal }).await?;
            if tokio::time::timeout(GRACE, &mut program).await.is_ok() {
                break;
            }
        }
        Ok(Err(reason))
    }
}

fn ralph_command(order: &Order, charter: &Charter, agent: &str) -> Vec<String> {
    let mut words = vec!["ralph".to_owned()];
    if charter.machinery.is_some() || !charter.takes_status {
        words.extend(["run", "--autonomous", "--backend", agent].map(str::to_owned));
        words.extend(charter.machinery.iter().map(|file| format!("--config={file}")));
        words.extend(order.iterations.map(|most| format!("--max-iterations={most}")));
        words.extend(order.task.iter().map(|task| format!("--prompt={task}")));
    }
    words
}

fn ralph_s_stint(ended: Result<u8, String>, is_orchestrator: bool) -> Stint {
    let stopped = |ending| Stint { is_done: Some(false), ending: Some(ending), ..Stint::default() };
    match ended {
        Ok(0) => Stint {
            is_done: Some(true),
            ending: Some(Ending::Limit("ralph has ended, but the work is not done".into())),
            ..Stint::default()
        },
        Ok(2) if is_orchestrator => stopped(Ending::Limit("ralph has reached one of its limits".into())),
        // It asks to be started again.
        Ok(3) if is_orchestrator => Stint { is_done: Some(false), ..Stint::default() },
        Ok(status) => Stint {
            failure: Some(format!("ralph ended with {status}")),
            ..stopped(Ending::Failed(
                problem(format!("ralph ended with {status}"), "`steading log` has its output"),
                crate::ending::status::FAILED,
            ))
        },
        Err(reason) => Stint { failure: Some(reason), is_done: Some(false), ..Stint::default() },
    }
}
