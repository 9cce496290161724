//! What earlier versions have stored opens whole. `scripts/keep-fixture` made each archive.

use testkit::{say, shell};

use crate::rig::{Ran, Rig, assert_holds, executable, skip};

/// Takes a config with a scripted model, and the archive as its input.
const USE: &str = r#"
    mount -t tmpfs fixture /mnt; tar -xzC /mnt; cd /mnt/project
    export HOME=/mnt/home STEADING_HOME=/mnt/data
    sed -i 1d ../data/config.toml; cat "$0" ../data/config.toml > ../config; mv ../config ../data/config.toml
    steading() { "$STEADING" "$@"; }
    trap 'steading down box; steading serve --stop' EXIT
    session() { steading ls --all | grep "$1" | cut -d ' ' -f 1; }

    steading secret ls; steading plugin ls; steading search ada walnuts
    steading resume --session "$(session 'first task')" --secret tracker --model test/coder 'third task'
    steading rewind 2 --session "$(session 'first task')"
    steading apply "$(session 'first task')"; git log --format='commit %s'
    steading diff "$(session 'loop task')" --stat
    steading up box; steading ssh box 'echo "box $(cat kept) $(cat ~/own)"'
    steading snapshot box early --restore; steading up box; steading ssh box 'echo "restored $(cat kept)"'
    echo 'Still?' | steading chat --agent ada
"#;

#[test]
fn the_data_folder_of_each_version_is_still_of_use() {
    let archives: [&[u8]; _] = [include_bytes!("../fixtures/0.1.0.tar.gz")];
    for archive in archives {
        let mut rig = Rig::plain();
        if Ran::of(rig.program("unshare").args(["-rm", "true"])).code != 0 {
            return skip("this user cannot make a mount namespace");
        }
        let answers = vec![shell("cat one two"), say("Three."), shell("cat memories/likes.md"), say("Yes.")];
        let server = rig.model("openai", "", answers);
        let mut command = rig.program("unshare");
        command
            .args(["-rm", "bash", "-ec", USE])
            .arg(rig.data.join("config.toml"))
            .env("STEADING", executable());
        assert_holds(
            &Ran::fed(&mut command, archive).succeeded().stdout,
            &[
                "tracker.example.test",
                "notes",
                "I like walnuts.",
                "commit second",
                "looped",
                "box late own",
                "restored early",
            ],
        );
        let requests = server.requests();
        assert_holds(
            &requests[1].text(),
            &["first task", "The summary.", "second task", "one\\ntwo", "notes__add"],
        );
        assert_holds(&requests[3].text(), &["What do you like?", "walnuts\\n[exit code 0]"]);
    }
}
