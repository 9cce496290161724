//! A transcript with its encoding, in a form that is quick to read back: a line of JSON, the settled turns, the
//! encoded messages, and a checksum. It only saves time, so only this version reads it.

use std::io::{BufRead, Read, Write};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::turns::Encoded;
use super::{Answers, Model, Transcript};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
struct Head<T> {
    version: String,
    /// Without its settled turns.
    transcript: T,
    form: String,
    covered: usize,
    lengths: [u64; 2],
}

impl Model {
    /// `transcript` is the one that it last completed.
    pub fn write_memo(&self, transcript: &mut Transcript, file: &mut impl Write) -> Result<()> {
        let encoded = match &self.source {
            Answers::Remote(remote) => remote.encoded(),
            Answers::Replay(_) => None,
        };
        let Encoded { form, covered, messages } =
            encoded.unwrap_or(Encoded { form: String::new(), covered: 0, messages: &[] });
        let settled = std::mem::take(&mut transcript.turns.settled);
        let lengths = [settled.len() as u64, messages.len() as u64];
        let head = serde_json::to_vec(&Head {
            version: VERSION.into(),
            transcript: &*transcript,
            form,
            covered,
            lengths,
        });
        transcript.turns.settled = settled;
        let parts = [&[&head?[..], b"\n"].concat(), transcript.turns.settled.as_bytes(), messages];
        parts.iter().try_for_each(|part| file.write_all(part))?;
        Ok(file.write_all(&checksum(parts))?)
    }
}

impl Transcript {
    pub fn from_memo(file: &mut impl BufRead) -> Result<Self> {
        let mut line = Vec::new();
        file.read_until(b'\n', &mut line)?;
        let Head::<Self> { version, mut transcript, form, covered, lengths } = serde_json::from_slice(&line)?;
        ensure!(version == VERSION, "another version wrote it");
        let mut read = |length: u64| {
            let mut part = Vec::new();
            part.try_reserve_exact(usize::try_from(length)?)?;
            file.take(length).read_to_end(&mut part)?;
            anyhow::Ok(part)
        };
        let (settled, messages) = (read(lengths[0])?, read(lengths[1])?);
        ensure!(read(4)? == checksum([&line, &settled, &messages]), "it is damaged");
        transcript.turns.settled = String::from_utf8(settled)?;
        transcript.turns.encoded = Some(Encoded { form, covered, messages });
        Ok(transcript)
    }
}

fn checksum(parts: [&[u8]; 3]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize().to_be_bytes()
}
