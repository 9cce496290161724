//! The built-in agent and its tools, in a real sandbox.

use rustix::process::Signal;
use serde_json::{Value, json};
use testkit::{Answer, End, calls, say, shell};

use crate::processes::{marked_seconds, signal, sleeper};
use crate::rig::{APIS, Ran, Rig, assert_holds, wait_until};

/// Runs the replies to the end, and returns the tools' results.
fn results(rig: &mut Rig, mut replies: Vec<Answer>) -> Vec<String> {
    replies.push(say("Done."));
    let _server = rig.model("openai", "", replies);
    rig.steading(&["run", "task"]).succeeded();
    rig.results()
}

fn shell_with(arguments: Value) -> Answer {
    calls(&[("shell", arguments)])
}

#[test]
fn files_are_written_edited_read_and_listed_in_the_order_asked() {
    let batch = calls(&[
        ("write", json!({ "path": "a/b.txt", "content": "one\n  two\n" })),
        ("edit", json!({ "path": "a/b.txt", "old": "one\ntwo", "new": "one\n2" })),
        ("read", json!({ "path": "a/b.txt" })),
        ("read", json!({ "path": "src/numbers", "offset": 20 })),
        ("read", json!({ "path": "." })),
        ("read", json!({ "path": "/dev/zero" })),
        ("read", json!({ "path": "missing" })),
    ]);
    let expected = [
        "Created a/b.txt (10 bytes).",
        "Edited a/b.txt at line 1, ignoring differences in whitespace.",
        "1\tone\n2\t2\n",
        "20\t20\n",
        ".git/\n.gitignore\nREADME\na/\nsrc/\n",
        "Error: /dev/zero is not a regular file",
        "Error: could not read missing: No such file or directory (os error 2)",
    ];
    assert_eq!(results(&mut Rig::new(), vec![batch]), expected);
}

#[test]
fn an_image_reaches_every_api_and_a_model_that_refuses_it_carries_on() {
    for api in APIS {
        let mut rig = Rig::new();
        rig.sh(r"printf '\211PNG\r\n\032\n\0' > a.png");
        let read = calls(&[("read", json!({ "path": "a.png" }))]);
        let server = rig.model(
            api,
            "",
            vec![read, testkit::refuse(400, "image input is not supported"), say("Done.")],
        );
        rig.steading(&["run", "task"]).succeeded();
        let requests = server.requests();
        assert_holds(&requests[1].text(), &["image/png", "iVBORw0KGgoA"]);
        assert!(!requests[2].text().contains("iVBORw0KGgoA"));
    }
}

#[test]
fn a_time_out_keeps_the_output_so_far_and_kills_the_children() {
    let seconds = marked_seconds();
    let slow = shell_with(
        json!({ "command": format!("echo partial; sleep {seconds} & sleep {seconds}"), "timeout": 0.5 }),
    );
    let results = results(
        &mut Rig::new(),
        vec![
            slow,
            shell("grep -ls ^sleep /proc/*/comm | xargs -r dirname | xargs -r -I@ grep -L zombie @/status"),
        ],
    );
    assert!(results[0].starts_with("partial\n[killed: timed out after 0.5 s"), "{results:?}");
    assert_eq!(results[1], "[exit code 0]");
}

#[test]
fn a_child_that_holds_the_pipe_does_not_hold_the_step_and_lives_on() {
    let leave =
        shell("mkfifo /tmp/go /tmp/done; (read < /tmp/go; echo more; echo alive > /tmp/done) & echo started");
    assert_eq!(
        results(&mut Rig::new(), vec![leave, shell("echo > /tmp/go; cat /tmp/done")]),
        ["started\n[exit code 0]", "alive\n[exit code 0]"]
    );
}

#[test]
fn a_background_job_logs_its_output_and_its_end() {
    let job = shell_with(json!({ "command": "echo serving; exit 3", "background": true }));
    let results = results(
        &mut Rig::new(),
        vec![
            job,
            shell(
                "cd /tmp/steading; until grep -q exit command-1.log; do sleep 0.01; done; cat command-1.log",
            ),
        ],
    );
    assert_holds(&results[0], &["Started as process", "/tmp/steading/command-1.log"]);
    assert_eq!(results[1], "serving\n\n[exit code 3]\n[exit code 0]");
}

#[test]
fn long_binary_and_endless_output_are_bounded() {
    let replies = [
        "seq 100000",
        "grep -x 50000 /tmp/steading/command-1.log",
        "head -c 5000000 /dev/urandom",
        "yes",
        "stat -c %s /tmp/steading/command-4.log",
    ];
    let results = results(&mut Rig::new(), replies.map(shell).into());
    assert!(results.iter().all(|result| result.len() < 31_000));
    assert_holds(
        &results[0],
        &[
            "1\n2\n",
            "bytes of output cut. All of it is in /tmp/steading/command-1.log",
            "100000\n[exit code 0]",
        ],
    );
    assert_eq!(results[1], "50000\n[exit code 0]");
    assert_holds(&results[2], &["bytes of binary output"]);
    assert_holds(&results[3], &["y\ny\n", "The first 32 MiB are in", "killed: it printed more than 1 GiB"]);
    assert_eq!(results[4], format!("{}\n[exit code 0]", 32 << 20));
}

#[test]
fn red_test_runs_are_results_and_repeats_earn_only_a_warning() {
    let mut rig = Rig::new();
    let results = results(&mut rig, [vec![shell("false"); 4], vec![shell("echo green")]].concat());
    assert_eq!([&results[1], &results[4]], ["[exit code 1]", "green\n[exit code 0]"]);
    assert_holds(&results[2], &["repeated this call 3 times"]);
    assert!(rig.events().iter().all(|event| event["failed"] != true));
}

#[test]
fn arguments_that_do_not_parse_and_cut_off_calls_never_run() {
    let call =
        |arguments: &str, end| Answer::Reply(String::new(), vec![("shell".into(), arguments.into())], end);
    let mut rig = Rig::new();
    let replies = [
        (r#"{"command": "touch a"#, End::Whole),
        (r#"["touch b"]"#, End::Whole),
        ("{}", End::Whole),
        (r#"{"command": "touch c"}"#, End::OutputLimit),
    ];
    let results = results(&mut rig, replies.map(|(arguments, end)| call(arguments, end)).into());
    for (result, reason) in results.iter().zip([
        "not a valid JSON object",
        "not a valid JSON object",
        "missing field `command`",
        "output limit",
    ]) {
        assert_holds(result, &[reason]);
    }
    rig.steading(&["diff"]).printed("");
}

#[test]
fn a_tool_that_is_switched_off_is_neither_offered_nor_run() {
    let settings =
        "[tools]\nshell = false\nask = false\nplan = false\nskill = false\nsubagent = false\nopen = false";
    let mut rig = Rig::new();
    let server = rig.model("openai", settings, vec![shell("touch a"), say("Done.")]);
    rig.steading(&["run", "task"]).succeeded();
    assert_eq!(server.requests()[0].json()["tools"].as_array().unwrap().len(), 3);
    assert_eq!(rig.results(), ["Error: there is no tool named \"shell\". The tools are: read, write, edit"]);
}

#[test]
fn the_project_s_instructions_reach_the_model_but_not_through_a_link_to_the_outside() {
    let mut rig = Rig::new();
    let mut prompt = |set_up: &str| {
        rig.sh(set_up);
        let server = rig.model("openai", "", vec![say("Done.")]);
        Ran::of(rig.command(&["run", "task"]).current_dir(rig.project.join("src"))).succeeded();
        server.requests()[0].json()["messages"][0]["content"].as_str().unwrap().to_owned()
    };
    assert_holds(
        &prompt(r"printf '\357\273\277Use tabs.\r\nAlways.\r\n' > CLAUDE.md"),
        &["CLAUDE.md:\n\nUse tabs.\nAlways.\n"],
    );
    let both = prompt("echo Use spaces. > AGENTS.md; echo Be brief. > src/agents.md");
    assert!(
        !both.contains("tabs")
            && both.ends_with(
                "Use spaces.\n\nFollow the project's instructions, from src/agents.md:\n\nBe brief.\n"
            ),
        "{both}"
    );
    assert!(!prompt("echo hunter2 | tee ../private.md > .env; ln -sf ../private.md AGENTS.md; ln -sf ../.env src/agents.md").contains("hunter2"));
}

#[test]
fn a_question_with_nobody_there_exits_4_with_the_work_kept() {
    let mut rig = Rig::new();
    let _server = rig.model(
        "openai",
        "",
        vec![shell("touch a"), calls(&[("ask", json!({ "question": "Which port?" }))])],
    );
    rig.steading(&["run", "task"]).exited(4).printed("Which port?\n");
    rig.apply().printed("  added a\n");
}

#[test]
fn a_limit_exits_3_with_the_work_kept() {
    for (flag, value, steps) in [("--max-steps", "2", 2), ("--max-cost", "0.012", 2)] {
        let mut rig = Rig::new();
        let server = rig.model("openai", "", vec![shell("echo >> a"); 10]);
        rig.steading(&["run", flag, value, "task"]).exited(3).said(&[flag]);
        rig.apply();
        assert_eq!((server.requests().len(), rig.sh("cat a").len()), (steps, steps));
    }
}

#[test]
fn ctrl_c_stops_the_command_and_keeps_the_work() {
    let (mut rig, seconds) = (Rig::new(), marked_seconds());
    let _server = rig.model("openai", "", vec![shell(&format!("touch a; sleep {seconds}"))]);
    let child = rig.command(&["run", "task"]).spawn().unwrap();
    wait_until("the command runs", || sleeper(&seconds).is_some());
    assert_eq!(rig.events().last().unwrap()["type"], "tool_call", "a call is recorded before it runs");
    signal(&child, Signal::INT);
    Ran::after(child).exited(130);
    assert_eq!(sleeper(&seconds), None);
    rig.apply().printed("  added a\n");
}

#[test]
fn the_task_can_come_from_standard_input() {
    let mut rig = Rig::new();
    let server = rig.model("openai", "", vec![say("Done.")]);
    Ran::fed(&mut rig.command(&["run", "-"]), "\u{feff}one\r\ntwo\r\n".as_bytes()).succeeded();
    assert_eq!(server.requests()[0].json()["messages"][1]["content"], "one\ntwo");
    Ran::fed(&mut rig.command(&["run", "-"]), b" \n").exited(2).said(&["empty"]);
}
