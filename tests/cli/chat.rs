//! `steading chat`, at a terminal of 80 columns and from a script.

use rustix::process::Signal;
use serde_json::json;
use testkit::{Answer, End, calls, refuse, say, shell};

use crate::processes::{marked_seconds, release, sleeper};
use crate::rig::{Ran, Rig, assert_holds, wait_until};
use crate::terminal::Terminal;

const ESCAPE: &str = "\x1b";
const UP: &str = "\x1b[A";
const LEAVE: &str = "\x04";

fn chat(rig: &Rig, more: &[&str]) -> Terminal {
    let terminal = Terminal::run(rig.command(&[&["chat"], more].concat()));
    terminal.wait_for("% context");
    terminal
}

fn leave(terminal: Terminal) -> String {
    terminal.press(LEAVE);
    terminal.exited(0)
}

/// A command that runs until [`release`] is called.
fn held() -> (Answer, String) {
    let seconds = marked_seconds();
    (shell(&format!("sleep {seconds} & wait")), seconds)
}

fn until_running(seconds: &str) {
    wait_until("the command runs", || sleeper(seconds).is_some());
}

fn last_message(request: &testkit::Request) -> serde_json::Value {
    request.json()["messages"].as_array().unwrap().last().unwrap()["content"].clone()
}

#[test]
fn a_turn_shows_markdown_changes_folded_output_and_gauges_and_leaves_no_trace_of_the_footer() {
    let mut rig = Rig::new();
    let edit = calls(&[("edit", json!({ "path": "README", "old": "hello", "new": "goodbye" }))]);
    let _server =
        rig.model("openai", "", vec![shell("seq 101 130"), edit, say("# Done\n- **one**\n- `two`")]);
    let terminal = chat(&rig, &[]);
    terminal.press("do it\r");
    let end = [
        "$ seq 101 130",
        "  │ 101",
        "  │ 102",
        "  │ … 22 more lines (Ctrl-O)",
        "  │ 125",
        "  │ 126",
        "  │ 127",
        "  │ 128",
        "  │ 129",
        "  │ 130",
        "edit README",
        "  - hello",
        "  + goodbye",
        "  │ Edited README at line 1.",
        "",
        "Done",
        "",
        "• one",
        "• two",
        "",
        "›",
        "  test/coder · 0% context · $0.0135 · 1 file changed",
    ];
    terminal.wait_for_end(&end).press("\x0f/diff\r");
    terminal
        .wait_for("115")
        .wait_for("\x1b[32m+goodbye")
        .wait_for("\x1b[31m-hello")
        .wait_for_end(&end[end.len() - 2..]);
    let footers =
        || terminal.rows().iter().filter(|row| row.contains("context") || row.contains("Esc")).count();
    wait_until("one footer is left", || footers() == 1);
    assert_holds(&leave(terminal), &["steading apply", "steading chat --session"]);
}

#[test]
fn input_has_several_lines_pastes_and_a_history_that_outlasts_the_chat() {
    let mut rig = Rig::new();
    let server = rig.model("openai", "", vec![say("One."), say("Two."), say("Three.")]);
    let terminal = chat(&rig, &[]);
    terminal.press("a\x1b\rb\\\rc \x1b[200~d\r\n/quit\x1b[201~");
    terminal.wait_for_end(&["› a", "  b", "  c d", "  /quit", "  test/coder · 0% context"]).press("\r");
    terminal.wait_for("One.").press("/etc/hosts is wrong\x17right\r");
    terminal.wait_for("Two.");
    leave(terminal);
    let terminal = chat(&rig, &[]);
    terminal.press(&format!("{UP}{UP}!\r"));
    terminal.wait_for("Three.");
    leave(terminal);
    let said: Vec<_> = server.requests().iter().map(last_message).collect();
    assert_eq!(said, ["a\nb\nc d\n/quit", "/etc/hosts is right", "a\nb\nc d\n/quit!"]);
}

#[test]
fn typing_steers_the_next_step_and_is_no_turn_of_its_own() {
    let (mut rig, (command, seconds)) = (Rig::new(), held());
    let server = rig.model("openai", "", vec![command, say("Steered.")]);
    let terminal = chat(&rig, &["start"]);
    until_running(&seconds);
    terminal.press("use tabs\r");
    terminal.wait_for("queued: use tabs");
    release(&seconds);
    terminal.wait_for("Steered.");
    leave(terminal);
    assert_eq!(last_message(&server.requests()[1]), "use tabs");
    rig.steading(&["rewind", "2"]).exited(2).said(&["only 1 turn"]);
}

#[test]
fn escape_interrupts_a_command_or_a_reply_and_the_chat_outlasts_that_and_a_failure() {
    let (mut rig, (command, seconds)) = (Rig::new(), held());
    let replies = vec![command, say("Half a").ending(End::Stall), refuse(400, "no good"), say("Whole.")];
    let server = rig.model("openai", "", replies);
    let terminal = chat(&rig, &["first"]);
    until_running(&seconds);
    terminal.press(ESCAPE);
    wait_until("the command has ended", || sleeper(&seconds).is_none());
    terminal.press("second\r");
    terminal.wait_for("Half a").press("third\r");
    terminal.wait_for("queued: third").press(ESCAPE);
    terminal.wait_for("no good").press("fourth\r");
    terminal.wait_for("Whole.");
    leave(terminal);
    let request = server.requests()[3].text();
    assert_holds(&request, &["Interrupted", "second", "third", "fourth"]);
    assert!(!request.contains("Half a"));
}

#[test]
fn the_broker_asks_in_place_and_what_was_being_typed_does_not_answer() {
    let (mut rig, site, seconds) =
        (Rig::new(), testkit::Server::script(vec![say("")]).unwrap(), marked_seconds());
    let url = site.url.replace("127.0.0.1", "site.example.test");
    let fetch = shell(&format!("sleep {seconds}; curl -so /dev/null -w '%{{http_code}}' {url}/page"));
    let hosts = "[network]\nhosts = { 'site.example.test' = '127.0.0.1' }";
    let server = rig.model("openai", hosts, vec![fetch, say("Fetched.")]);
    let terminal = chat(&rig, &["start"]);
    until_running(&seconds);
    terminal.press("a");
    terminal.wait_for("› \x1b[0ma");
    release(&seconds);
    terminal.wait_for("[a]lways").press("\r");
    terminal.wait_for("queued: a");
    assert!(site.requests().is_empty());
    terminal.press("o\r");
    terminal.wait_for("Fetched.");
    leave(terminal);
    assert_holds(&rig.results()[0], &["200"]);
    assert_eq!(last_message(&server.requests()[1]), "a");
}

#[test]
fn a_plan_is_accepted_in_place_even_after_an_interruption() {
    for keys in ["", ESCAPE] {
        let mut rig = Rig::new();
        let replies =
            vec![calls(&[("plan", json!({ "plan": "* Plan A" }))]), shell("touch made"), say("Done.")];
        let _server = rig.model("openai", "", replies);
        rig.configure("approval = 'review'", "model");
        let terminal = chat(&rig, &["task"]);
        terminal.wait_for("• Plan A").wait_for("waits for your answer").press(keys);
        terminal.wait_for(if keys.is_empty() { "" } else { "note:" }).press("yes\r");
        terminal.wait_for("Done.").press("/apply\r");
        terminal.wait_for("`/apply --undo`");
        leave(terminal);
        assert!(rig.project.join("made").exists());
    }
}

#[test]
fn a_rewind_stops_subagents_and_background_jobs_and_takes_files_and_words_back() {
    let (mut rig, job, (command, seconds)) = (Rig::new(), marked_seconds(), held());
    let replies = vec![
        calls(&[("shell", json!({ "command": format!("echo one > a; sleep {job}"), "background": true }))]),
        say("One."),
        shell("echo two > a"),
        calls(&[("subagent", json!({ "task": "wait" }))]),
        command,
        shell("cat a"),
        say("Three."),
    ];
    let server = rig.model("openai", "", replies);
    let terminal = chat(&rig, &["first"]);
    terminal.wait_for("1 file changed").press("second\r");
    until_running(&seconds);
    assert!(sleeper(&job).is_some());
    terminal.press("/rewind\r");
    terminal.wait_for("Went back 1 turn");
    assert_eq!((sleeper(&job), sleeper(&seconds)), (None, None));
    terminal.press("third\r");
    terminal.wait_for("Three.");
    leave(terminal);
    assert_eq!(rig.results().last().unwrap(), "one\n[exit code 0]");
    assert!(!server.requests()[6].text().contains("second\""));
}

#[test]
fn a_session_is_picked_from_a_list_and_a_signal_loses_nothing() {
    let mut rig = Rig::new();
    let server = rig.model("openai", "", vec![say("One."), say("Two."), shell("touch made"), say("Three.")]);
    rig.steading(&["run", "older"]).succeeded();
    rig.steading(&["run", "newer"]).succeeded();
    let terminal = chat(&rig, &["--continue"]);
    terminal.wait_for("Two.").press("/sess\t\r");
    terminal.wait_for("Which one?").press("2\r");
    terminal.wait_for("One.").press("more\r");
    terminal.wait_for("Three.").signal(Signal::TERM);
    terminal.exited(130);
    assert!(!server.requests()[2].text().contains("newer") && server.requests()[2].text().contains("older"));
    rig.apply().printed("  added made\n");
}

fn a_script_s_lines_are_turns_and_commands_in_one_sandbox(mut rig: Rig) {
    let replies = vec![
        shell("echo kept > $TMPDIR/note"),
        calls(&[("ask", json!({ "question": "Which?" }))]),
        say("One."),
        shell("cp $TMPDIR/note a"),
        say("Two."),
        say("The gist"),
        say("Three."),
    ];
    let server = rig.model("openai", "", replies);
    let script = "\u{feff}first\r\n\r\nblue\r\n/Model test/other\nsecond\n/diff\n/compact\n/apply\nthird\n";
    let ran = Ran::fed(&mut rig.command(&["chat"]), script.as_bytes()).succeeded();
    assert_holds(&ran.stdout, &["One.\nTwo.\ndiff --git a/a", "+kept\n  added a\nThree.\n"]);
    let requests = server.requests();
    assert_eq!([0, 2].map(|n| last_message(&requests[n])), ["first", "blue"]);
    assert_eq!([2, 3, 6].map(|n| requests[n].json()["model"].take()), ["coder", "other", "other"]);
    assert_holds(&requests[6].text(), &["The gist", "third"]);
}

on_backends!([bwrap, host, qemu, firecracker, kubernetes] a_script_s_lines_are_turns_and_commands_in_one_sandbox);

#[test]
fn a_script_stops_at_its_first_trouble_with_that_status() {
    let mut rig = Rig::new();
    let server = rig.model("openai", "", vec![calls(&[("ask", json!({ "question": "Which?" }))])]);
    let fed = |script: &str| Ran::fed(&mut rig.command(&["chat"]), script.as_bytes());
    fed("").succeeded();
    fed("/nope\ntask\n").exited(2).said(&["no command /nope", "/help"]);
    fed("/model nowhere/x\n").exited(2).said(&["nowhere"]);
    fed("/diff\n").exited(1).said(&["has not begun"]);
    assert!(server.requests().is_empty());
    fed("task\n").exited(4).printed("Which?\n");
}

#[test]
fn no_text_of_a_model_controls_the_terminal() {
    let mut rig = Rig::new();
    let attack = "\x1b]52;c;AAAA\x07\u{9b}2J &#27;]52;c;";
    let write = ("write".into(), json!({ "path": "a", "content": attack.repeat(20) }).to_string());
    let first = Answer::Reply(format!("{attack}\n\n```\n{attack}"), vec![write], End::Whole);
    let _server = rig.model("openai", "", vec![first, say("Done.")]);
    let terminal = chat(&rig, &["task"]);
    terminal.wait_for("1 file changed").press(&format!("\x0f/diff\r\x1b[200~{attack}\x1b[201~\x03"));
    terminal.wait_for("diff --git");
    let screen = leave(terminal);
    assert!(!screen.contains("\x1b]") && !screen.contains(['\x07', '\u{9b}']), "{screen:?}");
}
