//! Finds new requests. Each list is read from its latest change backwards, at an address that stays the same, so
//! that a quiet repository costs nothing of the rate limit.

use std::collections::HashMap;

use anyhow::Result;
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use store::Store;

use super::github::{Post, Refusal};
use super::request::{Kind, Request};
use super::{Watcher, posts, trigger};

const LISTS: [(Kind, &str); 3] = [
    (Kind::Issue, "issues?state=open&"),
    (Kind::Comment, "issues/comments?"),
    (Kind::ReviewComment, "pulls/comments?"),
];
/// A post can show up after a later one has.
const OVERLAP: SignedDuration = SignedDuration::from_mins(2);

#[derive(Default, Serialize, Deserialize)]
struct Bookmark {
    tag: Option<String>,
    latest: Timestamp,
}

#[derive(Default)]
pub struct Found {
    pub requests: Vec<Request>,
    bookmarks: Vec<(String, Bookmark)>,
}

/// Who may give work in one repository.
pub struct People<'a> {
    watcher: &'a Watcher<'a>,
    repository: &'a str,
    known: HashMap<String, bool>,
}

impl Found {
    /// The requests first: after a crash in between, they are only found again.
    pub fn keep(&self, store: &Store) -> Result<()> {
        self.requests.iter().try_for_each(|request| request.save(store))?;
        self.bookmarks.iter().try_for_each(|(list, bookmark)| store.set_bookmark(list, bookmark))
    }
}

pub fn skip_until(watcher: &Watcher<'_>, repository: &str, now: Timestamp) -> Result<()> {
    let open = watcher.store.requests::<Request>(true)?.into_iter();
    for request in open.filter(|request| request.repository == repository && request.session.is_none()) {
        Request { outcome: Some("skipped".into()), ..request }.save(watcher.store)?;
    }
    watcher.store.set_bookmark(&format!("{repository} start"), &now)
}

/// It changes nothing.
pub async fn look(watcher: &Watcher<'_>, repository: &str) -> Result<Found> {
    let start: Timestamp = watcher.store.bookmark(&format!("{repository} start"))?.unwrap_or_default();
    let (mut found, mut posts) = (Found::default(), Vec::new());
    for (kind, path) in LISTS {
        let list = format!("{repository} {kind:?}");
        let mut bookmark: Bookmark = watcher.store.bookmark(&list)?.unwrap_or_default();
        let since = (bookmark.latest - OVERLAP).max(start);
        let first = format!("repos/{repository}/{path}sort=updated&direction=desc&per_page=100");
        let Some(mut page) = watcher.github.page::<Post>(&first, bookmark.tag.as_deref()).await? else {
            continue;
        };
        bookmark = Bookmark {
            tag: page.tag.take(),
            latest: page.items.first().and_then(|post| post.updated_at).unwrap_or(bookmark.latest),
        };
        loop {
            let (count, before) = (page.items.len(), posts.len());
            posts.extend(
                page.items.into_iter().filter(|post| post.updated_at >= Some(since)).map(|post| (kind, post)),
            );
            let Some(next) = page.next.filter(|_| count > 0 && posts.len() - before == count) else { break };
            let Some(more) = watcher.github.page(&next, None).await? else { break };
            page = more;
        }
        found.bookmarks.push((list, bookmark));
    }
    // Reviews have no list for a whole repository, but each one updates its pull request.
    let pulls: Vec<_> =
        posts.iter().filter_map(|(_, post)| post.pull_request.as_ref().and(post.number)).collect();
    for number in pulls {
        let reviews = watcher.github.all(&format!("repos/{repository}/pulls/{number}/reviews")).await?;
        posts.extend(reviews.into_iter().map(|review| (Kind::Review, review)));
    }

    let mut people = People::of(watcher, repository);
    for (kind, post) in posts {
        let Some(request) = request_in(&post, kind, repository, &watcher.settings.trigger) else { continue };
        let key = request.key();
        let is_new = request.asked > start && !found.requests.iter().any(|other| other.key() == key);
        if is_new
            && !watcher.store.knows_request(&key)?
            && people.include(&request.author).await?
            && !is_settled(watcher, &request).await?
        {
            found.requests.push(request);
        }
    }
    found.requests.sort_by_key(|request| request.asked);
    Ok(found)
}

fn request_in(post: &Post, kind: Kind, repository: &str, word: &str) -> Option<Request> {
    let text = post.title.iter().map(String::as_str).chain([post.text()]).collect::<Vec<_>>().join("\n\n");
    let mode = trigger::mode(&text, word).filter(|_| !posts::is_ours(post))?;
    let number_in = |url: &String| url.rsplit('/').next()?.parse().ok();
    let about = || {
        format!(
            "{}\n{}",
            post.path.as_deref().unwrap_or_default(),
            post.diff_hunk.as_deref().unwrap_or_default()
        )
    };
    Some(Request {
        repository: repository.to_owned(),
        number: post
            .number
            .or_else(|| post.issue_url.as_ref().or(post.pull_request_url.as_ref()).and_then(number_in))?,
        kind,
        id: post.id,
        thread: (kind == Kind::ReviewComment).then(|| (post.in_reply_to_id.unwrap_or(post.id), about())),
        author: post.author().to_owned(),
        text,
        // A review that is still a draft has none.
        asked: post.created_at?,
        mode,
        tries: 0,
        failures: 0,
        session: None,
        target: None,
        outcome: None,
    })
}

/// Its issue has been closed since, or is gone.
async fn is_settled(watcher: &Watcher<'_>, request: &Request) -> Result<bool> {
    match watcher.github.get::<Post>(&format!("repos/{}/issues/{}", request.repository, request.number)).await
    {
        Err(error) if is_absent(&error) => Ok(true),
        found => Ok(found?.0.closed_at >= Some(request.asked)),
    }
}

fn is_absent(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Refusal(StatusCode::NOT_FOUND | StatusCode::GONE, _)))
}

impl<'a> People<'a> {
    pub fn of(watcher: &'a Watcher<'a>, repository: &'a str) -> Self {
        Self { watcher, repository, known: HashMap::new() }
    }

    pub async fn include(&mut self, login: &str) -> Result<bool> {
        if let Some(listed) = &self.watcher.settings.people {
            return Ok(!login.is_empty()
                && listed
                    .iter()
                    .any(|name| name.trim().trim_start_matches('@').eq_ignore_ascii_case(login)));
        }
        // That leaves out apps, whose names end in `[bot]`.
        if login.is_empty() || !login.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
            return Ok(false);
        }
        if !self.known.contains_key(login) {
            let path = format!("repos/{}/collaborators/{login}/permission", self.repository);
            let can_write = match self.watcher.github.get::<serde_json::Value>(&path).await {
                Err(error) if is_absent(&error) => false,
                found => matches!(found?.0["permission"].as_str(), Some("admin" | "write")),
            };
            self.known.insert(login.to_owned(), can_write);
        }
        Ok(self.known[login])
    }
}
