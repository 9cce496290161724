//! What git runs in place of ssh. It asks the broker for the service, and the host does the logging in.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, bail};
use wire::network::{GIT_PATH, GIT_PROTOCOL, GIT_SERVICE, GIT_USER};

pub(crate) const COMMAND: &str = "ssh";

/// `arguments` are the proxy's address, then what git gives ssh: options, `[USER@]HOST`, and the command.
pub(crate) fn main(arguments: &[String]) -> Result<()> {
    let [proxy, options @ .., login, command] = arguments else { bail!("this is not how git calls ssh") };
    let port = options.iter().skip_while(|option| *option != "-p").nth(1).map_or("22", String::as_str);
    let (user, host) = login.rsplit_once('@').unwrap_or(("git", login));
    let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    let (service, path) = command.split_once(' ').context("only git's fetch and push go over SSH")?;
    let protocol = std::env::var("GIT_PROTOCOL").unwrap_or_default();

    let mut broker = TcpStream::connect(proxy)?;
    broker.set_nodelay(true)?;
    let headers = [
        (GIT_SERVICE, service),
        (GIT_USER, user),
        (GIT_PATH, path.trim_matches('\'')),
        (GIT_PROTOCOL, &protocol),
        ("connection", "close"),
    ];
    let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    broker.write_all(format!("CONNECT {host}:{port} HTTP/1.1\r\n{headers}\r\n").as_bytes())?;

    let mut answer = BufReader::new(broker);
    let head: Vec<_> =
        answer.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    if !head.first().is_some_and(|status| status.contains(" 200 ")) {
        bail!("{}", io::read_to_string(answer)?);
    }
    crate::dial::relay(answer)
}
