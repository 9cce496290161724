//! Whole agents: each runs `true` step after step, for a model that answers at once.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use testkit::{Answer, Server};

use crate::commands::median_of;
use crate::memory;
use crate::scene::{STEADING, Scene, time};
use crate::table::{self, median, milliseconds};

const RUNS: usize = 5;
/// A step's time is the median of this many, up to the step that is named.
const WINDOW: usize = 20;
const LONG: usize = 5000;
const TASK: &str = "Run the checks.";

#[derive(Clone, Copy, Debug)]
pub enum Agent {
    Steading,
    Codex(Housing),
    Claude(Housing),
    Gemini(Housing),
    Pi,
    ClaudeBare,
    /// Each step calls the example plugin: our agent's in its sandbox, or else that of Claude Code `--bare`.
    Plugged(Housing),
}

/// The sandbox that a vendor's agent runs in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Housing {
    None,
    ItsOwn,
    Ours,
}

const CODEX: Agent = Agent::Codex(Housing::ItsOwn);

#[derive(PartialEq)]
enum Manner {
    Timed,
    Watched,
    Resumed,
}

pub struct Run {
    pub first_request: f64,
    first_bytes: usize,
    /// From each request to the next.
    pub steps: Vec<f64>,
    peak_memory: f64,
}

pub fn compare(scene: &Scene) -> Result<()> {
    let repeat = |agent: Agent, steps, runs, watch| {
        (0..runs).map(|_| agent.run(scene, &scene.small, steps, watch)).collect::<Result<Vec<_>>>()
    };
    let figure = |runs: &[Run], pick: &dyn Fn(&Run) -> f64| median(runs.iter().map(pick).collect());
    let step = |number: usize| move |run: &Run| median(run.steps[number - WINDOW..number].to_vec());
    // The first run of each fills the page cache and makes its own folders.
    for agent in [Agent::Steading, CODEX, Agent::Pi, Agent::ClaudeBare] {
        repeat(agent, 1, 1, false)?;
    }

    table::heading("Agents");
    let start =
        |agent| Ok::<_, anyhow::Error>(figure(&repeat(agent, 1, 3 * RUNS, false)?, &|run| run.first_request));
    table::compare("Start to first request, ms", start(Agent::Steading)?, "Codex", start(CODEX)?, 1.0 / 8.0);
    let floor = |program, words: &str| {
        median_of(50, || time(scene.command(program, &scene.small).args(words.split(' '))))
    };
    table::alone("A bare `bwrap … true`, ms", floor("bwrap", "--unshare-all --ro-bind / / true")?);
    table::alone("`steading --version`, ms", floor(STEADING, "--version")?);
    table::alone("A bare `bash -c true`, ms", floor("bash", "-c true")?);
    let (ours, pi) = (repeat(Agent::Steading, 500, RUNS, false)?, repeat(Agent::Pi, 500, RUNS, false)?);
    for number in [50, 500] {
        table::compare(
            &format!("Step {number}, ms"),
            figure(&ours, &step(number)),
            "pi",
            figure(&pi, &step(number)),
            1.0 / 5.0,
        );
    }
    table::compare("First request, bytes", ours[0].first_bytes as f64, "pi", pi[0].first_bytes as f64, 1.0);

    let peak = |agent| Ok::<_, anyhow::Error>(figure(&repeat(agent, 50, 3, true)?, &|run| run.peak_memory));
    let peers =
        [("Codex", peak(CODEX)?), ("pi", peak(Agent::Pi)?), ("Claude Code --bare", peak(Agent::ClaudeBare)?)];
    let (leanest, theirs) = peers.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).context("no peer")?;
    table::compare(
        "Peak memory of the process tree, MiB",
        peak(Agent::Steading)?,
        leanest,
        theirs,
        1.0 / 8.0,
    );
    Ok(())
}

/// It takes many minutes, because a peer's steps slow down.
pub fn compare_long(scene: &Scene) -> Result<()> {
    table::heading("Long work");
    let peers = [("pi", Agent::Pi), ("Claude Code --bare", Agent::ClaudeBare)];
    peers.iter().try_for_each(|(_, peer)| peer.run(scene, &scene.small, LONG, false).map(drop))?;
    let peak = |steps| {
        let peaks = (0..3).map(|_| Ok(Agent::Steading.run(scene, &scene.small, steps, true)?.peak_memory));
        peaks.collect::<Result<_>>().map(median)
    };
    // The long session comes last, because the latest one is resumed.
    let short = peak(500)?;
    table::compare("Peak memory in 5,000 steps, MiB", peak(LONG)?, "Its own in 500", short, 1.2);

    let resume =
        |agent: Agent| anyhow::Ok(agent.attend(scene, &scene.small, 0, Manner::Resumed)?.first_request);
    for (name, peer) in peers {
        // In turns, so that both feel the same load.
        let rounds = (0..3 * RUNS).map(|_| Ok((resume(Agent::Steading)?, resume(peer)?)));
        let (ours, theirs) = rounds.collect::<Result<(Vec<_>, Vec<_>)>>()?;
        let measure = "Resume after 5,000 steps, to the first request, ms";
        table::compare(measure, median(ours), name, median(theirs), 0.1);
    }
    Ok(())
}

pub fn compare_plugins(scene: &Scene) -> Result<()> {
    table::heading("Plugins");
    let figures = |housing| {
        let runs = (0..=RUNS).map(|_| Agent::Plugged(housing).run(scene, &scene.small, 50, false));
        let runs = runs.skip(1).collect::<Result<Vec<_>>>()?;
        let first = median(runs.iter().map(|run| run.first_request + run.steps[0]).collect());
        anyhow::Ok((first, median(runs.iter().map(|run| median(run.steps.clone())).collect())))
    };
    let (ours, theirs) = (figures(Housing::Ours)?, figures(Housing::None)?);
    table::compare("Start to a plugin's first result, ms", ours.0, "Claude Code --bare", theirs.0, 0.5);
    table::compare("A step that calls a plugin, ms", ours.1, "Claude Code --bare", theirs.1, 0.5);
    Ok(())
}

pub fn time_subagents(scene: &Scene) -> Result<()> {
    table::heading("Subagents");
    let server =
        Server::answering(|request| match request.json()["messages"].as_array().map(Vec::as_slice) {
            Some([_, task]) if task["content"] == TASK => {
                testkit::calls(&vec![("subagent", json!({ "task": "Wait." })); 8])
            }
            Some([_, _]) => {
                std::thread::sleep(std::time::Duration::from_secs(1));
                testkit::say("Waited.")
            }
            _ => testkit::say("Done."),
        })?;
    let runs =
        (0..RUNS).map(|_| time(&mut Agent::Steading.command(scene, &scene.small, &server.url, false)?));
    let whole = median(runs.collect::<Result<_>>()?);
    table::compare("A whole run with eight that each wait a second, ms", whole, "One wait", 1000.0, 2.0);
    Ok(())
}

impl Agent {
    /// Sampling memory costs time, so a run that does it is not used for times.
    pub fn run(self, scene: &Scene, folder: &Path, steps: usize, watch_memory: bool) -> Result<Run> {
        self.attend(scene, folder, steps, if watch_memory { Manner::Watched } else { Manner::Timed })
    }

    fn attend(self, scene: &Scene, folder: &Path, steps: usize, manner: Manner) -> Result<Run> {
        let arrivals = Arc::new(Mutex::new(Vec::new()));
        let seen = arrivals.clone();
        let server = Server::answering(move |request| {
            if request.body.is_empty() {
                return testkit::refuse(404, "only completions are served");
            }
            // A request for a summary is no step.
            if memchr::memmem::find(&request.body, b"\"tools\"").is_none() {
                return testkit::say("The checks have been run many times.");
            }
            let mut seen = seen.lock().unwrap_or_else(PoisonError::into_inner);
            seen.push((request.arrived, request.body.len()));
            if matches!(self, Self::Plugged(_)) && seen.len() == 2 && !request.text().contains("Noted.") {
                return testkit::refuse(400, "the plugin was not called");
            }
            if seen.len() > steps { testkit::say("Done.") } else { self.step(seen.len()) }
        })?;
        let mut command = self.command(scene, folder, &server.url, manner == Manner::Resumed)?;
        command.stderr(Stdio::from(std::fs::File::create(scene.path("errors"))?));
        let began = Instant::now();
        let mut child = command
            .spawn()
            .with_context(|| format!("could not run {self:?}; scripts/bench installs the peers"))?;
        let peak_memory = if manner == Manner::Watched { memory::peak_until_exit(&mut child)? } else { 0.0 };
        let status = child.wait()?;
        let arrivals = arrivals.lock().unwrap_or_else(PoisonError::into_inner);
        let errors = fs_err::read_to_string(scene.path("errors"))?;
        ensure!(
            status.success() && arrivals.len() == steps + 1,
            "{self:?} made {} requests, then {status}: {errors}",
            arrivals.len()
        );
        if self.works_on_a_copy() && !matches!(self, Self::Steading) {
            time(scene.command(STEADING, folder).arg("apply"))?;
        }
        let marker = folder.join("ran");
        ensure!(
            matches!(self, Self::Steading | Self::Plugged(_))
                || steps == 0
                || std::fs::remove_file(marker).is_ok(),
            "{self:?} ran no command: {errors}"
        );
        let steps = arrivals.windows(2).map(|pair| milliseconds(pair[1].0 - pair[0].0)).collect();
        Ok(Run {
            first_request: milliseconds(arrivals[0].0 - began),
            first_bytes: arrivals[0].1,
            steps,
            peak_memory,
        })
    }

    fn works_on_a_copy(self) -> bool {
        use Housing::Ours;
        matches!(self, Self::Steading | Self::Codex(Ours) | Self::Claude(Ours) | Self::Gemini(Ours))
    }

    /// A peer's first command leaves a mark, to show that its calls really run.
    fn step(self, number: usize) -> Answer {
        let command = match self {
            _ if number == 1 && !matches!(self, Self::Steading) => "touch ran",
            // It ends a run that repeats one call.
            Self::Gemini(_) => &format!("true {number}"),
            _ => "true",
        };
        let (tool, argument) = match self {
            Self::Plugged(Housing::Ours) => ("notes__add", "text"),
            Self::Plugged(_) => ("mcp__notes__add", "text"),
            Self::Steading => ("shell", "command"),
            Self::Codex(_) => ("exec_command", "cmd"),
            Self::Gemini(_) => ("run_shell_command", "command"),
            Self::Pi => ("bash", "command"),
            Self::ClaudeBare | Self::Claude(_) => ("Bash", "command"),
        };
        testkit::calls(&[(tool, json!({ argument: command }))])
    }

    fn command(self, scene: &Scene, folder: &Path, url: &str, resumes: bool) -> Result<Command> {
        let (python, plugin) =
            ("/usr/bin/python3", concat!(env!("CARGO_MANIFEST_DIR"), "/examples/plugin/notes.py"));
        let servers = json!({ "mcpServers": { "notes": { "command": python, "args": [plugin] } } });
        let servers = format!("--mcp-config={servers}");
        let (program, arguments): (_, &[&str]) = match self {
            Self::Plugged(Housing::Ours) => {
                scene.model("openai", url)?;
                let config = fs_err::read_to_string(scene.path("steading/config.toml"))?;
                scene.write(
                    "steading/config.toml",
                    &format!("{config}[plugins.notes]\ncommand = {}", json!([python, plugin])),
                )?;
                (STEADING, &["run"])
            }
            Self::Plugged(_) => ("claude", &["--bare", &servers, "--allowedTools=mcp__notes", "-p"]),
            Self::Steading => {
                scene.model("openai", url)?;
                (STEADING, &[if resumes { "resume" } else { "run" }, "--max-steps", "9999"])
            }
            Self::Codex(Housing::Ours) => scene
                .model("openai-responses", url)
                .map(|()| (STEADING, &["exec", "--", "codex", "exec"][..]))?,
            Self::Claude(Housing::Ours) => {
                scene.model("anthropic", url).map(|()| (STEADING, &["exec", "--", "claude", "-p"][..]))?
            }
            Self::Gemini(Housing::Ours) => {
                scene.model("gemini", url).map(|()| (STEADING, &["exec", "--", "gemini", "-p"][..]))?
            }
            Self::Claude(Housing::None) => ("claude", &["--dangerously-skip-permissions", "-p"]),
            Self::Claude(Housing::ItsOwn) => (
                "claude",
                &[
                    "--settings",
                    r#"{"sandbox":{"enabled":true,"failIfUnavailable":true}}"#,
                    "--dangerously-skip-permissions",
                    "-p",
                ],
            ),
            Self::Gemini(_) => {
                let quiet = json!({
                    "privacy": { "usageStatisticsEnabled": false },
                    "security": { "auth": { "selectedType": "gemini-api-key" } },
                });
                scene.write("home/.gemini/settings.json", &quiet.to_string())?;
                ("gemini", &["--model", "gpt-5", "--yolo", "--skip-trust", "-p"])
            }
            Self::Codex(housing) => {
                let provider = format!("name = 'bench'\nbase_url = '{url}/v1'\nwire_api = 'responses'");
                let quiet = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\nfeatures.apps = false";
                let config = format!(
                    "model = 'gpt-5'\nmodel_provider = 'bench'\n{quiet}\n[model_providers.bench]\n{provider}\n"
                );
                scene.write("home/.codex/config.toml", &config)?;
                (
                    "codex",
                    &[
                        "exec",
                        "--sandbox",
                        if housing == Housing::None { "danger-full-access" } else { "workspace-write" },
                    ],
                )
            }
            Self::Pi => {
                let models = json!([{ "id": "bench", "contextWindow": 1_000_000 }]);
                let provider = json!({ "baseUrl": format!("{url}/v1"), "api": "openai-completions", "apiKey": "x", "models": models });
                scene.write(
                    "home/.pi/agent/models.json",
                    &json!({ "providers": { "bench": provider } }).to_string(),
                )?;
                ("pi", &["--offline", "--model", "bench/bench", "-p"])
            }
            Self::ClaudeBare => {
                ("claude", &["--bare", "--allowedTools", "Bash", "--permission-mode", "acceptEdits", "-p"])
            }
        };
        let mut command = scene.command(program, folder);
        command.args((resumes && program != STEADING).then_some("--continue")).args(arguments).arg(TASK);
        if program != STEADING {
            command.envs([
                ("ANTHROPIC_BASE_URL", url),
                ("ANTHROPIC_API_KEY", "x"),
                ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
                ("IS_SANDBOX", "1"),
                ("GOOGLE_GEMINI_BASE_URL", url),
                ("GEMINI_API_KEY", "x"),
            ]);
        }
        if matches!(self, Self::Claude(_)) && program != STEADING {
            // With a home below /var/tmp it does without a guard that it otherwise runs at each step.
            let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("claude");
            workspace::remove_tree(&home)?;
            fs_err::create_dir_all(&home)?;
            command.env("HOME", home).env("ANTHROPIC_MODEL", "gpt-5");
        }
        Ok(command)
    }
}
