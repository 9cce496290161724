//! A rule: `METHODS URL`.

use std::fmt;
use std::str::FromStr;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::place::{self, Access, Act, Host, Origin, Scheme, UrlPath};

/// Stands for GET and HEAD without a body, and git fetch.
const READ: &str = "READ";
/// A rule's `*` once its path is decoded, so that `%2A` stays a plain star. No request may hold it.
const WILDCARD: &str = "\x01";
const ESCAPED_IN_OFFERS: &AsciiSet = &CONTROLS.add(b'*');
const METHODS: &[&str] = &[
    READ,
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "QUERY",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "PURGE",
];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    /// Empty for all.
    methods: Vec<&'static str>,
    pub(crate) scheme: Scheme,
    /// Whom ssh logs in as.
    pub(crate) user: Option<String>,
    hosts: Hosts,
    pub(crate) port: u16,
    path: String,
    /// The path's pattern, for each way of reading a path.
    patterns: [Vec<u8>; 2],
}

#[derive(Debug, Clone, PartialEq)]
enum Hosts {
    Any,
    /// With its leading dot.
    Below(String),
    One(Host),
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text.trim()).map_err(|reason| {
            format!("the rule is not valid: {reason}. Write METHODS URL, as in \"GET,POST https://api.example.com/v1/**\"")
        })
    }
}

fn parse(text: &str) -> Result<Rule, String> {
    let (methods, url) = text.rsplit_once(char::is_whitespace).ok_or(if text.contains("://") {
        "it has no methods"
    } else {
        "it has no URL"
    })?;
    let method = |name: &str| {
        METHODS
            .iter()
            .copied()
            .find(|known| known.eq_ignore_ascii_case(name))
            .ok_or(format!("`{name}` is not a method"))
    };
    let names = methods.split([',', ' ', '\t']).filter(|name| !name.is_empty());
    let methods =
        if methods.trim() == "*" { Vec::new() } else { names.map(method).collect::<Result<_, _>>()? };
    if methods.is_empty() && !text.starts_with('*') {
        return Err("it has no methods".into());
    }

    let (scheme, rest) = url.split_once("://").ok_or("its URL does not start with https://")?;
    let scheme = Scheme::parse(scheme).ok_or("the scheme is not https, http, tcp or ssh")?;
    let (authority, path) = rest.find('/').map_or((rest, "/**"), |slash| rest.split_at(slash));
    let login = authority.split_once('@').filter(|(user, _)| scheme == Scheme::Ssh && is_plain_word(user));
    let (host, port) = place::split_authority(scheme, login.map_or(authority, |(_, rest)| rest))?;
    let hosts = match (host, host.strip_prefix("*.").map(Host::parse)) {
        ("*", _) => Hosts::Any,
        (_, Some(Ok(Host::Name(name)))) => Hosts::Below(format!(".{name}")),
        _ => Hosts::One(Host::parse(host)?),
    };
    if path.contains(['?', '#']) {
        return Err("a rule does not look at the query, so its URL has none".into());
    }
    if scheme == Scheme::Tcp && (!methods.is_empty() || !matches!(path, "/" | "/**")) {
        return Err("a tcp rule has no method or path: \"* tcp://HOST:PORT\"".into());
    }
    let path = if scheme == Scheme::Tcp { "/**" } else { path };
    UrlPath::parse(path)?;
    let patterns = place::readings(&path.replace('*', WILDCARD));
    Ok(Rule {
        methods,
        scheme,
        user: login.map(|(user, _)| user.to_owned()),
        hosts,
        port,
        path: path.to_owned(),
        patterns,
    })
}

/// Safe as one argument of ssh, and in the remote shell.
pub(crate) fn is_plain_word(word: &str) -> bool {
    !word.is_empty()
        && !word.starts_with('-')
        && word.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-/~+@".contains(&b))
}

impl Rule {
    /// The narrowest rule worth having for `access`: all reading at its host, or this one write.
    pub(crate) fn offered_for(access: &Access) -> String {
        let Access { origin, method, path, act } = access;
        match (origin.scheme, act) {
            (Scheme::Tcp, _) => format!("* {origin}"),
            (_, Act::Read) => format!("{READ} {origin}/**"),
            // The request's own stars must not widen the rule, nor its Unicode spaces split it.
            (_, Act::Write) => {
                format!("{method} {origin}{}", utf8_percent_encode(&path.raw, ESCAPED_IN_OFFERS))
            }
        }
    }

    pub(crate) fn is_known_method(method: &str) -> bool {
        method != READ && METHODS.contains(&method)
    }

    /// Whether it allows `access`, however the server reads the path.
    pub(crate) fn allows(&self, access: &Access) -> bool {
        self.has_method(access) && self.covers(&access.origin) && self.has_path(&access.path)
    }

    /// Whether it denies `access`: by any reading, and in any spelling.
    pub(crate) fn denies(&self, access: &Access) -> bool {
        // A tunnel could carry any request.
        if access.origin.scheme == Scheme::Tcp || self.scheme == Scheme::Tcp {
            return self.names(&access.origin.host) && self.port == access.origin.port;
        }
        let is_web = |scheme| matches!(scheme, Scheme::Http | Scheme::Https);
        let is_usual = |scheme: Scheme, port| scheme.own_port() == Some(port);
        let is_same_site = self.names(&access.origin.host)
            && is_web(self.scheme)
            && is_web(access.origin.scheme)
            && (self.port == access.origin.port
                || is_usual(self.scheme, self.port) && is_usual(access.origin.scheme, access.origin.port));
        let (pattern, loose) = (self.patterns[1].to_ascii_lowercase(), access.path.loosely());
        self.has_method(access)
            && (is_same_site || self.covers(&access.origin))
            && (self.patterns.iter().zip(&access.path.readings).any(|(pattern, path)| glob(pattern, path))
                || glob(&pattern, &loose)
                || glob(&pattern, &[&loose[..], b"/"].concat()))
    }

    pub(crate) fn covers(&self, origin: &Origin) -> bool {
        (self.scheme, self.port) == (origin.scheme, origin.port) && self.names(&origin.host)
    }

    pub fn names(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Any, _) => true,
            (Hosts::Below(suffix), Host::Name(name)) => name.ends_with(suffix),
            (Hosts::Below(_), Host::Address(_)) => false,
            (Hosts::One(own), _) => own == host,
        }
    }

    /// Unless it has a wildcard for its host.
    pub(crate) fn origin(&self) -> Option<Origin> {
        match &self.hosts {
            Hosts::One(host) => Some(Origin { scheme: self.scheme, host: host.clone(), port: self.port }),
            Hosts::Any | Hosts::Below(_) => None,
        }
    }

    pub fn is_ssh(&self) -> bool {
        self.scheme == Scheme::Ssh
    }

    pub fn is_for_any_host(&self) -> bool {
        self.hosts == Hosts::Any
    }

    fn has_method(&self, access: &Access) -> bool {
        let has = |method: &str| self.methods.contains(&method);
        self.methods.is_empty() || has(&access.method) || access.act == Act::Read && (has(READ) || has("GET"))
    }

    fn has_path(&self, path: &UrlPath) -> bool {
        self.patterns.iter().zip(&path.readings).all(|(pattern, path)| glob(pattern, path))
    }
}

/// `*` matches within a segment, and `**` across them. The time is at worst the product of the lengths.
pub(crate) fn matches_pattern(pattern: &str, text: &[u8]) -> bool {
    glob(pattern.replace('*', WILDCARD).as_bytes(), text)
}

fn glob(pattern: &[u8], text: &[u8]) -> bool {
    const STAR: u8 = WILDCARD.as_bytes()[0];
    let (literal, rest) = pattern.split_at(pattern.iter().position(|&b| b == STAR).unwrap_or(pattern.len()));
    let Some(text) = text.strip_prefix(literal) else { return false };
    if rest == [STAR, STAR] {
        return true;
    }
    // Whether the pattern so far can end after each number of bytes.
    let mut ends = vec![false; text.len() + 1];
    ends[0] = true;
    for run in rest.chunk_by(|a, b| *a == STAR && *b == STAR) {
        if run[0] == STAR {
            for at in 0..text.len() {
                ends[at + 1] |= ends[at] && (run.len() > 1 || text[at] != b'/');
            }
        } else {
            for at in (0..text.len()).rev() {
                ends[at + 1] = ends[at] && text[at] == run[0];
            }
            ends[0] = false;
        }
    }
    ends[text.len()]
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let methods = if self.methods.is_empty() { "*".to_owned() } else { self.methods.join(",") };
        let user = self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let host = match &self.hosts {
            Hosts::Any => "*".to_owned(),
            Hosts::Below(suffix) => format!("*{suffix}"),
            Hosts::One(host) => host.to_string(),
        };
        let port =
            if self.scheme.own_port() == Some(self.port) { String::new() } else { format!(":{}", self.port) };
        let path = if self.scheme == Scheme::Tcp { "" } else { &self.path };
        write!(f, "{methods} {}://{user}{host}{port}{path}", self.scheme.name())
    }
}

impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}
