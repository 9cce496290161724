//! Holds the examples of the README and the docs against the real parsers.

use std::path::{Path, PathBuf};

use clap::Parser as _;
use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

use crate::cli::Cli;
use crate::config::{Config, parse};

fn pages() -> impl Iterator<Item = PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    files.chain([root.join("README.md")]).filter(|file| file.extension().unwrap() == "md")
}

/// Each with its page.
fn examples(language: &str) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for page in pages() {
        let text = std::fs::read_to_string(&page).unwrap();
        let events: Vec<_> = Parser::new(&text).collect();
        for pair in events.windows(2) {
            if let [Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(kind))), Event::Text(code)] = pair
                && &**kind == language
            {
                found.push((page.clone(), code.to_string()));
            }
        }
    }
    assert!(found.len() > 10);
    found
}

#[test]
fn every_example_of_settings_is_valid() {
    for (page, text) in examples("toml") {
        let checked = match page.file_stem().unwrap().to_str().unwrap() {
            "channels" | "residents" => crate::resident::check_text(&text),
            "images" => parse::<images::Recipe>(&text, &page).and_then(|recipe| recipe.check()),
            "named" | "network" => crate::project_file::ProjectFile::parse(&text, &page).map(drop),
            "vendors" => parse::<crate::vendor::Description>(&text, &page).map(drop),
            "configuration" => parse::<Config>(&text, &page)
                .map(|config| assert_eq!(config.sandbox.memory, Some(broker::policy::Size(8 << 30)))),
            _ => parse::<Config>(&text, &page).map(drop),
        };
        assert!(checked.is_ok(), "{page:?}: {checked:?}");
    }
}

#[test]
fn every_example_of_a_command_is_understood() {
    for (page, text) in examples("sh") {
        for line in text.replace("\\\n", "").lines() {
            let words = shlex::split(line).unwrap();
            let commands = words.split(|word| ["|", "&&", "<", ">", ">>"].contains(&word.as_str()));
            for command in commands.filter(|words| words.first().is_some_and(|first| first == "steading")) {
                let parsed = Cli::try_parse_from(command).map(drop);
                assert!(parsed.is_ok(), "{page:?}: {line}: {parsed:?}");
            }
        }
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for page in pages() {
        for event in Parser::new(&std::fs::read_to_string(&page).unwrap()) {
            let Event::Start(Tag::Link { dest_url: link, .. }) = event else { continue };
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_anchor = |line: &str| {
                let title = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
                line.starts_with('#')
                    && title.replace(|c: char| c != '-' && !c.is_alphanumeric(), "") == anchor
            };
            let has_anchor =
                || anchor.is_empty() || std::fs::read_to_string(&target).unwrap().lines().any(is_anchor);
            assert!(link.contains("://") || target.exists() && has_anchor(), "{page:?}: {link}");
        }
    }
}
