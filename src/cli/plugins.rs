//! The arguments of `plugin`.

use std::num::NonZeroU32;
use std::path::PathBuf;

use broker::policy::{Host, Rule};
use clap::{ArgGroup, Args, Subcommand};

use super::Grants;
use crate::mount::NamedMount;
use crate::plugins::Workspace;

#[derive(Debug, Subcommand)]
pub enum Plugin {
    /// Start an MCP server in a sandbox of its own, and keep it if it answers
    #[command(after_help = "Example: steading plugin add time --pip mcp-server-time")]
    Add(Box<AddPlugin>),
    /// List them, with their grants
    #[command(alias = "list")]
    Ls,
    /// Start one, and list its tools
    Tools { name: String },
    /// Install the latest version that its `npm` or `pip` allows
    Update { name: String },
    /// Let one make more requests
    #[command(group = ArgGroup::new("grant").required(true).multiple(true))]
    Allow {
        name: String,
        /// METHODS URL, as in "GET https://example.com/**"
        #[arg(value_name = "RULE", group = "grant")]
        rules: Vec<Rule>,
        /// Let this host have a private address
        #[arg(long, value_name = "HOST", value_parser = Host::parse, group = "grant")]
        private: Vec<Host>,
    },
    /// Remove one; its state stays
    #[command(alias = "remove")]
    Rm {
        name: String,
        /// Delete its state too
        #[arg(long)]
        purge: bool,
    },
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("source").args(["npm", "pip", "folder", "url"]))]
pub struct AddPlugin {
    /// The model sees its tools as NAME__TOOL
    pub name: String,
    /// Install this npm package
    #[arg(long, value_name = "PACKAGE")]
    pub npm: Option<String>,
    /// Install this Python package
    #[arg(long, value_name = "PACKAGE")]
    pub pip: Option<String>,
    /// Run the command in this folder, which it can read
    #[arg(long, value_name = "PATH")]
    pub folder: Option<PathBuf>,
    /// It is a remote server, at this address
    #[arg(long)]
    pub url: Option<String>,
    #[command(flatten)]
    pub grants: Grants,
    /// Also show this host path inside, read-only unless `:rw` follows
    #[arg(long = "mount", value_name = "PATH[:INSIDE][:rw]")]
    pub mounts: Vec<NamedMount>,
    /// Let it at the agent's workspace, whose path is in ${STEADING_WORKSPACE}
    #[arg(long, value_name = "ACCESS")]
    pub workspace: Option<Workspace>,
    /// Set a variable that is no secret
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub env: Vec<(String, String)>,
    /// For a call [default: 120]
    #[arg(long, value_name = "N")]
    pub timeout_seconds: Option<NonZeroU32>,
    /// The command, or for a package its arguments
    #[arg(last = true)]
    pub words: Vec<String>,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}
