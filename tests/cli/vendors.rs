//! What a vendor's agent gets, with scripts in place of the real programs.

use serde_json::{Value, json};
use testkit::{Answer, Server, say};

use crate::loops::SIGNAL;
use crate::rig::{KEY, Rig, assert_holds, write};

/// Its arguments are a path and perhaps a body.
const CLIENT: &str = r#"[ "$1" != --settings ] || shift 2
    curl -s -w ' %{http_code}\n' "$ANTHROPIC_BASE_URL$1" -H "x-api-key: $ANTHROPIC_API_KEY" -d "${2:-{\"model\":\"coder\"\}}" | tail -c 300"#;

fn with_claude(script: &str, answers: Vec<Answer>) -> (Rig, Server) {
    let mut rig = Rig::new();
    rig.fake_program("claude", script);
    let server = rig.model("anthropic", "", answers);
    (rig, server)
}

on_backends!([bwrap, host, qemu, firecracker, kubernetes] an_agent_of_the_user_s_own_has_its_model_and_no_key);

fn an_agent_of_the_user_s_own_has_its_model_and_no_key(mut rig: Rig) {
    let server = rig.model("openai", "", vec![say("LOOP_COMPLETE")]);
    let script = r#"read -r task; env > seen; curl -s "$BASE/chat/completions" -d "{\"model\":\"$1\",\"task\":\"$task\"}" > /dev/null; echo LOOP_COMPLETE"#;
    let description = format!(
        "api = 'openai'\nvariables = {{ BASE = '{{url}}/v1' }}\narguments = [['-c', '''{script}''', 'sh', '{{model}}']]"
    );
    write(&rig.data.join("vendors/sh.toml"), &format!("\u{feff}{}", description.replace('\n', "\r\n")));
    rig.steading(&["loop", "Go.", "--agent", "sh"]).succeeded().said(&["$0.00"]);
    let request = &server.requests()[0];
    assert_eq!(request.json(), json!({ "model": "coder", "task": "Go." }));
    assert_eq!(request.header("authorization").unwrap(), format!("Bearer {KEY}"));
    let seen = rig.steading(&["diff"]).stdout;
    assert!(seen.contains("BASE=") && !seen.contains(KEY));
}

#[test]
fn the_door_serves_inference_and_nothing_that_reaches_further() {
    let echo = Answer::Status(400, Vec::new(), format!("bad key {KEY}"));
    let (rig, server) = with_claude(CLIENT, vec![say("Hi."), echo]);
    let ask = |arguments: &[&str]| {
        rig.steading(&[&["exec", "--", "claude"], arguments].concat()).succeeded().stdout
    };
    assert!(ask(&["/v1/messages?beta=true"]).ends_with(" 200\n"));
    assert_eq!(rig.steading(&["log", "--receipt", "--json"]).lines()[0]["cost"], 0.0045);
    assert!(!ask(&["/v1/messages"]).contains(KEY));
    for arguments in [
        &["/v1/files"][..],
        &["/v1/messages", r#"{"tools":[{"type":"web_fetch_1"}]}"#],
        &["/v1/messages/../files"],
    ] {
        assert!(ask(arguments).ends_with(" 403\n"), "{arguments:?}");
    }
    let requests = server.requests();
    assert_eq!(
        (requests.len(), requests[0].path.as_str(), requests[0].header("x-api-key")),
        (2, "/v1/messages?beta=true", Some(KEY))
    );
}

#[test]
fn its_usage_is_capped() {
    let (rig, server) = with_claude(CLIENT, vec![say("Hi."); 9]);
    let thrice = |cap: &str| {
        rig.steading(&[
            "exec",
            "--with",
            "claude",
            cap,
            "sh",
            "-c",
            "for i in 1 2 3; do claude /v1/messages; done",
        ])
    };
    assert_eq!(thrice("--max-cost=0.01").said(&["cost limit"]).stdout.matches(" 403\n").count(), 1);
    thrice("--max-steps=1").said(&["--max-steps"]);
    assert_eq!(server.requests().len(), 3);
}

#[test]
fn what_is_missing_is_named() {
    let mut rig = Rig::new();
    rig.fake_program("claude", "echo 2.1");
    rig.steading(&["exec", "--", "claude", "--version"]).succeeded().printed("2.1\n").said(&["has no model"]);
    rig.steading(&["loop", "Go.", "--agent", "claude"])
        .exited(2)
        .said(&["log in with `claude`", "`api` is anthropic"]);
    let _server = rig.model("gemini", "", Vec::new());
    rig.steading(&["exec", "--model", "test/coder", "--", "claude"]).exited(125).said(&["does not speak"]);
    rig.steading(&["exec", "--", "/nowhere/gemini"]).exited(125).said(&["not in the sandbox", "npm install"]);
}

#[test]
fn in_a_named_sandbox_it_has_its_model_for_a_command_or_for_good() {
    let (rig, server) = with_claude(CLIENT, vec![say("Hi."); 3]);
    rig.up("box");
    rig.steading(&["exec", "--in", "box", "--", "claude", "/v1/messages"]).succeeded();
    assert_eq!(rig.within("box", "echo ${ANTHROPIC_BASE_URL:-none}"), "none\n");
    rig.steading(&["exec", "--in", "box", "-d", "--", "claude"]).exited(125).said(&["up box --with claude"]);
    rig.steading(&["up", "box", "--with", "claude"]).succeeded();
    rig.steading(&["ssh", "box", "claude /v1/messages"]).succeeded();
    rig.steading(&["exec", "--in", "box", "--", "claude", "/v1/messages"]).succeeded();
    assert_eq!(server.requests().len(), 3);
}

#[test]
fn a_subscription_is_refreshed_on_the_host_and_written_back() {
    let mut rig = Rig::new();
    rig.fake_program("claude", &format!("env; cat ~/.claude/.credentials.json; {CLIENT}"));
    let tokens = json!({ "access_token": "new-access-token", "refresh_token": "new-refresh-token", "expires_in": 3600 });
    let server =
        Server::script(vec![Answer::Status(200, Vec::new(), tokens.to_string()), say("a"), say("b")])
            .unwrap();
    let description = include_str!("../../vendors/claude.toml");
    let description = description
        .replace("https://api.anthropic.com", &server.url)
        .replace("https://platform.claude.com", &server.url);
    write(&rig.data.join("vendors/claude.toml"), &description);
    let (file, old) = (
        rig.home.join(".claude/.credentials.json"),
        json!({ "accessToken": "old-access-token", "refreshToken": "old-refresh-token", "expiresAt": 1, "plan": "max" }),
    );
    write(&file, &json!({ "claudeAiOauth": old }).to_string());
    for _ in 0..2 {
        let seen = rig.steading(&["exec", "--", "claude", "/v1/messages"]).succeeded().stdout;
        assert!(seen.contains("CLAUDE_CODE_OAUTH_TOKEN=") && !seen.contains("-token"), "{seen}");
    }
    let requests = server.requests();
    assert_eq!(requests[0].json()["refresh_token"], "old-refresh-token");
    assert_eq!(
        [1, 2].map(|place| requests[place].header("authorization")),
        [Some("Bearer new-access-token"); 2]
    );
    let kept: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    assert_eq!(
        [&kept["claudeAiOauth"]["refreshToken"], &kept["claudeAiOauth"]["plan"]],
        ["new-refresh-token", "max"]
    );
}

#[test]
fn an_error_in_its_json_is_no_completion_and_ralph_s_settings_reach_it() {
    let result = |is_error: bool| json!({ "type": "result", "session_id": "abc", "is_error": is_error, "result": SIGNAL });
    let script = format!(
        "echo \"$ANTHROPIC_MODEL ${{*:7}}\" >> calls; case $(wc -l < calls) in 1) echo '{}' ;; 2) echo '{}' ;; *) echo '{}' ;; esac",
        json!({ "session_id": "abc", "result": "Working." }),
        result(true),
        result(false)
    );
    let (rig, _server) = with_claude(&script, Vec::new());
    rig.ralph("ALLOWED_TOOLS=\"Read,Bash(git *)$TEST_KEY\"\nCLAUDE_MODEL=opus", "- [x] a");
    rig.steading(&["loop", "--agent", "claude"]).succeeded().said(&["iteration 3"]);
    rig.apply();
    let tools = "--allowedTools=Read,Bash(git *)";
    assert_eq!(rig.sh("cat calls"), format!("opus {tools}\nopus --resume abc {tools}\nopus {tools}\n"));
}

#[test]
fn refused_permissions_open_the_breaker_and_a_hanging_agent_is_stopped() {
    let (mut rig, _server) =
        with_claude(r#"mktemp -p .; echo '{"result":"May I?","permission_denials":[{}]}'"#, Vec::new());
    rig.ralph("CLAUDE_TIMEOUT_MINUTES=0.02", "- [ ] a");
    rig.steading(&["loop", "--agent", "claude"]).exited(3).said(&["2 iterations in a row were refused"]);
    rig.fake_program("claude", "sleep 600");
    rig.steading(&["loop", "--agent", "claude", "--max-iterations", "1"])
        .exited(3)
        .said(&["stopped after 1 s"]);
}

#[test]
fn a_usage_limit_is_what_the_broker_saw() {
    let limited = Answer::Status(429, vec![("retry-after", "1".into())], "{}".into());
    let script = r#"case $(curl -s -o /dev/null -w '%{http_code}' "$ANTHROPIC_BASE_URL/v1/messages" -d '{}') in
        429) exit 1 ;; *) [ -e once ] && echo LOOP_COMPLETE || { touch once; echo 'API Error: 429 usage limit reached'; exit 1; } ;; esac"#;
    let (rig, _server) = with_claude(script, vec![say("a"), limited, say("b")]);
    rig.steading(&["loop", "Go.", "--agent", "claude", "--max-iterations", "2"]).succeeded();
    assert_eq!(rig.events_of("waiting").len(), 1);
}

#[test]
fn a_ralph_yml_with_machinery_runs_under_the_real_program_whose_status_counts() {
    let (mut rig, _server) = with_claude("echo $ANTHROPIC_API_KEY", Vec::new());
    write(&rig.project.join("ralph.yml"), "cli:\n  backend: claude\nhats:\n  builder:\n    name: B\n");
    for (script, status) in
        [("exit 0", 0), ("exit 1", 1), ("exit 2", 3), ("[ -e again ] || { touch again; exit 3; }", 0)]
    {
        rig.fake_program("ralph", &format!("echo \"$*\"; claude; {script}"));
        let ran = rig.steading(&["loop"]).exited(status);
        assert_holds(&ran.stderr, &["run --autonomous --backend claude", "steading-placeholder"]);
    }
    rig.steading(&["loop", "--check", "false"]).exited(3).said(&["not done"]);
    rig.steading(&["loop", "--agent", "builtin"]).exited(2);
}
