//! What keeps a weak model on course.

use serde_json::json;
use testkit::{calls, refuse, say};

use crate::rig::{Rig, assert_holds};

const FORCED: &str = "[agent]\nforced_tool_use = true";

#[test]
fn plain_text_is_nudged_and_a_provider_that_refuses_forcing_is_asked_without() {
    let mut rig = Rig::new();
    let respond = calls(&[("respond", json!({ "text": "The answer" }))]);
    let refusal = refuse(400, "tool_choice 'required' is incompatible with thinking enabled");
    let server = rig.model("openai", FORCED, vec![refusal, say("Chatter"), respond.clone(), respond]);
    rig.steading(&["run", "task"]).printed("The answer\n");
    rig.steading(&["run", "the refusal is remembered"]).succeeded();
    let requests = server.requests();
    assert_eq!(
        requests.iter().map(|one| one.json()["tool_choice"] == "required").collect::<Vec<_>>(),
        [true, false, false, false]
    );
    assert_holds(&requests[2].text(), &["Nobody sees plain text"]);
}

#[test]
fn after_two_nudges_the_text_counts() {
    let mut rig = Rig::new();
    let _server = rig.model("openai", FORCED, vec![say("One"), say("Two"), say("Three"), say("Four")]);
    rig.steading(&["run", "task"]).printed("Three\n");
}

#[test]
fn a_tool_that_fails_three_times_is_withdrawn_until_the_next_turn() {
    let mut rig = Rig::new();
    let mut replies: Vec<_> = ["a", "b", "c"].map(|path| calls(&[("read", json!({ "path": path }))])).into();
    replies.extend([say("One."), say("Two.")]);
    let server = rig.model("openai", "", replies);
    rig.steading(&["run", "task"]).succeeded();
    assert_holds(&rig.results()[2], &["withdrawn"]);
    rig.steading(&["resume", "again"]).succeeded();
    let offers =
        |request: &testkit::Request| request.json()["tools"].to_string().contains(r#""name":"read""#);
    assert_eq!(server.requests().iter().map(offers).collect::<Vec<_>>(), [true, true, true, false, true]);
}

#[test]
fn a_model_without_tools_calls_them_in_its_text() {
    let mut rig = Rig::new();
    let call = r#"<tool_call>{"name": "shell", "arguments": {"command": "echo $((6*7))"}}</tool_call>"#;
    let server = rig.model("openai", "", vec![say(call), say("Done.")]);
    rig.configure("tool_calls = 'prompt'", "price");
    rig.steading(&["run", "task"]).printed("Done.\n");
    assert_eq!(rig.results(), ["42\n[exit code 0]"]);
    assert!(server.requests().iter().all(|request| request.json()["tools"].is_null()));
}
