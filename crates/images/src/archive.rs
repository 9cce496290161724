//! `image import`: a root file system, or what `docker save` and its kin write. And what those share with a
//! registry: manifests, and an image's configuration.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sandbox::Image;
use sandbox::vm::arch;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Draft, Progress, Shelf};

pub(crate) const JSON_BYTES: u64 = 4 << 20;
/// How deep lists of manifests may nest.
pub(crate) const INDEX_DEPTH: usize = 3;

/// Either an image's manifest, or a list of them.
#[derive(Deserialize)]
pub(crate) struct Manifest {
    #[serde(default)]
    manifests: Vec<Descriptor>,
    pub(crate) config: Option<Descriptor>,
    #[serde(default)]
    pub(crate) layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
pub(crate) struct Descriptor {
    pub(crate) digest: Sha256,
    pub(crate) size: u64,
    platform: Option<Platform>,
}

/// In lower-case hex, so it is safe in a path or a URL.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Sha256(pub(crate) String);

#[derive(Deserialize)]
struct Platform {
    architecture: String,
    os: String,
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    rootfs: Rootfs,
}

#[derive(Deserialize)]
struct Settings {
    #[serde(rename = "Env")]
    environment: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Rootfs {
    diff_ids: Vec<Sha256>,
}

/// One image of a `docker save` archive.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    layers: Vec<PathBuf>,
}

impl TryFrom<String> for Sha256 {
    type Error = &'static str;

    fn try_from(digest: String) -> Result<Self, Self::Error> {
        let hash = digest
            .strip_prefix("sha256:")
            .filter(|hash| hash.len() == 64 && hash.bytes().all(|b| b.is_ascii_hexdigit()));
        hash.map(|hash| Self(hash.to_lowercase())).ok_or("a digest is not SHA-256")
    }
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == arch::NAME
    }
}

impl Manifest {
    /// Of a list, the manifest for this machine.
    pub(crate) fn choose(&self) -> Result<&Descriptor> {
        let ours = self.manifests.iter().find(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
        ours.with_context(|| format!("it holds no image for linux/{}", arch::NAME))
    }
}

impl Config {
    pub(crate) fn check(&self, layers: usize) -> Result<()> {
        let Platform { architecture, os } = &self.platform;
        ensure!(
            self.platform.is_ours(),
            "it is for {os:.20}/{architecture:.20}, and this machine is linux/{}",
            arch::NAME
        );
        ensure!(
            self.rootfs.diff_ids.len() == layers,
            "its manifest and its configuration disagree about its layers"
        );
        Ok(())
    }

    pub(crate) fn unpack(&self, layers: Vec<std::fs::File>, draft: &mut Draft) -> Result<()> {
        self.check(layers.len())?;
        let sizes = layers.iter().map(|layer| Ok(layer.metadata()?.len())).sum::<Result<u64>>()?;
        let progress = Progress::bytes("Unpacking the layers", Some(sizes));
        for (n, (layer, Sha256(expected))) in layers.into_iter().zip(&self.rootfs.diff_ids).enumerate() {
            let hash = draft
                .add_layer(progress.counting(layer))
                .with_context(|| format!("layer {} cannot be used", n + 1))?;
            ensure!(hash == *expected, "layer {} is damaged: its checksum is wrong", n + 1);
        }
        let variables = self.config.iter().flat_map(|settings| &settings.environment).flatten();
        let variables = variables
            .filter(|variable| !variable.contains('\0'))
            .filter_map(|variable| variable.split_once('='));
        draft.environment =
            variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect::<BTreeMap<_, _>>();
        Ok(())
    }
}

pub(crate) fn parse<T: DeserializeOwned>(source: impl Read, what: &str) -> Result<T> {
    serde_json::from_reader(std::io::BufReader::new(source.take(JSON_BYTES)))
        .with_context(|| format!("its {what} is not valid"))
}

impl Shelf {
    /// `size` is that of `source`, where it is known.
    pub fn import(&self, source: impl Read, size: Option<u64>, origin: String) -> Result<Image> {
        let (mut outer, progress) = (self.draft()?, Progress::bytes("Unpacking", size));
        let key = outer.add_layer(progress.counting(source))?;
        drop(progress);
        if let Some(same) = self.with_key(&key) {
            return Ok(same);
        }
        let Some(Saved { config, layers }) = saved_image(&outer)? else {
            return self.keep(outer, origin, key);
        };
        let read = |name: &PathBuf| outer.tree.read(name).with_context(|| format!("it lacks {name:?}"));
        let (config, mut draft) = (parse::<Config>(read(&config)?, "configuration")?, self.draft()?);
        config.unpack(layers.iter().map(read).collect::<Result<_>>()?, &mut draft)?;
        self.keep(draft, origin, key)
    }
}

/// `None` for a plain root file system.
fn saved_image(archive: &Draft) -> Result<Option<Saved>> {
    let tree = &archive.tree;
    if tree.has("bin") || tree.has("usr") {
        return Ok(None);
    }
    if let Ok(list) = tree.read("manifest.json".as_ref()) {
        let mut images: Vec<Saved> = parse(list, "manifest.json")?;
        ensure!(images.len() == 1, "it holds {} images; save only one", images.len());
        return Ok(images.pop());
    }
    let Ok(index) = tree.read("index.json".as_ref()) else { return Ok(None) };
    let blob = |descriptor: &Descriptor| Path::new("blobs/sha256").join(&descriptor.digest.0);
    let mut manifest: Manifest = parse(index, "index.json")?;
    for _ in 0..INDEX_DEPTH {
        manifest = parse(tree.read(&blob(manifest.choose()?)).context("it lacks its manifest")?, "manifest")?;
        if let Some(config) = &manifest.config {
            return Ok(Some(Saved {
                config: blob(config),
                layers: manifest.layers.iter().map(blob).collect(),
            }));
        }
    }
    anyhow::bail!("its lists of manifests nest too deep")
}
