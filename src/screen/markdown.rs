//! A model's Markdown, laid out for a terminal. Nothing that it says is left out: a link shows its address.

use anstyle::Style;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use super::row::Row;
use super::{BOLD, CYAN, DIM, PLAIN, patch};

const OPTIONS: Options =
    Options::ENABLE_TABLES.union(Options::ENABLE_STRIKETHROUGH).union(Options::ENABLE_TASKLISTS);
/// Deeper nesting is not indented further.
const LEAST_COLUMNS: usize = 20;
const CELL_GAP: &str = " │ ";

/// It starts with an empty row, unless it is empty. Code is not wrapped, so that it can be copied.
pub fn render(text: &str, columns: usize) -> Vec<Row> {
    let mut layout = Layout { columns, wants_gap: true, ..Layout::default() };
    Parser::new_ext(text, OPTIONS).for_each(|event| layout.take(event));
    layout.end_line();
    layout.rows
}

/// How much of a text that is still growing is in blocks that can no longer change.
pub fn finished_length(text: &str) -> usize {
    let whole_lines = &text[..text.rfind('\n').map_or(0, |end| end + 1)];
    let (mut depth, mut last_block) = (0_usize, 0);
    for (event, place) in Parser::new_ext(whole_lines, OPTIONS).into_offset_iter() {
        last_block = if depth == 0 { place.start } else { last_block };
        match event {
            Event::Start(_) => depth += 1,
            Event::End(_) => depth -= 1,
            _ => {}
        }
    }
    text[..last_block].rfind('\n').map_or(0, |end| end + 1)
}

#[derive(Default)]
struct Layout {
    columns: usize,
    rows: Vec<Row>,
    line: Row,
    styles: Vec<Style>,
    /// For each open quote or item: what starts its next row, and what starts those after.
    margins: Vec<(Row, Row)>,
    /// For each open list: its next number, if it has numbers.
    lists: Vec<Option<u64>>,
    links: Vec<String>,
    /// The open block of code, and whether it is a patch.
    code: Option<(String, bool)>,
    table: Vec<Vec<Row>>,
    wants_gap: bool,
}

impl Layout {
    fn take(&mut self, event: Event<'_>) {
        let style = self.styles.last().copied().unwrap_or_default();
        match event {
            Event::Start(tag) => self.open(tag, style),
            Event::End(tag) => self.close(tag),
            Event::Text(text) | Event::Html(text) if let Some((code, _)) = &mut self.code => *code += &text,
            Event::Text(text) | Event::InlineHtml(text) => self.line.push(style, &text),
            Event::Code(text) => self.line.push(style.fg_color(CYAN.get_fg_color()), &text),
            // In a conversation, a line's end is meant.
            Event::SoftBreak | Event::HardBreak => self.end_line(),
            Event::TaskListMarker(is_done) => self.line.push(DIM, if is_done { "[x] " } else { "[ ] " }),
            Event::Rule => {
                self.end_line();
                self.add(Row::of(DIM, &"─".repeat(self.room().min(LEAST_COLUMNS))));
                self.wants_gap = true;
            }
            _ => {}
        }
    }

    fn open(&mut self, tag: Tag<'_>, style: Style) {
        match tag {
            Tag::Emphasis => self.styles.push(style.italic()),
            Tag::Strong | Tag::Heading { .. } => self.styles.push(style.bold()),
            Tag::Strikethrough => self.styles.push(style.strikethrough()),
            Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => {
                self.styles.push(style.underline());
                self.links.push(dest_url.into_string());
            }
            Tag::BlockQuote(_) => {
                self.end_line();
                self.leave_gap();
                self.margins.push((Row::of(DIM, "▌ "), Row::of(DIM, "▌ ")));
            }
            Tag::List(first) => {
                self.end_line();
                self.lists.push(first);
            }
            Tag::Item => {
                let marker = match self.lists.last_mut() {
                    Some(Some(number)) => format!("{}. ", std::mem::replace(number, *number + 1)),
                    _ => "• ".to_owned(),
                };
                let marker = Row::of(PLAIN, &marker);
                self.margins.push((marker.clone(), blank(marker.width())));
            }
            Tag::CodeBlock(_) | Tag::HtmlBlock => {
                self.end_line();
                let is_patch = matches!(tag, Tag::CodeBlock(CodeBlockKind::Fenced(name)) if matches!(&*name, "diff" | "patch"));
                self.code = Some((String::new(), is_patch));
            }
            Tag::TableHead | Tag::TableRow => {
                self.styles.push(if self.table.is_empty() { BOLD } else { style });
                self.table.push(Vec::new());
            }
            _ => self.end_line(),
        }
    }

    fn close(&mut self, tag: TagEnd) {
        match tag {
            TagEnd::Emphasis
            | TagEnd::Strong
            | TagEnd::Strikethrough
            | TagEnd::TableHead
            | TagEnd::TableRow => {
                self.styles.pop();
            }
            TagEnd::Link | TagEnd::Image => {
                self.styles.pop();
                let is_shown =
                    |address: &String| self.line.spans().last().is_some_and(|(_, text)| text == address);
                if let Some(address) = self.links.pop().filter(|address| !is_shown(address)) {
                    self.line.push(DIM, &format!(" ({address})"));
                }
            }
            TagEnd::TableCell => {
                let cell = std::mem::take(&mut self.line);
                self.table.last_mut().into_iter().for_each(|row| row.push(cell.clone()));
            }
            TagEnd::Item => {
                self.end_line();
                self.margins.pop();
            }
            TagEnd::List(_) => {
                self.lists.pop();
                self.wants_gap |= self.lists.is_empty();
            }
            block => {
                self.end_line();
                match block {
                    TagEnd::Heading(_) => drop(self.styles.pop()),
                    TagEnd::BlockQuote(_) => drop(self.margins.pop()),
                    TagEnd::Table => self.add_table(),
                    _ => self.add_code(),
                }
                self.wants_gap = true;
            }
        }
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.line);
        if line != Row::default() {
            line.wrapped(self.room()).into_iter().for_each(|row| self.add(row));
        }
    }

    fn add_code(&mut self) {
        let Some((code, is_patch)) = self.code.take() else { return };
        for (style, line) in patch::coloured(&code) {
            self.add(blank(2).with(if is_patch { style } else { CYAN }, line));
        }
    }

    /// The widest columns give way until it fits.
    fn add_table(&mut self) {
        let table = std::mem::take(&mut self.table);
        let widest = |column: usize| table.iter().filter_map(|row| row.get(column)).map(Row::width).max();
        let mut widths: Vec<_> = (0..).map_while(widest).map(|width| width.min(self.room())).collect();
        let room = self.room().saturating_sub(CELL_GAP.chars().count() * widths.len().saturating_sub(1));
        for limit in (4..self.room()).rev() {
            if widths.iter().sum::<usize>() > room {
                widths.iter_mut().for_each(|width| *width = limit.min(*width));
            }
        }
        for (number, cells) in table.iter().enumerate() {
            let cells: Vec<_> = cells.iter().zip(&widths).map(|(cell, width)| cell.wrapped(*width)).collect();
            for line in 0..cells.iter().map(Vec::len).max().unwrap_or(0) {
                let (mut row, mut padding) = (Row::default(), None);
                for (cell, width) in cells.iter().zip(&widths) {
                    let part = cell.get(line).cloned().unwrap_or_default();
                    if let Some(padding) = padding.replace(width.saturating_sub(part.width())) {
                        row = row.joined(&blank(padding)).with(DIM, CELL_GAP);
                    }
                    row = row.joined(&part);
                }
                self.add(row);
            }
            if number == 0 {
                let rules: Vec<_> = widths.iter().map(|width| "─".repeat(*width)).collect();
                self.add(Row::of(DIM, &rules.join("─┼─")));
            }
        }
    }

    fn add(&mut self, row: Row) {
        self.leave_gap();
        let shown = self.shown_margins();
        let margin = self.margins[..shown].iter_mut().fold(Row::default(), |margin, (next, later)| {
            margin.joined(&std::mem::replace(next, later.clone()))
        });
        self.rows.push(margin.joined(&row));
    }

    fn leave_gap(&mut self) {
        if std::mem::take(&mut self.wants_gap) {
            self.rows.push(Row::default());
        }
    }

    fn room(&self) -> usize {
        self.columns
            - self.margins[..self.shown_margins()].iter().map(|(_, later)| later.width()).sum::<usize>()
    }

    fn shown_margins(&self) -> usize {
        let mut taken = LEAST_COLUMNS;
        let fits = |(_, later): &&(Row, Row)| {
            taken += later.width();
            taken <= self.columns
        };
        self.margins.iter().take_while(fits).count()
    }
}

fn blank(columns: usize) -> Row {
    Row::of(PLAIN, &" ".repeat(columns))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain(text: &str, columns: usize) -> String {
        let line = |row: &Row| row.spans().iter().map(|(_, text)| text.as_str()).collect::<String>();
        render(text, columns).iter().skip(1).map(|row| line(row).trim_end().to_owned() + "\n").collect()
    }

    #[test]
    fn blocks_are_laid_out() {
        let cases = [
            ("# Title\nSome **bold** `code`.", "Title\n\nSome bold code.\n"),
            (
                "- one two three four five six seven\n  1. inner\n  2. next\n- [x] done\n\nAfter",
                "• one two three four five six\n  seven\n  1. inner\n  2. next\n• [x] done\n\nAfter\n",
            ),
            ("> quoted\n\n```sh\na   *b*\n\n\tc\n```", "▌ quoted\n\n  a   *b*\n\n      c\n"),
            ("[here](https://a.test) <b>\n<https://b.test>", "here (https://a.test) <b>\nhttps://b.test\n"),
            ("<!-- unseen -->\n\n&#27;[2J", "  <!-- unseen -->\n\n␛[2J\n"),
            (
                "| Name | Says |\n|-|-|\n| 日本 | one two three four five six |",
                "Name │ Says\n─────┼────────────────────────\n日本 │ one two three four five\n     │ six\n",
            ),
        ];
        for (text, expected) in cases {
            assert_eq!(plain(text, 30), expected);
        }
    }

    #[test]
    fn a_block_is_finished_once_the_next_has_a_whole_line() {
        for (finished, growing) in [
            ("", "One\n\nTw"),
            ("One\n\n", "Two\n"),
            ("One\n", "```\na\n\nb\n"),
            ("", "- a\n\n- b\n"),
            ("a\n\n", "    b\n"),
        ] {
            assert_eq!(finished_length(&format!("{finished}{growing}")), finished.len(), "{growing:?}");
        }
    }

    #[test]
    fn any_text_at_any_width_is_shown_without_control_codes() {
        let pieces = [
            "\n", "\n\n", "> ", "- ", "1. ", "  ", "```", "diff", "|", "|-|-|\n", "*", "**", "`", "[a](b)",
            "#", "<p>", "---", "日", "word ", "\x1b", "\r", "\t", "&#7;", "\u{fe0f}",
        ];
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..3000 {
            let text: String = (0..random.usize(..40)).filter_map(|_| random.choice(pieces)).collect();
            let shown = plain(&text, random.usize(1..40));
            assert!(!shown.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
            assert!(text.is_char_boundary(finished_length(&text)));
        }
    }
}
