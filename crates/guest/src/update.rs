//! Takes in the host's changes to the workspace. A file that is no longer as the host saw it is left alone.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use wire::checkpoint::{Mode, Replacement, Stamp};
use wire::frame::{self, Frame};
use wire::link::Stream;

use crate::processes::Processes;

pub(crate) async fn run(root: &Path, mut stream: Stream, processes: &Processes) -> Result<()> {
    let (mut next, mut outcomes) = (frame::receive::<Option<Replacement>>(&mut stream).await?, Vec::new());
    while let Some(replacement) = next {
        let mut draft = tempfile::Builder::new().prefix(".steading-").tempfile_in(root);
        next = loop {
            match frame::receive_frame(&mut stream).await?.context("the link closed")? {
                Frame::Message(next) => break next,
                Frame::Data(_, bytes) => {
                    draft = draft.and_then(|mut file| file.write_all(&bytes).map(|()| file))
                }
            }
        };
        let replaced = draft.and_then(|draft| replace(root, &replacement, draft));
        outcomes.push(replaced.map_err(|error| error.to_string()));
    }
    processes.flush().await;
    for outcome in outcomes {
        frame::send(&mut stream, &outcome).await?;
    }
    Ok(())
}

fn replace(root: &Path, replacement: &Replacement, draft: tempfile::NamedTempFile) -> io::Result<()> {
    let path = root.join(&replacement.path);
    if path.symlink_metadata().ok().map(|metadata| Stamp::of(&metadata)) != replacement.expected {
        return Err(io::Error::other("something else is there now"));
    }
    let mut folders = path.ancestors().skip(1).take_while(|folder| *folder != root);
    let Some(mode) = replacement.mode else {
        std::fs::remove_file(&path)?;
        let _ = folders.try_for_each(std::fs::remove_dir);
        return Ok(());
    };
    folders.next().map_or(Ok(()), std::fs::create_dir_all)?;
    if mode == Mode::Symlink {
        let destination = std::fs::read(&draft)?;
        std::fs::remove_file(&draft)?;
        std::os::unix::fs::symlink(OsStr::from_bytes(&destination), &draft)?;
    } else {
        draft.as_file().set_permissions(PermissionsExt::from_mode(if mode == Mode::File {
            0o644
        } else {
            0o755
        }))?;
    }
    Ok(draft.persist(&path).map(drop)?)
}
