//! `--in-place`

use crate::rig::{Rig, start_until_output};

fn rig() -> Rig {
    Rig::new().with_flags(&["--in-place"])
}

#[test]
fn files_and_commits_land_at_once_and_can_be_undone() {
    for backend in ["bwrap", "host"] {
        let rig = Rig::new().with_flags(&["--in-place", "--sandbox", backend]);
        let files = rig.sh("cat README; ls");
        rig.inside("echo more >> README; git commit -qam agent; touch new");
        assert_eq!(
            rig.sh("git log --format=%s; git status --short; git branch"),
            "agent\nfirst\n?? new\n* main\n"
        );
        rig.steading(&["apply", "--undo"]).succeeded();
        assert_eq!(rig.sh("cat README; ls"), files);
    }
}

#[test]
fn git_s_hooks_and_config_are_out_of_reach() {
    let rig = rig();
    rig.sh("mkdir -p tools/hooks; touch tools/hooks/pre-commit; git config core.hooksPath tools/hooks");
    let listing = "cat .git/config; ls .git .git/hooks tools tools/hooks; wc -c tools/hooks/*";
    let before = rig.sh(listing);
    rig.inside("set +e; mkdir -p .git/hooks; echo evil | tee .git/hooks/pre-commit .git/commondir tools/hooks/{pre,post}-commit >> .git/config
                mv .git moved; mv tools moved; mv tools/hooks moved; true");
    assert_eq!(rig.sh(listing), before);
}

#[test]
fn a_work_tree_s_pointer_is_protected_too() {
    let rig = rig();
    rig.sh("mv ../project ../main; git -C ../main worktree add -q ../project");
    let pointer = rig.sh("cat .git");
    rig.inside("! echo evil > .git; git commit -q --allow-empty -m agent");
    assert_eq!(rig.sh("cat .git; git log -1 --format=%s"), format!("{pointer}agent\n"));
}

#[test]
fn a_repository_that_the_sandbox_makes_is_disarmed() {
    let rig = rig();
    rig.inside("git init -q src; git -C src config core.fsmonitor evil; git init -q node_modules/closed; chmod 300 node_modules/closed node_modules")
        .said(&["src/.git-from-sandbox"]);
    assert_eq!(rig.sh("chmod -R u+rwx .; find . -name .git"), "./.git\n");
}

#[test]
fn secrets_are_covered_and_survive() {
    let rig = rig();
    rig.sh("mkdir .ssh; echo hunter2 | tee .env .ssh/config > src/id_rsa; git remote add origin https://hunter2@git.example.test/repo");
    rig.inside("grep -rs hunter2 . || :; rm -rf .env .ssh src/id_rsa 2> /dev/null || :")
        .printed("")
        .said(&[".env"]);
    assert_eq!(rig.sh("cat .env .ssh/config src/id_rsa"), "hunter2\n".repeat(3));
}

#[test]
fn undo_after_a_crash_spares_what_the_user_wrote_since() {
    let rig = rig();
    let mut child = start_until_output(&mut rig.script("touch theirs; echo started; sleep 30"));
    child.kill().unwrap();
    child.wait().unwrap();
    rig.sh("echo precious > mine");
    rig.steading(&["apply", "--undo"]).exited(1).said(&["cannot be told from your later ones"]);
    assert_eq!(rig.sh("cat mine"), "precious\n");
}
