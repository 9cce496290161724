//! Responses, and the headers that every one has.

use std::convert::Infallible;

use bytes::Bytes;
use diagnostic::Report;
use futures_util::{Stream, StreamExt};
use http::{HeaderValue, StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use serde::Serialize;

use crate::ending::unmarked;
use crate::screen::text::escaped_json;

/// With no trusted types, the browser refuses to parse any string as HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";
const HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", POLICY),
    ("cache-control", "no-store"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
];
pub const JSON: &str = "application/json";

type Body = UnsyncBoxBody<Bytes, Infallible>;
pub type Response = http::Response<Body>;
pub type Reply = Result<Response, Failure>;

pub struct Failure {
    status: StatusCode,
    report: Report,
}

pub fn whole(media_type: &'static str, content: impl Into<Bytes>) -> Response {
    with_headers(media_type, Full::new(content.into()).boxed_unsync())
}

pub fn stream(media_type: &'static str, pieces: impl Stream<Item = String> + Send + 'static) -> Response {
    with_headers(
        media_type,
        StreamBody::new(pieces.map(|piece| Ok(Frame::data(piece.into())))).boxed_unsync(),
    )
}

pub fn json(value: &impl Serialize) -> Reply {
    Ok(whole(JSON, line(value)?))
}

/// It is safe in a terminal, where `curl` may print it.
pub fn line(value: &impl Serialize) -> anyhow::Result<String> {
    Ok(format!("{}\n", escaped_json(&serde_json::to_string(value)?)))
}

fn with_headers(media_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    for (name, value) in HEADERS.into_iter().chain([("content-type", media_type)]) {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

impl Failure {
    pub fn new(status: StatusCode, error: anyhow::Error) -> Self {
        Self { status, report: Report::of(&unmarked(error)) }
    }

    pub fn invalid(error: anyhow::Error) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }

    pub fn absent(error: anyhow::Error) -> Self {
        Self::new(StatusCode::NOT_FOUND, error)
    }

    /// The request is sound, but cannot be carried out as things stand.
    pub fn conflict(error: anyhow::Error) -> Self {
        Self::new(StatusCode::CONFLICT, error)
    }

    pub fn into_response(self) -> Response {
        let body = serde_json::json!({ "error": self.report.summary(), "hint": self.report.hint });
        self.mark(whole(JSON, line(&body).unwrap_or_default()))
    }

    /// Gives its status to a response with another body.
    pub fn mark(&self, mut response: Response) -> Response {
        *response.status_mut() = self.status;
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}
