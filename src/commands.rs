//! One module a command. Each returns its exit status.

pub mod allow;
pub mod apply;
mod cp;
pub mod diff;
mod doctor;
mod exec;
mod image;
mod log;
pub mod ls;
mod plugin;
pub mod receipt;
pub mod rewind;
mod rm;
pub mod run;
mod secret;
mod sync;
mod trust;
mod up;

use anyhow::Result;
use clap::CommandFactory;

use crate::cli::{Cli, Command};
use crate::ending::status;
use crate::home::Home;
use crate::screen;

pub async fn run(Cli { command, json }: Cli) -> Result<u8> {
    match command {
        Command::Run(flags) => return run::run(&Home::open()?, flags, json).await,
        Command::Chat(flags) => return crate::chat::run(&Home::open()?, flags, json).await,
        Command::Resume(flags) => return run::resume(&Home::open()?, flags, json).await,
        Command::Exec(flags) => return exec::run(&Home::open()?, flags, json).await,
        Command::Loop(flags) => return Box::pin(crate::loops::run(&Home::open()?, *flags, json)).await,
        Command::Watch(flags) => return Box::pin(crate::watcher::run(&Home::open()?, flags, json)).await,
        Command::Init(flags) => crate::resident::init(&Home::open()?, flags, json).await?,
        Command::Import(flags) => return crate::import::run(&Home::open()?, flags, json).await,
        Command::Serve(flags) => return Box::pin(crate::resident::serve(flags, json)).await,
        Command::Search(flags) => crate::resident::search(&Home::open()?, &flags, json)?,
        Command::Ssh(flags) => return exec::ssh(&Home::open()?, flags, json).await,
        Command::Attach(flags) => return exec::attach(&Home::open()?, flags, json).await,
        Command::Sync(flags) => return sync::run(&Home::open()?, flags, json).await,
        Command::Supervise(flags) => return crate::named::supervisor::run(Home::open()?, flags).await,
        Command::Doctor(flags) => return doctor::run(&Home::open()?, flags, json).await,
        Command::Rm(flags) => return rm::run(&Home::open()?, flags, json).await,
        Command::Trust(flags) => return trust::run(&Home::open()?, flags, json).await,
        Command::Allow(flags) => allow::run(&Home::open()?, flags, json).await?,
        Command::Secret(command) => secret::run(&Home::open()?, command, json).await?,
        Command::Plugin(command) => Box::pin(plugin::run(&Home::open()?, command, json)).await?,
        Command::Image(command) => image::run(&Home::open()?, command, json).await?,
        Command::Rewind(flags) => drop(rewind::run(&Home::open()?, flags, json).await?),
        Command::Fork(flags) => drop(rewind::fork(&Home::open()?, flags, json).await?),
        Command::Diff(flags) => diff::run(&Home::open()?, flags, json).await?,
        Command::Apply(flags) => apply::run(&Home::open()?, flags, json).await?,
        Command::Log(flags) => log::run(&Home::open()?, flags, json).await?,
        Command::Ls(flags) => ls::run(&Home::open()?, flags, json).await?,
        Command::Up(flags) => up::up(&Home::open()?, flags, json).await?,
        Command::Down(flags) => up::down(&Home::open()?, flags, json).await?,
        Command::Rename(pair) => up::rename(&Home::open()?, pair, json)?,
        Command::Copy { pair, snapshot } => up::copy(&Home::open()?, pair, snapshot, json).await?,
        Command::Snapshot(flags) => up::snapshot(&Home::open()?, flags, json).await?,
        Command::SshConfig { names } => up::ssh_config(&Home::open()?, &names)?,
        Command::Cp(flags) => cp::run(&Home::open()?, flags).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "steading", &mut script);
            screen::write_result(&script)?;
        }
    }
    Ok(status::DONE)
}
