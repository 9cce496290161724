//! A program that is about to start, in a session of its own.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::process::{Pid, Resource, Rlimit};
use vfork::{Words, in_child};
use wire::Confinement;

/// The C library's, for where there is no variable.
const USUAL_PATH: &str = "/bin:/usr/bin";

#[derive(Default)]
pub(crate) struct Program {
    /// Its name, and its arguments.
    pub(crate) words: Vec<OsString>,
    pub(crate) variables: BTreeMap<OsString, OsString>,
    pub(crate) directory: PathBuf,
    /// Each that is not given is `/dev/null`.
    pub(crate) input: Option<OwnedFd>,
    pub(crate) output: Option<OwnedFd>,
    pub(crate) errors: Option<OwnedFd>,
    /// Its input is to be its controlling terminal.
    pub(crate) has_terminal: bool,
}

impl Program {
    pub(crate) fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.variables.insert(name.into(), value.into());
    }

    pub(crate) fn move_to(&mut self, directory: &Path) {
        self.directory = directory.to_owned();
        self.set("PWD", directory);
    }

    pub(crate) fn start(&self, limits: Option<Confinement>) -> io::Result<Pid> {
        let (name, arguments) = self.words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let file = self.find(name).ok_or(io::ErrorKind::NotFound)?.into_os_string();
        match self.execute(&file, &self.words, limits) {
            // As a shell does with a script that names no interpreter.
            Err(error) if error.raw_os_error() == Some(libc::ENOEXEC) => {
                let words = [&["/bin/sh".into(), file], arguments].concat();
                self.execute(&words[0], &words, limits)
            }
            started => started,
        }
    }

    /// One that cannot be run is still better than none, for its error.
    fn find(&self, name: &OsStr) -> Option<PathBuf> {
        if name.as_bytes().contains(&b'/') {
            return Some(name.into());
        }
        let path = self.variables.get(OsStr::new("PATH")).map_or(USUAL_PATH.as_ref(), OsString::as_os_str);
        let places = std::env::split_paths(path).map(|folder| folder.join(name));
        let mut files = places.filter(|file| self.directory.join(file).is_file());
        let can_run = |file: &PathBuf| rustix::fs::access(self.directory.join(file), Access::EXEC_OK).is_ok();
        let first = files.next()?;
        Some(if can_run(&first) { first } else { files.find(can_run).unwrap_or(first) })
    }

    fn execute(&self, file: &OsStr, words: &[OsString], limits: Option<Confinement>) -> io::Result<Pid> {
        let (file, directory) =
            (CString::new(file.as_bytes())?, CString::new(self.directory.as_os_str().as_bytes())?);
        let variables = self.variables.iter().map(|(name, value)| [&**name, value].join("=".as_ref()));
        let (words, variables) = (Words::new(words)?, Words::new(variables)?);
        let nothing = || std::fs::File::options().read(true).write(true).open("/dev/null").map(OwnedFd::from);
        let stream = |given: &Option<OwnedFd>| given.as_ref().map_or_else(nothing, OwnedFd::try_clone);
        let (input, output, errors) = (&stream(&self.input)?, &stream(&self.output)?, &stream(&self.errors)?);
        let start = || {
            rustix::process::setsid()?;
            rustix::stdio::dup2_stdin(input)?;
            rustix::stdio::dup2_stdout(output)?;
            rustix::stdio::dup2_stderr(errors)?;
            if self.has_terminal {
                rustix::process::ioctl_tiocsctty(input)?;
            }
            rustix::process::chdir(&directory)?;
            // A signal that is ignored, as under `nohup` or by Rust itself, would stay ignored.
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGPIPE, libc::SIGTERM] {
                // SAFETY: restoring the default action installs no handler.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            limits.map_or(Ok(()), confine)?;
            Err(vfork::execute(&file, &words, &variables))
        };
        // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
        unsafe { in_child(0, &start) }
    }
}

fn confine(limits: Confinement) -> io::Result<()> {
    let capped = |resource, value: u64| {
        let maximum = rustix::process::getrlimit(resource).maximum;
        Rlimit { current: Some(maximum.map_or(value, |maximum| maximum.min(value))), maximum }
    };
    let processes = capped(Resource::Nproc, limits.processes);
    rustix::process::setrlimit(Resource::Nproc, Rlimit { maximum: processes.current, ..processes })?;
    // Soft, because sanitizers reserve terabytes that they never use. The watchdog is the hard limit.
    rustix::process::setrlimit(Resource::Data, capped(Resource::Data, limits.memory_bytes))?;
    // A crash would otherwise be handed to the host's core dump service.
    rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::Command;

    use rustix::process::WaitOptions;

    use super::*;

    fn run(folder: &Path, words: &[&str]) -> io::Result<String> {
        let (mut output, writer) = io::pipe()?;
        let mut program = Program { words: words.iter().map(Into::into).collect(), ..Program::default() };
        program.output = Some(writer.into());
        program.set("PATH", format!("first:second:{}", std::env::var("PATH").unwrap()));
        program.move_to(folder);
        let (pid, mut text) = (program.start(None)?, String::new());
        drop(program);
        output.read_to_string(&mut text)?;
        rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
        Ok(text)
    }

    #[test]
    fn it_is_found_and_started_as_a_shell_would() {
        let folder = tempfile::tempdir().unwrap();
        let script = r#"mkdir -p first/echo second; touch first/tool first/plain; echo 'echo "$0: $1"' > second/tool; chmod +x second/tool"#;
        assert!(Command::new("sh").args(["-ec", script]).current_dir(&folder).status().unwrap().success());
        let run = |words: &[&str]| run(folder.path(), words).map_err(|error| error.kind());

        assert_eq!(run(&["tool", "one word"]), Ok("second/tool: one word\n".into()));
        assert_eq!(run(&["echo", "past a folder"]), Ok("past a folder\n".into()));
        assert_eq!(run(&["sh", "-c", "kill -PIPE $$; echo ignored"]), Ok(String::new()));
        assert_eq!(run(&["plain"]), Err(io::ErrorKind::PermissionDenied));
        assert_eq!(run(&["echo", "a\0b"]), Err(io::ErrorKind::InvalidInput));
        for missing in ["", "absent", "./tool"] {
            assert_eq!(run(&[missing]), Err(io::ErrorKind::NotFound));
        }
    }
}
