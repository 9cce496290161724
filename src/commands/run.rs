//! `steading run`

use std::io::Read;

use anyhow::{Context, Result, ensure};
use broker::policy::Rule;
use wire::conversation::{Instructions, Place, Search, Task};

use crate::cli::Run;
use crate::config::{Config, Dollars};
use crate::conversation::Conversation;
use crate::ending::{Ending, bad_usage, status};
use crate::home::Home;
use crate::network::SEARCH_SECRET;
use crate::provisions::Provisions;
use crate::screen::Live;
use crate::session::{Blueprint, Running, Session};
use crate::signals::{STOPPING, Signals};

const TASK_BYTES: usize = 1 << 20;

pub async fn run(home: &Home, flags: Run, json: bool) -> Result<u8> {
    let config = home.config()?;
    let mut blueprint = Blueprint::new(home, &config, &flags.sandbox, true)?;
    let cap = &mut blueprint.wiring.caps.session.cost;
    *cap = flags.max_cost.map_or(*cap, |Dollars(cost)| cost);
    let model = config.model(flags.model.as_deref(), &home.settings).map_err(bad_usage)?;
    let text = task_text(flags.task).map_err(bad_usage)?;
    let mut limits = config.limits;
    (limits.steps, limits.minutes) =
        (flags.max_steps.unwrap_or(limits.steps), flags.max_minutes.unwrap_or(limits.minutes));

    let equipment = blueprint.equip(Provisions { home, config: &config }).await?;
    let mut signals = Signals::catch(STOPPING)?;
    let store = home.store()?;
    let instructions = blueprint.project.instructions();
    let session = Session::create(home, &store, &blueprint.project, &text, Live::new(json, false))?;
    let started =
        Running::start(session, (blueprint, equipment), Some(model.name()), &mut signals, status::FAILED)
            .await?;
    let Some(mut running) = started else { return Ok(status::INTERRUPTED) };
    let work = async {
        model.warm_up(&running.asker.gate);
        let task = brief(&running, &config, text, instructions, flags.sandbox.in_place)?;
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

/// All that the agent is told.
fn brief(
    running: &Running<'_>,
    config: &Config,
    text: String,
    instructions: Vec<Instructions>,
    in_place: bool,
) -> Result<Task> {
    let (spec, gate) = (&running.spec, &running.asker.gate);
    let policy = gate.policy()?;
    let own =
        policy.secrets.iter().filter(|(name, _)| *name != SEARCH_SECRET && gate.placeholder(name).is_some());
    let place = Place {
        directory: spec.directory.display().to_string(),
        output: spec.output_inside().display().to_string(),
        date: jiff::ZonedDateTime::now().date().to_string(),
        isolated: spec.backend.isolates(),
        has_image: spec.image.is_some(),
        in_place: in_place && spec.vm.is_none(),
        is_repository: running.is_repository,
        has_network: !spec.network.is_sealed,
        secrets: own
            .map(|(name, secret)| {
                (secret.variable(name), secret.rules().iter().map(Rule::to_string).collect())
            })
            .collect(),
    };
    let placeholder = gate.placeholder(SEARCH_SECRET).map(str::to_owned);
    let search = config.search().filter(|_| place.has_network);
    let search = search
        .map(|search| search.url().map(|url| Search { engine: search.engine, url, placeholder }))
        .transpose()?;
    Ok(Task { text, instructions, tools: config.tools, place, search })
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
