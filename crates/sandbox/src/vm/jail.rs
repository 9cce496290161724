//! Confinement for the programs that handle a guest's bytes on the host: a VMM, and the tools that make
//! disks. One sees the system's programs, the files that it is given, and no network.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, anyhow};
use diagnostic::Advise;

use super::{KVM, initramfs};
use crate::view::View;
use crate::{Access, Account, Mount, bwrap, package_store, system};

/// What a program that was installed apart from the system needs of its prefix.
const PREFIX_PARTS: [&str; 4] = ["lib", "lib64", "share/qemu", "share/seabios"];

pub(super) struct Jail<'a> {
    account: &'a Account,
    program: &'a Path,
    view: View,
    pub(super) has_kvm: bool,
}

impl<'a> Jail<'a> {
    pub(super) fn new(account: &'a Account, program: &'a Path) -> Self {
        Self { account, program, view: View::default(), has_kvm: false }
    }

    pub(super) fn mount(&mut self, mount: Mount) {
        self.view.mount(mount);
    }

    /// Bubblewrap, and its arguments up to and with the program.
    pub(super) fn command(mut self) -> Result<(PathBuf, Vec<OsString>)> {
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

        let mut words: Vec<OsString> =
            bwrap::ISOLATION.iter().chain(bwrap::AS_ROOT).map(Into::into).collect();
        for Mount { source, target, access } in self.view.mounts() {
            let option = if *access == Access::ReadOnly { "--ro-bind" } else { "--bind" };
            words.extend([option.into(), source.into(), target.into()]);
        }
        for (link, target) in self.view.links() {
            words.extend(["--symlink".into(), target.into(), link.into()]);
        }
        for device in ["/dev/null", "/dev/urandom"].into_iter().chain(self.has_kvm.then_some(KVM)) {
            words.extend(["--dev-bind", device, device].map(Into::into));
        }
        words.extend(["--remount-ro".into(), "/".into(), program.into()]);
        Ok((bwrap::program(self.account)?, words))
    }

    /// Waits for the program, and returns its output.
    pub(super) fn run(self, arguments: &[&str]) -> Result<String> {
        let (bubblewrap, words) = self.command()?;
        let mut command = Command::new(bubblewrap);
        let output = command
            .arg("--new-session")
            .args(words)
            .args(arguments)
            .env_clear()
            .stdin(Stdio::null())
            .output()?;
        let errors = String::from_utf8_lossy(output.stderr.trim_ascii());
        if !output.status.success() {
            return Err(anyhow!("{errors} ({})", output.status)).hint(bwrap::remedy(&errors));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
