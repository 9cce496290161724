//! What goes into the private copy, and what is left on the disk afterwards.

use crate::rig::{Ran, Rig, assert_holds, write};

const MANY: &str = "seq 300 | xargs touch";

#[test]
fn the_copy_keeps_times_modes_links_and_uncommitted_work() {
    let rig = Rig::new();
    rig.sh("echo staged >> README; git add README; echo dirty >> README; echo new > untracked; chmod 750 untracked; ln -s README link
            mkdir empty; head -c 300000 /dev/urandom > large; touch -h -d 2020-01-02 README link src large");
    let listing = "stat -c '%n %a %Y %h' README untracked link large; stat -c '%n %Y' src empty; cksum large; git status --short; git log --oneline";
    rig.inside(listing).printed(&rig.sh(listing));
}

#[test]
fn ignored_folders_are_there_and_no_write_reaches_them() {
    let rig = Rig::new();
    rig.sh(&format!("mkdir -p node_modules/big src/node_modules; echo 1 | tee src/node_modules/f node_modules/f a.log; cd node_modules/big; {MANY}"));
    let before = rig.snapshot();
    rig.inside("cat src/node_modules/f node_modules/f a.log; echo 2 | tee src/node_modules/f node_modules/f > a.log; rm -r node_modules/big")
        .printed("1\n1\n1\n")
        .said(&["not kept", "a.log"]);
    assert_eq!(rig.snapshot(), before);
    rig.steading(&["diff"]).succeeded().printed("");
}

#[test]
fn a_folder_from_the_host_can_be_moved_with_its_dependencies() {
    let rig = Rig::new();
    rig.sh(&format!("mkdir src/node_modules; cd src/node_modules; {MANY}"));
    rig.inside("git mv src lib; ls lib/node_modules | wc -l").printed("300\n");
    rig.apply();
    assert_eq!(rig.sh("ls lib src"), "lib:\nnumbers\n\nsrc:\nnode_modules\n");
}

#[test]
fn untracked_secrets_stay_out_wherever_they_are_and_the_user_is_told() {
    let rig = Rig::new();
    let secrets = [
        ".env",
        "src/.env.local",
        "src/id_ed25519",
        "node_modules/big/.env",
        "src/node_modules/tls.key",
        ".aws/config",
    ];
    secrets.iter().for_each(|path| write(&rig.project.join(path), "hunter2"));
    rig.sh(&format!(
        "echo '_authToken=hunter2' > .npmrc; echo A=1 > .env.example
         git remote add origin https://me:hunter2@git.example.test/repo; git config http.extraHeader 'Authorization: hunter2'
         git config --global github.token hunter2; git config --global url.https://hunter2@git.example.test/.insteadOf x:
         cd node_modules/big; {MANY}; git init -q; git remote add origin https://hunter2@git.example.test/dependency"
    ));
    let ran = rig.inside("grep -r hunter2 . ~ || :; git config --list | grep hunter2 || :; cat .env.example; git remote get-url origin");
    let ran = ran.printed("A=1\nhttps://git.example.test/repo\n").said(&secrets[..5]);
    assert!(
        !ran.said(&[".aws", ".npmrc", "remote.origin.url", "http.extraheader"]).stderr.contains("hunter2")
    );
    rig.steading(&["diff"]).printed("");
    rig.with_flags(&["--include", ".env", "--include", ".aws"])
        .inside("cat .env .aws/config; [ ! -e .npmrc ]")
        .printed("hunter2hunter2");
}

#[test]
fn a_tracked_secret_goes_in_with_a_warning() {
    let rig = Rig::new();
    rig.sh("echo A=1 > .env; git add .env; git commit -qm oops");
    rig.inside("cat .env; git status --short").printed("A=1\n").said(&["warning:", "tracked", ".env"]);
}

#[test]
fn a_symlink_out_of_the_project_brings_nothing_in() {
    let rig = Rig::new();
    rig.sh("mkdir ../private; echo hunter2 > ../private/file; ln -s ../private folder; ln -s $PWD/../private/file file; ln -s ../private node_modules");
    rig.inside("readlink folder; cat folder/file file node_modules/file 2> /dev/null || :")
        .printed("../private\n");
}

#[test]
fn every_kind_of_project_goes_there_and_back() {
    let commit = "git add -A; git commit -qm first";
    let layouts = [
        ("true".to_owned(), ""),
        ("git init -q".to_owned(), "agent\n"),
        (format!("git init -q; echo 1 > a; {commit}; git checkout -q --detach"), "agent\nfirst\n"),
        (format!("git init -q --object-format=sha256; echo 1 > a; {commit}"), "agent\nfirst\n"),
        (format!("git init -q; echo 1 > a; {commit}; git update-index --split-index"), "agent\nfirst\n"),
        (
            format!("git init -q ../main; cd ../main; echo 1 > a; {commit}; git worktree add -q ../project"),
            "agent\nfirst\n",
        ),
        (
            format!(
                "git init -q ../main; cd ../main; echo 1 > a; {commit}; git clone -q --shared . ../project"
            ),
            "agent\nfirst\n",
        ),
        (format!("git init -q --separate-git-dir ../metadata; echo 1 > a; {commit}"), "agent\nfirst\n"),
    ];
    for (set_up, log) in layouts {
        let rig = Rig::plain();
        rig.sh(&set_up);
        rig.inside("echo work > file; if [ -e .git ]; then git add file; git commit -qm agent; fi");
        assert_holds(&rig.steading(&["diff"]).stdout, &["+work"]);
        rig.apply();
        assert_eq!(
            rig.sh("cat file; if [ -e .git ]; then git status --short; git log --format=%s; fi"),
            format!("work\n{log}"),
            "{set_up}"
        );
    }
}

#[test]
fn a_submodule_s_files_and_commits_come_back() {
    let rig = Rig::new();
    rig.sh("git clone -q . ../library; git -c protocol.file.allow=always submodule -q add ../library library; git commit -qm submodule");
    rig.inside(
        "git status --short; (cd library; echo more >> README; git commit -qam inner); git commit -qam outer",
    )
    .printed("");
    rig.apply();
    assert_eq!(
        rig.sh("git status --short; git log -1 --format=%s; git -C library log -1 --format=%s"),
        "outer\ninner\n"
    );
}

#[test]
fn a_subfolder_gets_its_whole_repository() {
    let rig = Rig::new();
    rig.sh("cd src; $STEADING exec -- sh -c 'cat ../README > copy'; $STEADING apply");
    assert_eq!(rig.sh("cat src/copy"), "hello\n");
}

#[test]
fn the_home_folder_is_never_the_project() {
    let rig = Rig::new();
    rig.sh("cd; git init -q; mkdir notes; touch diary notes/today");
    Ran::of(rig.script("true").current_dir(&rig.home)).exited(125).said(&["your home folder", "hint:"]);
    Ran::of(rig.script("ls ~ .").current_dir(rig.home.join("notes")))
        .printed(&format!(".:\ntoday\n\n{}:\nnotes\n", rig.home.display()));
}

#[test]
fn steading_s_folder_stays_out_when_it_lies_in_the_project() {
    let mut rig = Rig::new();
    rig.set("STEADING_HOME", rig.project.join("node_modules/state"));
    rig.sh(&format!("mkdir -p node_modules/state node_modules/big; touch node_modules/state/config.toml; cd node_modules/big; {MANY}"));
    rig.inside("ls node_modules").printed("big\n");
}

#[test]
fn a_tracked_file_in_an_ignored_folder_is_source() {
    let rig = Rig::new();
    rig.sh(&format!("mkdir node_modules; cd node_modules; {MANY}; echo 1 > patched; git add -f patched; git commit -qm patch"));
    rig.inside(
        "echo 2 > node_modules/patched; echo 3 > forced.log; git add -f forced.log; touch node_modules/other",
    );
    assert_eq!(rig.apply().stdout, "  added forced.log\nchanged node_modules/patched\n");
}

#[test]
fn only_unapplied_work_and_output_stay_on_the_disk() {
    let rig = Rig::new();
    rig.sh("head -c 3000000 /dev/urandom > large");
    let kept = || rig.sh("cd $STEADING_HOME/sessions; find . -type f -size +100k | wc -l; ls | wc -l");
    rig.inside("mkdir -p ~/closed/inner; chmod 0 ~/closed/inner ~/closed");
    assert_eq!(kept(), "0\n0\n");

    rig.inside(
        "head -c 2000000 /dev/urandom > new; echo report > /output/report; ln -s /etc/passwd /output/link",
    );
    rig.inside("true");
    rig.apply();
    assert_eq!(kept(), "0\n1\n");
    assert_eq!(rig.sh("ls $STEADING_HOME/sessions/*/output"), "report\n");
    assert_eq!(rig.steading(&["ls", "--json"]).lines().len(), 3);
    let sum = rig.sh("cksum new");
    rig.sh("$STEADING apply --undo; [ ! -e new ]; $STEADING apply");
    assert_eq!(rig.sh("cksum new"), sum);
}

#[test]
fn unapplied_work_is_removed_only_on_request() {
    let rig = Rig::new();
    rig.inside("touch work");
    let id = rig.events()[0]["session"].as_str().unwrap().to_owned();
    rig.steading(&["rm", &id]).exited(4).said(&["unapplied changes", "--force"]);
    assert_holds(&rig.steading(&["diff"]).stdout, &["work"]);
    rig.steading(&["rm", "--force", &id[..5]]).succeeded();
    assert_eq!(rig.sh("ls $STEADING_HOME/sessions"), "");
    assert_holds(&rig.steading(&["log"]).stdout, &["touch work", "discarded"]);
}
