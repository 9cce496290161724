//! Bringing files back.

use crate::rig::{Rig, assert_holds, skip};

const ALL_KINDS: &str = r#"
    mv src/numbers renamed; echo 21 >> renamed; rmdir src; echo file > src
    chmod +x README; ln -s README link; printf '\0\1\377' > binary; : > empty
    rm was-file; mkdir was-file; echo inner > was-file/inner; rm was-link; echo real > was-link; rm private
    echo odd > $'spa ce "q" \n\xe9'; printf 'a\r\nb' > crlf
"#;

fn rig_for_all_kinds() -> Rig {
    let rig = Rig::new();
    rig.sh("echo 1 > was-file; ln -s README was-link; echo mine > private; chmod 600 private");
    rig
}

#[test]
fn apply_and_the_patch_both_give_what_the_sandbox_had_and_undo_restores_all() {
    let (rig, twin) = (rig_for_all_kinds(), rig_for_all_kinds());
    let files =
        |rig: &Rig| rig.snapshot().lines().filter(|line| line.contains("./")).collect::<Vec<_>>().join("\n");
    let before = rig.snapshot();
    twin.sh(ALL_KINDS);
    rig.inside(ALL_KINDS);

    rig.apply();
    assert_eq!(files(&rig), files(&twin));
    rig.steading(&["apply", "--undo"]).succeeded();
    assert_eq!(rig.snapshot(), before);
    rig.sh("$STEADING diff | git apply");
    assert_eq!(files(&rig), files(&twin));
}

#[test]
fn a_change_that_keeps_the_size_and_time_is_still_seen() {
    let rig = Rig::new();
    rig.inside("cp -p README /tmp/old; echo HELLO > README; touch -r /tmp/old README; touch src/numbers");
    assert_eq!(rig.apply().stdout, "changed README\n");
}

#[test]
fn the_user_s_edits_are_merged_even_across_a_rename_and_survive_an_undo() {
    let rig = Rig::new();
    rig.sh("seq 100 120 > other; sed -i 's/^10$/uncommitted/' src/numbers");
    rig.inside("sed -i 's/^2$/agent/' src/numbers; mv other moved; sed -i 's/^101$/agent/' moved");
    rig.sh("sed -i 's/^19$/user/; s/^119$/user/' src/numbers other; chmod 640 src/numbers");
    assert_holds(&rig.apply().stdout, &["merged src/numbers", "merged moved"]);
    assert_eq!(
        rig.sh("grep -h [a-z] src/numbers moved; stat -c %a src/numbers; [ ! -e other ]"),
        "agent\nuncommitted\nuser\nagent\nuser\n640\n"
    );
    rig.sh("sed -i 's/^15$/later/' src/numbers; $STEADING apply --undo");
    assert_eq!(rig.sh("grep -h [a-z] src/numbers other"), "uncommitted\nlater\nuser\nuser\n");
}

#[test]
fn a_conflict_changes_nothing_and_keeps_the_work() {
    let conflicts = [
        ("echo agent > README", "echo user > README", "README: both sides changed the same lines"),
        ("rm README", "echo user >> README", "README: you changed it"),
        ("echo agent >> README", "rm README", "README: you removed"),
        ("echo agent > new", "echo user > new", "new: both sides created it"),
        ("printf 'a\\0' > README", "printf 'u\\0' > README", "binary"),
        ("rm -r src; touch src", "touch src/mine.log", "src: a folder with other files"),
        ("mkdir new; touch new/file", "touch new", "new/file: a file or a symlink"),
    ];
    for (agent, user, reason) in conflicts {
        let rig = Rig::new();
        rig.inside(&format!("touch a; git add a; git commit -qm agent; {agent}; touch z"));
        rig.sh(user);
        let before = rig.snapshot();
        rig.steading(&["apply"]).exited(1).said(&[reason, "hint:"]);
        assert_eq!(rig.snapshot(), before, "{agent}");
        rig.sh("git checkout -q .; git clean -qfx");
        assert_holds(&rig.apply().stdout, &["added z"]);
    }
}

#[test]
fn nothing_is_written_through_a_symlink() {
    let rig = Rig::new();
    rig.sh("mkdir ../outside; ln -s ../outside out; ln -s ../outside/dangling dangling");
    rig.inside("rm out dangling; mkdir out; echo x > out/file; echo x > dangling; ln -s /etc/passwd leak");
    rig.apply().said(&["leak", "leads out of the project"]);
    assert_eq!(rig.sh("ls ../outside; cat out/file dangling; readlink leak"), "x\nx\n/etc/passwd\n");

    rig.inside("echo x > src/new");
    rig.sh("mv src ../outside/src; ln -s ../outside/src src");
    rig.steading(&["apply"]).exited(1).said(&["src/new", "symlink"]);
    assert_eq!(rig.sh("ls ../outside/src"), "numbers\n");
}

#[test]
fn withheld_and_ignored_paths_are_never_overwritten_or_deleted() {
    let rig = Rig::new();
    rig.sh("mkdir node_modules; echo mine | tee .env src/.env a.log > node_modules/f");
    rig.inside(": > .gitignore; rm -r src; echo agent | tee .env a.log b.log new > node_modules/f; git add -Af; git commit -qm all");
    rig.sh("echo mine > b.log");
    rig.apply().said(&[".env stays as it is", "a.log stays", "b.log stays"]);
    let after =
        rig.sh("cat .env src/.env a.log b.log node_modules/f new; git ls-files; git log -1 --format=%s");
    assert_eq!(after, format!("{}agent\n.gitignore\nREADME\nnew\nall\n", "mine\n".repeat(5)));
}

#[test]
fn nothing_that_the_agent_put_into_git_runs_on_the_host() {
    let rig = Rig::new();
    let mark = rig.outside("ran");
    rig.sh("git config core.hooksPath hooks; git config filter.own.clean ./filter.sh; git config diff.own.textconv ./filter.sh");
    rig.inside(&format!(
        r#"printf '#!/bin/sh\ntouch {} 2>/dev/null; cat\n' > filter.sh; chmod +x filter.sh; mkdir hooks .git/hooks
           for hook in reference-transaction post-index-change; do cp filter.sh hooks/$hook; cp filter.sh .git/hooks/$hook; done
           git add -A; git commit -qm hooks < /dev/null
           git config core.fsmonitor ./filter.sh; git config filter.evil.clean ./filter.sh; git config core.pager ./filter.sh
           printf '* filter=own diff=own\nREADME filter=evil\n' > .gitattributes; echo x >> README"#,
        mark.display()
    ));
    let config = rig.sh("cat .git/config; ls .git/hooks");
    rig.sh("touch -d tomorrow src/numbers; git update-index --refresh; $STEADING diff; $STEADING apply; $STEADING apply --undo; $STEADING apply");
    assert!(!mark.exists());
    assert_eq!(rig.sh("cat .git/config; ls .git/hooks"), config);
}

#[test]
fn changes_that_run_on_the_host_later_are_pointed_out() {
    let rig = Rig::new();
    rig.sh(r#"echo '{"scripts": {"test": "a"}}' | tee package.json > src/package.json"#);
    rig.inside(r#"mkdir -p .github/workflows .vscode; touch .github/workflows/ci.yml .vscode/tasks.json .envrc plain.txt
                  sed -i 's/test/postinstall/' package.json; sed -i 's/^{/{"a": 1, /' src/package.json
                  touch .gitlab-ci.yml; git add .gitlab-ci.yml; git commit -qm hidden; rm .gitlab-ci.yml"#);
    let flagged = [".github/workflows/ci.yml", ".vscode/tasks.json", ".envrc", "review package.json"];
    rig.steading(&["diff"]).said(&flagged);
    let ran = rig.apply().said(&flagged).said(&[".gitlab-ci.yml"]);
    assert!(!ran.stderr.contains("plain.txt") && !ran.stderr.contains("src/package.json"), "{}", ran.stderr);
}

#[test]
fn a_failure_halfway_is_taken_back() {
    if rustix::process::getuid().is_root() {
        return skip("root can write to a read-only folder");
    }
    let rig = Rig::new();
    rig.inside("echo agent | tee README a > src/z; git add .; git commit -qm agent");
    rig.sh("chmod 555 src");
    let before = rig.snapshot();
    rig.steading(&["apply"]).exited(1).said(&["src/z", "Permission denied"]);
    assert_eq!(rig.snapshot(), before);
}

#[test]
fn an_apply_that_was_killed_halfway_is_finished_by_the_next() {
    let mut rig = Rig::new();
    rig.inside("echo agent > README; git commit -qam agent");
    let (before, path, git) = (rig.snapshot(), rig.sh("printf %s $PATH"), rig.sh("command -v git"));
    rig.fake_program(
        "git",
        &format!("case \"$*\" in *update-index*) kill -KILL $PPID; exit;; esac; exec {} \"$@\"", git.trim()),
    );
    rig.steading(&["apply"]).exited(-1);
    rig.set("PATH", path);
    rig.apply();
    assert_eq!(rig.sh("git status --short; git log --format=%s"), "agent\nfirst\n");
    rig.steading(&["apply", "--undo"]).succeeded();
    assert_eq!(rig.snapshot(), before);
}

#[test]
fn the_latest_session_with_unapplied_changes_is_the_default() {
    let rig = Rig::new();
    for script in ["touch older", "touch newer", "true"] {
        rig.inside(script);
    }
    rig.apply().printed("  added newer\n");
    rig.apply().printed("  added older\n");
    rig.apply().printed("").said(&["no unapplied changes"]);
    rig.steading(&["apply", "--undo"]).printed("deleted older\n");
}
