//! Brings the guest into a pod, so that any image will do.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use diagnostic::problem;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::timeout;
use wire::limits::ACK_TIMEOUT;
use wire::machine::TOOLS;

use super::cluster::has_code;
use super::tenant::Address;
use crate::libraries::loaded_length;

const TIMEOUT: Duration = Duration::from_mins(5);
const READY: &str = "ready";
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

/// Returns the stream, which then leads to `door`. `None` if the container does not run yet, or the stream has dropped.
pub(super) async fn attempt(
    address: &Address,
    archive: &[u8],
    door: &[String],
) -> Result<Option<DuplexStream>> {
    let length = archive.len();
    let script = format!(
        r#"echo; {{ cd {TOOLS} && head -c {length} | tar -xf - && : > ready; }} 2>&1 && printf {READY} && exec "$@""#
    );
    let words = [&["/bin/sh", "-c", &script, "sh"].map(str::to_owned), door].concat();
    let mut stream = match address.cluster.exec(&address.name, &words).await {
        Err(error) if !has_code(&error, 403) => return Ok(None),
        stream => stream?,
    };
    // The API server opens the stream before it knows whether there is a container.
    if !matches!(timeout(ACK_TIMEOUT, stream.read_u8()).await, Ok(Ok(_))) {
        return Ok(None);
    }
    let ((output, mut input), mut said) = (tokio::io::split(&mut stream), Vec::new());
    let mut output = output.take(READY.len() as u64);
    let delivering = async {
        tokio::select! {
            _ = output.read_to_end(&mut said) => {}
            never = async { drop(input.write_all(archive).await); std::future::pending().await } => never,
        }
    };
    timeout(TIMEOUT, delivering).await.context("could not deliver the guest")?;
    drop((output, input));
    if said == READY.as_bytes() {
        return Ok(Some(stream));
    }
    let _ = timeout(ACK_TIMEOUT, stream.take(COMPLAINT_BYTES).read_to_end(&mut said)).await;
    match String::from_utf8_lossy(&said).trim() {
        "" => Ok(None),
        complaint => Err(problem(
            format!("could not deliver the guest: {complaint}"),
            "the image needs sh, head, sleep and tar",
        )),
    }
}
