//! `steading run`

use std::io::Read;

use anyhow::{Context, Result, ensure};
use wire::conversation::{Place, Task};

use crate::cli::Run;
use crate::config::Limits;
use crate::conversation::Conversation;
use crate::ending::{Ending, bad_usage, status};
use crate::home::Home;
use crate::screen::Live;
use crate::session::{Blueprint, Running, Session};
use crate::signals::{STOPPING, Signals};

const TASK_BYTES: usize = 1 << 20;

pub async fn run(home: &Home, flags: Run, json: bool) -> Result<u8> {
    let config = home.config()?;
    let blueprint = Blueprint::new(home, &config, &flags.sandbox)?;
    let model = config.model(flags.model.as_deref(), &home.settings).map_err(bad_usage)?;
    let text = task_text(flags.task).map_err(bad_usage)?;
    let limits = Limits {
        steps: flags.max_steps.unwrap_or(config.limits.steps),
        cost: flags.max_cost.unwrap_or(config.limits.cost),
        minutes: flags.max_minutes.unwrap_or(config.limits.minutes),
    };

    let mut signals = Signals::catch(STOPPING)?;
    let store = home.store()?;
    let instructions = blueprint.project.instructions();
    let session = Session::create(home, &store, &blueprint.project, &text, Live::new(json, false))?;
    let mut running = Running::start(session, blueprint, Some(model.name()), status::FAILED).await?;
    let place = Place {
        directory: running.spec.directory.display().to_string(),
        output: running.spec.output_inside().display().to_string(),
        date: jiff::ZonedDateTime::now().date().to_string(),
        isolated: running.spec.backend.isolates(),
        in_place: flags.sandbox.in_place,
        is_repository: running.is_repository,
    };
    let task = Task { text, instructions, tools: config.tools, place };

    let work = async {
        if model.is_recording() {
            running
                .session
                .note("this is a recording: no model is asked, but every command really runs".into())?;
        }
        Conversation::hold(&mut running, task, model, limits).await
    };
    let ending = tokio::select! {
        ending = work => ending.unwrap_or_else(|error| Ending::Failed(error, status::FAILED)),
        () = signals.stopping() => Ending::Interrupted,
    };
    running.finish(ending, &mut signals, status::FAILED).await
}

fn task_text(argument: String) -> Result<String> {
    let mut text = argument;
    if text == "-" {
        let mut bytes = Vec::new();
        std::io::stdin().take(TASK_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() <= TASK_BYTES,
            "the task is longer than {} MiB; put it in a file, and name that",
            TASK_BYTES >> 20
        );
        text = String::from_utf8(bytes).context("the task on standard input is not UTF-8 text")?;
    }
    let text = text.trim_start_matches('\u{feff}').trim().replace("\r\n", "\n");
    ensure!(!text.is_empty(), "the task is empty");
    Ok(text)
}
