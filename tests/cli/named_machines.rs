//! What is particular to named sandboxes in virtual machines.

use crate::named::{COUNTER, ask_port};
use crate::rig::{Rig, free_port, wait_until};
use crate::web::Web;

fn its_size_and_its_image_change_at_the_next_up_and_the_workspace_and_the_home_stay(rig: Rig) {
    let size = "nproc; df --output=size -BG . | tail -1 | xargs; cat a ~/b";
    rig.trust("sandbox = { cpus = 1, disk = '1 GiB' }");
    rig.up("box");
    assert_eq!(rig.within("box", &format!("echo work | tee a /etc/c > ~/b; {size}")), "1\n1G\nwork\nwork\n");
    rig.trust("sandbox = { cpus = 2, disk = '3 GiB' }");
    rig.up("box").said(&["restarted"]);
    assert_eq!(rig.within("box", &format!("{size} /etc/c")), "2\n3G\nwork\nwork\nwork\n");
    rig.sh("$STEADING up box --image base");
    assert_eq!(rig.within("box", "cat a ~/b; [ ! -e /etc/c -a ! -e /usr/bin/npm ]"), "work\nwork\n");
    rig.sh("$STEADING up box --sandbox bwrap 2>&1 | grep 'cannot move'");
}

on_backends!([qemu, firecracker] its_size_and_its_image_change_at_the_next_up_and_the_workspace_and_the_home_stay);

mod firecracker_only {
    use super::*;

    fn a_copy_and_a_snapshot_keep_its_processes_and_each_is_its_own_at_the_broker(rig: Rig) {
        let (web, [port, other]) =
            (Web::new(rig, "", "allow = ['GET API/**']"), [(); 2].map(|()| free_port()));
        web.steading(&["up", "box", "-p", &format!("{port}:3000")]).succeeded();
        web.sh(&format!("$STEADING exec --in box -d -- {COUNTER}"));
        assert_eq!(ask_port(port), "1");
        web.steading(&["snapshot", "box", "one"]).succeeded();
        assert_eq!(ask_port(port), "2");
        web.steading(&["copy", "box", "twin"]).succeeded();
        web.steading(&["up", "twin", "-p", &format!("{other}:3000")]).succeeded();
        assert_eq!([port, port, other].map(ask_port), ["3", "4", "3"]);
        let own = web.spell(r#"curl -sSo /dev/null -H "Authorization: Bearer $TOKEN" API/a; echo $TOKEN; od -An -N8 -tx8 /dev/urandom"#);
        let [first, second] = ["box", "twin"].map(|name| web.within(name, &own));
        assert!(first.lines().zip(second.lines()).all(|(a, b)| a != b), "{first}{second}");
        assert_eq!(web.had_secret("authorization"), [true, true]);
        for _ in 0..2 {
            web.steading(&["snapshot", "box", "one", "--restore"]).succeeded();
            assert_eq!(ask_port(port), "2");
        }
    }

    fn an_idle_one_is_parked_and_wakes_on_use_even_after_a_crash(rig: Rig) {
        let port = free_port();
        rig.config("sandbox.idle_minutes = 0.05");
        rig.steading(&["up", "box", "-p", &format!("{port}:3000")]).succeeded();
        rig.within("box", &format!("{COUNTER} > /tmp/log &"));
        let until_parked = || {
            wait_until("it is parked", || {
                rig.listed("box")["state"] == "parked" && rig.confined_processes().is_empty()
            })
        };
        assert_eq!(ask_port(port), "1");
        until_parked();
        assert_eq!(ask_port(port), "2");
        until_parked();
        let before = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        assert!(rig.within("box", "date +%s").trim().parse::<u64>().unwrap() >= before);
        until_parked();
        rig.crash("box");
        rig.up("box");
        assert_eq!(ask_port(port), "3");
    }

    on_backends!([firecracker]
        a_copy_and_a_snapshot_keep_its_processes_and_each_is_its_own_at_the_broker
        an_idle_one_is_parked_and_wakes_on_use_even_after_a_crash
    );
}
