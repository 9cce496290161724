//! Work on its way into and out of a named sandbox: `sync`, `diff`, `apply`, `cp` and SSH.

use std::process::Stdio;

use crate::named::{COUNTER, ask_port};
use crate::processes::kill;
use crate::rig::{Ran, Rig, assert_holds, free_port, skip, wait_until, write};
use crate::terminal::Terminal;
use crate::web::Web;

fn changed(rig: &Rig) -> String {
    rig.sh("$STEADING diff --in box | grep '^diff' | cut -d' ' -f4 | xargs")
}

fn work_goes_both_ways_again_and_again_and_neither_side_s_is_overwritten(rig: Rig) {
    rig.sh("echo old | tee both gone > folder; git add .; git commit -qm more");
    rig.up("box");
    rig.within("box", "sed -i 1s/.*/agent/ src/numbers; echo agent | tee both > own");
    rig.sh("sed -i 20s/.*/person/ src/numbers; echo person | tee both README > .env; rm gone folder; mkdir folder; ln -s README folder/link; echo true > run; chmod +x run");
    let ran = rig.steading(&["sync"]).exited(1).said(&["conflict", "both", "withheld", ".env"]);
    assert_holds(&ran.stdout, &["merged src/numbers", "deleted gone", "added run"]);
    let seen = rig.within(
        "box",
        "sed -n '1p;20p' src/numbers; cat both README; readlink folder/link; ./run; ls -A | xargs",
    );
    assert_eq!(
        seen,
        "agent\nperson\nagent\nperson\nREADME\n.git .gitignore README both folder own run src\n"
    );
    assert_eq!(changed(&rig), "b/both b/own b/src/numbers\n");

    rig.steading(&["cp", "both", "box:"]).succeeded();
    rig.steading(&["sync", "box"]).succeeded().printed("");
    rig.steading(&["apply", "box"]).printed("  added own\nchanged src/numbers\n");
    assert_eq!(changed(&rig), "\n");
    rig.steading(&["apply", "--undo"]).succeeded();
    assert_eq!(
        (changed(&rig), rig.sh("head -1 src/numbers")),
        ("b/own b/src/numbers\n".into(), "1\n".into())
    );

    rig.sh("git commit -qam mine; git tag v1");
    rig.steading(&["sync", "box"]).succeeded().said(&["moved main, v1"]);
    rig.within("box", "git add own src; git commit -qm theirs");
    rig.apply().succeeded();
    rig.within("box", "echo again >> own; git commit -qam again");
    rig.sh("git commit -q --allow-empty -m later");
    rig.steading(&["sync", "box"]).succeeded().said(&["host/main"]);
    rig.apply().succeeded();
    rig.steading(&["sync", "box"]).succeeded();
    let history = "git log --format=%s | xargs; git rev-parse HEAD; cat own";
    assert_eq!((rig.within("box", history), changed(&rig)), (rig.sh(history), "\n".into()));
    assert_holds(&rig.sh(history), &["again later theirs mine more first"]);
}

fn real_clients_reach_it_over_ssh(rig: Rig) {
    if rig.sh("command -v ssh scp sftp rsync | wc -l") != "4\n" {
        return skip("OpenSSH's clients or rsync are not installed");
    }
    rig.up("box");
    rig.sh("$STEADING ssh-config > ../config; mkdir ~/.ssh; echo broken > ~/.ssh/config; head -c 20M /dev/urandom > ../large");
    let script = r#"ssh='ssh -F ../config'; $ssh box 'cat README; echo wrong >&2; exit 3' 2>&1 | sort; $ssh box exit 3 || echo $?
        $ssh box cat < ../large | cmp - ../large
        scp -q -F ../config -p ../large box:; scp -q -F ../config box:large ../back; cmp ../large ../back
        scp -q -F ../config -r src box:/tmp/copied; scp -q -F ../config -r box:/tmp/copied ../copied; diff -r src ../copied
        printf 'mkdir d\nput README d/a\nrename d/a d/b\nln -s b d/c\nchmod 600 d/b\nrm large\n' | sftp -q -F ../config -b - box > /dev/null
        $ssh box 'stat -c "%a %N" d/*'
        ! $ssh box command -v rsync > /dev/null || { rsync -a -e "$ssh" src/ box:/tmp/synced; $ssh box diff -r src /tmp/synced; }
        GIT_SSH_COMMAND="ssh -F $PWD/../config" git clone -q "box:$PWD" ../cloned; cat ../cloned/README"#;
    assert_eq!(rig.sh(script), "hello\nwrong\n3\n600 'd/b'\n777 'd/c' -> 'b'\nhello\n");

    let (port, ssh) = (free_port(), || {
        let mut ssh = rig.program("ssh");
        ssh.args(["-F", "../config"]);
        ssh
    });
    let tunnel = ssh()
        .args(["-L", &format!("127.0.0.1:{port}:localhost:3000"), "box", COUNTER])
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    assert_eq!([ask_port(port), ask_port(port)], ["1", "2"]);
    kill(tunnel);
    wait_until("its server has ended", || rig.listed("box")["programs"].as_array().unwrap().is_empty());
    Ran::of(ssh().args([
        "-o",
        "ExitOnForwardFailure=yes",
        "-R",
        &format!("9:127.0.0.1:{port}"),
        "box",
        "true",
    ]))
    .exited(255);

    let mut interactive = ssh();
    interactive.arg("box");
    for client in [interactive, rig.command(&["ssh", "box"])] {
        let terminal = Terminal::run(client);
        terminal.press("stty size; echo $TERM$((6*7))\r");
        terminal.wait_for("24 80").wait_for("xterm42").press("exit 5\r");
        terminal.exited(5);
    }
}

on_backends!([bwrap, qemu, firecracker, kubernetes]
    work_goes_both_ways_again_and_again_and_neither_side_s_is_overwritten
    real_clients_reach_it_over_ssh
);

#[test]
fn one_sandbox_s_key_opens_no_other() {
    let rig = Rig::new();
    if rig.sh("command -v ssh || :").is_empty() {
        return skip("ssh is not installed");
    }
    rig.up("one");
    rig.up("two");
    let script = "$STEADING ssh-config one | grep IdentityFile > ../key; $STEADING ssh-config two | grep -v IdentityFile | cat - ../key > ../config
                  ssh -F ../config two true 2>&1 || :";
    assert_holds(&rig.sh(script), &["Permission denied"]);
    rig.steading(&["ssh", "one", "echo", "$((6*7))", "-n"]).printed("42 -n\n");
}

#[test]
fn repositories_are_cloned_through_the_broker_and_applied_one_by_one() {
    let web = Web::with_rule("READ API/git/**");
    web.sh("git checkout -qb dev; echo dev > README; git commit -qam dev; git checkout -q main; for name in api web; do git clone -q --bare . ../site/$name.git; done
            git config --global url.$PWD/../site/.insteadOf API/git/");
    web.trust(&web.spell("[[repositories]]\nurl = 'API/git/api.git'\nbranch = 'dev'\n[[repositories]]\nurl = 'API/git/web.git'\nname = 'site'"));
    web.up("box");
    assert_eq!(
        (web.within("box", "cat api/README site/README"), changed(&web)),
        ("dev\nhello\n".into(), "\n".into())
    );
    assert!(web.audit().iter().any(|entry| entry["secrets"][0] == "api"));

    web.sh("git checkout -q dev; echo new > upstream; git add upstream; git commit -qm upstream; git push -q ../site/api.git dev; git checkout -q main");
    web.steading(&["sync"]).succeeded().said(&["api has 1 new commit"]);
    web.within("box", "for folder in . api site; do echo work > $folder/new; done; cd api; git add new; git commit -qm work; cat upstream");
    assert_eq!(changed(&web), "b/new b/api/new b/site/new\n");
    assert_holds(&web.steading(&["diff", "box", "--repository", "api"]).stdout, &["+++ b/new"]);
    web.steading(&["apply", "box", "--repository", "apo"]).exited(2).said(&["no repository `apo`"]);
    web.steading(&["apply", "box", "--repository", "api/"]).succeeded().said(&["Cloned api"]);
    assert_eq!(
        (web.sh("git -C api log --format=%s | xargs; git -C api status -s"), changed(&web)),
        ("work upstream dev first\n".into(), "b/new b/site/new\n".into())
    );
    web.steading(&["sync"]).succeeded().printed("");
}

#[test]
fn a_repository_inside_the_project_is_applied_by_itself() {
    let rig = Rig::new();
    rig.sh("git clone -q . inner");
    rig.up("box");
    rig.within("box", "echo work | tee a > inner/a");
    rig.steading(&["apply", "box", "--repository", "."]).printed("  added a\n");
    rig.steading(&["apply", "box", "--repository", "inner"]).printed("  added inner/a\n");
}

#[test]
fn it_outlasts_the_project_s_folder() {
    let rig = Rig::new();
    rig.sh("mkdir node_modules; seq 300 | xargs -I{} touch node_modules/{}");
    rig.up("box");
    rig.sh("$STEADING down box; mv ../project ../moved; mkdir ../project; cd ../moved; rmdir ../project; $STEADING up box; mkdir ../project");
    assert_eq!(rig.within("box", "git show HEAD:README; ls node_modules | wc -l"), "hello\n300\n");
}

#[test]
fn cp_places_things_as_cp_does_and_brings_no_git_out() {
    let rig = Rig::new();
    rig.up("box");
    write(&rig.outside("in/deep/file"), "text\n");
    rig.sh("chmod 4755 ../in/deep/file; ln -s deep ../in/link; mkdir ../out
            for pair in '../in box:~' '../in box:renamed' '../in/. box:src' '../in/link/file box:/tmp/other' 'box:~/in ../out' 'box:/tmp/other ../out/' 'box:README ../readme'; do $STEADING cp $pair; done");
    assert_eq!(
        rig.within("box", "cat ~/in/link/file renamed/deep/file src/deep/file /tmp/other"),
        "text\n".repeat(4)
    );
    assert_eq!(
        rig.sh("cat ../readme ../out/other; stat -c %a ../out/in/deep/file; readlink ../out/in/link"),
        "hello\ntext\n755\ndeep\n"
    );
    rig.steading(&["cp", "box:.", "../whole"]).succeeded().said(&[".git was left out"]);
    assert_eq!(rig.sh("ls -A ../whole | xargs"), ".gitignore README renamed src\n");
    for (from, to, code, phrase) in [
        ("box:absent", ".", 1, "absent"),
        ("absent", "box:", 1, "absent"),
        ("README", "box:nowhere/", 1, "no folder"),
        ("README", "box:/usr/file", 1, "Read-only"),
        ("..", "box:", 1, "steading's own folder"),
        ("README", "other", 2, "NAME:PATH"),
    ] {
        rig.steading(&["cp", from, to]).exited(code).said(&[phrase]);
    }
}
