//! The JSON API behind the web page. `scripts/test-web` tests the page itself.

use serde_json::{Value, json};
use store::{Event, Spending, Store};
use testkit::{Server, say, shell};

use crate::household::Household;
use crate::processes::kill;
use crate::rig::{Rig, assert_holds, start_until_output, wait_until};
use crate::visitor::Visitor;

fn latest(visitor: &Visitor) -> String {
    format!("sessions/{}", visitor.get("sessions")[0]["id"].as_str().unwrap())
}

fn reviewed(diff: &Value) -> Value {
    json!({ "versions": [diff["parts"][0]["version"]] })
}

#[test]
fn events_and_sessions_come_a_page_at_a_time_from_the_end() {
    let rig = Rig::plain();
    let (visitor, store) = (Visitor::of(&rig, ""), Store::open(&rig.data.join("log.db")).unwrap());
    let sessions = ["a1", "b2", "c3"].map(|id| store.create(id, "/p", "/p", &format!("Task {id}")).unwrap());
    let long = "é".repeat(10_000);
    for text in (1..250).map(|number| number.to_string()).chain([long.clone()]) {
        store.append(&sessions[0], Event::Message { text, steers: false }).unwrap();
    }
    for (query, numbers) in [
        ("", 151..251),
        ("before=151", 51..151),
        ("before=3", 1..3),
        ("after=7&limit=2", 8..10),
        ("after=250", 0..0),
    ] {
        assert_eq!(
            visitor.each(&format!("sessions/a1/events?{query}"), "sequence"),
            json!(Vec::from_iter(numbers)),
            "{query}"
        );
    }
    assert_eq!(visitor.each("sessions/a/events?limit=2", "is_cut"), json!([null, true]));
    assert_eq!(visitor.get("sessions/a1/events?limit=1")[0]["text"], long[..6000]);
    assert_eq!(visitor.get("sessions/a1/events/250")["text"], long);
    visitor.ask("GET /api/sessions/a1/events/251", "").refused(404, "no event 251");
    assert_eq!(visitor.get("sessions/a1")["events"], 250);
    for (query, ids) in [
        ("limit=2", json!(["c3", "b2"])),
        ("before=b2", json!(["a1"])),
        ("search=task+B", json!(["b2"])),
        ("only=running", json!([])),
    ] {
        assert_eq!(visitor.each(&format!("sessions?{query}"), "id"), ids, "{query}");
    }
}

#[test]
fn a_diff_is_applied_only_as_it_was_shown_and_can_be_undone() {
    let mut rig = Rig::new();
    let _model = rig.model(
        "openai",
        "",
        vec![shell("echo one > README"), say("Done."), shell("echo two > README"), say("Done.")],
    );
    rig.steading(&["run", "Change it."]).succeeded();
    let visitor = Visitor::of(&rig, "");
    let session = latest(&visitor);
    let (diff, apply) =
        (|| visitor.get(&format!("{session}/diff")), |body| visitor.post(&format!("{session}/apply"), body));
    let first = diff();
    assert_holds(first["parts"][0]["patch"].as_str().unwrap(), &["-hello\n+one\n"]);
    rig.steading(&["resume", "Again."]).succeeded();
    apply(reviewed(&first)).refused(409, "no longer those that were shown");

    rig.sh("echo mine > README");
    apply(reviewed(&diff())).refused(409, "your files are as they were");
    rig.sh("git checkout README");
    assert_eq!(
        apply(reviewed(&diff())).json(200)["parts"][0]["files"],
        json!([{ "path": "README", "change": "changed" }])
    );
    assert_eq!((rig.sh("cat README"), visitor.get("sessions?only=unapplied")), ("two\n".into(), json!([])));
    visitor.post(&format!("{session}/undo"), json!({})).json(200);
    assert_eq!(
        (rig.sh("cat README"), visitor.each("sessions?only=unapplied", "title")),
        ("hello\n".into(), json!(["Change it."]))
    );
}

#[test]
fn a_running_session_can_be_looked_at_and_a_crashed_one_is_recovered() {
    let rig = Rig::new();
    let visitor = Visitor::of(&rig, "");
    let child = start_until_output(&mut rig.script("seq 400000 > large; echo begun; sleep 600"));
    let session = latest(&visitor);
    assert_eq!(visitor.each("sessions?only=running", "state"), json!(["running"]));
    assert_eq!(visitor.get(&format!("{session}/diff"))["parts"], json!([]));
    visitor.post(&format!("{session}/apply"), json!({ "versions": ["00"] })).refused(409, "still running");
    kill(child);
    wait_until("it has crashed", || visitor.get(&session)["state"] == "crashed");
    let part = &visitor.get(&format!("{session}/diff"))["parts"][0];
    assert_eq!((&part["is_cut"], part["patch"].as_str().unwrap().len()), (&json!(true), 2 << 20));
}

#[test]
fn a_named_sandbox_is_listed_and_applied_and_waiting_for_it_holds_up_nothing_else() {
    let mut rig = Rig::new();
    let _model = rig.model("openai", "", vec![shell("echo new > added"), say("Done.")]);
    rig.up("box");
    rig.steading(&["run", "--in", "box", "Add it."]).succeeded();
    let visitor = Visitor::of(&rig, "");
    assert_eq!(
        (visitor.each("sandboxes", "name"), visitor.each("sandboxes", "state")),
        (json!(["box"]), json!(["running"]))
    );
    let id = visitor.get("sessions/box")["id"].clone();
    assert_eq!(visitor.each(&format!("sessions?within={}", id.as_str().unwrap()), "sandbox"), json!(["box"]));

    let turn = std::fs::File::open(rig.data.join("sandboxes/.turns/box")).unwrap();
    turn.lock().unwrap();
    let waiting = visitor.open("GET /api/sessions/box/diff", &["Host: localhost", &visitor.bearer()], "");
    assert_holds(&visitor.ask("GET /metrics", "").body, &["steading_sandboxes{state=\"running\"} 1\n"]);
    rig.steading(&["serve", "--status"]).succeeded();
    drop(turn);
    assert_holds(&std::io::read_to_string(waiting).unwrap(), &["+new"]);

    let stale = visitor.get("sessions/box/diff");
    rig.within("box", "echo newer > added");
    visitor.post("sessions/box/apply", reviewed(&stale)).refused(409, "no longer those");
    visitor.post("sessions/box/apply", reviewed(&visitor.get("sessions/box/diff"))).json(200);
    assert_eq!(rig.sh("cat added"), "newer\n");
}

#[test]
fn a_race_s_attempts_are_listed_together_with_their_winner() {
    let mut rig = Rig::new();
    let model = Server::answering(|request| match request.json() {
        body if body["model"] == "slow" => shell("sleep 600"),
        body if body["messages"].as_array().unwrap().last().unwrap()["role"] == "tool" => {
            say("<promise>COMPLETE</promise>")
        }
        _ => shell("touch answer"),
    });
    let _model = rig.served_by(model.unwrap(), "openai", "");
    rig.inside("true");
    rig.steading(&["loop", "Alone.", "--check", "ls answer"]).succeeded();
    rig.steading(&["loop", "Go.", "--check", "ls answer", "--model", "test/slow,test/coder"]).succeeded();
    let visitor = Visitor::of(&rig, "");
    assert_eq!(
        visitor.each("sessions?only=loops", "title"),
        json!(["loop: Go.", "loop: Go.", "loop: Alone."])
    );
    let [race] = &visitor.get("races").as_array().unwrap().clone()[..] else { panic!("there is one race") };
    let standings = [0, 1].map(|place| {
        ["attempt", "model", "iterations", "files"].map(|key| &race["attempts"][place]["loop"][key])
    });
    assert_eq!(json!(standings), json!([[1, "test/slow", 0, 0], [2, "test/coder", 1, 1]]));
    assert_eq!(race["winner"], race["attempts"][1]["id"]);
    assert_eq!(visitor.get(&format!("races?before={}", race["oldest"].as_str().unwrap())), json!([]));
}

#[test]
fn an_agent_is_talked_to_and_its_requests_are_approved_and_accounted_for() {
    let (house, site) =
        (Household::new(Rig::plain(), ""), Server::answering(|_| testkit::refuse(200, "served")).unwrap());
    house.configure("[network]\nhosts = { 'api.example.test' = '127.0.0.1' }", "[models");
    let (visitor, url) = (Visitor::of(&house, ""), site.url.replace("127.0.0.1", "api.example.test"));
    let tell =
        |text: &str| visitor.post("agents/ada/messages", json!({ "text": text })).json(200)["key"].clone();

    // With nobody listening, the answer waits.
    let key = tell("say Hello.");
    wait_until("it has answered", || visitor.get("agents/ada/messages")["messages"][1]["from"] == "agent");
    assert_eq!(visitor.get("agents/ada/messages")["messages"][0]["text"], "say Hello.");
    let mut posts = visitor.posts("ada");
    let mut answer_to =
        |key: Value| posts.find(|post| post["answers"] == key).unwrap()["text"].as_str().unwrap().to_owned();
    assert_eq!(answer_to(key), "Hello.");

    for (path, answer, result) in [("yes", "once", "served"), ("no", "no", "403")] {
        let key = tell(&format!("$ curl -s -w '%{{http_code}}' -d x {url}/{path}"));
        wait_until("it asks", || {
            visitor.each("questions", "request") == json!([format!("POST {url}/{path}")])
        });
        assert_eq!(visitor.each("questions", "agent"), json!(["ada"]));
        let question = format!("questions/{}", visitor.get("questions")[0]["number"]);
        visitor.post(&question, json!({ "answer": answer })).json(200);
        visitor.post(&question, json!({ "answer": "always" })).refused(404, "no longer open");
        assert_holds(&answer_to(key), &[result]);
    }

    let asker = visitor
        .get("sessions")
        .as_array()
        .unwrap()
        .iter()
        .map(|session| format!("sessions/{}", session["id"].as_str().unwrap()))
        .find(|session| visitor.get(&format!("{session}/requests?only=denied")) != json!([]))
        .unwrap();
    assert_eq!(visitor.each(&format!("{asker}/requests?only=denied"), "url"), json!([format!("{url}/no")]));
    let numbers = visitor.each(&format!("{asker}/requests"), "number");
    assert_eq!(
        visitor.each(&format!("{asker}/requests?limit=1&before={}", numbers[0]), "number"),
        json!([numbers[1]])
    );
    assert_eq!(
        visitor.get(&format!("{asker}/receipt"))["writes"],
        json!({ format!("POST {url}/yes · 200"): 1 })
    );
    let tokens = 5 * (testkit::INPUT_TOKENS + testkit::OUTPUT_TOKENS);
    assert_eq!(visitor.get("agents")[0]["total"]["tokens"], tokens);
    assert_holds(
        &visitor.ask("GET /metrics", "").body,
        &[
            "# TYPE steading_requests_total counter\nsteading_requests_total{decision=\"allowed\"} 6\nsteading_requests_total{decision=\"denied\"} 1\n",
            "steading_agent_up{agent=\"ada\"} 1\n",
            &format!("steading_tokens{{agent=\"ada\"}} {tokens}\n"),
        ],
    );
}

#[test]
fn spending_is_summed_by_the_day_with_no_day_left_out() {
    let rig = Rig::plain();
    let (visitor, store) = (Visitor::of(&rig, ""), Store::open(&rig.data.join("log.db")).unwrap());
    let days = visitor.each("spending?days=4", "day");
    for (account, place, cost) in
        [("agent ada", 0, 8.0), ("agent ada", 1, 0.5), ("agent bo", 1, 2.0), ("day", 1, 2.5)]
    {
        store
            .spend(&format!("{account} {}", days[place].as_str().unwrap()), Spending { tokens: 10, cost })
            .unwrap();
    }
    assert_eq!(visitor.each("spending?days=3", "cost"), json!([2.5, 0.0, 0.0]));
    assert_eq!(visitor.get("spending?days=3")[0]["agents"]["bo"], json!({ "tokens": 10, "cost": 2.0 }));
    assert_holds(
        &visitor.ask("GET /metrics", "").body,
        &["steading_cost_dollars{agent=\"ada\"} 8.5\n", "steading_cost_today_dollars{agent=\"ada\"} 0\n"],
    );
}
