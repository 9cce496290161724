//! What the footer holds: the reply that is on its way, what waits, what is being typed, and the gauges.

use std::time::Instant;

use store::Event;

use super::row::Row;
use super::text::{dollars, fitted};
use super::{BOLD, CYAN, DIM, PLAIN, YELLOW, markdown};

pub const PROMPT: &str = "› ";
const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];
const THINKING_ROWS: usize = 3;
const QUEUED_ROWS: usize = 3;
/// Of a text that streams, no more than this can be on the screen.
const TAIL_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Panel {
    pub gauges: Gauges,
    /// Since when the agent has been at work.
    pub busy_since: Option<Instant>,
    pub doing: &'static str,
    /// What was sent and has not been taken yet.
    pub queued: Vec<String>,
    /// What the next input answers.
    pub question: Option<String>,
    pub input: Vec<String>,
    /// A line of the input, and a character of that line.
    pub cursor: (usize, usize),
    /// It takes the gauges' place.
    pub hint: Option<String>,
    /// The latest output that was not shown whole.
    pub folded: Option<String>,
    reply: String,
    /// How much of the reply is ready to be printed for good.
    finished: usize,
    thinking: String,
}

#[derive(Default)]
pub struct Gauges {
    pub model: String,
    pub context_percent: Option<u64>,
    pub cost: Option<f64>,
    pub changes: Option<String>,
}

impl Panel {
    pub(super) fn stream(&mut self, text: &str, is_thinking: bool) {
        if is_thinking {
            self.thinking += text;
        } else {
            self.thinking.clear();
            self.reply += text;
        }
    }

    pub(super) fn follow(&mut self, event: &Event) {
        match event {
            Event::Reply { cost: Some(cost), .. } => *self.gauges.cost.get_or_insert_default() += cost,
            Event::Aside { event, .. } => self.follow(event),
            _ => {}
        }
    }

    pub(super) fn end_reply(&mut self) {
        self.thinking.clear();
        self.finished = self.reply.len();
    }

    pub(super) fn take_finished(&mut self, columns: usize) -> Vec<Row> {
        let length = std::mem::take(&mut self.finished).max(markdown::finished_length(&self.reply));
        markdown::render(self.reply.drain(..length).as_str(), columns)
    }

    /// No more than `height` of them, and where the cursor is among them.
    pub(super) fn rows(&self, columns: usize, height: usize) -> (Vec<Row>, (usize, usize)) {
        let mut rows = markdown::render(tail(&self.reply), columns);
        let thinking = tail(&self.thinking).lines().filter(|line| !line.trim().is_empty());
        let thinking: Vec<_> =
            thinking.flat_map(|line| Row::of(DIM.italic(), line).wrapped(columns)).collect();
        rows.extend_from_slice(&thinking[thinking.len().saturating_sub(THINKING_ROWS)..]);
        rows.push(Row::default());
        let queued = self.queued.iter().rev().take(QUEUED_ROWS).rev();
        rows.extend(queued.map(|text| Row::of(DIM, &fitted(&format!("  queued: {text}"), columns))));
        match (&self.question, self.busy_since) {
            (Some(question), _) => rows.extend(Row::of(YELLOW.bold(), question).wrapped(columns)),
            (None, Some(since)) => rows.push(self.activity(since)),
            (None, None) => {}
        }
        let mut rows: Vec<_> = rows.iter().flat_map(|row| row.split(columns)).collect();

        let (input, (row, column)) = self.input_rows(columns, height.div_ceil(2));
        let row = row + rows.len();
        rows.extend(input);
        rows.push(Row::of(
            DIM,
            &fitted(&self.hint.clone().unwrap_or_else(|| self.gauges.line(columns)), columns),
        ));
        let surplus = rows.len().saturating_sub(height).min(row);
        (rows.split_off(surplus), (row - surplus, column))
    }

    fn activity(&self, since: Instant) -> Row {
        let elapsed = since.elapsed();
        let spinner = SPINNER[(elapsed.as_millis() / 100) as usize % SPINNER.len()];
        let text = format!(" {} · {} s · Esc interrupts", self.doing, elapsed.as_secs());
        Row::of(CYAN, &spinner.to_string()).with(DIM, &text)
    }

    /// Those around the cursor.
    fn input_rows(&self, columns: usize, height: usize) -> (Vec<Row>, (usize, usize)) {
        let margin = PROMPT.chars().count();
        let split = |text: &str| Row::of(PLAIN, text).split(columns.saturating_sub(margin).max(2));
        let (line, character) = self.cursor;
        let first = line.saturating_sub(height);
        let (mut rows, mut cursor) = (Vec::new(), (0, 0));
        for (number, text) in self.input.iter().enumerate().skip(first).take(2 * height + 1) {
            if number == line {
                let before = split(&text.chars().take(character).collect::<String>());
                cursor = (rows.len() + before.len() - 1, before.last().map_or(0, Row::width) + margin);
            }
            rows.extend(split(text));
        }
        let top = (cursor.0 + 1).saturating_sub(height);
        let with_margin = |(number, row): (usize, &Row)| {
            Row::of(BOLD, if first + number == 0 { PROMPT } else { "  " }).joined(row)
        };
        let rows = rows.iter().enumerate().skip(top).take(height).map(with_margin).collect();
        (rows, (cursor.0 - top, cursor.1))
    }
}

impl Gauges {
    /// The model's name gives way to the numbers.
    fn line(&self, columns: usize) -> String {
        let parts = [
            self.context_percent.map(|percent| format!("{percent}% context")),
            self.cost.map(dollars),
            self.changes.clone(),
        ];
        let numbers = parts.into_iter().flatten().collect::<Vec<_>>().join(" · ");
        let room = columns.saturating_sub(numbers.chars().count() + 5).max(8);
        format!("  {} · {numbers}", fitted(&self.model, room)).trim_end_matches(" · ").to_owned()
    }
}

fn tail(text: &str) -> &str {
    &text[text.floor_char_boundary(text.len().saturating_sub(TAIL_BYTES))..]
}
