//! Staying within the context window.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::json;
use testkit::{Server, calls, refuse, say, shell};

use crate::rig::{Rig, assert_holds, write};

#[test]
fn a_long_run_fits_and_keeps_its_task_plan_instructions_open_file_and_newest_result() {
    let mut rig = Rig::new();
    write(&rig.project.join("AGENTS.md"), "Standing rule");
    let (step, last) = (AtomicUsize::new(0), Arc::new(Mutex::new(String::new())));
    let seen = last.clone();
    let server = Server::answering(move |request| {
        if request.body.len() > 60_000 {
            return refuse(400, "This model's maximum context length is 15000 tokens");
        }
        if request.text().contains("Summarise the work log") {
            return say("The gist");
        }
        *seen.lock().unwrap() = request.text();
        match step.fetch_add(1, Ordering::Relaxed) {
            0 => calls(&[("plan", json!({ "plan": "The plan" })), ("open", json!({ "path": "README" }))]),
            1 => shell("echo changed-$((6*7)) > README"),
            40 => say("Done."),
            step => shell(&format!(": {}; seq 500; echo result-$((1000+{step}))", "x".repeat(2000))),
        }
    });
    let _server = rig.served_by(server.unwrap(), "openai", "");
    rig.configure("context_window = 15000", "price");
    rig.steading(&["run", "The task"]).printed("Done.\n");
    let kept = ["The task", "The plan", "Standing rule", "The gist", "changed-42", "result-1039"];
    assert_holds(&last.lock().unwrap(), &kept);
    let compactions = rig.events().iter().filter(|event| event["type"] == "compacted").count();
    assert!((1..=8).contains(&compactions), "{compactions}");
    assert_eq!(rig.results().len(), 41);
}

#[test]
fn a_provider_s_refusal_compacts_and_the_summary_can_be_undone() {
    let mut rig = Rig::new();
    let replies = vec![
        shell("echo early-$((6*7)); seq 3000"),
        shell("echo newest"),
        refuse(400, "prompt is too long: 300000 tokens > 200000 maximum"),
        say("The gist"),
        say("One."),
        say("Two."),
        say("Three."),
    ];
    let server = rig.model("anthropic", "", replies);
    rig.steading(&["run", "task"]).printed("One.\n");
    rig.steading(&["resume", "more"]).printed("Two.\n");
    rig.steading(&["rewind", "--summary"]).succeeded();
    rig.steading(&["resume", "again"]).printed("Three.\n");
    let has = |index: usize| {
        ["early-42", "The gist", "newest"].map(|text| server.requests()[index].text().contains(text))
    };
    assert_eq!([has(4), has(5), has(6)], [[false, true, true], [false, true, true], [true, false, true]]);
}

#[test]
fn with_a_tiny_window_the_instructions_and_the_newest_result_survive() {
    let mut rig = Rig::new();
    write(&rig.project.join("AGENTS.md"), "Standing rule");
    let step = AtomicUsize::new(0);
    let server = Server::answering(move |request| {
        if request.text().contains("Summarise the work log") {
            return say("The gist");
        }
        let step = step.fetch_add(1, Ordering::Relaxed);
        let newest = if step == 0 { String::new() } else { format!("result-{}", 99 + step) };
        assert_holds(&request.text(), &["The task", "Standing rule", &newest]);
        if step == 5 { say("Done.") } else { shell(&format!("seq 300; echo result-$((100+{step}))")) }
    });
    let _server = rig.served_by(server.unwrap(), "openai", "");
    rig.configure("context_window = 200", "price");
    rig.steading(&["run", "The task"]).printed("Done.\n");
    assert!(rig.events().iter().any(|event| event["type"] == "compacted"));
}

#[test]
fn a_memo_of_a_long_session_changes_no_request() {
    let mut rig = Rig::new();
    let step = AtomicUsize::new(0);
    let last = Arc::new(Mutex::new(String::new()));
    let seen = last.clone();
    let server = Server::answering(move |request| match step.fetch_add(1, Ordering::Relaxed) {
        0 => say("One."),
        step @ ..140 => calls(&[("plan", json!({ "plan": format!("plan {step}") }))]),
        _ => {
            *seen.lock().unwrap() = request.text();
            say("Done.")
        }
    });
    let _server = rig.served_by(server.unwrap(), "anthropic", "");
    rig.steading(&["run", "first"]).succeeded();
    rig.steading(&["resume", "second"]).succeeded();
    let memo = std::path::PathBuf::from(rig.sh("ls $STEADING_HOME/sessions/*/memo").trim());
    let whole = std::fs::read(&memo).unwrap();
    let next_request = |bytes: &[u8]| {
        std::fs::write(&memo, bytes).unwrap();
        rig.steading(&["resume", "third"]).succeeded();
        rig.steading(&["rewind"]).succeeded();
        last.lock().unwrap().clone()
    };
    let from_log = next_request(b"");
    assert_holds(&from_log, &["plan 1\"", "plan 139\""]);
    let mut damaged = whole.clone();
    damaged[whole.len() - 200..][..8].fill(b'x');
    for bytes in [&whole[..], &whole[..whole.len() / 2], &damaged] {
        assert!(next_request(bytes) == from_log);
    }
    rig.configure("tool_calls = 'prompt'", "price");
    assert!(next_request(&whole) == next_request(b""));
    rig.steading(&["rewind"]).succeeded();
    assert!(!next_request(&whole).contains("plan 1"));
}

#[test]
fn a_large_file_gives_its_outline_first() {
    let mut rig = Rig::new();
    let function = |n| format!("def f{n}():\n{}", "    pass\n".repeat(999));
    write(&rig.project.join("large.py"), &(0..10).map(function).collect::<String>());
    let reads = [json!({ "path": "large.py" }), json!({ "path": "large.py", "offset": 9001, "limit": 2 })];
    let _server = rig.model("openai", "", vec![calls(&reads.map(|read| ("read", read))), say("Done.")]);
    rig.steading(&["run", "task"]).succeeded();
    let results = rig.results();
    let outline = results.iter().find(|result| result.contains("outline")).unwrap();
    assert!(outline.contains("9001") && outline.contains("def f9") && !outline.contains("pass"), "{outline}");
    assert!(results.iter().any(|result| result.contains("def f9") && result.contains("pass")));
}
