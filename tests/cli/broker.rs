//! The proxy and its rules, seen from inside a sandbox.

use std::io::{Read, Write};

use crate::rig::{Ran, Rig, assert_holds, start_until_output, write};
use crate::web::Web;

#[test]
fn a_denial_names_the_command_that_lifts_it_and_the_end_lists_it() {
    let web = Web::with_rule("GET API/v1/**");
    let ran = web.inside("get -w '%{http_code}' OTHER/page");
    let command = web.spell("steading allow 'READ OTHER/**'");
    assert_holds(&ran.said(&[&command]).stdout, &["nobody is there to ask", &command, "403"]);
    assert!(web.site.requests().is_empty());

    web.sh(&command.replace("steading", "$STEADING"));
    web.inside(
        "status OTHER/page; status -I OTHER/page; status -d x OTHER/page; status -X GET -d x OTHER/page",
    )
    .printed("200 200 403 403 ");
    assert_eq!(web.sh("git status --short; mkdir ../elsewhere; cd ../elsewhere; $STEADING exec -- curl -so /dev/null -w '%{http_code}' OTHER/"), "403");
}

#[test]
fn no_trick_leaves_a_rule() {
    let web = Web::with_rule("GET API/v1/**");
    let tricks = [
        "--path-as-is API/v1/../admin",
        "--path-as-is API/v1/%2e%2e/admin",
        "--path-as-is 'API/v1/..\\admin'",
        "https://api.example.test:1/v1/x",
        "--http1.1 -H 'Host: other.example.test:PORT' API/v1/x",
        "--http2 -H 'Host: other.example.test:PORT' API/v1/x",
        "--http1.1 --request-target OTHER/v1/x API/v1/x",
        "--request-target https://me@api.example.test:PORT/v1/x http://api.example.test",
        "-H 'X-HTTP-Method-Override: DELETE' API/v1/x",
        "'API/v1/x?_method=DELETE'",
        "-X TRACE API/v1/x",
    ];
    web.inside(&tricks.map(|trick| format!("status {trick}")).join("\n"))
        .printed(&"403 ".repeat(tricks.len()));
    Ran::of(&mut web.script("get --connect-to other.example.test:PORT:api.example.test:PORT OTHER/v1/x"))
        .exited(35);
    assert_holds(&web.audit()[0].to_string(), &["denied", "TLS server name"]);
    assert!(web.site.requests().is_empty());
    web.inside("get API/v1/@scope%2fname?a=%2F").printed("GET /v1/@scope%2fname?a=%2F HTTP/2.0\n");
}

#[test]
fn each_mode_holds_and_a_deny_rule_wins() {
    let web = Web::with_rule("GET API/v1/**");
    let script = "status API/v1/x; status OTHER/; status -d x OTHER/; status OTHER/admin/x";
    for (mode, expected) in
        [("none", "403 403 403 403 "), ("read", "200 200 403 403 "), ("open", "200 200 200 403 ")]
    {
        web.configure(&format!("mode = '{mode}'\ndeny = ['* OTHER/admin/**']"), "allow = ['GET API/v1/**']");
        web.inside(script).printed(expected);
    }
}

#[test]
fn a_private_address_is_closed_even_in_open_mode_until_it_is_named() {
    let (rig, server) = (
        Rig::new(),
        testkit::Server::answering(|_| testkit::Answer::Status(200, Vec::new(), "own\n".into())).unwrap(),
    );
    let port = server.url.rsplit(':').next().unwrap();
    rig.config("network.mode = 'open'");
    let script = format!(
        "for host in 127.0.0.1 localhost '[::ffff:127.0.0.1]'; do curl -s --noproxy '' -o /dev/null -w '%{{http_code}} ' http://$host:{port}/; done"
    );
    rig.inside(&script).printed("403 403 403 ").said(&["steading allow --private 'localhost'"]);
    rig.steading(&["allow", "--private", "localhost"]).succeeded();
    rig.inside(&script).printed("403 200 403 ");
    rig.with_flags(&["--allow", &format!("GET {}/**", server.url)])
        .inside(&format!("curl -s {}/", server.url))
        .printed("own\n");
}

#[test]
fn a_look_up_is_answered_inside_and_reaches_nothing() {
    let web = Web::with_rule("GET API/**");
    web.inside("getent ahostsv4 data.exfiltrate.test | head -n 1 | cut -c 1-8").printed("127.128.\n");
    assert!(web.audit().is_empty());
}

#[test]
fn a_server_s_certificate_is_always_verified() {
    let web = Web::with_rule("GET API/**");
    write(&web.data.join("ca.pem"), &testkit::Certificates::new().unwrap().authority);
    assert_holds(&web.inside("get -k -w '%{http_code}' API/").stdout, &["certificate", "502"]);
    assert!(web.site.requests().is_empty());
}

#[test]
fn both_versions_of_http_stream_large_uploads() {
    let web = Web::with_rule("* API/**");
    let script = "for version in 1.1 2; do head -c 50000000 /dev/zero | get --http$version -w '%{http_version}\n' -T - API/count; done";
    web.inside(script).printed("50000000\n1.1\n50000000\n2\n");
    assert_eq!(web.audit()[0]["sent_bytes"], 50_000_000);
}

#[test]
fn size_limits_hold_whether_or_not_the_length_is_declared() {
    let web =
        Web::new(Rig::new(), "max_response_size = '1 MB'", "allow = ['* API/**']\nmax_request_size = '1 kB'");
    write(&web.outside("site/large"), &"x".repeat(1_000_001));
    let script = "head -c 1001 /dev/zero > /tmp/f; status -T /tmp/f API/count; status -T - API/count < /tmp/f; status API/files/large
                  [ $(get API/endless 2> /dev/null | wc -c) -le 1000000 ]";
    web.inside(script).printed("403 502 502 ");
    assert_holds(&web.steading(&["log", "--network"]).stdout, &["max_request_size", "max_response_size"]);
}

#[test]
fn clients_that_never_read_cost_bounded_memory_and_stall_nobody() {
    let web = Web::with_rule("GET API/**");
    let script = "for n in $(seq 20); do get --http1.1 API/endless | { head -c 1000000 > /dev/null; touch /tmp/$n; sleep 60; } & done 2> /dev/null
                  until [ $(ls /tmp | grep -c '^[0-9]') = 20 ]; do sleep 0.01; done; sleep 1; get API/next; read";
    let mut child = start_until_output(web.script(script).stdin(std::process::Stdio::piped()));
    let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    let kib: u64 = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"))
        .unwrap()
        .trim()
        .trim_end_matches(" kB")
        .parse()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    Ran::after(child).succeeded();
    assert!(kib < 100 << 10, "{kib} KiB");
}

#[test]
fn plain_tcp_needs_its_own_rule() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut four = [0; 4];
            let _ = client
                .write_all(b"hello\n")
                .and_then(|()| client.read_exact(&mut four))
                .and_then(|()| client.write_all(&four));
        }
    });
    let web = Web::new(
        Rig::new(),
        "mode = 'open'",
        &format!("allow = ['GET https://other.example.test:{port}/**']"),
    );
    let script = format!("exec 3<> /dev/tcp/other.example.test/{port}; printf 'abc\\n' >&3; cat <&3");
    let remedy = format!("steading allow '* tcp://other.example.test:{port}'");
    web.inside(&script).printed("").said(&[&remedy]);
    web.sh(&remedy.replace("steading", "$STEADING"));
    web.inside(&script).printed("hello\nabc\n");
}

#[test]
fn a_tunnel_leaves_tls_to_its_two_ends() {
    let web = Web::new(Rig::new(), "allow = ['* tcp://other.example.test:PORT']", "allow = ['GET API/**']");
    write(&web.project.join("site.crt"), &web.site.authority);
    web.inside("get --cacert site.crt OTHER/x").printed("GET /x HTTP/2.0\n");
    assert_eq!(web.had_secret("authorization"), [false]);
}

#[test]
fn the_host_s_own_proxy_is_used() {
    let mut rig = Rig::new().with_flags(&["--allow", "GET http://behind.example.test/**"]);
    let proxy =
        testkit::Server::script(vec![testkit::Answer::Status(200, Vec::new(), "proxied".into())]).unwrap();
    rig.set("http_proxy", proxy.url.replace("//", "//me:hunter2@"));
    rig.inside("curl -s http://behind.example.test/page; env | grep hunter2 || :").printed("proxied");
    let request = proxy.requests().remove(0);
    assert_eq!(
        (request.path.as_str(), request.header("proxy-authorization")),
        ("http://behind.example.test/page", Some("Basic bWU6aHVudGVyMg=="))
    );
}

#[test]
fn rules_reload_while_running_and_a_broken_edit_changes_nothing() {
    let web = Web::with_rule("GET API/**");
    let mut child = web
        .script("while status OTHER/; echo; read; do :; done")
        .stdin(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let mut statuses = Vec::new();
    let edits: [&dyn Fn(); 4] = [
        &|| web.configure("allow = ['GET OTHER/**']", "allow = ['GET API/**']"),
        &|| web.configure("allow = [", ""),
        &|| drop(web.sh("$STEADING allow --deny '* OTHER/**'")),
        &|| (),
    ];
    for edit in edits {
        let mut line = [0; 5];
        child.stdout.as_mut().unwrap().read_exact(&mut line).unwrap();
        statuses.extend(line);
        edit();
        child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }
    Ran::after(child).said(&["the old network rules stay in force"]);
    assert_eq!(String::from_utf8(statuses).unwrap(), "403 \n200 \n200 \n403 \n");
}

#[test]
fn a_project_s_file_grants_nothing_until_it_is_trusted_and_again_after_a_change() {
    let mut web = Web::with_rule("GET API/**");
    web.flags.clear();
    let script = "status OTHER/; echo ${TOKEN:+granted}";
    web.sh("printf 'secrets = [\"api\"]\n[network]\nallow = [\"GET OTHER/**\"]\n' > steading.toml");
    web.inside(script).printed("403 \n").said(&["not trusted", "steading trust"]);
    assert_holds(&web.steading(&["trust"]).succeeded().stdout, &["secrets = [\"api\"]"]);
    web.sh("sed -i 's/$/\r/' steading.toml");
    web.inside(script).printed("200 granted\n");
    web.sh("echo 'mode = \"open\"' >> steading.toml");
    web.inside(script).printed("403 \n").said(&["has changed"]);

    for forbidden in [
        "[providers.x]",
        "[vm]",
        "[secrets.x]\nvalue = { command = ['true'] }",
        "sandbox.backend = 'host'",
        "network.extra_ca = 'x'",
    ] {
        write(&web.project.join("steading.toml"), forbidden);
        web.steading(&["trust"]).exited(2);
        web.inside("true").said(&["no effect"]);
    }
}

#[test]
fn the_audit_log_and_the_receipt_tell_what_happened() {
    let web = Web::with_rule("GET,POST API/v1/**");
    web.inside("touch new; status API/v1/a; status -d hello API/v1/b; status -X DELETE API/v1/c");
    let describe = |entry: &serde_json::Value| {
        format!("{} {} {} {}", entry["decision"], entry["kind"], entry["status"], entry["secrets"])
            .replace('"', "")
    };
    assert_eq!(
        web.audit().iter().map(describe).collect::<Vec<_>>(),
        ["allowed read 200 [api]", "allowed write 200 [api]", "denied write null null"]
    );
    let receipt = web.spell(
        "files     1 file changed\n          added new\ncost      $0.00 · 0 tokens · 0 model requests\n\
         hosts     api.example.test:PORT (2 times)\nsecrets   api (2 times)\nwrites    POST API/v1/b · 200\ndenials   DELETE API/v1/c: no rule",
    );
    assert_holds(
        &web.steading(&["log", "--receipt"]).stdout,
        &[&receipt, &web.spell("steading allow 'DELETE API/v1/c'")],
    );
}

#[test]
fn a_write_whose_response_is_too_large_is_still_on_the_receipt() {
    let web = Web::new(Rig::new(), "max_response_size = '1 B'", "allow = ['* API/**']");
    web.inside("status -d paid -H \"Authorization: Bearer $TOKEN\" API/count").printed("502 ");
    let receipt = &web.steading(&["log", "--receipt", "--json"]).lines()[0];
    assert_eq!(
        (receipt["secrets"]["api"].as_u64(), receipt["writes"].as_object().unwrap().len()),
        (Some(1), 1)
    );
}

#[test]
fn a_project_cannot_lift_the_mode_none() {
    let web = Web::new(Rig::new(), "mode = 'none'", "allow = ['GET API/**']");
    web.sh("echo 'network.mode = \"open\"' > steading.toml");
    web.steading(&["trust"]).succeeded();
    web.inside("status API/").printed("403 ");
}

#[test]
fn grants_that_could_never_work_are_refused_at_once() {
    let rig = Rig::new();
    rig.steading(&["allow", "* ssh://git@a.test/**"]).exited(2).said(&["belongs to a secret"]);
    for (name, value, cause) in
        [("short", "abc", "too short"), ("path", "long enough", "would replace $PATH")]
    {
        Ran::fed(&mut rig.command(&["secret", "set", name]), value.as_bytes()).exited(2).said(&[cause]);
    }
    rig.steading(&["secret", "ls"]).printed("");
}

#[test]
fn a_session_s_own_denial_holds_when_it_is_resumed() {
    let mut web = Web::new(Rig::new(), "mode = 'read'", "allow = ['GET API/**']");
    let (config, fetch) = (web.config_text(), web.spell("curl -so /dev/null -w '%{http_code}' OTHER/a"));
    let turn = vec![testkit::shell(&fetch), testkit::say("Done.")];
    let _server = web.model("openai", &config, vec![turn; 3].concat());
    web.steading(&["run", "task"]).succeeded();
    let id = web.events()[0]["session"].as_str().unwrap().to_owned();
    web.sh(&format!(
        "$STEADING allow --deny --session={id} '* OTHER/**'; $STEADING resume two; $STEADING resume three"
    ));
    assert_eq!(web.results().iter().map(|result| &result[..3]).collect::<Vec<_>>(), ["200", "403", "403"]);
}

#[test]
fn revoked_trust_holds_for_a_named_sandbox_that_was_stopped() {
    let web = Web::with_rule("GET API/**");
    web.trust(&web.spell("network.allow = ['GET OTHER/**']"));
    let status = || {
        web.up("box");
        let status = web.within("box", &web.spell("curl -so /dev/null -w '%{http_code}' OTHER/a"));
        web.steading(&["down", "box"]).succeeded();
        status
    };
    assert_eq!(status(), "200");
    web.steading(&["trust", "--revoke"]).succeeded();
    assert_eq!(status(), "403");
}
