//! Bringing commits back.

use crate::rig::{Rig, assert_holds};

#[test]
fn commits_stay_the_same_commits_and_the_user_s_staged_work_stays_staged() {
    let rig = Rig::new();
    let made = rig.inside("echo 1 > a; git add a; git commit -qm one; echo 2 >> a; git commit -qam two; echo 3 >> a; git log --format='%H %an %s'");
    rig.sh("echo staged >> README; git add README");
    let before = rig.snapshot();
    rig.apply();
    assert_eq!(
        rig.sh("git log --format='%H %an %s'; git status --short; git fsck"),
        format!("{}M  README\n M a\n", made.stdout)
    );
    assert_holds(&made.stdout, &["Tester two"]);
    rig.steading(&["apply", "--undo"]).succeeded();
    assert_eq!(rig.snapshot(), before);
}

#[test]
fn too_many_tags_cost_no_commit_and_too_many_branches_no_file() {
    for (kind, subject) in [("tags", "work\n"), ("heads", "first\n")] {
        let rig = Rig::new();
        let refs = format!("seq 1100 | sed 's,.*,create refs/{kind}/v& HEAD,' | git update-ref --stdin");
        rig.inside(&format!("echo 1 > a; git add a; git commit -qm work; {refs}")).succeeded();
        rig.apply();
        assert_eq!(rig.sh("cat a; git log -1 --format=%s"), format!("1\n{subject}"));
    }
}

#[test]
fn commits_go_on_top_of_those_that_the_user_made_meanwhile() {
    let rig = Rig::new();
    rig.inside("sed -i 's/^2$/agent/' src/numbers; git commit -qam $'one\\n\\nbody' --author 'Other <o@example.test>'; git mv src lib; git commit -qm two");
    rig.sh("sed -i 's/^19$/user/' src/numbers; git commit -qam user");
    rig.apply();
    let after = rig.sh("git log --format='%an:%s:%b' | grep .; git status --short; git show HEAD:lib/numbers | grep [a-z]; git fsck --no-dangling");
    assert_eq!(after, "Tester:two:\nOther:one:body\nTester:user:\nTester:first:\nagent\nuser\n");
}

#[test]
fn an_amended_commit_replaces_the_old_one() {
    let rig = Rig::new();
    rig.inside("echo more >> README; git commit -qa --amend -m reworded");
    rig.apply().said(&["rewrote"]);
    assert_eq!(rig.sh("git log --format=%s; git status --short"), "reworded\n");
}

#[test]
fn work_on_another_branch_or_in_a_stash_is_not_lost() {
    let rig = Rig::new();
    rig.inside("git checkout -qb idea; touch a; git add a; git commit -qm idea; git checkout -q main; echo x >> README; git stash -q");
    rig.apply().said(&["/idea", "/stash"]);
    assert_eq!(
        rig.sh(
            "git log --format=%s; git log -1 --format=%s --branches='steading/*/idea*'; git status --short"
        ),
        "first\nidea\n"
    );
}

#[test]
fn undo_refuses_once_the_branch_has_moved_on() {
    let rig = Rig::new();
    rig.inside("touch a; git add a; git commit -qm agent");
    rig.sh("$STEADING apply; git commit -q --allow-empty -m later");
    let before = rig.snapshot();
    rig.steading(&["apply", "--undo"]).exited(1).said(&["a branch has moved"]);
    assert_eq!(rig.snapshot(), before);
}

#[test]
fn a_commit_that_writes_into_git_s_folder_is_refused() {
    let rig = Rig::new();
    rig.inside(r#"tree=$(printf '100644 blob %s\tconfig\n' $(git rev-parse HEAD:README) | git mktree)
                  tree=$(printf '040000 tree %s\t.git\n' $tree | git mktree); git update-ref HEAD $(git commit-tree -p HEAD -m evil $tree)"#);
    let before = rig.snapshot();
    rig.steading(&["apply"]).exited(1).said(&["git refused"]);
    assert_eq!(rig.snapshot(), before);
}

#[test]
fn wrecked_metadata_costs_no_file() {
    for wreck in ["rm -rf .git", "echo garbage > .git/index", "echo '[' > .git/config; echo x > .git/HEAD"] {
        let rig = Rig::new();
        rig.inside(&format!("echo work > file; {wreck}"));
        rig.apply().printed("  added file\n");
        assert_eq!(rig.sh("git status --short"), "?? file\n");
    }
}

#[test]
fn a_damaged_index_does_not_cost_the_commits() {
    let rig = Rig::new();
    rig.inside("git commit -q --allow-empty -m kept; echo garbage > .git/index");
    assert_holds(&rig.apply().stdout, &["kept"]);
}

#[test]
fn checking_out_an_old_branch_does_not_merge_it() {
    let rig = Rig::new();
    rig.sh("git checkout -qb old; touch a; git add a; git commit -qm unfinished; git checkout -q main");
    rig.inside("git checkout -q old; touch b; git add b; git commit -qm more");
    rig.apply().said(&["your branch stays", "/old"]);
    assert_eq!(
        rig.sh("git log --format=%s; git log -1 --format=%s --branches='steading/*/old*'"),
        "first\nmore\n"
    );
}

#[test]
fn a_filter_s_key_stays_out_and_its_files_are_not_committed_unfiltered() {
    let rig = Rig::new();
    rig.sh("git config filter.seal.clean 'sed s/hunter2/x/'; echo 'sealed filter=seal' > .gitattributes");
    rig.inside(
        "grep -c hunter2 .git/config || true; echo plain > sealed; git add sealed 2>/dev/null || echo refused",
    )
    .printed("0\nrefused\n")
    .said(&["filter \"seal\""]);
}

#[test]
fn an_unfinished_merge_is_pointed_out() {
    let rig = Rig::new();
    rig.sh("git rev-parse HEAD > .git/MERGE_HEAD");
    rig.inside("true").said(&["in the middle of a merge"]);
}
