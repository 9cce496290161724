//! The four APIs, against a scripted server that also misbehaves.

use std::time::Duration;

use serde_json::Value;
use testkit::{Answer, End, Server, refuse, say, shell};

use crate::rig::{APIS, KEY, Rig, assert_holds, write};

fn limited(seconds: &str) -> Answer {
    Answer::Status(429, vec![("retry-after", seconds.into())], "{}".into())
}

#[test]
fn every_api_holds_a_conversation_in_which_each_request_extends_the_last() {
    let paths = [
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/models/coder:streamGenerateContent?alt=sse",
    ];
    for ((api, path), header) in
        APIS.into_iter().zip(paths).zip(["authorization", "authorization", "x-api-key", "x-goog-api-key"])
    {
        let mut rig = Rig::new();
        let server = rig.model(api, "", vec![shell("echo $((6 * 7))"), shell("true"), say("Résumé: done.")]);
        rig.steading(&["run", "task"])
            .succeeded()
            .printed("Résumé: done.\n")
            .said(&["3 steps · 3300 tokens · $0.0135"]);

        let requests = server.requests();
        assert!(requests[0].path == path && requests[0].header(header).unwrap().ends_with(KEY), "{api}");
        assert!(requests[0].body.len() <= 9000, "{api}: {} bytes", requests[0].body.len());
        assert_holds(&requests[1].text(), &["42\\n"]);
        let marker = r#","cache_control":{"type":"ephemeral"}"#;
        assert_eq!(requests[2].text().matches(marker).count(), if api == "anthropic" { 2 } else { 0 });
        for pair in requests.windows(2) {
            let [earlier, later] = [&pair[0], &pair[1]].map(|request| request.text().replace(marker, ""));
            assert!(later.starts_with(earlier.strip_suffix("]}").unwrap()), "{api}:\n{earlier}\n{later}");
        }
    }
}

#[test]
fn half_a_reply_is_retried_visibly_and_never_acted_on() {
    std::thread::scope(|scope| {
        for (api, end) in APIS
            .into_iter()
            .flat_map(|api| [End::Early, End::Disconnect, End::Overloaded, End::Stall].map(|end| (api, end)))
        {
            scope.spawn(move || {
                let mut rig = Rig::plain();
                let server =
                    rig.model(api, "stall_seconds = 2", vec![shell("touch half").ending(end), say("Done.")]);
                rig.steading(&["run", "task"]).succeeded().said(&["retrying in", "no changes"]);
                assert_eq!(server.requests()[0].body, server.requests()[1].body, "{api} {end:?}");
            });
        }
    });
}

#[test]
fn retry_after_is_honoured_and_server_errors_back_off() {
    let mut rig = Rig::plain();
    let server = rig.model("openai", "", vec![limited("1"), refuse(503, "busy"), say("Done.")]);
    rig.steading(&["run", "task"]).succeeded().said(&["429", "503 Service Unavailable: busy"]);
    let times: Vec<_> = server.requests().iter().map(|request| request.arrived).collect();
    assert!(
        times[1] - times[0] >= Duration::from_millis(990)
            && times[2] - times[1] >= Duration::from_millis(700)
    );

    let _server = rig.model("openai", "", vec![limited("86400")]);
    rig.steading(&["run", "task"]).exited(1).said(&["asks for a wait of", "hint:"]);
}

#[test]
fn a_list_of_keys_rotates_on_429_and_then_stays() {
    let mut rig = Rig::plain();
    write(&rig.data.join("second"), "\u{feff}from-a-file\r\n");
    let keys =
        "api_key = [{ env = 'TEST_KEY' }, { file = 'second' }, { command = ['echo', 'from-a-command'] }]";
    let server =
        rig.model("anthropic", keys, vec![limited("600"), limited("600"), shell("true"), say("Done.")]);
    rig.steading(&["run", "task"]).succeeded();
    let used: Vec<_> =
        server.requests().iter().map(|request| request.header("x-api-key").unwrap().to_owned()).collect();
    assert_eq!(used, [KEY, "from-a-file", "from-a-command", "from-a-command"]);
}

#[test]
fn a_usual_key_variable_is_all_the_set_up_that_is_needed() {
    let providers = [
        ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "", "/v1/messages"),
        ("OPENAI_API_KEY", "OPENAI_BASE_URL", "/v1/", "/v1/chat/completions"),
        ("GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "", "/v1beta/models/gemini"),
    ];
    for (key, address, version, path) in providers {
        let (mut rig, server) = (Rig::plain(), Server::script(vec![say("Done.")]).unwrap());
        rig.set(key, KEY);
        rig.set(address, format!("{}{version}", server.url));
        rig.steading(&["run", "task"]).succeeded().said(&["tokens · $0.00"]);
        assert!(server.requests()[0].path.starts_with(path));
    }
}

#[test]
fn a_preset_needs_only_what_differs() {
    let (mut rig, server) = (Rig::plain(), Server::script(vec![say("Done."); 3]).unwrap());
    rig.config(&format!(
        "providers.ollama.base_url = '{0}/v1'\nproviders.openrouter.base_url = '{0}/api/v1'",
        server.url
    ));
    rig.set("OPENROUTER_API_KEY", KEY);
    rig.set("AZURE_OPENAI_API_KEY", KEY);
    rig.set("AZURE_OPENAI_ENDPOINT", format!("{}/", server.url));
    for model in ["ollama/qwen3:8b", "openrouter/anthropic/claude-x", "azure/deployment"] {
        rig.steading(&["run", "--model", model, "task"]).succeeded();
    }
    let describe = |request: &testkit::Request| {
        let body = request.json();
        format!(
            "{} {} {} {}",
            request.path,
            body["model"],
            request.header("authorization").is_some(),
            body["cache_control"]["type"]
        )
    };
    let expected = [
        r#"/v1/chat/completions "qwen3:8b" false null"#,
        r#"/api/v1/chat/completions "anthropic/claude-x" true "ephemeral""#,
        r#"/openai/v1/responses "deployment" true null"#,
    ];
    assert_eq!(server.requests().iter().map(describe).collect::<Vec<_>>(), expected);
}

#[test]
fn an_option_that_the_server_refuses_is_dropped_for_good() {
    let mut rig = Rig::plain();
    let server = rig.model(
        "openai",
        "",
        vec![refuse(400, "Unknown field: stream_options"), shell("true"), say("Done.")],
    );
    rig.steading(&["run", "task"]).succeeded();
    let sent: Vec<_> =
        server.requests().iter().map(|request| request.json()["stream_options"] != Value::Null).collect();
    assert_eq!(sent, [true, false, false]);
}

#[test]
fn a_reply_that_hit_the_output_limit_is_continued() {
    let mut rig = Rig::plain();
    let server =
        rig.model("anthropic", "", vec![say("First half").ending(End::OutputLimit), say("Second half.")]);
    rig.steading(&["run", "task"]).succeeded().printed("First half\nSecond half.\n");
    assert_holds(&server.requests()[1].text(), &["was cut off"]);
}

#[test]
fn an_unpriced_model_is_not_called_free() {
    let mut rig = Rig::plain();
    let _server = rig.model("openai", "", vec![say("Done.")]);
    rig.steading(&["run", "--model", "test/mystery", "task"])
        .succeeded()
        .said(&["price of test/mystery is not known", "price unknown"]);
}
