//! The Firecracker back end. An image boots once; after that, sandboxes start from its snapshot.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use diagnostic::{Report, problem};
use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use rustix::fs::{Mode, OFlags};
use serde_json::{Value, json};
use tempfile::TempPath;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use wire::link::{Incoming, Link, Side};
use wire::machine::{NO_LIFELINE, OVER_VSOCK, REHEARSE, VSOCK_PORT};

use super::clone_memory::CloneMemory;
use super::jail::Jail;
use super::snapshot::Snapshot;
use super::{
    INITRAMFS, KERNEL, Monitor, OWN_DISK, Plan, SHARED_DISKS, Started, arch, check_kvm, disk, rehearsal,
};
use crate::{Access, Account, Mount};

/// Before it, vsock can die in a restored machine.
const LEAST_VERSION: [u32; 3] = [1, 16, 1];
pub(super) const BOOT_TIMEOUT: Duration = Duration::from_secs(30);
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(120);
/// For the guest to tidy up after its link, which each clone would otherwise do again.
const SETTLING: Duration = Duration::from_millis(500);
/// Asking again and again would slow what is waited for, so a pause is one part in this many of the wait so far.
const PAUSE_SHARE: u32 = 16;
const ANSWER_BYTES: usize = 16 << 10;

/// The one folder that Firecracker can write to.
const SOCKETS: &str = "/vm/sockets";
const STATE: &str = "/vm/state";
const MEMORY: &str = "/vm/memory";

/// Returns its version, if that is recent enough.
pub fn check_version(account: &Account, program: &Path) -> Result<String> {
    let said = Jail::new(account, program)
        .run(&["--version"])
        .with_context(|| format!("could not run {}", program.display()))?;
    let version = said.split_whitespace().nth(1).unwrap_or_default().trim_start_matches('v');
    let numbers: Vec<u32> = version.split(['.', '-']).map_while(|number| number.parse().ok()).collect();
    if numbers[..] < LEAST_VERSION[..] {
        let least = LEAST_VERSION.map(|number| number.to_string()).join(".");
        return Err(problem(
            format!(
                "{} is Firecracker {version:.20}, and steading needs {least} or later",
                program.display()
            ),
            "`steading doctor --fix` installs it; unset `firecracker` under [vm] to use that copy",
        ));
    }
    Ok(version.to_owned())
}

pub(super) async fn start(plan: &Plan<'_>) -> Result<Started> {
    let mut warning = None;
    if plan.vm.uses_snapshot && !plan.vm.disk.exists() {
        let snapshot = Snapshot::of(plan)?;
        let mut rehearsed = Ok(());
        if let Some(draft) = snapshot.draft().await? {
            rehearsed = take_snapshot(plan, &draft.files).await?.and(try_out(plan, &draft.files).await);
            draft.keep()?;
        }
        // It may be damaged, or from another processor. The next start makes a new one.
        match restore(plan, &snapshot, &plan.vm.disk).await {
            Ok((mut started, sockets)) => {
                started.0.warning = rehearsed
                    .err()
                    .map(|error| format!("clones of this image will be slower to start: {error:#}"));
                tokio::task::spawn_blocking(|| drop(sockets));
                return Ok(started);
            }
            Err(error) => {
                let cause = Report::of(&error).summary();
                warning =
                    Some(format!("the image's snapshot did not load, so this VM has booted afresh: {cause}"));
                snapshot.discard(&plan.vm.disk)?;
            }
        }
    }
    let (mut monitor, sockets, _initramfs) = boot(plan, &plan.vm.disk, None)?;
    let link = monitor.attend(BOOT_TIMEOUT, sockets.link()).await?;
    monitor.warning = warning;
    Ok((monitor, link))
}

/// Starts the VMM, which may later be saved to `snapshot`. The last result must live until the guest has answered.
pub(super) fn boot(
    plan: &Plan<'_>,
    own_disk: &Path,
    snapshot: Option<&Snapshot>,
) -> Result<(Monitor, Sockets, TempPath)> {
    check_version(&plan.spec.account, &plan.vm.monitor)?;
    let (mut jail, initramfs) = plan.boot_jail(own_disk)?;
    // Made here and bound one by one, so that the VMM cannot put links in their place.
    for file in snapshot.iter().flat_map(|snapshot| snapshot.mounts([STATE, MEMORY], Access::Writable)) {
        fs_err::write(&file.source, "")?;
        jail.mount(file);
    }
    let cache = if plan.spec.is_lasting { "Writeback" } else { "Unsafe" };
    let drive = |(n, path): (usize, &str)| json!({ "drive_id": format!("d{n}"), "path_on_host": path, "is_root_device": false, "is_read_only": path != OWN_DISK, "cache_type": cache });
    let kernel_arguments = if snapshot.is_some() && !plan.spec.is_lasting {
        let own = format!("{} {}", arch::FIRECRACKER_REBOOT, arch::NO_RESTORE_EVENT);
        plan.kernel_arguments(&own, &format!("{OVER_VSOCK} {REHEARSE}"))
    } else {
        plan.kernel_arguments(arch::FIRECRACKER_REBOOT, OVER_VSOCK)
    };
    let config = json!({
        "boot-source": { "kernel_image_path": KERNEL, "initrd_path": INITRAMFS, "boot_args": kernel_arguments },
        "drives": SHARED_DISKS.into_iter().chain([OWN_DISK]).enumerate().map(drive).collect::<Vec<_>>(),
        // Tracking lets a snapshot hold only the pages that were written.
        "machine-config": { "vcpu_count": plan.vm.cpus, "mem_size_mib": plan.memory_mib(), "track_dirty_pages": snapshot.is_some() },
        "vsock": { "guest_cid": 3, "uds_path": format!("{SOCKETS}/vsock") },
        "balloon": { "amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true },
    });
    let sockets = Sockets::new(plan)?;
    fs_err::write(sockets.0.path().join("config"), config.to_string())?;
    Ok((sockets.spawn(jail, &["--config-file", &format!("{SOCKETS}/config")])?, sockets, initramfs))
}

/// Of a guest that has only rehearsed: no workspace, no certificate, no placeholder. The inner result is the
/// rehearsal's, without which the snapshot works too.
async fn take_snapshot(plan: &Plan<'_>, snapshot: &Snapshot) -> Result<Result<()>> {
    let (mut monitor, sockets, _initramfs) = boot(plan, &snapshot.disk(), Some(snapshot))?;
    let (link, _) = monitor.attend(BOOT_TIMEOUT, sockets.link()).await?;
    let rehearsing = async move { Ok(rehearsal::play(&link, rehearsal::USE_TOOLS, &plan.spec.folder).await) };
    let rehearsed = monitor.attend(BOOT_TIMEOUT, rehearsing).await?;
    // The guest answers again once it has tidied up.
    let (link, mut incoming) = monitor.attend(BOOT_TIMEOUT, sockets.link()).await?;
    drop(link);
    incoming.next().await;
    tokio::time::sleep(SETTLING).await;
    save(&mut monitor, &sockets).await.context("could not take the image's snapshot")?;
    Ok(rehearsed)
}

/// Learns from one clone which pages all of them write.
async fn try_out(plan: &Plan<'_>, snapshot: &Snapshot) -> Result<()> {
    let disk = TempPath::try_from_path(snapshot.disk().with_extension("trial"))?;
    let ((mut monitor, (link, _)), sockets) = restore(plan, snapshot, &disk).await?;
    let learning = async {
        rehearsal::play(&link, rehearsal::DO_LITTLE, &plan.spec.folder).await?;
        sockets.memory().await?.written()
    };
    let written = monitor.attend(BOOT_TIMEOUT, learning).await?;
    monitor.end().await;
    snapshot.note_written_pages(&written)
}

/// Ends the VMM. Its file of memory gains the pages that have changed since it was loaded.
pub(super) async fn save(monitor: &mut Monitor, sockets: &Sockets) -> Result<()> {
    let saving = async {
        sockets.set_state("Paused").await?;
        let request = json!({ "snapshot_type": "Diff", "snapshot_path": STATE, "mem_file_path": MEMORY });
        sockets.call("PUT", "/snapshot/create", request).await
    };
    monitor.attend(SNAPSHOT_TIMEOUT, saving).await?;
    monitor.end().await;
    Ok(())
}

async fn restore(plan: &Plan<'_>, snapshot: &Snapshot, own_disk: &Path) -> Result<(Started, Sockets)> {
    let fill_disk = disk::begin_copy(&snapshot.disk(), own_disk)?;
    let (mut monitor, sockets) = spawn_for(plan, snapshot, own_disk, Access::ReadOnly)?;
    let restoring = async {
        let (filling, written) = (tokio::task::spawn_blocking(fill_disk), snapshot.written_pages());
        sockets.load(Access::ReadOnly).await?;
        // A host that forbids tracing forbids this too.
        let _ = sockets.memory().await.map(|memory| memory.copy(&written));
        filling.await??;
        sockets.set_state("Resumed").await?;
        Ok(Link::connect_at_once(sockets.dial(NO_LIFELINE).await?).await?)
    };
    let link = monitor.attend(BOOT_TIMEOUT, restoring).await?;
    Ok(((monitor, link), sockets))
}

/// Goes on from `snapshot`, where it can be saved again.
pub(super) async fn wake(plan: &Plan<'_>, snapshot: &Snapshot) -> Result<(Monitor, Sockets)> {
    let (mut monitor, sockets) = spawn_for(plan, snapshot, &plan.vm.disk, Access::Writable)?;
    monitor.attend(BOOT_TIMEOUT, sockets.load(Access::Writable)).await?;
    monitor.attend(BOOT_TIMEOUT, sockets.set_state("Resumed")).await?;
    Ok((monitor, sockets))
}

/// A VMM that can load `snapshot`.
fn spawn_for(
    plan: &Plan<'_>,
    snapshot: &Snapshot,
    own_disk: &Path,
    access: Access,
) -> Result<(Monitor, Sockets)> {
    let (mut jail, sockets) = (plan.jail(own_disk), Sockets::new(plan)?);
    snapshot.mounts([STATE, MEMORY], access).into_iter().for_each(|mount| jail.mount(mount));
    Ok((sockets.spawn(jail, &[])?, sockets))
}

/// The folder of one Firecracker's sockets. Once it is gone, nothing else can connect.
pub(super) struct Sockets(tempfile::TempDir);

impl Sockets {
    fn new(plan: &Plan<'_>) -> Result<Self> {
        check_kvm()?;
        Ok(Self(tempfile::tempdir_in(&plan.spec.folder)?))
    }

    fn spawn(&self, mut jail: Jail<'_>, more: &[&str]) -> Result<Monitor> {
        (jail.has_kvm, jail.has_own_filter) = (true, true);
        jail.mount(Mount::new(self.0.path(), SOCKETS, Access::Writable));
        // It logs to the console unless it is given a path, so its errors get one.
        let log = self.0.path().join("log");
        rustix::fs::mkfifoat(rustix::fs::CWD, &log, 0o600.into())?;
        let open =
            |access| rustix::fs::open(&log, access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
        let options = format!("--api-sock {SOCKETS}/api --log-path {SOCKETS}/log --level Warning");
        let arguments: Vec<_> = options.split(' ').chain(more.iter().copied()).collect();
        Monitor::spawn(jail, &arguments, (open(OFlags::RDONLY)?, open(OFlags::WRONLY)?), None)
    }

    async fn load(&self, access: Access) -> Result<()> {
        // The file is mapped, so clones share every page that they do not write.
        let memory = json!({ "backend_type": "File", "backend_path": MEMORY });
        let request = json!({ "snapshot_path": STATE, "mem_backend": memory, "track_dirty_pages": access == Access::Writable });
        self.call("PUT", "/snapshot/load", request).await
    }

    async fn set_state(&self, state: &str) -> Result<()> {
        self.call("PATCH", "/vm", json!({ "state": state })).await
    }

    async fn memory(&self) -> Result<CloneMemory> {
        let process = self.connect("api").await.peer_cred()?.pid().context("the VMM has no id here")?;
        CloneMemory::of(process, MEMORY)
    }

    async fn link(&self) -> Result<(Link, Incoming)> {
        Ok(Link::connect(self.dial(NO_LIFELINE).await?, Side::Host).await?)
    }

    pub(super) async fn dial(&self, lifeline: u64) -> Result<BufReader<UnixStream>> {
        // What follows the line waits for the guest to accept.
        let request = [format!("CONNECT {VSOCK_PORT}\n").as_bytes(), &lifeline.to_be_bytes()].concat();
        let began = Instant::now();
        loop {
            let mut stream = BufReader::new(self.connect("vsock").await);
            let mut answer = String::new();
            let asked = stream.write_all(&request).await;
            // It hangs up for as long as the guest does not listen.
            if asked.is_ok()
                && (&mut stream).take(32).read_line(&mut answer).await.is_ok()
                && answer.starts_with("OK ")
            {
                return Ok(stream);
            }
            pause(began).await;
        }
    }

    async fn call(&self, method: &str, path: &str, body: Value) -> Result<()> {
        let (mut api, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(self.connect("api").await)).await?;
        tokio::spawn(connection);
        let response = api
            .send_request(hyper::Request::builder().method(method).uri(path).body(body.to_string())?)
            .await?;
        if !response.status().is_success() {
            let body = Limited::new(response.into_body(), ANSWER_BYTES)
                .collect()
                .await
                .unwrap_or_default()
                .to_bytes();
            bail!("Firecracker refused {path}: {}", String::from_utf8_lossy(&body));
        }
        Ok(())
    }

    /// Waits until the socket is there. By descriptor: its path may be too long for a socket's, and a
    /// link in its place must not be followed.
    async fn connect(&self, name: &str) -> UnixStream {
        let began = Instant::now();
        loop {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            if let Ok(socket) = rustix::fs::open(self.0.path().join(name), flags, Mode::empty())
                && let Ok(stream) =
                    UnixStream::connect(PathBuf::from(format!("/proc/self/fd/{}", socket.as_raw_fd()))).await
            {
                return stream;
            }
            pause(began).await;
        }
    }
}

async fn pause(began: Instant) {
    tokio::time::sleep((began.elapsed() / PAUSE_SHARE).max(Duration::from_micros(500))).await;
}
