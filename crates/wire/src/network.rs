//! How a sandbox's connections reach the broker.

use serde::{Deserialize, Serialize};

/// Where the guest answers name look-ups.
pub const NAME_SERVER: std::net::Ipv4Addr = std::net::Ipv4Addr::new(127, 0, 0, 53);

/// The first message of a stream that the guest opens. The connection's own bytes follow.
#[derive(Debug, Serialize, Deserialize)]
pub enum Dial {
    /// From a program that knows that it talks to a proxy.
    Proxy,
    /// From one that looked a name up and connected.
    Direct { host: String, port: u16 },
    /// Answered with the ports at which to expect connections to this name, beside 80 and 443.
    Ports(String),
}

/// The headers with which a CONNECT asks for one of git's services over SSH.
pub const GIT_SERVICE: &str = "steading-git-service";
pub const GIT_USER: &str = "steading-git-user";
pub const GIT_PATH: &str = "steading-git-path";
pub const GIT_PROTOCOL: &str = "git-protocol";
