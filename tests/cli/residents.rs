//! A resident agent's home, routines and service, through the terminal.

use rustix::process::Signal;
use serde_json::json;
use testkit::{Answer, Server};

use crate::household::Household;
use crate::loop_lives::supervisor;
use crate::processes::{marked_seconds, sleeper};
use crate::rig::{Ran, Rig, assert_holds, wait_until};
use crate::terminal::Terminal;

fn the_host_s_home_is_the_truth_and_keeps_what_the_agent_writes(rig: Rig) {
    let house = Household::new(rig, "");
    house.put("core.md", "\u{feff}Be kind.\r\n");
    house.put("memories/old.md", "old\n");
    let script = "$ cat memories/old.md; rm memories/old.md; echo likes tea > blocks/person.md; echo hi > note; echo rude > core.md; \
        echo x > ../core.md; ln -s /etc/passwd memories/link; git init -q repo; mkdir -p skills/tea; \
        printf -- '---\\ndescription: Brews\\n---\\nBoil' > skills/tea/SKILL.md";
    assert_holds(&house.say(&[script]), &["result: old"]);
    assert_eq!(
        [
            "blocks/person.md",
            "workspace/note",
            "memories/old.md",
            "memories/link",
            "workspace/repo/.git/HEAD"
        ]
        .map(|name| house.read(name)),
        ["likes tea\n", "hi\n", "(absent)", "(absent)", "(absent)"]
    );
    assert_eq!(
        house.sh("cd ../data/agents/ada/history; cat memories/old.md/* blocks/person.md/*"),
        "old\nWhat I know about my owner. Nothing yet.\n"
    );

    house.put("workspace/note", "edited\n");
    assert_holds(
        &house.say(&["$ cat note; ls repo/.git/HEAD history/blocks", r#"call skill {"name":"tea"}"#]),
        &["edited", "HEAD", "person.md", "Boil"],
    );
    assert_holds(
        &house.prompt(),
        &["\"Be kind.\\n", "likes tea", "tea: Brews", "the chat terminal", "result: old"],
    );

    // A sandbox that has lost its files has deleted nothing.
    house.sh("rm -rf ../data/residents/ada/sandboxes/*/workspace/{files,disk}");
    assert_holds(&house.say(&["$ cat note"]), &["edited"]);
}

fn only_the_listed_executables_start(rig: Rig) {
    let house = Household::new(rig, "executables = ['cat', 'mv', 'mkdir', 'cp']");
    let said = house.say(&["$ echo ok > a; mkdir d; mv a d; cat d/a; ls; cp /bin/cat ./own; ./own d/a"]);
    assert_eq!((said.matches("ok").count(), said.matches("Permission denied").count()), (1, 2), "{said}");
}

on_backends!([bwrap, qemu, firecracker] the_host_s_home_is_the_truth_and_keeps_what_the_agent_writes only_the_listed_executables_start);

#[test]
fn a_change_is_written_back_after_its_step_and_a_conflict_keeps_both_versions() {
    let (house, seconds) = (Household::new(Rig::new(), ""), marked_seconds());
    let _service = house.serve();
    house.say(&[&format!("$ (sleep {seconds}; echo agent > memories/a.md; touch /tmp/done) > /dev/null 2>&1 & mkdir -p memories; echo first > memories/a.md")]);
    house.put("memories/a.md", "user\n");
    let sleeping = sleeper(&seconds).unwrap().file_name().unwrap().to_str().unwrap().to_owned();
    house.sh(&format!("kill {sleeping}; until [ -e ../data/residents/ada/sandboxes/*/sandbox/tmp/done ]; do sleep 0.01; done"));
    assert_holds(&house.say(&["$ cat memories/a.md memories/a.md.conflict-*"]), &["user\nagent"]);
    assert_eq!(house.sh("cat ../data/agents/ada/memories/*"), "user\nagent\n");
}

#[test]
fn a_huge_file_stays_in_the_sandbox_and_fails_no_turn() {
    let house = Household::new(Rig::new(), "");
    assert_holds(&house.say(&["$ truncate -s 17G disk.img; echo hi > note", "$ ls"]), &["disk.img"]);
    assert_eq!([house.read("workspace/disk.img"), house.read("workspace/note")], ["(absent)", "hi\n"]);
}

#[test]
fn init_makes_an_agent_by_flags_or_by_questions_and_replaces_none() {
    let house = Household::new(Rig::new(), "");
    house.steading(&["init", "ada"]).exited(2).said(&["taken"]);
    house.steading(&["init", "../x"]).exited(2);
    house.steading(&["init", "x", "--timezone", "Mars/Olympus"]).exited(2).said(&["no time zone"]);
    house
        .steading(&["init", "dev", "--preset", "developer", "--telegram", "7,8", "--model", "test/other"])
        .succeeded();
    assert_holds(&house.read("../dev/agent.toml"), &["allow = [7, 8]", "TELEGRAM_TOKEN", "test/other"]);
    let terminal = Terminal::run(house.command(&["init"]));
    for (question, answer) in [
        ("name?", "bo"),
        ("community?", "Community"),
        ("Telegram bot", ""),
        ("Discord bot", "hush-hush"),
        ("user id?", "42"),
    ] {
        terminal.wait_for(question).press(&format!("{answer}\n"));
    }
    assert!(!terminal.exited(0).contains("hush-hush"));
    assert_eq!(house.read("../bo/discord.token"), "hush-hush");
    assert_holds(&house.read("../bo/core.md"), &["You are bo, a helpful member"]);
    house.steading(&["chat", "--agent", "adda"]).exited(2).said(&["did you mean `ada`"]);

    let terminal = Terminal::run(house.command(&["chat", "--agent", "Bo"]));
    terminal.wait_for("bo").press("say **Hello** there\r");
    terminal.wait_for("\x1b[1mHello").press("/cos");
    terminal.wait_for("Show what has been spent").press("\x03\x04");
    terminal.exited(0);
}

#[test]
fn its_commands_work_and_its_sessions_can_be_searched() {
    let house = Household::new(Rig::new(), "");
    house.say(&["the walnuts are in the cellar", "second", "/rewind", "third"]);
    assert!(!house.prompt().contains("second") && house.prompt().contains("walnuts"));
    assert_holds(&house.say(&["/Summarise", "fourth"]), &["Summarised"]);
    assert!(!house.prompt().contains("heard: the walnuts"));
    house.say(&["/summarise undo", "/model test/other", "fifth", "/reroll"]);
    assert_holds(&house.prompt(), &["heard: the walnuts", "\"model\":\"other\""]);
    assert_eq!(house.prompt().matches("fifth").count(), 1);
    assert_holds(
        &house.say(&["/cost", "/new", "/status"]),
        &["has cost $0.0", "class private, session none yet"],
    );
    house.chat(&["/model nowhere/x", "/frobnicate"]).exited(1).said(&["nowhere", "no command /frobnicate"]);

    let found = house.say(&[
        r#"call sessions {"query":"Walnut \"cellar* OR"}"#,
        r#"call sessions {"query":"Walnut CELLAR"}"#,
    ]);
    assert_holds(&found, &["walnuts are in the cellar"]);
    assert!(!house.requests().iter().rev().nth(3).unwrap().to_string().contains("fourth"));
    let first = house.steading(&["search", "ada", "third", "--json"]).succeeded().lines().remove(0);
    assert_holds(
        &house
            .say(&[&format!("call sessions {}", json!({ "session": first["session"] })), "call sessions {}"]),
        &["heard: fourth"],
    );
    house
        .steading(&["resume", "--session", first["session"].as_str().unwrap()])
        .exited(2)
        .said(&["chat --agent ada"]);
}

#[test]
fn settings_reload_and_a_broken_edit_leaves_the_old_ones_in_force() {
    let house = Household::new(Rig::new(), "model = 'test/one'");
    let service = house.serve();
    house.say(&["$ true"]);
    house.put("agent.toml", "\u{feff}model = 'test/two'\r\nexecutables = []\r\n[tools]\r\nsend = false\r\n");
    wait_until("it has reloaded", || house.journal().contains("new settings"));
    assert_holds(&house.say(&["$ ls"]), &["Permission denied"]);
    assert!(house.prompt().contains("\"model\":\"two\"") && !house.prompt().contains("\"name\":\"send\""));
    house.put("agent.toml", "model = 'test/three'\n\n[telegramm]\n");
    wait_until("it is reported", || house.journal().contains("line 3: unknown key `telegramm`"));
    assert_holds(&house.steading(&["serve", "--status"]).exited(1).stdout, &["did you mean `telegram`"]);
    service.stop();
    assert_holds(&house.say(&["hello"]), &["My settings are broken", "heard: hello"]);
    assert!(house.prompt().contains("\"model\":\"two\""));

    let fresh = Household::new(Rig::new(), "secrets = ['nothing']");
    fresh.steading(&["serve"]).exited(2).said(&["no secret named `nothing`"]);
}

#[test]
fn it_does_not_work_without_its_core_instructions() {
    let house = Household::new(Rig::new(), "");
    std::fs::write(house.file("core.md"), b"\xff\xfeB\0e\0").unwrap();
    house.chat(&["hello"]).exited(1).said(&["core.md", "UTF-8"]);
    assert!(house.requests().is_empty());
}

#[test]
fn its_budget_is_its_own() {
    let house = Household::new(Rig::new(), "[limits]\nagent = { cost = 0.006 }");
    house.chat(&["one", "two", "three"]).exited(1).said(&["I have stopped"]);
    house.steading(&["run", "four"]).succeeded();
}

#[test]
fn routines_run_are_queued_behind_a_turn_and_reach_a_chat_a_webhook_or_nobody() {
    let hook =
        Server::script([503, 200].map(|status| Answer::Status(status, Vec::new(), String::new())).into())
            .unwrap();
    let (house, seconds) = (Household::new(Rig::new(), ""), marked_seconds());
    let service = house.serve();
    let busy = house.command(&["chat", "--agent", "ada", &format!("$ sleep {seconds}")]).spawn().unwrap();
    wait_until("it is busy", || sleeper(&seconds).is_some());
    let job = |id, more: &str| {
        format!("[[cron]]\nid = '{id}'\nat = '{}'\nprompt = 'say {id} ran'\n{more}\n", jiff::Timestamp::now())
    };
    let jobs = [
        job("main", "session = 'main'"),
        job("hook", &format!("deliver = '{}/in'", hook.url)),
        job("quiet", "deliver = 'none'"),
    ];
    house.put("tasks/HEARTBEAT.md", "# List\nsay HEARTBEAT_OK");
    house.put("agent.toml", &(jobs.concat() + "[heartbeat]\nevery = '1s'\ndaily_cap = 1"));
    let has_said = |words| !house.steading(&["search", "ada", words]).stdout.is_empty();
    wait_until("the others have run", || {
        hook.requests().len() == 2 && has_said("quiet ran") && has_said("checklist")
    });
    assert_eq!(hook.requests()[1].json()["text"], "hook ran");
    assert!(!has_said("main ran"));
    assert_holds(&house.say(&["/stop", "after"]), &["main ran", "heard: after"]);
    assert!(!Ran::after(busy).stdout.contains("HEARTBEAT"));
    let asked = house.requests().len();
    service.stop();

    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(2);
    let schedule = |fields| format!("call schedule {fields}");
    let said = house.say(&[
        &schedule(json!({ "id": "tea", "at": soon, "prompt": "say tea time" })),
        &schedule(json!({ "id": "gone", "every": "1h", "prompt": "x" })),
        &schedule(json!({ "cancel": "gone" })),
        &schedule(json!({ "cancel": "main" })),
        &schedule(json!({ "id": "leak", "every": "1h", "prompt": "x", "deliver": hook.url })),
        &schedule(json!({})),
    ]);
    assert_holds(
        &said,
        &["It first runs on", "It is cancelled", "not yours to change", "no such chat", "tea: at "],
    );
    assert!(!said.contains("gone:"));
    let _service = house.serve();
    wait_until("the reminder comes", || house.say(&["/status"]).contains("tea time"));
    assert_eq!(house.requests().len(), asked + 13);
}

#[test]
fn a_crash_or_a_stop_loses_no_turn_runs_no_command_twice_and_spares_another_agent() {
    let house = Household::new(Rig::new(), "[sandbox]\nidle_minutes = 0.01");
    house.steading(&["init", "bo"]).succeeded();
    house.steading(&["serve", "-d"]).succeeded();
    house.steading(&["serve"]).exited(1).said(&["running already"]);
    let begin = |agent| {
        let seconds = marked_seconds();
        let child = house
            .command(&["chat", "--agent", agent, &format!("$ echo once >> count; sleep {seconds}")])
            .spawn()
            .unwrap();
        wait_until("it is busy", || sleeper(&seconds).is_some());
        (child, seconds)
    };
    let ((ada, _), (bo, seconds)) = (begin("ada"), begin("bo"));
    rustix::process::kill_process(supervisor(&house, "--worker\0ada"), Signal::KILL).unwrap();
    assert_holds(&Ran::after(ada).succeeded().stdout, &["was restarted"]);
    assert!(sleeper(&seconds).is_some());

    house.steading(&["serve", "--stop"]).succeeded();
    Ran::after(bo).exited(1).said(&["service has stopped"]);
    assert!(house.confined_processes().is_empty());
    assert_eq!([house.read("workspace/count"), house.read("../bo/workspace/count")], ["once\n"; 2]);
    house.steading(&["serve", "--status"]).exited(1);
    std::fs::remove_file(house.file("../bo/agent.toml")).unwrap();
    let _service = house.serve();
    house.say(&["$ true"]);
    wait_until("the idle sandbox stops", || house.confined_processes().is_empty());
    house.put("../bo/agent.toml", "");
    wait_until("the turn goes on", || !house.steading(&["search", "bo", "restarted"]).stdout.is_empty());
    assert_eq!(house.read("../bo/workspace/count"), "once\n");
}

#[test]
fn a_plan_and_a_project_s_changes_wait_for_the_owner_s_word() {
    let house = Household::new(Rig::new(), "approval = 'review'\n[projects]\napp = '../../../project'");
    let button = |said: String, command| {
        said.split(command)
            .nth(1)
            .map(|rest| format!("{command}{}", rest.split("  ").next().unwrap()))
            .unwrap()
    };
    assert_holds(&house.say(&["$ echo early > file"]), &["that is undone"]);
    let stale = button(house.say(&[r#"call plan {"plan":"- first"}"#]), "/accept");
    let accept = button(house.say(&["no, less", r#"call plan {"plan":"- second"}"#]), "/accept");
    house.chat(&[&stale]).exited(1).said(&["no longer open"]);
    assert_holds(&house.say(&[&accept, "$ echo late > other"]), &["accepted the plan"]);
    assert_eq!([house.read("workspace/file"), house.read("workspace/other")], ["(absent)", "late\n"]);

    let said = house.say(&["/project app", r#"call plan {"plan":"- edit"}"#, "yes", "$ echo one >> README"]);
    assert_holds(&said, &["README"]);
    let apply = button(house.say(&["$ echo two >> README"]), "/apply");
    house.chat(&[&button(said, "/apply")]).exited(1).said(&["no longer those"]);
    assert_eq!(house.sh("cat README"), "hello\n");
    assert_holds(&house.say(&["/diff", &apply]), &[".diff", "Applied 1 file"]);
    assert_eq!(house.sh("cat README"), "hello\none\ntwo\n");
}

#[test]
fn its_unit_is_one_that_systemd_takes() {
    let house = Household::new(Rig::new(), "");
    house.steading(&["serve", "--install"]).succeeded().said(&["systemctl --user enable"]);
    assert_holds(
        &house.sh("cat ~/.config/systemd/user/steading.service"),
        &["\" serve\n", &format!("\"STEADING_HOME={}\"", house.data.display())],
    );
    if Ran::of(house.program("sh").args(["-c", "command -v systemd-analyze"])).code != 0 {
        return crate::rig::skip("systemd-analyze is not installed");
    }
    assert_eq!(
        house.sh("systemd-analyze verify ~/.config/systemd/user/steading.service 2>&1 | grep steading || :"),
        ""
    );
}
