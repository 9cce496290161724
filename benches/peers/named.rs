//! Named sandboxes on bubblewrap, beside the tools that one would use on any remote machine.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::commands::median_of;
use crate::memory;
use crate::scene::{STEADING, Scene, time};
use crate::table;

const IDLE_SANDBOXES: usize = 100;
const IDLING: Duration = Duration::from_secs(10);

pub fn compare(scene: &Scene) -> Result<()> {
    table::heading("Named sandboxes");
    let compared =
        commands(scene).and_then(|()| idle(scene)).and_then(|()| copies(scene)).and_then(|()| syncs(scene));
    shell(scene, &scene.small, r#"ls "$STEADING_HOME/sandboxes" | xargs -r "$0" rm --force"#)?;
    compared
}

/// Steading is `$0`.
fn shell(scene: &Scene, folder: &Path, script: &str) -> Result<f64> {
    time(
        scene
            .command("sh", folder)
            .envs(std::env::home_dir().map(|home| ("HOME", home)))
            .args(["-ec", script, STEADING]),
    )
}

fn commands(scene: &Scene) -> Result<()> {
    let run = |program, words: &str| {
        median_of(200, || time(scene.command(program, &scene.small).args(words.split(' '))))
    };
    shell(scene, &scene.small, "$0 up box")?;
    let (ours, theirs) =
        (run(STEADING, "exec --in box -- true")?, run("bwrap", "--unshare-all --ro-bind / / true")?);
    table::compare("`exec --in NAME -- true`, ms", ours, "A bare `bwrap … true`", theirs, 2.0);
    Ok(())
}

fn idle(scene: &Scene) -> Result<()> {
    shell(
        scene,
        &scene.small,
        &format!("for n in $(seq {IDLE_SANDBOXES}); do $0 up idle$n; $0 exec --in idle$n true; done"),
    )?;
    let is_supervisor = |pid: &u32| {
        let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let words = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let has = |bytes: &[u8], part: &[u8]| memchr::memmem::find(bytes, part).is_some();
        has(&words, b"\0supervise\0")
            && has(&environment, scene.path("steading").as_os_str().as_encoded_bytes())
    };
    let supervisors: Vec<_> = memory::processes().filter(is_supervisor).collect();
    let busy = || supervisors.iter().map(|pid| memory::milliseconds_of_tree(*pid)).sum::<f64>();
    std::thread::sleep(Duration::from_secs(1));
    let before = busy();
    std::thread::sleep(IDLING);
    table::alone("Processor time of 100 idle ones in ten seconds, ms", busy() - before);
    let private =
        supervisors.iter().map(|pid| memory::private_of_tree(*pid)).reduce(f64::max).context("none runs")?;
    table::compare("Private memory of the largest of them, MiB", private, "The limit", 10.0, 1.0);
    table::alone("`ls` of them, ms", median_of(5, || time(scene.command(STEADING, &scene.small).arg("ls")))?);
    Ok(())
}

fn copies(scene: &Scene) -> Result<()> {
    let (folder, port) =
        (scene.path("ssh"), std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
    let here = folder.display();
    scene.write(
        "ssh/server",
        &format!("ListenAddress 127.0.0.1:{port}\nHostKey {here}/host\nAuthorizedKeysFile {here}/key.pub\nStrictModes no\nPidFile none\nSubsystem sftp internal-sftp\n"),
    )?;
    scene.write(
        "ssh/client",
        &format!("Host local\nHostName 127.0.0.1\nPort {port}\nIdentityFile {here}/key\nUserKnownHostsFile /dev/null\nStrictHostKeyChecking no\n"),
    )?;
    let prepare = "for key in host key; do ssh-keygen -q -t ed25519 -N '' -f $key; done; head -c 1G /dev/urandom > large; $0 ssh-config box >> client";
    shell(scene, &folder, prepare)?;
    let mut sshd = scene.command("/usr/sbin/sshd", &folder).args(["-D", "-f", "server"]).spawn()?;
    let copy = |script: &str| {
        median_of(3, || {
            shell(scene, &folder, "rm -f copy; $0 exec --in box -- rm -f /tmp/large; sync")
                .and_then(|_| shell(scene, &folder, script))
        })
    };
    let times = [
        &format!("scp -F client large local:{here}/copy"),
        "$0 cp large box:/tmp/",
        "scp -F client large box:/tmp/",
    ]
    .map(copy);
    sshd.kill().and_then(|()| sshd.wait())?;
    let [theirs, ours, over_ssh] = times;
    table::compare("`cp` of 1 GB, ms", ours?, "scp to a local sshd", theirs?, 1.0);
    table::alone("scp of 1 GB into a sandbox, ms", over_ssh?);
    Ok(())
}

fn syncs(scene: &Scene) -> Result<()> {
    let folder = scene.repository("wide", 50_000, 0)?;
    table::alone("The first `up` with 50,000 files, ms", shell(scene, &folder, "$0 up wide")?);
    shell(scene, &folder, "rsync -a . ../mirror; sync")?;
    let after_a_change = |script| {
        median_of(7, || {
            shell(scene, &folder, "date +%N >> src/p7/m70/f700.js")
                .and_then(|_| shell(scene, &folder, script))
        })
    };
    let (ours, theirs) = (after_a_change("$0 sync wide")?, after_a_change("rsync -a --delete . ../mirror")?);
    table::compare("`sync` of one change in them, ms", ours, "rsync", theirs, 1.0);
    table::alone("`diff` there, ms", median_of(5, || shell(scene, &folder, "$0 diff wide"))?);
    table::alone("`snapshot` there, ms", shell(scene, &folder, "$0 snapshot wide")?);
    Ok(())
}
