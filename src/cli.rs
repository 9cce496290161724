//! The command line.

mod loops;
mod named;
mod plugins;
mod residents;

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;

use broker::policy::{Host, Rule};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, Parser, Subcommand, ValueHint};
use sandbox::Backend;
use serde::{Deserialize, Serialize};

pub use self::loops::{Loop, Watch};
pub use self::named::{Attach, Cp, Down, Pair, Snapshot, Ssh, Supervise, Sync, Up};
pub use self::plugins::{AddPlugin, Plugin};
pub use self::residents::{Init, Preset, Search, Serve};
use crate::config::Dollars;
use crate::mount::NamedMount;

/// Room for an AI agent to work, where the worst that it can do is spoil its own sandbox.
#[derive(Debug, Parser)]
#[command(version, after_help = "Start with: steading run \"fix the failing test\"")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Write JSON Lines to standard output
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
}

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Have the built-in agent do one task, on a private copy of this project
    Run(Run),
    /// Talk with the built-in agent, on a private copy of this project
    Chat(Chat),
    /// Carry a session on, with a message or an answer, or from where it stopped
    Resume(Resume),
    /// Take a session's latest turns back, conversation and files together
    Rewind(Rewind),
    /// Copy a session, so that both can go on
    Fork(Fork),
    /// Run any program in a sandbox, on a private copy of this project
    Exec(Exec),
    /// Run an agent again and again, until the work is done
    Loop(Box<Loop>),
    /// Take work from GitHub: issues, pull requests and comments with the trigger word
    Watch(Watch),
    /// Make a resident agent
    Init(Init),
    /// Move in from a strangeClaw, CireilClaw or Agent Foundry folder
    Import(crate::import::Flags),
    /// Serve the web page, and keep the resident agents answering and acting on schedule
    Serve(Serve),
    /// Search what a resident agent has heard and said
    Search(Search),
    /// Show a session's changes as a git patch
    Diff(Diff),
    /// Bring a session's changes and commits to the real folder
    Apply(Apply),
    /// Show what happened in a session
    Log(Log),
    /// List sandboxes and sessions
    Ls(Ls),
    /// Remove a sandbox, or a session's files; the log stays
    Rm(Rm),
    /// Make a named sandbox for this project, start it, or bring it into line with its settings
    Up(Up),
    /// Stop named sandboxes; their files stay
    Down(Down),
    /// Open a shell in a named sandbox, or run a command line there
    Ssh(Ssh),
    /// Print the OpenSSH configuration that reaches named sandboxes
    SshConfig {
        /// [default: all of them]
        names: Vec<String>,
    },
    /// Return to the terminal of a detached program
    Attach(Attach),
    /// Copy files into or out of a named sandbox
    Cp(Cp),
    /// Bring your changes into a named sandbox, beside the agent's
    Sync(Sync),
    /// Keep a named sandbox as it is now, or go back to how it was
    Snapshot(Snapshot),
    /// Copy a named sandbox
    Copy {
        #[command(flatten)]
        pair: Pair,
        /// Copy this snapshot of it instead
        #[arg(long, value_name = "NAME")]
        snapshot: Option<String>,
    },
    /// Give a named sandbox another name
    Rename(Pair),
    #[command(hide = true)]
    Supervise(Supervise),
    /// Get, build and remove the images that sandboxes can run in
    #[command(subcommand)]
    Image(ImageCommand),
    /// Add a network rule, or answer the questions that wait
    Allow(Allow),
    /// Store the secrets that sandboxes may use without seeing them
    #[command(subcommand)]
    Secret(Secret),
    /// Add, list and remove the MCP servers whose tools agents get
    #[command(subcommand)]
    Plugin(Plugin),
    /// Show this project's steading.toml, and let it take effect
    Trust(Trust),
    /// Check that everything works, and say how to fix what does not
    Doctor(Doctor),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Args)]
pub struct Run {
    /// What to do, or - to read it from standard input
    pub task: String,
    #[command(flatten)]
    pub agent: AgentFlags,
    #[command(flatten)]
    pub sandbox: SandboxFlags,
}

#[derive(Debug, Args)]
pub struct Chat {
    /// What to say first
    pub message: Option<String>,
    /// Talk to this resident agent instead, with its own settings
    #[arg(long = "agent", value_name = "NAME")]
    #[arg(conflicts_with_all = ["is_continued", "session", "AgentFlags", "backend", "within", "image", "in_place", "mounts", "include", "Grants"])]
    pub resident: Option<String>,
    /// Go on with the latest conversation here
    #[arg(long = "continue", short = 'c')]
    pub is_continued: bool,
    /// Go on with this one: its id, or the start of it
    #[arg(long, value_name = "ID")]
    pub session: Option<String>,
    #[command(flatten)]
    pub agent: AgentFlags,
    #[command(flatten)]
    pub sandbox: SandboxFlags,
}

#[derive(Debug, Args)]
pub struct Resume {
    /// What to say, or - to read it from standard input
    pub message: Option<String>,
    /// A session's id, or the start of it [default: the latest conversation here]
    #[arg(long, value_name = "ID")]
    pub session: Option<String>,
    #[command(flatten)]
    pub agent: AgentFlags,
    #[command(flatten)]
    pub sandbox: SandboxFlags,
}

#[derive(Debug, Args)]
pub struct Rewind {
    #[command(flatten)]
    pub turns: Turns,
    /// A session's id, or the start of it [default: the latest conversation here]
    #[arg(long, value_name = "ID")]
    pub session: Option<String>,
}

#[derive(Debug, Args)]
#[group(multiple = false)]
pub struct Turns {
    /// How many turns [default: 1]
    #[arg(value_name = "N", value_parser = count)]
    pub count: Option<NonZeroU32>,
    /// Take the latest rewind back
    #[arg(long)]
    pub undo: bool,
    /// Only undo the latest compaction
    #[arg(long)]
    pub summary: bool,
}

#[derive(Debug, Args)]
pub struct Fork {
    /// A session's id, or the start of it [default: the latest conversation here]
    pub session: Option<String>,
}

#[derive(Debug, Clone, Args)]
pub struct AgentFlags {
    /// The model, or replay/FILE to play a recording
    #[arg(long, value_name = "PROVIDER/MODEL")]
    pub model: Option<String>,
    /// Stop after this many replies of the model [default: 1000]
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_steps: Option<NonZeroU32>,
    /// Stop once this much is spent [default: 20]
    #[arg(long, value_name = "DOLLARS")]
    pub max_cost: Option<Dollars>,
    /// Stop after this long [default: 240]
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_minutes: Option<NonZeroU32>,
}

#[derive(Debug, Args)]
pub struct Exec {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
    /// Leave it running in the named sandbox, in a terminal that `attach` returns to
    #[arg(long, short, requires = "within")]
    pub detach: bool,
    #[command(flatten)]
    pub vendors: VendorFlags,
    #[command(flatten)]
    pub sandbox: SandboxFlags,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Vendors' agents", about = None, long_about = None)]
pub struct VendorFlags {
    /// Set this agent up for the program to start, as is done where it is the program
    #[arg(long = "with", value_name = "AGENT", value_delimiter = ',', conflicts_with = "detach")]
    pub names: Vec<String>,
    /// The agent's model, and the provider that serves it
    #[arg(long, value_name = "[PROVIDER/]MODEL", conflicts_with = "detach")]
    pub model: Option<String>,
    /// Refuse its requests after this many replies of the model
    #[arg(long, value_name = "N", value_parser = count, conflicts_with = "detach")]
    pub max_steps: Option<NonZeroU32>,
    /// Refuse its requests once this much is spent [default: 20]
    #[arg(long, value_name = "DOLLARS", conflicts_with = "detach")]
    pub max_cost: Option<Dollars>,
}

/// They are stored with a session, for `resume`.
#[derive(Debug, Clone, Default, Args, Serialize, Deserialize)]
#[command(next_help_heading = "Sandbox", about = None, long_about = None)]
#[serde(default)]
pub struct SandboxFlags {
    /// Use this named sandbox, and not a new one
    #[arg(long = "in", value_name = "NAME")]
    pub within: Option<String>,
    /// The back end; `host` isolates nothing [default: bwrap]
    #[arg(long = "sandbox", value_name = "BACKEND", value_parser = backend())]
    pub backend: Option<Backend>,
    /// Run in this image, not on your own system [default for VMs: dev]
    #[arg(long, value_name = "NAME")]
    pub image: Option<String>,
    /// Work on the real folder, not on a copy
    #[arg(long)]
    pub in_place: bool,
    /// Also show this host path inside, read-only unless `:rw` follows
    #[arg(long = "mount", value_name = "PATH[:INSIDE][:rw]")]
    pub mounts: Vec<NamedMount>,
    /// Let in a file or folder that would be withheld as a secret
    #[arg(long, value_name = "PATH")]
    pub include: Vec<PathBuf>,
    /// It has no network, whatever the config says.
    #[arg(skip)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_offline: bool,
    #[command(flatten)]
    pub grants: Grants,
}

#[derive(Debug, Clone, Default, PartialEq, Args, Serialize, Deserialize)]
pub struct Grants {
    /// Allow requests, as in "GET https://example.com/**"
    #[arg(long, value_name = "RULE")]
    pub allow: Vec<Rule>,
    /// Let it use this secret, where the secret's own rules allow
    #[arg(long = "secret", value_name = "NAME")]
    pub secrets: Vec<String>,
}

#[derive(Debug, Default, Args)]
pub struct Changes {
    /// A session's id, the start of it, or a sandbox's name [default: the latest here with unapplied changes]
    pub session: Option<String>,
    /// Those of this named sandbox
    #[arg(long = "in", value_name = "NAME", conflicts_with = "session")]
    pub within: Option<String>,
    /// Only those in this repository of a named sandbox: its folder, or . for the project itself
    #[arg(long, value_name = "FOLDER")]
    pub repository: Option<String>,
}

#[derive(Debug, Args)]
pub struct Diff {
    #[command(flatten)]
    pub of: Changes,
    /// Only list the files
    #[arg(long)]
    pub stat: bool,
    /// For the web page: of a running session too, without binary files, and bounded
    #[arg(long, hide = true)]
    pub review: bool,
}

#[derive(Debug, Args)]
pub struct Apply {
    #[command(flatten)]
    pub of: Changes,
    /// Take an apply back [default: the latest here]
    #[arg(long)]
    pub undo: bool,
    /// Only if the changes still have this version, as `diff --json` gave it
    #[arg(long, value_name = "VERSION", conflicts_with = "undo")]
    pub expect: Vec<String>,
}

#[derive(Debug, Args)]
pub struct Log {
    /// A session's id, the start of it, or a sandbox's name [default: the latest here]
    pub session: Option<String>,
    /// That of this named sandbox
    #[arg(long = "in", value_name = "NAME", conflicts_with = "session")]
    pub within: Option<String>,
    /// Keep printing until the session ends
    #[arg(long, short)]
    pub follow: bool,
    /// Print the model's replies as a recording, for `--model replay/FILE`
    #[arg(long, conflicts_with = "follow")]
    pub replay: bool,
    /// List every request, and what was decided
    #[arg(long, conflicts_with = "replay")]
    pub network: bool,
    /// Sum up: files, cost, hosts, secrets, outside writes and denials
    #[arg(long, conflicts_with_all = ["follow", "replay", "network"])]
    pub receipt: bool,
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("scope").args(["project", "always", "session"]))]
pub struct Allow {
    /// METHODS URL, as in "GET,POST https://api.example.com/v1/**". READ means GET, HEAD and git fetch
    #[arg(value_name = "RULE")]
    pub rules: Vec<Rule>,
    /// Allow reading from the registries that your npm, pip, cargo and apt use
    #[arg(long, conflicts_with_all = ["deny", "once"])]
    pub registries: bool,
    /// Let this host have a private address
    #[arg(long, value_name = "HOST", value_parser = Host::parse, conflicts_with = "deny")]
    pub private: Vec<Host>,
    /// Deny what the rules match, whatever else allows it
    #[arg(long)]
    pub deny: bool,
    /// Take the grants back
    #[arg(long)]
    pub remove: bool,
    /// List the grants that hold here
    #[arg(long, conflicts_with_all = ["rules", "registries", "private", "deny", "remove"])]
    pub list: bool,
    /// For one request of the running session
    #[arg(long, conflicts_with_all = ["project", "always", "deny"], help_heading = "Scope")]
    pub once: bool,
    /// For the running session, or for the one that is named
    #[arg(long, value_name = "ID", require_equals = true, help_heading = "Scope")]
    pub session: Option<Option<String>>,
    /// For this project, which is the default
    #[arg(long, help_heading = "Scope")]
    pub project: bool,
    /// For every project
    #[arg(long, help_heading = "Scope")]
    pub always: bool,
}

#[derive(Debug, Subcommand)]
pub enum Secret {
    /// Store a secret that is read from the input, or where to get it
    Set(Box<SetSecret>),
    /// List the secrets and their rules, without their values
    Ls,
    /// Remove a stored secret
    Rm { name: String },
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("source").args(["from_env", "from_file", "from_command"]))]
pub struct SetSecret {
    /// github, gitlab and notion come with rules
    pub name: String,
    /// Read it from this variable at each start
    #[arg(long, value_name = "VARIABLE")]
    pub from_env: Option<String>,
    /// Read it from this file at each start
    #[arg(long, value_name = "PATH")]
    pub from_file: Option<PathBuf>,
    /// Run this at each start, as in "gh auth token"
    #[arg(long, value_name = "COMMAND")]
    pub from_command: Option<String>,
    /// Where it may be sent
    #[arg(long, value_name = "RULE")]
    pub allow: Vec<Rule>,
    /// The refs that it may push to, as in "refs/heads/agent/**"
    #[arg(long, value_name = "REFS")]
    pub push: Vec<String>,
    /// The variable that holds its placeholder inside [default: its name, in capitals]
    #[arg(long, value_name = "VARIABLE")]
    pub env: Option<String>,
    /// Take this service's rules under another name
    #[arg(long, value_parser = ["github", "gitlab", "notion"])]
    pub preset: Option<String>,
}

#[derive(Debug, Subcommand)]
pub enum ImageCommand {
    /// Get an image from an OCI registry
    Pull {
        /// [REGISTRY/]NAME[:TAG], which is also its name here
        name: String,
        /// Get this one instead, under that name
        reference: Option<String>,
    },
    /// Take in a root file system's tar, or a `docker save` or OCI archive
    Import {
        name: String,
        /// Perhaps compressed with gzip, zstd or xz; - is the input
        #[arg(value_name = "TAR")]
        archive: PathBuf,
    },
    /// Make an image from a base, packages and commands, in a sandbox
    Build(Box<BuildImage>),
    /// Write an image as an archive that `image import` and `docker load` take
    Export {
        name: String,
        /// [default: the output]
        #[arg(value_name = "TAR")]
        archive: Option<PathBuf>,
    },
    /// List the images
    Ls,
    /// Remove images
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Debug, Args)]
pub struct BuildImage {
    /// `base` and `dev` come with recipes
    pub name: String,
    /// A recipe in TOML, with `base`, `packages`, `commands` and `env`
    pub file: Option<PathBuf>,
    /// The image to start from [default: a minimal Debian or Ubuntu]
    #[arg(long, value_name = "IMAGE")]
    pub base: Option<String>,
    /// Install this with the base's apt, apk, dnf or pacman
    #[arg(long = "package", value_name = "NAME", value_delimiter = ',')]
    pub packages: Vec<String>,
    /// Then run this with sh, as root
    #[arg(long = "run", value_name = "COMMAND")]
    pub commands: Vec<String>,
    /// Build it again even if nothing in the recipe has changed
    #[arg(long)]
    pub fresh: bool,
    /// Where to build; only a VM keeps the owners that a build gives to files [default: bwrap]
    #[arg(long = "sandbox", value_name = "BACKEND", value_parser = backend())]
    pub backend: Option<Backend>,
    #[command(flatten)]
    pub grants: Grants,
}

#[derive(Debug, Args)]
pub struct Trust {
    /// Take the trust back
    #[arg(long)]
    pub revoke: bool,
}

#[derive(Debug, Args)]
pub struct Ls {
    /// Every session, not only the recent ones and those with unapplied changes
    #[arg(long, short)]
    pub all: bool,
}

#[derive(Debug, Args)]
pub struct Rm {
    /// Sandboxes' names, or sessions' ids or the starts of them
    #[arg(required = true, value_name = "NAME")]
    pub sessions: Vec<String>,
    /// Do not ask, even where unapplied changes or output files would be lost
    #[arg(long, short)]
    pub force: bool,
}

#[derive(Debug, Args)]
pub struct Doctor {
    /// Also get what VMs need, save the work of sessions that crashed, and show what needs root
    #[arg(long)]
    pub fix: bool,
    /// Check only for this back end
    #[arg(long = "sandbox", value_name = "BACKEND", value_parser = backend())]
    pub backend: Option<Backend>,
    /// Only print the AppArmor profile that this executable needs on Ubuntu
    #[arg(long, conflicts_with = "fix")]
    pub apparmor_profile: bool,
}

impl SandboxFlags {
    /// With paths that mean the same from any folder.
    pub fn anchored(mut self) -> std::io::Result<Self> {
        let here = std::env::current_dir()?;
        for path in self.mounts.iter_mut().map(|mount| &mut mount.source).chain(&mut self.include) {
            *path = broker::configured_path(path, &here);
        }
        Ok(self)
    }

    pub fn over(self, mut earlier: Self) -> Self {
        earlier.grants.add(self.grants);
        Self {
            within: earlier.within,
            backend: self.backend.or(earlier.backend),
            image: self.image.or(earlier.image),
            in_place: earlier.in_place,
            mounts: joined(earlier.mounts, self.mounts),
            include: joined(earlier.include, self.include),
            is_offline: earlier.is_offline,
            grants: earlier.grants,
        }
    }
}

impl Grants {
    pub fn add(&mut self, more: Self) {
        let Self { allow, secrets } = more.without(self);
        self.allow.extend(allow);
        self.secrets.extend(secrets);
    }

    pub fn without(&self, granted: &Self) -> Self {
        let is_granted =
            |rule: &Rule| granted.allow.iter().any(|other| other.to_string() == rule.to_string());
        Self {
            allow: self.allow.iter().filter(|rule| !is_granted(rule)).cloned().collect(),
            secrets: self.secrets.iter().filter(|name| !granted.secrets.contains(name)).cloned().collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.allow.is_empty() && self.secrets.is_empty()
    }

    pub fn as_flags(&self) -> String {
        let rules = self.allow.iter().map(|rule| format!("--allow '{rule}'"));
        rules.chain(self.secrets.iter().map(|name| format!("--secret {name}"))).collect::<Vec<_>>().join(" ")
    }
}

fn joined<T: PartialEq>(mut earlier: Vec<T>, later: Vec<T>) -> Vec<T> {
    earlier.retain(|item| !later.contains(item));
    earlier.extend(later);
    earlier
}

fn backend() -> impl TypedValueParser<Value = Backend> {
    let named =
        |name: String| Backend::ALL.into_iter().find(|backend| backend.name() == name).unwrap_or_default();
    PossibleValuesParser::new(Backend::ALL.map(Backend::name)).map(named)
}

fn count(text: &str) -> Result<NonZeroU32, &'static str> {
    text.parse().map_err(|_| "expected a whole number, 1 or more")
}
