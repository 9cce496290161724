//! Brings the guest into a pod, so that any image will do.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use diagnostic::problem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use wire::limits::ACK_TIMEOUT;
use wire::machine::TOOLS;

use super::cluster::has_code;
use super::tenant::Address;
use crate::libraries::loaded_length;

const TIMEOUT: Duration = Duration::from_mins(5);
const COMPLAINT_BYTES: u64 = 2000;

pub(super) fn pack(files: &[(PathBuf, PathBuf)]) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (source, target) in files {
        let (mut header, length) = (tar::Header::new_ustar(), loaded_length(source)?);
        header.set_mode(0o755);
        header.set_size(length);
        [tar::Header::set_uid, tar::Header::set_gid, tar::Header::set_mtime]
            .iter()
            .for_each(|set| set(&mut header, 1));
        archive.append_data(
            &mut header,
            target.strip_prefix(TOOLS)?,
            fs_err::File::open(source)?.take(length),
        )?;
    }
    Ok(archive.into_inner()?)
}

/// `false` if the container does not run yet, or the stream has dropped.
pub(super) async fn attempt(address: &Address, archive: &[u8]) -> Result<bool> {
    let script =
        format!("echo; cd {TOOLS} && head -c {} | tar -xf - && : > ready && echo ready", archive.len());
    let mut program =
        match address.cluster.exec(&address.name, &["/bin/sh", "-c", &script].map(str::to_owned)).await {
            Err(error) if !has_code(&error, 403) => return Ok(false),
            program => program?,
        };
    let ((mut input, mut output), errors) =
        program.stdin().zip(program.stdout()).zip(program.stderr()).context("it has no streams")?;
    // The API server opens the stream before it knows whether there is a container.
    if !matches!(timeout(ACK_TIMEOUT, output.read_u8()).await, Ok(Ok(_))) {
        return Ok(false);
    }
    let (mut said, mut complaint) = (String::new(), String::new());
    let (mut output, mut errors) = (output.take("ready".len() as u64), errors.take(COMPLAINT_BYTES));
    let delivering = async {
        tokio::select! {
            _ = output.read_to_string(&mut said) => {}
            never = async { drop(input.write_all(archive).await); std::future::pending().await } => never,
        }
    };
    timeout(TIMEOUT, delivering).await.context("could not deliver the guest")?;
    if said == "ready" {
        return Ok(true);
    }
    let _ = timeout(ACK_TIMEOUT, errors.read_to_string(&mut complaint)).await;
    match complaint.trim() {
        "" => Ok(false),
        complaint => Err(problem(
            format!("could not deliver the guest: {complaint}"),
            "the image needs sh, head, sleep and tar",
        )),
    }
}
