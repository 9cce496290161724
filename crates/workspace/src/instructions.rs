//! The project's standing instructions for agents.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sandbox::secret_files::{self, Among};
use wire::conversation::Instructions;
use wire::path::RelativePath;

use crate::Project;
use crate::project::relative_to;

/// In each folder the first of these counts.
const NAMES: [&str; 2] = ["agents.md", "claude.md"];
const MOST_BYTES: usize = 64 << 10;
const TEXT_BYTES: u64 = 1 << 20;

impl Project {
    /// From the root down to the user's folder. They are read here so that the first model request
    /// need not wait for the copy.
    pub fn instructions(&self) -> Vec<Instructions> {
        let folders = self.directory.ancestors().take_while(|folder| folder.starts_with(&self.root));
        let mut found: Vec<_> = folders.filter_map(|folder| self.instructions_in(folder)).collect();
        found.reverse();
        found
    }

    fn instructions_in(&self, folder: &Path) -> Option<Instructions> {
        let mut names: Vec<_> = folder.read_dir().ok()?.flatten().map(|entry| entry.file_name()).collect();
        names.retain(|name| NAMES.iter().any(|wanted| name.eq_ignore_ascii_case(wanted)));
        names.sort_by_key(|name| (name.to_ascii_lowercase(), name.clone()));
        names.iter().find_map(|name| self.read_instructions(&folder.join(name)))
    }

    /// A file of the project's, named from the user's folder.
    pub fn read_text(&self, name: &str) -> Result<String> {
        let path = self.directory.join(name);
        let real = self
            .admitted(&path)
            .with_context(|| format!("{name} is not a file that a sandbox of this project would hold"))?;
        ensure!(real.metadata()?.len() <= TEXT_BYTES, "{name} is larger than 1 MiB");
        let text =
            std::fs::read_to_string(real).with_context(|| format!("could not read {name} as UTF-8 text"))?;
        Ok(text_file::plain(&text))
    }

    /// A symlink must not lead the model to anything that the sandbox would not hold.
    fn admitted(&self, path: &Path) -> Option<PathBuf> {
        let real = path.canonicalize().ok().filter(|real| real.is_file())?;
        let is_markdown = real.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("md"));
        let is_secret = |path: RelativePath| {
            let is_in_secret_folder =
                path.as_bytes().split(|&byte| byte == b'/').any(secret_files::is_secret_folder);
            is_in_secret_folder || !is_markdown && secret_files::is_secret_file(&real, Among::OwnFiles)
        };
        (!relative_to(&self.root, &real).is_none_or(is_secret)).then_some(real)
    }

    fn read_instructions(&self, path: &Path) -> Option<Instructions> {
        let real = self.admitted(path)?;
        let mut bytes = Vec::new();
        std::fs::File::open(real).ok()?.take(MOST_BYTES as u64).read_to_end(&mut bytes).ok()?;
        let mut text = text_file::plain(&String::from_utf8_lossy(&bytes));
        if bytes.len() == MOST_BYTES {
            text += "\n[Cut here. Read the file for the rest.]";
        }
        let file = path.strip_prefix(&self.root).ok()?.display().to_string();
        (!text.trim().is_empty()).then_some(Instructions { file, text })
    }
}
