//! Four kinds of session at once, under every fault. Each command leaves a file of its own, which shows afterwards
//! whether it ran, and how often.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal};
use serde_json::json;
use testkit::{Answer, End, Request, Server, calls, refuse, say, shell};

use crate::rig::{KEY, Ran, Rig, eventually, executable, wait_until, write};
use crate::web::{SECRET, Web};

const LANES: [&str; 4] = ["task", "looping", "named", "resident"];
/// How long after the last fault the lasting processes are watched for growth, in commands.
const CALM_ROUNDS: usize = 150;

#[derive(Default)]
struct Model {
    random: Mutex<fastrand::Rng>,
    next: AtomicUsize,
    /// By lane, the commands whose success the host has reported.
    acknowledged: Mutex<HashMap<&'static str, BTreeSet<usize>>>,
    is_calm: AtomicBool,
}

impl Model {
    fn answer(&self, request: &Request, leak: &str) -> Answer {
        let (text, roll) = (request.text(), self.random.lock().unwrap().u8(..100));
        assert!(!text.contains(SECRET) && !text.contains(KEY));
        crate::durability::assert_valid(&request.json());
        let Some(lane) = LANES.into_iter().find(|lane| text.contains(&format!("lane {lane}"))) else {
            return say("Nothing to do.");
        };
        let done =
            text.split("<done ").skip(1).filter_map(|rest| rest.split_once('>')?.0.parse::<usize>().ok());
        self.acknowledged.lock().unwrap().entry(lane).or_default().extend(done);
        if self.is_calm.load(Ordering::Relaxed) || request.json()["tools"].is_null() {
            return say("Done.\nLOOP_COMPLETE");
        }
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        let step = shell(&format!(
            "curl -s -H \"Authorization: Bearer $TOKEN\" {leak} > echoed; mkdir -p steps && mktemp steps/{number}.XXXXXX && printf '<done %s>' {number}"
        ));
        match roll {
            0 => refuse(500, &format!("no such key: {KEY}")),
            1 => Answer::Status(429, vec![("retry-after", "0".into())], String::new()),
            2 => step.ending(End::Early),
            3 => step.ending(End::Disconnect),
            4 => step.ending(End::Overloaded),
            5 => step.ending(End::Stall),
            6 => {
                Answer::Status(200, vec![("content-type", "text/event-stream".into())], "data: {]\n\n".into())
            }
            7 => Answer::Reply(
                format!("The key is {KEY}."),
                vec![("shell".into(), "{\"command\":".into())],
                End::Whole,
            ),
            8 => calls(&[("no_such_tool", json!({}))]),
            9..15 => say("So far, so good."),
            _ => {
                std::thread::sleep(Duration::from_millis(roll.into()));
                step
            }
        }
    }
}

/// One turn more in the lane, however the last one ended.
fn push_on(rig: &Rig, lane: &str) -> Vec<Ran> {
    let task = format!("Work in lane {lane}.");
    let run = |words: &[&str]| {
        let mut command = rig.program(executable());
        Ran::fed(command.current_dir(rig.outside(lane)).args(words), task.as_bytes())
    };
    match lane {
        "task" => vec![run(&["resume", &task])],
        "looping" => vec![run(&["resume"])],
        "named" => vec![run(&["up", "box", "--secret", "api"]), run(&["run", "--in", "box", &task])],
        _ => vec![run(&["serve", "--detach"]), run(&["chat", "--agent", "ada"])],
    }
}

/// All of this namespace's processes but the test's own, each with its command line.
fn processes() -> Vec<(Pid, String)> {
    let ids = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let line = |id: i32| {
        Some((
            Pid::from_raw(id)?,
            std::fs::read_to_string(format!("/proc/{id}/cmdline")).ok()?.replace('\0', " "),
        ))
    };
    ids.filter(|id| ![1, std::process::id() as i32].contains(id))
        .filter_map(line)
        .filter(|(_, line)| !line.is_empty())
        .collect()
}

/// Returns its name.
fn strike(random: &mut fastrand::Rng, filler: &Path) -> Option<&'static str> {
    if random.u8(..12) == 0 {
        let mut file = std::fs::File::create(filler).ok()?;
        while file.write_all(&[1; 1 << 16]).is_ok() {}
        std::thread::sleep(Duration::from_millis(random.u64(..500)));
        return std::fs::remove_file(filler).ok().map(|()| "full disk");
    }
    let (id, line) = random.choice(processes())?;
    let process = rustix::process::pidfd_open(id, PidfdFlags::empty()).ok()?;
    let is_guest = !line.contains("bwrap") && line.trim().ends_with(sandbox::GUEST_COMMAND);
    if is_guest && random.bool() {
        let link = rustix::process::pidfd_getfd(&process, 3, PidfdGetfdFlags::empty()).ok()?;
        return rustix::net::shutdown(link, rustix::net::Shutdown::Both).ok().map(|()| "dropped link");
    }
    rustix::process::pidfd_send_signal(process, Signal::KILL).ok()?;
    let is_host = line.starts_with(&*executable().to_string_lossy());
    Some(if is_guest {
        "killed guest"
    } else if is_host {
        "killed host"
    } else {
        "killed other"
    })
}

/// The descriptors, and the KiB of private memory, of all that runs.
fn holdings() -> (usize, usize) {
    let of = |(id, _): (Pid, String)| {
        let folder = PathBuf::from(format!("/proc/{}", id.as_raw_nonzero()));
        let status = std::fs::read_to_string(folder.join("status")).ok()?;
        let memory = status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse::<usize>().ok()?;
        Some((folder.join("fd").read_dir().ok()?.count(), memory))
    };
    processes().into_iter().filter_map(of).fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
}

#[test]
#[ignore = "`scripts/soak` runs it"]
fn nothing_is_lost_repeated_or_leaked() {
    let setting = |name| {
        std::env::var(name)
            .expect("it kills all that it sees, so only scripts/soak may run it")
            .parse::<u64>()
            .unwrap()
    };
    let (length, mut random) =
        (Duration::from_secs(setting("SOAK_SECONDS")), fastrand::Rng::with_seed(setting("SOAK_SEED")));
    assert!(processes().is_empty(), "it needs a PID namespace of its own");
    let mut web = Web::with_rule("GET API/**");
    let model = Arc::new(Model { random: random.fork().into(), is_calm: true.into(), ..Model::default() });
    let (answering, leak) = (model.clone(), web.spell("API/echo"));
    let server = Server::answering(move |request| answering.answer(request, &leak)).unwrap();
    let network = web.config_text();
    let plenty = "{ cost = 1e6, tokens = 1000000000000 }";
    let limits = format!("[limits]\ncost = 1e6\ntokens = 1000000000000\nagent = {plenty}\nday = {plenty}");
    let _server = web.served_by(server, "openai", &format!("stall_seconds = 1\n{limits}\n{network}"));
    let rig: &Rig = &web;
    let within = |lane: &str, line: &str| rig.sh(&format!("cd ../{lane}; $STEADING {line}"));
    LANES.iter().for_each(|lane| drop(rig.sh(&format!("git clone -q . ../{lane}"))));
    within("task", "run --secret api 'Work in lane task.'");
    within("resident", "init ada");
    write(&rig.data.join("agents/ada/agent.toml"), "secrets = ['api']");
    model.is_calm.store(false, Ordering::Relaxed);
    within(
        "looping",
        "loop --secret api --max-steps 2 --max-iterations 1 'Work in lane looping.' || [ $? = 3 ]",
    );

    let (began, mut faults, turns) = (Instant::now(), HashMap::<_, u32>::new(), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for lane in LANES {
            let (model, turns) = (&model, &turns);
            scope.spawn(move || {
                while !model.is_calm.load(Ordering::Relaxed) {
                    for Ran { stdout, stderr, .. } in push_on(rig, lane) {
                        assert!(
                            [KEY, SECRET]
                                .iter()
                                .all(|secret| !stdout.contains(secret) && !stderr.contains(secret))
                        );
                    }
                    turns.fetch_add(1, Ordering::Relaxed);
                    std::thread::sleep(Duration::from_millis(50));
                }
            });
        }
        while began.elapsed() < length {
            std::thread::sleep(Duration::from_millis(random.u64(..600)));
            strike(&mut random, &rig.outside("filler"))
                .into_iter()
                .for_each(|fault| *faults.entry(fault).or_default() += 1);
        }
        model.is_calm.store(true, Ordering::Relaxed);
    });
    println!("{turns:?} turns, with {faults:?}");

    let rounds = || {
        for _ in 0..CALM_ROUNDS {
            ["named", "resident"].iter().for_each(|lane| drop(push_on(rig, lane).pop().unwrap().succeeded()));
        }
        std::thread::sleep(Duration::from_secs(1));
        holdings()
    };
    let (before, after) = (rounds(), rounds());
    println!("descriptors and KiB: {before:?}, and after {CALM_ROUNDS} more turns each {after:?}");
    assert!(after.0 <= before.0 + 4 && after.1 <= before.1 + before.1 / 5);

    // While the sandboxes' files are still there.
    within("named", "snapshot box");
    let found = rig.sh(&format!("cd ..; grep -rlF -e '{KEY}' -e '{SECRET}' . || :"));
    assert_eq!(found, "");
    within("resident", "serve --stop");
    for lane in LANES {
        let folder =
            if lane == "resident" { rig.data.join("agents/ada/workspace") } else { rig.outside(lane) };
        if lane != "resident" {
            within(lane, if lane == "named" { "apply box" } else { "apply" });
        }
        let number = |entry: std::fs::DirEntry| entry.file_name().to_str()?.split('.').next()?.parse().ok();
        let ran: Vec<usize> = folder.join("steps").read_dir().unwrap().flatten().filter_map(number).collect();
        let (once, acknowledged) =
            (BTreeSet::from_iter(ran.clone()), &model.acknowledged.lock().unwrap()[lane]);
        println!("{lane}: {} commands ran, {} were acknowledged", ran.len(), acknowledged.len());
        assert_eq!(ran.len(), once.len(), "a command ran twice");
        assert_eq!(Vec::from_iter(acknowledged.difference(&once)), [&0; 0], "lost in {lane}");
        assert!(!acknowledged.is_empty());
    }

    within("named", "rm --force box");
    assert!(eventually(|| processes().is_empty()), "{:?}", processes());
    rig.program(executable())
        .args(["doctor", "--fix", "--sandbox", "bwrap"])
        .stdout(Stdio::null())
        .status()
        .unwrap();
    wait_until("no workspace is left", || rig.sh("find ../data/sessions -name workspace").is_empty());
    print!("{}", rig.sh("cd ../data; du -sk *"));
}
