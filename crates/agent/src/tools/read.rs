//! The `read` tool: text by the page, folders and images.

use std::fmt::Write;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::json;
use wire::conversation::{Image, ToolSpec};
use wire::limits::IMAGE_BYTES;

use super::{Output, RESULT_BYTES, outline};

const PAGE_LINES: usize = 2000;
const LEAST_OUTLINE: usize = 5;
const LINE_BYTES: usize = 2000;

#[derive(Deserialize)]
pub(super) struct Arguments {
    pub(super) path: String,
    pub(super) offset: Option<usize>,
    pub(super) limit: Option<usize>,
}

pub(super) fn spec() -> ToolSpec {
    ToolSpec::new(
        "read",
        "Read a text file with line numbers, list a folder, or look at an image (PNG, JPEG, GIF, WebP). \
         Shows up to 2000 lines or 30 KB, and says where to continue.",
        json!({
            "path": { "type": "string" },
            "offset": { "type": "integer", "description": "First line, from 1" },
            "limit": { "type": "integer", "description": "Number of lines" },
        }),
        &["path"],
    )
}

pub(super) fn run(path: &Path, request: &Arguments) -> Result<Output> {
    let name = &request.path;
    let unreadable = || format!("could not read {name}");
    let metadata = path.metadata().with_context(unreadable)?;
    if metadata.is_dir() {
        return page(listing(path).with_context(unreadable)?.as_bytes(), request, false);
    }
    super::require_regular(&metadata, name)?;

    let mut file = BufReader::new(File::open(path).with_context(unreadable)?);
    let start = file.fill_buf().with_context(unreadable)?;
    let size = metadata.len();
    if let Some(media_type) = Image::media_type_of(start) {
        ensure!(size <= IMAGE_BYTES, "{name} has {size} bytes; scale it down to under {IMAGE_BYTES}");
        let image =
            Image { media_type: media_type.into(), base64: BASE64_STANDARD.encode(std::fs::read(path)?) };
        return Ok(Output { text: format!("{name}: {media_type}, {size} bytes"), image: Some(image.into()) });
    }
    ensure!(!start.contains(&0), "{name} is a binary file of {size} bytes");
    if size > 2 * RESULT_BYTES as u64 && request.offset.is_none() && request.limit.is_none() {
        let outline =
            outline::of(&mut file, path.extension().is_some_and(|end| end.eq_ignore_ascii_case("md")));
        if outline.lines().count() >= LEAST_OUTLINE {
            return Ok(format!(
                "{name} has {size} bytes, so this is its outline. Read a part with `offset`.\n{outline}"
            )
            .into());
        }
        file.rewind()?;
    }
    page(file, request, true)
}

fn listing(folder: &Path) -> std::io::Result<String> {
    let mut lines = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        let slash = if entry.path().is_dir() { "/" } else { "" };
        lines.push(format!("{}{slash}\n", entry.file_name().to_string_lossy()));
    }
    lines.sort();
    Ok(lines.concat())
}

fn page(mut source: impl BufRead, request: &Arguments, numbered: bool) -> Result<Output> {
    let first = request.offset.unwrap_or(1).max(1);
    for skipped in 0..first - 1 {
        if source.skip_until(b'\n')? == 0 || source.fill_buf()?.is_empty() {
            bail!("offset {first} is past the end of {}, at line {}", request.path, skipped + 1);
        }
    }
    let end = first + request.limit.unwrap_or(PAGE_LINES).clamp(1, PAGE_LINES);
    let (mut text, mut line) = (String::new(), Vec::new());
    let mut number = first;
    while !source.fill_buf()?.is_empty() {
        if number == end || text.len() + LINE_BYTES > RESULT_BYTES {
            write!(text, "[More follows. Continue with offset {number}.]")?;
            break;
        }
        line.clear();
        source.by_ref().take(LINE_BYTES as u64).read_until(b'\n', &mut line)?;
        let is_cut = !line.ends_with(b"\n") && source.skip_until(b'\n')? > 1;
        if numbered {
            write!(text, "{number}\t")?;
        }
        text += String::from_utf8_lossy(&line).trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        text += if is_cut { " [line cut]\n" } else { "\n" };
        number += 1;
    }
    Ok(if text.is_empty() { "(empty)".to_owned() } else { text }.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(content: &[u8], offset: Option<usize>, limit: Option<usize>) -> Result<Output> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, content)?;
        run(file.path(), &Arguments { path: "f".into(), offset, limit })
    }

    #[test]
    fn a_range_says_where_to_continue() {
        let text = read(b"a\r\nb\r\nc\r\nd", Some(2), Some(2)).unwrap().text;
        assert_eq!(text, "2\tb\n3\tc\n[More follows. Continue with offset 4.]");
        assert_eq!(read(b"a\nb", Some(2), None).unwrap().text, "2\tb\n");
    }

    #[test]
    fn an_offset_past_the_end_names_the_last_line() {
        let error = read(b"a\nb\n", Some(9), None).unwrap_err();
        assert_eq!(error.to_string(), "offset 9 is past the end of f, at line 2");
    }

    #[test]
    fn long_lines_and_long_files_are_bounded() {
        let line = format!("{}\n", "x".repeat(100_000));
        let text = read(line.repeat(100).as_bytes(), None, None).unwrap().text;
        assert!(text.len() < RESULT_BYTES + 100);
        assert!(
            text.contains(" [line cut]\n2\tx") && text.ends_with("offset 15.]"),
            "{}",
            &text[text.len() - 50..]
        );
    }

    #[test]
    fn an_image_is_attached_and_other_binary_files_are_refused() {
        let image = read(b"\x89PNG\r\n\x1a\n\0", None, None).unwrap().image.unwrap();
        assert_eq!((image.media_type.as_str(), image.base64.as_str()), ("image/png", "iVBORw0KGgoA"));
        assert_eq!(read(b"\x7fELF\0", None, None).unwrap_err().to_string(), "f is a binary file of 5 bytes");
    }
}
