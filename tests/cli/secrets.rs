//! Any program can use a secret, and none can read it.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::processes::{kill, marked_seconds, sleeper};
use crate::rig::{Ran, Rig, assert_holds, wait_until};
use crate::web::{SECRET, Web};

#[test]
fn the_placeholder_is_swapped_only_in_credentials_and_only_within_the_secret_s_rules() {
    let web = Web::new(Rig::new(), "mode = 'open'", "allow = ['GET,POST API/v1/**']");
    let script = r#"status API/v1/a; status API/v2/a; status OTHER/v1/a; status -X PUT API/v1/a;
                    curl -s -H "X-Api-Key: $TOKEN" -A "$TOKEN" -d "$TOKEN" "API/v1/b?key=$TOKEN" | grep -c "$TOKEN"
                    curl -so /dev/null -u "me:$TOKEN" API/v1/c"#;
    web.inside(script).printed("200 200 200 200 2\n");
    assert_eq!(web.had_secret("authorization"), [true, false, false, false, false, false]);
    let requests = web.site.requests();
    assert_eq!((requests[4].header("x-api-key"), web.had_secret("user-agent")[4]), (Some(SECRET), false));
    assert_eq!(
        requests[5].header("authorization").unwrap(),
        format!("Basic {}", BASE64_STANDARD.encode(format!("me:{SECRET}")))
    );
}

#[test]
fn a_redirect_to_another_host_is_judged_alone_and_carries_no_secret() {
    let web = Web::with_rule("GET API/**");
    web.inside("status -L --location-trusted API/redirect?OTHER/a").printed("403 ");
    web.configure("mode = 'read'", "allow = ['GET API/**']");
    web.inside("status -L --location-trusted API/redirect?OTHER/a").printed("200 ");
    assert_eq!(web.had_secret("authorization"), [true, true, false]);
}

#[test]
fn a_placeholder_is_good_only_in_its_own_sandbox_and_only_if_granted() {
    let mut web = Web::new(Rig::new(), "mode = 'read'", "allow = ['GET API/**']");
    let first = web.inside("printf %s $TOKEN").stdout;
    web.inside(&format!("[ $TOKEN != {first} ]; TOKEN={first} status API/"));
    web.flags.clear();
    web.inside(&format!("[ -z \"$TOKEN$API_TOKEN\" ]; TOKEN={first} status API/"));
    assert_eq!(web.had_secret("authorization"), [false, false]);
}

#[test]
fn an_echo_is_scrubbed_in_every_form_and_coding() {
    let web = Web::with_rule("GET API/**");
    for coding in ["identity", "gzip", "deflate", "br", "zstd"] {
        let seen = web.inside(&format!("get -i --compressed API/leak/{coding}")).stdout;
        assert_holds(
            &seen,
            &["x-echo: Bearer REDACTED", "data: Bearer REDACTED", "QmVhcmVyIH", " Bearer%20REDACTED"],
        );
        assert!(
            seen.matches("REDACTEDREDACTED").count() >= 5 && !seen.contains("77ab42"),
            "{coding}: {seen}"
        );
    }
    assert_holds(&web.inside("get API/leak/compress").stdout, &["cannot be searched for secrets"]);
}

#[test]
fn each_event_of_a_slow_stream_arrives_at_once() {
    let web = Web::with_rule("GET API/**");
    for options in ["--http1.1 API/leak/identity?wait", "--http2 API/leak/gzip?wait"] {
        // The second event is sent only once the first has been seen.
        let script = format!(
            "get -N -m 20 {options} | {{ read -r first; read -r; get API/release; echo $first; grep -c data; }}"
        );
        web.inside(&script).printed(&format!("data: Bearer {}\n1\n", &"REDACTED".repeat(3)[..SECRET.len()]));
    }
}

#[test]
fn a_websocket_is_relayed_and_scrubbed_but_is_no_read() {
    let web = Web::new(Rig::new(), "mode = 'read'", "allow = ['GET API/**']");
    let script = r#"open() { exec 3<> /dev/tcp/127.0.0.1/${https_proxy##*:}
                             printf 'GET %s HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nAuthorization: %s\r\n\r\n' $1 $TOKEN >&3
                             read -r _ code _ <&3; echo $code; while read -r line <&3 && [ ${#line} -gt 1 ]; do :; done; }
                    open OTHER/socket; open API/v1/responses; open API/socket; printf '\201\202\0\0\0\0hi' >&3; tail -c +3 <&3"#;
    web.inside(script).printed(&format!("403\n426\n101\nhi {}", &"REDACTED".repeat(3)[..SECRET.len()]));
}

#[test]
fn the_secret_is_in_no_variable_file_or_process_of_the_sandbox_nor_in_the_log() {
    let (web, seconds) = (Web::with_rule("GET API/**"), marked_seconds());
    let script = format!(
        "get -i API/leak/identity > ~/answer; get --compressed API/leak/gzip > answer; sleep {seconds}"
    );
    let child = web.script(&script).spawn().unwrap();
    wait_until("the requests are done", || sleeper(&seconds).is_some());

    // From outside, where even the guest can be read: it is the sleeper's parent or grandparent.
    let search = r#"sandbox=$(readlink $0/ns/pid); found=0
        for process in /proc/[0-9]*; do [ "$(readlink $process/ns/pid)" = "$sandbox" ] || continue
            perl -e 'open $maps, "<$ARGV[0]/maps" and open $memory, "<$ARGV[0]/mem" or exit;
                     for (<$maps>) { /^(\w+)-(\w+) rw/ or next; sysseek $memory, hex $1, 0; sysread $memory, $bytes, hex($2) - hex($1); print $bytes }' $process
        done 2> /dev/null > ../memory
        cat $0/root/etc/ssl/certs/* >> ../memory
        grep -c -a steading_ ../memory; grep -rlF -e "$API_TOKEN" -e "PRIVATE KEY-----" ../memory $STEADING_HOME || :"#;
    let found = Ran::of(web.program("bash").args(["-c", search]).arg(sleeper(&seconds).unwrap())).stdout;
    kill(child);
    assert!(found.trim().parse::<u32>().is_ok_and(|placeholders| placeholders > 0), "{found}");
}

#[test]
fn a_secret_s_rate_limit_is_shared_between_sessions() {
    let web = Web::new(Rig::new(), "", "allow = ['GET API/**']\nrate = '3/hour'");
    web.inside("status API/; status API/").printed("200 200 ");
    assert_holds(
        &web.inside("status API/; get -i API/").stdout,
        &["200 ", "429", "retry-after: 3", "3/hour"],
    );
    assert_eq!(web.site.requests().len(), 3);
}

#[test]
fn headers_are_added_and_protected_and_a_url_is_swapped_only_on_request() {
    let config = "allow = ['GET API/**']\nin_url = true\ndefault_headers = { X-Version = '2', X-Team = 'ours' }\nprotected_headers = ['X-Team', 'Sudo']";
    let web = Web::new(Rig::new(), "", config);
    let seen = web
        .inside("get API/bot$TOKEN/a; get -H 'x-version: 3' -H 'x-team: theirs' -H 'sudo: root' API/b")
        .stdout;
    assert!(seen.starts_with("GET /botREDACTED"), "{seen}");
    let requests = web.site.requests();
    let headers = |n: usize| ["x-version", "x-team", "sudo"].map(|name| requests[n].header(name));
    assert_eq!([headers(0), headers(1)], [[Some("2"), Some("ours"), None], [Some("3"), Some("ours"), None]]);
    assert_eq!(requests[0].path, "api.example.test/bottok%2F9f%2B3c1e77ab42d05e6b/a");
    assert!(!web.steading(&["log", "--network"]).stdout.contains("77ab42"));
}

#[test]
fn secrets_are_stored_privately_listed_without_values_and_removed() {
    let mut web = Web::with_rule("GET API/unused");
    web.flags = vec!["--secret".into(), "tracker".into()];
    let set = |arguments: &[&str], input: &str| {
        Ran::fed(&mut web.command(&[&["secret", "set", "tracker"], arguments].concat()), input.as_bytes())
    };
    set(&[], "").exited(2).said(&["no value"]);
    set(&[], "an-old-value\n").succeeded().said(&["can go nowhere"]);
    set(&["--env", "TOKEN", "--allow", &web.spell("GET API/**")], "").succeeded();
    web.inside("status API/");
    set(&[], &format!("\u{feff}{SECRET}\r\n")).succeeded();
    web.inside("status API/");
    let listed =
        web.sh("stat -c %a $STEADING_HOME/secrets.json; $STEADING secret ls; $STEADING secret ls --json");
    assert!(
        listed.starts_with("600\n")
            && listed.contains("tracker  $TOKEN  stored")
            && !listed.contains("77ab42"),
        "{listed}"
    );
    set(&["--from-command", "echo from-a-command"], "").succeeded();
    web.inside("status API/");
    let sent: Vec<_> = web
        .site
        .requests()
        .iter()
        .map(|request| request.header("authorization").unwrap().replace("Bearer ", ""))
        .collect();
    assert_eq!(sent, ["an-old-value", SECRET, "from-a-command"]);

    assert_eq!(web.sh("$STEADING secret rm tracker; grep -rlF $API_TOKEN $STEADING_HOME || :"), "");
    Ran::of(&mut web.script("true")).exited(125).said(&["no secret named `tracker`", "hint:"]);
}

#[test]
fn a_preset_needs_only_its_usual_variable() {
    let mut rig = Rig::new().with_flags(&["--secret", "notion"]);
    Ran::of(&mut rig.script("true"))
        .exited(125)
        .said(&["NOTION_TOKEN is not set", "steading secret set notion"]);
    rig.set("NOTION_TOKEN", SECRET);
    assert!(rig.inside("echo $NOTION_TOKEN").stdout.starts_with("steading_"));
}
