//! A session's events as a tree: a rewind starts a new branch, and nothing is ever removed.

use anyhow::{Context, Result};
use rayon::prelude::*;
use rusqlite::params;

use crate::{Event, Session, Store, explained};

/// The condition of the index `rare_events`.
const IS_RARE: &str = "substr(event, 10, 5) NOT IN ('reply', 'tool_', 'aside', 'print')";
/// The condition of the index `loop_events`.
pub(crate) const IS_LOOP: &str = "substr(event, 10, 5) = 'loop\"'";
/// Events are parsed in batches, on every core. Most readers want few, so the first are small.
const FIRST_BATCH: usize = 32;
const LARGEST_BATCH: usize = 1024;
const EVENTS_PER_TASK: usize = 128;

impl Store {
    /// Passes the events that lead to the present to `visit`, newest first, for as long as it returns true.
    /// `kinds` are the types of event that are wanted.
    pub fn read_lineage(
        &self,
        session: &Session,
        kinds: &[&str],
        mut visit: impl FnMut(i64, Event) -> bool,
    ) -> Result<()> {
        let wants_steps = kinds.iter().any(|kind| IS_RARE.contains(&format!("'{kind:.5}'")));
        let (index, condition) = if wants_steps { ("", "true") } else { ("INDEXED BY rare_events", IS_RARE) };
        let sql = format!(
            "SELECT sequence, event FROM events {index} WHERE session = ? AND sequence < ? AND {condition} ORDER BY sequence DESC"
        );
        let (mut query, mut before) = (self.connection.prepare_cached(&sql)?, Some(i64::MAX));
        let mut read = 0;
        while let Some(end) = before.take() {
            let mut rows = query.query([session.number, end])?;
            let mut is_read = false;
            while !is_read {
                let mut batch = Vec::new();
                while !is_read && batch.len() < (read / 4).clamp(FIRST_BATCH, LARGEST_BATCH) {
                    let Some(row) = explained(rows.next())? else {
                        is_read = true;
                        break;
                    };
                    // The type comes first, and most events need not be parsed.
                    let json = row.get_ref(1)?.as_str()?;
                    let kind = json.split('"').nth(3).unwrap_or_default();
                    is_read = kind == "rewound";
                    if is_read && let Event::Rewound { to, .. } = parse(json)? {
                        before = Some(to);
                    }
                    if kinds.contains(&kind) {
                        batch.push((row.get(0)?, json.to_owned()));
                        // Its reader may want no more, and the one before it is large too.
                        if kind == "compacted" {
                            break;
                        }
                    }
                }
                read += batch.len();
                let events = batch
                    .par_iter()
                    .with_min_len(EVENTS_PER_TASK)
                    .map(|(sequence, json)| Ok((*sequence, parse(json)?)));
                if !events
                    .collect::<Result<Vec<_>>>()?
                    .into_iter()
                    .all(|(sequence, event)| visit(sequence, event))
                {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// The latest event of one of these types, on any branch. None may be a step's.
    pub fn latest(&self, session: &Session, kinds: &[&str]) -> Result<Option<(i64, Event)>> {
        let sql = format!("SELECT sequence, event FROM events INDEXED BY rare_events WHERE session = ?1 AND {IS_RARE}
                   AND instr(?2, substr(event, 9, instr(substr(event, 10), '\"') + 1)) ORDER BY sequence DESC LIMIT 1");
        let found = self
            .rows(&sql, params![session.number, format!("{kinds:?}")], |row| {
                Ok((row.get(0)?, row.get::<_, String>(1)?))
            })?
            .pop();
        found.map(|(sequence, json)| Ok((sequence, serde_json::from_str(&json)?))).transpose()
    }

    /// Its latest [`Event::Loop`]. Where there is none, this is much quicker than [`Self::latest`].
    pub fn latest_loop(&self, session: &Session) -> Result<Option<Event>> {
        let sql = format!(
            "SELECT event FROM events INDEXED BY loop_events WHERE session = ? AND {IS_LOOP} ORDER BY sequence DESC LIMIT 1"
        );
        self.rows(&sql, [session.number], |row| row.get::<_, String>(0))?
            .pop()
            .as_deref()
            .map(parse)
            .transpose()
    }

    /// What the person has said, on any branch, newest first.
    pub fn messages(&self, session: &Session, most: usize) -> Result<Vec<String>> {
        let sql = format!(
            "SELECT event ->> 'text' FROM events INDEXED BY rare_events WHERE session = ? AND {IS_RARE}
                   AND event ->> 'type' = 'message' ORDER BY sequence DESC LIMIT ?"
        );
        self.rows(&sql, [session.number, most as i64], |row| row.get(0))
    }

    pub fn time_of(&self, session: &Session, sequence: i64) -> Result<jiff::Timestamp> {
        let times = self.rows(
            "SELECT time FROM events WHERE session = ? AND sequence = ?",
            [session.number, sequence],
            |row| row.get(0),
        )?;
        Ok(jiff::Timestamp::from_millisecond(times.into_iter().next().unwrap_or(0))?)
    }

    /// Gives `fork`, which has none yet, the events of `source`, under the same numbers.
    pub fn copy_events(&self, source: &Session, fork: &Session) -> Result<()> {
        let sql = "INSERT INTO events SELECT ?2, sequence, time, event FROM events WHERE session = ?1";
        self.execute(sql, [source.number, fork.number]).map(drop)
    }
}

fn parse(json: &str) -> Result<Event> {
    serde_json::from_str(json).context("the log holds an event that is not known")
}
