//! Subagents. The model here answers by the task, since their requests come in any order.

use std::sync::Barrier;

use rustix::process::Signal;
use serde_json::{Value, json};
use testkit::{Answer, Server, calls, refuse, say, shell};

use crate::processes::{marked_seconds, signal, sleeper};
use crate::rig::{Ran, Rig, assert_holds, wait_until};

/// The parent hands out `assignments`. `child` gets a subagent's task, and its request.
fn delegate(
    rig: &mut Rig,
    more: &str,
    assignments: Vec<Value>,
    child: impl Fn(&str, &Value) -> Answer + Send + Sync + 'static,
) -> Server {
    let server = Server::answering(move |request| {
        let request = request.json();
        match request["messages"][1]["content"].as_str().unwrap() {
            "parent" if is_first(&request) => {
                calls(&assignments.iter().map(|one| ("subagent", one.clone())).collect::<Vec<_>>())
            }
            "parent" => say("Done."),
            task => child(task, &request),
        }
    });
    rig.served_by(server.unwrap(), "openai", more)
}

fn is_first(request: &Value) -> bool {
    request["messages"].as_array().unwrap().len() == 2
}

#[test]
fn eight_wait_on_the_model_together_and_one_that_fails_spares_the_rest() {
    let (mut rig, all) = (Rig::new(), Barrier::new(8));
    let assignments = (0..8).map(|task| json!({ "task": task.to_string() })).collect();
    let _server = delegate(&mut rig, "", assignments, move |task, _| {
        all.wait();
        if task == "3" { refuse(400, "no good") } else { say(&format!("report {task}")) }
    });
    rig.steading(&["run", "parent"]).printed("Done.\n");
    let results = rig.results();
    assert_eq!([&results[0], &results[7]], ["report 0", "report 7"]);
    assert_holds(&results[3], &["failed", "no good"]);
}

#[test]
fn one_cannot_recurse_or_ask_and_has_only_the_tools_and_steps_that_it_is_given() {
    let mut rig = Rig::new();
    let assignments = vec![
        json!({ "task": "tools" }),
        json!({ "task": "tools", "tools": ["read"] }),
        json!({ "task": "tools", "tools": ["write"] }),
        json!({ "task": "endless" }),
    ];
    let settings = "[tools]\nwrite = false\n[agent]\nsubagent_steps = 2";
    let _server = delegate(&mut rig, settings, assignments, |task, request| {
        let names = request["tools"]
            .as_array()
            .unwrap()
            .iter()
            .map(|tool| tool["function"]["name"].as_str().unwrap());
        if task == "tools" { say(&names.collect::<Vec<_>>().join(" ")) } else { shell("true") }
    });
    rig.steading(&["run", "parent"]).succeeded();
    let results = rig.results();
    assert!(results[0].contains("shell"));
    assert!(!results[0].split(' ').any(|name| ["subagent", "ask", "write"].contains(&name)));
    assert_eq!(results[1], "read");
    assert_holds(&results[2], &["cannot have the tool \"write\""]);
    assert_holds(&results[3], &["limit of 2 steps"]);
}

#[test]
fn those_with_a_worktree_do_not_see_each_other_and_their_changes_are_merged() {
    let mut rig = Rig::new();
    rig.sh("echo uncommitted > README");
    let assignments = ["1", "20"].map(|task| json!({ "task": task, "worktree": true }));
    let _server = delegate(&mut rig, "", assignments.into(), |line, request| {
        let edit = format!("cp README seen{line}; sed -i {line}s/.*/edited/ src/numbers");
        if is_first(request) {
            shell(&format!("case $PWD in */worktree-*) {edit}; esac"))
        } else {
            say("Edited.")
        }
    });
    rig.steading(&["run", "parent"]).succeeded();
    rig.apply().succeeded();
    assert_eq!(
        rig.sh("grep -c edited src/numbers; cat seen1 seen20; git log --format=%s"),
        "2\nuncommitted\nuncommitted\nfirst\n"
    );
}

#[test]
fn stopping_the_parent_stops_them() {
    let (mut rig, seconds) = (Rig::new(), marked_seconds());
    let sleep = shell(&format!("sleep {seconds}"));
    let _server = delegate(&mut rig, "", vec![json!({ "task": "wait" }); 2], move |_, _| sleep.clone());
    let child = rig.command(&["run", "parent"]).spawn().unwrap();
    wait_until("a subagent's command runs", || sleeper(&seconds).is_some());
    signal(&child, Signal::INT);
    Ran::after(child).exited(130);
    wait_until("their commands have ended", || sleeper(&seconds).is_none());
}

#[test]
fn each_stops_at_its_share_of_the_budget_and_the_parent_keeps_one() {
    let mut rig = Rig::new();
    let _server = delegate(&mut rig, "", vec![json!({ "task": "endless" }); 2], |_, _| shell("true"));
    // A reply costs $0.0045, so a third of what is left pays for 22 and starts one more.
    rig.steading(&["run", "--max-cost", "0.31", "parent"]).printed("Done.\n");
    assert_eq!(rig.results(), ["The subagent failed: it used up its share of the budget"; 2]);
    let replies = rig.events().iter().filter(|event| event["event"]["type"] == "reply").count();
    assert_eq!(replies, 2 * 23);
}
