//! The rows that `chat` keeps at the bottom of the terminal. Everything else is printed above them, and
//! scrolls as any program's output does.

use std::cell::RefCell;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use super::Page;
use super::panel::Panel;
use super::row::Row;
use crate::terminal;

/// Streamed text is drawn no more often than this.
const FRAME: Duration = Duration::from_millis(30);
/// A terminal that knows these shows all that comes between them at once.
const BEGIN_FRAME: &str = "\x1b[?2026h";
const END_FRAME: &str = "\x1b[?2026l";

thread_local! {
    static FOOTER: RefCell<Option<Footer>> = const { RefCell::new(None) };
}

struct Footer {
    panel: Panel,
    /// The widths of the rows that are on the screen, up to the cursor.
    drawn: Vec<usize>,
    drawn_at: Instant,
    is_hidden: bool,
}

/// There is a footer for as long as this lives.
pub struct Shown(());

/// The footer leaves the screen to others for as long as this lives.
pub struct Hidden(());

pub fn show() -> Shown {
    let (panel, drawn_at) = (Panel::default(), Instant::now());
    FOOTER.set(Some(Footer { panel, drawn: Vec::new(), drawn_at, is_hidden: false }));
    Shown(())
}

pub fn hide() -> Hidden {
    set_hidden(true);
    Hidden(())
}

pub fn exists() -> bool {
    FOOTER.with_borrow(Option::is_some)
}

/// The change shows with whatever is drawn next. Without a footer, nothing happens.
pub fn set<T>(change: impl FnOnce(&mut Panel) -> T) -> Option<T> {
    FOOTER.with_borrow_mut(|footer| footer.as_mut().map(|footer| change(&mut footer.panel)))
}

pub fn redraw() {
    above(|| ());
}

pub fn redraw_if_due() {
    if FOOTER.with_borrow(|footer| footer.as_ref().is_some_and(|footer| footer.drawn_at.elapsed() > FRAME)) {
        redraw();
    }
}

/// Has `print`, which must write whole lines, take the footer's place.
pub(super) fn above<T>(print: impl FnOnce() -> T) -> T {
    FOOTER.with_borrow_mut(|footer| {
        let Some(footer) = footer.as_mut().filter(|footer| !footer.is_hidden) else { return print() };
        let size = terminal::size(io::stderr());
        // A full row makes some terminals start the next.
        let (columns, height) = (usize::from(size.columns).max(2) - 1, usize::from(size.rows).max(2));
        write(&format!("{BEGIN_FRAME}{}{}", footer.erased(), lines(&footer.panel.take_finished(columns))));
        let printed = print();
        let (rows, (row, column)) = footer.panel.rows(columns, height);
        footer.drawn = rows[..row].iter().map(Row::width).chain([column]).collect();
        footer.drawn_at = Instant::now();
        let back = format!("\r{}{}", moved(rows.len() - 1 - row, 'A'), moved(column, 'C'));
        write(&format!("{}{back}{END_FRAME}", lines(&rows).strip_suffix('\n').unwrap_or_default()));
        printed
    })
}

impl Footer {
    /// A terminal that has become narrower has wrapped the rows again.
    fn erased(&mut self) -> String {
        let columns = usize::from(terminal::size(io::stderr()).columns);
        let rows: usize = self.drawn.drain(..).map(|width| width.div_ceil(columns).max(1)).sum();
        // Erasing down from the top left corner would make some terminals save the screen to their history.
        format!("\r{}\x1b[K\x1b[C\x1b[J\r", moved(rows.saturating_sub(1), 'A'))
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        set_hidden(true);
        FOOTER.set(None);
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        set_hidden(false);
    }
}

fn set_hidden(is_hidden: bool) {
    FOOTER.with_borrow_mut(|footer| {
        if let Some(footer) = footer.as_mut().filter(|footer| footer.is_hidden != is_hidden) {
            write(&footer.erased());
            footer.is_hidden = is_hidden;
        }
    });
    redraw();
}

fn lines(rows: &[Row]) -> String {
    std::mem::take(&mut Page::progress().rows(rows).text)
}

fn moved(cells: usize, direction: char) -> String {
    if cells == 0 { String::new() } else { format!("\x1b[{cells}{direction}") }
}

fn write(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
