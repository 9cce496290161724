//! The default mode, with a person there.

use testkit::{say, shell};

use crate::rig::{Rig, assert_holds, wait_until, write};
use crate::terminal::Terminal;
use crate::toolchains::with_real;
use crate::web::Web;

fn web() -> Web {
    Web::with_rule("GET API/**")
}

/// The questions so far, once there are `count`.
fn asked(web: &Web, count: usize) -> Vec<serde_json::Value> {
    let questions = || {
        let events = web.steading(&["log", "--json"]).lines().into_iter();
        events.filter(|event| event["type"] == "permission").collect::<Vec<_>>()
    };
    wait_until("the question is asked", || questions().len() >= count);
    questions()
}

#[test]
fn a_yes_allows_reading_and_a_write_asks_by_itself() {
    let web = web();
    let terminal = Terminal::run(web.script("status OTHER/a; status OTHER/b; status -d x OTHER/c; status -d x OTHER/c; read -r line; echo \"<$line>\""));
    terminal.wait_for(&web.spell("wants GET OTHER/a")).wait_for("[n]o: ").press("s\r");
    terminal.wait_for("/c? [o]nce").press("n\r");
    terminal.wait_for("403 403").press("for the program\r");
    assert_holds(&terminal.exited(0), &["200 200", "<for the program>"]);
    assert_eq!(asked(&web, 2).len(), 2);
    web.inside("status OTHER/a").printed("403 ");
}

#[test]
fn each_answer_lasts_as_long_as_it_says_and_is_kept_outside_the_project() {
    for (key, again, next_session, elsewhere) in
        [("o", 2, "403 ", "403"), ("p", 1, "200 ", "403"), ("a", 1, "200 ", "200")]
    {
        let web = web();
        let before = web.snapshot();
        let terminal = Terminal::run(web.script("status OTHER/1; status OTHER/2"));
        for n in 1..=again {
            terminal.wait_for(&format!("/{n}? [o]nce")).press(&format!("{key}\r"));
        }
        assert_eq!(terminal.exited(0).matches("200 ").count(), 2);
        web.inside("status OTHER/3").printed(next_session);
        assert_eq!(web.sh("mkdir ../elsewhere; cd ../elsewhere; $STEADING exec -- curl -so /dev/null -w '%{http_code}' OTHER/"), elsewhere);
        assert_eq!(web.snapshot(), before);
    }
}

#[test]
fn a_question_outlives_its_client_and_another_terminal_can_answer_it() {
    let mut web = web();
    // On a busy machine, the real ones could take longer to name their registries than the client waits.
    ["npm", "pip3", "apt-get"].into_iter().for_each(|tool| web.fake_program(tool, ""));
    let script =
        r"printf '\033[?1049h'; sleep 0.2; status -m 2 OTHER/a || echo gave up; read -r; status OTHER/a";
    let terminal = Terminal::run(web.script(script));
    terminal.wait_for("in another terminal").wait_for("gave up");
    assert_holds(&web.steading(&["allow"]).stdout, &[&web.spell("GET OTHER/a"), "steading allow --session="]);
    let other = Terminal::run(web.command(&["allow"]));
    other.wait_for("[n]o: ").press("o\r");
    other.exited(0);
    terminal.press("\r");
    let screen = terminal.exited(0);
    assert!(screen.contains("200 ") && !screen.contains("[o]nce"), "{screen}");
    assert_eq!(
        web.audit().iter().map(|entry| entry["decision"].as_str().unwrap()).collect::<Vec<_>>(),
        ["denied", "allowed"]
    );
}

#[test]
fn a_rule_from_another_terminal_releases_the_agent_s_waiting_request() {
    let mut web = web();
    let config = web.config_text();
    let fetch = shell(&web.spell("curl -s OTHER/a"));
    let _server = web.model("openai", &config, vec![fetch, say("Done.")]);
    let terminal = Terminal::run(web.command(&["run", "task"]));
    terminal.wait_for("[n]o: ");
    web.sh("$STEADING allow 'GET OTHER/a'");
    terminal.exited(0);
    assert_eq!(web.results(), ["GET /a HTTP/2.0\n[exit code 0]"]);
}

#[test]
fn a_program_cannot_draw_over_a_question() {
    let web = web();
    let script = r"status OTHER/a & until status API/files/asked | grep -q 200; do sleep 0.01; done; printf '\033[2Aforged\n'; wait";
    let terminal = Terminal::run(web.script(script));
    terminal.wait_for("[n]o: ");
    write(&web.outside("site/asked"), "");
    terminal.wait_for("␛[2Aforged").press("n\r");
    assert!(!terminal.exited(0).contains("\x1b[2A"));
}

#[test]
fn one_question_covers_the_user_s_registries_and_the_hosts_that_they_name() {
    if with_real(Rig::plain(), "npm").is_none() {
        return;
    }
    let mut web = Web::new(Rig::new(), "", "allow = ['GET https://unused.example.test/**']");
    // The machine's own tools would name real registries, which a test must not contact.
    web.fake_program("pip3", "");
    web.fake_program("apt-get", "");
    write(&web.home.join(".npmrc"), &web.spell("registry=API/files/\n"));
    write(&web.outside("site/npm/latest"), &web.spell(r#"{ "dist": { "tarball": "OTHER/files/npm.tgz" } }"#));
    let terminal = Terminal::run(web.script("status API/package; status OTHER/tarball"));
    terminal.wait_for("[n]o: ").press("p\r");
    assert_eq!(terminal.exited(0).matches("200 ").count(), 2);
    let meaning = web.spell("reading from the package registries that your own tools use: api.example.test:PORT, other.example.test:PORT");
    assert_eq!(asked(&web, 1).iter().map(|question| &question["meaning"]).collect::<Vec<_>>(), [&meaning]);
}
