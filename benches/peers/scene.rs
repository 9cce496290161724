//! Scratch folders, and commands that run in them with nothing of the user's but their tools.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::table::milliseconds;

pub const STEADING: &str = env!("CARGO_BIN_EXE_steading");

pub struct Scene {
    folder: TempDir,
    /// A repository of ten files.
    pub small: PathBuf,
}

impl Scene {
    pub fn new() -> Result<Self> {
        // Not in /tmp, which is often in memory, and not in this repository.
        let folder = TempDir::with_prefix_in("steading-bench-", "/var/tmp")?;
        let scene = Self { small: folder.path().join("small"), folder };
        scene.write("home/.gitconfig", "[user]\nname = Bench\nemail = bench@example.test\n")?;
        scene.repository("small", 10, 0)?;
        Ok(scene)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.path(name);
        fs_err::create_dir_all(path.parent().context("no folder")?)?;
        Ok(fs_err::write(path, text)?)
    }

    /// It has a listed model's name, so that the table of prices is loaded as it would be.
    pub fn model(&self, api: &str, url: &str) -> Result<()> {
        let provider = format!("[providers.bench]\napi = '{api}'\nbase_url = '{url}/v1'\n");
        self.write("steading/config.toml", &format!("model = 'bench/gpt-5'\n{provider}"))
    }

    /// Files of 0.1 to 8 KB, ten to a folder.
    pub fn repository(&self, name: &str, sources: usize, ignored: usize) -> Result<PathBuf> {
        let mut random = fastrand::Rng::with_seed(1);
        for (top, count) in [("src", sources), ("node_modules", ignored)] {
            for n in 0..count {
                let text: String =
                    (0..random.usize(4..300)).map(|line| format!("export const v{line} = {n};\n")).collect();
                self.write(&format!("{name}/{top}/p{}/m{}/f{n}.js", n / 100, n / 10), &text)?;
            }
        }
        self.write(&format!("{name}/.gitignore"), "node_modules/\n")?;
        let folder = self.path(name);
        time(self.command("sh", &folder).args([
            "-c",
            "git init -q && git add . && git -c gc.auto=0 commit -qm first && git gc -q && sync",
        ]))?;
        Ok(folder)
    }

    pub fn command(&self, program: &str, folder: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default()).current_dir(folder);
        command.env("STEADING_HOME", self.path("steading"));
        // Steading gets the real home, so that it has the user's toolchains and caches to mount.
        let real_home = std::env::home_dir().filter(|_| program == STEADING);
        command.env("HOME", real_home.unwrap_or_else(|| self.path("home")));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        command
    }
}

/// In milliseconds. The command must succeed.
pub fn time(command: &mut Command) -> Result<f64> {
    let began = Instant::now();
    let output = command
        .output()
        .with_context(|| format!("could not run {command:?}; scripts/bench installs the peers"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(milliseconds(began.elapsed()))
}
