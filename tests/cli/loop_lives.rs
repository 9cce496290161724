//! Loops that are detached, that race, and that work in named sandboxes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{Pid, Signal};
use testkit::{Request, Server, say, shell};

use crate::loops::{SIGNAL, TICK, iterations};
use crate::processes::{all, pid, read};
use crate::rig::{Ran, Rig, assert_holds, wait_until, write};
use crate::terminal::Terminal;

pub fn has_run(request: &Request) -> bool {
    request.json()["messages"].as_array().unwrap().last().unwrap()["role"] == "tool"
}

/// Its second iteration hangs until the result is set.
fn stuck(rig: &mut Rig) -> (Server, Arc<AtomicBool>) {
    let is_free = Arc::new(AtomicBool::new(false));
    let seen = is_free.clone();
    let server =
        Server::answering(move |request| match (request.text().contains("iteration 1 "), has_run(request)) {
            (true, false) => shell("touch first"),
            (true, true) => say("One."),
            (false, true) => say("LOOP_COMPLETE"),
            _ => shell(if seen.load(Ordering::Relaxed) { "cp first second" } else { "sleep 600" }),
        });
    (rig.served_by(server.unwrap(), "openai", ""), is_free)
}

/// The detached process of this rig's.
pub fn supervisor(rig: &Rig, words: &str) -> Pid {
    let home = format!("STEADING_HOME={}\0", rig.data.display());
    let is_it = |process: &std::path::PathBuf| {
        read(process, "cmdline").contains(words) && read(process, "environ").contains(&home)
    };
    pid(&all().find(is_it).unwrap())
}

fn state(rig: &Rig) -> String {
    rig.steading(&["ls", "--json"]).lines().iter().find(|line| line["title"].is_string()).unwrap()["state"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn a_detached_loop_is_stopped_restarted_killed_revived_and_followed() {
    let mut rig = Rig::new();
    let (_server, is_free) = stuck(&mut rig);
    let hangs = |count| wait_until("it hangs", || rig.events_of("tool_call").len() == count);
    let id = rig.steading(&["loop", "Go.", "--detach"]).succeeded().stdout;
    hangs(2);
    rig.steading(&["loop", "--continue"]).exited(1).said(&["still running"]);
    rig.steading(&["loop", "--stop"]).succeeded();
    assert_eq!(state(&rig), "interrupted");
    rig.steading(&["loop", "--revive"]).succeeded().printed("");

    rig.steading(&["loop", "--continue", "--detach"]).succeeded().printed(&id);
    hangs(3);
    rustix::process::kill_process(supervisor(&rig, "loop\0--supervise"), Signal::KILL).unwrap();
    wait_until("it has crashed", || state(&rig) == "crashed" && rig.confined_processes().is_empty());
    is_free.store(true, Ordering::Relaxed);
    Ran::of(rig.command(&["loop", "--revive"]).current_dir("/")).succeeded().printed(&id);
    assert_holds(&rig.steading(&["log", "--follow"]).stdout, &["iteration 2: 2 files changed"]);
    assert_eq!(state(&rig), "done");
    rig.steading(&["loop", "--revive"]).succeeded().printed("");
}

#[test]
fn the_question_about_registries_is_settled_before_it_detaches() {
    let mut rig = Rig::new();
    let _server = rig.served_by(Server::answering(|_| say("LOOP_COMPLETE")).unwrap(), "openai", "");
    let registry = Server::answering(|_| testkit::refuse(404, "none")).unwrap();
    rig.fake_program("npm", &format!(r#"echo '{{"registry":"{}/"}}'"#, registry.url));
    rig.fake_program("pip3", "exit 1");
    write(&rig.project.join("package.json"), "{}");
    rig.steading(&["loop", "Go.", "-d"])
        .succeeded()
        .said(&["cannot install packages from 127.0.0.1", "allow --registries"]);
    rig.steading(&["log", "--follow"]);
    let terminal = Terminal::run(rig.command(&["loop", "Go.", "-d"]));
    terminal.wait_for("package registries");
    terminal.press("y\n");
    terminal.wait_for("--revive");
    rig.steading(&["log", "--follow"]);
    assert_holds(&rig.steading(&["allow", "--list"]).stdout, &[&registry.url]);
    assert!(!rig.steading(&["loop", "Go.", "-d"]).succeeded().stderr.contains("cannot install"));
    rig.steading(&["log", "--follow"]);
}

/// `slow` hangs, `wrong` never passes, and `good` passes in its second iteration.
fn racers(rig: &mut Rig) -> Server {
    let server = Server::answering(|request| match request.json()["model"].as_str().unwrap() {
        _ if has_run(request) => say("Tried."),
        "slow" => shell("touch slow; sleep 600"),
        "good" if request.text().contains("iteration 2 ") => shell("touch answer"),
        _ => shell("mktemp -p . try.XXXX"),
    });
    rig.served_by(server.unwrap(), "openai", "")
}

#[test]
fn a_race_keeps_the_first_to_pass_and_shows_the_rest() {
    let mut rig = Rig::new();
    let _server = racers(&mut rig);
    let ran = rig
        .steading(&[
            "loop",
            "Go.",
            "--check",
            "ls answer",
            "--race",
            "3",
            "--model",
            "test/slow,test/good,test/wrong",
        ])
        .succeeded();
    let rows: Vec<Vec<_>> = ran.stdout.lines().skip(1).map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows.iter().map(|row| row[2]).collect::<Vec<_>>(), ["stopped", "won", "stopped"]);
    assert_holds(&rig.steading(&["diff", rows[0][1]]).stdout, &["slow"]);
    rig.apply();
    assert_eq!(rig.sh("ls answer; ls try.* | wc -l; [ ! -e slow ]"), "answer\n1\n");
    rig.steading(&["apply"]).said(&["no unapplied changes"]);
    assert!(rig.confined_processes().is_empty());
}

#[test]
fn a_race_detaches_without_an_attempt_that_cannot_start() {
    let mut rig = Rig::new();
    let _server = racers(&mut rig);
    let description = "api = 'openai'\nvariables = { BASE = '{url}/v1' }\narguments = [['go']]";
    write(&rig.data.join("vendors/absent.toml"), description);
    let ran = rig
        .steading(&["loop", "Go.", "--check=false", "--agent=builtin,absent", "--model=test/slow", "-d"])
        .succeeded()
        .said(&["1 attempt could not start"]);
    rig.steading(&["loop", "--stop"]).succeeded().said(&["Stopped", ran.stdout.trim()]);
    wait_until("it has stopped", || rig.confined_processes().is_empty());
}

#[test]
fn a_grant_for_a_session_in_a_named_sandbox_goes_to_that_sandbox() {
    let mut rig = Rig::new();
    let _server = racers(&mut rig);
    rig.up("box");
    rig.steading(&["loop", "Go.", "--in", "box", "--model", "test/slow", "-d"]).succeeded();
    let granted = rig.steading(&["allow", "--once", "--json", "GET https://example.test/**"]);
    rig.steading(&["loop", "--stop"]).succeeded();
    let scope = format!("session {}", rig.listed("box")["id"].as_str().unwrap());
    assert_eq!(granted.succeeded().lines()[0]["scope"], scope.as_str());
}

#[test]
fn a_race_s_attempts_share_one_budget() {
    let mut rig = Rig::new();
    let _server = racers(&mut rig);
    let ran = rig
        .steading(&["loop", "Go.", "--check", "false", "--race", "3", "--max-cost", "0.05", "--json"])
        .exited(3);
    let attempts = ran.lines().pop().unwrap()["attempts"].as_array().unwrap().clone();
    let spent: f64 = attempts.iter().map(|attempt| attempt["cost"].as_f64().unwrap_or(0.0)).sum();
    assert!((0.03..=0.05).contains(&spent), "{spent}");
}

#[test]
fn a_race_in_a_named_sandbox_forks_it() {
    let mut rig = Rig::new();
    let _server = racers(&mut rig);
    rig.up("box");
    rig.within("box", "touch earlier");
    let ran = rig.steading(&[
        "loop",
        "Go.",
        "--in",
        "box",
        "--check",
        "ls answer earlier",
        "--model",
        "test/slow,test/good",
        "--json",
    ]);
    let attempts = ran.succeeded().lines().pop().unwrap()["attempts"].clone();
    let name = |place: usize| attempts[place]["sandbox"].as_str().unwrap();
    assert_eq!(rig.listed(name(0))["state"], "stopped");
    assert_eq!(
        (rig.within(name(1), "ls answer"), rig.within("box", "ls")),
        ("answer\n".into(), "README\nearlier\nsrc\n".into())
    );
}

#[test]
fn in_a_named_sandbox_the_check_spans_its_repositories_and_protects_what_was_written_there() {
    let mut rig = Rig::new();
    let script =
        [("echo 'exit 0' > check.sh; : > library/test_it.sh", "a"), ("echo 42 > library/answer", "b")];
    let _server = rig.model("openai", "", iterations(&script));
    rig.sh("git init -q ../library; cd ../library; echo 'grep 42 library/answer' > test_it.sh; git add .; git commit -qm first");
    rig.trust(&format!(
        "[sandbox]\nmounts = ['{0}']\nsetup = ['touch ~/set-up']\n[[repositories]]\nurl = '{0}'",
        rig.outside("library").display()
    ));
    rig.up("box");
    rig.within("box", "echo 'ls ~/set-up && sh library/test_it.sh' > check.sh");
    let ran = rig.steading(&["loop", "Go.", "--in", "box", "--check", "sh check.sh"]).succeeded();
    ran.said(&["protected: check.sh, library/test_it.sh", "the check failed", "iteration 2"]);
}

#[test]
fn sync_updates_a_running_loop_s_plan_and_settings() {
    let mut rig = Rig::new();
    rig.ralph("", "- [ ] a\n\nand\n\nthen\n\n- [ ] dropped\n");
    let first = format!("{TICK}; touch ~/waiting; until [ -e ~/go ]; do sleep 0.01; done");
    let _server = rig.model("openai", "", iterations(&[(&first, "One."), ("", SIGNAL)]));
    rig.up("box");
    let child = rig.command(&["loop", "--in", "box"]).spawn().unwrap();
    rig.within("box", "until [ -e ~/waiting ]; do sleep 0.01; done");
    rig.sh("sed -i /dropped/d .ralph/fix_plan.md; echo 'New orders.' > .ralph/PROMPT.md");
    rig.steading(&["sync"]).succeeded();
    rig.within("box", "touch ~/go");
    Ran::after(child).succeeded().said(&["synced"]);
    assert!(rig.briefings()[1].starts_with("New orders."));
}
