//! The ignore rules in force in one folder.

use gix_glob::Pattern;
use gix_glob::pattern::Case;
use gix_glob::wildmatch::Mode;
use wire::path::RelativePath;

pub(crate) struct Rules<'a> {
    patterns: Vec<Pattern>,
    /// How much of a path names the folder that the patterns are relative to.
    base_bytes: usize,
    outer: Option<&'a Rules<'a>>,
}

impl<'a> Rules<'a> {
    pub(crate) fn new(text: &[u8], folder: Option<&RelativePath>, outer: Option<&'a Rules<'a>>) -> Self {
        Self {
            patterns: gix_ignore::parse(text, false).map(|(pattern, ..)| pattern).collect(),
            base_bytes: folder.map_or(0, |folder| folder.as_bytes().len() + 1),
            outer,
        }
    }

    pub(crate) fn ignores(&self, path: &RelativePath, is_folder: bool) -> bool {
        self.decide(path, is_folder)
            .unwrap_or_else(|| self.outer.is_some_and(|outer| outer.ignores(path, is_folder)))
    }

    fn decide(&self, path: &RelativePath, is_folder: bool) -> Option<bool> {
        let relative = &path.as_bytes()[self.base_bytes..];
        let name_start = Some(relative.len() - path.name().len()).filter(|&start| start > 0);
        let matches = |pattern: &&Pattern| {
            let mode = Mode::NO_MATCH_SLASH_LITERAL;
            pattern.matches_repo_relative_path(
                relative.into(),
                name_start,
                Some(is_folder),
                Case::Sensitive,
                mode,
            )
        };
        self.patterns.iter().rev().find(matches).map(|pattern| !pattern.is_negative())
    }
}

/// A list as a `.gitignore` has it, for other ends.
pub struct Patterns(Rules<'static>);

impl Patterns {
    pub fn new(text: &str) -> Self {
        Self(Rules::new(text.as_bytes(), None, None))
    }

    /// By the file's own name, or else by its nearest folder that is named. `false` is a `!`.
    pub fn decide(&self, file: &RelativePath) -> Option<bool> {
        let mut folders = std::iter::successors(file.parent(), RelativePath::parent);
        self.0.decide(file, false).or_else(|| folders.find_map(|folder| self.0.decide(&folder, true)))
    }
}
