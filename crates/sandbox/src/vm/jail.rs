//! Confinement for the programs that handle a guest's bytes on the host: a VMM, and the tools that make
//! disks. One sees the system's programs, the files that it is given, and no network.

use std::path::Path;

use anyhow::{Result, anyhow};
use diagnostic::Advise;

use super::{KVM, initramfs};
use crate::spawn::CommandLine;
use crate::view::View;
use crate::{Access, Account, Mount, bwrap, package_store, system};

/// What a program that was installed apart from the system needs of its prefix.
const PREFIX_PARTS: [&str; 4] = ["lib", "lib64", "share/qemu", "share/seabios"];

pub(crate) struct Jail<'a> {
    account: &'a Account,
    program: &'a Path,
    view: View,
    pub(crate) has_kvm: bool,
    /// Whatever permissions its files have.
    pub(crate) reads_everything: bool,
}

impl<'a> Jail<'a> {
    pub(crate) fn new(account: &'a Account, program: &'a Path) -> Self {
        Self { account, program, view: View::default(), has_kvm: false, reads_everything: false }
    }

    pub(crate) fn mount(&mut self, mount: Mount) {
        self.view.mount(mount);
    }

    pub(crate) fn command(mut self, arguments: &[&str]) -> Result<CommandLine> {
        let program = fs_err::canonicalize(self.program)?;
        if !initramfs::is_static(&program) {
            system::add_programs(&mut self.view);
            self.view.show(Path::new("/etc/ld.so.cache"), Access::ReadOnly);
            let prefix = program.parent().filter(|folder| folder.ends_with("bin")).and_then(Path::parent);
            for prefix in prefix.filter(|prefix| !self.account.home.starts_with(prefix)).iter() {
                PREFIX_PARTS.iter().for_each(|part| self.view.show(&prefix.join(part), Access::ReadOnly));
            }
        }
        self.view.show(&program, Access::ReadOnly);
        package_store::add(&mut self.view, self.account, &[], Vec::new)?;

        let mut command = CommandLine::new(&bwrap::program(self.account)?);
        command.args(bwrap::ISOLATION).arg(bwrap::NEW_NETWORK).args(bwrap::AS_ROOT);
        command.is_tethered = true;
        if self.reads_everything {
            // The C library changes a mode without following links only by way of /proc.
            command.args(["--cap-add", "CAP_DAC_OVERRIDE", "--proc", "/proc", "--remount-ro", "/proc"]);
        }
        for Mount { source, target, access } in self.view.mounts() {
            command
                .arg(if *access == Access::ReadOnly { "--ro-bind" } else { "--bind" })
                .args([source, target]);
        }
        for (link, target) in self.view.links() {
            command.arg("--symlink").args([target, link]);
        }
        for device in ["/dev/null", "/dev/urandom"].into_iter().chain(self.has_kvm.then_some(KVM)) {
            command.args(["--dev-bind", device, device]);
        }
        // The tools for disks want a table of mounts.
        command.args(["--symlink", "/dev/null", "/etc/mtab"]);
        // One executable may be many programs, which it tells apart by name.
        let name = Path::new("/program").join(self.program.file_name().unwrap_or_default());
        let is_alias = name.file_name() != program.file_name();
        command.args([Path::new("--symlink"), &program, &name].iter().filter(|_| is_alias));
        command.args(["--remount-ro", "/"]).arg(if is_alias { name } else { program }).args(arguments);
        Ok(command)
    }

    pub(crate) fn output(self, arguments: &[&str]) -> Result<(std::process::ExitStatus, String)> {
        let (status, printed) = self.command(arguments)?.output()?;
        Ok((status, String::from_utf8_lossy(printed.trim_ascii()).into_owned()))
    }

    /// Waits for the program, and returns what it printed.
    pub(crate) fn run(self, arguments: &[&str]) -> Result<String> {
        let (status, printed) = self.output(arguments)?;
        if !status.success() {
            return Err(anyhow!("{printed} ({status})")).hint(bwrap::remedy(&printed));
        }
        Ok(printed)
    }
}
