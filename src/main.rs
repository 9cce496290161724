//! The `steading` executable: the command line on the host, and the guest inside a sandbox.

mod asking;
mod attendance;
mod background;
mod booking;
mod chat;
mod cli;
mod commands;
mod config;
mod conversation;
mod ending;
mod engagement;
mod home;
mod hooks;
mod import;
mod journal;
mod loops;
#[cfg(test)]
mod manual;
mod mount;
mod named;
mod network;
mod person;
mod plugins;
mod project_file;
mod provisions;
mod resident;
mod resources;
mod screen;
mod session;
mod shell_file;
mod signals;
mod skills;
mod terminal;
mod vault;
mod vendor;
mod watcher;
mod web;
mod yaml;

use std::process::ExitCode;

use clap::Parser;

use crate::cli::Cli;
use crate::ending::{BadUsage, status};

fn main() -> ExitCode {
    let first = std::env::args_os().nth(1).unwrap_or_default();
    if first == sandbox::GUEST_COMMAND {
        let arguments: Vec<_> =
            std::env::args_os().skip(2).map(|word| word.to_string_lossy().into_owned()).collect();
        return finish(guest::main(&arguments).map(|()| status::DONE), status::FAILED, status::FAILED);
    }
    let name = std::env::args_os().skip(1).find(|word| word.to_str() != Some("--json")).unwrap_or_default();
    // Every other code could be the command's own.
    let (failed, bad_usage) = if name == "exec" || name == "ssh" || name == "attach" {
        (status::EXEC_FAILED, status::EXEC_FAILED)
    } else {
        (status::FAILED, status::BAD_USAGE)
    };
    match Cli::try_parse() {
        Ok(cli) => finish(run(cli), failed, bad_usage),
        Err(usage) => {
            let _ = usage.print();
            ExitCode::from(if usage.use_stderr() { bad_usage } else { status::DONE })
        }
    }
}

fn run(cli: Cli) -> anyhow::Result<u8> {
    // One thread: a sandbox dies with the thread that started it, and no step waits for a wake-up.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let status = {
        let tasks = tokio::task::LocalSet::new();
        tasks.block_on(&runtime, commands::run(cli))
    };
    // A thread may still be blocked on our input.
    runtime.shutdown_background();
    status
}

fn finish(result: anyhow::Result<u8>, failed: u8, bad_usage: u8) -> ExitCode {
    ExitCode::from(match result {
        Ok(status) => status,
        Err(error) if error.is::<screen::ReaderGone>() => status::DONE,
        Err(error) if error.is::<ending::Interrupted>() => status::INTERRUPTED,
        Err(error) => {
            let status = if error.is::<BadUsage>() { bad_usage } else { failed };
            screen::report(&ending::unmarked(error));
            status
        }
    })
}
