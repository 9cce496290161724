//! Single-use refresh tokens, shared by sandboxes.

use crate::rig::{Ran, Rig, assert_holds, wait_until};
use crate::web::Web;

/// `endpoint` is the lifetime in seconds of the tokens that it gives, and perhaps `?wait`.
fn web(endpoint: &str) -> Web {
    let oauth = format!("oauth = {{ token_url = 'OTHER/token/{endpoint}', client_id = 'me' }}");
    let mut web = Web::new(Rig::new(), "", &format!("allow = ['GET API/**']\n{oauth}"));
    web.set("API_TOKEN", "refresh-token-0");
    web
}

/// What reached the site: the access token of each request, or `refresh`.
fn seen(web: &Web) -> Vec<String> {
    let token = |request: &testkit::Request| {
        request.header("authorization").unwrap_or("refresh").replace("Bearer ", "")
    };
    web.site.requests().iter().map(token).collect()
}

#[test]
fn two_sandboxes_refresh_one_token_once_and_neither_sees_it() {
    let web = web("3600?wait");
    let sandboxes = [(); 2].map(|()| web.script("get API/leak/identity; env").spawn().unwrap());
    let waits_for_a_lock = |child: &std::process::Child| {
        let locks = std::fs::read_to_string("/proc/locks").unwrap();
        locks.lines().any(|line| line.contains("->") && line.contains(&format!(" {} ", child.id())))
    };
    wait_until("one refreshes and the other waits", || sandboxes.iter().any(waits_for_a_lock));
    web.site.release();
    for output in sandboxes.map(|child| Ran::after(child).succeeded().stdout) {
        assert!(output.starts_with("data: Bearer REDACTED") && !output.contains("-token-"), "{output}");
    }
    assert_eq!(seen(&web), ["refresh", "access-token-1", "access-token-1"]);
    assert_eq!(
        web.sh("cd ../data; grep -rl -e -token- . | xargs stat -c '%a %n' | cut -d/ -f1-3"),
        "600 ./oauth/api\n"
    );
}

#[test]
fn a_token_that_ran_out_or_was_refused_is_replaced_by_its_successor() {
    let web = web("0");
    web.inside("status API/a");
    web.inside("status API/b");
    assert_eq!(seen(&web), ["refresh", "access-token-1", "refresh", "access-token-2"]);

    let web = self::web("3600");
    web.inside("status API/status/401; status API/status/401; status API/a").printed("401 401 200 ");
    assert_eq!(seen(&web), ["refresh", "access-token-1", "refresh", "access-token-2", "access-token-2"]);
}

#[test]
fn a_sandbox_that_ends_during_a_refresh_does_not_lose_the_new_token() {
    let web = web("3600?wait");
    let mut impatient =
        web.script("get API/a & read -r _ || :").stdin(std::process::Stdio::piped()).spawn().unwrap();
    wait_until("the refresh is under way", || !seen(&web).is_empty());
    drop(impatient.stdin.take());
    wait_until("the sandbox is gone", || web.events().iter().any(|event| event["type"] == "checkpoint"));
    web.site.release();
    Ran::after(impatient).succeeded();
    web.inside("status API/b").printed("200 ");
}

#[test]
fn a_spent_token_is_a_denial_that_says_what_to_do() {
    let mut web = web("3600");
    web.set("API_TOKEN", "refresh-token-7");
    assert_holds(
        &web.inside("get API/a").stdout,
        &["could not refresh the login of api", "invalid_grant", "log in again"],
    );
    assert_eq!(seen(&web), ["refresh"]);
}
