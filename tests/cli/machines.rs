//! What is particular to virtual machines.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use rustix::process::Signal;

use crate::images::{real_registry, with_tiny_image};
use crate::processes::{kill, pid, signal};
use crate::rig::{Ran, Rig, assert_holds, start_until_output, wait_until, write};
use crate::terminal::Terminal;
use crate::web::Web;

fn find_vmm(rig: &Rig) -> Option<PathBuf> {
    let is_vmm = |process: &PathBuf| {
        std::fs::read_to_string(process.join("comm"))
            .is_ok_and(|name| name.starts_with("qemu") || name.starts_with("firecracker"))
    };
    rig.confined_processes().into_iter().find(is_vmm)
}

/// The rig with images of its own, of which `tiny` is the one that it uses.
fn with_own_images(rig: Rig, changes: &str) -> Rig {
    let mut rig = with_tiny_image(rig).unwrap();
    rig.sh(&format!("rm ../data/images; cd ../root; {changes}; $STEADING image import tiny ../tiny.tar"));
    rig.flags[3] = "tiny".into();
    rig
}

#[track_caller]
fn assert_nothing_is_left(rig: &Rig) {
    assert_eq!((rig.confined_processes(), rig.sh("ls ../data/sessions")), (vec![], String::new()));
}

fn neither_the_vm_nor_its_vmm_has_a_host_file_a_secret_or_a_network(rig: Rig) {
    let web = Web::new(rig, "", "allow = ['GET API/**']");
    web.sh("echo private > ~/diary; echo KEY=private > .env");
    let script = format!(
        "get -o /dev/null API/leak/identity; [ ! -e {} -a ! -e .env ]; ! grep -E '9p|virtiofs' /proc/mounts || exit 1
         ! ls -L /proc/1/fd/0 || exit 1; kill -KILL 1; [ $(ls /sys/class/net) = lo ]; echo ready; read -r _ || :",
        web.home.display()
    );
    let mut child = start_until_output(web.script(&script).stdin(Stdio::piped()));

    let search = r#"cd $0; readlink fd/0; tail -n +3 net/dev | cut -d: -f1 | xargs; grep -E 'NoNewPrivs|CapEff' status | xargs
        ls -d root$HOME root$1 root/etc/passwd root/proc 2> /dev/null; touch root/new root/vm/image root/vm/modules 2>&1 | grep -c Read-only
        for kind in user mnt pid net ipc uts cgroup; do [ ! ns/$kind -ef /proc/self/ns/$kind ] || echo shares $kind; done; cd /
        perl -e 'open $maps, "<$ARGV[0]/maps" and open $memory, "<$ARGV[0]/mem" and open $present, "<$ARGV[0]/pagemap" or die;
            for (<$maps>) { /^(\w+)-(\w+) rw/ or next;
                for ($at = hex $1, $end = hex $2; $at < $end; $at += 1 << 20) {
                    sysseek $present, $at / 512, 0; sysread $present, $pages, 2048; grep { $_ >> 63 } unpack "Q*", $pages or next;
                    sysseek $memory, $at, 0; sysread $memory, $bytes, 1 << 20;
                    $found{placeholder} = 1 if $bytes =~ /steading_[0-9a-f]{32}/; $found{secret} = 1 if index($bytes, $ENV{API_TOKEN}) >= 0 } }
            print join " ", keys %found' $0"#;
    let found =
        Ran::of(web.program("bash").args(["-c", search]).arg(find_vmm(&web).unwrap()).arg(&web.project))
            .succeeded();
    found.printed("/dev/null\nlo\nCapEff: 0000000000000000 NoNewPrivs: 1\n3\nplaceholder");
    drop(child.stdin.take());
    Ran::after(child).succeeded();
    assert_eq!(web.had_secret("authorization"), [true]);
    assert_nothing_is_left(&web);
}

fn the_project_arrives_whole_and_the_user_hears_what_needs_installing_again(rig: Rig) {
    rig.sh(r"printf '.venv/\ntarget/\n' >> .gitignore; mkdir -p .venv target node_modules/addon empty ../shown; touch .venv/pyvenv.cfg target/.rustc_info.json
             cd node_modules; seq 300 | xargs touch; touch addon/fast.node; echo KEY=private > .env; cd ..; echo data > ../shown/file
             ln -s src/numbers link; seq 99999 > src/large; touch src/void; touch -d 2002-03-04 src; chmod 4751 README; touch -d '2001-02-03 04:05:06.7' README; echo old > build.log");
    let script = "stat -c '%a %.1Y' README; stat -c %Y src; cat src/large src/void | md5sum; readlink link; ls -A node_modules | wc -l; cat build.log /shown/file; [ -d empty -a ! -e .venv -a ! -e target ]
                  ! touch /shown/file 2> /dev/null || exit 1; git status --short | xargs; rm -r node_modules";
    let mut command = rig.command(&["exec", "--mount", "../shown:/shown", "--", "bash", "-ec", script]);
    let time = rig.sh("stat -c %.1Y README; stat -c %Y src; md5sum < src/large");
    Ran::of(&mut command)
        .succeeded()
        .printed(&format!(
            "751 {time}src/numbers\n301\nold\ndata\nM .gitignore M README ?? link ?? src/large ?? src/void\n"
        ))
        .said(&[
            "need installing again",
            ".venv/ (left out",
            "target/ (left out",
            "node_modules/ (it holds code that was compiled",
            "node_modules/.env",
        ]);
    assert_holds(&rig.steading(&["log"]).stdout, &["no changes"]);
}

fn a_killed_vmm_is_a_clear_error_and_loses_no_work(rig: Rig) {
    let child = start_until_output(&mut rig.script(
        "echo saved > file; git add file; git commit -qm work; echo more > other; echo ready; sleep 600",
    ));
    rustix::process::kill_process(pid(&find_vmm(&rig).unwrap()), Signal::KILL).unwrap();
    Ran::after(child).exited(125).said(&["the sandbox died", "its VMM was killed", "steading diff"]);
    rig.apply();
    assert_eq!(
        rig.sh("cat file other; git log -1 --format=%s; find ../data/sessions -name disk"),
        "saved\nmore\nwork\n"
    );
    assert_eq!(rig.confined_processes(), Vec::<PathBuf>::new());
}

fn its_size_is_a_setting_and_filling_it_is_a_clear_error(mut rig: Rig) {
    rig.config("[sandbox]\ncpus = 1\nmemory = '256 MiB'\ndisk = '100 MiB'\nprocesses = 100");
    rig.flags[3] = "base".into();
    let script = "nproc; echo work > file; perl -e '$all .= \"x\" x 1e6 while 1'";
    Ran::of(&mut rig.script(script))
        .exited(137)
        .printed("1\n")
        .said(&["limit of 256 MiB of memory was reached", "1 file changed"]);
    assert_holds(&rig.steading(&["log"]).stdout, &["console:", "Out of memory"]);
    Ran::of(&mut rig.script("echo work > file; cat /dev/zero > /tmp/endless"))
        .exited(1)
        .said(&["the sandbox's disk is full", "1 file changed"]);

    Ran::of(&mut rig.script("for _ in $(seq 100); do sleep 600 & done; wait"))
        .exited(137)
        .said(&["limit of 100 processes was reached"]);

    let crashing = start_until_output(
        &mut rig.script("echo rescued > file; cat /dev/zero > /tmp/endless || :; echo full; sleep 600"),
    );
    kill(crashing);
    assert_holds(&rig.steading(&["diff"]).succeeded().stdout, &["+rescued"]);
    rig.sh("head -c 150M /dev/zero > large.log");
    rig.steading(&["exec", "true"])
        .exited(125)
        .said(&["could not copy the project into the sandbox", "disk is full"]);
}

fn memory_that_the_guest_frees_goes_back_to_the_host(rig: Rig) {
    let script =
        "head -c 400M /dev/zero > /dev/shm/large; echo full; read -r _; rm /dev/shm/large; read -r _ || :";
    let mut child = start_until_output(rig.script(script).stdin(Stdio::piped()));
    let vmm = find_vmm(&rig).unwrap();
    let resident_mib = || {
        std::fs::read_to_string(vmm.join("statm")).unwrap().split(' ').nth(1).unwrap().parse::<u64>().unwrap()
            / 256
    };
    let full = resident_mib();
    child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    wait_until("the VMM has shrunk", || resident_mib() + 300 < full);
    Ran::after(child).succeeded();
}

fn the_console_is_logged_as_text_and_without_secrets(rig: Rig) {
    let web = Web::new(rig, "", "allow = ['GET API/**']");
    web.sh("echo $API_TOKEN > leaked");
    web.inside(
        r"printf 'marker \033]0;title\a %s\n' $(cat leaked) > /dev/console; stty -F /dev/console drain -echo",
    );
    let log = web.steading(&["log"]).stdout;
    assert!(
        log.contains("marker")
            && log.contains("REDACTED")
            && !log.contains(crate::web::SECRET)
            && !log.contains('\x1b'),
        "{log}"
    );
}

fn an_image_like_alpine_works_with_its_true_owners_and_so_does_a_build_on_it(rig: Rig) {
    let rig = with_own_images(
        rig,
        "touch 'etc/odd one'; tar -rf ../tiny.tar --owner=70 --group=71 --mode=4510 'etc/odd one'",
    );
    let in_image = |image: &str, script: &str| {
        Ran::of(
            rig.program(crate::rig::executable())
                .arg("exec")
                .args(&rig.flags[..3])
                .args([image, "sh", "-ec", script]),
        )
        .succeeded()
    };
    rig.steading(&["image", "build", "second", "--base", "tiny", "--run", "touch /new"]).succeeded();
    rig.steading(&[
        "image",
        "build",
        "third",
        "--sandbox",
        &rig.flags[1],
        "--base",
        "second",
        "--run",
        "chown 5:6 /new",
    ])
    .succeeded();
    in_image("third", "stat -c '%u %g %a' /etc/odd* /new; echo work > file").printed("70 71 4510\n5 6 644\n");
    assert_holds(&rig.steading(&["diff"]).stdout, &["+work"]);
}

fn a_guest_that_dies_while_it_boots_shows_its_console(rig: Rig) {
    let rig = with_own_images(rig, ":");
    rig.sh("head -c 1M /dev/urandom > ../data/images/names/tiny/disk");
    rig.steading(&["exec", "true"]).exited(125).said(&[
        "could not start the",
        "the end of the console log",
        "the disk \"image\" is missing or damaged",
        "hint:",
    ]);
    assert_nothing_is_left(&rig);
    assert_eq!(rig.sh("find ../data/images/ -name memory"), "");
}

fn a_start_that_is_killed_or_interrupted_leaves_nothing_and_spares_the_terminal(rig: Rig) {
    let has_spawned = |child: &std::process::Child| {
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", child.id())).unwrap();
        children.split_whitespace().any(|pid| {
            std::fs::read(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| line.windows(4).any(|word| word == b"/vm/"))
        })
    };
    for is_early in [true, false] {
        let mut child = rig.script("sleep 600").spawn().unwrap();
        while !(has_spawned(&child) && (is_early || find_vmm(&rig).is_some())) {
            assert!(child.try_wait().unwrap().is_none());
        }
        kill(child);
    }
    let child = rig.script("sleep 600").spawn().unwrap();
    wait_until("it starts", || has_spawned(&child));
    signal(&child, Signal::INT);
    Ran::after(child).exited(130);

    let terminal = Terminal::run(rig.script("read -r line; echo \"<$line>\""));
    terminal.press("typed early\n");
    assert_holds(&terminal.exited(0), &["<typed early>"]);
    rig.steading(&["doctor", "--fix", "--sandbox", "bwrap"]).succeeded();
    assert_nothing_is_left(&rig);
}

fn a_machine_that_started_before_its_session_was_recorded_leaves_nothing(rig: Rig) {
    // An image's first boot waits for the log.
    rig.inside(":");
    rig.sh("rm ../data/log.*");
    // A new log is made under this lock.
    let turn = std::fs::File::create(rig.data.join("log.lock")).unwrap();
    turn.lock().unwrap();
    rig.sh("mkdir -p ../data/sessions/foreign/output");
    let child = rig.script("true").spawn().unwrap();
    wait_until("the VMM runs", || find_vmm(&rig).is_some());
    kill(child);
    drop(turn);
    assert_eq!(rig.sh("ls ../data/sessions | wc -l"), "2\n");
    rig.steading(&["doctor", "--fix", "--sandbox", "bwrap"]).succeeded();
    rig.sh("rmdir ../data/sessions/foreign/output ../data/sessions/foreign");
    assert_nothing_is_left(&rig);
}

/// A command for a host on which only bubblewrap may make a jail, as on Ubuntu. Bubblewrap gets `flags` too.
fn through_bubblewrap(rig: &mut Rig, flags: &str, script: &str) -> Command {
    rig.inside(":");
    let (bubblewrap, mark) = (rig.sh("command -v bwrap"), rig.outside("used"));
    let limit = "/proc/sys/user/max_ipc_namespaces";
    rig.fake_program(
        "bwrap",
        &format!(": > {}; echo 9 > {limit}; exec {} {flags} \"$@\"", mark.display(), bubblewrap.trim()),
    );
    let (mut command, inner) = (rig.program("unshare"), rig.script(script));
    command.args(["-Ur", "sh", "-ec", &format!("echo 0 > {limit}; exec \"$@\""), "sh"]);
    command.arg(inner.get_program()).args(inner.get_args());
    command
}

/// `--block-fd` holds bubblewrap at a point where it would not yet die with its parent.
fn a_host_that_is_killed_before_bubblewrap_is_ready_leaves_no_process(mut rig: Rig) {
    rig.sh("mkfifo ../hold");
    let flags = format!("--block-fd 99 99<> {}", rig.outside("hold").display());
    let child = through_bubblewrap(&mut rig, &flags, "sleep 600").spawn().unwrap();
    let is_held = |process: &PathBuf| {
        let call = std::fs::read_to_string(process.join("syscall")).unwrap_or_default();
        call.starts_with(&format!("{} 0x63 ", libc::SYS_read))
    };
    wait_until("bubblewrap waits", || rig.confined_processes().iter().any(is_held));
    kill(child);
    wait_until("nothing is left", || rig.confined_processes().is_empty());
}

fn docker_runs_inside_and_pulls_through_the_broker(rig: Rig) {
    let rig = with_tiny_image(rig).unwrap();
    let testkit::Certificates { authority, certificate, key } = testkit::Certificates::new().unwrap();
    [("ca.pem", authority), ("certificate.pem", certificate), ("key.pem", key)]
        .iter()
        .for_each(|(name, text)| write(&rig.data.join(name), text));
    let (_registry, port) =
        real_registry(&rig, "tls: { certificate: ../data/certificate.pem, key: ../data/key.pem }");
    let name = format!("registry.example.test:{port}");
    rig.config(&format!(
        "[network]\nextra_ca = 'ca.pem'\nhosts = {{ 'registry.example.test' = '127.0.0.1' }}\nallow = ['READ https://{name}/**']"
    ));
    write(
        &rig.project.join("start"),
        "dockerd > /tmp/log 2>&1 & until docker info > /tmp/info 2>&1; do kill -0 $! || exec cat /tmp/log; sleep 1; done",
    );
    rig.inside(&format!(
        "sh start; grep -o 'Driver: overlay.*' /tmp/info; docker run --rm {name}/team/saved:1 cat /etc/name"
    ))
    .printed("Driver: overlay2\nsecond\n");
    assert_holds(
        &rig.steading(&["log", "--network"]).stdout,
        &[&format!("allowed GET https://{name}/v2/team/saved/blobs/")],
    );
}

on_backends!([qemu, firecracker]
    neither_the_vm_nor_its_vmm_has_a_host_file_a_secret_or_a_network
    the_project_arrives_whole_and_the_user_hears_what_needs_installing_again
    a_killed_vmm_is_a_clear_error_and_loses_no_work
    its_size_is_a_setting_and_filling_it_is_a_clear_error
    memory_that_the_guest_frees_goes_back_to_the_host
    the_console_is_logged_as_text_and_without_secrets
    an_image_like_alpine_works_with_its_true_owners_and_so_does_a_build_on_it
    a_guest_that_dies_while_it_boots_shows_its_console
    a_start_that_is_killed_or_interrupted_leaves_nothing_and_spares_the_terminal
    a_machine_that_started_before_its_session_was_recorded_leaves_nothing
    a_host_that_is_killed_before_bubblewrap_is_ready_leaves_no_process
    docker_runs_inside_and_pulls_through_the_broker
);

mod snapshots {
    use super::*;

    fn clones_have_the_time_their_own_randomness_and_their_own_identity(rig: Rig) {
        let web = Web::new(
            with_own_images(rig, ":"),
            "mode = 'read'",
            "allow = ['GET http://api.example.test:1/**']",
        );
        let look = || {
            let script = "echo $(date +%s) $(dmesg | head -n 99 | md5sum) $(head -c 9 /dev/urandom | base64) $(cat /proc/sys/kernel/random/boot_id) $TOKEN $(md5sum < $SSL_CERT_FILE)";
            let began = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
            let seen = web.steading(&["exec", "sh", "-c", script]).succeeded().stdout.replace(" -", "");
            let words: Vec<String> = seen.split_whitespace().map(str::to_owned).collect();
            assert!(words[0].parse::<u64>().unwrap() >= began, "the clock is behind: {seen}");
            words
        };
        let first = look();
        // Without being set, a restored clock would be behind by this much.
        std::thread::sleep(Duration::from_secs(3));
        for later in [look(), look()] {
            assert_eq!(later[1], first[1], "it was booted again");
            assert!((2..6).all(|n| later[n] != first[n]), "{first:?} {later:?}");
        }
    }

    fn a_clone_has_no_trace_of_the_rehearsal(rig: Rig) {
        rig.inside("find /home /tmp /var/tmp -name 'rehearsal*'; grep -c rehearsal /proc/mounts || :")
            .printed("0\n");
    }

    fn a_clone_starts_with_its_copies_of_the_pages_that_a_trial_wrote(rig: Rig) {
        let rig = with_own_images(rig, ":");
        rig.steading(&["exec", "true"]).succeeded();
        let snapshot = PathBuf::from(rig.sh("echo ../data/images/names/tiny/snapshots/*").trim());
        assert_eq!(rig.sh(&format!("ls {}", snapshot.display())), "disk\nmemory\nstate\nwritten\n");
        let list = rig.project.join(snapshot).join("written");
        assert!(list.metadata().unwrap().len() > 100 * size_of::<usize>() as u64);

        let copied_mib = || {
            let mut child = start_until_output(
                rig.command(&["exec", "sh", "-c", "echo ready; read -r _ || :"]).stdin(Stdio::piped()),
            );
            let status = std::fs::read_to_string(find_vmm(&rig).unwrap().join("status")).unwrap();
            drop(child.stdin.take());
            Ran::after(child).succeeded();
            status
                .split_whitespace()
                .skip_while(|word| *word != "RssAnon:")
                .nth(1)
                .unwrap()
                .parse::<u64>()
                .unwrap()
                >> 10
        };
        let usual = copied_mib();
        // The first 100 MiB, a page that no machine has, and half an entry.
        let pages = (0..25_600).chain([usize::MAX]).flat_map(usize::to_ne_bytes);
        std::fs::write(&list, pages.chain([1, 2, 3]).collect::<Vec<_>>()).unwrap();
        assert!(copied_mib() > usual + 80);
    }

    fn bubblewrap_confines_the_vmm_where_steading_may_not(mut rig: Rig) {
        Ran::of(&mut through_bubblewrap(&mut rig, "", "cat README")).succeeded().printed("hello\n");
        assert!(rig.outside("used").exists());
    }

    /// The project reaches the disk only once there is something to lose.
    fn a_first_change_of_any_kind_survives_as_soon_as_it_is_heard_of(rig: Rig) {
        let crash_after = |change: &str| {
            let child = start_until_output(
                rig.script(&format!("{change}; echo ready; read -r _")).stdin(Stdio::piped()),
            );
            rustix::process::kill_process(pid(&find_vmm(&rig).unwrap()), Signal::KILL).unwrap();
            Ran::after(child).exited(125).said(&["its VMM was killed"]);
            rig.steading(&["diff"]).succeeded().stdout
        };
        assert_eq!(crash_after(":"), "");
        for (change, shown) in [
            ("exec 3>> README; echo more >&3", "+more"),
            ("chmod +x README", "new mode 100755"),
            ("rm README", "deleted file"),
        ] {
            assert_holds(&crash_after(change), &[shown]);
        }
    }

    fn a_damaged_snapshot_costs_only_a_cold_boot(rig: Rig) {
        let rig = with_own_images(rig, ":");
        rig.steading(&["exec", "true"]).succeeded();
        rig.sh("echo damaged > $(echo ../data/images/names/tiny/snapshots/*)/state");
        rig.steading(&["exec", "cat", "README"])
            .succeeded()
            .printed("hello\n")
            .said(&["snapshot did not load", "Load snapshot error"]);
        assert_eq!(rig.sh("ls ../data/images/names/tiny/snapshots"), "");
    }

    fn doctor_offers_to_make_it_the_default(rig: Rig) {
        rig.config("# Mine.\n[sandbox]\nimage = 'base'\n");
        let terminal = Terminal::run(rig.command(&["doctor", "--fix"]));
        terminal.wait_for("Make Firecracker the default").press("y\n");
        assert_holds(&terminal.exited(0), &["firecracker ran a command in a VM"]);
        assert_eq!(
            rig.sh("cat ../data/config.toml"),
            "# Mine.\n[sandbox]\nimage = 'base'\nbackend = \"firecracker\"\n"
        );
    }

    fn a_guest_that_never_boots_is_given_up_on(mut rig: Rig) {
        rig.config("sandbox.image = 'base'");
        rig.fake_program(
            "firecracker",
            "[ $1 != --version ] || exec echo Firecracker v1.16.1; exec sleep 600",
        );
        let said = rig.steading(&["doctor", "--sandbox", "firecracker"]).exited(1).stdout;
        assert_holds(&said, &["fail boot", "did not boot in 30 s", "/dev/kvm can open where no guest runs"]);
        assert_nothing_is_left(&rig);
    }

    on_backends!([firecracker]
        clones_have_the_time_their_own_randomness_and_their_own_identity
        a_clone_has_no_trace_of_the_rehearsal
        a_clone_starts_with_its_copies_of_the_pages_that_a_trial_wrote
        bubblewrap_confines_the_vmm_where_steading_may_not
        a_first_change_of_any_kind_survives_as_soon_as_it_is_heard_of
        a_damaged_snapshot_costs_only_a_cold_boot
        doctor_offers_to_make_it_the_default
        a_guest_that_never_boots_is_given_up_on
    );
}
