//! Where a request goes, and what it does there, in the one form that rules are matched against.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use percent_encoding::percent_decode_str;

const HOST_BYTES: usize = 253;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scheme {
    Http,
    Https,
    /// Bytes that we do not look at.
    Tcp,
    /// Git, through the host's own ssh.
    Ssh,
}

impl Scheme {
    pub(crate) fn parse(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "http" | "ws" => Some(Self::Http),
            "https" | "wss" => Some(Self::Https),
            "tcp" => Some(Self::Tcp),
            "ssh" => Some(Self::Ssh),
            _ => None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
            Self::Tcp => "tcp",
            Self::Ssh => "ssh",
        }
    }

    pub(crate) fn own_port(self) -> Option<u16> {
        match self {
            Self::Http => Some(80),
            Self::Https => Some(443),
            Self::Ssh => Some(22),
            Self::Tcp => None,
        }
    }
}

/// An address, or a name in lower case with no closing dot. It holds nothing that a shell, a URL or an
/// option parser would act on.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

impl Host {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        if let Ok(address) =
            bare.map_or_else(|| text.parse(), |bare| bare.parse::<Ipv6Addr>().map(IpAddr::V6))
        {
            return Ok(Self::Address(address.to_canonical()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            !label.is_empty()
                && !label.starts_with('-')
                && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
        };
        if name.len() > HOST_BYTES || !name.split('.').all(is_label) {
            return Err("the host is not a name or an address");
        }
        // Resolvers take 2130706433 and 0x7f.1 for addresses, which rules about names would miss.
        let last = name.rsplit('.').next().unwrap_or_default();
        if last.starts_with("0x") || last.bytes().all(|b| b.is_ascii_digit()) {
            return Err("the host is an address in an unusual form");
        }
        Ok(Self::Name(name))
    }

    pub fn of_url(url: &str) -> Option<Self> {
        Some(Origin::of(&url.parse().ok()?).ok()?.host)
    }

    /// Without the brackets that a URL needs.
    pub(crate) fn bare(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Address(address) => address.to_string(),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
            other => f.write_str(&other.bare()),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Origin {
    pub scheme: Scheme,
    pub host: Host,
    pub port: u16,
}

impl Origin {
    /// `authority` is `HOST` or `HOST:PORT`.
    pub(crate) fn parse(scheme: Scheme, authority: &str) -> Result<Self, &'static str> {
        let (host, port) = split_authority(scheme, authority)?;
        Ok(Self { scheme, host: Host::parse(host)?, port })
    }

    pub(crate) fn of(uri: &http::Uri) -> Result<Self, &'static str> {
        let scheme = uri
            .scheme_str()
            .and_then(Scheme::parse)
            .filter(|scheme| matches!(scheme, Scheme::Http | Scheme::Https));
        Self::parse(
            scheme.ok_or("the URL is not http or https")?,
            uri.authority().map_or("", |authority| authority.as_str()),
        )
    }

    pub(crate) fn authority(&self) -> String {
        if Some(self.port) == self.scheme.own_port() {
            self.host.to_string()
        } else {
            format!("{}:{}", self.host, self.port)
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme.name(), self.authority())
    }
}

pub(super) fn split_authority(scheme: Scheme, authority: &str) -> Result<(&str, u16), &'static str> {
    if authority.contains('@') {
        return Err("the URL has a user or a password in it");
    }
    match authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
        Some((host, port)) if host.starts_with('[') || !host.contains(':') => {
            let number = port.parse().ok().filter(|&number| number > 0 && !port.starts_with('+'));
            Ok((host, number.ok_or("the port is not a number from 1 to 65535")?))
        }
        Some(_) => Err("an IPv6 address needs brackets"),
        None => Ok((authority, scheme.own_port().ok_or("a port is needed")?)),
    }
}

/// A path that no server can take for one outside itself. It is forwarded as it came.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct UrlPath {
    pub(crate) raw: String,
    /// As read by a server that keeps `%2F` inside a segment, and by one that does not.
    pub(super) readings: [Vec<u8>; 2],
}

impl UrlPath {
    pub(crate) fn parse(raw: &str) -> Result<Self, &'static str> {
        if !raw.starts_with('/') {
            return Err("the path does not start with a slash");
        }
        let readings = readings(raw);
        // Some servers decode twice, and some ignore what follows a semicolon.
        let twice: Vec<u8> = percent_encoding::percent_decode(&readings[1]).collect();
        for reading in [&readings[1], &twice] {
            let names = reading
                .split(|&b| b == b'/')
                .map(|segment| segment.split(|b| b";?#".contains(b)).next().unwrap_or_default());
            if names.map(<[u8]>::trim_ascii).any(|name| name == b"." || name == b"..") {
                return Err("the path has a `.` or `..` in it");
            }
            if reading.iter().any(|&b| b == b'\\' || b.is_ascii_control()) {
                return Err("the path has a backslash or a control character in it");
            }
        }
        Ok(Self { raw: raw.to_owned(), readings })
    }

    /// As the most forgiving server would read it: for what must not be reached by any spelling.
    pub(crate) fn loosely(&self) -> Vec<u8> {
        let decoded: Vec<u8> = percent_encoding::percent_decode(&self.readings[1]).collect();
        let names = decoded.split(|&b| b == b'/').filter_map(|segment| segment.split(|&b| b == b';').next());
        names
            .filter(|name| !name.is_empty())
            .flat_map(|name| [&b"/"[..], name].concat())
            .map(|b| b.to_ascii_lowercase())
            .collect()
    }
}

pub(super) fn readings(raw: &str) -> [Vec<u8>; 2] {
    // A request with a zero byte is refused, so that can stand for a slash within a segment.
    let within =
        |segment| percent_decode_str(segment).map(|b| if b == b'/' { 0 } else { b }).collect::<Vec<_>>();
    [raw.split('/').map(within).collect::<Vec<_>>().join(&b'/'), percent_decode_str(raw).collect()]
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Act {
    /// GET or HEAD with no body, or a git fetch.
    Read,
    /// Anything else: a WebSocket too, since it carries data both ways.
    Write,
}

/// What a sandbox asks for.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Access {
    pub(crate) method: String,
    pub(crate) origin: Origin,
    pub(crate) path: UrlPath,
    pub(crate) act: Act,
}

impl Access {
    pub(crate) fn post(url: &http::Uri) -> anyhow::Result<Self> {
        let place = Origin::of(url).and_then(|origin| Ok((origin, UrlPath::parse(url.path())?)));
        let (origin, path) = place.map_err(anyhow::Error::msg)?;
        Ok(Self { method: "POST".into(), origin, path, act: Act::Write })
    }

    pub(crate) fn url(&self) -> String {
        format!("{}{}", self.origin, if self.origin.scheme == Scheme::Tcp { "" } else { &self.path.raw })
    }

    pub(crate) fn tunnel(host: Host, port: u16) -> Self {
        let path = UrlPath { raw: "/".into(), readings: readings("/") };
        Self {
            method: "CONNECT".into(),
            origin: Origin { scheme: Scheme::Tcp, host, port },
            path,
            act: Act::Write,
        }
    }
}
