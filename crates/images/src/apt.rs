//! Stock packages, by way of apt: it knows the user's mirror and proxy, checks signatures, and resumes.
//! It runs without root, with a state of its own.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};
use diagnostic::Advise;
use sandbox::vm::arch;

const DOWNLOAD: &str = include_str!("recipes/download.sh");

/// Its output is a tar stream of the unpacked kernel packages.
pub fn kernel() -> Vec<String> {
    script(DOWNLOAD, &["kernel".into(), arch::KERNEL_PACKAGES.into()])
}

/// Its output is a tar stream of a root in which [`germination`] can run.
pub fn seed(packages: &[String]) -> Vec<String> {
    script(DOWNLOAD, &[&["seed".into()], packages].concat())
}

/// Installs the packages that a seed holds.
pub fn germination() -> Vec<String> {
    script(include_str!("recipes/germinate.sh"), &[])
}

pub(crate) fn script(text: &str, arguments: &[String]) -> Vec<String> {
    ["/bin/sh", "-ec", text, "sh"].into_iter().map(str::to_owned).chain(arguments.iter().cloned()).collect()
}

/// Runs [`kernel`] or [`seed`] on the host. After a failure, `folder` keeps what has been downloaded.
pub fn run_here<T>(
    words: &[String],
    folder: &Path,
    consume: impl FnOnce(&mut dyn std::io::Read) -> Result<T>,
) -> Result<T> {
    let _turn = crate::take_turn(&folder.with_extension("lock"), "packages")?;
    fs_err::create_dir_all(folder)?;
    let mut command = Command::new(&words[0]);
    let mut child =
        command.args(&words[1..]).current_dir(folder).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut output = child.stdout.take().context("apt has no output")?;
    let consumed = consume(&mut output);
    let _ = std::io::copy(&mut output, &mut std::io::sink());
    if !child.wait()?.success() {
        return Err(anyhow!("apt could not get the packages"))
            .hint("its reason is above. What it has downloaded is kept for the next try");
    }
    workspace::remove_tree(folder)?;
    consumed
}
