//! `resume`, `rewind` and `fork`.

use std::collections::HashSet;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use testkit::{Server, calls, say, shell};

use crate::processes::{kill, marked_seconds, signal, sleeper};
use crate::rig::{APIS, Ran, Rig, assert_holds, wait_until, write};

fn changed(rig: &Rig) -> String {
    rig.steading(&["diff"]).succeeded().stdout
}

fn a_session_goes_on_with_its_files_and_commits_and_goes_back_with_them(mut rig: Rig) {
    let first = "echo one > a; git add a; git commit -qm second; rm README; echo two > b";
    let second = "cat a b; ls README 2> /dev/null; git log --format=%s; git status --short; echo later > b";
    let replies = vec![shell(first), say("One."), shell(second), say("Two."), shell("cat b"), say("Three.")];
    let server = rig.model("openai", "", replies);
    rig.steading(&["run", "first task"]).printed("One.\n");
    rig.steading(&["resume", "second task"]).printed("Two.\n");
    assert_holds(&rig.results()[1], &["one\ntwo\nsecond\nfirst\n D README\n?? b"]);
    rig.steading(&["rewind", "1"]).succeeded().said(&["second task"]);
    rig.steading(&["resume", "third task"]).printed("Three.\n");
    assert_holds(&rig.results()[2], &["two"]);
    let request = server.requests()[5].text();
    assert!(request.contains("first task") && !request.contains("second task"));
    rig.apply().succeeded();
    assert_eq!(rig.sh("cat a b; git log --format=%s"), "one\ntwo\nsecond\nfirst\n");
}

on_backends!([bwrap, qemu, firecracker, kubernetes] a_session_goes_on_with_its_files_and_commits_and_goes_back_with_them);

#[test]
fn a_resumed_request_extends_the_last_one_in_every_api() {
    for api in APIS {
        let mut rig = Rig::new();
        let server = rig.model(api, "", vec![shell("echo seen"), say("One."), say("Two.")]);
        rig.steading(&["run", "first"]).succeeded();
        rig.steading(&["resume"]).exited(2).said(&["has finished its turn"]);
        rig.steading(&["resume", "second"]).printed("Two.\n");
        let turns = |index: usize| {
            let body = server.requests()[index].json();
            ["messages", "input", "contents"].iter().find_map(|key| body[key].as_array().cloned()).unwrap()
        };
        // The cache marker moves on from the last of them.
        let stable = turns(1).len() - 1;
        assert_eq!(turns(2).len(), stable + 3, "{api}");
        assert_eq!(turns(1)[1..stable], turns(2)[1..stable], "{api}");
    }
}

#[test]
fn a_rewind_can_be_undone_and_goes_no_further_than_the_start() {
    let mut rig = Rig::new();
    let replies = vec![shell("echo one > a"), say("One."), shell("echo two > a"), say("Two.")];
    let _server = rig.model("openai", "", replies);
    rig.steading(&["run", "first"]).succeeded();
    rig.steading(&["rewind", "--undo"]).exited(1).said(&["no rewind to undo"]);
    rig.steading(&["resume", "second"]).succeeded();
    rig.steading(&["rewind", "3"]).exited(2).said(&["only 2 turns"]);
    rig.steading(&["rewind", "2"]).succeeded();
    assert_eq!(changed(&rig), "");
    rig.steading(&["rewind", "--undo"]).succeeded();
    assert_holds(&changed(&rig), &["+two"]);
    rig.steading(&["rewind"]).succeeded();
    assert_holds(&changed(&rig), &["+one"]);
}

#[test]
fn a_recording_plays_on_and_work_in_place_is_neither_rewound_nor_begun_halfway() {
    let rig = Rig::new();
    write(&rig.outside("saved.jsonl"), r#"{"text": "One."} {"text": "Two."}"#);
    rig.steading(&["run", "--model", "replay/../saved.jsonl", "first"]).printed("One.\n");
    rig.steading(&["resume", "--in-place", "second"]).exited(2).said(&["works on a copy"]);
    rig.steading(&["resume", "second"]).printed("Two.\n");
    rig.steading(&["run", "--in-place", "--model", "replay/../saved.jsonl", "first"]).succeeded();
    rig.steading(&["rewind"]).exited(1).said(&["worked in place"]);
}

#[test]
fn a_rewind_lists_the_outside_writes_of_the_turns_that_it_takes_back() {
    let (mut rig, site) = (Rig::new(), Server::script(vec![say(""); 2]).unwrap());
    let post = |path| shell(&format!("curl -s --noproxy '' -d x {}/{path}", site.url));
    let _server = rig.model("openai", "", vec![post("earlier"), say("One."), post("later"), say("Two.")]);
    rig.steading(&["run", "--allow", &format!("POST {}/**", site.url), "first"]).succeeded();
    rig.steading(&["resume", "second"]).succeeded();
    let ran = rig.steading(&["rewind"]).succeeded().said(&["cannot be taken back", "/later"]);
    assert!(!ran.stderr.contains("/earlier"), "{}", ran.stderr);
}

#[test]
fn a_fork_goes_its_own_way() {
    let mut rig = Rig::new();
    let replies = vec![shell("echo one > a"), say("One."), shell("echo two >> a"), say("Two.")];
    let server = rig.model("openai", "", replies);
    rig.steading(&["run", "first"]).succeeded();
    let source = rig.events()[0]["session"].as_str().unwrap().to_owned();
    let fork = rig.steading(&["fork"]).succeeded().stdout.trim().to_owned();
    rig.steading(&["resume", "second"]).succeeded();
    assert_holds(&server.requests()[2].text(), &["first", "One.", "second"]);
    assert!(rig.steading(&["diff", &source]).stdout.ends_with("+one\n"));
    assert!(rig.steading(&["diff", &fork]).stdout.ends_with("+one\n+two\n"));
}

#[test]
fn a_session_goes_on_after_an_apply_and_beside_the_person_s_own_edits() {
    let mut rig = Rig::new();
    let replies = vec![
        shell("echo one > a"),
        say("One."),
        shell("echo two >> a; sed -i 1s/.*/agent/ src/numbers"),
        say("Two."),
        shell("echo three >> a"),
        say("Three."),
    ];
    let _server = rig.model("openai", "", replies);
    rig.steading(&["run", "first"]).succeeded();
    rig.apply().succeeded();
    rig.steading(&["resume", "second"]).succeeded();
    rig.sh("sed -i 20s/.*/person/ src/numbers; echo mine > README");
    rig.steading(&["resume", "third"]).succeeded();
    rig.apply().succeeded();
    assert_eq!(rig.sh("cat a README; sed -n '1p;20p' src/numbers"), "one\ntwo\nthree\nmine\nagent\nperson\n");
}

#[test]
fn a_question_with_nobody_there_is_answered_by_resume() {
    let mut rig = Rig::new();
    let server =
        rig.model("openai", "", vec![calls(&[("ask", json!({ "question": "Which?" }))]), say("Done.")]);
    rig.steading(&["run", "task"]).exited(4);
    rig.steading(&["resume", "the blue one"]).printed("Done.\n");
    let messages = server.requests()[1].json()["messages"].take();
    assert_eq!((&messages[3]["role"], &messages[3]["content"]), (&json!("tool"), &json!("the blue one")));
}

#[test]
fn a_command_that_was_cut_off_is_not_run_again_and_its_files_are_there() {
    for stop in [Signal::INT, Signal::KILL] {
        let (mut rig, seconds) = (Rig::new(), marked_seconds());
        let slow = shell(&format!("echo ran >> count; sleep {seconds}"));
        let server = rig.model("openai", "", vec![slow, shell("cat count"), say("Done.")]);
        let child = rig.command(&["run", "task"]).spawn().unwrap();
        wait_until("the command runs", || sleeper(&seconds).is_some());
        signal(&child, stop);
        Ran::after(child);
        wait_until("the command has ended", || sleeper(&seconds).is_none());
        rig.steading(&["resume"]).printed("Done.\n");
        assert_valid(&server.requests()[1].json());
        assert_eq!(rig.results().last().unwrap(), "ran\n[exit code 0]");
    }
}

#[test]
fn a_checkpoint_during_a_turn_outlasts_the_workspace() {
    let mut rig = Rig::new();
    let _server =
        rig.model("openai", "[agent]\ncheckpoint_seconds = 1", vec![shell("echo early > a; sleep 600")]);
    let child = rig.command(&["run", "task"]).spawn().unwrap();
    wait_until("a checkpoint is taken", || {
        !rig.sh("find ../data -name checkpoint.json 2> /dev/null || :").is_empty()
    });
    kill(child);
    rig.sh("rm -r ../data/sessions/*/workspace");
    assert_holds(&changed(&rig), &["+early"]);
}

#[test]
fn a_session_goes_on_with_another_model_and_back_end_and_hears_what_is_gone() {
    let mut rig = Rig::new();
    let first = shell("echo one > a; mkdir node_modules; touch node_modules/left");
    let server =
        rig.model("openai", "", vec![first, say("One."), shell("cat a"), say("Two."), say("Three.")]);
    rig.steading(&["run", "first"]).succeeded();
    rig.steading(&["resume", "--model", "test/other", "--sandbox", "host", "second"]).said(&["no isolation"]);
    rig.steading(&["resume", "third"]).printed("Three.\n").said(&["no isolation"]);
    let requests = server.requests();
    assert_eq!([1, 2, 4].map(|n| requests[n].json()["model"] == "other"), [false, true, true]);
    assert_eq!(rig.results()[1], "one\n[exit code 0]");
    assert_eq!(requests[4].text().matches("is gone: node_modules/").count(), 1);
}

/// Each call has one result, straight after it.
pub fn assert_valid(request: &Value) {
    let mut open = HashSet::new();
    for message in request["messages"].as_array().unwrap() {
        if message["role"] == "tool" {
            assert!(open.remove(&message["tool_call_id"]), "{request}");
        } else {
            assert!(open.is_empty(), "{request}");
            open.extend(message["tool_calls"].as_array().into_iter().flatten().map(|call| &call["id"]));
        }
    }
    assert!(open.is_empty(), "{request}");
}

#[test]
fn two_hundred_kills_each_resume_to_a_valid_history_with_no_command_run_twice() {
    let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(5));
    let step = AtomicUsize::new(0);
    let server = Server::answering(move |request| {
        assert_valid(&request.json());
        if request.text().contains("now finish") {
            return say("Done.");
        }
        shell(&format!("echo {} >> steps; sleep 0.01", step.fetch_add(1, Ordering::Relaxed)))
    });
    let _server = rig.served_by(server.unwrap(), "openai", "");
    rig.steading(&["run", "--max-steps", "1", "task"]).exited(3);
    for _ in 0..200 {
        let mut child = rig.command(&["resume"]).stdout(Stdio::null()).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(random.u64(0..250)));
        child.kill().unwrap();
        let ran = Ran::after(child);
        assert!(!ran.stderr.contains("error:"), "{}", ran.stderr);
    }
    rig.steading(&["resume", "now finish"]).printed("Done.\n");
    let finished =
        rig.events().iter().filter(|event| event["type"] == "tool_result" && event["failed"] != true).count();
    rig.apply().succeeded();
    let steps: Vec<usize> = rig.sh("cat steps").lines().map(|line| line.parse().unwrap()).collect();
    assert!(steps.is_sorted_by(|a, b| a < b), "{steps:?}");
    assert!(steps.len() >= finished, "{} of {finished} finished commands left their line", steps.len());
}
