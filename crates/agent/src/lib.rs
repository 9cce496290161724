//! The built-in agent. It runs inside the sandbox, and reaches the model and the person only
//! through a [`Host`].

mod prompt;
mod tools;

use std::io;

use futures_util::future::join_all;
use tokio::net::unix::pipe;
use wire::conversation::{Call, Preamble, Request, Response, Task, ToolResult};
use wire::process::Exit;

use crate::tools::{Action, Output, Toolbox};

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

/// Works on `task` until the model replies without calling a tool.
pub async fn run(task: Task, host: &mut impl Host, surroundings: Surroundings) -> io::Result<()> {
    let mut toolbox = Toolbox::new(&task, surroundings);
    host.tell(Request::Begin(Preamble { system: prompt::system(&task), tools: toolbox.specs() })).await?;
    host.tell(Request::Say(task.text)).await?;
    loop {
        host.tell(Request::Complete).await?;
        let Response::Calls { mut calls, cut_off } = host.hear().await? else { return Err(out_of_turn()) };
        if calls.is_empty() && !cut_off {
            return host.tell(Request::Done).await;
        }
        // The last call of a cut-off reply may be incomplete even where it happens to parse.
        let unfinished = cut_off.then(|| calls.pop());
        act(&calls, &mut toolbox, host).await?;
        match unfinished {
            Some(Some(call)) => {
                host.tell(Request::Started(call.id.clone())).await?;
                host.tell(finished(&call, Err(anyhow::anyhow!(CUT_OFF_CALL)))).await?;
            }
            Some(None) => host.tell(Request::Say(CUT_OFF.into())).await?,
            None => {}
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

/// Runs one reply's calls in order, but neighbouring reads at the same time.
async fn act(calls: &[Call], toolbox: &mut Toolbox, host: &mut impl Host) -> io::Result<()> {
    for batch in calls.chunk_by(|a, b| tools::only_reads(a) && tools::only_reads(b)) {
        for call in batch {
            host.tell(Request::Started(call.id.clone())).await?;
        }
        let actions = join_all(batch.iter().map(|call| toolbox.run(call))).await;
        for (call, action) in batch.iter().zip(actions) {
            let output = match action {
                Ok(Action::Done(output)) => Ok(output),
                Ok(Action::Ask(question)) => Ok(ask(question, host).await?),
                Err(error) => Err(error),
            };
            host.tell(finished(call, toolbox.note_repeats(call, output))).await?;
        }
    }
    Ok(())
}

async fn ask(question: String, host: &mut impl Host) -> io::Result<Output> {
    host.tell(Request::Ask(question)).await?;
    match host.hear().await? {
        Response::Answer(answer) => Ok(answer.into()),
        Response::Calls { .. } => Err(out_of_turn()),
    }
}

fn finished(call: &Call, output: anyhow::Result<Output>) -> Request {
    let failed = output.is_err();
    let Output { text, image } = output.unwrap_or_else(|error| format!("Error: {error:#}").into());
    Request::Finished(ToolResult { call_id: call.id.clone(), text, image, failed })
}

fn out_of_turn() -> io::Error {
    io::Error::other("the host answered another request")
}
