//! An error says what failed, why, and what to do.

use std::{fmt, io};

const HINT_LABEL: &str = "hint: ";

/// What the user can do about an error. It travels in the cause chain, and is printed last.
#[derive(Debug)]
pub struct Hint(pub String);

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{HINT_LABEL}{}", self.0)
    }
}

pub trait Advise<T> {
    fn hint(self, hint: impl Into<String>) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> Advise<T> for Result<T, E> {
    fn hint(self, hint: impl Into<String>) -> anyhow::Result<T> {
        self.map_err(|error| error.into().context(Hint(hint.into())))
    }
}

/// A new error with its remedy.
pub fn problem(what: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    anyhow::Error::msg(what.into()).context(Hint(hint.into()))
}

/// The known name that is closest to a mistyped one.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let likeness = |name: &&str| {
        strsim::jaro_winkler(&typed, name) + strsim::normalized_damerau_levenshtein(&typed, name)
    };
    known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// The start of a hint, where one of the known names is close enough to be worth it.
pub fn did_you_mean<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let is_close = |name: &&str| strsim::jaro_winkler(&typed.to_lowercase(), name) > 0.8;
    nearest(typed, known)
        .filter(is_close)
        .map(|name| format!("did you mean `{name}`? Otherwise, "))
        .unwrap_or_default()
}

pub const FULL_DISK_HINT: &str =
    "free some disk space and try again; `steading ls` lists sessions, and `steading rm` removes one";

/// An error taken apart for printing.
#[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Report {
    pub what: String,
    pub causes: Vec<String>,
    pub hint: Option<String>,
}

impl Report {
    /// For one that another process has sent.
    pub fn into_error(self) -> anyhow::Error {
        let mut chain = self.causes.into_iter().rev().chain([self.what]);
        let error = anyhow::Error::msg(chain.next().unwrap_or_default());
        self.hint
            .into_iter()
            .map(Hint)
            .fold(chain.fold(error, anyhow::Error::context), anyhow::Error::context)
    }

    pub fn of(error: &anyhow::Error) -> Self {
        let hint = error.downcast_ref::<Hint>().map(|hint| hint.0.clone());
        let mut chain: Vec<String> = error.chain().map(ToString::to_string).collect();
        let is_full = is_full_disk(error)
            || chain.iter().any(|line| line.strip_prefix(HINT_LABEL) == Some(FULL_DISK_HINT));
        // Only the outermost hint is given.
        chain.retain(|line| !line.starts_with(HINT_LABEL));
        // Some libraries repeat their source in their own message.
        chain.dedup_by(|cause, effect| effect.ends_with(cause.as_str()));
        let hint = if is_full { Some(FULL_DISK_HINT.to_owned()) } else { hint };
        let mut chain = chain.into_iter();
        Self { what: chain.next().unwrap_or_default(), causes: chain.collect(), hint }
    }

    /// The error and its causes, without the hint.
    pub fn summary(&self) -> String {
        self.causes.iter().fold(self.what.clone(), |text, cause| format!("{text}: {cause}"))
    }
}

fn is_full_disk(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_leaves_the_cause_chain_wherever_it_was_added() {
        let report = Report::of(&problem("no key", "set one").context("could not start"));
        let expected = Report {
            what: "could not start".into(),
            causes: vec!["no key".into()],
            hint: Some("set one".into()),
        };
        assert_eq!(report, expected);
    }

    #[test]
    fn a_full_disk_gets_its_own_hint() {
        let error = anyhow::Error::new(io::Error::from(io::ErrorKind::StorageFull)).context("could not copy");
        assert_eq!(Report::of(&error).hint.as_deref(), Some(FULL_DISK_HINT));
    }
}
