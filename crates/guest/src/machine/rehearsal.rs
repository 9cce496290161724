//! Before a snapshot, the host plays a session. Every clone then finds what that needs cached and mapped.

use std::path::Path;

use anyhow::Result;
use rustix::mount::UnmountFlags;
use tokio::task::LocalSet;
use wire::machine::{DISK, STAGES};

use crate::Groundwork;
use crate::door::Door;
use crate::duplex::Duplex;
use crate::furnishing::Furnishing;

/// No task, port or file of it is left afterwards.
pub(super) async fn serve(door: &Door) -> Result<()> {
    let stages = STAGES.map(Path::new);
    let added: Vec<_> =
        stages.iter().flat_map(|stage| stage.ancestors()).filter(|folder| !folder.exists()).collect();
    let groundwork = Groundwork { furnishing: Some(Furnishing::default()), network: None };
    let (link, mut guest) = (Duplex::new(door.open()?.1)?, None);
    let served = LocalSet::new().run_until(crate::serve(link, groundwork, &mut guest)).await;
    for stage in stages {
        rustix::mount::unmount(stage, UnmountFlags::empty())?;
        fs_err::remove_dir_all(super::root::place_on_disk(stage))?;
    }
    guest.iter().flat_map(|guest| &guest.furnished).try_for_each(fs_err::remove_file)?;
    added.into_iter().filter(|folder| folder.exists()).try_for_each(fs_err::remove_dir)?;
    rustix::fs::syncfs(fs_err::File::open(DISK)?.file())?;
    served
}
