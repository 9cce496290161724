//! The arguments of the commands for resident agents.

use clap::{ArgGroup, Args, ValueEnum};

#[derive(Debug, Args)]
pub struct Init {
    /// [default: assistant]
    pub name: Option<String>,
    /// What it starts as [default: assistant]
    #[arg(long)]
    pub preset: Option<Preset>,
    /// [default: the config's]
    #[arg(long, value_name = "PROVIDER/MODEL")]
    pub model: Option<String>,
    /// Hear this Telegram user, with the bot's token in $TELEGRAM_TOKEN; the first is the owner
    #[arg(long, value_name = "USER_ID", value_delimiter = ',')]
    pub telegram: Vec<u64>,
    /// The same for Discord, with $DISCORD_TOKEN
    #[arg(long, value_name = "USER_ID", value_delimiter = ',')]
    pub discord: Vec<u64>,
    /// As in Europe/Berlin [default: this machine's]
    #[arg(long, value_name = "ZONE")]
    pub timezone: Option<String>,
    /// Ask nothing
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Preset {
    /// Keeps one person's notes, reminders and errands
    Assistant,
    /// Works on projects, and reports on them
    Developer,
    /// Answers in a group
    Community,
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("action").args(["detach", "status", "link", "stop", "install"]))]
pub struct Serve {
    /// Leave it running
    #[arg(long, short)]
    pub detach: bool,
    /// Show how each agent is; exits 1 unless it runs and all are well
    #[arg(long, alias = "check")]
    pub status: bool,
    /// Print the link to its web page again
    #[arg(long)]
    pub link: bool,
    /// Stop it; its next start goes on with the turns that were under way
    #[arg(long)]
    pub stop: bool,
    /// Only write a systemd user unit for it
    #[arg(long)]
    pub install: bool,
    #[arg(long, hide = true)]
    pub supervise: bool,
    #[arg(long, hide = true)]
    pub worker: Option<String>,
}

#[derive(Debug, Args)]
pub struct Search {
    pub agent: String,
    /// All must occur, in any form
    #[arg(required = true)]
    pub words: Vec<String>,
    /// Show this many, the newest first
    #[arg(long, value_name = "N", default_value = "20")]
    pub limit: u32,
}
