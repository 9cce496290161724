//! The images that are kept. A name is a link to an image's folder; one with no name and no user is removed.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use diagnostic::Advise;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use sandbox::vm::disk::{self, Exception};
use sandbox::{Account, Image};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::workshop::{Workshop, remove_unless_held, take_turn};
use crate::{Draft, Progress};

const DETAILS_FILE: &str = "image.json";
const OWNERS_FILE: &str = "owners.json";
const ESCAPED: &AsciiSet = &CONTROLS.add(b'/');
const NAME_BYTES: usize = 200;

pub struct Shelf {
    folder: PathBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Details {
    /// For people: where it came from.
    pub origin: String,
    /// A hash of all that it was made from. The same again needs no work.
    pub key: String,
    pub environment: BTreeMap<String, String>,
    pub bytes: u64,
    pub made: SystemTime,
}

/// A file's name, owner, group and mode, where the host's copy cannot hold them.
pub(crate) type Owned = (Vec<u8>, u32, u32, u32);

pub fn check_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-:/@".contains(c);
    ensure!(
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(is_plain)
            && name.len() <= NAME_BYTES,
        "an image's name starts with a letter or digit, and has up to {NAME_BYTES} of those and of . _ - : / @"
    );
    Ok(())
}

impl Shelf {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub fn draft(&self) -> Result<Draft> {
        sandbox::vm::arch::check()?;
        Draft::new(Workshop::new(&self.folder)?)
    }

    /// Every name, with the id of its image.
    pub fn names(&self) -> BTreeMap<String, String> {
        let named = |entry: std::fs::DirEntry| {
            let name = percent_decode_str(entry.file_name().to_str()?).decode_utf8().ok()?.into_owned();
            Some((name, entry.path().read_link().ok()?.file_name()?.to_str()?.to_owned()))
        };
        self.folder.join("names").read_dir().into_iter().flatten().flatten().filter_map(named).collect()
    }

    pub fn named(&self, name: &str) -> Result<Option<Image>> {
        let Ok(target) = self.link(name).read_link() else { return Ok(None) };
        let opened = self.open(&target.file_name().unwrap_or_default().to_string_lossy());
        opened
            .map(Some)
            .with_context(|| format!("the image {name} is damaged"))
            .hint(format!("remove it with `steading image rm {name}`"))
    }

    pub fn open(&self, id: &str) -> Result<Image> {
        let folder = self.folder.join(id);
        let hold = fs_err::File::open(&folder)?.into_file();
        hold.lock_shared()?;
        Ok(Image {
            id: id.to_owned(),
            environment: self.details(id)?.environment,
            folder,
            hold: Arc::new(hold),
        })
    }

    pub fn details(&self, id: &str) -> Result<Details> {
        load(&self.folder.join(id).join(DETAILS_FILE))
    }

    /// The newest image that was made from exactly this.
    pub fn with_key(&self, key: &str) -> Option<Image> {
        let made = self
            .ids()
            .into_iter()
            .filter_map(|id| Some((self.details(&id).ok().filter(|details| details.key == key)?.made, id)));
        self.open(&made.max()?.1).ok()
    }

    /// It has no name yet, so it lasts only as long as the result.
    pub fn keep(&self, mut draft: Draft, origin: String, key: String) -> Result<Image> {
        let (owners, bytes) = draft.finish()?;
        let Draft { workshop, environment, .. } = draft;
        let details = Details { origin, key, environment, bytes, made: SystemTime::now() };
        fs_err::write(workshop.folder.join(OWNERS_FILE), serde_json::to_vec(&owners)?)?;
        fs_err::write(workshop.folder.join(DETAILS_FILE), serde_json::to_vec_pretty(&details)?)?;
        let id = format!("{:012x}", fastrand::u64(..1 << 48));
        let folder = self.folder.join(&id);
        let hold = Arc::new(workshop.finish(&folder)?);
        Ok(Image { id, folder, environment: details.environment, hold })
    }

    /// Takes the name from any image that has it, in one step.
    pub fn name(&self, name: &str, image: &Image) -> Result<()> {
        let (link, draft) = (self.link(name), image.folder.join(format!("name-{}", std::process::id())));
        link.parent().map_or(Ok(()), fs_err::create_dir_all)?;
        fs_err::os::unix::fs::symlink(Path::new("..").join(&image.id), &draft)?;
        Ok(fs_err::rename(draft, link)?)
    }

    pub fn unname(&self, name: &str) -> Result<()> {
        Ok(fs_err::remove_file(self.link(name))?)
    }

    /// Removes the images that have no name, are not `needed`, and are not in use. Returns how many are
    /// left without a name.
    pub fn sweep(&self, needed: &[String]) -> Result<usize> {
        let (mut left, ids) = (0, self.ids());
        // Whoever names an image holds it until then, so it is tested before the names are read.
        let is_free =
            |id: &String| File::open(self.folder.join(id)).is_ok_and(|folder| folder.try_lock().is_ok());
        let free: Vec<_> = ids.iter().map(is_free).collect();
        let names = self.names();
        for (id, is_free) in ids.iter().zip(free).filter(|(id, _)| !names.values().any(|named| named == *id))
        {
            left +=
                usize::from(!is_free || needed.contains(id) || !remove_unless_held(&self.folder.join(id))?);
        }
        Ok(left)
    }

    /// Makes the image's disk, if this is the first time that a VM needs it.
    pub fn prepare_disk(&self, image: &Image, account: &Account) -> Result<()> {
        if image.disk().exists() {
            return Ok(());
        }
        let _turn = take_turn(&image.folder.join("lock"), "the image's disk")?;
        if image.disk().exists() {
            return Ok(());
        }
        let _progress = Progress::waiting("Making the image's disk");
        let exception = |(name, user, group, mode): Owned| Exception {
            path: std::ffi::OsString::from_vec(name).into(),
            owner: (user, group),
            mode,
        };
        let exceptions: Vec<_> = owners(image)?.into_iter().map(exception).collect();
        disk::create_from(account, &image.root(), wire::machine::IMAGE_LABEL, &exceptions, &image.disk())
    }

    fn ids(&self) -> Vec<String> {
        let names = self
            .folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|entry| entry.file_name().into_string());
        names.filter(|name| name.bytes().all(|b| b.is_ascii_hexdigit())).collect()
    }

    fn link(&self, name: &str) -> PathBuf {
        self.folder.join("names").join(utf8_percent_encode(name, ESCAPED).to_string())
    }
}

pub(crate) fn owners(image: &Image) -> Result<Vec<Owned>> {
    load(&image.folder.join(OWNERS_FILE))
}

fn load<T: DeserializeOwned>(file: &Path) -> Result<T> {
    serde_json::from_slice(&fs_err::read(file)?).with_context(|| format!("{} is damaged", file.display()))
}
