//! Running git on the host: only ever on the user's own metadata, or on our own.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, Output, Stdio};

use anyhow::{Context, Result, bail};
use diagnostic::problem;
use wire::checkpoint::ObjectId;

/// These would point git at another repository, as they do inside a hook.
const REDIRECTIONS: &[&str] = &[
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_NAMESPACE",
];

#[derive(Clone)]
pub(crate) struct Git {
    folder: PathBuf,
    variables: Vec<(String, PathBuf)>,
}

pub(crate) struct Running {
    name: String,
    child: Child,
}

impl Git {
    /// The repository whose work tree is `folder`.
    pub(crate) fn at(folder: &Path) -> Self {
        // Otherwise a broken `.git` would make git settle for an enclosing repository.
        let ceiling = folder.parent().unwrap_or(folder).to_owned();
        Self { folder: folder.to_owned(), variables: vec![("GIT_CEILING_DIRECTORIES".into(), ceiling)] }
    }

    /// A scratch repository that none of the user's settings reach.
    pub(crate) fn scratch(folder: &Path) -> Result<Self> {
        let git = Self::at(folder)
            .with("GIT_DIR", folder)
            .with("GIT_CONFIG_GLOBAL", "/dev/null")
            .with("GIT_CONFIG_NOSYSTEM", "1")
            .with("XDG_CONFIG_HOME", folder);
        fs_err::create_dir(folder.join("objects"))?;
        fs_err::create_dir(folder.join("refs"))?;
        fs_err::write(folder.join("HEAD"), "ref: refs/heads/main\n")?;
        fs_err::write(folder.join("config"), "[core]\nbare = true\n[pack]\ncompression = 0\n")?;
        Ok(git)
    }

    pub(crate) fn with(mut self, variable: &str, value: impl AsRef<Path>) -> Self {
        self.variables.push((variable.to_owned(), value.as_ref().to_owned()));
        self
    }

    /// While it writes the index, git may run a filter to see whether a recent file has changed. The
    /// agent's attributes could choose that filter, and its script could be one of the agent's files.
    pub(crate) fn without_filters(mut self) -> Result<Self> {
        let keys = self
            .start(&["config", "-z", "--name-only", "--get-regexp", r"^filter\."])?
            .answer()?
            .unwrap_or_default();
        for (n, key) in items(&keys).enumerate() {
            self = self
                .with(&format!("GIT_CONFIG_KEY_{n}"), OsStr::from_bytes(key))
                .with(&format!("GIT_CONFIG_VALUE_{n}"), "");
        }
        Ok(self.with("GIT_CONFIG_COUNT", items(&keys).count().to_string()))
    }

    pub(crate) fn start(&self, arguments: &[impl AsRef<OsStr>]) -> Result<Running> {
        let mut command = Command::new("git");
        // Hooks and monitors often live in the work tree, where an agent's files land.
        command.args(["-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false"]).args(arguments);
        for variable in REDIRECTIONS {
            command.env_remove(variable);
        }
        command.envs(self.variables.iter().map(|(name, value)| (name, value)));
        command.current_dir(&self.folder).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let name =
            arguments.first().map(|name| name.as_ref().to_string_lossy().into_owned()).unwrap_or_default();
        match command.spawn() {
            Ok(child) => Ok(Running { name, child }),
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.folder.is_dir() => {
                Err(problem("git is not installed", sandbox::install_hint("git")))
            }
            Err(error) => {
                Err(error).with_context(|| format!("could not run git in {}", self.folder.display()))
            }
        }
    }

    pub(crate) fn output(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        self.start(arguments)?.output()
    }

    /// One line, or `None` where git says that there is no such thing.
    pub(crate) fn line(&self, arguments: &[&str]) -> Result<Option<String>> {
        Ok(self
            .start(arguments)?
            .answer()?
            .map(|line| String::from_utf8_lossy(line.trim_ascii()).into_owned()))
    }

    pub(crate) fn resolve(&self, revision: &str) -> Result<Option<ObjectId>> {
        Ok(self.line(&["rev-parse", "--quiet", "--verify", revision])?.map(ObjectId::try_from).transpose()?)
    }

    /// For the commands that store something and print its id.
    pub(crate) fn store(&self, arguments: &[&str], input: &[u8]) -> Result<ObjectId> {
        let id = self.feed(arguments, |stdin| Ok(stdin.write_all(input)?))?;
        Ok(String::from_utf8_lossy(id.trim_ascii()).into_owned().try_into()?)
    }

    pub(crate) fn feed(
        &self,
        arguments: &[&str],
        write: impl FnOnce(&mut ChildStdin) -> Result<()> + Send,
    ) -> Result<Vec<u8>> {
        let mut running = self.start(arguments)?;
        let mut stdin = running.child.stdin.take().context("git has no input")?;
        let mut written = Ok(());
        let output = std::thread::scope(|scope| {
            let written = &mut written;
            scope.spawn(move || *written = write(&mut stdin));
            running.output()
        });
        // A broken pipe only means that git gave up, and git says why.
        let is_broken_pipe = |error: &anyhow::Error| {
            error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        };
        match written {
            Err(error) if !is_broken_pipe(&error) => Err(error),
            _ => output,
        }
    }
}

impl Running {
    /// Git's way of saying "no" is a silent exit with 1.
    pub(crate) fn answer(self) -> Result<Option<Vec<u8>>> {
        let Output { status, stdout, stderr } = self.child.wait_with_output()?;
        match status.code() {
            Some(0) => Ok(Some(stdout)),
            Some(1) if stderr.is_empty() => Ok(None),
            _ => bail!("git {} failed: {}", self.name, String::from_utf8_lossy(stderr.trim_ascii())),
        }
    }

    pub(crate) fn output(self) -> Result<Vec<u8>> {
        let name = self.name.clone();
        self.answer()?.with_context(|| format!("git {name} failed"))
    }

    pub(crate) fn exit_code_and_output(self) -> Result<(Option<i32>, Vec<u8>)> {
        let output = self.child.wait_with_output()?;
        Ok((output.status.code(), output.stdout))
    }
}

/// The items of a listing made with `-z`.
pub(crate) fn items(listing: &[u8]) -> impl Iterator<Item = &[u8]> {
    listing.split(|&b| b == 0).filter(|item| !item.is_empty())
}
