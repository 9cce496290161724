//! A table as the result. Its last column is cut to fit a terminal.

use std::io::{self, IsTerminal};

use anyhow::Result;
use unicode_width::UnicodeWidthStr;

use super::text::fitted;
use super::{BOLD, PLAIN, Page};
use crate::terminal;

pub fn show<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<_> = [headings.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: Vec<_> =
        (0..N - 1).map(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0)).collect();
    let columns = if io::stdout().is_terminal() { terminal::size(io::stdout()).columns } else { u16::MAX };
    let mut page = Page::result();
    for (number, row) in rows.iter().enumerate() {
        let padded =
            |(cell, width): (&String, &usize)| format!("{cell}{}", " ".repeat(width + 2 - cell.width()));
        let cells: String = row.iter().zip(&widths).map(padded).collect();
        page.line(
            if number == 0 { BOLD } else { PLAIN },
            &fitted(&format!("{cells}{}", row[N - 1]), columns.into()),
        );
    }
    page.show()
}
