//! Bodies as they stream through: decoded, counted and scrubbed a piece at a time.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use anyhow::{Result, bail, ensure};
use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use async_compression::zstd::DParameter;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use http::HeaderMap;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};
use wire::limits::CHUNK_BYTES;

use crate::upstream::Body;

pub(super) const CODINGS: [&str; 4] = ["gzip", "deflate", "br", "zstd"];
const DRAIN_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(2);
const MOST_CODINGS: usize = 2;
/// 8 MiB, which is all that HTTP allows a zstd window.
const ZSTD_WINDOW_LOG: u32 = 23;

/// Sees every piece of a body, and says what goes on in its place.
pub(super) trait Watcher: Unpin + Send + 'static {
    fn piece(&mut self, piece: Bytes, is_last: bool) -> Result<Bytes>;
    fn trailers(&mut self, trailers: &mut HeaderMap);
    fn broke(&mut self, _: &anyhow::Error) {}
}

pub(super) fn watched(inner: Body, watcher: impl Watcher) -> Body {
    Watched { is_over: inner.is_end_stream(), inner, watcher, trailers: None }.boxed_unsync()
}

struct Watched<W> {
    inner: Body,
    watcher: W,
    is_over: bool,
    /// They wait for the last of the data.
    trailers: Option<HeaderMap>,
}

impl<W: Watcher> hyper::body::Body for Watched<W> {
    type Data = Bytes;
    type Error = anyhow::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>>>> {
        let Self { inner, watcher, is_over, trailers } = &mut *self;
        while !*is_over {
            let frame = ready!(Pin::new(&mut *inner).poll_frame(context)).transpose();
            let piece = frame.and_then(|frame| {
                let data = frame.and_then(|frame| {
                    frame.into_data().map_err(|frame| *trailers = frame.into_trailers().ok()).ok()
                });
                *is_over = data.is_none() || inner.is_end_stream();
                watcher.piece(data.unwrap_or_default(), *is_over)
            });
            match piece {
                Ok(piece) if piece.is_empty() => {}
                piece => {
                    return Poll::Ready(Some(
                        piece.inspect_err(|error| watcher.broke(error)).map(Frame::data),
                    ));
                }
            }
        }
        trailers.iter_mut().for_each(|trailers| watcher.trailers(trailers));
        Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.is_over && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

/// A request's body that is read to its end even if nobody wants it. A client that is cut off while it
/// sends reports a broken connection, and not our answer.
pub(super) fn drained_if_dropped(body: Incoming) -> Body {
    Draining(Some(body)).map_err(anyhow::Error::from).boxed_unsync()
}

struct Draining(Option<Incoming>);

impl hyper::body::Body for Draining {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.0.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map(Incoming::size_hint).unwrap_or_default()
    }
}

impl Drop for Draining {
    fn drop(&mut self) {
        if let (Some(mut body), Ok(runtime)) =
            (self.0.take().filter(|body| !body.is_end_stream()), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(tokio::time::timeout(DRAIN_TIMEOUT, async move {
                while let Some(Ok(_)) = body.frame().await {}
            }));
        }
    }
}

/// `codings` are in the order in which they were applied.
pub(super) fn decoded(body: Body, codings: &[String]) -> Result<Body> {
    ensure!(codings.len() <= MOST_CODINGS, "the response is encoded {} times over", codings.len());
    codings.iter().rev().try_fold(body, |body, coding| {
        let source = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
        let decoder: Pin<Box<dyn AsyncRead + Send>> = match coding.as_str() {
            "gzip" | "x-gzip" => {
                let mut decoder = GzipDecoder::new(source);
                decoder.multiple_members(true);
                Box::pin(decoder)
            }
            "zstd" => {
                let mut decoder =
                    ZstdDecoder::with_params(source, &[DParameter::window_log_max(ZSTD_WINDOW_LOG)]);
                decoder.multiple_members(true);
                Box::pin(decoder)
            }
            "deflate" => Box::pin(ZlibDecoder::new(source)),
            "br" => Box::pin(BrotliDecoder::new(source)),
            _ => bail!("the response has an encoding that cannot be searched for secrets"),
        };
        // A little input can hold gigabytes, during which no other connection would get a turn.
        let pieces = ReaderStream::with_capacity(decoder, CHUNK_BYTES).then(async |piece| {
            tokio::task::coop::consume_budget().await;
            Ok(Frame::data(piece?))
        });
        Ok(StreamBody::new(pieces).boxed_unsync())
    })
}

/// Reads until `is_enough` says so or the body ends. Returns what was read, and the whole body again.
pub(super) async fn peek(
    mut body: Body,
    most: usize,
    mut is_enough: impl FnMut(&[u8]) -> bool,
) -> Result<(Bytes, Body)> {
    let mut start = Vec::new();
    while !is_enough(&start)
        && let Some(frame) = body.frame().await
    {
        start.extend_from_slice(&frame?.into_data().unwrap_or_default());
        ensure!(
            start.len() <= most,
            "the request is larger than the {} MiB that can be examined",
            most >> 20
        );
    }
    let start = Bytes::from(start);
    let first = futures_util::stream::iter([Ok(Frame::data(start.clone()))]);
    Ok((start, StreamBody::new(first.chain(http_body_util::BodyStream::new(body))).boxed_unsync()))
}
