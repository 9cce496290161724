//! A rig with a web site to reach.

use std::ops::{Deref, DerefMut};

use serde_json::Value;
use testkit::Site;

use crate::rig::{Ran, Rig, write};

pub const SECRET: &str = "tok/9f+3c1e77ab42d05e6b";

pub struct Web {
    rig: Rig,
    pub site: Site,
}

impl Web {
    /// In `config` and in scripts, `API` and `OTHER` stand for two hosts of the site. The secret `api`
    /// is granted, and `config` goes on in its table.
    pub fn new(mut rig: Rig, network: &str, config: &str) -> Self {
        let site = Site::start(&rig.outside("site")).unwrap();
        write(&rig.data.join("ca.pem"), &site.authority);
        rig.set("API_TOKEN", SECRET);
        rig.flags.extend(["--secret".into(), "api".into()]);
        let web = Self { rig, site };
        web.configure(network, config);
        web
    }

    pub fn with_rule(rule: &str) -> Self {
        Self::new(Rig::new(), "", &format!("allow = ['{rule}']"))
    }

    pub fn configure(&self, network: &str, config: &str) {
        let hosts = "hosts = { 'api.example.test' = '127.0.0.1', 'other.example.test' = '127.0.0.1' }";
        let secret = "[secrets.api]\nvalue = { env = 'API_TOKEN' }\nenv = 'TOKEN'";
        self.rig.config(
            &self.spell(&format!("[network]\nextra_ca = 'ca.pem'\n{hosts}\n{network}\n{secret}\n{config}\n")),
        );
    }

    pub fn spell(&self, text: &str) -> String {
        let port = self.site.port;
        let text = text
            .replace("API/", &format!("https://api.example.test:{port}/"))
            .replace("OTHER/", &format!("https://other.example.test:{port}/"));
        text.replace("PORT", &port.to_string())
    }

    /// `get` is curl with the placeholder, and `status` prints only the status.
    pub fn script(&self, script: &str) -> std::process::Command {
        let tools = r#"get() { curl -sS -H "Authorization: Bearer $TOKEN" "$@"; }; status() { get -o /dev/null -w '%{http_code} ' "$@"; }"#;
        self.rig.script(&format!("{tools}\n{}", self.spell(script)))
    }

    #[track_caller]
    pub fn inside(&self, script: &str) -> Ran {
        Ran::of(&mut self.script(script)).succeeded()
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.rig.sh(&self.spell(script))
    }

    pub fn audit(&self) -> Vec<Value> {
        self.steading(&["log", "--network", "--json"]).succeeded().lines()
    }

    /// For each request that reached the site, whether the real secret was in this header.
    pub fn had_secret(&self, header: &str) -> Vec<bool> {
        self.site
            .requests()
            .iter()
            .map(|request| request.header(header).is_some_and(|value| value.contains(SECRET)))
            .collect()
    }
}

impl Deref for Web {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

impl DerefMut for Web {
    fn deref_mut(&mut self) -> &mut Rig {
        &mut self.rig
    }
}
