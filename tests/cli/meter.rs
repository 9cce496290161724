//! Money and tokens, whoever spends them.

use testkit::{Server, say, shell};

use crate::rig::{APIS, Ran, Rig, assert_holds};

/// One scripted reply costs this at the rig's prices.
const REPLY_COST: f64 = 0.0045;

fn spent(rig: &Rig) -> f64 {
    rig.steading(&["ls", "--json"]).lines().iter().filter_map(|session| session["cost"].as_f64()).sum()
}

#[test]
fn a_request_that_cannot_fit_is_never_sent() {
    for (limits, flags, sent, phrase) in [
        ("", &["--max-cost", "0.001"][..], 0, "--max-cost"),
        ("[limits]\ntokens = 3000", &["--model", "test/unpriced"], 2, "limits.tokens"),
        ("[limits.agent]\ncost = 0.012", &[], 2, "limits.agent.cost"),
        ("[limits.day]\ntokens = 2000", &[], 1, "limits.day.tokens"),
    ] {
        let mut rig = Rig::plain().with_flags(flags);
        let server = rig.model("openai", limits, vec![shell("true"); 5]);
        rig.steading(&["run", "task"]).exited(3).said(&[phrase]);
        assert_eq!(server.requests().len(), sent, "{phrase}");
    }
}

#[test]
fn concurrent_sessions_share_the_day_s_cap() {
    let mut rig = Rig::plain();
    let server = rig.model("openai", "[limits.day]\ncost = 0.1", vec![shell("true"); 200]);
    let sessions: Vec<_> = (0..4).map(|_| rig.command(&["run", "task"]).spawn().unwrap()).collect();
    sessions.into_iter().for_each(|session| drop(Ran::after(session).exited(3)));
    let (cost, sent) = (spent(&rig), server.requests().len());
    // Only a session's first request is a guess.
    assert!(
        (0.08..0.102).contains(&cost) && (cost - sent as f64 * REPLY_COST).abs() < 1e-9,
        "{cost} for {sent}"
    );
}

#[test]
fn a_program_s_own_model_calls_are_metered_and_capped() {
    let paths = ["chat/completions", "responses", "messages", "models/coder:streamGenerateContent?alt=sse"];
    for (api, path) in APIS.into_iter().zip(paths) {
        let mut rig = Rig::plain();
        let server = rig.model(api, "[limits]\ncost = 0.01", vec![say("Hello."); 5]);
        rig.flags = vec!["--allow".into(), format!("POST {}/**", server.url)];
        let ask = format!(
            r#"curl -s -w '%{{http_code}}\n' -d '{{"model": "coder"}}' '{}/v1/{path}' | tail -n 1"#,
            server.url
        );
        rig.inside(&[ask.as_str(); 3].join("\n")).printed("200\n200\n403\n");
        assert!((spent(&rig) - 2.0 * REPLY_COST).abs() < 1e-9, "{api}");
        assert_holds(
            &rig.steading(&["log", "--receipt"]).stdout,
            &["$0.0090 · 2200 tokens · 2 model requests", "cost limit"],
        );
    }
}

#[test]
fn a_reply_that_is_not_streamed_is_read_and_one_without_usage_is_estimated() {
    let answer = |body: &str| testkit::Answer::Status(200, Vec::new(), body.into());
    let server = Server::script(vec![
        answer("{\n\"usage\": {\"prompt_tokens\": 70, \"completion_tokens\": 7}\n}"),
        answer("{}"),
    ])
    .unwrap();
    let rig = Rig::plain().with_flags(&["--allow", &format!("POST {}/**", server.url)]);
    rig.inside(&format!(
        r#"for n in 1 2; do curl -s -d '{{"model": "anything"}}' {}/v1/chat/completions; done"#,
        server.url
    ));
    let tokens: Vec<_> = rig
        .steading(&["log", "--network", "--json"])
        .lines()
        .iter()
        .map(|entry| entry["tokens"].as_u64().unwrap())
        .collect();
    assert_eq!(tokens, [77, 7]);
}

#[test]
fn the_agent_s_model_calls_are_in_the_audit_log_and_a_failed_one_costs_nothing() {
    let mut rig = Rig::plain();
    let _server =
        rig.model("openai", "[network]\nmode = 'none'", vec![testkit::refuse(503, "busy"), say("Done.")]);
    rig.steading(&["run", "task"]).succeeded();
    let entries = rig.steading(&["log", "--network", "--json"]).lines();
    let described: Vec<_> = entries
        .iter()
        .map(|entry| format!("{} {} {}", entry["kind"], entry["status"], entry["tokens"]))
        .collect();
    assert_eq!(described, ["\"model\" 503 0", "\"model\" 200 1100"]);
}
