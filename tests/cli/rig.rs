//! A scratch user: a home, a project and a steading folder of their own.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde_json::Value;
use tempfile::TempDir;
use testkit::{Answer, Server};

pub const KEY: &str = "sk-test-3f9a1c77e2b04d58";
pub const APIS: [&str; 4] = ["openai", "openai-responses", "anthropic", "gemini"];

pub struct Rig {
    folder: TempDir,
    pub project: PathBuf,
    pub home: PathBuf,
    pub data: PathBuf,
    pub variables: Vec<(String, String)>,
    /// Added to the commands that make a sandbox.
    pub flags: Vec<String>,
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Rig {
    /// An empty folder without git.
    pub fn plain() -> Self {
        let folder = TempDir::with_prefix("steading-test-").unwrap();
        let [project, home, data] =
            ["project", "home", "data"].map(|name| folder.path().canonicalize().unwrap().join(name));
        let mut rig = Self { folder, project, home, data, variables: Vec::new(), flags: Vec::new() };
        write(
            &rig.home.join(".gitconfig"),
            "[user]\nname = Tester\nemail = tester@example.test\n[init]\ndefaultBranch = main\n",
        );
        std::fs::create_dir(&rig.project).unwrap();
        // The real home's tools would not work in the scratch one.
        let real_home = std::env::home_dir().unwrap_or_else(|| "/nonexistent".into());
        let path = std::env::split_paths(&std::env::var_os("PATH").unwrap())
            .filter(|folder| !folder.starts_with(&real_home))
            .collect::<Vec<_>>();
        rig.set("PATH", std::env::join_paths(path).unwrap());
        rig.set("HOME", rig.home.clone());
        rig.set("STEADING_HOME", rig.data.clone());
        // Whatever steading would download for itself, it must not get from a real server.
        write(
            &rig.outside("apt.conf"),
            "Dir::Etc::SourceList \"/dev/null\"; Dir::Etc::SourceParts \"/dev/null\";",
        );
        rig.set("APT_CONFIG", rig.outside("apt.conf"));
        rig
    }

    /// A repository with one commit.
    pub fn new() -> Self {
        let rig = Self::plain();
        rig.sh(r"git init -q; mkdir src; seq 20 > src/numbers; echo hello > README; printf 'node_modules/\n*.log\n' > .gitignore");
        rig.sh("git add .; git commit -qm first");
        rig
    }

    /// Runs `exec` and `run` on this back end. A VM gets the kernel and images that `scripts/test-vm` made.
    pub fn on(mut self, backend: &str) -> Self {
        if backend == "kubernetes" {
            self.set(
                "KUBECONFIG",
                std::env::var_os("KUBECONFIG").expect("scripts/test-cluster runs this test"),
            );
            return self.with_flags(&["--sandbox", backend, "--image", "steading-test:1"]);
        }
        if !matches!(backend, "qemu" | "firecracker") {
            return self.with_flags(&["--sandbox", backend]);
        }
        let assets =
            PathBuf::from(std::env::var_os("STEADING_VM_ASSETS").expect("scripts/test-vm runs this test"));
        std::fs::create_dir_all(&self.data).unwrap();
        for shared in ["images", "vm"] {
            std::os::unix::fs::symlink(assets.join(shared), self.data.join(shared)).unwrap();
        }
        self.with_flags(&["--sandbox", backend, "--image", "clients"])
    }

    pub fn is_in_cluster(&self) -> bool {
        self.flags.contains(&"kubernetes".into())
    }

    /// The processes that have something of this rig's mounted, or are about to: those of its sandboxes and VMMs.
    pub fn confined_processes(&self) -> Vec<PathBuf> {
        let name = self.folder.path().file_name().unwrap().to_str().unwrap();
        crate::processes::all()
            .filter(|process| {
                let read = |file| std::fs::read_to_string(process.join(file)).unwrap_or_default();
                read("mountinfo").contains(name)
                    || read("comm") == "bwrap\n" && read("cmdline").contains(name)
            })
            .collect()
    }

    pub fn with_flags(mut self, flags: &[&str]) -> Self {
        self.flags = flags.iter().map(|&flag| flag.to_owned()).collect();
        self
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<Path>) {
        self.variables.retain(|(known, _)| known != name);
        self.variables.push((name.into(), value.as_ref().to_str().unwrap().into()));
    }

    pub fn prepend_path(&mut self, folder: &Path) {
        let path = self.variables.iter().find(|(name, _)| name == "PATH").unwrap().1.clone();
        self.set("PATH", format!("{}:{path}", folder.display()));
    }

    /// Puts a script on the PATH, before the real program of that name.
    pub fn fake_program(&mut self, name: &str, script: &str) {
        // Written by another process: a descriptor of ours could leak into a fork, and make the file busy.
        let folder = self.outside("fakes");
        let mut writer = self.program("sh");
        writer.args(["-c", "mkdir -p \"$0\" && printf '#!/usr/bin/env bash\\n%s\\n' \"$2\" > \"$0/$1\" && chmod +x \"$0/$1\""]);
        Ran::of(writer.arg(&folder).args([name, script])).succeeded();
        self.prepend_path(&folder);
    }

    /// A path beside the project and the home.
    pub fn outside(&self, name: &str) -> PathBuf {
        self.project.with_file_name(name)
    }

    pub fn config(&self, text: &str) {
        write(&self.data.join("config.toml"), text);
    }

    pub fn config_text(&self) -> String {
        std::fs::read_to_string(self.data.join("config.toml")).unwrap()
    }

    /// Adds a line to the config, just before `place`.
    pub fn configure(&self, line: &str, place: &str) {
        self.config(&self.config_text().replacen(place, &format!("{line}\n{place}"), 1));
    }

    /// Sets up a scripted model. `more` goes on in the provider's table.
    pub fn model(&mut self, api: &str, more: &str, answers: Vec<Answer>) -> Server {
        self.served_by(Server::script(answers).unwrap(), api, more)
    }

    pub fn served_by(&mut self, server: Server, api: &str, more: &str) -> Server {
        self.set("TEST_KEY", KEY);
        let key = if more.contains("api_key") { "" } else { "api_key = { env = 'TEST_KEY' }" };
        let price = "[models.'test/coder']\nprice = { input = 3.0, output = 15 }";
        self.config(&format!("model = 'test/coder'\n{price}\n[providers.test]\napi = '{api}'\nbase_url = '{}/v1'\n{key}\n{more}\n", server.url));
        server
    }

    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().envs(self.variables.iter().cloned()).current_dir(&self.project);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(executable());
        command.arg(arguments[0]);
        if matches!(arguments[0], "run" | "exec" | "chat" | "up" | "loop") && !arguments.contains(&"--in") {
            command.args(&self.flags);
        }
        command.args(&arguments[1..]);
        command
    }

    pub fn steading(&self, arguments: &[&str]) -> Ran {
        Ran::of(&mut self.command(arguments))
    }

    pub fn script(&self, script: &str) -> Command {
        self.command(&["exec", "--", "bash", "-ec", script])
    }

    /// Runs a script in a sandbox. It must succeed.
    #[track_caller]
    pub fn inside(&self, script: &str) -> Ran {
        Ran::of(&mut self.script(script)).succeeded()
    }

    /// Runs a script on the host, in the project. It must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        Ran::of(self.program("bash").args(["-ec", script]).env("STEADING", executable())).succeeded().stdout
    }

    #[track_caller]
    pub fn apply(&self) -> Ran {
        self.steading(&["apply"]).succeeded()
    }

    /// The latest session's events.
    pub fn events(&self) -> Vec<Value> {
        self.steading(&["log", "--json"]).succeeded().lines()
    }

    /// The texts of the latest session's tool results.
    pub fn results(&self) -> Vec<String> {
        let results = self.events().into_iter().filter(|event| event["type"] == "tool_result");
        results.map(|event| event["text"].as_str().unwrap().to_owned()).collect()
    }

    /// Every name, kind, permission and content in the project, and all that git knows.
    pub fn snapshot(&self) -> String {
        self.sh(r"find . -name .git -prune -o -printf '%p %y %m %l\n' -type f -exec cksum {} \; | sort
                  if [ -e .git ]; then git show-ref --head || true; git ls-files --stage; fi")
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // A named sandbox would outlive the test.
        for name in self
            .data
            .join("sandboxes")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.path().is_symlink())
        {
            let _ = self.command(&["rm", "--force"]).arg(name.file_name()).output();
        }
        let _ = ::workspace::remove_tree(self.folder.path());
    }
}

/// `scripts/test` moves it, for the run as an ordinary user.
pub fn executable() -> PathBuf {
    std::env::var_os("STEADING_TEST_EXECUTABLE").map_or(env!("CARGO_BIN_EXE_steading").into(), PathBuf::from)
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub fn write(path: &Path, text: &str) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
    if text.starts_with("#!") {
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755)).unwrap();
    }
}

/// Written past the test harness, which would hide it for a test that passes.
pub fn skip(reason: &str) {
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED {}: {reason}",
        std::thread::current().name().unwrap_or_default()
    );
}

/// Longer under emulation.
fn patience() -> Duration {
    Duration::from_secs(30)
        * std::env::var("STEADING_TEST_SLOWNESS").map_or(1, |factor| factor.parse().unwrap())
}

pub fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !holds() {
        if began.elapsed() > patience() {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}

#[track_caller]
pub fn wait_until(what: &str, holds: impl FnMut() -> bool) {
    assert!(eventually(holds), "gave up waiting until {what}");
}

/// Starts the command, and returns once its first line of output has come.
pub fn start_until_output(command: &mut Command) -> Child {
    let mut child = command.spawn().unwrap();
    let mut line = String::new();
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(!line.is_empty(), "{:?}", Ran::after(child));
    child
}

/// Kills the child if the result still lives after a minute, so that a hang fails one test and not the run.
pub fn deadline(child: &Child) -> impl Drop + use<> {
    let process =
        rustix::process::pidfd_open(Pid::from_child(child), rustix::process::PidfdFlags::empty()).unwrap();
    let (alive, ended) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || {
        if ended.recv_timeout(2 * patience()) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
            let _ = rustix::process::pidfd_send_signal(process, Signal::KILL);
        }
    });
    Box::new(alive)
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        Self::after(command.spawn().unwrap())
    }

    pub fn fed(command: &mut Command, input: &[u8]) -> Self {
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            Self::after(child)
        })
    }

    pub fn after(child: Child) -> Self {
        let _deadline = deadline(&child);
        let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        assert!(!stderr.contains("panicked"), "{stderr}");
        Self { code: status.code().unwrap_or(-1), stdout, stderr }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        self.exited(0)
    }

    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\nstdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn printed(self, expected: &str) -> Self {
        assert_eq!(self.stdout, expected, "stderr: {}", self.stderr);
        self
    }

    /// Standard error holds each of these.
    #[track_caller]
    pub fn said(self, phrases: &[&str]) -> Self {
        assert_holds(&self.stderr, phrases);
        self
    }

    pub fn lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

#[track_caller]
pub fn assert_holds(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}
