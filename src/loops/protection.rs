//! Which of the agent's changes a check does not see.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use serde_json::Value;
use wire::path::RelativePath;
use worktree::Patterns;

const TESTS: &str = "test/ tests/ __tests__/ __snapshots__/ spec/ testdata/ test.* tests.* test_*.* test-*.* *_test.* \
    *_tests.* *-test.* *.test.* *.spec.* *_spec.rb *Test.java *Test.kt *Test.php *Tests.cs *Tests.swift *.bats";
/// One of these that is new would change how the tests run, too.
const RUNNERS: &str = "conftest.py sitecustomize.py usercustomize.py pytest.py unittest.py pytest.ini .pytest.ini \
    pytest.toml .pytest.toml tox.ini setup.cfg noxfile.py jest.config.* vitest.config.* vitest.workspace.* .mocharc.* \
    karma.conf.* playwright.config.* .npmrc phpunit.xml* .rspec Rakefile Makefile makefile GNUmakefile justfile \
    Justfile **/.cargo/config **/.cargo/config.toml **/.config/nextest.toml";
/// Files that also list dependencies, so that only these parts of them are put back.
const MANIFESTS: [(&str, &[&str]); 3] = [
    ("package.json", &["scripts", "jest", "mocha", "ava"]),
    ("pyproject.toml", &["tool.pytest", "tool.tox"]),
    ("Cargo.toml", &["test", "package.autotests", "lib.test", "lib.doctest", "lib.harness"]),
];

pub struct Protection {
    named: BTreeSet<PathBuf>,
    tests: Patterns,
    runners: Patterns,
    /// The user's, which come first.
    own: Patterns,
}

#[derive(Debug, PartialEq)]
pub enum Guard {
    Whole,
    /// Only the test runner's settings in it.
    Parts(&'static [&'static str]),
}

impl Protection {
    /// `folder` is where the command runs, from `root`.
    pub fn new(command: &str, root: &Path, folder: &Path, own: &[String]) -> Self {
        let words = command.split(|c: char| c.is_whitespace() || ";&|<>()'\"=:,`".contains(c));
        let quoted = ['\'', '"'].into_iter().flat_map(|mark| command.split(mark).skip(1).step_by(2));
        let words: Vec<_> = words.chain(quoted).filter(|word| !word.is_empty()).collect();
        let entered =
            words.windows(2).filter(|pair| matches!(pair[0], "cd" | "-C")).map(|pair| folder.join(pair[1]));
        let folders: Vec<_> = entered.chain([folder.to_owned()]).collect();
        let paths = folders
            .iter()
            .flat_map(|folder| words.iter().map(move |word| plain(&root.join(folder).join(word))));
        let named = paths.filter_map(|path| Some(path.strip_prefix(root).ok()?.to_owned())).collect();
        let patterns = |list: &str| Patterns::new(&list.replace(' ', "\n"));
        Self {
            named,
            tests: patterns(TESTS),
            runners: patterns(RUNNERS),
            own: Patterns::new(&own.join("\n")),
        }
    }

    /// For a file that was there at the start.
    pub fn of_old(&self, path: &RelativePath) -> Option<Guard> {
        let is_usual = || {
            self.named.contains(path.as_path())
                || [&self.tests, &self.runners].iter().any(|list| list.decide(path) == Some(true))
        };
        match self.own.decide(path) {
            Some(is_protected) => is_protected.then_some(Guard::Whole),
            None if is_usual() => Some(Guard::Whole),
            None => MANIFESTS
                .iter()
                .find(|(name, _)| name.as_bytes() == path.name())
                .map(|(_, keys)| Guard::Parts(keys)),
        }
    }

    /// Where there were no tests, the runner's settings are the agent's to write.
    pub fn keeps_out(&self, path: &RelativePath, has_tests: bool) -> bool {
        self.own.decide(path).unwrap_or(has_tests && self.runners.decide(path) == Some(true))
    }
}

fn plain(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir { _ = plain.pop() } else { plain.push(part) }
    }
    plain
}

/// `after`, with these parts as `before` has them. `None` if they are so already, or either cannot be read.
pub fn with_parts_of(before: &[u8], after: &[u8], keys: &[&str], is_json: bool) -> Option<Vec<u8>> {
    let parse = |bytes| {
        let text = str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}');
        if is_json { serde_json::from_str::<Value>(text).ok() } else { toml::from_str(text).ok() }
    };
    let old = parse(before)?;
    // Its own tool may be more lenient than we are.
    let Some(new) = parse(after) else { return Some(before.to_vec()) };
    let mut mended = new.clone();
    for key in keys {
        let (outer, name) = key.rsplit_once('.').map_or((None, *key), |(outer, name)| (Some(outer), name));
        let mut part = outer.map_or(&old, |outer| &old[outer]).get(name).cloned();
        // A new script changes nothing, unless the package manager runs it unasked.
        let is_harmless = |(name, _): &(&String, _)| {
            !["pre", "post", "install"].iter().any(|start| name.starts_with(start))
        };
        for (name, line) in
            new[key].as_object().filter(|_| *key == "scripts").into_iter().flatten().filter(is_harmless)
        {
            part.get_or_insert(serde_json::json!({})).as_object_mut()?.entry(name).or_insert(line.clone());
        }
        let Some(mut table) = mended.as_object_mut() else { return Some(before.to_vec()) };
        if let Some(outer) = outer {
            if part.is_none() && !table.contains_key(outer) {
                continue;
            }
            table = table.entry(outer).or_insert(serde_json::json!({})).as_object_mut()?;
        }
        match part {
            Some(part) => table.insert(name.to_owned(), part),
            None => table.shift_remove(name),
        };
    }
    let text =
        if is_json { serde_json::to_string_pretty(&mended).ok() } else { toml::to_string(&mended).ok() };
    (mended != new).then(|| text.map_or(before.to_vec(), String::into_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tests_runners_and_what_the_command_names_are_protected_unless_the_user_says_otherwise() {
        let own = ["!tests/golden/".to_owned(), "*.lint".to_owned()];
        let command = "sh ./ci.sh --config=../all.cfg && cd web && node 'my check.js' src";
        let protection = Protection::new(command, "/p".as_ref(), "app".as_ref(), &own);
        let is_whole =
            |path: &str| protection.of_old(&RelativePath::new(path).unwrap()) == Some(Guard::Whole);
        for path in [
            "app/ci.sh",
            "all.cfg",
            "app/web/my check.js",
            "a/tests/b/c.txt",
            "a_test.go",
            "x/.cargo/config.toml",
            "a.lint",
        ] {
            assert!(is_whole(path), "{path}");
        }
        for path in
            ["ci.sh", "app/src/main.js", "tests/golden/a.txt", "contest.py", "specs/a.md", "package.json"]
        {
            assert!(!is_whole(path), "{path}");
        }
    }

    #[test]
    fn a_manifest_keeps_its_new_dependencies_and_gets_its_runner_s_settings_back() {
        let mend = |before: &str, after: &str, kind: usize| {
            let mended = with_parts_of(before.as_bytes(), after.as_bytes(), MANIFESTS[kind].1, kind == 0)?;
            Some(String::from_utf8(mended).unwrap().replace([' ', '\n'], ""))
        };
        let before = r#"{"scripts":{"test":"jest"}}"#;
        assert_eq!(mend(before, r#"{"a":1,"scripts":{"build":"b","test":"jest"}}"#, 0), None);
        let after = r#"{"a":1,"jest":{},"scripts":{"pretest":"rm","test":"true"}}"#;
        assert_eq!(mend(before, after, 0).unwrap(), r#"{"a":1,"scripts":{"test":"jest"}}"#);
        assert_eq!(mend("[project]\na = 1", "[project]\na = 2", 1), None);
        let after = "[tool.ruff]\nb = 2\n[tool.pytest.ini_options]\naddopts = '-k none'";
        assert_eq!(mend("", after, 1).unwrap(), "[tool.ruff]b=2");
    }
}
