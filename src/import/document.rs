//! Another tool's settings, in whichever format. Each value knows its line, and whether it has been read, so that
//! the rest can be listed. No error quotes a value: it could be a secret.

mod formats;

use std::cell::Cell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use diagnostic::Hint;

pub use self::formats::Format;

const MOST_BYTES: u64 = 4 << 20;

pub struct Document {
    pub file: PathBuf,
    root: Node,
    /// Whether `${NAME}` in a text stands for that variable.
    pub has_variables: bool,
}

#[derive(Clone)]
struct Node {
    line: usize,
    value: Value,
    is_read: Cell<bool>,
}

#[derive(Clone)]
enum Value {
    Nothing,
    /// Numbers and switches too.
    Text(String),
    List(Vec<Node>),
    Table(Vec<(String, Node)>),
}

/// A place in a document, which may be empty.
#[derive(Clone)]
pub struct Field<'a> {
    document: &'a Document,
    pub name: String,
    /// For one that is missing, its table's.
    line: usize,
    value: &'a Value,
    /// It stands for a key of something that is not a table.
    is_misplaced: bool,
}

pub fn broken(file: &Path, line: usize, cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("line {line}: {cause}")
        .context(format!("{} is not valid", file.display()))
        .context(Hint("nothing was imported; correct that, and import again".into()))
}

/// Without a byte-order mark, and with plain line ends.
pub fn read_text(file: &Path) -> Result<String> {
    let is_plain = fs_err::metadata(file).map(|found| found.is_file() && found.len() <= MOST_BYTES)?;
    anyhow::ensure!(is_plain, "{} is not a file of at most {} MiB", file.display(), MOST_BYTES >> 20);
    let text = std::fs::read_to_string(file)
        .with_context(|| format!("could not read {} as UTF-8", file.display()))?;
    Ok(text_file::plain(&text))
}

impl Node {
    fn new(line: usize, value: Value) -> Self {
        Self { line, value, is_read: Cell::new(false) }
    }
}

impl Value {
    fn list_unread(&self, name: &str, names: &mut Vec<String>) {
        match self {
            Self::List(items) => items
                .iter()
                .filter(|item| item.is_read.get())
                .for_each(|item| item.value.list_unread(name, names)),
            Self::Table(entries) => {
                for (key, node) in entries.iter().filter(|(_, node)| !node.value.is_empty()) {
                    let name = dotted(name, key);
                    if node.is_read.get() {
                        node.value.list_unread(&name, names);
                    } else {
                        names.push(name);
                    }
                }
            }
            Self::Nothing | Self::Text(_) => {}
        }
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::Nothing => true,
            Self::Text(text) => text.trim().is_empty(),
            Self::List(items) => items.is_empty(),
            Self::Table(entries) => entries.is_empty(),
        }
    }
}

fn dotted(table: &str, key: &str) -> String {
    if table.is_empty() { key.into() } else { format!("{table}.{key}") }
}

impl Document {
    /// The name counts in any letter case, and a missing file is an empty one.
    pub fn open(folder: &Path, name: &str, format: Format) -> Result<Self> {
        let file = super::folder::find(folder, name);
        if file.symlink_metadata().is_err() {
            return Ok(Self { file, root: Node::new(1, Value::Nothing), has_variables: false });
        }
        let text = read_text(&file)?;
        Self::parse(file, &text, format)
    }

    pub fn parse(file: PathBuf, text: &str, format: Format) -> Result<Self> {
        let root = format.parse(text).map_err(|(line, cause)| broken(&file, line, cause))?;
        Ok(Self { file, root, has_variables: false })
    }

    pub fn root(&self) -> Field<'_> {
        Field {
            document: self,
            name: String::new(),
            line: self.root.line,
            value: &self.root.value,
            is_misplaced: false,
        }
    }

    pub fn get(&self, path: &str) -> Field<'_> {
        self.root().get(path)
    }

    /// The keys that hold something, and that nobody has asked for.
    pub fn unread(&self) -> Vec<String> {
        let (mut names, mut seen) = (Vec::<String>::new(), HashSet::new());
        self.root.value.list_unread("", &mut names);
        names.retain(|name| seen.insert(name.clone()));
        names
    }
}

impl<'a> Field<'a> {
    /// `path` has dots between its keys, which count in any letter case.
    pub fn get(&self, path: &str) -> Self {
        path.split('.').fold(self.clone(), |field, key| field.child(key))
    }

    fn child(self, key: &str) -> Self {
        let entries = match self.value {
            Value::Table(entries) => &entries[..],
            Value::Nothing => &[],
            Value::Text(_) | Value::List(_) => return Self { is_misplaced: true, ..self },
        };
        let exact = entries.iter().find(|(known, _)| known == key);
        match exact.or(entries.iter().find(|(known, _)| known.eq_ignore_ascii_case(key))) {
            Some((_, node)) => self.at(dotted(&self.name, key), node),
            None => Self { name: dotted(&self.name, key), value: &Value::Nothing, ..self },
        }
    }

    fn at(&self, name: String, node: &'a Node) -> Self {
        node.is_read.set(true);
        Self { document: self.document, name, line: node.line, value: &node.value, is_misplaced: false }
    }

    /// It is accounted for, with all that is in it.
    pub fn dismiss(&self) {
        let keys = self.entries().into_iter().flatten().map(|(_, field)| field);
        let items = matches!(self.value, Value::List(_)).then(|| self.list().unwrap_or_default());
        keys.chain(items.into_iter().flatten()).for_each(|field| field.dismiss());
    }

    pub fn is_given(&self) -> bool {
        !self.value.is_empty()
    }

    pub fn is_table(&self) -> bool {
        matches!(self.value, Value::Table(_))
    }

    /// The same at each import of this file.
    pub fn origin(&self) -> String {
        format!("{} {}", self.document.file.display(), self.name)
    }

    pub fn error(&self, complaint: impl std::fmt::Display) -> anyhow::Error {
        let subject = if self.name.is_empty() { "the file".into() } else { format!("`{}`", self.name) };
        broken(&self.document.file, self.line, format!("{subject} {complaint}"))
    }

    /// Blames this field for what one of steading's own checks has found.
    pub fn blame<T>(&self, checked: Result<T>) -> Result<T> {
        checked.map_err(|error| {
            let report = diagnostic::Report::of(&crate::ending::unmarked(error));
            self.error(format!("cannot be used: {}", report.causes.last().unwrap_or(&report.what)))
        })
    }

    fn value(&self) -> Result<&'a Value> {
        if self.is_misplaced { Err(self.error("must be a table of keys")) } else { Ok(self.value) }
    }

    /// `None` for an empty one.
    pub fn text(&self) -> Result<Option<String>> {
        let text = match self.value()? {
            Value::Nothing => return Ok(None),
            Value::Text(text) if self.document.has_variables => self.expand(text)?,
            Value::Text(text) => text.clone(),
            Value::List(_) | Value::Table(_) => return Err(self.error("must be one value")),
        };
        Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty()))
    }

    pub fn needed_text(&self) -> Result<String> {
        self.text()?.ok_or_else(|| self.error("is missing"))
    }

    /// The variable's name, if the whole value is `${NAME}`.
    pub fn variable(&self) -> Option<&'a str> {
        let Ok(Value::Text(text)) = self.value() else { return None };
        split_variable(text.trim().strip_prefix('$')?)
            .filter(|(_, rest)| rest.is_empty())
            .map(|(name, _)| name)
    }

    fn expand(&self, text: &str) -> Result<String> {
        let mut pieces = text.split('$');
        let start = pieces.next().unwrap_or_default().to_owned();
        pieces.try_fold(start, |text, piece| match split_variable(piece) {
            Some((name, rest)) => std::env::var(name)
                .map(|value| text + &value + rest)
                .map_err(|_| self.error(format!("needs the variable {name}, which is not set"))),
            None => Ok(text + "$" + piece),
        })
    }

    pub fn parsed<T>(&self, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
        self.text()?
            .map(|text| parse(&text).ok_or_else(|| self.error(format!("must be {expected}"))))
            .transpose()
    }

    pub fn flag(&self, usual: bool) -> Result<bool> {
        let parse = |text: &str| match text.to_lowercase().as_str() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => None,
        };
        Ok(self.parsed("true or false", parse)?.unwrap_or(usual))
    }

    pub fn count(&self) -> Result<Option<u32>> {
        self.parsed("a whole number above zero", |text| {
            text.trim_suffix(".0").replace('_', "").parse().ok().filter(|&count| count > 0)
        })
    }

    /// The first of `words` is the default.
    pub fn choice(&self, words: &[&'static str]) -> Result<&'static str> {
        let find = |text: &str| words.iter().copied().find(|word| word.eq_ignore_ascii_case(text));
        Ok(self.parsed(&format!("one of {}", words.join(", ")), find)?.unwrap_or(words[0]))
    }

    pub fn url(&self) -> Result<Option<String>> {
        self.parsed("a URL that starts with http:// or https://, with no login in it", |text| {
            let url = url::Url::parse(text).ok()?;
            let is_plain = matches!(url.scheme(), "http" | "https") && !url.authority().contains('@');
            is_plain.then(|| url.into())
        })
    }

    /// One value counts as a list of one.
    pub fn list(&self) -> Result<Vec<Self>> {
        match self.value()? {
            Value::Nothing => Ok(Vec::new()),
            Value::Text(_) => Ok(vec![self.clone()]),
            Value::List(items) => Ok(items.iter().map(|item| self.at(self.name.clone(), item)).collect()),
            Value::Table(_) => Err(self.error("must be a list")),
        }
    }

    /// `usual` counts only where there is no list, and not for an empty one.
    pub fn texts_or(&self, usual: &[&str]) -> Result<Vec<String>> {
        if matches!(self.value()?, Value::Nothing) {
            return Ok(usual.iter().map(|&text| text.to_owned()).collect());
        }
        self.list()?.iter().filter_map(|item| item.text().transpose()).collect()
    }

    pub fn texts(&self) -> Result<Vec<String>> {
        self.texts_or(&[])
    }

    pub fn ids(&self) -> Result<Vec<i64>> {
        self.list()?
            .iter()
            .filter_map(|item| item.parsed("a numeric id", |id| id.parse().ok()).transpose())
            .collect()
    }

    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>> {
        match self.value()? {
            Value::Nothing => Ok(Vec::new()),
            Value::Table(entries) => Ok(entries
                .iter()
                .map(|(key, node)| (key.as_str(), self.at(dotted(&self.name, key), node)))
                .collect()),
            Value::Text(_) | Value::List(_) => Err(self.error("must be a table of keys")),
        }
    }
}

/// Takes `{NAME}` off the start.
fn split_variable(text: &str) -> Option<(&str, &str)> {
    let is_name = |name: &str| broker::policy::Variable::try_from(name.to_owned()).is_ok();
    text.strip_prefix('{')?.split_once('}').filter(|(name, _)| is_name(name))
}
