//! Files that cross the link, for a sandbox that shares no folder with the host or runs in an image.

use std::ffi::OsString;
use std::fs::Metadata;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tokio::io::AsyncReadExt;
use tree::Tree;
use wire::checkpoint::Stamp;
use wire::link::Stream;
use wire::machine::{Delivery, Question, Stamps};
use wire::{Ack, frame};

use crate::machine;
use crate::processes::Processes;

pub(crate) async fn take_delivery(
    delivery: Delivery,
    mut stream: Stream,
    processes: &Processes,
) -> Result<()> {
    let taking = async {
        tree::receive(&mut stream, u64::MAX, |archive| Tree::at(Path::new("/"))?.unpack(archive)).await?;
        delivery.read_only.iter().try_for_each(|path| machine::make_read_only(Path::new(path)))
    };
    let taken: Ack =
        taking.await.map_err(|error| processes.exhausted().unwrap_or_else(|| format!("{error:#}")));
    let unsecured = processes.arrival.begin(processes.disk().filter(|_| delivery.may_wait)).await;
    for _ in 0..delivery.questions {
        let question = frame::receive(&mut stream).await?;
        frame::send(&mut stream, &taken.clone().map(|()| stamps(question))).await?;
    }
    unsecured.until_needed().await;
    processes.flush_delivery().await;
    frame::send(&mut stream, &taken).await?;
    if delivery.may_wait {
        let _ = stream.read(&mut [0]).await;
    }
    Ok(())
}

pub(crate) async fn put(
    place: PathBuf,
    name: Option<OsString>,
    mut stream: Stream,
    processes: &Processes,
) -> Result<()> {
    let unpack = move |copy: &mut dyn Read| {
        tree::unpack_copy(copy, &tree::target_of(&place, name.as_deref())?, tree::Git::Kept).map(drop)
    };
    let taken: Ack = tree::receive(&mut stream, u64::MAX, unpack).await.map_err(|error| format!("{error:#}"));
    processes.flush().await;
    Ok(frame::send(&mut stream, &taken).await?)
}

fn stamps(Question { root, files, repositories }: Question) -> Stamps {
    let stamp =
        |file| Path::new(&root).join(file).symlink_metadata().ok().map(|metadata| Stamp::of(&metadata));
    Stamps {
        files: files.iter().map(stamp).collect(),
        repositories: repositories.iter().map(|git_dir| worktree::fingerprint(Path::new(git_dir))).collect(),
    }
}

/// Sends the root file system, without other mounts or what was `furnished`.
pub(crate) async fn export(mut stream: Stream, furnished: Vec<PathBuf>) -> Result<()> {
    let root = Path::new("/");
    let device = root.metadata()?.dev();
    let admits = move |path: &Path, metadata: &Metadata| {
        // On an overlay, only folders have its device number.
        let is_mounted = metadata.is_dir() && metadata.dev() != device;
        let is_ours = path.starts_with("/run/steading") || furnished.iter().any(|file| file == path);
        !is_mounted && !is_ours
    };
    tree::send(&mut stream, move |packer| packer.add(root, root, &admits)).await
}
