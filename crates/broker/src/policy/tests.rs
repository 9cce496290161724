use super::place::{Origin, UrlPath};
use super::*;

/// `None` where the request is refused for its form.
pub(crate) fn access(request: &str) -> Option<Access> {
    let (method, url) = request.split_once(' ')?;
    let (scheme, rest) = url.split_once("://")?;
    let (authority, path) = rest.find('/').map_or((rest, "/"), |slash| rest.split_at(slash));
    let act = if matches!(method, "GET" | "HEAD") { Act::Read } else { Act::Write };
    let origin = Origin::parse(Scheme::parse(scheme)?, authority).ok()?;
    Some(Access { method: method.into(), origin, path: UrlPath::parse(path).ok()?, act })
}

fn allows(rule: &str, request: &str) -> bool {
    access(request).is_some_and(|access| rule.parse::<Rule>().unwrap().allows(&access))
}

fn verdict(policy: &Policy, request: &str) -> &'static str {
    match policy.decide(&access(request).unwrap()) {
        Verdict::Allow { .. } => "allow",
        Verdict::Ask => "ask",
        Verdict::Deny(_) => "deny",
    }
}

#[test]
fn a_rule_allows_what_it_says() {
    for (rule, request) in [
        ("GET https://a.test/v1/**", "GET https://A.TEST.:443/v1/x/y"),
        ("get, post https://a.test/v1/*/z", "POST https://a.test/v1/x/z"),
        ("GET https://a.test", "HEAD https://a.test/anything"),
        ("* https://*.a.test:8443/**", "DELETE https://x.y.a.test:8443/"),
        ("READ https://a.test/**", "GET https://a.test/@scope%2fname"),
        ("GET https://a.test/@scope%2F*", "GET https://a.test/@scope%2fname"),
        ("GET https://a.test/a%20b/*.txt", "GET https://a.test/%61%20b/..c.txt"),
        ("GET http://[::1]:8080/**", "GET http://[0:0::1]:8080/"),
        ("* tcp://db.test:5432", "CONNECT tcp://db.test:5432"),
    ] {
        assert!(allows(rule, request), "{rule} should allow {request}");
    }
}

#[test]
fn no_spelling_leaves_a_rule() {
    let paths = [
        "/admin",
        "/v1",
        "/v1x/",
        "/V1/x",
        "/v1/../admin",
        "/v1/%2e%2E/admin",
        "/v1/.%2e/admin",
        "/v1/..%2fadmin",
        "/v1/%252e%252e/admin",
        "/v1/..;/admin",
        "/v1/..\\admin",
        "/v1/%5c..",
        "/v1/x%00",
        "/v1%2fx",
        "/v1/./x",
        "/v1/..",
        "/v1/..%20/admin",
    ];
    let origins = [
        "https://a.test:8443",
        "http://a.test",
        "http://a.test:443",
        "https://a.test@b.test",
        "https://u@a.test",
        "https://xa.test",
        "https://a.test.b.test",
    ];
    let urls = paths
        .iter()
        .map(|path| format!("https://a.test{path}"))
        .chain(origins.iter().map(|origin| format!("{origin}/v1/x")));
    for url in urls {
        assert!(!allows("GET https://a.test/v1/**", &format!("GET {url}")), "{url}");
    }
    assert!(!allows("GET https://a.test/v1/**", "POST https://a.test/v1/x"));
    assert!(!allows("GET https://a.test/*/z", "GET https://a.test/x%2Fy/z"));
    assert!(
        !allows("GET https://*.a.test/**", "GET https://a.test/")
            && !allows("GET https://*.a.test/**", "GET https://xa.test/")
    );
    for host in ["2130706433", "0x7f.1", "127.1", "0177.0.0.1", "a b", "-oProxyCommand"] {
        assert!(Host::parse(host).is_err(), "{host}");
    }
}

#[test]
fn no_spelling_slips_past_a_deny_rule() {
    let policy = Policy {
        mode: Mode::Open,
        deny: vec!["* https://a.test/admin/**".parse().unwrap()],
        ..Policy::default()
    };
    let policy = policy.with_grants(&[Grant { effect: Effect::Allow, subject: "* tcp://a.test:443".into() }]);
    for path in [
        "/admin",
        "/admin/x",
        "//admin/x",
        "/ADMIN/x",
        "/%61dmin/x",
        "/admin%2Fx",
        "/admin;v=1/x",
        "/%2561dmin/",
    ] {
        assert_eq!(verdict(&policy, &format!("GET https://a.test{path}")), "deny", "{path}");
    }
    assert_eq!(
        ["GET http://a.test/admin/", "CONNECT tcp://a.test:443"].map(|request| verdict(&policy, request)),
        ["deny"; 2]
    );
    assert_eq!(verdict(&policy, "GET https://a.test/administrators"), "allow");
}

#[test]
fn each_mode_decides_what_no_rule_does() {
    let requests = [
        "GET https://ruled.test/",
        "GET https://a.test/",
        "POST https://a.test/",
        "GET http://10.0.0.1/",
        "CONNECT tcp://a.test:25",
    ];
    for (mode, expected) in [
        (Mode::None, ["deny", "deny", "deny", "deny", "deny"]),
        (Mode::Ask, ["allow", "ask", "ask", "deny", "deny"]),
        (Mode::Read, ["allow", "allow", "deny", "deny", "deny"]),
        (Mode::Open, ["allow", "allow", "allow", "deny", "deny"]),
    ] {
        let policy =
            Policy { mode, allow: vec!["GET https://ruled.test".parse().unwrap()], ..Policy::default() };
        assert_eq!(requests.map(|request| verdict(&policy, request)), expected, "{mode:?}");
    }
}

#[test]
fn only_an_address_that_is_written_out_or_a_listed_host_may_be_private() {
    let allow = ["* http://*:80/**", "GET http://localhost/**", "GET http://10.0.0.1/**"]
        .map(|rule| rule.parse().unwrap())
        .into();
    let policy = Policy { allow, private: vec![Host::parse("Git.Corp").unwrap()], ..Policy::default() };
    let urls = [
        "http://10.0.0.1/",
        "http://git.corp/",
        "http://10.0.0.1:81/",
        "http://10.0.0.2/",
        "http://localhost/",
    ];
    let consents = urls.map(|url| policy.consents_to_private(&access(&format!("GET {url}")).unwrap()));
    assert_eq!(consents, [true, true, false, false, false]);
}

#[test]
fn a_mistaken_rule_is_refused_with_its_cause() {
    for (rule, cause) in [
        ("https://a.test", "no methods"),
        (", https://a.test", "no methods"),
        ("GTE https://a.test", "`GTE` is not a method"),
        ("GET a.test", "https://"),
        ("GET https://a.test/x?y=1", "query"),
        ("GET https://me:hunter2@a.test", "user or a password"),
        ("GET https://a.*.test", "not a name"),
        ("* tcp://a.test", "port is needed"),
        ("GET tcp://a.test:1", "no method"),
    ] {
        let error = rule.parse::<Rule>().unwrap_err();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{rule}: {error}");
    }
}

#[test]
fn every_preset_is_valid_and_keeps_pushes_to_the_agent_s_branches() {
    for preset in [Preset::Github, Preset::Gitlab, Preset::Notion] {
        let settings = preset.settings().unwrap();
        assert!(!settings.rules().is_empty() && !settings.sources().is_empty());
        assert!(settings.push.is_none_or(|refs| refs == ["refs/heads/agent/**"]));
    }
}

fn pick(random: &mut fastrand::Rng, pieces: &[&str], most: usize) -> String {
    (0..random.usize(0..=most)).map(|_| pieces[random.usize(..pieces.len())]).collect()
}

fn obvious_glob(pattern: &[u8], text: &[u8]) -> bool {
    match pattern {
        [] => text.is_empty(),
        [b'*', b'*', rest @ ..] => (0..=text.len()).any(|skip| obvious_glob(rest, &text[skip..])),
        [b'*', rest @ ..] => {
            (0..=text.len()).any(|skip| !text[..skip].contains(&b'/') && obvious_glob(rest, &text[skip..]))
        }
        [first, rest @ ..] => text.first() == Some(first) && obvious_glob(rest, &text[1..]),
    }
}

#[test]
fn patterns_match_as_the_obvious_algorithm_does() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..20_000 {
        let (pattern, text) =
            (pick(&mut random, &["a", "b", "/", "*", "**"], 6), pick(&mut random, &["a", "b", "/"], 8));
        assert_eq!(
            rule::matches_pattern(&pattern, text.as_bytes()),
            obvious_glob(pattern.as_bytes(), text.as_bytes()),
            "{pattern} {text}"
        );
    }
}

#[test]
fn whatever_is_allowed_stays_inside_once_a_server_has_normalised_it() {
    let mut random = fastrand::Rng::with_seed(4);
    let pieces = ["/", "/", "v1", "x", ".", "..", "%2e", "%2f", "%5c", "\\", ";", "%25", "2e", "*"];
    let mut allowed = 0;
    for _ in 0..20_000 {
        let path = format!("/v1{}", pick(&mut random, &pieces, 7));
        if !allows("POST https://a.test/v1/**", &format!("POST https://a.test{path}")) {
            continue;
        }
        allowed += 1;
        let decode =
            |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().replace('\\', "/");
        for reading in [decode(&path), decode(&decode(&path))] {
            let mut stack = Vec::new();
            for name in reading.split('/').filter_map(|segment| segment.split(';').next()) {
                match name {
                    ".." => drop(stack.pop()),
                    "" | "." => {}
                    name => stack.push(name),
                }
            }
            assert_eq!(stack.first(), Some(&"v1"), "{path}");
        }
        let offered = Rule::offered_for(&access(&format!("POST https://a.test{path}")).unwrap());
        assert!(allows(&offered, &format!("POST https://a.test{path}")), "{offered}");
        assert!(!allows(&offered, &format!("POST https://a.test{path}y")), "{offered}");
    }
    assert!(allowed > 1000);
}
