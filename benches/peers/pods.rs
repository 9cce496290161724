//! Pods, beside kubectl. `scripts/bench-cluster` starts a cluster and runs this.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};

use crate::commands::median_of;
use crate::memory;
use crate::scene::{STEADING, Scene, time};
use crate::table::{self, median, milliseconds};
use crate::vms::wait_for;

const IMAGE: &str = "steading-test:1";
const STARTS: usize = 15;
const AT_ONCE: usize = 30;
/// For the node to be done with the pod before.
const SETTLING: Duration = Duration::from_secs(2);
const IDLING: Duration = Duration::from_secs(20);

pub fn compare(scene: &Scene) -> Result<()> {
    let cluster = std::env::var("CLUSTER").context("run scripts/bench-cluster")?;
    let config = format!(
        "sandbox.backend = 'kubernetes'\nkubernetes = {{ image = '{IMAGE}', patience_seconds = 60 }}"
    );
    scene.write("steading/config.toml", &config)?;
    let command = |program: &str, user: &str, words: &str| {
        let mut command = scene.command(program, &scene.small);
        command.env("KUBECONFIG", format!("{cluster}/{user}")).args(words.split(' '));
        command
    };
    let (steading, kubectl) =
        (|words| command(STEADING, "user", words), |words: &str| command("kubectl", "admin", words));
    table::heading("Kubernetes");

    let (mut ours, mut bare, mut answering) = (Vec::new(), Vec::new(), Vec::new());
    for n in 0..STARTS {
        // The kubelet looks at its containers once a second, so the starts are spread evenly over that second.
        let settle = || {
            let phase = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_millis();
            std::thread::sleep(
                SETTLING + Duration::from_millis((n * 1000 / STARTS) as u64 + 1000 - u64::from(phase)),
            );
        };
        settle();
        let began = Instant::now();
        let mut child = steading("exec echo ran").stdout(Stdio::piped()).spawn()?;
        ours.push(wait_for(&mut child, "ran").map(|_| milliseconds(began.elapsed()))?);
        ensure!(child.wait()?.success(), "steading failed");
        settle();
        let began = Instant::now();
        time(&mut kubectl(&format!("run eager{n} --image {IMAGE}")))?;
        while time(&mut kubectl(&format!("exec eager{n} -- true"))).is_err() {
            ensure!(began.elapsed() < IDLING, "a bare pod never answered");
        }
        answering.push(milliseconds(began.elapsed()));
        settle();
        let made = time(&mut kubectl(&format!("run bare{n} --image {IMAGE}")))?;
        bare.push(made + time(&mut kubectl(&format!("wait pod/bare{n} --for condition=Ready")))?);
    }
    table::compare(
        "A new sandbox, to its first output, ms",
        median(ours),
        "A bare pod, until ready",
        median(bare),
        1.2,
    );
    table::alone("A bare pod, until `kubectl exec` first succeeds, ms", median(answering));

    time(&mut steading("up box"))?;
    let ours = median_of(50, || time(&mut steading("exec --in box -- true")))?;
    let theirs = median_of(20, || time(&mut kubectl("exec bare0 -- true")))?;
    table::compare("A command in a running pod, ms", ours, "`kubectl exec`", theirs, 0.1);
    time(&mut steading("rm --force box"))?;
    time(&mut kubectl("delete pods --all --grace-period 1 --wait=false"))?;
    many(|| steading("exec -- sh -c"))
}

/// Each changes a file once all are there.
fn many(shell: impl Fn() -> Command) -> Result<()> {
    let (began, script) = (Instant::now(), "echo ready; read -r _; echo work > file; git status --short");
    let start = |_| shell().arg(script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut all = (0..AT_ONCE).map(start).collect::<Result<Vec<_>, _>>()?;
    all.iter_mut().try_for_each(|child| wait_for(child, "ready").map(drop))?;
    table::alone("30 at once, until all are ready, ms", milliseconds(began.elapsed()));
    let mean =
        |figure: fn(u32) -> f64| all.iter().map(|child| figure(child.id())).sum::<f64>() / AT_ONCE as f64;
    let before = mean(memory::milliseconds_of_tree);
    std::thread::sleep(IDLING);
    table::alone("Processor time of each one's start on the host, ms", before);
    table::alone(
        "The same for an idle minute, ms",
        (mean(memory::milliseconds_of_tree) - before) * 60.0 / IDLING.as_secs_f64(),
    );
    table::alone("Private memory of each on the host, MiB", mean(memory::private_of_tree));
    let began = Instant::now();
    all.iter_mut().for_each(|child| drop(child.stdin.take()));
    for mut child in all {
        ensure!(child.wait()?.success(), "one of them failed");
    }
    table::alone("Until all have saved their work and ended, ms", milliseconds(began.elapsed()));
    Ok(())
}
