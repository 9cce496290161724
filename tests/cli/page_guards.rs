//! Where the web page listens, and whom it lets in.

use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::json;

use crate::household::{Household, Service};
use crate::rig::{Rig, assert_holds, wait_until, write};
use crate::visitor::Visitor;

#[test]
fn nothing_but_the_page_s_own_files_is_given_without_the_token() {
    let rig = Rig::plain();
    let visitor = Visitor::of(&rig, "");
    let (token, host) = (&visitor.token, "Host: localhost");
    let almost = format!("Authorization: Bearer {}", &token[1..]);
    for request in [
        "GET /",
        "GET /metrics",
        "GET /api/sessions",
        "GET /api/sessions?token=",
        "GET /api/sessions/x/diff",
        "GET /api/agents/x/posts",
        "POST /api/sessions/x/apply",
        "POST /api/questions/1",
        "GET /page/../api/sessions",
    ] {
        for credential in
            ["Accept: */*", &almost, "Authorization: Bearer ", &format!("Cookie: token={token}")]
        {
            assert_eq!(visitor.send(request, &[host, credential], "").status, 401, "{request} {credential}");
        }
    }
    assert_eq!(visitor.send(&format!("GET /api/sessions?token={token}"), &[host], "").json(200), json!([]));
    assert_eq!(visitor.send("GET /page/main.js", &[host], "").status, 200);
    let page = visitor.send(&format!("GET /?token={token}"), &[host], "");
    assert_holds(
        &page.head,
        &["200 OK", "default-src 'none'; script-src 'self';", "frame-ancestors 'none'", "no-referrer"],
    );
    assert!(!page.head.contains("cookie") && !page.body.contains(token));
    visitor.ask("GET /page/../../service/token", "").refused(404, "there is no GET");
}

#[test]
fn another_site_is_refused_even_with_the_token_but_a_tunnel_and_a_named_proxy_are_not() {
    let rig = Rig::plain();
    let visitor = Visitor::of(&rig, "hosts = ['farm.example.test']");
    for (headers, status) in [
        (&["Host: localhost:9000", "Origin: http://localhost:9000"][..], 200),
        (&["Host: [::1]:9000"], 200),
        (&["Host: FARM.example.test", "Origin: https://farm.example.test"], 200),
        (&["Host: 127.0.0.1:7171", "Origin: https://farm.example.test"], 200),
        (&[], 403),
        (&["Host: evil.example.test"], 403),
        (&["Host: localhost.evil.example.test"], 403),
        (&["Host: evil.example.test@localhost"], 403),
        (&["Host: localhost", "Host: evil.example.test"], 403),
        (&["Host: localhost:9000", "Origin: http://localhost:3000"], 403),
        (&["Host: localhost", "Origin: https://farm.example.test:8443"], 403),
        (&["Host: localhost", "Origin: null"], 403),
    ] {
        for request in ["GET /", "GET /api/questions"] {
            assert_eq!(
                visitor.send(request, &[headers, &[&visitor.bearer()]].concat(), "").status,
                status,
                "{headers:?}"
            );
        }
    }
}

#[test]
fn a_request_that_is_too_large_or_makes_no_sense_is_told_why() {
    let rig = Rig::plain();
    let visitor = Visitor::of(&rig, "");
    visitor
        .post("agents/x/messages", json!({ "text": "x".repeat(260 << 10) }))
        .refused(413, "at most 256 KiB");
    assert_eq!(visitor.send("GET /", &[&format!("Cookie: {}", "x".repeat(200 << 10))], "").status, 431);
    visitor.post("questions/1", json!({ "answer": "maybe" })).refused(400, "`once`");
    visitor.post("questions/1", json!({ "answer": "once" })).refused(404, "no longer open");
    visitor.post("agents/x/messages", json!({ "text": "hello" })).refused(404, "no agent named `x`");
    visitor.post("sessions/x/apply", json!({ "versions": [] })).refused(400, "`versions` must hold");
    for (path, status, phrase) in [
        ("sessions?limit=501", 400, "from 1 to 500"),
        ("sessions?only=mine", 400, "`unapplied`"),
        ("spending?days=-1", 400, "`days` must be"),
        ("sessions/x/events", 404, "no session `x`"),
        ("sessions/--help/diff", 404, "no session `--help`"),
    ] {
        visitor.ask(&format!("GET /api/{path}"), "").refused(status, phrase);
    }
}

#[test]
fn the_token_is_private_outlasts_a_restart_and_is_not_in_the_journal() {
    let rig = Rig::plain();
    let (visitor, file) = (Visitor::of(&rig, ""), rig.data.join("service/token"));
    let token = visitor.token.clone();
    rig.steading(&["serve", "--link"])
        .succeeded()
        .printed(&format!("http://{}/?token={token}\n", visitor.address));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let said = visitor.service.stop().said(&["ready: no agents yet"]).stderr;
    assert!(!(said + &std::fs::read_to_string(rig.data.join("service/log")).unwrap()).contains(&token));

    let detached = rig.steading(&["serve", "--detach", "--json"]);
    rig.steading(&["serve", "--stop"]).succeeded();
    assert!(detached.lines()[0]["url"].as_str().unwrap().ends_with(&token));
    write(&file, "\n");
    rig.steading(&["serve"]).exited(1).said(&["service/token does not hold a token"]);
    std::fs::remove_file(&file).unwrap();
    assert_ne!(Visitor::as_configured(&rig).token, token);
}

#[test]
fn the_link_is_not_printed_to_the_system_s_journal() {
    let rig = Rig::plain();
    rig.config("[web]\nlisten = '127.0.0.1:0'");
    let journal = std::fs::File::create(rig.outside("journal")).unwrap();
    let stream = journal.metadata().map(|found| format!("{}:{}", found.dev(), found.ino())).unwrap();
    let service =
        Service(Some(rig.command(&["serve"]).env("JOURNAL_STREAM", stream).stdout(journal).spawn().unwrap()));
    wait_until("it has a link", || rig.steading(&["serve", "--link"]).stdout.contains("token="));
    service.stop();
    assert_eq!(rig.sh("cat ../journal"), "");
}

#[test]
fn it_listens_only_on_loopback_and_says_why_it_cannot() {
    let (rig, taken) = (Rig::plain(), TcpListener::bind("127.0.0.1:0").unwrap());
    for (setting, code, phrase) in [
        ("listen = '0.0.0.0:0'", 2, "only on loopback"),
        ("listen = '7171'", 2, "line 2: expected a loopback address and a port"),
        ("hosts = ['https://farm.example.test']", 2, "is not a host's name"),
        (&format!("listen = '{}'", taken.local_addr().unwrap()), 1, "already in use"),
    ] {
        rig.config(&format!("[web]\n{setting}"));
        rig.steading(&["serve"]).exited(code).printed("").said(&[phrase]);
    }
}

#[test]
fn a_busy_default_port_stops_neither_the_agents_nor_the_page() {
    let (house, taken) = (Household::new(Rig::plain(), ""), TcpListener::bind("127.0.0.1:7171"));
    let visitor = Visitor::as_configured(&house);
    assert_eq!(visitor.each("agents", "agent"), json!(["ada"]));
    // Otherwise another test has it, and may let go at any time.
    if taken.is_ok() {
        visitor.service.stop().said(&["because 127.0.0.1:7171 is taken"]);
    }
}
