//! The `edit` tool. It works on bytes, so everything outside the edit stays as it was.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use memchr::memmem;
use serde::Deserialize;
use serde_json::json;
use wire::conversation::ToolSpec;

use super::Output;

const FILE_BYTES: u64 = 32 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Deserialize)]
pub(super) struct Arguments {
    pub(super) path: String,
    // Models that were trained on other tools reach for their names.
    #[serde(alias = "old_string", alias = "old_text", alias = "old_str")]
    old: String,
    #[serde(alias = "new_string", alias = "new_text", alias = "new_str")]
    new: String,
    #[serde(alias = "replace_all")]
    all: Option<bool>,
}

pub(super) fn spec() -> ToolSpec {
    ToolSpec::new(
        "edit",
        "Replace text in a file. Copy `old` exactly, without line numbers, and with enough around it to \
         match one place only.",
        json!({
            "path": { "type": "string" },
            "old": { "type": "string" },
            "new": { "type": "string" },
            "all": { "type": "boolean", "description": "Replace every match" },
        }),
        &["path", "old", "new"],
    )
}

pub(super) fn run(path: &Path, request: &Arguments) -> Result<Output> {
    let name = &request.path;
    let metadata = path.metadata().with_context(|| format!("could not read {name}"))?;
    super::require_regular(&metadata, name)?;
    ensure!(
        metadata.len() <= FILE_BYTES,
        "{name} is over {} MiB; change it with a command",
        FILE_BYTES >> 20
    );
    let content = std::fs::read(path).with_context(|| format!("could not read {name}"))?;
    let (edited, report) = edit(&content, request)?;
    std::fs::write(path, edited).with_context(|| format!("could not write {name}"))?;
    Ok(report.into())
}

struct Replacement {
    range: Range<usize>,
    text: String,
}

fn edit(content: &[u8], request: &Arguments) -> Result<(Vec<u8>, String)> {
    let name = &request.path;
    ensure!(!request.old.is_empty(), "`old` is empty; use write to create a file");
    ensure!(request.old != request.new, "`old` and `new` are the same");

    // The model never sees line ends, so the file's own kind is used.
    let uses_crlf = memchr::memchr(b'\n', content).is_some_and(|end| content[..end].ends_with(b"\r"));
    let in_file_style = |text: &str| {
        if uses_crlf { text.replace("\r\n", "\n").replace('\n', "\r\n") } else { text.to_owned() }
    };
    let is_there_as_written = request.old.contains('\n')
        && memmem::find(content, request.old.as_bytes()).is_some()
        && memmem::find(content, in_file_style(&request.old).as_bytes()).is_none();
    let [old, new] = [&request.old, &request.new]
        .map(|text| if is_there_as_written { text.clone() } else { in_file_style(text) });

    let (mut found, mut how) = (exact(content, &old, &new), "");
    if found.is_empty() {
        (found, how) = (tolerant(content, &old, &new), ", ignoring differences in whitespace");
    }
    let line = |replacement: &Replacement| {
        memchr::memchr_iter(b'\n', &content[..replacement.range.start]).count() + 1
    };
    let lines = found.iter().take(10).map(|found| line(found).to_string()).collect::<Vec<_>>().join(", ");
    let report = match found.len() {
        0 => bail!("`old` is not in {name}. Read the file again, and copy the text exactly"),
        1 => format!("Edited {name} at line {lines}{how}."),
        count if request.all == Some(true) => format!("Edited {name} in {count} places{how}."),
        count => bail!(
            "`old` is ambiguous: it matches {count} places in {name} (lines {lines}). Nothing was changed. \
             Include more of the text around it, or set `all`"
        ),
    };

    let (mut edited, mut copied) = (Vec::with_capacity(content.len()), 0);
    for Replacement { range, text } in found {
        if range.start >= copied {
            edited.extend_from_slice(&content[copied..range.start]);
            edited.extend_from_slice(text.as_bytes());
            copied = range.end;
        }
    }
    edited.extend_from_slice(&content[copied..]);
    Ok((edited, report))
}

/// Includes matches that overlap: they are ambiguous too.
fn exact(content: &[u8], old: &str, new: &str) -> Vec<Replacement> {
    let finder = memmem::Finder::new(old);
    let next = |&start: &usize| finder.find(&content[start + 1..]).map(|distance| start + 1 + distance);
    std::iter::successors(finder.find(content), next)
        .map(|start| Replacement { range: start..start + old.len(), text: new.to_owned() })
        .collect()
}

/// Matches whole lines word by word, and indents the new text as the file is indented.
fn tolerant(content: &[u8], old: &str, new: &str) -> Vec<Replacement> {
    let wanted: Vec<&str> = old.lines().collect();
    if wanted.iter().all(|line| line.trim().is_empty()) {
        return Vec::new();
    }
    let mut start = if content.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
    let mut lines = Vec::new();
    for line in content[start..].split_inclusive(|&b| b == b'\n') {
        lines.push((start, line));
        start += line.len();
    }

    let mut found = Vec::new();
    for window in lines.windows(wanted.len()) {
        let pairs = || window.iter().map(|(_, line)| *line).zip(wanted.iter().map(|line| line.as_bytes()));
        if !pairs().all(|(actual, wanted)| words(actual).eq(words(wanted))) {
            continue;
        }
        let indents: Vec<_> = pairs()
            .filter(|(actual, _)| !actual.trim_ascii().is_empty())
            .map(|(actual, wanted)| (indent(wanted), indent(actual)))
            .collect();
        let (last_start, last) = window[window.len() - 1];
        let line_end = last.iter().rev().take_while(|b| matches!(b, b'\r' | b'\n')).count();
        let end = last_start + last.len() - if old.ends_with('\n') { 0 } else { line_end };
        let text = new.split_inclusive('\n').map(|line| reindent(line, &indents)).collect();
        found.push(Replacement { range: window[0].0..end, text });
    }
    found
}

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

fn indent(line: &[u8]) -> &str {
    let length = line.iter().take_while(|b| matches!(b, b' ' | b'\t')).count();
    str::from_utf8(&line[..length]).unwrap_or_default()
}

/// `indents` pairs what the model wrote with what the file has.
fn reindent(line: &str, indents: &[(&str, &str)]) -> String {
    let closest = indents.iter().rev().filter(|(written, _)| line.starts_with(written));
    match closest.max_by_key(|(written, _)| written.len()) {
        Some((written, actual)) if !line.trim().is_empty() => format!("{actual}{}", &line[written.len()..]),
        _ => line.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(content: &[u8], old: &str, new: &str, all: bool) -> Result<Vec<u8>> {
        let request = Arguments { path: "f".into(), old: old.into(), new: new.into(), all: Some(all) };
        edit(content, &request).map(|(content, _)| content)
    }

    #[test]
    fn an_edit_changes_only_what_it_names() {
        let cases: [(&[u8], &str, &str, &[u8]); 8] = [
            (b"a\r\nb\nc\nd\r\n", "b\nc", "B\nC", b"a\r\nB\nC\nd\r\n"),
            (b"a = 1\nb = 2\n", "b = 2", "b = 3", b"a = 1\nb = 3\n"),
            (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
            (b"caf\xe9\nold\n", "old", "new", b"caf\xe9\nnew\n"),
            (
                b"\tif x {\n\t\ty();\n\t}\n",
                "if x {\n    y();\n}",
                "if x {\n    z();\n}",
                b"\tif x {\n\t\tz();\n\t}\n",
            ),
            (b"f(a,  b)  \nnext\n", "f(a, b)\n", "g()\n", b"g()\nnext\n"),
            (b"\xef\xbb\xbfa  b\r\nc\r\n", "a b", "d", b"\xef\xbb\xbfd\r\nc\r\n"),
            (b"x  = 1\nx = 1\n", "x = 1", "x = 2", b"x  = 1\nx = 2\n"),
        ];
        for (content, old, new, expected) in cases {
            let actual = edited(content, old, new, false).unwrap();
            assert_eq!(actual.escape_ascii().to_string(), expected.escape_ascii().to_string());
        }
    }

    #[test]
    fn ambiguity_is_an_error_that_names_the_lines() {
        for (content, old) in
            [("x\ny\nx\n", "x"), ("a  b\n-\n a b \n", "a   b"), ("x\n-\nx\n-\nx\n", "x\n-\nx")]
        {
            let error = edited(content.as_bytes(), old, "z", false).unwrap_err().to_string();
            assert!(error.contains("2 places in f (lines 1, 3)"), "{error}");
        }
        assert_eq!(edited(b"x\ny\nx\n", "x", "z", true).unwrap(), b"z\ny\nz\n");
    }

    #[test]
    fn text_that_is_absent_or_blank_matches_nothing() {
        for old in ["missing", "  \n  "] {
            assert!(edited(b"a\n\n\nb\n", old, "z", false).unwrap_err().to_string().contains("is not in f"));
        }
    }
}
