//! A transcript's turns. All but the latest are kept as lines of JSON: in that form thousands take little room, and
//! a memo of them is read without being parsed.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize, Serializer};

use super::transcript::Turn;

#[derive(Clone, Default, Deserialize)]
#[serde(from = "Vec<Turn>")]
pub(super) struct Turns {
    pub(super) settled: String,
    pub(super) latest: Option<Turn>,
    /// What a memo had of them, until an encoder takes it.
    pub(super) encoded: Option<Encoded>,
}

/// The first of the settled turns, as one model is sent them.
#[derive(Clone)]
pub(super) struct Encoded<T = Vec<u8>> {
    /// Names the model and the format.
    pub(super) form: String,
    /// How much of [`Turns::settled`] it stands for.
    pub(super) covered: usize,
    pub(super) messages: T,
}

impl Turns {
    pub(super) fn push(&mut self, turn: Turn) {
        // Turns have no map whose keys are not text, which is all that could fail.
        if let Some(Ok(line)) = self.latest.replace(turn).as_ref().map(serde_json::to_string) {
            self.settled.extend([&line, "\n"]);
        }
    }

    pub(super) fn all(&self) -> Result<Vec<Turn>> {
        self.settled.lines().map(parse).chain(self.latest.clone().map(Ok)).collect()
    }
}

pub(super) fn parse(line: &str) -> Result<Turn> {
    serde_json::from_str(line).context("the conversation holds a turn that cannot be read")
}

impl From<Vec<Turn>> for Turns {
    fn from(list: Vec<Turn>) -> Self {
        let mut turns = Self::default();
        list.into_iter().for_each(|turn| turns.push(turn));
        turns
    }
}

impl Serialize for Turns {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.all().map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}
