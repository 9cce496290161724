//! The bubblewrap back end.

use std::fs::File;
use std::io::{self, PipeWriter, Seek, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use diagnostic::problem;
use rustix::fs::MemfdFlags;
use rustix::io::FdFlags;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::net::unix::pipe;

use crate::assembly::Assembly;
use crate::libraries::Kit;
use crate::namespaces::Namespaces;
use crate::overlay::{NoOverlays, Overlays};
use crate::spawn::{CommandLine, Process};
use crate::toolchains::Toolchains;
use crate::view::{Content, Part, View};
use crate::{Access, Account, GUEST_COMMAND, Mount, Spec, network, package_store, reuse, system};

const GUEST_INSIDE: &str = "/run/steading/guest";

/// Named one by one: `--unshare-all` would carry on without a user namespace.
pub(crate) const ISOLATION: &[&str] = &[
    "--unshare-user",
    "--unshare-pid",
    "--unshare-ipc",
    "--unshare-uts",
    "--unshare-cgroup-try",
    "--die-with-parent",
    "--cap-drop",
    "ALL",
    "--hostname",
    wire::network::HOST_NAME,
];
pub(crate) const NEW_NETWORK: &str = "--unshare-net";
pub(crate) const AS_ROOT: &[&str] = &["--uid", "0", "--gid", "0"];

pub(crate) fn program(account: &Account) -> Result<PathBuf> {
    account.find("bwrap").ok_or_else(|| problem("bubblewrap is not installed", install_hint("bubblewrap")))
}

pub(crate) fn guest_command(spec: &Spec) -> Vec<String> {
    if spec.has_image() {
        Kit::new(&spec.guest).command
    } else {
        vec![GUEST_INSIDE.into(), GUEST_COMMAND.into()]
    }
}

/// Who makes the sandbox's network and its mounts.
#[derive(Clone, Copy)]
pub(crate) enum Maker<'a> {
    Steading(&'a Namespaces),
    /// It writes its child's id there.
    Bubblewrap(&'a PipeWriter),
}

pub(crate) fn launch(spec: &Spec, link: BorrowedFd<'_>, maker: Maker<'_>) -> Result<Process> {
    let program = program(&spec.account)?;
    if spec.image.is_some() {
        return start(spec, &program, &image_view(spec)?, None, link, maker);
    }
    let (view, home) = view(spec)?;
    // Each overlay costs a millisecond, so the caches in the home share one, of which only they are
    // bound. The kernel refuses that where something else is mounted in the home.
    let caches = view.mounts().filter(|mount| is_cache_in(&home, mount, spec));
    if caches.count() > 1 {
        match start(spec, &program, &view, Some(&home), link, maker) {
            Err(error) if error.is::<NoOverlays>() => {}
            started => return started,
        }
    }
    start(spec, &program, &view, None, link, maker)
}

fn is_cache_in(home: &Path, mount: &Mount, spec: &Spec) -> bool {
    mount.access == Access::CopyOnWrite && mount.source.starts_with(home) && !spec.mounts.contains(mount)
}

fn start(
    spec: &Spec,
    program: &Path,
    view: &View,
    shared: Option<&Path>,
    link: BorrowedFd<'_>,
    maker: Maker<'_>,
) -> Result<Process> {
    if spec.is_lasting {
        reuse::disarm(spec, view)?;
    }
    let mut overlays = Overlays::default();
    let parts = parts(spec, view, shared, &mut overlays)?;
    let mut command = CommandLine::new(program);
    let mut passed = Vec::new();
    // The first process of a PID namespace cannot be killed from inside it.
    command.args(ISOLATION).args(["--new-session", "--as-pid-1"]);

    let root = spec.folder.join("root");
    let base = spec.image.as_ref().map(|image| overlays.add(&spec.folder, &image.root())).transpose()?;
    if base.is_some() {
        ensure!(
            spec.overlays,
            "under bubblewrap an image needs copy-on-write mounts; `steading doctor` says why there are none"
        );
        command.args(AS_ROOT);
    }
    let own = match maker {
        Maker::Steading(namespaces) => {
            fs_err::create_dir_all(&root)?;
            // Each mount in it already says whether it may hold devices.
            command.arg("--dev-bind").arg(&root).args(["/", "--proc", "/proc"]);
            Some((namespaces, Assembly::new(&root, base.as_deref(), &parts)?))
        }
        Maker::Bubblewrap(reporter) => {
            let reporter = passed.push_mut(File::from(OwnedFd::from(reporter.try_clone()?)));
            command.args([NEW_NETWORK, "--info-fd", &reporter.as_raw_fd().to_string()]);
            // With nobody left to read that, it would die before it had let its child go on.
            command.is_tethered = true;
            command.args(["--proc", "/proc", "--dev", "/dev"]);
            describe(&parts, &mut command, &mut passed)?;
            None
        }
    };
    // The kernel lets root change its settings in /proc/sys from any namespace, with no capability.
    if rustix::process::getuid().is_root() {
        command.args(["--remount-ro", "/proc"]);
    }
    command.args(["--chdir", "/"]).args(guest_command(spec));

    let prepare = || {
        passed.iter().try_for_each(|file| rustix::io::fcntl_setfd(file, FdFlags::empty()))?;
        let Some((namespaces, assembly)) = &own else { return Ok(()) };
        namespaces.enter()?;
        overlays.mount()?;
        assembly.build()
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
    let started = unsafe { command.spawn(link, &prepare) };
    started.map_err(|error| if spec.overlays { NoOverlays(error).into() } else { error.into() })
}

/// Each comes after whatever holds it.
fn parts(
    spec: &Spec,
    view: &View,
    shared: Option<&Path>,
    overlays: &mut Overlays,
) -> Result<Vec<(PathBuf, Part)>> {
    let mut parts = Vec::new();
    for mount @ Mount { source, target, access } in view.mounts() {
        let lower = shared.filter(|home| is_cache_in(home, mount, spec)).unwrap_or(source);
        let bound = match access {
            Access::CopyOnWrite => overlays.add(&spec.folder, lower)?.join(source.strip_prefix(lower)?),
            Access::ReadOnly | Access::Writable => source.clone(),
        };
        parts.push(mount.part(bound));
        let revealed = spec
            .hidden
            .iter()
            .filter_map(|hidden| hidden.strip_prefix(source).ok().filter(|_| hidden.is_dir()));
        parts.extend(revealed.map(|rest| (target.join(rest), Part::Mask)));
    }
    parts.extend(view.links());
    for (path, content) in &view.files {
        let bytes = match content {
            Content::Text(text) => Some(text.clone().into_bytes()),
            Content::Copied => std::fs::read(path).ok(),
        };
        parts.extend(bytes.map(|bytes| (path.clone(), Part::File(bytes))));
    }
    Ok(parts)
}

/// Leaves the mounting to bubblewrap, for where only it may make a namespace.
pub(crate) fn describe(
    parts: &[(PathBuf, Part)],
    command: &mut CommandLine,
    passed: &mut Vec<File>,
) -> io::Result<()> {
    for (path, part) in parts {
        match part {
            Part::Bind { source, is_writable } => {
                command.arg(if *is_writable { "--bind" } else { "--ro-bind" }).arg(source)
            }
            Part::Mask => command.arg("--tmpfs"),
            Part::Link(target) => command.arg("--symlink").arg(target),
            Part::File(content) => {
                let file = passed.push_mut(in_memory(content)?);
                command.args(["--perms", "0644", "--file", &file.as_raw_fd().to_string()])
            }
        }
        .arg(path);
    }
    // These live in memory, which no limit would count. The guest does count /dev, which holds /dev/shm.
    let masks = parts.iter().filter(|(_, part)| matches!(part, Part::Mask)).map(|(path, _)| path.as_path());
    for folder in masks.chain([Path::new("/")]) {
        command.arg("--remount-ro").arg(folder);
    }
    Ok(())
}

/// Works while bubblewrap mounts, and is done before the guest starts to speak. Never finishes.
pub(crate) async fn prepare_network<T>(report: pipe::Receiver, listener: &mut Option<TcpListener>) -> T {
    let mut lines = BufReader::new(report).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        if let Some(Ok(pid)) =
            line.trim().strip_prefix("\"child-pid\": ").map(|pid| pid.trim_end_matches(',').parse())
        {
            // Without it the guest relays, and says so if it cannot listen.
            *listener = Namespaces::of(pid).and_then(|namespaces| namespaces.furnish()).ok();
        }
    }
    std::future::pending().await
}

fn in_memory(content: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create(c"file", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    file.rewind().map(|()| file)
}

/// What is mounted on an image. Its own `/run` is covered, so that it cannot slip the guest a library.
fn image_view(spec: &Spec) -> Result<View> {
    let mut view = View::default();
    fs_err::create_dir_all(spec.folder.join("run/lock"))?;
    let own = [
        (spec.folder.join("run"), "/run".as_ref()),
        (spec.folder.join("tmp"), "/tmp".as_ref()),
        (spec.output.clone(), spec.output_inside()),
    ];
    let kit = Kit::new(&spec.guest)
        .files
        .into_iter()
        .map(|(source, target)| Mount::new(source, target, Access::ReadOnly));
    let own = own.map(|(source, target)| Mount::new(source, target, Access::Writable));
    own.into_iter().chain(kit).chain(spec.mounts.iter().cloned()).for_each(|mount| view.mount(mount));
    Ok(view)
}

/// Also returns the real path of the home folder.
fn view(spec: &Spec) -> Result<(View, PathBuf)> {
    let mut view = View::default();
    system::add(&mut view, &spec.account);
    network::add(&mut view, spec);
    let home = view.resolve(&spec.account.home).unwrap_or_else(|| spec.account.home.clone());
    fs_err::create_dir_all(spec.folder.join("home"))?;
    view.mount(Mount::new(spec.folder.join("tmp"), "/tmp", Access::Writable));
    view.mount(Mount::new(spec.folder.join("home"), &home, Access::Writable));
    view.mount(Mount::new(&spec.output, spec.output_inside(), Access::Writable));
    view.mount(Mount::new(&spec.guest, GUEST_INSIDE, Access::ReadOnly));

    let mounted = spec.mounts.iter().map(|mount| &mount.target);
    let private = mounted.chain(&spec.hidden).map(AsRef::as_ref).collect();
    let cache_access =
        spec.lodger.is_none().then_some(if spec.overlays { Access::CopyOnWrite } else { Access::ReadOnly });
    Toolchains { view: &mut view, account: &spec.account, home: home.clone(), private, cache_access }
        .add(spec.lodger.as_ref().map_or(&[], |lodger| &lodger.programs));
    package_store::add(&mut view, &spec.account, &spec.mounts, || package_store::needed_by(spec))?;
    spec.mounts.iter().for_each(|mount| view.mount(mount.clone()));
    // Writing one of these inside a mount that the user named would change the user's own file.
    let mut files = std::mem::take(&mut view.files);
    files.retain(|(path, _)| {
        !view.shows(path) && !spec.mounts.iter().any(|mount| path.starts_with(&mount.target))
    });
    view.files = files;
    Ok((view, home))
}

/// What to do about bubblewrap's last words.
pub(crate) fn remedy(message: &str) -> String {
    let mentions = |words: &[&str]| words.iter().any(|word| message.contains(word));
    if mentions(&["No space left"]) && !mentions(&["namespace"]) {
        diagnostic::FULL_DISK_HINT.into()
    } else if mentions(&["Unknown option"]) {
        format!("steading needs bubblewrap 0.8 or later; {}", install_hint("bubblewrap"))
    } else if mentions(&["mount proc"]) {
        "inside a container, /proc must be unmasked: `--security-opt systempaths=unconfined` for Docker"
            .into()
    } else if !mentions(&["namespace", "uid map", "RTM_NEW", "slave"]) {
        "`steading doctor` checks what a sandbox needs".into()
    } else if apparmor_restricts() {
        "AppArmor restricts user namespaces on this system; `steading doctor --fix` shows the profile to install".into()
    } else {
        "the kernel refused a user namespace. Allow them with `sudo sysctl user.max_user_namespaces=15000` (and \
         `kernel.unprivileged_userns_clone=1` where it exists). Where AppArmor restricts them, `steading doctor \
         --fix` shows the profile to install. In a container, its seccomp profile must allow them"
            .into()
    }
}

pub fn apparmor_restricts() -> bool {
    let setting = std::fs::read_to_string("/proc/sys/kernel/apparmor_restrict_unprivileged_userns");
    setting.is_ok_and(|setting| setting.trim() == "1")
}

/// Lets `executable`, and the bubblewrap that it starts, make user namespaces.
pub fn apparmor_profile(executable: &Path) -> String {
    let path = executable.display();
    format!("abi <abi/4.0>,\n\nprofile \"{path}\" \"{path}\" flags=(unconfined) {{\n  userns,\n}}\n")
}

/// The command that installs a package on this distribution.
pub fn install_hint(package: &str) -> String {
    let managers = [
        ("/usr/bin/apt-get", "sudo apt-get install"),
        ("/usr/bin/dnf", "sudo dnf install"),
        ("/usr/bin/pacman", "sudo pacman -S"),
        ("/usr/bin/zypper", "sudo zypper install"),
        ("/etc/NIXOS", "nix-shell -p"),
    ];
    match managers.iter().find(|(mark, _)| Path::new(mark).exists()) {
        Some((_, command)) => format!("install it with `{command} {package}`"),
        None => format!("install your distribution's {package} package"),
    }
}
