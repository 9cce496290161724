//! Markdown for services that limit a message's length, and for one that takes only some HTML.

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// Longer, a line is not taken for the start of a block of code, so that repeating it always leaves room.
const FENCE_BYTES: usize = 60;

/// Each piece is at most `most` long, in UTF-16 and as `render` makes it. A block of code that is cut is closed and
/// opened again.
pub fn split(text: &str, most: usize, render: fn(&str) -> String) -> Vec<String> {
    let (mut rest, mut fence, mut pieces) =
        (text.trim_end().trim_start_matches(['\r', '\n']), String::new(), Vec::new());
    while !rest.trim().is_empty() {
        let piece = |end: usize| {
            let text = format!("{fence}{}", &rest[..end]);
            let open = open_fence(&text)
                .filter(|_| end < rest.len())
                .map(|(line, marks)| (format!("{line}\n"), format!("\n{marks}")));
            let (opening, closing) = open.unwrap_or_default();
            (format!("{}{closing}", text.trim_end()), opening)
        };
        let fits = |end: &usize| render(&piece(*end).0).encode_utf16().count() <= most;
        let ends: Vec<_> = rest.char_indices().map(|(at, c)| at + c.len_utf8()).take(most).collect();
        let longest =
            if ends.last().is_some_and(fits) { ends.len() } else { ends.partition_point(fits).max(1) };
        let longest = ends[longest - 1];
        let breaks =
            ["\n\n", "\n", " "].into_iter().filter_map(|gap| Some(rest[..longest].rfind(gap)? + gap.len()));
        let end =
            breaks.filter(|end| longest < rest.len() && *end > longest / 2).find(fits).unwrap_or(longest);
        let (text, opening) = piece(end);
        pieces.extend(Some(text).filter(|text| !text.trim().is_empty()));
        (rest, fence) = (&rest[end..], opening);
    }
    pieces
}

/// The line that has opened a block which `text` does not close, and its marks.
fn open_fence(text: &str) -> Option<(&str, &str)> {
    text.lines().map(str::trim).fold(None, |open: Option<(&str, &str)>, line| {
        let mark = if line.starts_with('~') { '~' } else { '`' };
        let (marks, info) = line.split_at(line.len() - line.trim_start_matches(mark).len());
        match open {
            Some((_, opening)) if marks.starts_with(opening) && info.is_empty() => None,
            None if marks.len() >= 3 && !info.contains('`') && line.len() <= FENCE_BYTES => {
                Some((line, marks))
            }
            open => open,
        }
    })
}

/// Telegram's: no lists, headings or tables, and no quotation in another.
pub fn html(markdown: &str) -> String {
    let escaped = |text: &str| {
        text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
    };
    let (mut html, mut closings, mut lists, mut quotes) =
        (String::new(), Vec::new(), Vec::<Option<u64>>::new(), 0);
    let mut events =
        Parser::new_ext(markdown, Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TABLES).into_offset_iter();
    while let Some((event, range)) = events.next() {
        match event {
            Event::Start(Tag::Table(_)) => {
                html += &format!("<pre>{}</pre>\n\n", escaped(markdown[range].trim_end()));
                events.find(|(event, _)| *event == Event::End(TagEnd::Table));
            }
            Event::Start(tag) => {
                quotes += usize::from(matches!(tag, Tag::BlockQuote(_)));
                let (opening, closing): (String, _) = match &tag {
                    Tag::Strong => ("<b>".into(), "</b>"),
                    Tag::Emphasis => ("<i>".into(), "</i>"),
                    Tag::Strikethrough => ("<s>".into(), "</s>"),
                    Tag::Heading { .. } => ("<b>".into(), "</b>\n\n"),
                    Tag::BlockQuote(_) if quotes == 1 => ("<blockquote>".into(), "</blockquote>\n\n"),
                    Tag::CodeBlock(CodeBlockKind::Fenced(info))
                        if let Some(language) = info.split_whitespace().next() =>
                    {
                        (format!("<pre><code class=\"language-{}\">", escaped(language)), "</code></pre>\n\n")
                    }
                    Tag::CodeBlock(_) => ("<pre>".into(), "</pre>\n\n"),
                    Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }
                        if dest_url.starts_with("http") && !closings.contains(&"</a>") =>
                    {
                        (format!("<a href=\"{}\">", escaped(dest_url)), "</a>")
                    }
                    Tag::List(start) => {
                        lists.push(*start);
                        (
                            if html.is_empty() || html.ends_with(['\n', '>']) { "" } else { "\n" }.into(),
                            if lists.len() == 1 { "\n\n" } else { "\n" },
                        )
                    }
                    Tag::Item => {
                        let number = lists
                            .last_mut()
                            .and_then(Option::as_mut)
                            .map(|next| std::mem::replace(next, *next + 1));
                        (
                            "  ".repeat(lists.len() - 1)
                                + &number.map_or("• ".into(), |number| format!("{number}. ")),
                            "\n",
                        )
                    }
                    Tag::Paragraph | Tag::HtmlBlock => (String::new(), "\n\n"),
                    _ => (String::new(), ""),
                };
                html += &opening;
                closings.push(closing);
            }
            Event::End(tag) => {
                quotes -= usize::from(matches!(tag, TagEnd::BlockQuote(_)));
                lists.pop_if(|_| matches!(tag, TagEnd::List(_)));
                let closing = closings.pop().unwrap_or_default();
                html.truncate(if closing.ends_with('\n') {
                    html.trim_end_matches('\n').len()
                } else {
                    html.len()
                });
                html += closing;
            }
            Event::Code(text) => html += &format!("<code>{}</code>", escaped(&text)),
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => html += &escaped(&text),
            Event::Rule => html += "———\n\n",
            _ => html.push('\n'),
        }
    }
    html.trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markdown_becomes_the_html_that_telegram_takes() {
        let text = "# A <b>\n\n**x** `a<b` [l](https://h/?a=\"&b) [j](javascript:x)\n\n1. one\n   - two\n2. three\n\n> q\n> > r\n\n```rs\nif a && b\n```\n|a|\n|-|\n|b|";
        let expected = "<b>A &lt;b&gt;</b>\n\n<b>x</b> <code>a&lt;b</code> <a href=\"https://h/?a=&quot;&amp;b\">l</a> j\n\n1. one\n  • two\n2. three\n\n\
            <blockquote>q\n\nr</blockquote>\n\n<pre><code class=\"language-rs\">if a &amp;&amp; b</code></pre>\n\n<pre>|a|\n|-|\n|b|</pre>";
        assert_eq!(html(text), expected);
    }

    #[test]
    fn every_piece_fits_once_escaped_has_whole_fences_and_loses_nothing() {
        let words = [
            "word",
            "<&>",
            "😀",
            "**bold**",
            "\n",
            "\n\n",
            "\n```py\nx < 1\n```\n",
            &"long".repeat(80),
            &format!("\n```py\n{}```\n", "a<b\n".repeat(90)),
        ];
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..40 {
            let text = (0..40).map(|_| words[random.usize(..words.len())]).collect::<Vec<_>>().join(" ");
            let pieces = split(&text, 200, html);
            assert!(
                pieces
                    .iter()
                    .all(|piece| html(piece).encode_utf16().count() <= 200 && open_fence(piece).is_none()),
                "{pieces:?}"
            );
            let bare =
                |text: &str| text.replace("```py", "").replace("```", "").replace(char::is_whitespace, "");
            assert_eq!(bare(&pieces.concat()), bare(&text));
        }
    }
}
