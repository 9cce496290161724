//! `approval = "review"`.

use serde_json::json;
use testkit::{Answer, calls, say, shell};

use crate::rig::{Rig, assert_holds};
use crate::terminal::Terminal;

fn plan(text: &str) -> Answer {
    calls(&[("plan", json!({ "plan": text }))])
}

fn nothing_changes_until_a_plan_is_accepted(mut rig: Rig) {
    let attempt = || shell("cat README; echo early >> README; touch new");
    let replies = vec![
        attempt(),
        plan("Plan A"),
        attempt(),
        plan("Plan B"),
        shell("echo late >> README"),
        say("Done."),
    ];
    let server = rig.model("openai", "", replies);
    rig.configure("approval = 'review'", "model");
    let ran = rig.steading(&["run", "the task"]).exited(4);
    assert_holds(&ran.stdout, &["Plan A"]);
    assert_holds(&rig.results()[0], &["hello", "Read-only file system"]);
    rig.steading(&["resume", "use fewer files"]).exited(4);
    assert_holds(&server.requests()[2].text(), &["the task", "Plan A", "use fewer files"]);
    rig.steading(&["resume", "Yes."]).printed("Done.\n");
    rig.apply().succeeded();
    assert_eq!(rig.sh("cat README; git status --short"), "hello\nlate\n M README\n");
}

on_backends!([bwrap, qemu, firecracker, kubernetes] nothing_changes_until_a_plan_is_accepted);

#[test]
fn a_write_to_the_outside_waits_for_the_plan_too() {
    let (mut rig, site) = (Rig::new(), testkit::Server::script(vec![say(""); 4]).unwrap());
    let requests =
        || shell(&format!("curl -s --noproxy '' {0}/read; curl -s --noproxy '' -d x {0}/write", site.url));
    let _server = rig.model("openai", "", vec![requests(), plan("Plan"), requests(), say("Done.")]);
    rig.configure("approval = 'review'", "model");
    rig.steading(&["run", "--allow", &format!("* {}/**", site.url), "task"]).exited(4);
    rig.steading(&["resume", "yes"]).succeeded();
    let paths: Vec<_> = site.requests().into_iter().map(|request| request.path).collect();
    assert_eq!(paths, ["/read", "/read", "/write"], "{:?}", rig.results());
}

#[test]
fn at_a_terminal_the_run_goes_straight_on() {
    let mut rig = Rig::new();
    let _server = rig.model("openai", "", vec![plan("Plan A"), shell("touch made"), say("Done.")]);
    rig.configure("approval = 'review'", "model");
    let terminal = Terminal::run(rig.command(&["run", "task"]));
    terminal.wait_for("Accept this plan?").press("yes\n");
    terminal.exited(0);
    rig.apply().printed("  added made\n");
}
