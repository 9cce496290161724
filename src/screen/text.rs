//! Makes text from a guest, a model or a server safe to show, and short enough.

use std::borrow::Cow;

use unicode_width::UnicodeWidthChar;

/// Spells out every character that a terminal would obey. Dropping them could hide code from a review.
pub fn visible(text: &str) -> Cow<'_, str> {
    if !text.contains(is_obeyed) {
        return text.into();
    }
    let spell = |c: char| match c as u32 {
        code @ 0..0x20 => char::from_u32(0x2400 + code).unwrap_or_default().to_string(),
        _ => c.escape_unicode().to_string(),
    };
    text.chars().map(|c| if is_obeyed(c) { spell(c) } else { c.to_string() }).collect::<String>().into()
}

/// JSON must escape only the first 32 control characters.
pub fn escaped_json(json: &str) -> Cow<'_, str> {
    if !json.contains(is_obeyed) {
        return json.into();
    }
    json.chars()
        .map(|c| if is_obeyed(c) { format!("\\u{:04x}", c as u32) } else { c.to_string() })
        .collect::<String>()
        .into()
}

fn is_obeyed(c: char) -> bool {
    let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    reorders || c.is_control() && !matches!(c, '\n' | '\t')
}

/// A program's output without its colours and carriage returns, which would only be noise.
pub fn uncoloured(output: &str) -> String {
    let mut pieces = output.split("\x1b[");
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let rest = piece.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        plain += &rest.strip_prefix(['m', 'K']).map_or_else(|| Cow::from(format!("\x1b[{piece}")), Cow::from);
    }
    plain.replace("\r\n", "\n").replace('\r', "\n")
}

/// Turns output into text, as it comes in pieces.
#[derive(Default)]
pub struct Decoder {
    /// The start of a character whose end is in the next piece.
    partial: Vec<u8>,
}

impl Decoder {
    pub fn decode(&mut self, bytes: &[u8]) -> String {
        let mut whole = [&self.partial, bytes].concat();
        let unfinished = whole.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        self.partial = whole.split_off(whole.len() - unfinished);
        String::from_utf8_lossy(&whole).into_owned()
    }
}

/// One line that fits in `columns`.
pub fn fitted(text: &str, columns: usize) -> String {
    let text = visible(text).replace('\n', " ").replace('\t', "  ");
    let mut width = 0;
    let ends: Vec<_> = (text.char_indices().take(columns * 4))
        .map(|(at, c)| {
            width += c.width().unwrap_or(0);
            (at, width)
        })
        .collect();
    match ends.iter().find(|(_, end)| *end >= columns) {
        Some((at, _)) if width > columns => format!("{}…", &text[..*at]),
        _ => text,
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few, and how many more there are.
pub fn some_of(items: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 12;
    let shown = items.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if items.len() > SHOWN { format!("{shown} and {} more", items.len() - SHOWN) } else { shown }
}

pub fn age(started: jiff::Timestamp) -> String {
    let seconds = jiff::Timestamp::now().duration_since(started).as_secs().max(0);
    let (size, unit) = [(86_400, 'd'), (3600, 'h'), (60, 'm')]
        .into_iter()
        .find(|(size, _)| seconds >= *size)
        .unwrap_or((1, 's'));
    format!("{}{unit}", seconds / size)
}

/// With the day, unless that is today.
pub fn clock(time: jiff::Timestamp) -> String {
    let local = time.to_zoned_datetime(jiff::tz::TimeZone::system());
    local
        .strftime(if local.date() == jiff::ZonedDateTime::now().date() {
            "%H:%M:%S"
        } else {
            "%a %d %b %H:%M"
        })
        .to_string()
}

/// As a block of Markdown that nothing in it can end.
pub fn fenced(text: &str) -> String {
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    format!("{fence}\n{}\n{fence}", text.trim_end_matches('\n'))
}

pub fn megabytes(bytes: u64) -> String {
    format!("{} MB", bytes.div_ceil(1_000_000))
}

pub fn dollars(amount: f64) -> String {
    if amount > 0.0 && amount < 1.0 { format!("${amount:.4}") } else { format!("${amount:.2}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_codes_are_shown_and_not_obeyed() {
        assert_eq!(visible("a\x1b]52;c;x\x07\r\u{9b}\u{202e}\tb\n"), "a␛]52;c;x␇␍\\u{9b}\\u{202e}\tb\n");
        assert_eq!(escaped_json("\"\u{9b}é\""), "\"\\u009bé\"");
        assert_eq!(uncoloured("\x1b[1;31mred\x1b[0m\r\n\x1b[2J"), "red\n\x1b[2J");
    }

    #[test]
    fn wide_characters_are_fitted_by_their_width() {
        assert_eq!(fitted("日本語です", 6), "日本…");
        assert_eq!(fitted("abc\ndef", 7), "abc def");
    }
}
