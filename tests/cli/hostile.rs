//! A guest that has been taken over. The test plays it, behind a stand-in for bubblewrap.

use std::os::unix::net::{UnixListener, UnixStream};

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use wire::frame::{self, Channel};
use wire::link::{Link, Side, Stream};
use wire::{Ack, Open};

use crate::rig::Rig;

#[derive(Clone, Default)]
struct Guest {
    /// Sent as it is, in place of the agent's or the program's first frame.
    raw: Vec<u8>,
    agent: Vec<Value>,
    /// Each is followed by some content.
    findings: Vec<Value>,
}

impl Guest {
    fn install(self, rig: &mut Rig) {
        let socket = rig.outside("guest");
        let listener = UnixListener::bind(&socket).unwrap();
        let relay = "$guest = IO::Socket::UNIX->new(shift); open $host, q(+<&=0); ($from, $to) = ($child = fork) ? ($host, $guest) : ($guest, $host);
                     syswrite $to, $bytes while sysread $from, $bytes, 65536; kill 9, $child if $child";
        rig.fake_program("bwrap", &format!("exec perl -MIO::Socket::UNIX -e '{relay}' {}", socket.display()));
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (guest, runtime) = (
                    self.clone(),
                    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
                );
                std::thread::spawn(move || runtime.block_on(guest.serve(socket)));
            }
        });
    }

    async fn serve(self, socket: UnixStream) {
        socket.set_nonblocking(true).unwrap();
        let (_link, mut incoming) =
            Link::connect(tokio::net::UnixStream::from_std(socket).unwrap(), Side::Guest).await.unwrap();
        while let Some(stream) = incoming.next().await {
            tokio::spawn(self.clone().answer(stream));
        }
    }

    async fn answer(self, mut stream: Stream) -> std::io::Result<()> {
        match frame::receive(&mut stream).await? {
            Open::Exec(_) | Open::Agent(_) if !self.raw.is_empty() => stream.write_all(&self.raw).await?,
            Open::Exec(_) => frame::send(&mut stream, &json!({ "Code": 0 })).await?,
            Open::Agent(_) => {
                for request in self.agent.iter().cycle() {
                    frame::send(&mut stream, request).await?;
                }
            }
            Open::Checkpoint(_) => {
                for finding in self.findings.iter().chain([&json!("End")]) {
                    frame::send(&mut stream, finding).await?;
                    frame::send_data(&mut stream, Channel::Output, b"../outside").await?;
                }
            }
            Open::Setup(_) => frame::send(&mut stream, &json!([])).await?,
            _ => frame::send(&mut stream, &Ack::Ok(())).await?,
        }
        stream.read_to_end(&mut Vec::new()).await.map(drop)
    }
}

#[test]
fn a_name_that_leads_out_of_the_workspace_or_into_git_is_refused() {
    let file = |path: &str, mode: &str| json!({ "File": [path, mode] });
    let attacks = [
        vec![file("../outside/planted", "file")],
        vec![file(".git/hooks/pre-commit", "executable")],
        vec![json!({ "Deleted": "../outside/kept" })],
        vec![json!({ "Output": "../../../../outside/planted" })],
        vec![file("link", "symlink"), file("link/planted", "file")],
        vec![
            json!({ "Commits": { "repository": 0, "subjects": [], "refs": { "head": "--output=x", "tips": {} } } }),
        ],
    ];
    let outside = "is not a path inside the workspace";
    let reasons =
        [outside, outside, outside, outside, "below something that is not a folder", "not an object id"];
    for (findings, reason) in attacks.into_iter().zip(reasons) {
        let mut rig = Rig::new();
        rig.sh("mkdir ../outside; touch ../outside/kept");
        let before = rig.snapshot();
        Guest { findings, ..Guest::default() }.install(&mut rig);
        rig.steading(&["exec", "true"]).exited(125).said(&["could not save", reason, "hint:"]);
        rig.steading(&["apply"]).exited(1);
        assert_eq!((rig.snapshot(), rig.sh("ls ../outside")), (before, "kept\n".into()));
    }
}

#[test]
fn a_claim_that_a_withheld_file_was_deleted_is_ignored() {
    let mut rig = Rig::new();
    rig.sh("echo mine > .env");
    Guest { findings: vec![json!({ "Deleted": ".env" })], ..Guest::default() }.install(&mut rig);
    assert_eq!(rig.sh("$STEADING exec true; $STEADING apply; cat .env"), "mine\n");
}

#[test]
fn garbage_and_huge_frames_end_the_session_with_an_error() {
    for raw in [&b"\0\xff\xff\xff\xff"[..], b"\0\0\0\0\x03{{{", b"\x09\0\0\0\0"] {
        let mut rig = Rig::plain();
        let _server = rig.model("openai", "", Vec::new());
        Guest { raw: raw.into(), ..Guest::default() }.install(&mut rig);
        rig.steading(&["run", "task"]).exited(1).said(&["stopped making sense", "hint:"]);
        rig.steading(&["exec", "true"]).exited(125);
    }
}

#[test]
fn limits_and_switches_hold_whatever_the_agent_sends() {
    let begin = json!({ "Begin": { "system": "", "tools": [] } });
    let cases = [
        (vec![json!("Complete"); 10], 3, "limit of 2 steps"),
        (vec![json!({ "Say": "x".repeat(7 << 20) }); 10], 3, "passed 64 MiB"),
        (vec![json!("Complete"), json!({ "Serve": ["fixed"] })], 1, "switched off"),
        (vec![json!({ "Started": "made-up" })], 1, "did not make"),
    ];
    let call = json!({ "index": 0, "id": "fixed", "function": { "name": "ask", "arguments": "{}" } });
    let event = json!({ "choices": [{ "delta": { "tool_calls": [call] }, "finish_reason": "tool_calls" }] });
    let asking = testkit::Answer::Status(
        200,
        vec![("content-type", "text/event-stream".into())],
        format!("data: {event}\n\ndata: [DONE]\n\n"),
    );
    for (requests, code, phrase) in cases {
        let mut rig = Rig::plain();
        let server = rig.model("openai", "[tools]\nask = false", vec![asking.clone(); 10]);
        Guest { agent: [vec![begin.clone()], requests].concat(), ..Guest::default() }.install(&mut rig);
        rig.steading(&["run", "--max-steps", "2", "task"]).exited(code).said(&[phrase]);
        assert!(server.requests().len() <= 2);
    }
}
