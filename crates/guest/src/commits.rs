//! What git knows that the files do not: new commits, and ignored files that were added by force.
//! Git runs here, so whatever its metadata was made to do stays in the sandbox.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use wire::checkpoint::{Found, ObjectId, Refs, Repository};
use wire::frame;
use wire::link::Stream;
use wire::path::RelativePath;
use wire::process::Exit;

use crate::processes::{Processes, input_pipe, output_pipe};
use crate::survey::send_content;

pub(crate) struct Git<'a> {
    pub(crate) folder: PathBuf,
    pub(crate) start: &'a Repository,
    pub(crate) processes: &'a Processes,
}

impl Git<'_> {
    pub(crate) fn was_used(&self) -> bool {
        worktree::fingerprint(&self.git_dir()) != self.start.fingerprint
            && self.git_dir().join("HEAD").exists()
    }

    pub(crate) async fn tracked(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Result<Vec<RelativePath>> {
        let listing = self.output(&["ls-files", "-z"], "").await?;
        let folder =
            self.start.folder.as_ref().map_or(Vec::new(), |folder| [folder.as_bytes(), b"/"].concat());
        let paths = listing.split(|&b| b == 0).map(|name| [&folder, name].concat());
        Ok(paths.filter(|path| is_wanted(path)).flat_map(RelativePath::new).collect())
    }

    /// Sends the refs that moved, if any did, and the objects that the host lacks.
    pub(crate) async fn send_commits(&self, repository: usize, stream: &mut Stream) -> Result<()> {
        let branch = self.output(&["symbolic-ref", "--quiet", "HEAD"], "").await?;
        let branch = String::from_utf8_lossy(branch.trim_ascii()).into_owned();
        let listing = self.output(&["show-ref", "--head"], "").await?;
        let mut refs = Refs::parse(&listing, Some(branch).filter(|branch| !branch.is_empty()));
        let before = &self.start.refs;
        refs.tips.retain(|name, tip| {
            let is_work =
                name.starts_with("refs/heads/") || name.starts_with("refs/tags/") || name == "refs/stash";
            is_work && before.tips.get(name) != Some(tip)
        });
        if refs.tips.is_empty() && (refs.head == before.head || refs.head.is_none()) {
            return Ok(());
        }

        let ids = |refs: &Refs| refs.tips.values().chain(&refs.head).cloned().collect::<BTreeSet<ObjectId>>();
        let new = ids(&refs).into_iter().map(|id| format!("{id}\n"));
        let range: String = new.chain(ids(before).iter().map(|id| format!("^{id}\n"))).collect();
        let log = self
            .output(&["log", "--stdin", "--max-count=100", "--format=%h %<(100,trunc)%s"], &range)
            .await?;
        let subjects = String::from_utf8_lossy(&log).lines().map(|line| line.trim_end().to_owned()).collect();
        frame::send(stream, &Found::Commits { repository, refs, subjects }).await?;
        let send = async |pack| send_content(pack, stream).await;
        self.run(&["pack-objects", "--quiet", "--revs", "--stdout"], &range, send).await
    }

    fn git_dir(&self) -> PathBuf {
        let dot_git = self.folder.join(".git");
        let pointer = std::fs::read_to_string(&dot_git).unwrap_or_default();
        pointer.strip_prefix("gitdir: ").map_or(dot_git, |target| self.folder.join(target.trim_end()))
    }

    async fn output(&self, arguments: &[&str], input: &str) -> Result<Vec<u8>> {
        self.run(arguments, input, read_all).await
    }

    async fn run<T>(
        &self,
        arguments: &[&str],
        input: &str,
        consume: impl AsyncFnOnce(pipe::Receiver) -> Result<T>,
    ) -> Result<T> {
        let (stdin, mut feed) = input_pipe()?;
        let ((output, stdout), (errors, stderr)) = (output_pipe()?, output_pipe()?);
        let git = ["git", "--git-dir=.git", "--no-replace-objects", "-c", "core.fsmonitor=false"];
        let mut program = self.processes.program(git.iter().chain(arguments));
        program.directory.clone_from(&self.folder);
        (program.input, program.output, program.errors) = (Some(stdin), Some(stdout), Some(stderr));
        let child = self.processes.spawn(program).context("could not run git")?;
        let write = async move { feed.write_all(input.as_bytes()).await };
        let (_, output, errors, ending) =
            tokio::join!(write, consume(output), read_all(errors), child.wait());
        // The queries used here exit with 1, silently, when the answer is "none".
        let errors = errors?;
        let succeeded = ending.exit == Exit::Code(0) || ending.exit == Exit::Code(1) && errors.is_empty();
        ensure!(succeeded, "git {} failed: {}", arguments[0], String::from_utf8_lossy(errors.trim_ascii()));
        output
    }
}

async fn read_all(mut source: impl AsyncRead + Unpin) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.read_to_end(&mut bytes).await?;
    Ok(bytes)
}
