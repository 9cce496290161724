//! The message that is being typed, and those that were typed before.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui_textarea::{CursorMove, DataCursor, TextArea};

pub(super) struct Composer {
    area: TextArea<'static>,
    /// Oldest first.
    history: Vec<String>,
    /// While an old message is shown: its place, and what had been typed before.
    recalled: Option<(usize, String)>,
}

impl Composer {
    pub(super) fn new(history: Vec<String>) -> Self {
        Self { area: TextArea::default(), history, recalled: None }
    }

    pub(super) fn lines(&self) -> &[String] {
        self.area.lines()
    }

    pub(super) fn cursor(&self) -> (usize, usize) {
        let DataCursor(line, character) = self.area.cursor();
        (line, character)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.area.is_empty()
    }

    pub(super) fn text(&self) -> String {
        self.lines().join("\n")
    }

    pub(super) fn replace(&mut self, text: &str) {
        self.area = TextArea::from(text.split('\n'));
        self.area.move_cursor(CursorMove::Bottom);
        self.area.move_cursor(CursorMove::End);
    }

    /// Terminals send a pasted line's end as a carriage return.
    pub(super) fn paste(&mut self, text: &str) {
        self.area.insert_str(text.replace("\r\n", "\n").replace('\r', "\n"));
    }

    /// Empties it. Up brings the text back.
    pub(super) fn take(&mut self) -> String {
        let text = self.text();
        if !text.trim().is_empty() && self.history.last() != Some(&text) {
            self.history.push(text.clone());
        }
        (self.area, self.recalled) = Default::default();
        text
    }

    /// Returns the message, if the key sends it.
    pub(super) fn press(&mut self, key: KeyEvent) -> Option<String> {
        let ((line, character), last_line) = (self.cursor(), self.lines().len() - 1);
        let is_escaped = character > 0 && self.lines()[line].chars().nth(character - 1) == Some('\\');
        match (key.code, key.modifiers) {
            (KeyCode::Enter, KeyModifiers::NONE) if is_escaped => {
                self.area.delete_char();
                self.area.insert_newline();
            }
            (KeyCode::Enter, KeyModifiers::NONE) => return Some(self.take()),
            (KeyCode::Up, _) | (KeyCode::Char('p'), KeyModifiers::CONTROL) if line == 0 => self.recall(-1),
            (KeyCode::Down, _) | (KeyCode::Char('n'), KeyModifiers::CONTROL) if line == last_line => {
                self.recall(1)
            }
            // As in a shell.
            (KeyCode::Char('u'), KeyModifiers::CONTROL) => drop(self.area.delete_line_by_head()),
            (KeyCode::Char('_' | '7'), KeyModifiers::CONTROL) => drop(self.area.undo()),
            _ => drop(self.area.input(key)),
        }
        // One would not be seen.
        self.area.cancel_selection();
        None
    }

    fn recall(&mut self, step: isize) {
        let (place, typed) = self.recalled.take().unwrap_or_else(|| (self.history.len(), self.text()));
        let place = place.saturating_add_signed(step);
        match self.history.get(place).cloned() {
            Some(old) => {
                self.replace(&old);
                self.recalled = Some((place, typed));
            }
            None => self.replace(&typed),
        }
    }
}
