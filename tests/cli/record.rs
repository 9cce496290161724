//! The log, the list of sessions, and recordings.

use testkit::{say, shell};

use crate::processes::{marked_seconds, signal, sleeper};
use crate::rig::{Ran, Rig, assert_holds, start_until_output, wait_until, write};

#[test]
fn json_output_is_the_log_and_pipes_get_plain_text() {
    let mut rig = Rig::new();
    let _server =
        rig.model("openai", "", vec![shell(r"printf '\033[31mred\033[0m\n'; touch a"), say("Done.")]);
    let events = rig.steading(&["run", "--json", "task"]).succeeded().lines();
    assert_eq!(events, rig.events());
    let types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    assert_eq!(
        types,
        [
            "started",
            "message",
            "preamble",
            "reply",
            "tool_call",
            "tool_result",
            "reply",
            "checkpoint",
            "ended"
        ]
    );

    let log = rig.steading(&["log"]).stdout;
    assert_holds(
        &log,
        &["> task\n$ printf", "  │ red\nDone.\n1 file changed\n2 steps · 2200 tokens · $0.0090\n"],
    );
    assert!(!log.contains('\x1b'));
    assert_holds(&rig.steading(&["ls"]).stdout, &["done   unapplied  $0.0090  project  task"]);
}

#[test]
fn exec_can_report_as_json_too() {
    let events =
        Rig::new().steading(&["exec", "--json", "--", "sh", "-c", "echo é; exit 5"]).exited(5).lines();
    assert!(events.iter().any(|event| event["stream"] == "stdout" && event["text"] == "é\n"));
    assert_eq!(events.last().unwrap()["exit_code"], 5);
}

#[test]
fn follow_prints_until_the_session_ends() {
    let (rig, seconds) = (Rig::new(), marked_seconds());
    let session = rig.command(&["exec", "sleep", &seconds]).spawn().unwrap();
    wait_until("the command runs", || sleeper(&seconds).is_some());
    let follower = start_until_output(&mut rig.command(&["log", "--follow"]));
    signal(&session, rustix::process::Signal::TERM);
    Ran::after(session).exited(143);
    assert_holds(&Ran::after(follower).succeeded().stdout, &["exit code 143"]);
}

#[test]
fn an_exported_session_replays_to_the_same_changes_without_a_model() {
    let mut rig = Rig::new();
    let _server = rig.model("gemini", "", vec![shell("echo replayed >> README"), say("Done.")]);
    rig.steading(&["run", "task"]).succeeded();
    let (patch, recording) = (rig.steading(&["diff"]).stdout, rig.steading(&["log", "--replay"]).stdout);
    rig.config("");
    write(&rig.outside("saved.jsonl"), &format!("\u{feff}{}", recording.replace('\n', "\r\n\r\n")));
    rig.steading(&["run", "--model", "replay/../saved.jsonl", "again"])
        .succeeded()
        .printed("Done.\n")
        .said(&["recording"]);
    rig.steading(&["diff"]).printed(&patch);

    write(&rig.outside("saved.jsonl"), "{\"text\": \"a\"}\n{\"txet\": \"b\"}\n");
    rig.steading(&["run", "--model", "replay/../saved.jsonl", "again"])
        .exited(2)
        .said(&["txet", "line 2", "hint:"]);
}

#[test]
fn the_readme_s_tour_works() {
    let rig = Rig::plain();
    write(&rig.project.join("prices.sh"), include_str!("../../examples/tour/prices.sh"));
    write(&rig.project.join("test.sh"), include_str!("../../examples/tour/test.sh"));
    write(&rig.project.join("recording.jsonl"), include_str!("../../examples/tour/recording.jsonl"));
    rig.sh("! sh test.sh || exit 1; $STEADING run --model replay/recording.jsonl 'fix the failing test'; $STEADING apply; sh test.sh");
}

#[test]
fn without_steading_home_the_xdg_folders_are_used() {
    let mut rig = Rig::new();
    rig.set("STEADING_HOME", "");
    write(&rig.home.join(".config/steading/config.toml"), "sandbox.backend = 'host'");
    rig.inside("true").said(&["no isolation"]);
    assert_eq!(rig.sh("cd ~/.local/share; stat -c %a steading steading/log.db"), "700\n600\n");
}

#[test]
fn completions_name_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert_holds(
            &Rig::plain().steading(&["completions", shell]).succeeded().stdout,
            &["apply", "in-place"],
        );
    }
}
