//! What a bubblewrap sandbox keeps out, and in.

use testkit::{say, shell};

use crate::rig::{KEY, Ran, Rig, assert_holds, skip, write};

#[test]
fn there_is_no_network_but_its_own_loopback() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let script = format!(
        "if echo > /dev/tcp/127.0.0.1/{port}; then echo reached; fi; grep -c . /proc/net/route || :; grep -o lo: /proc/net/dev"
    );
    let ran = Rig::new().inside(&script);
    assert!(matches!(ran.stdout.as_str(), "0\nlo:\n" | "1\nlo:\n"), "{ran:?}");
}

#[test]
fn the_host_s_files_are_absent_and_the_home_is_private() {
    let rig = Rig::new();
    let private = [
        rig.home.join(".ssh/id_rsa"),
        rig.home.join("notes"),
        rig.outside("sibling/file"),
        rig.data.join("config.toml"),
    ];
    private.iter().for_each(|path| write(path, ""));
    let paths = private.map(|path| path.display().to_string()).join(" ");
    let script = format!(
        "for path in {paths} /etc/shadow /etc/machine-id /var /sys; do [ ! -e $path ] || echo $path; done; echo $HOME $PWD; touch ~/new /tmp/new"
    );
    rig.inside(&script).printed(&format!("{} {}\n", rig.home.display(), rig.project.display()));
    assert!(!rig.home.join("new").exists());
}

#[test]
fn nothing_of_the_system_is_writable_even_for_root() {
    let paths = "/ /usr /usr/bin /etc /etc/passwd /dev /run/steading/* /run/steading/objects/* /proc/sys/kernel/core_pattern /proc/sys/vm/swappiness";
    let rig = Rig::new();
    rig.inside(&format!("for path in {paths}; do [ ! -w $path ] || echo $path; done")).printed("");
    // Its present mode, so that even a success would change nothing.
    Ran::of(&mut rig.script("chmod $(stat -c %a /dev/null) /dev/null")).exited(1);
}

#[test]
fn commands_have_no_privileges_and_cannot_make_namespaces() {
    let rig = Rig::new();
    let status = rig.inside("cat /proc/self/status").stdout;
    assert_holds(
        &status,
        &["NoNewPrivs:\t1", "Seccomp:\t2", "CapEff:\t0000000000000000", "CapBnd:\t0000000000000000"],
    );
    Ran::of(&mut rig.script("unshare --user true")).exited(1).said(&["not permitted"]);
}

#[test]
fn commands_can_neither_signal_nor_inspect_the_guest() {
    let mut rig = Rig::new();
    let attack = "for signal in KILL STOP TERM INT HUP; do kill -$signal 1 $(ls /proc/1/task); done; kill -KILL -1
                  for part in fd/3 environ mem; do (exec 9< /proc/1/$part) && echo OPENED; done 2>/dev/null; true";
    let _server = rig.model("openai", "", vec![shell(attack), shell("echo alive"), say("Done.")]);
    rig.steading(&["run", "task"]).succeeded();
    let results = rig.results();
    assert!(!results[0].contains("OPENED") && results[1].starts_with("alive"), "{results:?}");
}

#[test]
fn the_key_is_nowhere_in_the_sandbox_or_on_the_disk() {
    let mut rig = Rig::new();
    let search = "env; cat /proc/*/environ /proc/*/cmdline; grep -rs sk-test ~ /tmp /etc /output .";
    let server = rig.model("openai", "", vec![shell(search), say(&format!("The key is {KEY}"))]);
    rig.steading(&["run", "task"]).succeeded().printed("The key is REDACTEDREDACTEDREDACTED\n");
    assert!(!server.requests()[1].text().contains(KEY));
    assert_eq!(rig.sh("grep -rl $TEST_KEY $STEADING_HOME || :"), "");
}

#[test]
fn processes_are_limited() {
    let rig = Rig::new();
    rig.config("[sandbox]\nprocesses = 30");
    // An ordinary user's fork fails. Root's succeeds, and is then killed.
    let ran = Ran::of(&mut rig.command(&[
        "exec",
        "perl",
        "-e",
        "for (1..200) { defined($p = fork) or die 'limit of 30'; $p or last } sleep 20",
    ]));
    assert_ne!(ran.said(&["limit of 30"]).code, 0);
}

#[test]
fn memory_is_limited_for_one_process_and_for_all_together() {
    let rig = Rig::new();
    rig.config("[sandbox]\nmemory = '100 MiB'");
    Ran::of(&mut rig.script("dd if=/dev/zero of=/dev/null bs=200M count=1"))
        .exited(1)
        .said(&["memory exhausted"]);
    let together = "for n in 1 2 3; do dd if=/dev/zero bs=60M count=1 of=>(sleep 20) & done; wait -n";
    Ran::of(&mut rig.script(together)).exited(137).said(&["limit of 100 MiB of memory"]);
}

#[test]
fn a_named_mount_is_read_only_unless_said_otherwise() {
    let rig = Rig::new().with_flags(&["--mount", "../rows", "--mount", "../results:/results:rw"]);
    rig.sh("echo 1 > ../rows; mkdir ../results");
    rig.inside("cat ../rows > /results/new; [ ! -w ../rows ]");
    assert_eq!(rig.sh("cat ../results/new"), "1\n");
}

#[test]
fn no_mount_reveals_steading_s_own_folder_or_rewrites_the_user_s_settings() {
    let rig = Rig::new().with_flags(&["--mount", "..:/all", "--mount", "~:rw"]);
    rig.config("");
    write(&rig.home.join(".npmrc"), "registry=https://npm.example.test/\n_authToken=mine\n");
    rig.inside("ls /all/home/.npmrc > /dev/null; ls -A /all/data").printed("");
    assert_holds(&rig.sh("cat ~/.npmrc"), &["_authToken=mine"]);
}

#[test]
fn the_host_back_end_says_that_it_isolates_nothing() {
    Rig::new().steading(&["exec", "--sandbox", "host", "true"]).succeeded().said(&["no isolation"]);
}

#[test]
fn a_bubblewrap_without_overlay_options_is_enough() {
    let mut rig = Rig::new();
    let real = rig.sh("command -v bwrap");
    rig.fake_program(
        "bwrap",
        &format!(
            "case \"$*\" in *--overlay* | *--tmp-overlay* | *bind-fd*) exit 1;; esac; exec {} \"$@\"",
            real.trim()
        ),
    );
    rig.sh("mkdir node_modules; cd node_modules; seq 300 | xargs touch");
    let ran = rig.inside("stat -f -c %T node_modules");
    if ran.stderr.contains("copy-on-write mounts are not available") {
        return skip("this machine refuses overlays");
    }
    ran.printed("overlayfs\n");
}
