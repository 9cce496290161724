//! Bad input and bad luck: a clear error, the right exit code, and no work lost.

use rustix::process::{Pid, Signal};
use testkit::{refuse, shell};

use crate::processes::{kill, marked_seconds, read, sleeper};
use crate::rig::{APIS, KEY, Ran, Rig, assert_holds, executable, skip, start_until_output, wait_until};

#[test]
fn wrong_set_up_exits_2_with_a_hint() {
    let provider = "model = 'own/m'\n[providers.own]\napi = 'openai'";
    let cases = [
        (String::new(), "ANTHROPIC_API_KEY"),
        ("\n\nmodle = 'a/b'".into(), "line 3: unknown key `modle`\n  hint: did you mean `model`?"),
        ("model = ".into(), "line 1"),
        ("model = 'gpt-5'".into(), "PROVIDER/MODEL"),
        ("model = 'antropic/claude'".into(), "did you mean `anthropic`?"),
        ("model = 'openai/gpt-5'".into(), "set OPENAI_API_KEY"),
        (provider.into(), "has no `base_url`"),
        (format!("{provider}\nbase_url = 'localhost:8080'"), "http://"),
        (
            format!("{provider}\nbase_url = 'http://127.0.0.1/v1'\napi_key = {{ env = 'UNSET_KEY' }}"),
            "UNSET_KEY is not set",
        ),
    ];
    let rig = Rig::plain();
    for (config, phrase) in cases {
        rig.config(&config);
        rig.steading(&["run", "task"]).exited(2).said(&["error:", phrase, "hint:"]);
    }
    rig.steading(&["run", "--max-cost", "lots", "task"]).exited(2);
    rig.steading(&["log", "nope"]).exited(2).said(&["no session `nope`"]);
    rig.steading(&["exec", "--mount", "/no/such/folder", "true"]).exited(125).said(&["/no/such/folder"]);
    rig.steading(&["--json", "exec", "--mount", "/no/such/folder", "true"]).exited(125);
}

#[test]
fn a_huge_recording_or_config_is_refused() {
    let rig = Rig::plain();
    rig.sh("truncate -s 1G ../huge");
    rig.steading(&["run", "--model", "replay/../huge", "task"]).exited(2).said(&["larger than 256 MiB"]);
    rig.config(&" ".repeat(5 << 20));
    rig.steading(&["run", "task"]).exited(2).said(&["config.toml is larger than 4 MiB"]);
}

#[test]
fn a_rejected_key_is_not_retried_or_repeated_and_the_work_is_kept() {
    for api in APIS {
        let mut rig = Rig::new();
        let server = rig.model(
            api,
            "",
            vec![shell("touch a"), refuse(401, &format!("{} bad key {KEY}", "x".repeat(565)))],
        );
        let ran = rig
            .steading(&["run", "task"])
            .exited(1)
            .said(&["rejected the key", "hint: check the key in the variable TEST_KEY"]);
        assert!(!(ran.stderr + &rig.steading(&["log", "--json"]).stdout).contains(&KEY[..7]));
        assert_eq!(server.requests().len(), 2);
        rig.apply().printed("  added a\n");
    }
}

#[test]
fn an_unreachable_or_wrong_server_is_named() {
    let mut rig = Rig::plain();
    for (answer, phrase) in [
        (refuse(404, "no such model"), "was not found"),
        (testkit::Answer::Status(200, Vec::new(), "{}".into()), "not with a stream"),
    ] {
        let _server = rig.model("openai", "", vec![answer]);
        rig.steading(&["run", "task"]).exited(1).said(&[phrase, "base_url"]);
    }
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    rig.config(&format!("model = 'ollama/m'\nproviders.ollama.base_url = 'http://{closed}/v1'"));
    rig.steading(&["run", "task"]).exited(1).said(&[
        &format!("could not reach ollama at http://{closed}/v1"),
        "refused",
        "hint:",
    ]);
}

#[test]
fn where_apparmor_restricts_namespaces_that_is_the_remedy() {
    let mut rig = Rig::new();
    rig.fake_program(
        "bwrap",
        "echo 'bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted' >&2; exit 1",
    );
    let script = "mount -t tmpfs none /proc/sys/kernel; echo 1 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns
                  $STEADING exec true 2>&1 || :";
    let said = rig.sh(&format!("unshare -rm bash -ec '{script}'"));
    assert_holds(&said, &["hint: AppArmor restricts user namespaces on this system"]);
}

#[test]
fn a_kill_while_bubblewrap_starts_for_a_recovery_leaves_no_process() {
    let mut rig = Rig::new();
    let child = start_until_output(&mut rig.script("echo work > file; echo ready; sleep 600"));
    kill(child);
    let (real, marker) = (rig.sh("command -v bwrap"), rig.outside("starting"));
    let late = "while kill -0 $PPID; do sleep 0.01; done 2> /dev/null";
    rig.fake_program(
        "bwrap",
        &format!("echo /proc/$$ > {}; {late}; exec {} \"$@\"", marker.display(), real.trim()),
    );
    let child = rig.command(&["diff"]).spawn().unwrap();
    let process = || std::fs::read_to_string(&marker).ok().filter(|line| line.ends_with('\n'));
    wait_until("bubblewrap is about to start", || process().is_some());
    kill(child);
    wait_until("it has ended", || read(process().unwrap().trim().as_ref(), "cmdline").is_empty());
    wait_until("it has left no child", || rig.confined_processes().is_empty());
}

#[test]
fn a_sandbox_that_cannot_start_is_an_error_with_its_remedy_and_never_a_weaker_one() {
    let mut rig = Rig::new();
    rig.fake_program("bwrap", "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1");
    rig.steading(&["exec", "touch", "ran"]).exited(125).said(&[
        "could not start the bubblewrap sandbox",
        "uid map",
        "AppArmor",
    ]);
    assert_holds(&rig.steading(&["doctor"]).exited(1).stdout, &["fail sandbox", "hint:"]);
    rig.steading(&["doctor", "--fix", "--sandbox", "bwrap"]).exited(1).said(&["userns,", "apparmor_parser"]);

    rig.set("PATH", "/nonexistent");
    rig.steading(&["exec", "/bin/true"]).exited(125).said(&["bubblewrap is not installed", "hint: install"]);
    assert_eq!(std::fs::read_dir(rig.data.join("sessions")).unwrap().count(), 0);
}

#[test]
fn doctor_starts_a_real_sandbox() {
    let rig = Rig::plain();
    assert_holds(&rig.steading(&["doctor"]).succeeded().stdout, &["ok   sandbox  bubblewrap", "warn model"]);
    rig.config("nonsense = 1");
    assert_eq!(rig.steading(&["doctor", "--json"]).exited(1).lines()[0]["status"], "fail");
}

#[test]
fn a_dead_guest_is_reported_and_its_work_recovered() {
    let (mut rig, seconds) = (Rig::new(), marked_seconds());
    let _server = rig.model("openai", "", vec![shell(&format!("touch a; exec sleep {seconds}"))]);
    let child = rig.command(&["run", "task"]).spawn().unwrap();
    wait_until("the command runs", || sleeper(&seconds).is_some());
    let status = std::fs::read_to_string(sleeper(&seconds).unwrap().join("status")).unwrap();
    let guest = status.lines().find_map(|line| line.strip_prefix("PPid:\t")).unwrap().parse().unwrap();
    rustix::process::kill_process(Pid::from_raw(guest).unwrap(), Signal::KILL).unwrap();
    Ran::after(child).exited(1).said(&["the sandbox died", "hint:"]);
    rig.apply().printed("  added a\n");
}

/// Runs a script with a file system of its own, of 4 MB, at `folder`.
fn on_small_disk(rig: &Rig, folder: &str, script: &str) -> Option<Ran> {
    if Ran::of(rig.program("unshare").args(["-rm", "true"])).code != 0 {
        skip("this user cannot make a mount namespace");
        return None;
    }
    let script = format!("mkdir -p {folder}; mount -t tmpfs -o size=4m small {folder}; {script}");
    Some(Ran::of(rig.program("unshare").args(["-rm", "bash", "-ec", &script]).env("STEADING", executable())))
}

#[test]
fn a_disk_too_full_for_the_copy_is_named() {
    let rig = Rig::new();
    rig.sh("head -c 5000000 /dev/urandom > large");
    let Some(ran) =
        on_small_disk(&rig, "$STEADING_HOME", "$STEADING exec true || echo $?; ls $STEADING_HOME/sessions")
    else {
        return;
    };
    ran.printed("125\n").said(&["No space left", "hint: free some disk space"]);
}

#[test]
fn work_that_fills_the_disk_is_saved_once_there_is_room() {
    let script = "head -c 3000000 /dev/zero > $STEADING_HOME/other
                  $STEADING exec -- sh -c 'echo work > a; cat /dev/zero > /output/filler; true' || echo $?
                  rm $STEADING_HOME/other; $STEADING apply";
    let Some(ran) = on_small_disk(&Rig::new(), "$STEADING_HOME", script) else { return };
    ran.printed("125\n  added a\n").said(&["could not save", "free some disk space"]);
}

#[test]
fn a_disk_too_full_for_apply_changes_nothing() {
    let script =
        "cd ../small; echo old > a; $STEADING exec -- sh -c 'echo new > a; head -c 5000000 /dev/urandom > b'
                  $STEADING apply || echo $?; ls -A; cat a";
    let Some(ran) = on_small_disk(&Rig::plain(), "../small", script) else { return };
    ran.printed("1\na\nold\n").said(&["No space left"]);
}

#[test]
fn where_overlays_cannot_be_mounted_ignored_folders_are_copied() {
    let rig = Rig::new();
    rig.sh("mkdir -p node_modules/mounted ~/.cache/{pip,uv}; cd node_modules; seq 300 | xargs touch");
    // The kernel refuses an overlay above a mount that came from another namespace.
    let script =
        "$STEADING exec -- sh -c 'rm node_modules/1; ls node_modules | wc -l'; ls node_modules | wc -l";
    let Some(ran) = on_small_disk(&rig, "node_modules/mounted", script) else { return };
    ran.printed("300\n301\n").said(&["Ignored folders are copied"]);
    let script = "$STEADING exec -- stat -f -c %T ~/.cache/pip node_modules";
    on_small_disk(&rig, "~/mounted", script).unwrap().printed("overlayfs\noverlayfs\n");
}
