//! Whether a text asks for work, and for which.

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use super::request::Mode;

const QUOTES: [(char, char); 4] = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];
const QUESTIONS: [&str; 10] = ["how", "why", "what", "where", "when", "which", "who", "is", "does", "should"];
/// After one of these, the name of a mode is only part of what is to be made.
const ORDERS: [&str; 9] =
    ["add", "change", "create", "delete", "move", "refactor", "remove", "rename", "update"];

/// `word` is in lower case. It counts only in the author's own words, so not in a quotation or in code.
pub fn mode(text: &str, word: &str) -> Option<Mode> {
    let own = own_words(text).to_lowercase();
    let is_joined = |c: char| c.is_alphanumeric() || "_-/".contains(c);
    let (line, before, after) = own.lines().find_map(|line| {
        let mut places =
            line.match_indices(word).map(|(at, _)| (line, &line[..at], &line[at + word.len()..]));
        places.find(|(_, before, after)| {
            !before.ends_with(is_joined) && !after.starts_with(is_joined) && !is_quoted(before, after)
        })
    })?;
    let named = |text: &str| {
        text.split(|c: char| !c.is_alphanumeric()).find_map(|word| match word {
            "implement" => Some(Mode::Implement),
            "fix" => Some(Mode::Fix),
            "review" => Some(Mode::Review),
            "answer" | "explain" => Some(Mode::Answer),
            _ => None,
        })
    };
    let mut words = after.split(|c: char| !c.is_alphanumeric());
    let opening = words.find(|word| !["", "please"].contains(word)).unwrap_or_default();
    if ORDERS.contains(&opening) {
        return Some(Mode::Implement);
    }
    let is_question = QUESTIONS.contains(&opening);
    let elsewhere =
        || if after.contains(char::is_alphanumeric) { None } else { named(before).or_else(|| named(&own)) };
    let usual = if is_question || line.contains('?') { Mode::Answer } else { Mode::Implement };
    Some(named(after).filter(|mode| !is_question || !mode.changes_code()).or_else(elsewhere).unwrap_or(usual))
}

fn is_quoted(before: &str, after: &str) -> bool {
    QUOTES.into_iter().any(|(open, close)| {
        // An apostrophe, or a closing mark, follows a word.
        let opens = |start: &str| !start.ends_with(|c: char| !c.is_whitespace() && c != '(');
        before.rsplit_once(open).is_some_and(|(start, inside)| opens(start) && !inside.contains(close))
            && after.contains(close)
    })
}

fn own_words(text: &str) -> String {
    let (mut words, mut depth, mut html_depth) = (String::new(), 0, 0_i32);
    for event in Parser::new_ext(text, Options::ENABLE_STRIKETHROUGH) {
        match event {
            Event::Start(Tag::BlockQuote(_) | Tag::CodeBlock(_) | Tag::Strikethrough | Tag::Image { .. }) => {
                depth += 1
            }
            Event::End(TagEnd::BlockQuote(_) | TagEnd::CodeBlock | TagEnd::Strikethrough | TagEnd::Image) => {
                depth -= 1
            }
            Event::Html(html) | Event::InlineHtml(html) => {
                let count = |start| {
                    ["blockquote", "code", "pre", "q>"]
                        .map(|tag| html.to_lowercase().matches(&format!("{start}{tag}")).count() as i32)
                };
                html_depth += count("<").iter().sum::<i32>() - count("</").iter().sum::<i32>();
            }
            Event::Text(text) if depth == 0 && html_depth <= 0 => words += &text,
            Event::Code(_) => words.push(' '),
            Event::SoftBreak | Event::HardBreak | Event::Start(Tag::Item) => words.push('\n'),
            Event::End(TagEnd::Paragraph | TagEnd::Heading(_) | TagEnd::Item) => words.push('\n'),
            _ => {}
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_word_counts_where_it_is_the_author_s_own() {
        use Mode::{Answer, Fix, Implement, Review};
        for (text, expected) in [
            ("!Steading add a flag", Some(Implement)),
            ("!steading please add a review button", Some(Implement)),
            ("It's broken.\r\n\r\n**!steading**, can you fix the parser's test?", Some(Fix)),
            ("!steading please do a code review, and say what to fix", Some(Review)),
            ("Review this.\n!steading", Some(Review)),
            ("!steading how would you fix it", Some(Answer)),
            ("!steading any idea?", Some(Answer)),
            ("> !steading fix\n\n\"No.\" !steading answer \"why\"", Some(Answer)),
            ("> they said\n!steading fix", None),
            ("Write `!steading fix`, or \"!steading review\", or ‘then !steading’", None),
            ("```\n!steading\n```\n\n    !steading\n\n<!-- !steading -->\n~~!steading~~", None),
            ("<blockquote>\n\n!steading\n\n</blockquote> <code>!steading</code>", None),
            ("!steadings and no!steading and !steading-bot", None),
        ] {
            assert_eq!(mode(text, "!steading"), expected, "{text}");
        }
    }
}
