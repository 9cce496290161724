//! When a loop goes on, and when it stops.

use serde_json::Value;
use testkit::{Answer, Server, refuse, say, shell};

use crate::processes::signal;
use crate::rig::{Ran, Rig, assert_holds, wait_until, write};

pub const SIGNAL: &str = "---RALPH_STATUS---\nSTATUS: COMPLETE\nEXIT_SIGNAL: true\n---END_RALPH_STATUS---";
pub const TICK: &str = r"sed -i '0,/\[ \]/s//[x]/' .ralph/fix_plan.md";

/// For each iteration: a command, which may be empty, and the reply.
pub fn iterations(all: &[(&str, &str)]) -> Vec<Answer> {
    let each = |&(command, reply): &(&str, &str)| {
        (!command.is_empty()).then(|| shell(command)).into_iter().chain([say(reply)])
    };
    all.iter().flat_map(each).collect()
}

impl Rig {
    pub fn ralph(&self, settings: &str, plan: &str) {
        write(&self.project.join(".ralphrc"), settings);
        write(
            &self.project.join(".ralph/PROMPT.md"),
            &format!("Follow the plan.\nAt the end say:\n{SIGNAL}\n"),
        );
        write(&self.project.join(".ralph/fix_plan.md"), plan);
    }

    pub fn events_of(&self, kind: &str) -> Vec<Value> {
        let events = self.steading(&["log", "--json"]).lines();
        events.into_iter().filter(|event| event["type"] == kind).collect()
    }

    /// What the agent was told at the start of each iteration.
    pub fn briefings(&self) -> Vec<String> {
        self.events_of("message").iter().map(|event| event["text"].as_str().unwrap().to_owned()).collect()
    }
}

on_backends!([bwrap, host, qemu, firecracker, kubernetes] a_loop_works_through_its_plan_to_a_passing_check);

fn a_loop_works_through_its_plan_to_a_passing_check(mut rig: Rig) {
    rig.ralph("", "- [ ] a\n- [ ] b\n");
    let script = [(&*format!("touch a; {TICK}"), SIGNAL), (&format!("touch b; {TICK}"), "Both are there.")];
    let _server = rig.model("openai", "", iterations(&script));
    let ran = rig.steading(&["loop", "--check", "ls a b"]).succeeded().printed("Both are there.\n");
    ran.said(&["1 of 2 tasks done", "the check failed", "the check passed"]);
    assert_holds(&rig.briefings()[1], &["The check failed", "'b'"]);
    rig.apply();
    assert_eq!(rig.sh("ls a b; cat .ralph/fix_plan.md"), "a\nb\n- [x] a\n- [x] b\n");
}

#[test]
fn completion_takes_the_exact_signal_and_a_finished_plan() {
    let mut rig = Rig::new();
    rig.ralph("", "- [ ] a\n- [2026-01-29] begun\n## Optional\n- [ ] b\n");
    write(
        &rig.project.join(".ralph/.exit_signals"),
        r#"{"done_signals":[1,2,3],"completion_indicators":[1,2,3]}"#,
    );
    let (echo, denied) =
        (format!("Follow the plan.\nAt the end say:\n{SIGNAL}"), SIGNAL.replace("true", "false"));
    let script =
        [("touch 1", SIGNAL), (TICK, "All done!"), ("touch 3", &echo), ("touch 4", &denied), ("", SIGNAL)];
    let server = rig.model("anthropic", "", iterations(&script));
    rig.steading(&["loop"]).succeeded();
    assert_eq!(rig.events_of("iteration_ended").len(), 5);
    assert_holds(&rig.briefings()[1], &["the plan has open tasks"]);
    assert_holds(&server.requests()[8].text(), &["touch 1"]);
    rig.steading(&["resume"]).exited(2).said(&["is done"]);
}

#[test]
fn claims_notes_and_changes_back_are_no_progress_and_open_the_breaker() {
    let mut rig = Rig::new();
    rig.ralph("", "- [ ] a\n");
    let claim = "---RALPH_STATUS---\nFILES_MODIFIED: 9\nEXIT_SIGNAL: false\n---END_RALPH_STATUS---";
    let script = [
        ("touch x", claim),
        ("rm x", claim),
        ("echo note >> .ralph/fix_plan.md", claim),
        ("", claim),
        (TICK, SIGNAL),
    ];
    let _server = rig.model("openai", "", iterations(&script));
    rig.steading(&["loop"]).exited(3).said(&["3 iterations in a row made no progress"]);
    rig.steading(&["loop", "--continue"]).exited(3).said(&["open until"]);
    rig.steading(&["resume", "Tick it."]).succeeded();
    assert_holds(&rig.briefings()[4], &["iteration 5", "The user says: Tick it."]);
}

#[test]
fn a_plan_that_is_deleted_or_cut_comes_back_and_is_no_pass() {
    let mut rig = Rig::new();
    rig.ralph("", "- [ ] a\n- [ ] b\n");
    let script =
        [("touch 1; rm -r .ralph", SIGNAL), ("touch 2; echo '- [x] a' > .ralph/fix_plan.md", SIGNAL)];
    let _server = rig.model("openai", "", iterations(&script));
    rig.steading(&["loop", "--max-iterations", "2"]).exited(3).said(&[
        "removed the plan",
        "removed open tasks",
        "limit of 2",
    ]);
    rig.apply();
    assert_eq!(rig.sh("grep '^-' .ralph/fix_plan.md"), "- [x] a\n- [ ] b\n");
}

#[test]
fn each_iteration_is_a_checkpoint_that_rewind_returns_to() {
    let mut rig = Rig::new();
    let server = rig.model(
        "openai",
        "",
        iterations(&[("touch 1", "a"), ("touch 2", "b"), ("touch 3", "LOOP_COMPLETE")]),
    );
    rig.steading(&["loop", "Count.", "--max-iterations", "2"]).exited(3);
    rig.steading(&["rewind"]).succeeded();
    rig.steading(&["loop", "--continue"]).succeeded().said(&["iteration 2: 2 files"]);
    assert!(!server.requests()[4].text().contains("touch 1"), "each iteration starts afresh");
    rig.apply();
    assert_eq!(rig.sh("ls [0-9]"), "1\n3\n");
}

#[test]
fn the_orchestrator_s_settings_hold() {
    let mut rig = Rig::new();
    let settings = "\u{feff}Event_Loop:\r\n  prompt_file: todo/WORK.md\r\n  completion_promise: \"ALL: DONE\"\r\n  max_iterations: 2\r\nhats: {}\r\nmemories:\r\n  enabled: false\r\n";
    write(&rig.project.join("ralph.yml"), settings);
    write(&rig.project.join("todo/work.md"), "Do the work.");
    let _server = rig.model(
        "gemini",
        "",
        iterations(&[("touch 1", "LOOP_COMPLETE"), ("touch 2", SIGNAL), ("", "So.\nALL: DONE")]),
    );
    rig.steading(&["loop"]).exited(3).said(&["limit of 2 iterations"]);
    rig.steading(&["resume"]).succeeded();
}

#[test]
fn the_older_layout_as_people_save_it_runs_from_a_folder_below() {
    let mut rig = Rig::new();
    write(
        &rig.project.join(".ralphrc"),
        "\u{feff}# mine\r\n\r\nexport optional_sections = \"${X:-Later}\" # these\r\nNAME=$(touch ran)\r\n",
    );
    write(&rig.project.join(".ralph/prompt.md"), "\u{feff}Work.\r\n");
    write(&rig.project.join(".ralph/@fix_plan.md"), "\u{feff}* [ ] a\r\n\r\n## LATER\r\n- [ ] b\r\n");
    let _server =
        rig.model("openai", "", iterations(&[("touch 1", SIGNAL), (&TICK.replace("fix", "@fix"), SIGNAL)]));
    Ran::of(rig.command(&["loop"]).current_dir(rig.project.join("src")))
        .succeeded()
        .said(&["1 of 1 task done"]);
    assert!(!rig.project.join("ran").exists());
}

#[test]
fn settings_that_cannot_be_used_are_named_and_nothing_of_the_host_s_is_read() {
    let mut rig = Rig::new();
    let server = rig.model("openai", "", Vec::new());
    rig.steading(&["loop"]).exited(2).said(&["no PROMPT.md"]);
    write(&rig.home.join("private.md"), "private");
    write(&rig.project.join(".env"), "API_TOKEN=private");
    for (settings, cause) in [
        ("MAX_CALLS_PER_HOUR=many", "MAX_CALLS_PER_HOUR in .ralphrc"),
        ("\nCLAUDE_MODEL=`id`", "line 2: it would run a command"),
        ("CLAUDE_TIMEOUT_MINUTES=-1", "negative"),
        ("PROMPT_FILE=../home/private.md", "not a file that a sandbox"),
        ("PROMPT_FILE=.env", "not a file that a sandbox"),
    ] {
        rig.ralph(settings, "- [ ] a");
        rig.steading(&["loop"]).exited(2).said(&[cause]);
    }
    rig.ralph("", "");
    rig.sh(r"printf '\377\376-\0 \0' > .ralph/fix_plan.md");
    rig.steading(&["loop"]).exited(2).said(&["fix_plan.md is not UTF-8"]);
    rig.steading(&["loop", "--agent", "cluade"]).exited(2).said(&["did you mean `claude`"]);
    rig.steading(&["loop", "--race", "2"]).exited(2).said(&["needs a check"]);
    assert!(server.requests().is_empty());
}

#[test]
fn a_scaffold_runs_and_overwrites_nothing() {
    let mut rig = Rig::new();
    write(&rig.project.join(".ralph/AGENT.md"), "mine");
    rig.steading(&["loop", "--init", "Add a parser."])
        .succeeded()
        .printed(".ralphrc\n.ralph/PROMPT.md\n.ralph/fix_plan.md\n");
    let _server = rig.model("openai", "", iterations(&[(TICK, SIGNAL)]));
    rig.steading(&["loop"]).succeeded();
    assert_holds(&rig.briefings()[0], &["Add a parser."]);
    assert_eq!(rig.sh("cat .ralph/AGENT.md"), "mine");
}

#[test]
fn a_slow_iteration_is_stopped_and_the_same_error_opens_the_breaker() {
    let mut rig = Rig::new();
    rig.ralph("CLAUDE_TIMEOUT_MINUTES=0.005\nCB_SAME_ERROR_THRESHOLD=2", "- [ ] a");
    let _server =
        rig.served_by(Server::answering(|_| shell("mktemp -p .; sleep 600")).unwrap(), "openai", "");
    rig.steading(&["loop"])
        .exited(3)
        .said(&["2 iterations in a row ended with the same error", "stopped after"]);
}

#[test]
fn the_limits_on_cost_and_steps_hold_for_the_whole_loop() {
    let mut rig = Rig::new();
    let script = vec![("mktemp -p .", "More."); 20];
    let server = rig.model("openai", "", iterations(&script));
    rig.steading(&["loop", "Go.", "--max-steps", "4"]).exited(3).said(&["--max-steps"]);
    assert_eq!(server.requests().len(), 4);
    rig.steading(&["loop", "Go.", "--max-cost", "0.02"]).exited(3).said(&["--max-cost"]);
    assert_eq!(server.requests().len(), 8);
}

#[test]
fn it_waits_visibly_for_the_next_hour() {
    for settings in ["MAX_CALLS_PER_HOUR=1", "MAX_TOKENS_PER_HOUR=500"] {
        let mut rig = Rig::new();
        rig.ralph(settings, "- [ ] a");
        let server = rig.model("openai", "", vec![say("Later."); 3]);
        let child = rig.command(&["loop"]).spawn().unwrap();
        wait_until("it waits", || !rig.events_of("waiting").is_empty());
        signal(&child, rustix::process::Signal::INT);
        Ran::after(child).exited(130).said(&["waiting until", ":00", "this hour's"]);
        // The hour may have turned meanwhile.
        assert!(server.requests().len() <= 2);
    }
}

#[test]
fn only_a_real_usage_limit_is_waited_out_and_it_is_no_iteration() {
    let mut rig = Rig::new();
    let limited = Answer::Status(
        429,
        vec![("retry-after", "0".into())],
        r#"{"error":{"message":"usage limit"}}"#.into(),
    );
    let quote = "Claude AI usage limit reached. 429: your 5-hour limit resets at 3pm";
    let script = [iterations(&[("touch 1", quote)]), vec![limited; 12], vec![say("LOOP_COMPLETE")]].concat();
    let _server = rig.model("anthropic", "", script);
    rig.steading(&["loop", "Go.", "--max-iterations", "2"]).succeeded().said(&["usage limit is reached"]);
    assert_eq!(rig.events_of("waiting").len(), 1);

    let _server = rig.model("anthropic", "", vec![refuse(400, "usage limit reached"), say("LOOP_COMPLETE")]);
    rig.steading(&["loop", "Go."]).succeeded().said(&["failed:"]);
    assert!(rig.events_of("waiting").is_empty());
}
