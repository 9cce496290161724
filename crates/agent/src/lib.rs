//! The built-in agent. It runs inside the sandbox, and reaches the model and the person only
//! through a [`Host`].

mod habits;
mod prompt;
mod tools;

use std::io;

use futures_util::future::join_all;
use tokio::net::unix::pipe;
use wire::conversation::{Call, Preamble, Request, Response, Task, ToolResult};
use wire::process::Exit;

use crate::habits::Habits;
use crate::tools::Toolbox;

/// The other end of the conversation.
pub trait Host {
    fn tell(&mut self, request: Request) -> impl Future<Output = io::Result<()>>;
    fn hear(&mut self) -> impl Future<Output = io::Result<Response>>;
}

/// Starts a shell command in a session of its own, with no input.
pub type Shell = Box<dyn Fn(&str) -> io::Result<Job>>;

pub struct Job {
    /// Also the id of its process group.
    pub pid: rustix::process::Pid,
    /// Both of its output streams, in the order written.
    pub output: pipe::Receiver,
    pub exit: std::pin::Pin<Box<dyn Future<Output = Ending> + Send>>,
}

#[derive(Debug, Clone)]
pub struct Ending {
    pub exit: Exit,
    /// Set when one of the sandbox's limits killed something while the job ran.
    pub limit: Option<String>,
}

const CUT_OFF: &str =
    "Your reply hit the output limit and was cut off. Carry on from there, in smaller pieces.";
const CUT_OFF_CALL: &str =
    "Not run: your reply hit the output limit during this call. Do it in smaller pieces.";

const NUDGE: &str =
    "Nobody sees plain text. Call a tool: `respond` to answer, or `no_response` to end without an answer.";

struct Agent<'a, H> {
    task: &'a Task,
    host: &'a mut H,
    toolbox: Toolbox,
    habits: Habits,
    step: usize,
}

/// Works until the model ends the turn.
pub async fn run(task: Task, host: &mut impl Host, surroundings: Surroundings) -> io::Result<()> {
    let toolbox = Toolbox::new(&task, surroundings);
    let mut agent = Agent { task: &task, host, toolbox, habits: Habits::new(task.manner), step: 0 };
    agent.introduce().await?;
    let mut nudges = 0;
    loop {
        for update in agent.toolbox.pin_updates() {
            agent.host.tell(update).await?;
        }
        agent.host.tell(Request::Complete).await?;
        let Response::Calls { mut calls, cut_off } = agent.host.hear().await? else {
            return Err(out_of_turn());
        };
        nudges = if calls.is_empty() && !cut_off { nudges + 1 } else { 0 };
        if nudges > if task.manner.forced_tool_use { task.manner.nudges } else { 0 } {
            return agent.host.tell(Request::Done(None)).await;
        }
        // The last call of a cut-off reply may be incomplete even where it happens to parse.
        let unfinished = if cut_off { calls.pop() } else { None };
        agent.act(&calls).await?;
        if let Some(call) = unfinished {
            agent.announce(&call).await?;
            agent.host.tell(Request::Finished(call.result(Err(CUT_OFF_CALL)))).await?;
        } else if calls.is_empty() {
            agent.host.tell(Request::Say(if cut_off { CUT_OFF } else { NUDGE }.into())).await?;
        }
        if let Some(response) = agent.toolbox.response.take() {
            return agent.host.tell(Request::Done(Some(response))).await;
        }
    }
}

/// What the guest lends the tools.
pub struct Surroundings {
    pub shell: Shell,
    pub folders: Folders,
    pub proxy: std::net::SocketAddr,
    /// Each secret's variable and placeholder, longer names first.
    pub placeholders: Vec<(String, String)>,
}

/// Where the tools work.
pub struct Folders {
    /// Relative paths start here.
    pub working: std::path::PathBuf,
    pub home: std::path::PathBuf,
    /// Takes the output that is too long to show.
    pub scratch: std::path::PathBuf,
}

impl<H: Host> Agent<'_, H> {
    async fn introduce(&mut self) -> io::Result<()> {
        let (system, must_call) = (prompt::system(self.task), self.task.manner.forced_tool_use);
        self.host.tell(Request::Begin(Preamble { system, tools: self.toolbox.specs(), must_call })).await
    }

    /// Runs one reply's calls in order, but neighbours that cannot interfere at the same time.
    async fn act(&mut self, calls: &[Call]) -> io::Result<()> {
        self.step += 1;
        for batch in calls.chunk_by(|a, b| tools::can_overlap(a) && tools::can_overlap(b)) {
            let mut refused = Vec::new();
            for call in batch {
                refused.extend(self.announce(call).await?);
            }
            let allowed = batch.iter().filter(|call| refused.iter().all(|result| result.call_id != call.id));
            let (served, own): (Vec<_>, Vec<_>) = allowed.partition(|call| self.toolbox.is_served(call));
            let running = join_all(own.iter().map(|call| self.toolbox.run(call)));
            let (served, own) = tokio::join!(serve(&served, self.host), running);
            let mut results = [served?, own, refused].concat();
            for call in batch {
                let place =
                    results.iter().position(|result| result.call_id == call.id).ok_or_else(out_of_turn)?;
                self.report(call, results.swap_remove(place)).await?;
            }
        }
        Ok(())
    }

    /// Returns its refusal, if a hook has one.
    async fn announce(&mut self, call: &Call) -> io::Result<Vec<ToolResult>> {
        self.host.tell(Request::Started(call.id.clone())).await?;
        if self.task.has_hooks { served(self.host).await } else { Ok(Vec::new()) }
    }

    async fn report(&mut self, call: &Call, mut result: ToolResult) -> io::Result<()> {
        if self.habits.observe(self.step, call, &mut result) && self.toolbox.withdraw(&call.name) {
            result.text += &format!(
                "\n[`{}` keeps failing, so it is withdrawn for the rest of this turn. Go on without it.]",
                call.name
            );
            self.introduce().await?;
        }
        self.host.tell(Request::Finished(result)).await
    }
}

async fn serve(calls: &[&Call], host: &mut impl Host) -> io::Result<Vec<ToolResult>> {
    if calls.is_empty() {
        return Ok(Vec::new());
    }
    host.tell(Request::Serve(calls.iter().map(|call| call.id.clone()).collect())).await?;
    served(host).await
}

async fn served(host: &mut impl Host) -> io::Result<Vec<ToolResult>> {
    match host.hear().await? {
        Response::Served(results) => Ok(results),
        Response::Calls { .. } => Err(out_of_turn()),
    }
}

fn out_of_turn() -> io::Error {
    io::Error::other("the host answered another request")
}
