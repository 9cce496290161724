//! Single commands, in a small repository and in a large one.

use anyhow::Result;

use crate::agents::Agent;
use crate::scene::{STEADING, Scene, time};
use crate::table::{self, median};

pub fn median_of(runs: usize, mut measure: impl FnMut() -> Result<f64>) -> Result<f64> {
    measure()?;
    Ok(median((0..runs).map(|_| measure()).collect::<Result<_>>()?))
}

pub fn compare_exec(scene: &Scene) -> Result<()> {
    table::heading("One command");
    let run = |program, arguments: &[&str]| {
        median_of(20, || time(scene.command(program, &scene.small).args(arguments)))
    };
    let (ours, theirs) = medians_by_turns(
        15,
        || run(STEADING, &["exec", "--", "true"]),
        || run("codex", &["sandbox", "true"]),
    )?;
    table::compare("`exec -- true`, ms", ours, "`codex sandbox true`", theirs, 0.5);
    Ok(())
}

pub fn large_repository(scene: &Scene) -> Result<()> {
    const RUNS: usize = 5;
    let folder = scene.repository("large", 5000, 45_000)?;
    let shell = |script: &str| time(scene.command("sh", &folder).args(["-c", script]));
    let steading = |arguments: &[&str]| time(scene.command(STEADING, &folder).args(arguments));

    table::heading("5,000 source files and 45,000 ignored ones");
    let runs =
        (0..RUNS).map(|_| Agent::Steading.run(scene, &folder, 1, false)).collect::<Result<Vec<_>>>()?;
    let first_request = median(runs.iter().map(|run| run.first_request).collect());
    let first_command = median(runs.iter().map(|run| run.first_request + run.steps[0]).collect());
    let whole = median_of(RUNS, || steading(&["exec", "--", "true"]))?;
    // The copies stay until the end: ext4 is slower to create files just after it has deleted many.
    let copy =
        median_of(RUNS, || shell("sync").and_then(|_| shell("cp -a . \"$(mktemp -d ../copy-XXXXXX)\"")))?;
    table::alone("Start to first request, ms", first_request);
    table::compare("Start to the end of the first command, ms", first_command, "`cp -a`", copy, 0.5);
    table::alone("`exec -- true`, with its clean-up, ms", whole);

    shell("sync")?;
    steading(&[
        "exec",
        "--",
        "sh",
        "-c",
        "sed -i 1d src/p[1-5]/*/*.js && git commit -qam 'Change 500 files'",
    ])?;
    table::alone("`diff` of 500 files, ms", median_of(RUNS, || steading(&["diff"]))?);
    table::alone("`apply` of 500 files and a commit, ms", steading(&["apply"])?);
    table::alone("`apply --undo`, ms", steading(&["apply", "--undo"])?);
    Ok(())
}

/// So that both meet the same changes in the machine's speed.
pub fn medians_by_turns(
    runs: usize,
    ours: impl Fn() -> Result<f64>,
    theirs: impl Fn() -> Result<f64>,
) -> Result<(f64, f64)> {
    let (ours, theirs) = (0..runs).map(|_| Ok((ours()?, theirs()?))).collect::<Result<_>>()?;
    Ok((median(ours), median(theirs)))
}
