//! Firecracker sandboxes, beside Firecracker alone. `scripts/bench-vm` prepares the images and runs this.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value, json};

use crate::memory;
use crate::scene::{Scene, time};
use crate::table::{self, geometric_mean, median, milliseconds};

/// An emulated host's speed can change twofold from one second to the next.
const ROUNDS: usize = 60;
const COLD_BOOTS: usize = 3;
const CLONES: usize = 10;
/// Long enough for a machine to settle after its start.
const IDLING: Duration = Duration::from_secs(20);
const STALL: Timespec = Timespec { tv_sec: 20, tv_nsec: 0 };
const MEMORY_MIB: u32 = 2048;
/// It prints `ran` once it has run.
const COMMAND: [&str; 2] = ["/bin/echo", "ran"];

/// The least that can run a command of the same image: a shell on the serial port.
const BARE_INIT: &str = "#!/busybox sh
/busybox mkdir /dev /image; /busybox mount -t devtmpfs dev /dev
for module in /boot/*; do /busybox insmod $module; done
/busybox mount -t ext4 -o ro /dev/vda /image; /busybox stty -echo
exec /busybox chroot /image /bin/sh -c 'echo booted; while read -r command; do $command; done'
";

pub fn compare(scene: &Scene) -> Result<()> {
    let assets = PathBuf::from(std::env::var_os("STEADING_VM_ASSETS").context("run scripts/bench-vm")?);
    // By its path, or it would be looked for in a fork of this process, which a bare restore is spared.
    let executable = std::env::var("STEADING_TEST_EXECUTABLE").context("run scripts/bench-vm")?;
    let empty = scene.path("empty");
    fs_err::create_dir(&empty)?;
    let configure = |snapshots: bool| {
        scene.write(
            "steading/config.toml",
            &format!("sandbox = {{ cpus = 2, memory = '{MEMORY_MIB} MiB' }}\nvm.snapshots = {snapshots}\n"),
        )
    };
    configure(true)?;
    for shared in ["images", "vm"] {
        std::os::unix::fs::symlink(assets.join(shared), scene.path("steading").join(shared))?;
    }
    let steading = |project: &Path, image: &str, command: &[&str]| {
        let mut steading = scene.command(&executable, project);
        steading.args(["exec", "--sandbox", "firecracker", "--image", image, "--"]).args(command);
        steading.stdin(Stdio::piped()).stdout(Stdio::piped());
        anyhow::Ok(steading)
    };
    let start = |project, image| {
        let (mut steading, began) = (steading(project, image, &COMMAND)?, Instant::now());
        let mut child = steading.spawn()?;
        wait_for(&mut child, "ran")?;
        let ran = began.elapsed();
        finish(child).map(|()| [ran, began.elapsed()].map(milliseconds))
    };
    let bare = Bare::snapshot(scene, &assets)?;
    let starts: [&dyn Fn() -> Result<[f64; 2]>; _] = [
        &|| start(&scene.small, "base"),
        &|| start(&scene.small, "large"),
        &|| start(&empty, "base"),
        &|| bare.restore().map(|ran| [ran; 2]),
    ];
    // The first takes the snapshot, and the second fills the caches.
    starts.iter().chain(&starts).try_for_each(|start| start().map(drop))?;

    let (mut rounds, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
    for _ in 0..ROUNDS {
        // In turns, so that all feel the same load, and shuffled, since each leaves the next some tidying up.
        let (mut order, mut times) = ([0, 1, 2, 3], starts.map(|_| [0.0; 2]));
        random.shuffle(&mut order);
        match order.into_iter().try_for_each(|n| starts[n]().map(|time| times[n] = time)) {
            Ok(()) => rounds.push([times[0][0], times[0][1], times[1][0], times[2][0], times[3][0]]),
            // An emulated host with two processors spoils about one restore in a hundred, bare or not.
            Err(error) => println!("A round is left out: {error:#}"),
        }
    }
    ensure!(rounds.len() >= ROUNDS * 3 / 4, "too many rounds have failed");
    let [warm, whole, large, without_project, restore] =
        std::array::from_fn(|n| geometric_mean(rounds.iter().map(|round| round[n])));
    configure(false)?;
    let cold = median((0..COLD_BOOTS).map(|_| Ok(start(&scene.small, "base")?[0])).collect::<Result<_>>()?);
    configure(true)?;
    let measure = "Warm start to the end of the first command, ms";
    table::heading("Firecracker");
    table::compare(measure, warm, "Our cold boot", cold, 0.25);
    table::compare(measure, warm, "A bare restore", restore, 2.0);
    table::compare("The same in an empty folder, ms", without_project, "A bare restore", restore, 2.0);
    table::compare("The same with a 2 GB image, ms", large, "The 250 MB image", warm, 1.1);
    table::alone("The whole of `exec`, with its clean-up, ms", whole);
    let [ours, bare] = [0, 4].map(|n| median(rounds.iter().map(|round| round[n]).collect()));
    table::compare("The warm start's median, ms", ours, "A bare restore's", bare, 2.0);

    let idle = |_| {
        let mut clone =
            steading(&scene.small, "base", &["sh", "-c", "echo idle; read -r _ || :"])?.spawn()?;
        wait_for(&mut clone, "idle").map(|()| clone)
    };
    let largest = || {
        let clones = (0..CLONES).map(idle).collect::<Result<Vec<_>>>()?;
        std::thread::sleep(IDLING);
        let private = clones.iter().map(|clone| memory::private_of_tree(clone.id())).fold(0.0, f64::max);
        clones.into_iter().try_for_each(finish).map(|()| private)
    };
    let private = largest().or_else(|error| {
        println!("The clones are started again: {error:#}");
        largest()
    })?;
    table::compare("Private memory of the largest of ten idle clones, MiB", private, "The limit", 32.0, 1.0);
    Ok(())
}

/// A warning may say that it was no clone.
fn finish(steading: Child) -> Result<()> {
    let Output { status, stderr, .. } = steading.wait_with_output()?;
    ensure!(status.success() && stderr.is_empty(), "{status}: {}", String::from_utf8_lossy(&stderr));
    Ok(())
}

pub fn wait_for(child: &mut Child, text: &str) -> Result<()> {
    let lines = BufReader::new(child.stdout.as_mut().context("it has no output")?).lines();
    if lines.map_while(Result::ok).any(|line| line.trim() == text) {
        return Ok(());
    }
    let errors = child.stderr.take().map(std::io::read_to_string).transpose()?;
    anyhow::bail!("it ended before it said {text:?}: {}", errors.unwrap_or_default())
}

/// A snapshot of the same kernel, image and size of machine, with nothing of steading in it or around it.
struct Bare(PathBuf);

impl Bare {
    fn snapshot(scene: &Scene, assets: &Path) -> Result<Self> {
        let (bare, kernel) = (Self(scene.path("bare")), assets.join("vm/kernel"));
        scene.write("bare/root/init", BARE_INIT)?;
        let pack = "cd root; chmod +x init; cp -r \"$0/boot\" \"$(command -v busybox)\" .; find . | busybox cpio -o -H newc > ../initramfs";
        time(scene.command("sh", &bare.0).args(["-ec", pack]).arg(&kernel))?;
        let arguments = "console=ttyS0 quiet panic=-1 reboot=k mitigations=off init_on_alloc=0 transparent_hugepage=madvise cryptomgr.notests i8042.noaux";
        let config = json!({
            "boot-source": { "kernel_image_path": kernel.join("vmlinux"), "initrd_path": "initramfs", "boot_args": arguments },
            "drives": [{ "drive_id": "image", "path_on_host": assets.join("images/names/base/disk"), "is_root_device": false, "is_read_only": true }],
            "machine-config": { "vcpu_count": 2, "mem_size_mib": MEMORY_MIB, "track_dirty_pages": true },
        });
        scene.write("bare/config", &config.to_string())?;
        let mut firecracker = bare.spawn(&["--config-file", "config"])?;
        wait_for(&mut firecracker, "booted")?;
        // Otherwise each restore would finish what the boot has left to do.
        std::thread::sleep(Duration::from_secs(1));
        bare.call("PATCH /vm", json!({ "state": "Paused" }))?;
        bare.call(
            "PUT /snapshot/create",
            json!({ "snapshot_type": "Diff", "snapshot_path": "state", "mem_file_path": "memory" }),
        )?;
        firecracker.kill().and_then(|()| firecracker.wait())?;
        Ok(bare)
    }

    /// Milliseconds from its start to the end of the command.
    fn restore(&self) -> Result<f64> {
        let began = Instant::now();
        let mut firecracker = self.spawn(&[])?;
        let memory = json!({ "backend_type": "File", "backend_path": "memory" });
        self.call(
            "PUT /snapshot/load",
            json!({ "snapshot_path": "state", "mem_backend": memory, "resume_vm": true }),
        )?;
        writeln!(firecracker.stdin.as_mut().context("it has no input")?, "{}", COMMAND.join(" "))?;
        let output = firecracker.stdout.as_ref().context("it has no output")?;
        let has_output = poll(&mut [PollFd::new(output, PollFlags::IN)], Some(&STALL))? > 0;
        let (ran, took) = (has_output.then(|| wait_for(&mut firecracker, "ran")), began.elapsed());
        firecracker.kill().and_then(|()| firecracker.wait())?;
        ran.context("a bare restore has stalled")?.map(|()| milliseconds(took))
    }

    fn spawn(&self, arguments: &[&str]) -> Result<Child> {
        let _ = std::fs::remove_file(self.0.join("api"));
        let mut command = Command::new("firecracker");
        command.args(["--api-sock", "api", "--level", "Error"]).args(arguments).current_dir(&self.0);
        Ok(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?)
    }

    fn call(&self, request: &str, body: Value) -> Result<()> {
        let connect = |_| {
            UnixStream::connect(self.0.join("api"))
                .inspect_err(|_| std::thread::sleep(Duration::from_millis(2)))
                .ok()
        };
        let (mut api, body, mut status) =
            ((0..5000).find_map(connect).context("Firecracker does not listen")?, body.to_string(), [0; 12]);
        api.write_all(
            format!("{request} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
        )?;
        api.read_exact(&mut status)?;
        ensure!(status.ends_with(b"204"), "Firecracker refused {request}");
        Ok(())
    }
}
