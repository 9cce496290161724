//! The real Claude Code, Codex and Gemini CLI, against a scripted model. `scripts/test-vendors` runs these.

use std::sync::{Arc, Mutex};

use serde_json::json;
use testkit::{Answer, Request, Server, calls, say};

use crate::loops::{SIGNAL, TICK};
use crate::rig::{KEY, Rig, assert_holds, skip, wait_until, write};
use crate::terminal::Terminal;

#[derive(Clone, Copy)]
struct Vendor {
    name: &'static str,
    api: &'static str,
    tool: (&'static str, &'static str),
    /// Its flag for a task with nobody there.
    headless: &'static str,
    /// On its screen once it takes input.
    ready: &'static str,
}

const CLAUDE: Vendor =
    Vendor { name: "claude", api: "anthropic", tool: ("Bash", "command"), headless: "-p", ready: "bypass" };
const CODEX: Vendor = Vendor {
    name: "codex",
    api: "openai-responses",
    tool: ("exec_command", "cmd"),
    headless: "exec",
    ready: "coder",
};
const GEMINI: Vendor = Vendor {
    name: "gemini",
    api: "gemini",
    tool: ("run_shell_command", "command"),
    headless: "-p",
    ready: "Type your message",
};
/// Copies every place where a key could be.
const SEARCH: &str =
    "(env; cat /proc/*/environ; grep -rs sk-test- ~/.c* ~/.gemini /tmp) | tr '\\0' '\\n' | sort -u > seen";

type Seen = Arc<Mutex<Vec<Request>>>;

/// The agent's own side requests, which offer no tools, get a word each.
fn model(vendor: Vendor, script: Vec<Answer>) -> (Server, Seen) {
    let seen = Seen::default();
    let kept = seen.clone();
    let server = Server::answering(move |request| {
        if request.path.contains("/v1internal") && !request.path.contains("stream") {
            let account =
                json!({ "currentTier": { "id": "free-tier" }, "cloudaicompanionProject": "project" });
            return Answer::Status(200, Vec::new(), account.to_string());
        } else if !request.text().contains(&format!("\"{}\"", vendor.tool.0)) {
            return say("Fine.");
        }
        let mut seen = kept.lock().unwrap();
        seen.push(request.clone());
        script.get(seen.len() - 1).cloned().unwrap_or(testkit::refuse(400, "the script has ended"))
    });
    (server.unwrap(), seen)
}

fn scripted(vendor: Vendor, script: Vec<Answer>) -> (Rig, Server, Seen) {
    let (mut rig, (server, seen)) = (Rig::new(), model(vendor, script));
    let server = rig.served_by(server, vendor.api, "");
    (rig, server, seen)
}

fn run(vendor: Vendor, command: &str) -> Answer {
    calls(&[(vendor.tool.0, json!({ vendor.tool.1: command }))])
}

fn three_tasks(vendor: Vendor) -> Vec<Answer> {
    let task = |name| [run(vendor, &format!("touch {name}; {TICK}; {SEARCH}")), say(SIGNAL)];
    ["a", "b", "c"].into_iter().flat_map(task).collect()
}

fn finishes_a_loop_while_holding_only_placeholders(vendor: Vendor) {
    let (rig, _server, seen) = scripted(vendor, three_tasks(vendor));
    rig.ralph("", "- [ ] a\n- [ ] b\n- [ ] c\n");
    rig.steading(&["loop", "--agent", vendor.name]).succeeded().said(&["touch b", "3 of 3 tasks done"]);
    let receipt = &rig.steading(&["log", "--receipt", "--json"]).lines()[0];
    assert!(receipt["cost"].as_f64().unwrap() > 0.026 && receipt["denials"] == json!({}), "{receipt}");
    rig.apply();
    let found = rig.sh("ls a b c; cat seen");
    assert!(found.contains("steading-placeholder") && !found.contains(KEY));
    let seen = seen.lock().unwrap();
    assert!(seen.iter().all(|request| request.headers.iter().any(|(_, value)| value.ends_with(KEY))));
    assert_holds(&seen[5].text(), &["touch a"]);
}

fn works_headless_and_at_a_terminal_without_a_prompt(vendor: Vendor) {
    let turn = [run(vendor, "touch made; echo $((6 * 7))"), say("Allfinished")];
    let (rig, _server, seen) = scripted(vendor, [turn.clone(), turn].concat());
    assert_holds(
        &rig.steading(&["exec", "--", vendor.name, vendor.headless, "Go."]).succeeded().stdout,
        &["Allfinished"],
    );
    assert_holds(&rig.steading(&["diff"]).stdout, &["made"]);
    let terminal = Terminal::run(rig.command(&["exec", "--", vendor.name]));
    terminal.wait_for(vendor.ready);
    terminal.press("Begin");
    // It may be drawn a letter at a time.
    wait_until("it is typed", || terminal.rows().concat().contains("Begin"));
    // Each takes a key that comes with others for part of a paste.
    wait_until("the message is sent", || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        terminal.press("\r");
        seen.lock().unwrap().len() > 2
    });
    terminal.wait_for("Allfinished").signal(rustix::process::Signal::KILL);
    assert_holds(&seen.lock().unwrap()[3].text(), &["42"]);
    assert_eq!(rig.events_of("permission"), [json!(null); 0]);
}

fn waits_for_a_usage_limit_and_stops_at_its_cap(vendor: Vendor) {
    let limited = Answer::Status(
        429,
        vec![("retry-after", "7200".into())],
        r#"{"error":{"message":"usage limit"}}"#.into(),
    );
    let (rig, _server, _) = scripted(vendor, [vec![limited], vec![run(vendor, "mktemp -p ."); 50]].concat());
    rig.steading(&["loop", "Go.", "--agent", vendor.name, "--detach"]).succeeded();
    wait_until("it waits", || !rig.events_of("waiting").is_empty());
    rig.steading(&["loop", "--stop"]).succeeded();
    rig.steading(&["loop", "--continue", "--max-steps", "3"]).exited(3).said(&["--max-steps"]);
}

fn gets_the_plugins_and_the_hooks_around_them(vendor: Vendor) {
    let tool = match vendor.name {
        "gemini" => "mcp_steading_p__sh",
        "codex" => "mcp__steading.p__sh",
        _ => "mcp__steading__p__sh",
    };
    let call = |script| calls(&[(tool, json!({ "script": script }))]);
    let (rig, _server, seen) =
        scripted(vendor, vec![call("echo $HOME$((6*7))"), call("forbidden"), say("Allfinished")]);
    let hook = "[[hooks]]\non = 'before_tool'\ncommand = '! grep -q forbidden'\n";
    rig.configure(&(crate::plugins::plugin(&rig, "") + hook), "[models");
    rig.steading(&["exec", "--", vendor.name, vendor.headless, "Go."]).succeeded();
    assert_holds(&seen.lock().unwrap()[2].text(), &["/state42", "hook refused it"]);
}

macro_rules! with_each {
    ($($case:ident)*) => {$(
        mod $case {
            with_each!(@one $case claude CLAUDE);
            with_each!(@one $case codex CODEX);
            with_each!(@one $case gemini GEMINI);
        }
    )*};
    (@one $case:ident $name:ident $vendor:ident) => {
        #[test]
        #[ignore = "`scripts/test-vendors` runs it"]
        fn $name() {
            super::$case(super::$vendor);
        }
    };
}

with_each!(
    finishes_a_loop_while_holding_only_placeholders
    works_headless_and_at_a_terminal_without_a_prompt
    waits_for_a_usage_limit_and_stops_at_its_cap
    gets_the_plugins_and_the_hooks_around_them
);

#[test]
#[ignore = "`scripts/test-vendors` runs it"]
fn each_takes_a_subscription_s_placeholder() {
    let tokens = json!({ "access_token": "real-access-token", "refresh_token": "real-refresh-token", "account_id": "account-1" });
    let claude = json!({ "claudeAiOauth": { "accessToken": "real-access-token", "refreshToken": "real-refresh-token" } });
    for (vendor, description, host, file, login) in [
        (
            CLAUDE,
            include_str!("../../vendors/claude.toml"),
            "https://api.anthropic.com",
            ".claude/.credentials.json",
            claude,
        ),
        (
            CODEX,
            include_str!("../../vendors/codex.toml"),
            "https://chatgpt.com",
            ".codex/auth.json",
            json!({ "tokens": tokens }),
        ),
        (
            GEMINI,
            include_str!("../../vendors/gemini.toml"),
            "https://cloudcode-pa.googleapis.com",
            ".gemini/oauth_creds.json",
            tokens.clone(),
        ),
    ] {
        let (rig, (server, seen)) =
            (Rig::new(), model(vendor, vec![run(vendor, SEARCH), say("LOOP_COMPLETE")]));
        write(
            &rig.data.join(format!("vendors/{}.toml", vendor.name)),
            &description.replace(host, &server.url),
        );
        write(&rig.home.join(file), &login.to_string());
        rig.steading(&["loop", "Go.", "--agent", vendor.name, "--model", "coder", "--max-iterations", "1"])
            .succeeded();
        assert!(!rig.steading(&["diff"]).stdout.contains("real-"));
        assert_eq!(seen.lock().unwrap()[1].header("authorization"), Some("Bearer real-access-token"));
    }
}

/// Each variable names the folder of one `ralph`.
#[test]
#[ignore = "`scripts/test-vendors` runs it"]
fn the_real_ralphs_drive_claude_code() {
    for variable in ["RALPH_ORCHESTRATOR", "RALPH_CLAUDE_CODE"] {
        let Some(folder) = std::env::var_os(variable) else {
            skip(&format!("{variable} is not set"));
            continue;
        };
        let is_orchestrator = variable == "RALPH_ORCHESTRATOR";
        let work =
            format!("touch a; {}", if is_orchestrator { "ralph emit LOOP_COMPLETE done" } else { TICK });
        let (mut rig, _server, _) = scripted(
            CLAUDE,
            vec![run(CLAUDE, &work), say(if is_orchestrator { "LOOP_COMPLETE" } else { SIGNAL })],
        );
        rig.prepend_path(folder.as_ref());
        if is_orchestrator {
            write(
                &rig.project.join("ralph.yml"),
                "event_loop:\n  max_iterations: 2\nmemories:\n  enabled: true\n",
            );
            write(&rig.project.join("PROMPT.md"), "Make a.");
            rig.steading(&["loop", "--check", "ls a"]).succeeded();
        } else {
            rig.steading(&["loop", "--init"]).succeeded();
            rig.steading(&["loop", "--real-ralph"]).succeeded();
        }
        assert_holds(&rig.steading(&["diff"]).stdout, &["a/a b/a"]);
    }
}
