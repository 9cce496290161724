//! GitHub's REST API, used as its documentation asks: one request at a time, a pause between writes, and none
//! while a rate limit lasts.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use broker::{Upstream, UpstreamSettings};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};
use jiff::Timestamp;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;
use url::Url;

const VERSION: &str = "2022-11-28";
const WRITE_PAUSE: Duration = Duration::from_secs(1);
/// For a secondary limit that states no wait. It doubles.
const LIMIT_PAUSE: Duration = Duration::from_secs(60);
/// The primary limit is hourly.
const LONGEST_WAIT: Duration = Duration::from_secs(3700);
const TRIES: u32 = 6;

pub struct GitHub {
    pub base: Url,
    pub token: SecretString,
    upstream: Upstream,
    /// When the next read may go, and the next write.
    turn: Mutex<[Instant; 2]>,
    least_period: Cell<Duration>,
}

#[derive(Debug, thiserror::Error)]
#[error("GitHub answered {0}: {1}")]
pub struct Refusal(pub StatusCode, pub String);

pub struct Page<T> {
    pub items: Vec<T>,
    pub tag: Option<String>,
    pub next: Option<String>,
}

#[derive(Deserialize)]
pub struct Repository {
    pub full_name: String,
    pub clone_url: String,
    pub default_branch: String,
}

/// An issue, a pull request as an issue, a comment or a review.
#[derive(Deserialize)]
pub struct Post {
    pub id: u64,
    pub user: Option<User>,
    pub body: Option<String>,
    pub html_url: String,
    #[serde(alias = "submitted_at")]
    pub created_at: Option<Timestamp>,
    pub updated_at: Option<Timestamp>,
    pub closed_at: Option<Timestamp>,
    pub number: Option<u64>,
    pub title: Option<String>,
    pub pull_request: Option<Value>,
    pub issue_url: Option<String>,
    pub pull_request_url: Option<String>,
    pub in_reply_to_id: Option<u64>,
    pub path: Option<String>,
    pub diff_hunk: Option<String>,
}

#[derive(Deserialize)]
pub struct User {
    pub login: String,
}

#[derive(Deserialize)]
pub struct Pull {
    pub head: Side,
    pub base: Side,
}

#[derive(Deserialize)]
pub struct Side {
    #[serde(rename = "ref")]
    pub branch: String,
    /// `None` for a fork that was deleted.
    pub repo: Option<Repository>,
}

impl Post {
    pub fn author(&self) -> &str {
        self.user.as_ref().map_or("", |user| &user.login)
    }

    pub fn text(&self) -> &str {
        self.body.as_deref().unwrap_or_default()
    }
}

impl GitHub {
    pub fn new(url: &str, token: SecretString, settings: &UpstreamSettings) -> Result<Self> {
        let base = format!("{}/", url.trim_end_matches('/')).parse().context("watch.api_url is not a URL")?;
        let (upstream, turn) = (Upstream::new(settings)?, Mutex::new([Instant::now(); 2]));
        Ok(Self { base, token, upstream, turn, least_period: Cell::default() })
    }

    /// Between two polls.
    pub fn least_period(&self) -> Duration {
        self.least_period.get()
    }

    /// Also returns the time by GitHub's clock.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<(T, Timestamp)> {
        let response = self.ask(Method::GET, path, None, Bytes::new()).await?;
        Ok((parsed(&response)?, date(response.headers())))
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: Value) -> Result<T> {
        parsed(&self.ask(Method::POST, path, None, body.to_string().into()).await?)
    }

    /// `None` if it still has `tag`.
    pub async fn page<T: DeserializeOwned>(&self, path: &str, tag: Option<&str>) -> Result<Option<Page<T>>> {
        let response = self.ask(Method::GET, path, tag, Bytes::new()).await?;
        if response.status() == StatusCode::NOT_MODIFIED {
            return Ok(None);
        }
        let links = text(response.headers(), "link")
            .unwrap_or_default()
            .split('<')
            .filter_map(|link| link.split_once('>'));
        let next =
            links.filter(|(_, role)| role.contains("rel=\"next\"")).map(|(url, _)| url.to_owned()).next();
        Ok(Some(Page {
            items: parsed(&response)?,
            tag: text(response.headers(), "etag").map(str::to_owned),
            next,
        }))
    }

    pub async fn all(&self, path: &str) -> Result<Vec<Post>> {
        let (mut all, mut next) = (Vec::new(), Some(format!("{path}?per_page=100")));
        while let Some(path) = next {
            let page = self.page(&path, None).await?.context("GitHub sent no list")?;
            next = page.next.filter(|_| !page.items.is_empty());
            all.extend(page.items);
        }
        Ok(all)
    }

    async fn ask(
        &self,
        method: Method,
        path: &str,
        tag: Option<&str>,
        body: Bytes,
    ) -> Result<Response<Bytes>> {
        let (mut url, mut turn) = (self.base.join(path)?, self.turn.lock().await);
        let is_write = method != Method::GET;
        for tries in 0..TRIES {
            ensure!(
                url.origin() == self.base.origin(),
                "GitHub leads to another server, {}",
                url.authority()
            );
            tokio::time::sleep_until(if is_write { turn[0].max(turn[1]) } else { turn[0] }).await;
            let response = self.upstream.ask(self.request(&method, &url, tag, body.clone())?).await?;
            let (status, headers) = (response.status(), response.headers());
            let seconds = |name| text(headers, name)?.parse().ok().map(Duration::from_secs);
            if is_write {
                turn[1] = Instant::now() + WRITE_PAUSE;
            }
            self.least_period
                .set(seconds("x-poll-interval").unwrap_or(self.least_period.get()).min(LONGEST_WAIT));
            let message = || {
                parsed::<Value>(&response)
                    .ok()
                    .and_then(|said| Some(format!("{:.300}", said["message"].as_str()?)))
                    .unwrap_or_default()
            };
            let is_refused = matches!(status, StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS);
            let reset =
                seconds("x-ratelimit-reset").filter(|_| text(headers, "x-ratelimit-remaining") == Some("0"));
            let until_reset = reset
                .map(|reset| reset.saturating_sub(date(headers).as_duration().unsigned_abs()) + WRITE_PAUSE);
            let is_secondary =
                status == StatusCode::TOO_MANY_REQUESTS || is_refused && message().contains("rate limit");
            let wait =
                seconds("retry-after").or(until_reset).or(is_secondary.then_some(LIMIT_PAUSE * (1 << tries)));
            if let Some(wait) = wait.map(|wait| wait.min(LONGEST_WAIT)) {
                super::tell(&format!("waiting {} s for GitHub's rate limit", wait.as_secs()));
                turn[0] = Instant::now() + wait;
            }
            match text(headers, "location") {
                _ if status.is_success() || status == StatusCode::NOT_MODIFIED => return Ok(response),
                Some(moved) if status.is_redirection() => url = url.join(moved)?,
                _ if is_refused && wait.is_some() => {}
                _ => {
                    return Err(Refusal(
                        status,
                        message().replace(self.token.expose_secret(), "[the token]"),
                    )
                    .into());
                }
            }
        }
        bail!("GitHub has put the request off {TRIES} times")
    }

    fn request(
        &self,
        method: &Method,
        url: &Url,
        tag: Option<&str>,
        body: Bytes,
    ) -> Result<http::Request<Bytes>> {
        let mut login = HeaderValue::try_from(format!("Bearer {}", self.token.expose_secret()))?;
        login.set_sensitive(true);
        let request = http::Request::builder()
            .method(method)
            .uri(url.as_str())
            .header(header::AUTHORIZATION, login)
            .header(header::ACCEPT, "application/vnd.github+json")
            .header("x-github-api-version", VERSION);
        let optional = [
            (header::IF_NONE_MATCH, tag),
            (header::CONTENT_TYPE, (!body.is_empty()).then_some("application/json")),
        ];
        let given = optional.into_iter().filter_map(|(name, value)| Some((name, value?)));
        Ok(given.fold(request, |request, (name, value)| request.header(name, value)).body(body)?)
    }
}

fn parsed<T: DeserializeOwned>(response: &Response<Bytes>) -> Result<T> {
    serde_json::from_slice(response.body()).context("the answer is not GitHub's")
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn date(headers: &HeaderMap) -> Timestamp {
    let stated = text(headers, "date")
        .and_then(|date| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date).ok());
    stated.unwrap_or_else(Timestamp::now)
}
