//! What every back end must do. A new one adds its name at the end of this file, and of `clients.rs`.

use rustix::process::Signal;
use serde_json::json;
use testkit::{calls, say, shell};

use crate::processes::{kill, marked_seconds, signal, sleeper};
use crate::rig::{Ran, Rig, assert_holds, start_until_output, wait_until};
use crate::terminal::Terminal;
use crate::web::{SECRET, Web};

fn outputs_stay_apart_and_the_exit_code_passes(rig: Rig) {
    Ran::of(&mut rig.script("echo out; echo err >&2; exit 7")).exited(7).printed("out\n").said(&["err\n"]);
    Ran::of(&mut rig.script("kill -KILL $$")).exited(137);
    rig.steading(&["exec", "--", "no-such-program"])
        .exited(127)
        .said(&["no-such-program: command not found"]);
    rig.steading(&["exec", "--", "./README"]).exited(126);
}

fn input_and_output_pass_whole_at_any_size(rig: Rig) {
    let input: String = (0..600_000).map(|n| format!("{n}\x1b\r\n")).collect();
    assert!(Ran::fed(&mut rig.command(&["exec", "cat"]), input.as_bytes()).succeeded().stdout == input);
    assert_eq!(
        rig.sh(&format!(r"printf '\377\0' | $STEADING exec {} cat | od -An -tx1", rig.flags.join(" "))),
        " ff 00\n"
    );
}

fn signals_reach_the_program_even_while_its_input_is_full(rig: Rig) {
    for (sent, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::USR1, "USR1")] {
        let mut command = rig.script(&format!(
            "trap 'echo got {name}; exit 9' {name}; echo ready; while :; do sleep 0.05 || :; done"
        ));
        let child = start_until_output(command.stdin(std::fs::File::open("/dev/zero").unwrap()));
        signal(&child, sent);
        Ran::after(child).exited(9).printed(&format!("got {name}\n"));
    }
}

fn a_closed_output_ends_the_program(rig: Rig) {
    let mut child = start_until_output(&mut rig.command(&["exec", "yes"]));
    drop(child.stdout.take());
    Ran::after(child).exited(141);
}

fn a_terminal_has_its_size_keys_and_resizes(rig: Rig) {
    // Bash ignores a Ctrl-C that comes just as a child ends by itself, so the key waits until there is none.
    let script = r#"test -t 0 -a -t 1 -a -t 2; stty size; read -r line; trap resized=1 WINCH; echo "<$line>"
        until [ "$resized" ]; do sleep 0.05; done; stty size; echo waiting; exec cat"#;
    let terminal = Terminal::run(rig.script(script));
    terminal.wait_for("24 80").press("typed\r");
    terminal.wait_for("<typed>").resize(50, 132);
    terminal.wait_for("50 132").wait_for("waiting").press("\x03");
    terminal.exited(130);
}

fn the_host_s_variables_and_descriptors_stay_out(mut rig: Rig) {
    rig.set("HOST_TOKEN", "hunter2");
    rig.sh("echo 'TOKEN=${HOST_TOKEN}' > .env.example");
    let script = "$STEADING exec FLAGS -- bash -c '. ./.env.example; echo \"[$TOKEN]\"; env; ls -l /proc/$$/fd' 9<~/.gitconfig";
    let seen = rig.sh(&script.replace("FLAGS", &rig.flags.join(" ")));
    assert!(
        seen.starts_with("[]\n")
            && !["hunter2", "socket:", ".gitconfig"].iter().any(|word| seen.contains(word)),
        "{seen}"
    );
}

fn changes_stay_in_the_copy_until_they_are_applied(rig: Rig) {
    let before = rig.snapshot();
    rig.inside("echo more >> README; git mv src lib; git commit -qam moved; echo new > file; echo kept > $STEADING_OUTPUT/report");
    assert_eq!(rig.snapshot(), before);
    assert_holds(&rig.steading(&["diff"]).stdout, &["+more", "rename to lib/numbers", "+new"]);
    rig.apply();
    assert_eq!(
        rig.sh("git log --format=%s; git status --short; cat $STEADING_HOME/sessions/*/output/report"),
        "moved\nfirst\n?? file\nkept\n"
    );
}

fn in_place_the_changes_need_no_apply(rig: Rig) {
    rig.steading(&[
        "exec",
        "--in-place",
        "sh",
        "-c",
        "echo more >> README; git commit -qam more; echo new > file",
    ])
    .succeeded();
    assert_eq!(rig.sh("git log --format=%s; git status --short"), "more\nfirst\n?? file\n");
}

fn nothing_outlives_the_command(rig: Rig) {
    let seconds = marked_seconds();
    rig.inside(&format!(
        "setsid bash -c 'echo up; exec sleep {seconds}' > /dev/stderr & sleep {seconds} & echo done"
    ));
    assert_eq!(sleeper(&seconds), None);
    // A node takes a moment to end the guest itself.
    if rig.is_in_cluster() {
        wait_until("the pod has stopped", || rig.confined_processes().is_empty());
    }
    assert_eq!(rig.confined_processes(), [""; 0].map(std::path::PathBuf::from));
}

fn a_killed_host_takes_the_sandbox_along_and_loses_no_work(rig: Rig) {
    let seconds = marked_seconds();
    let script = format!("echo saved > file; git add file; git commit -qm work; echo ready; sleep {seconds}");
    let child = start_until_output(&mut rig.script(&script));
    assert_holds(&rig.steading(&["ls"]).stdout, &["running"]);
    kill(child);
    let is_gone = || sleeper(&seconds).is_none() && rig.confined_processes().is_empty();
    // A pod cannot tell this from a dropped stream, so it waits for a while.
    wait_until("the sandbox is gone", || is_gone() || rig.is_in_cluster());
    assert_holds(&rig.steading(&["ls"]).stdout, &["crashed"]);
    rig.apply();
    wait_until("it is gone", is_gone);
    assert_eq!(rig.sh("cat file; git log -1 --format=%s"), "saved\nwork\n");
}

fn the_agent_fixes_a_failing_test(mut rig: Rig) {
    rig.sh("echo 'echo $((2 - 2))' > add.sh; echo 'test $(sh add.sh) = 4' > test.sh");
    let edit = calls(&[("edit", json!({ "path": "add.sh", "old": "2 - 2", "new": "2 + 2" }))]);
    let _server =
        rig.model("openai", "", vec![shell("sh test.sh"), edit, shell("sh test.sh"), say("Fixed.")]);
    rig.steading(&["run", "fix the failing test"]).succeeded().printed("Fixed.\n");
    assert_eq!(rig.results(), ["[exit code 1]", "Edited add.sh at line 1.", "[exit code 0]"]);
    rig.apply();
    rig.sh("sh test.sh");
}

fn programs_use_a_secret_that_they_cannot_read(rig: Rig) {
    let web = Web::new(rig, "", "allow = ['GET API/**']");
    let seen = web.inside("get API/leak/identity; status OTHER/; env").stdout;
    assert!(
        seen.starts_with("data: Bearer REDACTED") && seen.contains("403 ") && !seen.contains(SECRET),
        "{seen}"
    );
    assert_eq!(web.had_secret("authorization"), [true]);
}

on_backends!([bwrap, host, qemu, firecracker, kubernetes]
    outputs_stay_apart_and_the_exit_code_passes
    input_and_output_pass_whole_at_any_size
    signals_reach_the_program_even_while_its_input_is_full
    a_closed_output_ends_the_program
    a_terminal_has_its_size_keys_and_resizes
    the_host_s_variables_and_descriptors_stay_out
    changes_stay_in_the_copy_until_they_are_applied
    in_place_the_changes_need_no_apply
    nothing_outlives_the_command
    a_killed_host_takes_the_sandbox_along_and_loses_no_work
    the_agent_fixes_a_failing_test
    programs_use_a_secret_that_they_cannot_read
);
