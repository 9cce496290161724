//! All that the virtual machines assume of the processor. Only x86-64 is known so far.

use anyhow::{Context, Result, ensure};

/// As OCI images and Debian call it.
pub const NAME: &str = "amd64";
pub const QEMU: &str = "qemu-system-x86_64";
pub const QEMU_PACKAGE: &str = "qemu-system-x86";
/// Debian's and Ubuntu's kernels for virtual machines.
pub const KERNEL_PACKAGES: &str = "linux-image-cloud-amd64 linux-image-virtual";
pub const FIRECRACKER_URL: &str = "https://github.com/firecracker-microvm/firecracker/releases/download/v1.16.1/firecracker-v1.16.1-x86_64.tgz";
pub const FIRECRACKER_SHA256: &str = "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6";
/// How the name of the executable in a release ends.
pub const FIRECRACKER_ENDING: &str = "-x86_64";

pub(super) const KERNEL_ARGUMENTS: &str = "console=ttyS0 pci=off initcall_blacklist=pci_arch_init no_timer_check i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";
/// Each restore raises an ACPI event, which is slow to interpret and of use only to programs that run already.
pub(super) const NO_RESTORE_EVENT: &str = "initcall_blacklist=ged_driver_init";
/// How a guest ends its VMM: by the keyboard controller's reset, or by a triple fault.
pub(super) const FIRECRACKER_REBOOT: &str = "reboot=k";
pub(super) const QEMU_REBOOT: &str = "reboot=t";
pub(super) const QEMU_MACHINE: &str = "microvm";

/// An emulated guest times its clock against the emulated timer. On a busy host that fails, and the kernel
/// then hangs. The clock is the host's own time stamp counter, so the guest is told its rate.
/// And QEMU 7.2 can leave rubbish in the flags after `cmpxchg16b`, which crashes a kernel that uses it.
pub(super) fn emulation_arguments() -> String {
    #[cfg(target_arch = "x86_64")]
    {
        // The reading that was interrupted least.
        let read = |_| {
            // SAFETY: every x86-64 processor has this instruction.
            let (before, ticks) = (std::time::Instant::now(), unsafe { std::arch::x86_64::_rdtsc() });
            (before.elapsed(), before, ticks)
        };
        let reading = || (0..9).map(read).fold(read(0), Ord::min);
        let (_, began, first) = reading();
        std::thread::sleep(std::time::Duration::from_millis(10));
        let (_, ended, last) = reading();
        format!(
            "tsc_early_khz={:.0} tsc=reliable clearcpuid=cx16",
            last.wrapping_sub(first) as f64 / (ended - began).as_secs_f64() / 1000.0
        )
    }
    #[cfg(not(target_arch = "x86_64"))]
    String::new()
}

pub fn check() -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "images and virtual machines need an x86-64 processor");
    Ok(())
}

/// The compressed ELF file in a bzImage, and its size once decompressed. From the kernel's boot protocol.
pub fn kernel_payload(image: &[u8]) -> Result<(&[u8], u64)> {
    let payload = || {
        let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
        image.get(0x202..0x206).filter(|magic| *magic == b"HdrS")?;
        let start = (usize::from(image[0x1f1]) + 1) * 512 + word(0x248)?;
        let payload = image.get(start..start + word(0x24c)?)?;
        Some((payload, u32::from_le_bytes(*payload.last_chunk()?).into()))
    };
    payload().context("it is not a bzImage")
}
