//! Why a request failed, and so whether to try again.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};
use serde_json::Value;

const TOO_LONG: &[&str] = &[
    "context length",
    "context size",
    "context window",
    "context_length",
    "context_window",
    "input is too long",
    "input token count",
    "prompt is too long",
    "request_too_large",
];
const BAD_KEY: &[&str] = &["api key not valid", "api_key_invalid", "authentication_error", "invalid_api_key"];
const NO_CREDIT: &[&str] = &["insufficient_quota", "credit balance"];

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) kind: Kind,
    pub(super) message: String,
    /// How long the server asked us to wait.
    pub(crate) retry_after: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// No answer at all.
    Unreachable,
    /// The server's certificate did not verify.
    Untrusted,
    Stalled,
    /// The server is overloaded, or the stream broke.
    Passing,
    RateLimited,
    KeyRejected,
    NoCredit,
    NotFound,
    TooLong,
    /// The server will not take this request.
    Invalid,
    /// The model, or a filter in front of it, declined.
    Refused,
}

impl Failure {
    pub(super) fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), retry_after: None }
    }

    pub(crate) fn from_response(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        // Gemini wraps the error of a streaming call in a list.
        let json = json.get(0).unwrap_or(&json);
        let detail = message_in(json).unwrap_or(body.trim());
        let message = if detail.is_empty() { status.to_string() } else { format!("{status}: {detail}") };
        let retry_after = wait_in_headers(headers).or_else(|| wait_in_body(json));
        Self { kind: classify(status.as_u16(), body), message, retry_after }
    }

    /// An error that came inside a 200 stream.
    pub(super) fn from_event(event: &Value) -> Self {
        let error = event.get("error").unwrap_or(event);
        let name = [&error["code"], &error["type"]].map(|name| name.as_str().unwrap_or_default()).join(" ");
        let status = match error["code"].as_u64().and_then(|code| u16::try_from(code).ok()) {
            Some(status) => status,
            None if name.contains("rate_limit") => 429,
            None if name.contains("invalid") || name.contains("context_length") => 400,
            None => 500,
        };
        let message = message_in(event).map_or_else(|| error.to_string(), str::to_owned);
        Self { kind: classify(status, &event.to_string()), message, retry_after: wait_in_body(event) }
    }
}

fn classify(status: u16, body: &str) -> Kind {
    let body = body.to_lowercase();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| body.contains(phrase));
    match status {
        _ if status == 402 || says(NO_CREDIT) => Kind::NoCredit,
        429 => Kind::RateLimited,
        _ if matches!(status, 401 | 403) || says(BAD_KEY) => Kind::KeyRejected,
        _ if status == 413 || says(TOO_LONG) => Kind::TooLong,
        300..=399 | 404 | 405 => Kind::NotFound,
        408 | 409 | 500.. => Kind::Passing,
        _ => Kind::Invalid,
    }
}

fn message_in(json: &Value) -> Option<&str> {
    [&json["error"]["message"], &json["error"], &json["message"], &json["detail"]]
        .into_iter()
        .find_map(Value::as_str)
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.trim().parse().ok()?).ok()
}

fn wait_in_headers(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let until = |date| {
        Some(httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).unwrap_or_default())
    };
    let precise = header("retry-after-ms").and_then(seconds).map(|thousandfold| thousandfold / 1000);
    let subscription = || {
        let is_spent = header("anthropic-ratelimit-unified-status") == Some("rejected");
        until_second(header("anthropic-ratelimit-unified-reset").filter(|_| is_spent)?.parse().ok()?)
    };
    let usual = || header("retry-after").and_then(|value| seconds(value).or_else(|| until(value)));
    subscription().or(precise).or_else(usual)
}

fn until_second(unix_time: u64) -> Option<Duration> {
    Some(Duration::from_secs(unix_time).saturating_sub(SystemTime::UNIX_EPOCH.elapsed().ok()?))
}

fn wait_in_body(json: &Value) -> Option<Duration> {
    let error = &json["error"];
    let in_detail = |detail: &Value| {
        let reset = || detail["metadata"]["quotaResetTimeStamp"].as_str()?.parse::<jiff::Timestamp>().ok();
        let delay = || seconds(detail["retryDelay"].as_str()?.strip_suffix('s')?);
        delay().or_else(|| until_second(reset()?.as_second().try_into().ok()?))
    };
    let stated = error["resets_at"].as_u64().and_then(until_second);
    stated.or_else(|| error["details"].as_array()?.iter().find_map(in_detail))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(status: u16, headers: &[(&'static str, &str)], body: &str) -> Failure {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        Failure::from_response(StatusCode::from_u16(status).unwrap(), &headers.collect(), body)
    }

    #[test]
    fn the_body_decides_where_providers_disagree_on_the_status() {
        for (status, body, kind) in [
            (
                400,
                r#"[{"error":{"message":"API key not valid. Please pass a valid API key."}}]"#,
                Kind::KeyRejected,
            ),
            (429, r#"{"error":{"code":"insufficient_quota"}}"#, Kind::NoCredit),
            (429, "too many tokens for your context window tier", Kind::RateLimited),
            (400, r#"{"error":{"message":"prompt is too long: 201000 tokens"}}"#, Kind::TooLong),
            (529, "", Kind::Passing),
            (400, "<html>", Kind::Invalid),
        ] {
            assert_eq!(failure(status, &[], body).kind, kind, "{body}");
        }
    }

    #[test]
    fn every_way_of_naming_a_wait_is_read() {
        let wait = |headers, body| failure(429, headers, body).retry_after.map(|wait| wait.as_millis());
        assert_eq!(wait(&[("retry-after", "2")], ""), Some(2000));
        assert_eq!(wait(&[("retry-after", "2"), ("retry-after-ms", "1500")], ""), Some(1500));
        assert_eq!(wait(&[("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT")], ""), Some(0));
        assert_eq!(wait(&[], r#"{"error":{"details":[{},{"retryDelay":"3.5s"}]}}"#), Some(3500));
        assert_eq!(wait(&[("retry-after", "-1")], ""), None);
    }

    #[test]
    fn a_subscription_s_reset_is_read() {
        let reset = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(7230);
        let (second, status) = (reset.as_second().to_string(), "anthropic-ratelimit-unified-status");
        let minutes = |headers: &[_], body: &str| {
            failure(429, headers, body).retry_after.map(|wait| wait.as_secs() / 60)
        };
        assert_eq!(
            minutes(&[(status, "rejected"), ("anthropic-ratelimit-unified-reset", &*second)], ""),
            Some(120)
        );
        assert_eq!(
            minutes(&[(status, "allowed"), ("anthropic-ratelimit-unified-reset", &*second)], ""),
            None
        );
        assert_eq!(minutes(&[], &format!(r#"{{"error":{{"resets_at":{second}}}}}"#)), Some(120));
        let detail = format!(r#"{{"metadata":{{"quotaResetTimeStamp":"{reset}"}}}}"#);
        assert_eq!(minutes(&[], &format!(r#"{{"error":{{"details":[{detail}]}}}}"#)), Some(120));
    }
}
