//! What a sandbox is given so that its programs find the broker and their placeholders.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;

use super::Proxy;
use crate::policy::place::{Host, Scheme};

pub struct Furnishing {
    pub variables: Vec<(String, String)>,
    /// The places on loopback that rules name.
    pub forwarded: Vec<(String, SocketAddr)>,
    pub has_tunnels: bool,
}

impl Proxy {
    pub fn furnishing(&self) -> Result<Furnishing> {
        let policy = self.gate.policy()?;
        let (mut variables, mut logins) = (Vec::new(), Vec::new());
        for (name, secret) in &policy.secrets {
            let Some(placeholder) = self.gate.placeholder(name) else { continue };
            variables.push((secret.variable(name), placeholder.to_owned()));
            // Hosts that take a token as the password take any name with it.
            let helper = format!("!printf 'username=x-access-token\\npassword={placeholder}\\n' #");
            let origins = secret.rules().iter().filter_map(|rule| rule.origin());
            for origin in origins.filter(|origin| matches!(origin.scheme, Scheme::Http | Scheme::Https)) {
                let login = (format!("credential.{origin}.helper"), helper.clone());
                logins.extend((!logins.contains(&login)).then_some(login));
            }
        }
        variables
            .extend((!logins.is_empty()).then(|| ("GIT_CONFIG_COUNT".to_owned(), logins.len().to_string())));
        for (n, (key, value)) in logins.into_iter().enumerate() {
            variables
                .extend([(format!("GIT_CONFIG_KEY_{n}"), key), (format!("GIT_CONFIG_VALUE_{n}"), value)]);
        }

        let origins =
            policy.rules().filter_map(|rule| rule.origin()).filter(|origin| origin.scheme != Scheme::Ssh);
        let forwarded = origins.filter_map(|origin| {
            let address = match &origin.host {
                Host::Address(address) => address.is_loopback().then_some(*address),
                Host::Name(name) => (name == "localhost").then_some(Ipv4Addr::LOCALHOST.into()),
            };
            Some((origin.host.bare(), SocketAddr::new(address?, origin.port)))
        });
        let has_tunnels = policy.rules().any(|rule| rule.scheme == Scheme::Tcp);
        Ok(Furnishing { variables, forwarded: forwarded.collect(), has_tunnels })
    }
}
