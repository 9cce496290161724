//! Named sandboxes: their life, their copies, and what goes wrong.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::{Pid, Signal};
use serde_json::Value;
use testkit::{say, shell};

use crate::images::with_tiny_image;
use crate::processes::{all, kill, marked_seconds, pid, read, sleeper};
use crate::rig::{Ran, Rig, assert_holds, free_port, start_until_output, wait_until, write};
use crate::terminal::Terminal;
use crate::web::{SECRET, Web};

impl Rig {
    #[track_caller]
    pub fn up(&self, name: &str) -> Ran {
        self.steading(&["up", name]).succeeded()
    }

    pub fn command_in(&self, name: &str, script: &str) -> std::process::Command {
        let mut command = self.program(crate::rig::executable());
        command.args(["exec", "--in", name, "--", "sh", "-ec", script]);
        command
    }

    /// It must succeed.
    #[track_caller]
    pub fn within(&self, name: &str, script: &str) -> String {
        Ran::of(&mut self.command_in(name, script)).succeeded().stdout
    }

    #[track_caller]
    pub fn listed(&self, name: &str) -> Value {
        self.steading(&["ls", "--json"])
            .lines()
            .into_iter()
            .find(|line| line["name"] == name)
            .unwrap_or_default()
    }

    pub fn trust(&self, project_file: &str) {
        write(&self.project.join("steading.toml"), project_file);
        self.steading(&["trust"]).succeeded();
    }

    pub fn supervisor(&self, name: &str) -> Pid {
        let wanted = format!("supervise\0{}\0", self.listed(name)["id"].as_str().unwrap());
        pid(&all().find(|process| read(process, "cmdline").ends_with(&wanted)).unwrap())
    }

    pub fn crash(&self, name: &str) {
        rustix::process::kill_process(self.supervisor(name), Signal::KILL).unwrap();
        wait_until("it has crashed", || {
            self.listed(name)["state"] == "crashed" && self.confined_processes().is_empty()
        });
    }
}

/// Writes to its one client until that fails.
const STREAMER: &str = r#"$SIG{PIPE} = "IGNORE"; $s = IO::Socket::INET->new(LocalPort => 3000, Listen => 5); print "listening\n";
    $c = $s->accept; select undef, undef, undef, 0.05 while print $c "tick"; print "hung up\n""#;
/// Answers each connection with how many there have been.
pub const COUNTER: &str = r#"perl -MIO::Socket -e '$|=1; $s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:3000", Listen => 5, ReuseAddr => 1) or die; print "listening\n"; while ($c = $s->accept) { <$c>; print $c ++$n; close $c }'"#;

pub fn ask_port(port: u16) -> String {
    let mut answer = String::new();
    wait_until("the port answers", || {
        let asked = TcpStream::connect(("127.0.0.1", port))
            .and_then(|mut stream| stream.write_all(b"\n").and_then(|()| stream.read_to_string(&mut answer)));
        asked.is_ok_and(|length| length > 0)
    });
    answer
}

fn every_file_outlasts_a_stop_and_a_crash_and_ls_tells_the_truth(rig: Rig) {
    rig.up("box").said(&["box is up"]);
    let places = "a node_modules/b ~/c /tmp/d";
    rig.within("box", &format!("mkdir node_modules; for file in {places}; do echo one > $file; done; git add a; git commit -qm work"));
    let supervisor = rig.supervisor("box");
    rig.up("box");
    assert_eq!((rig.supervisor("box"), &rig.listed("box")["state"]), (supervisor, &"running".into()));

    rig.steading(&["down", "box"]).succeeded();
    assert_eq!((&rig.listed("box")["state"], rig.confined_processes()), (&"stopped".into(), vec![]));
    Ran::of(&mut rig.command_in("box", "true")).exited(125).said(&["not running", "steading up box"]);
    assert_holds(&rig.steading(&["diff"]).stdout, &["+one"]);
    assert_eq!(rig.listed("box")["state"], "stopped");

    rig.up("box");
    rig.within("box", &format!("for file in {places}; do echo two >> $file; done"));
    rig.crash("box");
    rig.up("box");
    assert_eq!(
        rig.within("box", &format!("cat {places}; git log -1 --format=%s")),
        "one\ntwo\n".repeat(4) + "work\n"
    );

    rig.steading(&["rm", "box"]).exited(4).said(&["unapplied changes", "--force"]);
    rig.steading(&["apply", "--in", "box"]).succeeded();
    rig.steading(&["rm", "box"]).printed("removed box\n");
    assert_eq!(
        (rig.sh("cat a; ls ../data/sessions"), rig.confined_processes()),
        ("one\ntwo\n".into(), vec![])
    );
}

fn a_snapshot_is_gone_back_to_and_a_copy_goes_its_own_way(rig: Rig) {
    rig.up("box");
    rig.within("box", "echo first | tee a > ~/b; mkdir ~/closed; touch ~/closed/c; chmod 0 ~/closed; ln -s /etc/passwd link");
    let mut waiting = start_until_output(
        rig.command_in("box", "echo ready; read -r line; echo $line > heard")
            .stdin(std::process::Stdio::piped()),
    );
    rig.steading(&["snapshot", "box", "early"]).printed("early\n");
    waiting.stdin.take().unwrap().write_all(b"after the snapshot\n").unwrap();
    Ran::after(waiting).succeeded();
    rig.within("box", "echo second | tee a > ~/b");
    rig.steading(&["copy", "box", "twin"]).succeeded();
    rig.within("twin", "echo third >> a");
    assert_eq!(rig.within("box", "cat a heard"), "second\nafter the snapshot\n");

    rig.steading(&["snapshot", "box", "earl", "--restore"])
        .exited(2)
        .said(&["no snapshot `earl`", "`early`"]);
    rig.steading(&["snapshot", "box", "early", "--restore"]).succeeded();
    assert_eq!(
        rig.within("box", "cat a ~/b; readlink link; chmod 700 ~/closed; ls ~/closed"),
        "first\nfirst\n/etc/passwd\nc\n"
    );
    assert_holds(&rig.steading(&["snapshot", "box", "--list"]).stdout, &["early", "before-restore"]);
    rig.steading(&["rename", "twin", "box"]).exited(2).said(&["already"]);
    rig.steading(&["rename", "twin", "other"]).succeeded();
    rig.steading(&["rm", "--force", "box"]).succeeded();
    let patch = rig.steading(&["diff", "other"]).stdout;
    assert!(patch.contains("+second\n+third") && !patch.contains("README"), "{patch}");
}

fn a_detached_program_goes_on_with_its_screen_its_log_and_its_port(rig: Rig) {
    let port = free_port();
    rig.steading(&["up", "box", "--publish", &format!("{port}:3000")]).succeeded();
    let detach = |script: &str| {
        Ran::of(rig.program(crate::rig::executable()).args(["exec", "--in", "box", "-d", "sh", "-c", script]))
    };
    detach(COUNTER).printed("1\n");
    detach(r"echo gone; printf '\033[2J\033[5;9Hdrawn'; while read -r line; do [ $line = end ] && exit 7; echo $line-$line; done").printed("2\n");
    assert_eq!([ask_port(port), ask_port(port)], ["1", "2"]);
    assert_holds(&rig.steading(&["ls"]).stdout, &["running", "[1] sh -c perl", &format!("{port}:3000")]);
    wait_until("the output is logged", || rig.steading(&["log", "box"]).stdout.contains("drawn"));

    let terminal = Terminal::run(rig.command(&["attach", "box"]));
    terminal.wait_for_end(&["", "", "", "", "        drawn"]).press("word\r");
    terminal.wait_for("word-word").press("\x1d");
    assert!(!terminal.exited(0).contains("gone"));
    let terminal = Terminal::run(rig.command(&["attach", "box", "2"]));
    terminal.wait_for("word-word").press("end\r");
    terminal.exited(7);
    wait_until("its end is logged", || {
        rig.steading(&["log", "--in", "box"]).stdout.contains("job 2 ended with 7")
    });

    rig.steading(&["down", "box"]).succeeded();
    rig.up("box");
    detach(COUNTER).succeeded();
    assert_eq!(ask_port(port), "1");
}

fn viewers_and_visitors_never_stall_or_use_up_the_link(rig: Rig) {
    let port = free_port();
    rig.steading(&["up", "box", "--publish", &format!("{port}:3000")]).succeeded();
    let detach = |words: &[&str]| rig.steading(&[&["exec", "--in", "box", "-d"], words].concat()).succeeded();
    detach(&["perl", "-MIO::Socket", "-e", STREAMER]);
    detach(&["sh", "-c", "echo quiet; exec cat"]);
    wait_until("it listens", || rig.steading(&["log", "box"]).stdout.contains("1 │ listening"));
    for _ in 0..wire::limits::STREAMS + 10 {
        let terminal = Terminal::run(rig.command(&["attach", "box"]));
        terminal.wait_for("quiet").press("\x1d");
        terminal.exited(0);
    }
    // As a browser's tab does with a stream of events.
    let mut tab = TcpStream::connect(("127.0.0.1", port)).unwrap();
    tab.shutdown(std::net::Shutdown::Write).unwrap();
    tab.read_exact(&mut [0; 4]).unwrap();
    drop(tab);
    wait_until("the server is told", || rig.steading(&["log", "box"]).stdout.contains("1 │ hung up"));
}

mod comings_and_goings {
    use super::viewers_and_visitors_never_stall_or_use_up_the_link;

    on_backends!([bwrap, qemu] viewers_and_visitors_never_stall_or_use_up_the_link);
}

on_backends!([bwrap, qemu, firecracker]
    every_file_outlasts_a_stop_and_a_crash_and_ls_tells_the_truth
    a_snapshot_is_gone_back_to_and_a_copy_goes_its_own_way
    a_detached_program_goes_on_with_its_screen_its_log_and_its_port
);

#[test]
fn the_agent_works_in_one_and_its_cost_is_the_sandbox_s() {
    let mut rig = Rig::new();
    let server = rig.model(
        "openai",
        "",
        vec![shell("pwd; cat ~/note; echo made > new"), say("One."), shell("cat new"), say("Two.")],
    );
    rig.trust("context = ['docs/standards.md']");
    rig.up("box");
    rig.within("box", "echo left earlier > ~/note");
    Ran::of(rig.command(&["run", "--in", "box", "task"]).current_dir(rig.project.join("src")))
        .printed("One.\n");
    assert_holds(&server.requests()[0].text(), &["docs/standards.md"]);
    rig.steading(&["rename", "box", "crate"]).succeeded();
    rig.steading(&["resume", "more"]).printed("Two.\n");
    assert_holds(&rig.results().concat(), &["/src\nleft earlier", "made"]);
    rig.steading(&["rewind"]).exited(1).said(&["snapshot"]);
    assert_eq!(rig.listed("crate")["cost"].as_f64().map(|cost| (cost * 1000.0).round()), Some(18.0));
    rig.apply().printed("  added src/new\n");
}

#[test]
fn a_command_is_hung_up_on_with_its_client_and_the_sandbox_outlives_its_terminal() {
    let (rig, [own, left]) = (Rig::new(), [(); 2].map(|()| marked_seconds()));
    Terminal::run(rig.command(&["up", "box"])).exited(0);
    rig.within("box", &format!("sleep {left} > /dev/null &"));
    let child = start_until_output(&mut rig.command_in("box", &format!("echo ready; sleep {own}")));
    wait_until("both run", || sleeper(&own).and(sleeper(&left)).is_some());
    kill(child);
    wait_until("its command has ended", || sleeper(&own).is_none());
    assert!(sleeper(&left).is_some());
    rig.within("box", "(trap 'echo said goodbye > last; exit' TERM HUP; touch trapped; sleep 600 & wait) > /dev/null & until [ -e trapped ]; do :; done");
    rig.steading(&["down", "box"]).succeeded();
    assert_holds(&rig.steading(&["diff"]).stdout, &["+said goodbye"]);
    assert_eq!(sleeper(&left), None);
}

#[test]
fn each_has_its_own_network_and_placeholders_and_a_visit_s_rule_goes_with_it() {
    let web = Web::with_rule("GET API/**");
    web.up("one");
    web.up("two");
    web.steading(&["exec", "--in", "one", "-d", "sh", "-c", COUNTER]).succeeded();
    let status = |url: &str| {
        web.spell(&format!(r#"curl -s -o /dev/null -o /dev/null -w '%{{http_code}} ' -H "Authorization: Bearer $TOKEN" {url} || :"#))
    };
    let placeholder = web.within("one", "printf $TOKEN");
    wait_until("it listens", || web.steading(&["log", "one"]).stdout.contains("1 │ listening"));
    web.within(
        "two",
        &format!(
            "! bash -c ': > /dev/tcp/127.0.0.1/3000' || exit 1; TOKEN={placeholder}; {}",
            status("API/a")
        ),
    );
    assert_eq!(web.within("one", &status("API/b OTHER/b")).replace('\n', "").matches("200 ").count(), 1);
    assert_eq!(web.had_secret("authorization"), [false, true]);
    assert!(!web.within("one", "env").contains(SECRET));

    let visit =
        ["exec", "--in", "one", "--allow", &web.spell("GET OTHER/**"), "sh", "-c", &status("OTHER/c")];
    web.steading(&visit).printed("200 ");
    wait_until("the rule has gone", || web.within("one", &status("OTHER/c")) == "403 ");
    let terminal = Terminal::run(web.command_in("one", &status("OTHER/d")));
    terminal.wait_for("[n]o: ").press("o\r");
    assert_holds(&terminal.exited(0), &["200 "]);
    web.steading(&["exec", "--in", "one", "--mount", "/etc", "true"])
        .exited(125)
        .said(&["--mount", "steading up one"]);
}

#[test]
fn a_bad_name_or_a_failed_step_leaves_no_sandbox() {
    let rig = Rig::new();
    for name in ["../up", "a b", ".hidden", "", &"n".repeat(61)] {
        rig.steading(&["up", name]).exited(2).said(&["cannot be a name"]);
    }
    rig.steading(&["down", "absent"]).exited(2).said(&["no sandbox `absent`"]);
    rig.steading(&["up", "box", "--sandbox", "host"]).exited(2);
    rig.steading(&["up", "box", "--secret", "absent"]).exited(2).said(&["no secret named"]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    rig.steading(&["up", "box", "-p", &taken.local_addr().unwrap().port().to_string()])
        .exited(1)
        .said(&["could not be published"]);
    for (text, phrase) in [
        ("sandbox.setup = ['true', 'echo no good; exit 3']", "no good"),
        ("[[repositories]]\nurl = '/nowhere/api.git'", "could not clone api"),
    ] {
        rig.trust(text);
        rig.steading(&["up", "box"]).exited(1).said(&[phrase]);
    }
    assert_eq!(
        (rig.sh("ls ../data/sandboxes ../data/sessions | grep -v : | xargs"), rig.confined_processes()),
        ("\n".into(), vec![])
    );
}

#[test]
fn an_up_that_is_killed_is_finished_by_the_next_or_cleared_by_the_doctor() {
    let (rig, seconds) = (Rig::new(), marked_seconds());
    for recovery in [&["up", "box"][..], &["doctor", "--fix", "--sandbox", "bwrap"]] {
        rig.trust(&format!("sandbox.setup = ['sleep {seconds}']"));
        let child = rig.command(&["up", "box"]).spawn().unwrap();
        wait_until("it is being set up", || sleeper(&seconds).is_some());
        kill(child);
        assert_eq!(rig.listed("box")["state"], "unfinished");
        rig.trust("sandbox.setup = ['touch ~/ready']");
        rig.steading(recovery).succeeded();
        if recovery[0] == "up" {
            rig.within("box", "[ -e ~/ready ]");
            rig.steading(&["rm", "box"]).succeeded();
        }
        assert_eq!((rig.sh("ls ../data/sessions"), sleeper(&seconds)), (String::new(), None));
    }
}

#[test]
fn commands_that_race_on_one_name_leave_one_sandbox_or_none() {
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(6));
    rig.trust("sandbox.setup = ['echo ran >> ~/set-up']");
    let ups: Vec<_> = (0..4).map(|_| rig.command(&["up", "box"]).spawn().unwrap()).collect();
    ups.into_iter().for_each(|child| drop(Ran::after(child).succeeded()));
    assert_eq!(rig.within("box", "cat ~/set-up"), "ran\n");
    let commands: [&[&str]; 5] = [
        &["up", "box"],
        &["down", "box"],
        &["rm", "-f", "box"],
        &["diff", "--in", "box"],
        &["snapshot", "box"],
    ];
    let racers: Vec<_> =
        (0..30).map(|_| rig.command(random.choice(commands).unwrap()).spawn().unwrap()).collect();
    for ran in racers.into_iter().map(Ran::after) {
        assert!(
            ran.code == 0 || ["there is no", "already"].iter().any(|words| ran.stderr.contains(words)),
            "{ran:?}"
        );
    }
    rig.up("box");
    assert_eq!(
        (rig.within("box", "cat ~/set-up"), rig.sh("ls ../data/sessions | wc -l")),
        ("ran\n".into(), "1\n".into())
    );
}

#[test]
fn settings_take_effect_at_the_next_up_and_an_untrusted_edit_takes_none() {
    let rig = Rig::new();
    rig.trust("[sandbox]\nprocesses = 300\nsetup = ['echo one >> ~/log']");
    rig.up("box");
    rig.within("box", "echo work > a");
    write(
        &rig.project.join("steading.toml"),
        "[sandbox]\nprocesses = 500\nsetup = ['echo one >> ~/log', 'echo two >> ~/log']",
    );
    let state = || rig.within("box", "bash -c 'ulimit -u'; cat ~/log a");
    rig.up("box").said(&["has changed since you trusted it"]);
    assert_eq!(state(), "300\none\nwork\n");
    rig.steading(&["trust"]).succeeded();
    rig.up("box").said(&["restarted"]);
    assert_eq!(state(), "500\none\ntwo\nwork\n");
}

#[test]
fn what_its_commands_have_left_does_not_steer_the_next_start() {
    let mut rig = Rig::new();
    write(&rig.home.join("tools/bin/own"), "#!/bin/sh\necho mine");
    rig.sh("chmod +x ~/tools/bin/own; mkdir ../victim");
    rig.up("box");
    rig.within("box", &format!("ln -s {} ~/tools", rig.outside("victim").display()));
    rig.steading(&["down", "box"]).succeeded();
    rig.prepend_path(&rig.home.join("tools/bin"));
    rig.up("box");
    assert_eq!((rig.within("box", "own"), rig.sh("ls ../victim")), ("mine\n".into(), String::new()));
}

#[test]
fn a_snapshot_becomes_an_image_without_secrets_and_another_user_imports_it() {
    let Some(rig) = with_tiny_image(Rig::new()) else { return };
    let web = Web::new(rig, "", "allow = ['GET API/**']");
    web.steading(&["image", "import", "tiny", "../tiny.tar"]).succeeded();
    web.steading(&["up", "box", "--image", "tiny"]).succeeded();
    web.within("box", "echo tool > /bin/tool; echo \"token: $TOKEN\" > /etc/tool.yml; mkdir ~/.ssh; touch ~/.ssh/id ~/.netrc ~/.profile work
                       echo /tmp/evil.so > /etc/ld.so.preload");
    web.steading(&["snapshot", "box", "tooled"]).succeeded();
    web.steading(&["snapshot", "box", "tooled", "--image", "team"])
        .succeeded()
        .said(&["/root/.ssh", "/root/.netrc"]);
    web.sh("$STEADING image export team ../team.tar; ! grep -aq 'steading_[0-9a-f]\\{32\\}\\|BEGIN CERTIFICATE' ../team.tar || exit 1
            ! command -v skopeo || skopeo inspect docker-archive:../team.tar
            STEADING_HOME=../theirs $STEADING image import team ../team.tar");
    let theirs = "STEADING_HOME=../theirs $STEADING exec --image team -- sh -c 'cat /bin/tool; cut -c-9 /etc/tool.yml; ls -A ~; ls work' 2> /dev/null || :";
    assert_eq!(web.sh(theirs), "tool\ntoken: xx\n.profile\n");

    web.steading(&["image", "rm", "tiny"]).succeeded();
    web.steading(&["down", "box"]).succeeded();
    web.sh("cd ../root; echo other > etc/name; tar -c . | $STEADING image import other -");
    web.steading(&["up", "box", "--image", "other"]).succeeded();
    assert_eq!(
        web.within("box", "cat /etc/name; ls ~/.netrc work; [ ! -e /bin/tool ]"),
        "other\n/root/.netrc\nwork\n"
    );
    web.steading(&["snapshot", "box", "tooled", "--restore"]).succeeded();
    assert_eq!(web.within("box", "cat /etc/name /bin/tool; [ ! -e /etc/ld.so.preload ]"), "tiny\ntool\n");
}
