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
const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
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
        get: impl AsyncFnMut(HeaderMap) -> Result<Response<Incoming>>,
    ) -> Result<File> {
        let fetched = self.complete(&wanted, get).await;
        if self.folder.join(wanted.sha256).metadata().is_ok_and(|file| file.len() == 0) {
            self.forget(wanted.sha256);
        }
        fetched
    }

    async fn complete(
        &self,
        wanted: &Wanted<'_>,
        mut get: impl AsyncFnMut(HeaderMap) -> Result<Response<Incoming>>,
    ) -> Result<File> {
        let mut file = take_turn(&self.folder.join(wanted.sha256), "the same download")?;
        let progress = Progress::bytes(wanted.label, Some(wanted.most_bytes));
        // What an earlier process left may be the wrong part, so it gets one more try, from the start.
        let mut may_start_over = file.metadata()?.len() > 0;
        let (mut failures, mut furthest, mut is_right) = (0, 0, checksum(&mut file)? == wanted.sha256);
        while !is_right {
            if let Err(Setback(error, pause)) = resume(&mut file, wanted, &progress, &mut get).await? {
                let length = file.metadata()?.len();
                (failures, furthest) = if length > furthest { (1, length) } else { (failures + 1, furthest) };
                if failures == TRIES {
                    return Err(error);
                }
                tokio::time::sleep(pause.unwrap_or(FIRST_PAUSE * (1 << failures)).min(LONGEST_PAUSE)).await;
                continue;
            }
            is_right = checksum(&mut file)? == wanted.sha256;
            if !is_right && !std::mem::take(&mut may_start_over) {
                self.forget(wanted.sha256);
                bail!("its checksum is wrong, so it was thrown away");
            } else if !is_right {
                file.set_len(0)?;
            }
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
