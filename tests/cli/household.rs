//! A rig with a resident agent, `ada`, whose model does what a message's last line says.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Child;
use std::sync::{Arc, Mutex};

use rustix::process::Signal;
use serde_json::{Value, json};
use testkit::{Answer, Server, calls, say, shell};

use crate::processes::signal;
use crate::rig::{Ran, Rig, wait_until, write};

pub struct Household {
    rig: Rig,
    requests: Arc<Mutex<Vec<Value>>>,
}

/// It is killed when it is dropped.
pub struct Service(pub Option<Child>);

/// `$ SCRIPT` and `call TOOL JSON` are answered with their result, `say TEXT` with the text, and all else with itself.
fn obey(messages: &[Value]) -> Answer {
    let text = |message: &Value| message["content"].as_str().unwrap_or_default().to_owned();
    let since: Vec<_> = messages.iter().rev().take_while(|message| message["role"] != "assistant").collect();
    let all = since.iter().rev().map(|message| text(message)).collect::<Vec<_>>().join("\n");
    if since.iter().any(|message| message["role"] == "tool")
        && !all.contains("\n[owner")
        && !all.contains("\n[guest")
    {
        return say(&format!("result: {}", all.trim()));
    }
    let line = all.lines().last().unwrap_or_default().trim_start_matches("@test_bot ");
    match line.split_once(' ').unwrap_or_default() {
        ("$", script) => shell(script),
        ("call", call) => call
            .split_once(' ')
            .map(|(name, json)| calls(&[(name, serde_json::from_str(json).unwrap())]))
            .unwrap(),
        ("say", text) => say(&text.replace("\\n", "\n")),
        _ => say(&format!("heard: {line}")),
    }
}

impl Household {
    pub fn new(mut rig: Rig, settings: &str) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = requests.clone();
        let model = Server::answering(move |request| {
            seen.lock().unwrap().push(request.json());
            obey(&request.json()["messages"].as_array().unwrap()[1..])
        });
        rig.served_by(model.unwrap(), "openai", "");
        if let [_, backend, more @ ..] = &rig.flags[..] {
            let image = more.last().map(|image| format!("image = '{image}'")).unwrap_or_default();
            rig.configure(&format!("[sandbox]\nbackend = '{backend}'\n{image}"), "[models");
        }
        rig.flags.clear();
        rig.steading(&["init", "ada"]).succeeded();
        let household = Self { rig, requests };
        household.put("agent.toml", settings);
        household
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.data.join("agents/ada").join(name)
    }

    pub fn put(&self, name: &str, text: &str) {
        write(&self.file(name), text);
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.file(name)).unwrap_or("(absent)".into())
    }

    pub fn chat(&self, lines: &[&str]) -> Ran {
        Ran::fed(&mut self.command(&["chat", "--agent", "ada"]), lines.join("\n").as_bytes())
    }

    #[track_caller]
    pub fn say(&self, lines: &[&str]) -> String {
        self.chat(lines).succeeded().stdout
    }

    pub fn serve(&self) -> Service {
        let service = Service(Some(self.command(&["serve"]).spawn().unwrap()));
        wait_until("it serves", || !self.steading(&["serve", "--status"]).stdout.is_empty());
        service
    }

    pub fn journal(&self) -> String {
        std::fs::read_to_string(self.data.join("service/log")).unwrap_or_default()
    }

    pub fn requests(&self) -> Vec<Value> {
        self.requests.lock().unwrap().clone()
    }

    /// All that the model was last sent.
    pub fn prompt(&self) -> String {
        self.requests().pop().unwrap_or(json!(null)).to_string()
    }
}

impl Service {
    pub fn stop(mut self) -> Ran {
        let child = self.0.take().unwrap();
        signal(&child, Signal::TERM);
        Ran::after(child).succeeded()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| drop(child.kill().and_then(|()| child.wait())));
    }
}

impl Deref for Household {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

impl DerefMut for Household {
    fn deref_mut(&mut self) -> &mut Rig {
        &mut self.rig
    }
}
