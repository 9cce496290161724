//! Who is let in. There is no cookie, because a browser would send it to every other port of this host too.

use std::net::IpAddr;

use anyhow::Result;
use diagnostic::problem;
use http::request::Parts;
use http::uri::Authority;
use http::{StatusCode, header};

use super::query::Query;
use super::reply::Failure;
use super::token::Token;

pub struct Guard {
    pub token: Token,
    proxies: Vec<Authority>,
}

impl Guard {
    pub fn new(token: Token, hosts: &[String]) -> Result<Self> {
        let proxy = |host: &String| {
            authority(host).ok_or_else(|| {
                problem(
                    format!("`{host}` in web.hosts is not a host's name"),
                    "give it as in steading.example.test or steading.example.test:8443",
                )
            })
        };
        Ok(Self { token, proxies: hosts.iter().map(proxy).collect::<Result<_>>()? })
    }

    /// Refuses another site's requests, also where it has pointed its own name at this machine.
    pub fn check_source(&self, request: &Parts) -> Result<(), Failure> {
        let refusal = |what: &str| {
            let hint = "a reverse proxy's name goes in `hosts`, under [web] in config.toml";
            Failure::new(StatusCode::FORBIDDEN, problem(what, hint))
        };
        let mut hosts = request.headers.get_all(header::HOST).iter();
        let host =
            hosts.next().filter(|_| hosts.next().is_none()).and_then(|host| authority(host.to_str().ok()?));
        let Some(host) = host.filter(|host| self.is_ours(host.host())) else {
            return Err(refusal("the page is not served under this name"));
        };
        // A proxy may have replaced the Host with our own address.
        let is_own = |origin: &str| {
            let source =
                origin.strip_prefix("http://").or(origin.strip_prefix("https://")).and_then(authority);
            source.is_some_and(|source| source == host || self.proxies.contains(&source))
        };
        if request.headers.get_all(header::ORIGIN).iter().all(|origin| origin.to_str().is_ok_and(is_own)) {
            Ok(())
        } else {
            Err(refusal("requests from other sites are refused"))
        }
    }

    pub fn check_token(&self, request: &Parts, query: &Query) -> Result<(), Failure> {
        let header =
            request.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let bearer =
            header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
        let what = match bearer.or(query.text("token")) {
            Some(given) if self.token.is(given) => return Ok(()),
            Some(_) => "the token is wrong",
            None => "a token is needed",
        };
        Err(Failure::new(
            StatusCode::UNAUTHORIZED,
            problem(what, "`steading serve --link` prints the link that has it"),
        ))
    }

    /// At any port, since a tunnel's end may have another.
    fn is_ours(&self, name: &str) -> bool {
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
            || self.proxies.iter().any(|proxy| proxy.host().eq_ignore_ascii_case(name))
    }
}

fn authority(text: &str) -> Option<Authority> {
    text.parse().ok().filter(|_| !text.contains(['@', '*']))
}
