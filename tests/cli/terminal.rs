//! What a person at a terminal sees.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use rustix::pty::OpenptFlags;
use rustix::termios::{LocalModes, Winsize};
use serde_json::json;
use testkit::{Answer, End, calls, say, shell};

use crate::rig::{Rig, assert_holds, eventually};

pub struct Terminal {
    controller: File,
    child: Child,
    screen: Arc<Mutex<Vec<u8>>>,
    reader: std::thread::JoinHandle<()>,
}

impl Terminal {
    pub fn run(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let controller = File::from(rustix::pty::openpt(flags).unwrap());
        rustix::pty::unlockpt(&controller).unwrap();
        let device = rustix::pty::ioctl_tiocgptpeer(&controller, flags).unwrap();
        resize(&controller, 24, 80);
        command
            .stdin(device.try_clone().unwrap())
            .stdout(device.try_clone().unwrap())
            .stderr(device)
            .env("TERM", "xterm");
        let adopt = || {
            Ok(rustix::process::setsid()
                .and_then(|_| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?)
        };
        // SAFETY: the closure only makes system calls.
        let child = unsafe { command.pre_exec(adopt) }.spawn().unwrap();
        let (screen, mut output) = (Arc::new(Mutex::new(Vec::new())), controller.try_clone().unwrap());
        let shown = screen.clone();
        let reader = std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                shown.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self { controller, child, screen, reader }
    }

    pub fn wait_for(&self, text: &str) -> &Self {
        let screen = || String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned();
        if !eventually(|| screen().contains(text)) {
            panic!("{text:?} never came: {:?}", screen());
        }
        self
    }

    /// The rows that a terminal would hold now, those that have scrolled away included.
    pub fn rows(&self) -> Vec<String> {
        let mut terminal = vt100::Parser::new(1000.try_into().unwrap(), vt100::Parser::DEFAULT_COLS, 0);
        terminal.process(&self.screen.lock().unwrap());
        terminal.screen().contents().lines().map(|row| row.trim_end().to_owned()).collect()
    }

    /// Waits until these are the last rows.
    #[track_caller]
    pub fn wait_for_end(&self, rows: &[&str]) -> &Self {
        let wanted: Vec<_> = rows.iter().map(|&row| row.to_owned()).collect();
        assert!(eventually(|| self.rows().ends_with(&wanted)), "{rows:#?} never came: {:#?}", self.rows());
        self
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        crate::processes::signal(&self.child, signal);
    }

    pub fn press(&self, keys: &str) {
        (&self.controller).write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        resize(&self.controller, rows, columns);
    }

    /// All that was shown. The terminal must be left in its usual mode.
    #[track_caller]
    pub fn exited(mut self, code: i32) -> String {
        let _deadline = crate::rig::deadline(&self.child);
        let status = self.child.wait().unwrap();
        self.reader.join().unwrap();
        let screen = String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned();
        assert_eq!(status.code(), Some(code), "{screen}");
        assert!(
            rustix::termios::tcgetattr(&self.controller)
                .unwrap()
                .local_modes
                .contains(LocalModes::ICANON | LocalModes::ECHO)
        );
        screen
    }
}

fn resize(controller: &File, rows: u16, columns: u16) {
    rustix::termios::tcsetwinsize(
        controller,
        Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
    )
    .unwrap();
}

#[test]
fn text_shows_while_it_streams_with_commands_results_and_cost() {
    let mut rig = Rig::new();
    let _server =
        rig.model("openai", "", vec![shell("echo $((6 * 7))"), say("Half a thought").ending(End::Stall)]);
    let terminal = Terminal::run(rig.command(&["run", "task"]));
    terminal.wait_for("Half a thought").press("\x03");
    assert_holds(
        &terminal.exited(130),
        &["echo $((6 * 7))", "42", "1 step · 1100 tokens · $0.0045", "interrupted"],
    );
}

#[test]
fn the_answer_is_shown_once() {
    let mut rig = Rig::new();
    let _server = rig.model("anthropic", "", vec![say("Nothing needed doing.")]);
    assert_eq!(
        Terminal::run(rig.command(&["run", "task"])).exited(0).matches("Nothing needed doing.").count(),
        1
    );
}

#[test]
fn a_question_is_answered_in_place() {
    let mut rig = Rig::new();
    let server =
        rig.model("openai", "", vec![calls(&[("ask", json!({ "question": "Which port?" }))]), say("Done.")]);
    let terminal = Terminal::run(rig.command(&["run", "task"]));
    terminal.wait_for("Which port?").press("8443\n");
    terminal.exited(0);
    assert_eq!(server.requests()[1].json()["messages"][3]["content"], "8443");
}

#[test]
fn no_text_of_a_guest_or_a_model_controls_the_terminal() {
    let mut rig = Rig::new();
    let attack = "\x1b]52;c;AAAA\x07\u{9b}2J";
    let script = format!(
        "printf '{attack}' | tee 'name{attack}' '/output/{attack}' '{attack}.log'; git add .; git commit -qm '{attack}'"
    );
    let first = Answer::Reply(
        attack.into(),
        vec![("shell".into(), json!({ "command": script }).to_string()), (attack.into(), attack.into())],
        End::Whole,
    );
    let _server = rig.model("openai", "", vec![testkit::refuse(500, attack), first, say(attack)]);
    let commands: [&[&str]; 7] = [
        &["run", attack],
        &["log"],
        &["log", "--json"],
        &["log", "--replay"],
        &["ls"],
        &["diff"],
        &["apply"],
    ];
    let mut screens: Vec<_> =
        commands.map(|arguments| Terminal::run(rig.command(arguments)).exited(0)).into();
    let mut piped = rig.program("bash");
    piped.args(["-c", "printf \"$1\" | \"$0\" exec cat"]).arg(crate::rig::executable()).arg(attack);
    screens.push(Terminal::run(piped).exited(0));
    for screen in screens {
        assert!(
            screen.contains("]52;c;") && !screen.contains("\x1b]") && !screen.contains(['\x07', '\u{9b}']),
            "{screen:?}"
        );
    }
}
