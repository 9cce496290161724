//! `steading log`

use std::time::Duration;

use anyhow::Result;
use store::audit::{Decision, Entry};
use store::{Event, Record};

use crate::cli::Log;
use crate::home::Home;
use crate::screen::text::{dollars, escaped_json};
use crate::screen::transcript::Transcript;
use crate::screen::{self, DIM, GREEN, PLAIN, Page, RED};
use crate::session::{Lookup, is_running};

const FOLLOW_PERIOD: Duration = Duration::from_millis(100);
/// A followed request is shown once it is complete, or after this long.
const COMPLETION_PATIENCE: jiff::SignedDuration = jiff::SignedDuration::from_secs(2);

pub async fn run(home: &Home, flags: Log, json: bool) -> Result<()> {
    let store = home.store()?;
    let lookup = Lookup { home, store: &store };
    flags.within.iter().try_for_each(|name| crate::named::Named::open(home, name).map(drop))?;
    let session = lookup.named_or_latest(flags.within.as_deref().or(flags.session.as_deref()))?;
    if flags.receipt {
        return super::receipt::show(home, &store, &session, json);
    }
    let (mut transcript, mut page, mut seen) = (Transcript::default(), Page::result(), 0);
    loop {
        // Asked before reading, so that the last events are not missed.
        let goes_on = flags.follow && is_running(home, &lookup.named(&session.id)?);
        if flags.network {
            store.read_audit(&session, seen, |entry| {
                let is_open = entry.completion.is_none() && entry.request.decision == Decision::Allowed;
                if goes_on
                    && is_open
                    && jiff::Timestamp::now().duration_since(entry.time) < COMPLETION_PATIENCE
                {
                    return Ok(false);
                }
                seen = entry.number;
                if json { page.json(&entry)? } else { request(&entry, &mut page) }.show().map(|()| true)
            })?;
        } else {
            store.read(&session, seen, |record: Record| {
                seen = record.sequence;
                match &record.event {
                    event
                        if flags.replay
                            && let Some(reply) = recorded_reply(event) =>
                    {
                        screen::write_result(
                            format!("{}\n", escaped_json(&broker::model::recording_line(reply)?)).as_bytes(),
                        )
                    }
                    _ if flags.replay => Ok(()),
                    _ if json => page.json(&record)?.show(),
                    event => {
                        transcript.tally(event);
                        transcript.render(event, &mut page);
                        page.show()
                    }
                }
            })?;
        }
        if !goes_on {
            return Ok(());
        }
        tokio::time::sleep(FOLLOW_PERIOD).await;
    }
}

/// A recording is never summarised, but its subagents answer from it too.
fn recorded_reply(event: &Event) -> Option<&wire::conversation::Reply> {
    match event {
        Event::Reply { reply, .. } => Some(reply),
        Event::Aside { of, event } if of != "summary" => recorded_reply(event),
        _ => None,
    }
}

fn request<'a>(Entry { time, request, completion, .. }: &Entry, page: &'a mut Page) -> &'a mut Page {
    let mut facts = vec![request.reason.clone()];
    facts.extend(request.detail.clone());
    facts.extend((!request.secrets.is_empty()).then(|| format!("added {}", request.secrets.join(", "))));
    let (style, decision) =
        if request.decision == Decision::Allowed { (GREEN, "allowed") } else { (RED, "denied ") };
    let completion = completion.as_ref().filter(|_| request.decision == Decision::Allowed);
    if let Some(done) = completion {
        facts.push(format!(
            "{} bytes sent, {} received, {} ms",
            done.sent_bytes, done.received_bytes, done.milliseconds
        ));
        facts.extend(
            done.tokens
                .map(|tokens| format!("{tokens} tokens"))
                .into_iter()
                .chain(done.cost.map(dollars))
                .chain(done.error.clone()),
        );
    }
    let status =
        completion.and_then(|done| done.status).map(|status| format!(" {status}")).unwrap_or_default();
    page.put(DIM, &format!("{} ", time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%H:%M:%S")))
        .put(style, decision);
    page.put(PLAIN, &format!(" {} {}{status}  ", request.method, request.url))
        .line(DIM, &facts.join(" · ").replace('\n', " "))
}
