//! Downloads whose checksum is known beforehand. One that breaks off goes on from there, in this process
//! or the next, and nothing is used before it has been checked.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use broker::Upstream;
use http::{HeaderMap, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use ring::digest::{self, Digest, SHA256};

use crate::Progress;
use crate::workshop::take_turn;

/// In a row, without a byte gained.
const TRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const SILENCE: Duration = Duration::from_secs(60);

pub struct Downloads {
    pub folder: PathBuf,
    pub upstream: Upstream,
}

pub(crate) struct Wanted<'a> {
    pub(crate) label: &'a str,
    pub(crate) sha256: &'a str,
    pub(crate) most_bytes: u64,
}

/// Worth another try, perhaps after the pause that the server named.
struct Setback(anyhow::Error, Option<Duration>);

impl Downloads {
    /// `get` sends the request, with the headers that it is given. The file stays until it is forgotten.
    pub(crate) async fn fetch(
        &self,
        wanted: Wanted<'_>,
        mut get: impl AsyncFnMut(HeaderMap) -> Result<Response<Incoming>>,
    ) -> Result<File> {
        let mut file = take_turn(&self.folder.join(wanted.sha256), "the same download")?;
        let progress = Progress::bytes(wanted.label, Some(wanted.most_bytes));
        let mut failures = 0;
        while checksum(&mut file)? != wanted.sha256 {
            let before = file.metadata()?.len();
            let Err(Setback(error, pause)) = resume(&mut file, &wanted, &progress, &mut get).await? else {
                if checksum(&mut file)? == wanted.sha256 {
                    break;
                }
                // What an earlier try left may be the wrong part, so that gets one more, from the start.
                file.set_len(0)?;
                failures += 1;
                if before == 0 || failures >= TRIES {
                    self.forget(wanted.sha256);
                    bail!("its checksum is wrong, so it was thrown away");
                }
                continue;
            };
            failures = if file.metadata()?.len() > before { 1 } else { failures + 1 };
            if failures == TRIES {
                return Err(error);
            }
            tokio::time::sleep(pause.unwrap_or(FIRST_PAUSE * (1 << failures)).min(LONGEST_PAUSE)).await;
        }
        file.rewind()?;
        file.unlock()?;
        Ok(file)
    }

    pub(crate) fn forget(&self, sha256: &str) {
        let _ = std::fs::remove_file(self.folder.join(sha256));
    }
}

/// `Ok(Ok(()))` once the server has no more.
async fn resume(
    file: &mut File,
    wanted: &Wanted<'_>,
    progress: &Progress,
    get: &mut impl AsyncFnMut(HeaderMap) -> Result<Response<Incoming>>,
) -> Result<Result<(), Setback>> {
    let (mut have, mut headers) = (file.metadata()?.len(), HeaderMap::new());
    if have > 0 {
        headers.insert(header::RANGE, format!("bytes={have}-").try_into()?);
    }
    let (head, mut body) = get(headers).await?.into_parts();
    let number = |name| head.headers.get(name)?.to_str().ok()?.parse::<u64>().ok();
    match head.status {
        StatusCode::OK => have = file.set_len(0).map(|()| 0)?,
        StatusCode::PARTIAL_CONTENT => {}
        StatusCode::RANGE_NOT_SATISFIABLE => return Ok(Ok(())),
        status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
            return Ok(Err(Setback(
                anyhow!("the server answered {status}"),
                number(header::RETRY_AFTER).map(Duration::from_secs),
            )));
        }
        status => bail!("the server answered {status}"),
    }
    let total = number(header::CONTENT_LENGTH).map(|rest| have.saturating_add(rest));
    loop {
        let frame = tokio::time::timeout(SILENCE, body.frame()).await.context("the server fell silent");
        let piece = match frame.and_then(|frame| frame.transpose().context("the download broke off")) {
            Ok(Some(frame)) => frame.into_data().unwrap_or_default(),
            Ok(None) => return Ok(Ok(())),
            Err(error) => return Ok(Err(Setback(error, None))),
        };
        have += piece.len() as u64;
        ensure!(
            have <= wanted.most_bytes,
            "it is larger than the {} bytes that were expected",
            wanted.most_bytes
        );
        file.write_all(&piece)?;
        progress.reach(have, total);
    }
}

fn checksum(file: &mut File) -> Result<String> {
    let (mut hash, mut buffer) = (digest::Context::new(&SHA256), vec![0; 256 << 10]);
    file.rewind()?;
    while let length @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..length]);
    }
    Ok(hex(hash.finish()))
}

pub(crate) fn hex(digest: Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
