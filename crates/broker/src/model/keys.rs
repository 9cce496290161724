//! A provider's keys. One is used until it is limited, so that the provider's cache stays warm.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use secrecy::{ExposeSecret, SecretString};

use crate::Source;
use crate::scrub::Scrubber;

/// A shorter key, like the "ollama" that local servers are given, is a word and not a secret.
const SHORTEST_KEY: usize = 8;

#[derive(Clone)]
pub(super) struct Keys {
    /// The first is in use. Empty for a server that takes none.
    ring: Vec<Key>,
    pub(super) scrubber: Arc<Scrubber>,
}

#[derive(Clone)]
pub(super) struct Key {
    pub(super) secret: SecretString,
    pub(super) source: Source,
    ready_at: Instant,
}

impl Keys {
    pub(super) fn read(sources: &[Source], base: &Path) -> Result<Self> {
        let read = |source: &Source| {
            Ok(Key { secret: source.read(base)?, source: source.clone(), ready_at: Instant::now() })
        };
        let ring = sources.iter().map(read).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            scrubber: Scrubber::new(
                ring.iter().map(|key| key.secret.expose_secret()).filter(|key| key.len() >= SHORTEST_KEY),
            )?
            .into(),
            ring,
        })
    }

    pub(super) fn current(&self) -> Option<&Key> {
        self.ring.first()
    }

    /// Rests the current key for `rest`, and moves to the one that is ready soonest. Returns the wait for it.
    pub(super) fn rotate(&mut self, rest: Duration) -> Duration {
        let now = Instant::now();
        let Some(limited) = self.ring.first_mut() else { return rest };
        limited.ready_at = now.checked_add(rest).unwrap_or(now + Duration::from_secs(u32::MAX.into()));
        self.ring.rotate_left(1);
        self.ring.sort_by_key(|key| key.ready_at.max(now));
        self.ring[0].ready_at.saturating_duration_since(now)
    }

    /// Gives up on the current key, unless it is the last.
    pub(super) fn discard(&mut self) -> Option<Key> {
        (self.ring.len() > 1).then(|| self.ring.remove(0))
    }

    pub(super) fn spares(&self) -> u32 {
        self.ring.len().saturating_sub(1) as u32
    }
}
