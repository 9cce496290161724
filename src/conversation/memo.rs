//! Spares a long session the replay of its log. The log stays the truth: a memo that does not fit it is ignored.

use std::io::{BufReader, Read, Write};
use std::path::PathBuf;

use anyhow::Result;
use broker::model::Transcript;
use store::Store;

use super::Mind;
use crate::home::Home;
use crate::session::Session;

/// From one memo to the next, and so the most that a resume replays.
const REPLIES: usize = 128;

/// The transcript as it was after one event.
pub struct Memo {
    pub sequence: i64,
    file: BufReader<fs_err::File>,
}

impl Memo {
    /// Call it after the reply with this number has been logged.
    pub fn write_if_due(mind: &mut Mind, session: &Session<'_>, sequence: i64) -> Result<()> {
        if !mind.transcript.replies().is_multiple_of(REPLIES) {
            return Ok(());
        }
        let mut file = fs_err::File::create(path(session.home, &session.summary))?;
        file.write_all(&sequence.to_be_bytes())?;
        file.write_all(&stamp(session.store, &session.summary, sequence)?)?;
        mind.model.write_memo(&mut mind.transcript, &mut file)
    }

    pub fn open(home: &Home, store: &Store, session: &store::Session) -> Option<Self> {
        let (mut file, mut words) =
            (BufReader::new(fs_err::File::open(path(home, session)).ok()?), [[0; 8]; 2]);
        file.read_exact(words.as_flattened_mut()).ok()?;
        let sequence = i64::from_be_bytes(words[0]);
        (stamp(store, session, sequence).ok()? == words[1]).then_some(Self { sequence, file })
    }

    pub fn transcript(mut self) -> Option<Transcript> {
        Transcript::from_memo(&mut self.file).ok()
    }
}

fn path(home: &Home, session: &store::Session) -> PathBuf {
    home.session_folder(&session.id).join("memo")
}

/// A power cut can take the latest events, whose numbers others then get.
fn stamp(store: &Store, session: &store::Session, sequence: i64) -> Result<[u8; 8]> {
    Ok(store.time_of(session, sequence)?.as_millisecond().to_be_bytes())
}
