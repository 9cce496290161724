//! Getting ready for virtual machines, as far as that needs no kernel.

use crate::rig::{Rig, assert_holds, skip};
use crate::web::Web;

fn has_kvm() -> bool {
    let opens = std::fs::File::options().read(true).write(true).open("/dev/kvm").is_ok();
    if !opens {
        skip("/dev/kvm does not open");
    }
    opens
}

#[test]
fn doctor_installs_a_release_only_if_its_checksum_is_right() {
    if !has_kvm() {
        return;
    }
    let mut web = Web::new(Rig::new(), "", "");
    web.fake_program("firecracker", "echo Firecracker v1.16.0");
    let sum = web.sh("mkdir -p ../site/release; cd ../site; printf '#!/bin/sh\necho Firecracker v1.17.2\n' > release/firecracker-v1.17.2-x86_64
                      head -c 99999 /dev/urandom > release/firecracker-v1.17.2-x86_64.debug; tar -czf release.tgz release; sha256sum < release.tgz | cut -c-64");
    let doctor = |flags: &[&str], sum: &str| {
        web.configure(
            "",
            &format!("[vm]\nrelease = {{ url = 'API/redirect?OTHER/halves/release.tgz', sha256 = '{sum}' }}"),
        );
        web.steading(&[&["doctor", "--sandbox", "firecracker"], flags].concat()).exited(1).stdout
    };
    assert_holds(
        &doctor(&[], sum.trim()),
        &["fail vmm", "Firecracker 1.16.0, and steading needs 1.16.1 or later"],
    );
    assert_holds(
        &doctor(&["--fix"], &"0".repeat(64)),
        &["could not download Firecracker", "checksum is wrong"],
    );
    assert_eq!(web.sh("find ../data/vm ../data/downloads -type f 2> /dev/null || :"), "");
    // The rig's apt has no sources.
    assert_holds(
        &doctor(&["--fix"], sum.trim()),
        &["ok   vmm      Firecracker 1.17.2", "fail kernel", "apt could not get the packages"],
    );
    assert!(web.site.requests().last().unwrap().header("range").is_some());
}

#[test]
fn what_a_vm_cannot_do_is_refused_before_anything_is_prepared() {
    let rig = Rig::new().with_flags(&["--sandbox", "qemu"]);
    rig.steading(&["exec", "--mount", "../home:/data:rw", "true"])
        .exited(125)
        .said(&["shares no folder with the host", "/output"]);
    for (setting, complaint) in [
        ("memory = '32 MiB'", "at least 192 MiB"),
        ("memory = '900 TiB'", "more than this machine's"),
        ("cpus = 33", "at most 32"),
        ("cpus = 0", "line 2"),
        ("disk = '1 MiB'", "from 64 MiB"),
    ] {
        rig.config(&format!("[sandbox]\n{setting}"));
        rig.steading(&["exec", "true"]).exited(125).said(&[complaint]);
    }
    assert_eq!(rig.sh("ls ../data/sessions; ls ../data | grep -x 'images\\|vm' || :"), "");
}
