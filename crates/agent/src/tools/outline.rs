//! The shape of a file that is too long to show: its definitions and headings, by line.

use std::io::BufRead;

const SEARCHED_BYTES: u64 = 8 << 20;
const MOST_ENTRIES: usize = 150;
const ENTRY_CHARACTERS: usize = 100;
const MODIFIERS: &[&str] = &[
    "abstract",
    "async",
    "default",
    "export",
    "final",
    "private",
    "protected",
    "pub",
    "pub(crate)",
    "pub(super)",
    "public",
    "static",
    "unsafe",
];
const DEFINERS: &[&str] = &[
    "class",
    "def",
    "enum",
    "fn",
    "func",
    "function",
    "impl",
    "interface",
    "mod",
    "module",
    "struct",
    "trait",
    "type",
];

/// Empty where the file has no shape that is known.
pub(super) fn of(file: impl BufRead, is_markdown: bool) -> String {
    let is_landmark = |line: &str| match is_markdown {
        true => line.starts_with('#') && line.trim_start_matches('#').starts_with(' '),
        false => line
            .split([' ', '\t', '<'])
            .find(|word| !word.is_empty() && !MODIFIERS.contains(word))
            .is_some_and(|word| DEFINERS.contains(&word)),
    };
    let lines = file
        .take(SEARCHED_BYTES)
        .split(b'\n')
        .map_while(Result::ok)
        .map(|line| String::from_utf8_lossy(&line).into_owned());
    let landmarks: Vec<_> = (1..).zip(lines).filter(|(_, line)| is_landmark(line)).collect();
    // Spread over the whole file, so that its end is not left out.
    let shown = landmarks.iter().step_by(landmarks.len().div_ceil(MOST_ENTRIES).max(1));
    shown
        .map(|(number, line)| {
            format!("{number}\t{}\n", line.trim_end().chars().take(ENTRY_CHARACTERS).collect::<String>())
        })
        .collect()
}
