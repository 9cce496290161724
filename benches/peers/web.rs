//! The web page's API, on a small log and on a large one.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use store::{Spending, Store};

use crate::commands::medians_by_turns;
use crate::memory;
use crate::residents::Service;
use crate::scene::{STEADING, Scene, time};
use crate::table::{self, milliseconds};

const RUNS: usize = 21;
/// Of events and of requests in one session, and of sessions.
const SIZES: [usize; 2] = [100, 10_000];
const AGENTS: usize = 10;
const PATHS: [&str; 15] = [
    "/",
    "/api/sessions/ID",
    "/api/sessions/ID/events",
    "/api/sessions/ID/requests",
    "/api/sessions/ID/receipt",
    "/api/sessions/ID/diff",
    "/api/sessions",
    "/api/sessions?only=running",
    "/api/sessions?only=loops",
    "/api/sessions?search=absent",
    "/api/races",
    "/api/sandboxes",
    "/api/questions",
    "/api/spending",
    "/metrics",
];

struct Page {
    service: Service,
    address: String,
    token: String,
    /// Of the long session.
    id: String,
}

pub fn measure(scene: &Scene) -> Result<()> {
    let (small, large) = (Page::open(scene, SIZES[0])?, Page::open(scene, SIZES[1])?);
    let idle = memory::of_tree(large.service.0.id());
    table::heading("The web page");
    let opening = |page: &Page| Ok(page.fetch(PATHS[1])? + page.fetch(PATHS[2])?);
    let (long, short) = medians_by_turns(RUNS, || opening(&large), || opening(&small))?;
    table::compare("Opening a session of 10,000 events, ms", long, "one of 100", short, 1.5);
    for path in PATHS {
        let (few, many) = medians_by_turns(RUNS, || small.fetch(path), || large.fetch(path))?;
        table::alone(&format!("`{path}` with 100 of each, ms"), few);
        table::alone("The same with 10,000, ms", many);
    }
    table::alone("`serve` before any request, MiB", idle);
    table::alone("After all of those, MiB", memory::of_tree(large.service.0.id()));
    Ok(())
}

impl Page {
    fn open(scene: &Scene, size: usize) -> Result<Self> {
        let home = format!("web-{size}");
        scene.write(&format!("{home}/config.toml"), "[web]\nlisten = '127.0.0.1:0'")?;
        let steading = |arguments: &[&str]| {
            let mut command = scene.command(STEADING, &scene.small);
            command.args(arguments).env("STEADING_HOME", scene.path(&home));
            command
        };
        time(&mut steading(&["exec", "--", "sh", "-c", &format!("seq {size} > numbers")]))?;
        let id = fill(&Store::open(&scene.path(&home).join("log.db"))?, size)?;

        let (mut service, mut link) =
            (Service(steading(&["serve"]).stdout(Stdio::piped()).spawn()?), String::new());
        BufReader::new(service.0.stdout.take().context("it has no output")?).read_line(&mut link)?;
        let (address, token) = link
            .trim()
            .trim_start_matches("http://")
            .split_once("/?token=")
            .context("serve printed no link")?;
        Ok(Self { service, address: address.into(), token: token.into(), id })
    }

    fn fetch(&self, path: &str) -> Result<f64> {
        let (Self { address, token, .. }, path) = (self, path.replace("ID", &self.id));
        let (began, mut connection, mut answer) =
            (Instant::now(), TcpStream::connect(address)?, String::new());
        let request =
            format!("GET {path} HTTP/1.0\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n");
        connection.write_all(request.as_bytes())?;
        connection.read_to_string(&mut answer)?;
        ensure!(answer.starts_with("HTTP/1.0 200"), "{path} gave {answer}");
        Ok(milliseconds(began.elapsed()))
    }
}

/// Returns the id of the one session that was there, which is now the long one.
fn fill(store: &Store, size: usize) -> Result<String> {
    let long = store.sessions(&Default::default())?.pop().context("there is no session")?;
    let step = [
        json!({ "type": "message", "text": "Go on." }),
        json!({ "type": "reply", "model": "a/b", "blocks": [{ "type": "text", "text": "word ".repeat(60) }], "usage": wire::conversation::Usage::default() }),
        json!({ "type": "tool_call", "id": "c", "name": "shell", "arguments": "{\"command\":\"make test\"}" }),
        json!({ "type": "tool_result", "call_id": "c", "text": "a line of output\n".repeat(60), "failed": false }),
    ];
    let request = json!({ "method": "GET", "url": "https://example.test/", "host": "example.test", "kind": "read", "decision": "allowed", "reason": "a rule" });
    for number in 0..size {
        store.append(&long, serde_json::from_value(step[number % step.len()].clone())?)?;
        store.audit(&long, &serde_json::from_value(request.clone())?)?;
        let other = store.create(&format!("a{number:06}"), "/p", "/p", "A task")?;
        // A tenth are loops, in races of two.
        let order = json!({ "race": [1 + number % 2, (number / 2).to_string()] });
        let start = json!({ "type": "loop", "order": order, "protected": [], "protected_count": 0, "is_renewed": true, "is_steered": false, "state": "" });
        let end = json!({ "type": "ended", "outcome": "done", "exit_code": 0 });
        for event in (number % 20 < 2).then_some(start).into_iter().chain([end]) {
            store.append(&other, serde_json::from_value(event)?)?;
        }
        let day = jiff::ZonedDateTime::now().date() - jiff::Span::new().days((number / AGENTS) as i64);
        store.spend(&format!("agent a{} {day}", number % AGENTS), Spending { tokens: 1000, cost: 0.01 })?;
    }
    Ok(long.id)
}
