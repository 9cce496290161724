//! What the watcher writes on GitHub. Each post names its request, so that none is made twice, and none is taken
//! for a request itself.

use anyhow::Result;
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use serde_json::{Value, json};

use super::github::{GitHub, Post};
use super::request::{Kind, Request};
use crate::screen::text::fenced;

const MARK: &str = "<!-- steading ";
/// Together they stay below GitHub's 65,536.
const TEXT_CHARACTERS: usize = 45_000;
const RECEIPT_CHARACTERS: usize = 8000;
const ESCAPING_ROUNDS: usize = 10;

pub fn is_ours(post: &Post) -> bool {
    post.text().starts_with(MARK)
}

pub async fn react(github: &GitHub, request: &Request) -> Result<()> {
    let place = match request.kind {
        Kind::Issue | Kind::Review => format!("issues/{}", request.number),
        Kind::Comment => format!("issues/comments/{}", request.id),
        Kind::ReviewComment => format!("pulls/comments/{}", request.id),
    };
    github
        .post::<Value>(
            &format!("repos/{}/{place}/reactions", request.repository),
            json!({ "content": "eyes" }),
        )
        .await
        .map(drop)
}

/// `own` is steading's word, and `said` the agent's.
pub fn body(request: &Request, own: &str, said: &str, receipt: &str) -> String {
    let receipt = fenced(&format!("{receipt:.RECEIPT_CHARACTERS$}"));
    // The agent's text comes last, where a fence that it leaves open hides nothing.
    let said = harmless(&format!("{:.TEXT_CHARACTERS$}", said.trim()));
    format!(
        "{}\n{own}\n\n<details><summary>Receipt</summary>\n\n{receipt}\n</details>\n\n{said}",
        mark(request)
    )
}

/// These two return the post's address.
pub async fn reply(github: &GitHub, request: &Request, body: String) -> Result<String> {
    let (repository, number) = (&request.repository, request.number);
    let list = format!(
        "repos/{repository}/{}/{number}/comments",
        if request.thread.is_some() { "pulls" } else { "issues" }
    );
    if request.tries > 1
        && let Some(made) =
            github.all(&list).await?.into_iter().find(|post| post.text().starts_with(&mark(request)))
    {
        return Ok(made.html_url);
    }
    let path = request.thread.as_ref().map_or(list.clone(), |(first, _)| format!("{list}/{first}/replies"));
    Ok(github.post::<Post>(&path, json!({ "body": body })).await?.html_url)
}

pub async fn open_pull(
    github: &GitHub,
    request: &Request,
    title: &str,
    (head, base): (&str, &str),
    body: String,
) -> Result<String> {
    let (path, owner) = (
        format!("repos/{}/pulls", request.repository),
        request.repository.split('/').next().unwrap_or_default(),
    );
    if request.tries > 1
        && let Some(made) =
            github.get::<Vec<Post>>(&format!("{path}?state=all&head={owner}:{head}")).await?.0.pop()
    {
        return Ok(made.html_url);
    }
    Ok(github
        .post::<Post>(&path, json!({ "title": title, "head": head, "base": base, "body": body }))
        .await?
        .html_url)
}

fn mark(request: &Request) -> String {
    format!("{MARK}{} -->", request.key())
}

/// It stays Markdown, but mentions nobody and loads nothing: an image's address could carry the code away.
fn harmless(text: &str) -> String {
    let mut text = text.to_owned();
    for _ in 0..ESCAPING_ROUNDS {
        let (mut edits, mut is_code) = (Vec::new(), false);
        for (event, range) in
            Parser::new_ext(&text, Options::ENABLE_TABLES | Options::ENABLE_FOOTNOTES).into_offset_iter()
        {
            let places = |wanted: char| {
                text[range.clone()].match_indices(wanted).map(|(at, _)| range.start + at).collect::<Vec<_>>()
            };
            match event {
                Event::Start(Tag::CodeBlock(_)) => is_code = true,
                Event::End(TagEnd::CodeBlock) => is_code = false,
                Event::Start(Tag::Image { .. }) => edits.push((range.start..range.start + 1, "&#33;")),
                Event::Html(_) | Event::InlineHtml(_) => {
                    edits.extend(places('<').into_iter().map(|at| (at..at + 1, "&lt;")))
                }
                Event::Text(shown)
                    if !is_code && shown.contains('@') && text[range.clone()].starts_with('&') =>
                {
                    edits.push((range, "@"))
                }
                Event::Text(_) if !is_code => {
                    let mentions =
                        places('@').into_iter().filter(|at| !text[at + 1..].starts_with('\u{200b}'));
                    edits.extend(mentions.map(|at| (at..at + 1, "@\u{200b}")));
                }
                _ => {}
            }
        }
        if edits.is_empty() {
            return text;
        }
        edits.sort_by_key(|(range, _)| std::cmp::Reverse(range.start));
        edits.dedup();
        edits.into_iter().for_each(|(range, new)| text.replace_range(range, new));
    }
    fenced(&text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_s_text_loads_nothing_and_mentions_nobody() {
        let code = "**Use** `vec![<T>]` and\n```rust\n@x ![a](b) <img>\n```\n";
        assert_eq!(harmless(code), code);
        assert_eq!(
            harmless("@team &#64;b ![a](https://x/?s) <img src=x>"),
            "@\u{200b}team @\u{200b}b &#33;[a](https://x/?s) &lt;img src=x>"
        );
        assert_eq!(harmless("<div>\n![a][b]\n\n[b]: https://x"), "&lt;div>\n&#33;[a][b]\n\n[b]: https://x");
    }
}
