//! `steading log`

use std::time::Duration;

use anyhow::Result;
use store::{Event, Record};

use crate::cli::Log;
use crate::home::Home;
use crate::screen::transcript::Transcript;
use crate::screen::{self, Page};
use crate::session::{Lookup, is_running};

const FOLLOW_PERIOD: Duration = Duration::from_millis(100);

pub async fn run(home: &Home, flags: Log, json: bool) -> Result<()> {
    let store = home.store()?;
    let lookup = Lookup { home, store: &store };
    let id = lookup.named_or_latest(flags.session.as_deref())?.id;
    let (mut transcript, mut page, mut seen) = (Transcript::default(), Page::result(), 0);
    loop {
        // Asked before reading, so that the last events are not missed.
        let session = lookup.named(&id)?;
        let goes_on = flags.follow && is_running(home, &session);
        store.read(&session, seen, |record: Record| {
            seen = record.sequence;
            match &record.event {
                Event::Reply { reply, .. } if flags.replay => screen::write_result(
                    format!("{}\n", screen::text::escaped_json(&broker::model::recording_line(reply)?))
                        .as_bytes(),
                ),
                _ if flags.replay => Ok(()),
                _ if json => page.json(&record)?.show(),
                event => {
                    transcript.tally(event);
                    transcript.render(event, &mut page);
                    page.show()
                }
            }
        })?;
        if !goes_on {
            return Ok(());
        }
        tokio::time::sleep(FOLLOW_PERIOD).await;
    }
}
