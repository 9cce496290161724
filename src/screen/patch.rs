//! Changes in colour.

use anstyle::Style;

use super::{BOLD, CYAN, GREEN, PLAIN, RED};

/// A patch's lines, each with its style.
pub fn coloured(patch: &str) -> impl Iterator<Item = (Style, &str)> {
    // A model's patch often has no header.
    let mut in_hunk = !patch.starts_with("--- ");
    patch.lines().map(move |line| {
        in_hunk = line.starts_with("@@") || in_hunk && !line.starts_with("diff ");
        let style = match line.chars().next() {
            Some('@') => CYAN,
            Some('+') if in_hunk => GREEN,
            Some('-') if in_hunk => RED,
            Some(' ' | '\\') => PLAIN,
            _ => BOLD,
        };
        (style, line)
    })
}

/// The hunk that turns `old` into `new`, with a line of what they share at each end.
pub fn of_replacement(old: &str, new: &str) -> String {
    let (old, new): (Vec<_>, Vec<_>) = (old.lines().collect(), new.lines().collect());
    let start = old.iter().zip(&new).take_while(|(a, b)| a == b).count();
    let end = old[start..].iter().rev().zip(new[start..].iter().rev()).take_while(|(a, b)| a == b).count();
    let parts = [
        (' ', &old[start.saturating_sub(1)..start]),
        ('-', &old[start..old.len() - end]),
        ('+', &new[start..new.len() - end]),
        (' ', &old[old.len() - end..][..end.min(1)]),
    ];
    parts.iter().flat_map(|(sign, lines)| lines.iter().map(move |line| format!("{sign} {line}\n"))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replacement_shows_what_differs() {
        assert_eq!(of_replacement("a\nb\nc\nd\ne", "a\nb\nx\ny\nd\ne"), "  b\n- c\n+ x\n+ y\n  d\n");
        assert_eq!(of_replacement("a", "a\na"), "  a\n+ a\n");
        assert_eq!(of_replacement("", "new"), "+ new\n");
    }
}
