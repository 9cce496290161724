//! One module a command. Each returns its exit status.

mod allow;
pub mod apply;
pub mod diff;
mod doctor;
mod exec;
mod image;
mod log;
mod ls;
mod receipt;
pub mod rewind;
mod rm;
mod run;
mod secret;
mod trust;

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
        Command::Doctor(flags) => return doctor::run(&Home::open()?, flags, json).await,
        Command::Rm(flags) => return rm::run(&Home::open()?, flags, json).await,
        Command::Trust(flags) => return trust::run(&Home::open()?, flags, json).await,
        Command::Allow(flags) => allow::run(&Home::open()?, flags, json).await?,
        Command::Secret(command) => secret::run(&Home::open()?, command, json).await?,
        Command::Image(command) => image::run(&Home::open()?, command, json).await?,
        Command::Rewind(flags) => drop(rewind::run(&Home::open()?, flags, json).await?),
        Command::Fork(flags) => drop(rewind::fork(&Home::open()?, flags, json).await?),
        Command::Diff(flags) => diff::run(&Home::open()?, flags, json).await?,
        Command::Apply(flags) => apply::run(&Home::open()?, flags, json).await?,
        Command::Log(flags) => log::run(&Home::open()?, flags, json).await?,
        Command::Ls(flags) => ls::run(&Home::open()?, flags, json)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "steading", &mut script);
            screen::write_result(&script)?;
        }
    }
    Ok(status::DONE)
}
