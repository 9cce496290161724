//! strangeClaw's credentials become secrets. What a rule cannot say exactly is left out, and never widened.

use std::collections::BTreeMap;

use anyhow::Result;
use broker::policy::{Rule, SecretSettings};
use serde_json::json;

use super::SEARCH_CREDENTIAL;
use crate::import::document::Field;
use crate::import::plan::{Plan, secret_in};
use crate::vault::Stored;

const RESPONSE_BYTES: u32 = 524_288;
const PERIODS: [(&str, f64); 4] = [("second", 1.0), ("minute", 60.0), ("hour", 3600.0), ("day", 86_400.0)];

pub struct Granted {
    pub name: String,
    /// strangeClaw added it itself. Here the agent sends it, with the placeholder.
    pub header: String,
}

pub fn read(plan: &mut Plan<'_>, credentials: &Field<'_>) -> Result<Vec<Granted>> {
    let mut granted = Vec::new();
    for (name, credential) in credentials.entries()? {
        if name.eq_ignore_ascii_case(SEARCH_CREDENTIAL) {
            credential.dismiss();
        } else if let Some(secret) = read_one(plan, name, &credential)? {
            granted.push(secret);
        } else {
            credential.dismiss();
        }
    }
    Ok(granted)
}

fn read_one(plan: &mut Plan<'_>, name: &str, credential: &Field<'_>) -> Result<Option<Granted>> {
    let token = credential.get("token");
    let Some(value) = secret_in(&token)? else {
        plan.omit("secret", name, "its token is empty");
        return Ok(None);
    };
    let (allow, variable) = (rules(plan, name, credential)?, token.variable());
    let unfit = match broker::check_secret_length(name, &value) {
        _ if name.starts_with('_') => Some("strangeClaw did not offer it to the agent".into()),
        _ if allow.is_empty() => Some("it would have no rule that lets it go anywhere".into()),
        checked => checked.err().filter(|_| variable.is_none()).map(|error| error.to_string()),
    };
    if let Some(reason) = unfit {
        plan.omit("secret", name, reason);
        return Ok(None);
    }
    let (carrier, scheme) = match credential.get("auth_type").choice(&["bearer", "header"])? {
        "header" => {
            let checked = |name: &str| name.parse::<http::HeaderName>().is_ok().then(|| name.to_owned());
            (
                credential
                    .get("header_name")
                    .parsed("the name of a header", checked)?
                    .unwrap_or("Authorization".into()),
                "",
            )
        }
        _ => ("Authorization".into(), "Bearer "),
    };
    // A protected header is dropped, and the placeholder has to travel in this one.
    let mut protected = credential.get("protected_headers").texts_or(&["Authorization"])?;
    protected.retain(|header| !header.eq_ignore_ascii_case(&carrier));
    let headers = credential.get("default_headers");
    let defaults =
        headers.entries()?.into_iter().map(|(header, value)| Ok((header, value.text()?.unwrap_or_default())));
    let settings = json!({
        "value": variable.map(|variable| json!({ "env": variable })),
        "allow": allow,
        "rate": rate(plan, name, &credential.get("rate_limit"))?,
        "max_response_size": credential.get("max_response_bytes").count()?.unwrap_or(RESPONSE_BYTES).to_string(),
        "default_headers": defaults.collect::<Result<BTreeMap<_, _>>>()?,
        "protected_headers": protected,
    });
    let settings: SecretSettings = headers.blame(serde_json::from_value(settings).map_err(Into::into))?;
    let secret = Stored { value: variable.is_none().then_some(value), settings };
    let header = format!("{carrier}: {scheme}$NAME");
    let name = plan.store_secret(
        &credential.origin(),
        name,
        secret,
        &format!("granted by --secret, and sent as `{header}`"),
    )?;
    Ok(Some(Granted { header: plan.with_variable(&header, &name), name }))
}

fn rules(plan: &mut Plan<'_>, name: &str, credential: &Field<'_>) -> Result<Vec<Rule>> {
    let mut keep = |key: &str, usual: &[&str], translate: fn(&str) -> Option<String>| {
        let mut kept = Vec::new();
        for pattern in credential.get(key).texts_or(usual)? {
            match translate(&pattern) {
                Some(part) => kept.push(part),
                None if pattern == "*" && key == "allowed_hosts" => {
                    plan.narrow(
                        "secret",
                        name,
                        "it could be sent to any host, which would give it away; only named hosts stay",
                    );
                }
                None => plan.narrow(
                    "secret",
                    name,
                    format!("no rule can say `{pattern}` of `{key}`, so that is closed"),
                ),
            }
        }
        anyhow::Ok(kept)
    };
    let methods = keep("allowed_methods", &["GET"], method)?.join(",");
    let schemes = keep("allowed_schemes", &["https"], scheme)?;
    let (hosts, paths) = (keep("allowed_hosts", &[], host)?, keep("allowed_paths", &["/*"], path)?);
    let sites = schemes.iter().flat_map(|scheme| hosts.iter().map(move |host| format!("{scheme}://{host}")));
    let urls = sites.flat_map(|site| paths.iter().map(move |path| format!("{site}{path}")));
    Ok(urls.flat_map(|url| format!("{methods} {url}").parse()).collect())
}

fn is_rule(text: &str) -> bool {
    text.parse::<Rule>().is_ok_and(|rule| !rule.is_for_any_host())
}

fn method(name: &str) -> Option<String> {
    let name = name.to_uppercase();
    let is_plain = name != "READ" && name.chars().all(|c| c.is_ascii_alphabetic());
    (is_plain && is_rule(&format!("{name} https://host.test"))).then_some(name)
}

fn scheme(name: &str) -> Option<String> {
    Some(name.to_lowercase()).filter(|name| matches!(name.as_str(), "http" | "https"))
}

fn host(pattern: &str) -> Option<String> {
    let is_plain = pattern.trim_prefix("*.").chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c));
    let is_ipv6 = pattern.parse::<std::net::Ipv6Addr>().is_ok();
    let host = if is_ipv6 { format!("[{pattern}]") } else { pattern.to_lowercase() };
    (is_plain && is_rule(&format!("GET https://{host}"))).then_some(host)
}

/// Its `*` crosses slashes.
fn path(pattern: &str) -> Option<String> {
    let mut path = if pattern.starts_with('*') { format!("/{pattern}") } else { pattern.to_owned() };
    while path.contains("**") {
        path = path.replace("**", "*");
    }
    let is_plain = path.starts_with('/') && !path.contains(|c: char| c == '[' || c.is_whitespace());
    Some(path.replace('*', "**")).filter(|path| is_plain && is_rule(&format!("GET https://host.test{path}")))
}

fn rate(plan: &mut Plan<'_>, name: &str, limit: &Field<'_>) -> Result<Option<String>> {
    if !limit.is_given() {
        return Ok(None);
    }
    let requests = limit.get("requests").count()?;
    let seconds = limit
        .get("per_seconds")
        .parsed("a number above zero", |text| text.parse().ok().filter(|&seconds| seconds > 0.0))?;
    let (requests, seconds) =
        requests.zip(seconds).ok_or_else(|| limit.error("needs `requests` and `per_seconds`"))?;
    let rate = nearest_rate(requests, seconds).ok_or_else(|| limit.error("is below one request a day"))?;
    if PERIODS.iter().all(|(_, period)| *period != seconds) {
        plan.narrow("secret", name, format!("{requests} requests in {seconds} seconds become {rate}"));
    }
    Ok(Some(rate))
}

/// The most generous that allows neither a larger burst nor more in the long run.
fn nearest_rate(requests: u32, seconds: f64) -> Option<String> {
    let within = |(unit, period): (_, f64)| {
        ((f64::from(requests) * (period / seconds).min(1.0)).floor(), period, unit)
    };
    let rates = PERIODS.into_iter().rev().map(within).filter(|(count, ..)| *count >= 1.0);
    rates.min_by(|a, b| (a.1 / a.0).total_cmp(&(b.1 / b.0))).map(|(count, _, unit)| format!("{count}/{unit}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_never_rounded_up() {
        let rates = [(3, 1.0), (30, 60.0), (5, 10.0), (100, 10.0), (10, 300.0), (2, 0.5), (1, 604_800.0)];
        let expected = ["3/second", "30/minute", "5/minute", "10/second", "2/minute", "2/second", ""];
        assert_eq!(
            rates.map(|(requests, seconds)| nearest_rate(requests, seconds).unwrap_or_default()),
            expected
        );
    }

    #[test]
    fn a_pattern_is_translated_exactly_or_not_at_all() {
        let paths =
            ["/v1/*", "*", "/a/**/b", "/user", "/v?/x", "/v[12]/*", "v1/*", "/a POST https://b.test/"];
        assert_eq!(
            paths.map(|pattern| path(pattern).unwrap_or_default()),
            ["/v1/**", "/**", "/a/**/b", "/user", "", "", "", ""]
        );
        let hosts = ["API.a.test", "*.a.test", "::1", "*", "*:443", "api-*.a.test", "*a.test", "a.test/x"];
        assert_eq!(
            hosts.map(|pattern| host(pattern).unwrap_or_default()),
            ["api.a.test", "*.a.test", "[::1]", "", "", "", "", ""]
        );
        assert_eq!(["get", "*", "READ", "GET,PUT"].map(method), [Some("GET".into()), None, None, None]);
    }
}
