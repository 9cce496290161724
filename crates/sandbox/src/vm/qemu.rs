//! The QEMU back end: KVM where it works, and emulation where it does not.

use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use wire::link::{Link, Side};
use wire::machine::OVER_SERIAL;

use super::{INITRAMFS, KERNEL, Monitor, OWN_DISK, Plan, SHARED_DISKS, Started, arch, check_kvm};

/// Past this, emulation would have been quicker.
const KVM_TIMEOUT: Duration = Duration::from_secs(15);
const EMULATION_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) async fn start(plan: &Plan<'_>) -> Result<Started> {
    // Another kernel on the host gets another try.
    let host = rustix::system::uname().release().to_bytes().to_vec();
    let may_work = check_kvm().is_ok() && std::fs::read(&plan.vm.kvm_note).ok().as_ref() != Some(&host);
    if may_work && let Ok(started) = boot(plan, true).await {
        return Ok(started);
    }
    let started = boot(plan, false).await?;
    // Only now is it clear that KVM was the trouble.
    if may_work {
        fs_err::write(&plan.vm.kvm_note, host)?;
    }
    Ok(started)
}

async fn boot(plan: &Plan<'_>, has_kvm: bool) -> Result<Started> {
    let (mut jail, _initramfs) = plan.boot_jail(&plan.vm.disk)?;
    jail.has_kvm = has_kvm;
    let (ours, theirs) = UnixStream::pair()?;
    let (machine, cpus, memory, link) =
        (arch::QEMU_MACHINE, plan.vm.cpus, plan.memory_mib(), theirs.as_raw_fd());
    // With a thread for each emulated processor, a guest of QEMU 7.2 now and then hangs.
    let accelerator = if has_kvm { "kvm" } else { "tcg,thread=single" };
    let mut options = format!(
        "-M {machine} -accel {accelerator} -cpu max -smp {cpus} -m {memory} -kernel {KERNEL} -initrd {INITRAMFS}
         -nodefaults -no-user-config -display none -no-reboot -nic none -serial stdio
         -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
         -global virtio-mmio.force-legacy=false -device virtio-balloon-device,free-page-reporting=on
         -chardev socket,id=link,fd={link} -device virtio-serial-device,max_ports=2 -device virtserialport,chardev=link"
    );
    let shared = SHARED_DISKS.map(|disk| (disk, "readonly=on"));
    // Only a machine that is to outlast a power cut is worth its syncs.
    let cache = if plan.spec.is_lasting { "writeback" } else { "unsafe" };
    for (n, (disk, access)) in shared.into_iter().chain([(OWN_DISK, "werror=report")]).enumerate() {
        options += &format!(
            " -drive id=d{n},file={disk},format=raw,if=none,cache={cache},{access} -device virtio-blk-device,drive=d{n}"
        );
    }
    let clock = if has_kvm { String::new() } else { arch::emulation_arguments() };
    let kernel_arguments = plan.kernel_arguments(&format!("{} {clock}", arch::QEMU_REBOOT), OVER_SERIAL);
    let arguments: Vec<_> = options.split_whitespace().chain(["-append", &kernel_arguments]).collect();
    let mut monitor = Monitor::spawn(jail, &arguments, std::io::pipe()?, Some(theirs.as_fd()))?;

    ours.set_nonblocking(true)?;
    let connecting = async { Ok(Link::connect(tokio::net::UnixStream::from_std(ours)?, Side::Host).await?) };
    let link = monitor.attend(if has_kvm { KVM_TIMEOUT } else { EMULATION_TIMEOUT }, connecting).await?;
    Ok((monitor, link))
}
