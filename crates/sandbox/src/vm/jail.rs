//! Confinement for the programs that handle a guest's bytes on the host: a VMM, and the tools that make
//! disks. One sees the system's programs, the files that it is given, and no network.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use diagnostic::Advise;

use super::{KVM, initramfs};
use crate::assembly::Assembly;
use crate::enclosure::{self, Enclosure};
use crate::spawn::CommandLine;
use crate::view::{Part, View};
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
    /// It forbids itself `prctl`, so it dies with us without bubblewrap to see to that.
    pub(crate) has_own_filter: bool,
}

impl<'a> Jail<'a> {
    pub(crate) fn new(account: &'a Account, program: &'a Path) -> Self {
        Self {
            account,
            program,
            view: View::default(),
            has_kvm: false,
            reads_everything: false,
            has_own_filter: false,
        }
    }

    pub(crate) fn mount(&mut self, mount: Mount) {
        self.view.mount(mount);
    }

    /// Starts it with `spawn`.
    pub(super) fn start<T>(
        mut self,
        arguments: &[&str],
        spawn: impl Fn(&CommandLine) -> io::Result<T>,
    ) -> Result<T> {
        let (program, parts) = self.furnish()?;
        if self.has_own_filter {
            let root =
                Assembly::with_devices(Path::new(enclosure::SITE), self.devices())?.with_parts(&parts)?;
            let mut command = CommandLine::new(&program);
            command.args(arguments).enclosure = Some(Enclosure::new(root)?);
            // Some hosts let only bubblewrap make namespaces. Of any other failure, it gives the better account.
            if let Ok(started) = spawn(&command) {
                return Ok(started);
            }
        }
        let mut command = CommandLine::new(&bwrap::program(self.account)?);
        command.args(bwrap::ISOLATION).arg(bwrap::NEW_NETWORK).args(bwrap::AS_ROOT);
        command.is_tethered = true;
        if self.reads_everything {
            // The C library changes a mode without following links only by way of /proc.
            command.args(["--cap-add", "CAP_DAC_OVERRIDE", "--proc", "/proc", "--remount-ro", "/proc"]);
        }
        for device in self.devices() {
            command.args(["--dev-bind", device, device]);
        }
        bwrap::describe(&parts, &mut command, &mut Vec::new())?;
        Ok(spawn(command.arg(program).args(arguments))?)
    }

    fn devices(&self) -> impl Iterator<Item = &'static str> {
        ["/dev/null", "/dev/urandom"].into_iter().chain(self.has_kvm.then_some(KVM))
    }

    /// The program's path inside, and all that it sees but the devices.
    fn furnish(&mut self) -> Result<(PathBuf, Vec<(PathBuf, Part)>)> {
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

        let bound = self.view.mounts().map(|mount| mount.part(mount.source.clone()));
        let mut parts: Vec<_> = bound.chain(self.view.links()).collect();
        // The tools for disks want a table of mounts.
        parts.push(("/etc/mtab".into(), Part::Link("/dev/null".into())));
        // One executable may be many programs, which it tells apart by name.
        let name = Path::new("/program").join(self.program.file_name().unwrap_or_default());
        if name.file_name() == program.file_name() {
            return Ok((program, parts));
        }
        parts.push((name.clone(), Part::Link(program)));
        Ok((name, parts))
    }

    pub(crate) fn output(self, arguments: &[&str]) -> Result<(std::process::ExitStatus, String)> {
        let (status, printed) = self.start(arguments, CommandLine::output)?;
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
