//! One line of styled text, and the ways to make it fit.

use anstyle::Style;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::text::visible;

const TAB: &str = "    ";

/// It holds only what a terminal prints, so its width is known.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Row(Vec<(Style, String)>);

impl Row {
    pub fn of(style: Style, text: &str) -> Self {
        Self::default().with(style, text)
    }

    pub fn with(mut self, style: Style, text: &str) -> Self {
        self.push(style, text);
        self
    }

    pub fn push(&mut self, style: Style, text: &str) {
        let text = visible(text).replace('\t', TAB).replace('\n', " ");
        text.chars().for_each(|c| self.push_char(style, c));
    }

    pub fn joined(mut self, other: &Self) -> Self {
        self.0.extend_from_slice(&other.0);
        self
    }

    pub fn spans(&self) -> &[(Style, String)] {
        &self.0
    }

    pub fn width(&self) -> usize {
        self.0.iter().map(|(_, text)| text.width()).sum()
    }

    /// Broken wherever a row is full.
    pub fn split(&self, columns: usize) -> Vec<Self> {
        self.broken(columns, false)
    }

    /// Broken between words, where it can be.
    pub fn wrapped(&self, columns: usize) -> Vec<Self> {
        self.broken(columns, true)
    }

    fn broken(&self, columns: usize, keeps_words: bool) -> Vec<Self> {
        let cells: Vec<_> =
            self.0.iter().flat_map(|(style, text)| text.chars().map(move |c| (*style, c))).collect();
        let (mut rows, mut rest) = (Vec::new(), &cells[..]);
        loop {
            let mut width = 0;
            let overflows = |(_, c): &(Style, char)| {
                // What follows a character may make it an emoji, which is wider.
                width += if *c == '\u{fe0f}' { 1 } else { c.width().unwrap_or(0) };
                width > columns
            };
            let Some(full) = rest.iter().position(overflows) else {
                rows.push(Self::from_cells(rest));
                return rows;
            };
            let space =
                rest[..=full].iter().rposition(|(_, c)| *c == ' ').filter(|at| keeps_words && *at > 0);
            let end = space.unwrap_or(full.max(1));
            rows.push(Self::from_cells(&rest[..end]));
            rest = &rest[end + usize::from(space.is_some())..];
        }
    }

    fn from_cells(cells: &[(Style, char)]) -> Self {
        let mut row = Self::default();
        cells.iter().for_each(|(style, c)| row.push_char(*style, *c));
        row
    }

    fn push_char(&mut self, style: Style, c: char) {
        match self.0.last_mut() {
            Some((last, text)) if *last == style => text.push(c),
            _ => self.0.push((style, c.into())),
        }
    }
}
