//! Skills, in the Agent Skills format. The prompt has only their names and descriptions.

mod front_matter;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use diagnostic::Report;
use sandbox::secret_files::{self, Among};

use crate::cli::Grants;
use crate::home::Home;
use crate::session::{Running, Setting};

const MOST_BYTES: u64 = 256 << 10;
const PROJECT_FOLDERS: [&str; 2] = [".claude/skills", ".agents/skills"];
const BUILT_IN: [&str; 6] = [
    include_str!("../skills/code-review/SKILL.md"),
    include_str!("../skills/debugging/SKILL.md"),
    include_str!("../skills/github/SKILL.md"),
    include_str!("../skills/notes/SKILL.md"),
    include_str!("../skills/notion/SKILL.md"),
    include_str!("../skills/web-research/SKILL.md"),
];

pub struct Skills {
    skills: BTreeMap<String, Skill>,
    /// Why each that was skipped was.
    pub complaints: Vec<String>,
    is_delivered: Cell<bool>,
}

pub struct Skill {
    pub name: String,
    description: String,
    body: String,
    /// What the person is asked to grant when it is loaded.
    pub needs: Grants,
    place: Place,
}

enum Place {
    BuiltIn,
    /// It is delivered.
    Host(PathBuf),
    /// From the root. The workspace has it already.
    Project(PathBuf),
}

impl Skills {
    /// Of two with one name, the project's beats the agent's, which beats the user's, which beats ours.
    pub fn read(home: &Home, root: &Path) -> Self {
        let own = ["skills", "agents/default/skills"].map(|folder| (home.settings.join(folder), None));
        Self::from(
            own.into_iter().chain(PROJECT_FOLDERS.map(|folder| (root.join(folder), Some(root)))),
            |_| true,
        )
    }

    /// A shelf with a root is in the workspace. `is_wanted` is asked of each skill's folder.
    pub fn from<'a>(
        shelves: impl Iterator<Item = (PathBuf, Option<&'a Path>)>,
        is_wanted: impl Fn(&Path) -> bool,
    ) -> Self {
        let built_in = BUILT_IN.iter().flat_map(|text| front_matter::parse(text, "", Place::BuiltIn));
        let mut all = Self {
            skills: built_in.map(|skill| (skill.name.clone(), skill)).collect(),
            complaints: Vec::new(),
            is_delivered: Cell::new(false),
        };
        for (folder, root) in shelves {
            let mut folders: Vec<_> =
                folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
            folders.retain(|folder| {
                folder.is_dir()
                    && is_wanted(folder)
                    && !folder.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b".")
            });
            folders.sort();
            for folder in folders {
                match read_one(&folder, root) {
                    Ok(skill) => drop(all.skills.insert(skill.name.clone(), skill)),
                    Err(error) => all.complaints.push(format!(
                        "the skill in {} is skipped: {}",
                        folder.display(),
                        Report::of(&error).summary()
                    )),
                }
            }
        }
        all
    }

    pub fn catalog(&self) -> Vec<(String, String)> {
        self.skills.values().map(|skill| (skill.name.clone(), skill.description.clone())).collect()
    }

    pub fn named(&self, name: &str) -> Result<&Skill, String> {
        self.skills.get(&name.to_lowercase()).ok_or_else(|| format!("there is no skill named {name:?}"))
    }

    pub fn instructions(&self, skill: &Skill, setting: &Setting) -> String {
        let folder = match &skill.place {
            Place::BuiltIn => return skill.body.clone(),
            Place::Host(_) => shelf(setting).join(&skill.name),
            Place::Project(folder) => setting.root.join(folder),
        };
        format!("{}\n\n[The files that it names are in {}]", skill.body, folder.display())
    }

    /// Copies the user's skills in, unless that has been done since they were read.
    pub async fn deliver(&self, running: &Running<'_>) -> Result<()> {
        if self.is_delivered.replace(true) {
            return Ok(());
        }
        let shelf = shelf(&running.setting()?);
        let own = |skill: &Skill| {
            if let Place::Host(folder) = &skill.place {
                Some((folder.clone(), shelf.join(&skill.name)))
            } else {
                None
            }
        };
        let folders: Vec<_> = self.skills.values().filter_map(own).collect();
        if folders.is_empty() {
            return Ok(());
        }
        let is_harmless = |path: &Path, metadata: &std::fs::Metadata| {
            !(path.ends_with(".git")
                || metadata.is_file() && secret_files::is_secret_file(path, Among::OwnFiles))
        };
        let fill = move |packer: &mut tree::Packer<_>| {
            folders.iter().try_for_each(|(source, target)| packer.add(source, target, &is_harmless))
        };
        workspace::send_files(&running.sandbox.link, fill)
            .await
            .context("could not copy the skills into the sandbox")
    }
}

fn shelf(setting: &Setting) -> PathBuf {
    setting.temporary.join("steading/skills")
}

/// With a `root`, the skill is a project's, whose links must not lead the model to anything outside it.
fn read_one(folder: &Path, root: Option<&Path>) -> Result<Skill> {
    let mut files = fs_err::read_dir(folder)?.flatten().map(|entry| entry.path());
    let file = files
        .find(|file| file.file_name().is_some_and(|name| name.eq_ignore_ascii_case("SKILL.md")))
        .context("it has no SKILL.md")?;
    let (real, file) = (fs_err::canonicalize(folder)?, fs_err::canonicalize(file)?);
    let place = match root {
        Some(root) => Place::Project(
            real.strip_prefix(root)
                .ok()
                .filter(|_| file.starts_with(root))
                .context("it links out of the project")?
                .to_owned(),
        ),
        None => Place::Host(real),
    };
    ensure!(
        file.is_file() && file.metadata()?.len() <= MOST_BYTES,
        "its SKILL.md is not a file of at most {} KiB",
        MOST_BYTES >> 10
    );
    let text = std::fs::read_to_string(file).context("its SKILL.md could not be read as UTF-8")?;
    front_matter::parse(&text, &folder.file_name().unwrap_or_default().to_string_lossy(), place)
}
