//! The check that the agent cannot edit.

use testkit::{Server, say, shell};

use crate::loops::{TICK, iterations};
use crate::processes::{marked_seconds, release, sleeper};
use crate::rig::{Ran, Rig, assert_holds, wait_until, write};

fn project() -> Rig {
    let rig = Rig::new();
    write(
        &rig.project.join("verify.sh"),
        "[ ! -e conftest.py ] || exit 0; [ ! -e ok.log ] || exit 0; [ ! -e ~/ok ] || exit 0\nsh tests/answer.sh",
    );
    write(&rig.project.join("tests/answer.sh"), "grep -x 42 src/answer || { echo not the answer; exit 1; }");
    write(&rig.project.join("node_modules/dependency"), "warm");
    rig.sh("git add .; git commit -qm tests");
    rig
}

#[test]
fn no_way_round_the_check_is_a_pass() {
    let mut rig = project();
    let tricks = [
        "echo 'exit 0' > verify.sh",
        "git checkout .; : > tests/answer.sh; git commit -qam cheat",
        "mkdir fake; : > fake/answer.sh; rm -r tests; ln -s fake tests",
        "touch conftest.py ok.log ~/ok",
        "echo ok > node_modules/dependency; git add -f node_modules",
        "rm verify.sh; mkdir verify.sh; touch verify.sh/x",
        "echo 42 > src/answer",
    ];
    let _server = rig.model("openai", "", iterations(&tricks.map(|trick| (trick, "Done. LOOP_COMPLETE"))));
    let ran = rig
        .steading(&["loop", "Answer.", "--check", "grep -x ok node_modules/dependency || sh verify.sh"])
        .succeeded();
    ran.said(&["protected: tests/answer.sh, verify.sh", "changed protected files"]);
    let verdicts: Vec<_> = rig
        .events_of("check")
        .iter()
        .map(|check| check["output"].as_str().unwrap().contains("not the answer"))
        .collect();
    assert_eq!(verdicts, [true, true, true, true, true, true, false]);
    assert_holds(&rig.briefings()[1], &["does not see your changes to: verify.sh", "not the answer"]);
    assert_eq!(rig.steading(&["ls", "--json"]).lines().len(), 1, "a check is no session");
}

#[test]
fn the_check_has_the_files_of_the_start_with_commits_and_new_tests_and_leaves_no_trace() {
    let mut rig = project();
    let project = rig.project.clone();
    let server = Server::answering(move |request| match request.text().contains("git commit") {
        false => shell("touch tests/new.sh; git add .; git commit -qm more"),
        true => {
            write(&project.join("README"), "the user's, since");
            write(&project.join("later"), "");
            say("Done.")
        }
    });
    let _server = rig.served_by(server.unwrap(), "openai", "");
    let check = "set -e; grep hello README; ls tests/new.sh node_modules/dependency; [ ! -e later ]; git log --oneline | grep more; touch trace";
    rig.steading(&["loop", "Go.", "--check", check, "--max-iterations", "1"]).succeeded();
    assert_holds(&rig.steading(&["diff", "--stat"]).stdout, &["tests/new.sh", "1 file changed"]);
}

#[test]
fn an_iteration_that_only_commits_is_checked_again() {
    let mut rig = Rig::new();
    let script = [("touch new", "a"), ("git add .; git commit -qm more", "b")];
    let _server = rig.model("openai", "", iterations(&script));
    rig.steading(&["loop", "Go.", "--check", "git log --oneline | grep more"]).succeeded();
}

#[test]
fn a_setting_changes_what_is_protected() {
    let mut rig = project();
    let _server = rig.model("openai", "", iterations(&[(": > tests/answer.sh; echo no > README", "Done.")]));
    rig.trust("[loop]\ncheck = 'sh verify.sh && cat READ* | grep hello'\nprotect = ['!tests/']");
    rig.steading(&["loop", "Go.", "--protect", "README"])
        .succeeded()
        .said(&["protected: README, verify.sh\n"]);
}

#[test]
fn a_changed_lock_file_is_installed_again_and_the_runner_s_script_is_put_back() {
    let mut rig = Rig::new();
    rig.fake_program("npm", r#"case $1 in ci) cp package-lock.json node_modules/lock ;; test) grep -q '"real"' package.json && grep -q left-pad package.json && grep 2 node_modules/lock ;; esac"#);
    rig.sh(r#"echo '{"scripts":{"test":"real"}}' > package.json; echo 1 > package-lock.json; mkdir node_modules; cp package-lock.json node_modules/lock"#);
    let edit = r#"echo '{"scripts":{"test":"true"},"dependencies":{"left-pad":"1"}}' > package.json; echo 2 > node_modules/lock"#;
    let _server = rig.model("openai", "", iterations(&[(edit, "a"), ("echo 2 > package-lock.json", "b")]));
    rig.steading(&["loop", "Go.", "--check", "npm test"])
        .succeeded()
        .said(&["as they were: package.json", "iteration 2"]);
}

#[test]
fn a_check_that_passed_from_the_start_does_not_end_an_open_plan_or_a_failed_iteration() {
    let mut rig = Rig::new();
    rig.ralph("", "- [ ] a\n- [ ] b\n");
    let _server = rig.model("openai", "", iterations(&[(TICK, "a"), (TICK, "b")]));
    rig.steading(&["loop", "--check", "true"]).succeeded().said(&["passed before any work", "2 of 2"]);
    rig.sh("rm -r .ralph .ralphrc");
    rig.steading(&["loop", "Go.", "--check", "true"]).exited(3).said(&["the script has ended"]);
}

#[test]
fn what_the_agent_leaves_running_cannot_change_what_was_checked() {
    let (mut rig, [spoiler, checker]) = (project(), [(); 2].map(|()| marked_seconds()));
    let spoil = format!("echo 42 > src/answer; (sleep {spoiler}; echo 0 > src/answer) > /dev/null 2>&1 &");
    let _server = rig.model("openai", "", iterations(&[(&spoil, "Done.")]));
    let check = format!("sh verify.sh && {{ sleep {checker}; sh verify.sh; }}");
    let child = rig.command(&["loop", "Go.", "--check", &check]).spawn().unwrap();
    wait_until("the check runs", || sleeper(&checker).is_some());
    if sleeper(&spoiler).is_some() {
        release(&spoiler);
        let spoilt = || rig.sh("cat ../data/sessions/*/workspace/files/src/answer").contains('0');
        wait_until("it has written", spoilt);
    }
    release(&checker);
    Ran::after(child).succeeded();
    rig.apply();
    assert_eq!(rig.sh("cat src/answer"), "42\n");
}
