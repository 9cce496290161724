//! Brings a workspace into a sandbox that shares no folder with the host.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use sandbox::{Access, Mount};
use wire::checkpoint::Stamp;
use wire::link::{Link, Stream};
use wire::machine::{Delivery, Stamps};
use wire::{Ack, Open, frame, limits};

use crate::checkpoint::patiently;
use crate::project::locate;
use crate::{Manifest, Storage, remove_tree};

/// A copy that takes the place of a mount.
pub struct Parcel {
    mount: Mount,
    /// The host's paths below it that stay out.
    hidden: HashSet<PathBuf>,
}

impl Parcel {
    pub fn of(mount: &Mount, hidden: Vec<PathBuf>) -> Self {
        Self { mount: mount.clone(), hidden: hidden.into_iter().collect() }
    }
}

/// Files that are in place in the guest, but perhaps not on its disk yet.
#[must_use]
pub struct Delivered(Stream);

impl Delivered {
    async fn on_disk(mut self) -> Result<()> {
        hear_ack(&mut self.0).await
    }
}

/// Also gives the manifest the stamps that the files have in the guest.
pub async fn deliver(link: &Link, parcels: Vec<Parcel>, manifest: &mut Manifest) -> Result<Delivered> {
    let delivered = place_parcels(link, parcels).await?;
    restamp(link, manifest).await.map(|()| delivered)
}

impl Storage {
    /// Once the manifest is saved, a missing file is taken for a deleted one, even after a crash.
    pub async fn secure(&self, delivered: Delivered, manifest: &Manifest) -> Result<()> {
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
    place_parcels(link, parcels).await?.on_disk().await
}

async fn place_parcels(link: &Link, mut parcels: Vec<Parcel>) -> Result<Delivered> {
    parcels.sort_by(|a, b| a.mount.target.cmp(&b.mount.target));
    let read_only =
        parcels.iter().map(|parcel| &parcel.mount).filter(|mount| mount.access == Access::ReadOnly);
    let read_only = read_only.map(|mount| mount.target.clone().into()).collect();
    place_files(link, read_only, move |packer| {
        let mut parcels = parcels.iter();
        parcels.try_for_each(|Parcel { mount, hidden }| {
            packer.add(&mount.source, &mount.target, &|path, _| !hidden.contains(path))
        })
    })
    .await
}

pub async fn send_files(link: &Link, fill: impl tree::Fill) -> Result<()> {
    place_files(link, Vec::new(), fill).await?.on_disk().await
}

/// The paths in `read_only` are made so once all has arrived.
async fn place_files(link: &Link, read_only: Vec<OsString>, fill: impl tree::Fill) -> Result<Delivered> {
    let mut stream = patiently(link.request(&Open::Deliver(Delivery { read_only }))).await?;
    tree::send(&mut stream, fill).await?;
    hear_ack(&mut stream).await.map(|()| Delivered(stream))
}

async fn hear_ack(stream: &mut Stream) -> Result<()> {
    patiently(frame::receive::<Ack>(stream)).await?.map_err(|reason| anyhow!("{reason:.300}"))
}

async fn restamp(link: &Link, manifest: &mut Manifest) -> Result<()> {
    let Manifest { root_inside: root, sources, ignored, repositories, .. } = manifest;
    let sources =
        sources.iter_mut().filter(|source| source.2 != Stamp::NONE).map(|source| (&source.0, &mut source.2));
    let mut files: Vec<_> = sources
        .chain(ignored.iter_mut().filter_map(|(path, stamp)| Some((&*path, stamp.as_mut()?))))
        .collect();
    let mut batches = files.chunks_mut(limits::DELIVERY_BATCH);
    let mut repositories = &mut repositories[..];
    while let batch = batches.next().unwrap_or_default()
        && !(batch.is_empty() && repositories.is_empty())
    {
        let git_dirs = repositories
            .iter()
            .map(|repository| OsString::from(locate(root, repository.folder.as_ref()).join(".git")));
        let files = batch.iter().map(|(path, _)| (*path).clone()).collect();
        let question = Open::Stamps { root: root.clone().into(), files, repositories: git_dirs.collect() };
        let stamps: Stamps =
            patiently(async { frame::receive(&mut link.request(&question).await?).await }).await?;
        ensure!(stamps.files.len() == batch.len(), "the guest's answer does not fit the question");
        for ((path, stamp), found) in batch.iter_mut().zip(stamps.files) {
            // It would be taken for deleted.
            **stamp = found.ok_or_else(|| anyhow!("{path} did not arrive"))?;
        }
        for (repository, fingerprint) in std::mem::take(&mut repositories).iter_mut().zip(stamps.repositories)
        {
            if repository.fingerprint != crate::restore::ALWAYS_ASK {
                repository.fingerprint = fingerprint;
            }
        }
    }
    Ok(())
}
