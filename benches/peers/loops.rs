//! Vendors' agents in our sandbox, and what a loop does between two iterations.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use testkit::Server;

use crate::agents::{Agent, Housing};
use crate::commands::{median_of, medians_by_turns};
use crate::scene::{STEADING, Scene, time};
use crate::table::{self, median, milliseconds};

const RUNS: usize = 7;
const STEPS: usize = 50;
const ITERATIONS: usize = 15;

pub fn compare_vendors(scene: &Scene) -> Result<()> {
    table::heading("Vendors' agents");
    let vendors: [(_, fn(_) -> _); 3] =
        [("Claude Code", Agent::Claude), ("Codex", Agent::Codex), ("Gemini CLI", Agent::Gemini)];
    for (name, agent) in vendors {
        let step = |housing| Ok(median(agent(housing).run(scene, &scene.small, STEPS, false)?.steps));
        let measure = format!("A step of {name}, ms");
        let (ours, bare) = medians_by_turns(RUNS, || step(Housing::Ours), || step(Housing::None))?;
        table::compare(&measure, ours, "With no sandbox", bare, 1.25);
        // Its own needs a container engine.
        if name != "Gemini CLI" {
            table::compare(&measure, ours, "With its own", median_of(RUNS, || step(Housing::ItsOwn))?, 0.5);
        }
    }
    Ok(())
}

/// From the request that ends an iteration to the one that begins the next.
pub fn compare_iterations(scene: &Scene) -> Result<()> {
    table::heading("Loops");
    let (folder, arrivals) = (scene.repository("looped", 50_000, 0)?, Arc::new(Mutex::new(Vec::new())));
    let seen = arrivals.clone();
    let server = Server::answering(move |request| {
        let mut seen = seen.lock().unwrap_or_else(PoisonError::into_inner);
        seen.push(request.arrived);
        match seen.len() {
            count if count % 2 == 1 => {
                testkit::shell(&format!("echo more >> src/p0/m{}/f{count}.js", count / 10))
            }
            count => testkit::say(if count < 2 * ITERATIONS { "One more is done." } else { "LOOP_COMPLETE" }),
        }
    })?;
    scene.model("openai", &server.url)?;
    let status = || median_of(ITERATIONS, || time(scene.command("git", &folder).arg("status")));
    for (measure, within) in [("", &[][..]), (", with `--in`", &["--in", "looped"])] {
        if !within.is_empty() {
            time(scene.command(STEADING, &folder).args(["up", "looped"]))?;
        }
        time(scene.command(STEADING, &folder).args(["loop", "Go."]).args(within))?;
        let arrivals = std::mem::take(&mut *arrivals.lock().unwrap_or_else(PoisonError::into_inner));
        let ours = median(
            arrivals[1..].as_chunks::<2>().0.iter().map(|pair| milliseconds(pair[1] - pair[0])).collect(),
        );
        table::compare(
            &format!("Between iterations in 50,000 files{measure}, ms"),
            ours,
            "`git status`",
            status()?,
            2.0,
        );
    }
    time(scene.command(STEADING, &folder).args(["rm", "--force", "looped"])).map(drop)
}
