//! What a request asks for: its query, and its body.

use std::ops::RangeInclusive;

use anyhow::anyhow;
use http::StatusCode;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use serde::de::DeserializeOwned;

use super::PATIENCE;
use super::reply::Failure;

const BODY_BYTES: usize = 256 << 10;
const USUAL_ROWS: i64 = 100;
const MOST_ROWS: i64 = 500;

pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn of(uri: &http::Uri) -> Self {
        Self(url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    /// An empty one counts as absent.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, value)| key == name && !value.is_empty()).map(|(_, value)| value.as_str())
    }

    pub fn number(&self, name: &str, range: RangeInclusive<i64>) -> Result<Option<i64>, Failure> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let number = text.parse().ok().filter(|number| range.contains(number));
        let (least, most) = range.into_inner();
        let bound = if most == i64::MAX { "up".into() } else { format!("to {most}") };
        number
            .map(Some)
            .ok_or_else(|| Failure::invalid(anyhow!("`{name}` must be a whole number from {least} {bound}")))
    }

    /// One of an enum's names.
    pub fn choice<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Failure> {
        let chosen = self.text(name).map(|text| serde_json::from_value(text.into())).transpose();
        chosen.map_err(|error| Failure::invalid(anyhow!("`{name}` is not valid: {error}")))
    }

    pub fn limit(&self) -> Result<u32, Failure> {
        Ok(self.number("limit", 1..=MOST_ROWS)?.unwrap_or(USUAL_ROWS) as u32)
    }
}

pub async fn json<T: DeserializeOwned>(body: Incoming) -> Result<T, Failure> {
    let bytes = match tokio::time::timeout(PATIENCE, Limited::new(body, BODY_BYTES).collect()).await {
        Ok(Ok(whole)) => whole.to_bytes(),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            let error = anyhow!("a request's body has at most {} KiB", BODY_BYTES >> 10);
            return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, error));
        }
        _ => {
            return Err(Failure::new(
                StatusCode::REQUEST_TIMEOUT,
                anyhow!("the request's body did not arrive"),
            ));
        }
    };
    serde_json::from_slice(&bytes)
        .map_err(|error| Failure::invalid(anyhow!("the body is not valid: {error}")))
}
