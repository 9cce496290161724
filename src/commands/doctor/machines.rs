//! The checks of virtual machines. With `--fix`, each gets what it finds missing.

use std::time::Instant;

use anyhow::{Context, Result};
use diagnostic::problem;
use images::{DEFAULT_IMAGE, Progress};
use sandbox::Backend;
use sandbox::vm::{self, arch};

use super::{Checks, Need, trial};
use crate::home::Home;
use crate::provisions::Provisions;
use crate::resources::Resources;
use crate::screen::text::megabytes;
use crate::screen::{PLAIN, Page};
use crate::terminal;

/// Prints what is wrong, if anything is.
const PROBE: &str = r#"
    for device in /sys/class/net/*; do [ "$device" = /sys/class/net/lo ] || echo "it has $device"; done
    echo written > /file || echo "it cannot write"
"#;

pub(super) struct Machines<'a> {
    pub(super) provisions: Provisions<'a>,
    /// The back end that the user named, or else the default one.
    pub(super) chosen: Backend,
    /// Otherwise Firecracker is checked although it was not chosen, and QEMU where that fails.
    pub(super) is_only: bool,
    pub(super) fix: bool,
}

impl Machines<'_> {
    pub(super) async fn check(&self, checks: &mut Checks) -> Result<()> {
        let home = self.provisions.home;
        let need = |backend| if self.chosen == backend { Need::Required } else { Need::Optional };
        let mut candidates = Vec::new();
        if self.chosen != Backend::Qemu {
            let kvm = arch::check().and_then(|()| vm::check_kvm()).map(|()| "/dev/kvm opens".to_owned());
            if checks.report("kvm", need(Backend::Firecracker), kvm)?
                && checks.report("vmm", need(Backend::Firecracker), self.firecracker().await)?
            {
                candidates.push(Backend::Firecracker);
            }
        }
        if self.chosen == Backend::Qemu || !self.is_only && home.account.find(arch::QEMU).is_some() {
            candidates.push(Backend::Qemu);
        }
        let shared = if self.chosen.is_vm() { Need::Required } else { Need::Optional };
        if candidates.is_empty() {
            return Ok(());
        }
        if !(checks.report("kernel", shared, self.kernel().await)?
            & checks.report("image", shared, self.image().await)?)
        {
            return Ok(());
        }
        for backend in candidates {
            if checks.report("boot", need(backend), self.boot(backend).await)? {
                return if backend == Backend::Firecracker {
                    self.offer_as_default(checks).await
                } else {
                    Ok(())
                };
            }
        }
        Ok(())
    }

    async fn firecracker(&self) -> Result<String> {
        let Provisions { home, config } = self.provisions;
        let describe = |program: std::path::PathBuf| {
            vm::check_version(&home.account, &program)
                .map(|version| format!("Firecracker {version}, at {}", program.display()))
        };
        match self.provisions.find_firecracker().map_or_else(|| Err(missing("Firecracker")), describe) {
            Err(_) if self.fix && config.vm.firecracker.is_none() => {
                describe(self.provisions.install_firecracker().await?)
            }
            found => found,
        }
    }

    async fn kernel(&self) -> Result<String> {
        if self.fix {
            self.provisions.kernel().await?;
        }
        let version = images::kernel::version(&self.provisions.kernel_place());
        version.map(|version| format!("Linux {version}")).ok_or_else(|| missing("the kernel for VMs"))
    }

    async fn image(&self) -> Result<String> {
        let (shelf, name) = (self.provisions.shelf(), self.image_name());
        let image = if self.fix { Some(self.provisions.image(name).await?) } else { shelf.named(name)? };
        let image = image.ok_or_else(|| missing(&format!("the image {name}")))?;
        Ok(format!("{name}, {}", megabytes(shelf.details(&image.id)?.bytes)))
    }

    fn image_name(&self) -> &str {
        self.provisions.config.sandbox.image.as_deref().unwrap_or(DEFAULT_IMAGE)
    }

    async fn boot(&self, backend: Backend) -> Result<String> {
        let (provisions, note) = (self.provisions, self.provisions.kvm_note());
        let equipment = provisions
            .equip(backend, Some(self.image_name()), Resources::of(&provisions.config.sandbox))
            .await?;
        if self.fix {
            let _ = std::fs::remove_file(&note);
        }
        let (began, _progress) =
            (Instant::now(), Progress::waiting(&format!("Booting a VM with {}", backend.name())));
        trial(provisions.home, equipment, PROBE, |_| ()).await?;
        let is_emulated = backend == Backend::Qemu && (vm::check_kvm().is_err() || note.exists());
        let how = if is_emulated { ", by emulation, which is many times slower than KVM" } else { "" };
        Ok(format!("{} ran a command in a VM in {:.1} s{how}", backend.name(), began.elapsed().as_secs_f64()))
    }

    async fn offer_as_default(&self, checks: &Checks) -> Result<()> {
        let Provisions { home, config } = self.provisions;
        if !self.fix || config.sandbox.backend == Backend::Firecracker {
            return Ok(());
        }
        let file = home.config_file();
        if checks.json || !terminal::has_person() {
            let advice = format!(
                "To make Firecracker the default, set `backend = \"firecracker\"` under [sandbox] in {}.",
                file.display()
            );
            return Page::progress().line(PLAIN, &advice).show();
        }
        if terminal::confirm("Make Firecracker the default sandbox?").await? {
            make_default(home).with_context(|| format!("could not change {}", file.display()))?;
        }
        Ok(())
    }
}

fn missing(what: &str) -> anyhow::Error {
    problem(
        format!("{what} is not there yet"),
        "`steading doctor --fix` prepares it, and so does its first use",
    )
}

fn make_default(home: &Home) -> Result<()> {
    home.edit_config(|config| {
        config["sandbox"].or_insert(toml_edit::table())["backend"] =
            toml_edit::value(Backend::Firecracker.name());
        Ok(())
    })
}
