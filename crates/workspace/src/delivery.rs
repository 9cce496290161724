//! Brings a workspace into a sandbox that shares no folder with the host.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use sandbox::{Access, Mount};
use serde::de::DeserializeOwned;
use wire::checkpoint::Stamp;
use wire::link::{Link, Stream};
use wire::machine::{Delivery, Question, Stamps};
use wire::{Open, frame, limits};

use crate::checkpoint::patiently;
use crate::copy::Uncopied;
use crate::project::locate;
use crate::{Manifest, Storage, remove_tree};

/// A copy that takes the place of a mount.
pub struct Parcel {
    mount: Mount,
    /// The host's paths below it that stay out.
    hidden: HashSet<PathBuf>,
    uncopied: Option<Uncopied>,
}

impl Parcel {
    pub fn of(mount: &Mount, hidden: Vec<PathBuf>) -> Self {
        Self { mount: mount.clone(), hidden: hidden.into_iter().collect(), uncopied: None }
    }

    pub(crate) fn with(self, uncopied: Option<Uncopied>) -> Self {
        Self { uncopied, ..self }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("could not copy the project into the sandbox")]
pub struct Undelivered;

/// Files that have been sent, but are perhaps not on the guest's disk yet.
#[must_use]
pub struct Delivered(Stream);

impl Delivered {
    async fn on_disk(&mut self) -> Result<()> {
        self.hear().await
    }

    async fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        patiently(frame::receive::<Result<T, String>>(&mut self.0))
            .await?
            .map_err(|reason| anyhow!("{reason:.300}"))
    }
}

/// Returns once the files are in place, and the manifest has the stamps that they have there.
/// With `may_wait`, they can take a second more to reach the disk, so that a command starts sooner. Once that
/// has written anything, the guest holds its output back until the result is dropped.
pub async fn deliver(
    link: &Link,
    parcels: Vec<Parcel>,
    manifest: &mut Manifest,
    may_wait: bool,
) -> Result<Delivered> {
    let Manifest { root_inside: root, sources, ignored, repositories, .. } = manifest;
    let sources =
        sources.iter_mut().filter(|source| source.2 != Stamp::NONE).map(|source| (&source.0, &mut source.2));
    let mut files: Vec<_> = sources
        .chain(ignored.iter_mut().filter_map(|(path, stamp)| Some((&*path, stamp.as_mut()?))))
        .collect();
    let (mut batches, mut repositories) = (files.chunks_mut(limits::DELIVERY_BATCH), &mut repositories[..]);
    let questions = batches.len().max(1);
    let mut delivered =
        begin_parcels(link, parcels, Delivery { questions, may_wait, ..Delivery::default() }).await?;
    for _ in 0..questions {
        let (batch, repositories) = (batches.next().unwrap_or_default(), std::mem::take(&mut repositories));
        let git_dirs = repositories
            .iter()
            .map(|repository| OsString::from(locate(root, repository.folder.as_ref()).join(".git")));
        let files = batch.iter().map(|(path, _)| (*path).clone()).collect();
        let question = Question { root: root.clone().into(), files, repositories: git_dirs.collect() };
        patiently(frame::send(&mut delivered.0, &question)).await?;
        let stamps: Stamps = delivered.hear().await?;
        ensure!(stamps.files.len() == batch.len(), "the guest's answer does not fit the question");
        for ((path, stamp), found) in batch.iter_mut().zip(stamps.files) {
            // It would be taken for deleted.
            **stamp = found.ok_or_else(|| anyhow!("{path} did not arrive"))?;
        }
        for (repository, fingerprint) in repositories.iter_mut().zip(stamps.repositories) {
            if repository.fingerprint != crate::restore::ALWAYS_ASK {
                repository.fingerprint = fingerprint;
            }
        }
    }
    Ok(delivered)
}

impl Storage {
    /// Once the manifest is saved, a missing file is taken for a deleted one, even after a crash.
    pub async fn secure(&self, mut delivered: Delivered, manifest: &Manifest) -> Result<()> {
        delivered.on_disk().await?;
        self.save_manifest(manifest)
    }

    /// Frees the host's copy of what was delivered. The empty folder still stands for it among the mounts.
    pub fn drop_delivered(&self) -> Result<()> {
        if self.disk().exists() {
            remove_tree(&self.copy())?;
            fs_err::create_dir(self.copy())?;
        }
        Ok(())
    }
}

pub async fn send_parcels(link: &Link, parcels: Vec<Parcel>) -> Result<()> {
    begin_parcels(link, parcels, Delivery::default()).await?.on_disk().await
}

async fn begin_parcels(link: &Link, mut parcels: Vec<Parcel>, delivery: Delivery) -> Result<Delivered> {
    parcels.sort_by(|a, b| a.mount.target.cmp(&b.mount.target));
    let read_only =
        parcels.iter().map(|parcel| &parcel.mount).filter(|mount| mount.access == Access::ReadOnly);
    let read_only = read_only.map(|mount| mount.target.clone().into()).collect();
    begin(link, Delivery { read_only, ..delivery }, move |packer| {
        let mut parcels = parcels.iter();
        parcels.try_for_each(|Parcel { mount, hidden, uncopied }| {
            packer.add(&mount.source, &mount.target, &|path, _| !hidden.contains(path))?;
            uncopied.iter().try_for_each(|uncopied| uncopied.pack(packer))
        })
    })
    .await
}

pub async fn send_files(link: &Link, fill: impl tree::Fill) -> Result<()> {
    begin(link, Delivery::default(), fill).await?.on_disk().await
}

async fn begin(link: &Link, delivery: Delivery, fill: impl tree::Fill) -> Result<Delivered> {
    let mut stream = patiently(link.request(&Open::Deliver(delivery))).await?;
    tree::send(&mut stream, fill).await.map(|()| Delivered(stream))
}
