//! A request's and a response's head: what it asks for, and which headers cross the broker.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;

use super::body::CODINGS;
use crate::policy::Rule;
use crate::policy::place::{Access, Act, Origin, UrlPath};
use crate::scrub::Scrubber;

/// With these a server acts on another method or path than the one that was judged.
const OVERRIDES: &[&str] = &[
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-method",
    "x-original-url",
    "x-rewrite-url",
];
/// These could send a request on to another host behind the same front, or ask the client to go round us.
const NEVER_PASSED: &[&str] = &[
    "alt-svc",
    "connection",
    "expect",
    "forwarded",
    "host",
    "http2-settings",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
    "x-forwarded-host",
    "x-host",
];

/// `opened` is where the connection was opened to, if it was to one place.
pub(super) fn examine(opened: Option<&Origin>, head: &Parts, has_body: bool) -> Result<Access, &'static str> {
    let origin = opened.cloned().map_or_else(|| Origin::of(&head.uri), Ok)?;
    let hosts = head.headers.get_all(header::HOST).iter().map(|host| host.to_str().unwrap_or_default());
    for named in hosts.chain(head.uri.authority().map(|authority| authority.as_str())) {
        // Some clients leave the port out of the header.
        let named_origin = Origin::parse(origin.scheme, named)?;
        if named_origin.host != origin.host
            || named_origin.port != origin.port && named.len() > named_origin.host.to_string().len()
        {
            return Err("the request names another host than the one that the connection was opened to");
        }
    }
    if !Rule::is_known_method(head.method.as_str()) {
        return Err("the method is not one that rules can name");
    }
    // Some frameworks read `_` in a header's name as `-`.
    let is_override = |name: &HeaderName| OVERRIDES.contains(&name.as_str().replace('_', "-").as_str());
    let query = percent_encoding::percent_decode_str(head.uri.query().unwrap_or_default())
        .decode_utf8_lossy()
        .to_lowercase();
    if head.headers.keys().any(is_override)
        || query.split(['&', ';']).any(|pair| pair.starts_with("_method="))
    {
        return Err("the request overrides its own method or path");
    }

    let path = UrlPath::parse(head.uri.path())?;
    let is_fetch = head.method == http::Method::POST
        && path.raw.ends_with("/git-upload-pack")
        && !path.raw.contains([';', '%'])
        && head.headers.get_all(header::CONTENT_TYPE).iter().eq(["application/x-git-upload-pack-request"]);
    let only_reads =
        matches!(head.method.as_str(), "GET" | "HEAD") && !has_body && !is_websocket(&head.headers);
    Ok(Access {
        method: head.method.to_string(),
        origin,
        path,
        act: if only_reads || is_fetch { Act::Read } else { Act::Write },
    })
}

pub(super) fn is_websocket(headers: &HeaderMap) -> bool {
    tokens(headers, header::UPGRADE).any(|protocol| protocol == "websocket")
}

/// The items of a list header, in lower case.
pub(super) fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = String> {
    let values = headers.get_all(name).into_iter().flat_map(|value| value.as_bytes().split(|&b| b == b','));
    values
        .map(|token| String::from_utf8_lossy(token.trim_ascii()).to_lowercase())
        .filter(|token| !token.is_empty())
}

/// Leaves only what is meant for the other end. A WebSocket's upgrade is kept.
pub(super) fn keep_end_to_end(headers: &mut HeaderMap) {
    let upgrades = is_websocket(headers);
    let named: Vec<_> = tokens(headers, header::CONNECTION).filter(|name| name != "te").collect();
    // With both, the length is not the body's.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in NEVER_PASSED.iter().copied().chain(named.iter().map(String::as_str)) {
        headers.remove(name);
    }
    if upgrades {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
    // HTTP/2 may split cookies, and HTTP/1.1 may not.
    let cookies: Vec<_> = headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}

/// Asks only for what we can look into.
pub(super) fn ask_for_readable(headers: &mut HeaderMap) {
    headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    let is_known = |token: &String| CODINGS.contains(&token.split(';').next().unwrap_or_default().trim());
    let known: Vec<_> = tokens(headers, header::ACCEPT_ENCODING).filter(is_known).collect();
    // A piece of a compressed body cannot be decoded.
    let accepted = HeaderValue::try_from(known.join(", "))
        .ok()
        .filter(|_| !known.is_empty() && !headers.contains_key(header::RANGE));
    if let header::Entry::Occupied(mut entry) = headers.entry(header::ACCEPT_ENCODING) {
        entry.insert(accepted.unwrap_or(HeaderValue::from_static("identity")));
    }
}

pub(super) fn scrub(headers: &mut HeaderMap, scrubber: &Scrubber) {
    if scrubber.is_empty() {
        return;
    }
    let clean = |bytes: &[u8]| scrubber.scrub_bytes(bytes.to_vec().into());
    let names = headers.iter().filter(|(name, _)| clean(name.as_ref()) == name.as_str());
    *headers = names
        .filter_map(|(name, value)| {
            Some((name.clone(), HeaderValue::from_maybe_shared(clean(value.as_bytes())).ok()?))
        })
        .collect();
}
