//! `serve` with ten agents, beside OpenClaw's gateway with ten.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal};
use serde_json::{Value, json};
use store::{Mailbox, Saying, Store};
use testkit::{Server, TELEGRAM_TOKEN, Telegram};

use crate::commands::median_of;
use crate::memory;
use crate::scene::{STEADING, Scene, time};
use crate::table::{self, median, milliseconds};

const AGENTS: usize = 10;
const CONVERSATIONS: i64 = 200;
const MESSAGES: usize = 100_000;
const SETTLING: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(180);

/// It is stopped when it is dropped.
pub struct Service(pub Child);

pub fn compare(scene: &Scene) -> Result<()> {
    table::heading("Resident agents");
    let (telegram, people) = (Telegram::start()?, Vec::from_iter(1..=CONVERSATIONS));
    let settle = |number: usize, url: &str| {
        let text = format!("[telegram]\ntoken = {{ env = 'BOT' }}\napi_url = '{url}'\nallow = {people:?}");
        scene.write(&format!("steading/agents/a{number}/agent.toml"), &text)
    };
    let model = Server::answering(|request| {
        match request.json()["messages"].as_array().and_then(|all| all.last()) {
            Some(last) if last["role"] == "tool" => {
                testkit::say(last["content"].as_str().unwrap_or_default())
            }
            last => testkit::shell(&format!(
                "sleep 1; echo {}",
                last.and_then(|last| last["content"].as_str()?.lines().last()).unwrap_or_default()
            )),
        }
    })?;
    scene.model("openai", &model.url)?;
    let others = Telegram::start()?;
    (0..AGENTS)
        .try_for_each(|number| settle(number, if number == 0 { &telegram.url } else { &others.url }))?;
    let ours = || {
        let (polls, mut command) = (
            || telegram.calls("setMyCommands").len() + others.calls("setMyCommands").len(),
            scene.command(STEADING, &scene.small),
        );
        let before = polls();
        Service::start(command.arg("serve").env("BOT", TELEGRAM_TOKEN), || polls() == before + AGENTS)
    };
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let entries: Value =
        (0..AGENTS).map(|number| (format!("a{number}"), json!({ "default": number == 0 }))).collect();
    let gateway = json!({ "mode": "local", "bind": "loopback", "port": port, "auth": { "mode": "token", "token": "bench" } });
    let quiet = json!({ "gateway": gateway, "agents": { "entries": entries }, "update": { "checkOnStart": false }, "telemetry": { "enabled": false }, "discovery": { "mdns": { "mode": "off" } } });
    scene.write("home/.openclaw/openclaw.json", &quiet.to_string())?;
    let theirs = || {
        Service::start(scene.command("openclaw", &scene.small).args(["gateway", "run"]), || {
            has_started(port).unwrap_or(false)
        })
    };

    let ((ready, idle), (their_ready, their_idle)) = (measure(ours)?, measure(theirs)?);
    table::compare("Ready with ten agents, ms", ready, "OpenClaw", their_ready, 0.01);
    table::compare("Idle with ten agents, MiB", idle, "OpenClaw", their_idle, 1.0 / 30.0);

    let (_service, began) = (ours()?, Instant::now());
    for round in 0..2 {
        people
            .iter()
            .for_each(|&user| _ = telegram.write(user, user, json!({ "text": format!("{user}-{round}") })));
    }
    wait(|| {
        telegram.bot().calls.iter().filter(|(method, _)| method == "sendMessage").count() >= 2 * people.len()
    })?;
    let (whole, replies) = (began.elapsed().as_secs_f64(), telegram.calls("sendMessage"));
    let is_whole = |user: &&i64| {
        let texts = replies
            .iter()
            .filter(|reply| reply["chat_id"] == **user)
            .map(|reply| json!(reply["text"].as_str().and_then(|text| text.lines().next())));
        texts.eq((0..2).map(|round| json!(format!("{user}-{round}"))))
    };
    table::alone(
        "Of 200 conversations at once, those with a message lost or out of order",
        (people.len() - people.iter().filter(is_whole).count()) as f64,
    );
    table::alone("Their 400 replies, at Telegram's 30 a second, s", whole);
    table::alone("Breaches of Telegram's limits", telegram.bot().faults.len() as f64);
    search(scene)
}

/// The time until it is ready, and its memory when it has settled. Its first start makes its files.
fn measure(start: impl Fn() -> Result<(Service, f64)>) -> Result<(f64, f64)> {
    let times = (0..3).map(|_| Ok(start()?.1)).collect::<Result<Vec<_>>>()?;
    let (service, last) = start()?;
    std::thread::sleep(SETTLING);
    Ok((median([&times[1..], &[last]].concat()), memory::of_tree(service.0.id())))
}

fn search(scene: &Scene) -> Result<()> {
    let (store, mut random, mut whole) =
        (Store::open(&scene.path("steading/log.db"))?, fastrand::Rng::with_seed(8), String::new());
    store.atomically(|| {
        (0..MESSAGES).try_for_each(|number| {
            // A few words are common, and most are rare.
            let words =
                (0..random.usize(5..60)).map(|_| format!("w{}x ", 50_000_f64.powf(random.f64()) as u32));
            let saying = Saying {
                session: format!("s{}", number / 50),
                chat: "terminal".into(),
                time: Default::default(),
                text: words.collect(),
            };
            whole.extend([&saying.text, "\n"]);
            Mailbox { store: &store, agent: "a1" }.remember("private", &saying, None)
        })
    })?;
    scene.write("messages.txt", &whole)?;
    for (kind, word) in [("common", "w3x"), ("rare", "w40000x")] {
        let run = |program, words: &[&str]| {
            median_of(21, || time(scene.command(program, &scene.small).args(words)))
        };
        let (ours, theirs) =
            (run(STEADING, &["search", "a1", word])?, run("rg", &["-i", word, "../messages.txt"])?);
        table::compare(
            &format!("Search for a {kind} word in 100,000 messages, ms"),
            ours,
            "ripgrep",
            theirs,
            1.0,
        );
    }
    Ok(())
}

fn has_started(port: u16) -> std::io::Result<bool> {
    let (mut connection, mut head) = (TcpStream::connect(("127.0.0.1", port))?, [0; 12]);
    connection.write_all(b"GET /startupz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")?;
    connection.read_exact(&mut head).map(|()| head.ends_with(b"200"))
}

fn wait(mut holds: impl FnMut() -> bool) -> Result<()> {
    let began = Instant::now();
    while !holds() {
        ensure!(began.elapsed() < PATIENCE, "it took too long");
        std::thread::sleep(began.elapsed() / 100);
    }
    Ok(())
}

impl Service {
    /// Also returns how long it took.
    fn start(command: &mut Command, is_ready: impl FnMut() -> bool) -> Result<(Self, f64)> {
        let (began, service) = (Instant::now(), Self(command.stderr(Stdio::null()).spawn()?));
        wait(is_ready).map(|()| (service, milliseconds(began.elapsed())))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}
