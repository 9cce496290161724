//! Runs the built-in agent on a stream of the link.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use agent::{Folders, Host, Job, Surroundings};
use tokio::io::WriteHalf;
use tokio::sync::mpsc;
use wire::conversation::{Request, Response, Task};
use wire::frame;
use wire::link::Stream;

use crate::processes::{Processes, output_pipe};

struct LinkedHost {
    requests: WriteHalf<Stream>,
    responses: mpsc::Receiver<Response>,
    processes: Rc<Processes>,
}

impl Host for LinkedHost {
    async fn tell(&mut self, request: Request) -> io::Result<()> {
        self.processes.flush().await;
        frame::send(&mut self.requests, &request).await
    }

    async fn hear(&mut self) -> io::Result<Response> {
        self.responses.recv().await.ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

/// One turn. The host interrupts it by closing the stream.
pub(crate) async fn run(
    task: Task,
    stream: Stream,
    processes: Rc<Processes>,
    proxy: SocketAddr,
) -> io::Result<()> {
    let folder = |variable, default: &str| processes.variable(variable).map_or(default.into(), PathBuf::from);
    let folders = Folders {
        working: task.place.directory.clone().into(),
        home: folder("HOME", "/"),
        scratch: folder("TMPDIR", "/tmp").join("steading"),
    };
    let placeholder =
        |(name, _): &(String, _)| Some((name.clone(), processes.variable(name)?.into_string().ok()?));
    let mut placeholders: Vec<_> = task.place.secrets.iter().filter_map(placeholder).collect();
    placeholders.sort_by_key(|(name, _)| std::cmp::Reverse(name.len()));
    let shell = find_shell(&processes);
    let ((mut from_host, requests), (heard, responses)) = (tokio::io::split(stream), mpsc::channel(1));
    let (mut host, directory) =
        (LinkedHost { requests, responses, processes: processes.clone() }, folders.working.clone());
    let shell = Box::new(move |script: &str| start_job(&processes, &shell, script, &directory));
    let listening = async {
        while let Ok(response) = frame::receive(&mut from_host).await
            && heard.send(response).await.is_ok()
        {}
    };
    tokio::select! {
        biased;
        () = listening => Ok(()),
        done = agent::run(task, &mut host, Surroundings { shell, folders, proxy, placeholders }) => done,
    }
}

fn find_shell(processes: &Processes) -> PathBuf {
    let path = processes.variable("PATH").unwrap_or_default();
    let mut candidates =
        std::env::split_paths(&path).filter(|folder| folder.is_absolute()).map(|folder| folder.join("bash"));
    candidates.find(|bash| bash.is_file()).unwrap_or_else(|| "/bin/sh".into())
}

fn start_job(processes: &Processes, shell: &Path, script: &str, directory: &Path) -> io::Result<Job> {
    let (output, writer) = output_pipe()?;
    let mut program = processes.program([shell.as_os_str(), "-c".as_ref(), "--".as_ref(), script.as_ref()]);
    program.move_to(directory);
    (program.output, program.errors) = (Some(writer.try_clone()?), Some(writer));
    // Nobody can answer an editor or a pager, and colours only cost tokens.
    for (name, value) in [("TERM", "dumb"), ("NO_COLOR", "1"), ("PAGER", "cat"), ("GIT_EDITOR", "true")] {
        program.set(name, value);
    }
    let child = processes.spawn(program)?;
    Ok(Job { pid: child.pid, output, exit: Box::pin(child.wait()) })
}
