//! The arguments of the commands for named sandboxes.

use std::ffi::OsString;

use clap::{ArgGroup, Args, ValueHint};

use super::SandboxFlags;
use crate::named::Port;

#[derive(Debug, Args)]
#[command(mut_arg("within", |flag| flag.hide(true)), mut_arg("in_place", |flag| flag.hide(true)))]
pub struct Up {
    pub name: String,
    /// Make a port of the sandbox's reachable on this machine's loopback
    #[arg(long, short, value_name = "[HOST:]PORT")]
    pub publish: Vec<Port>,
    /// Take that back
    #[arg(long, value_name = "PORT")]
    pub unpublish: Vec<Port>,
    /// Set this vendor's agent up for every program in it
    #[arg(long = "with", value_name = "AGENT", value_delimiter = ',')]
    pub vendors: Vec<String>,
    /// Forget the flags that it was given before
    #[arg(long)]
    pub reset: bool,
    #[command(flatten)]
    pub sandbox: SandboxFlags,
}

#[derive(Debug, Args)]
pub struct Down {
    #[arg(required = true, value_name = "NAME")]
    pub names: Vec<String>,
}

#[derive(Debug, Args)]
pub struct Ssh {
    pub name: String,
    /// The words of a line for its shell, as ssh takes them
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
    /// Be the ProxyCommand that `ssh-config` names
    #[arg(long, conflicts_with = "command")]
    pub proxy: bool,
}

#[derive(Debug, Args)]
pub struct Attach {
    pub name: String,
    /// Its number [default: the latest that runs]
    pub job: Option<u64>,
}

#[derive(Debug, Args)]
pub struct Cp {
    /// A file or a folder, here or as NAME:PATH
    pub from: OsString,
    /// A folder to put it in, or its new name
    pub to: OsString,
}

#[derive(Debug, Args)]
pub struct Sync {
    /// [default: this project's only one]
    pub name: Option<String>,
    #[arg(long = "in", hide = true, conflicts_with = "name")]
    pub within: Option<String>,
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("action").args(["restore", "list", "rm", "image"]))]
pub struct Snapshot {
    /// The sandbox
    pub name: String,
    /// The snapshot [default: a new one, named after the time]
    pub snapshot: Option<String>,
    /// Go back to it
    #[arg(long, requires = "snapshot")]
    pub restore: bool,
    /// List them
    #[arg(long, conflicts_with = "snapshot")]
    pub list: bool,
    /// Remove it
    #[arg(long, requires = "snapshot")]
    pub rm: bool,
    /// Make this image from it, or from the sandbox as it is
    #[arg(long, value_name = "NAME")]
    pub image: Option<String>,
}

#[derive(Debug, Args)]
pub struct Pair {
    pub from: String,
    pub to: String,
}

#[derive(Debug, Args)]
pub struct Supervise {
    pub id: String,
    /// With no secret and no network, until the input ends
    #[arg(long)]
    pub brief: bool,
}
