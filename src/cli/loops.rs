//! The arguments of `loop` and `watch`.

use std::num::{NonZeroU8, NonZeroU32};

use clap::{ArgGroup, Args};

use super::{SandboxFlags, count};
use crate::config::Dollars;

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("action").args(["init", "stop", "continued", "revive"]))]
pub struct Loop {
    /// What to do, or - to read it from standard input [default: the project's PROMPT.md]
    #[arg(conflicts_with_all = ["stop", "revive"])]
    pub task: Option<String>,
    /// builtin, claude, codex, gemini, or one of your own; several take turns in a race's attempts
    #[arg(long = "agent", value_name = "AGENT", value_delimiter = ',', conflicts_with = "action")]
    pub agents: Vec<String>,
    /// The model; several take turns in a race's attempts
    #[arg(long = "model", value_name = "PROVIDER/MODEL", value_delimiter = ',')]
    pub models: Vec<String>,
    /// It is done only when this passes, in a fresh sandbox
    #[arg(long, value_name = "COMMAND")]
    pub check: Option<String>,
    /// Also put these files back before the check, as in .gitignore; !PATTERN leaves them to the agent
    #[arg(long, value_name = "PATTERN")]
    pub protect: Vec<String>,
    /// A file whose checkboxes are the tasks [default: Ralph's fix_plan.md]
    #[arg(long, value_name = "FILE")]
    pub plan: Option<String>,
    /// Let this many attempts work at once, and keep the first to pass the check
    #[arg(long, value_name = "N", conflicts_with = "action")]
    pub race: Option<NonZeroU8>,
    /// Run the `ralph` on the sandbox's PATH, in place of steading's own loop
    #[arg(long, conflicts_with = "task")]
    pub real_ralph: bool,
    /// Stop after this many iterations [default: Ralph's setting, or 100]
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_iterations: Option<NonZeroU32>,
    /// Stop after this many replies of the model, in all
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_steps: Option<NonZeroU32>,
    /// Stop once this much is spent, in all [default: 20]
    #[arg(long, value_name = "DOLLARS")]
    pub max_cost: Option<Dollars>,
    /// Stop after working for this long
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_minutes: Option<NonZeroU32>,
    /// Leave it running; `log --follow` shows it
    #[arg(long, short, conflicts_with_all = ["init", "stop"])]
    pub detach: bool,
    /// Only write the files of a new Ralph project here
    #[arg(long, help_heading = "Instead of a new loop")]
    pub init: bool,
    /// Stop one [default: the latest that runs here]
    #[arg(long, value_name = "ID", help_heading = "Instead of a new loop")]
    pub stop: Option<Option<String>>,
    /// Go on with one; TASK is then a word to the agent [default: the latest here]
    #[arg(long = "continue", value_name = "ID", help_heading = "Instead of a new loop")]
    pub continued: Option<Option<String>>,
    /// Restart every detached loop that a crash or a shutdown has ended
    #[arg(long, help_heading = "Instead of a new loop")]
    pub revive: bool,
    #[arg(long, hide = true)]
    pub supervise: bool,
    #[command(flatten)]
    pub sandbox: SandboxFlags,
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("action").args(["detach", "once", "dry_run", "status", "stop"]))]
pub struct Watch {
    /// [default: `repositories` under [watch] in config.toml]
    #[arg(value_name = "OWNER/NAME")]
    pub repositories: Vec<String>,
    /// Pass over all that has been asked so far
    #[arg(long, conflicts_with_all = ["dry_run", "status", "stop"])]
    pub skip_backlog: bool,
    /// Leave it running
    #[arg(long, short)]
    pub detach: bool,
    /// Look once, do what is asked, and end
    #[arg(long)]
    pub once: bool,
    /// Only list what it would do
    #[arg(long)]
    pub dry_run: bool,
    /// Show whether it runs, and its latest requests
    #[arg(long)]
    pub status: bool,
    /// Stop it; its next start goes on with the request at hand
    #[arg(long)]
    pub stop: bool,
    #[arg(long, hide = true)]
    pub supervise: bool,
}
