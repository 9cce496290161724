//! The user's commands around a session and its calls.

use serde_json::{Value, json};
use testkit::{calls, say, shell};

use crate::plugins::{plugin, sh};
use crate::processes::{marked_seconds, sleeper};
use crate::rig::{Rig, assert_holds};

fn hook(on: &str, command: &str, more: &str) -> String {
    format!("[[hooks]]\non = '{on}'\ncommand = {}\n{more}\n", json!(command))
}

on_backends!([bwrap, qemu, firecracker, kubernetes] each_runs_at_its_moment_in_the_sandbox_and_hears_what_happens);

fn each_runs_at_its_moment_in_the_sandbox_and_hears_what_happens(mut rig: Rig) {
    let config =
        ["start", "before_tool", "after_tool", "end"].map(|on| hook(on, "cat >> heard", "")).concat();
    let _server = rig.model("openai", &config, vec![shell("wc -l < heard"), say("Done.")]);
    rig.steading(&["run", "task"]).succeeded();
    assert!(!rig.project.join("heard").exists());
    rig.apply();
    let heard: Vec<Value> = rig.sh("cat heard").lines().map(|line| line.parse().unwrap()).collect();
    let events: Vec<_> = heard.iter().map(|facts| facts["event"].as_str().unwrap()).collect();
    assert_eq!(events, ["start", "before_tool", "after_tool", "end"]);
    assert_eq!(
        (&heard[1]["tool"], &heard[1]["arguments"]["command"]),
        (&json!("shell"), &json!("wc -l < heard"))
    );
    assert_eq!((&heard[2]["result"], &heard[3]["outcome"]), (&json!("2\n[exit code 0]"), &json!("done")));
}

#[test]
fn a_refused_call_does_not_run_for_an_agent_a_subagent_or_a_plugin() {
    let mut rig = Rig::new();
    let guard = hook(
        "before_tool",
        "if grep -q forbidden; then echo not that; exit 2; fi",
        "tools = ['Shell', 'p__*']",
    );
    let config = guard + &plugin(&rig, "");
    let (refused, plugin_s) = (shell("touch forbidden"), sh("touch ~/forbidden"));
    let delegated = [calls(&[("subagent", json!({ "task": "go" }))]), refused.clone(), say("Could not.")];
    let last = [plugin_s, shell("ls forb*"), sh("ls ~"), say("Done.")];
    let _server = rig.model("openai", &config, [&vec![refused; 3][..], &delegated, &last].concat());
    rig.steading(&["run", "task"]).succeeded();
    let results = rig.results();
    assert_eq!(
        [&results[0], &results[4]],
        ["Not run: the user's hook refused it: not that (exit code 2)"; 2]
    );
    assert!(results[5].contains("No such file") && results[6] == "starts", "{results:?}");
}

#[test]
fn a_guard_that_hangs_or_is_missing_refuses_and_other_hooks_only_speak() {
    let (mut rig, seconds) = (Rig::new(), marked_seconds());
    let config = [
        hook("start", "echo no luck; exit 3", ""),
        hook("before_tool", &format!("sleep {seconds}"), "tools = ['shell']\ntimeout_seconds = 1"),
        "[[hooks]]\non = 'before_tool'\ncommand = ['no-such-guard']\ntools = ['read']\n".into(),
        hook("after_tool", r#"echo "check $STEADING_PATH""#, ""),
    ];
    let tries = [
        ("shell", json!({ "command": "true" })),
        ("read", json!({ "path": "a" })),
        ("write", json!({ "path": "a; b", "content": "" })),
    ];
    let _server = rig.model("openai", &config.concat(), vec![calls(&tries), say("Done.")]);
    rig.steading(&["run", "task"]).succeeded().said(&["a hook failed: no luck (exit code 3)"]);
    let results = rig.results();
    assert_eq!(
        (results[0].as_str(), sleeper(&seconds)),
        ("Not run: the user's hook refused it: (timed out after 1 s)", None)
    );
    assert_holds(&results[1], &["Not run", "command not found"]);
    assert!(results[2].ends_with("[The user's hook says: check a; b]"), "{results:?}");
}
