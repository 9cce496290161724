//! A client of the web page's API, which can also send what no browser would.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

use crate::household::Service;
use crate::rig::{Ran, Rig};

pub struct Visitor {
    pub address: String,
    pub token: String,
    pub service: Service,
}

#[derive(Debug)]
pub struct Heard {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Visitor {
    /// Starts the service on a free port. `settings` go on in its table.
    pub fn of(rig: &Rig, settings: &str) -> Self {
        let config = std::fs::read_to_string(rig.data.join("config.toml")).unwrap_or_default();
        rig.config(&format!("{config}\n[web]\nlisten = '127.0.0.1:0'\n{settings}"));
        Self::as_configured(rig)
    }

    pub fn as_configured(rig: &Rig) -> Self {
        let (mut child, mut link) = (rig.command(&["serve"]).spawn().unwrap(), String::new());
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut link).unwrap();
        let Some((address, token)) =
            link.trim().strip_prefix("http://").and_then(|rest| rest.split_once("/?token="))
        else {
            panic!("{link:?} is no link: {:?}", Ran::after(child));
        };
        Self { address: address.into(), token: token.into(), service: Service(Some(child)) }
    }

    /// `request` is a method and a path. HTTP/1.0 keeps the answer out of chunks.
    pub fn open(&self, request: &str, headers: &[&str], body: &str) -> BufReader<TcpStream> {
        let mut connection = TcpStream::connect(&self.address).unwrap();
        connection.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        // It may be refused before all of it is sent.
        let whole = format!("{request} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
        let _ = connection.write_all(whole.as_bytes());
        BufReader::new(connection)
    }

    pub fn send(&self, request: &str, headers: &[&str], body: &str) -> Heard {
        let mut whole = Vec::new();
        let _ = self.open(request, headers, body).read_to_end(&mut whole);
        let whole = String::from_utf8(whole).unwrap();
        let (head, body) = whole.split_once("\r\n\r\n").unwrap();
        Heard { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    pub fn bearer(&self) -> String {
        format!("Authorization: Bearer {}", self.token)
    }

    /// As the page would send it.
    pub fn ask(&self, request: &str, body: &str) -> Heard {
        self.send(request, &["Host: localhost", &self.bearer()], body)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.ask(&format!("GET /api/{path}"), "").json(200)
    }

    pub fn post(&self, path: &str, body: Value) -> Heard {
        self.ask(&format!("POST /api/{path}"), &body.to_string())
    }

    /// One field of each item of a list.
    #[track_caller]
    pub fn each(&self, path: &str, field: &str) -> Value {
        self.get(path).as_array().unwrap().iter().map(|item| item[field].clone()).collect()
    }

    pub fn posts(&self, agent: &str) -> impl Iterator<Item = Value> + use<> {
        let stream =
            self.open(&format!("GET /api/agents/{agent}/posts"), &["Host: localhost", &self.bearer()], "");
        let sights =
            stream.lines().map(Result::unwrap).filter_map(|line| serde_json::from_str::<Value>(&line).ok());
        sights.filter(|sight| sight["type"] == "post")
    }
}

impl Heard {
    #[track_caller]
    pub fn json(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn refused(self, status: u16, phrase: &str) {
        crate::rig::assert_holds(self.json(status)["error"].as_str().unwrap(), &[phrase]);
    }
}
