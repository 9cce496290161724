//! Jobs on a schedule, and the heartbeat. Nothing here reads the clock.

use std::num::NonZeroU32;

use anyhow::{Context, Result, anyhow, bail, ensure};
use croner::Cron;
use diagnostic::problem;
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use serde::{Deserialize, Serialize};
use store::Spending;

use super::Agent;
use super::mail::{self, Kind, Letter};
use super::settings::Settings;

pub const HEARTBEAT: &str = "heartbeat";
pub const ALL_IS_WELL: &str = "HEARTBEAT_OK";
const CHECKLIST_CHARACTERS: usize = 20_000;
/// A one-off job that is older than this when it is first seen is taken for done.
const GRACE: SignedDuration = SignedDuration::from_mins(5);

/// The agent's own are stored, so this shape may only grow.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Routine {
    pub id: String,
    pub prompt: String,
    pub schedule: Option<String>,
    pub every: Option<String>,
    #[serde(default, deserialize_with = "text_or_time")]
    pub at: Option<String>,
    pub timezone: Option<String>,
    #[serde(default)]
    pub session: Session,
    /// `owner`, `none`, a chat or a webhook.
    pub deliver: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Session {
    #[default]
    Own,
    Main,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Heartbeat {
    enabled: bool,
    every: String,
    active_hours: Option<String>,
    timezone: Option<String>,
    daily_cap: NonZeroU32,
    session: Session,
    deliver: Option<String>,
}

pub enum Timing {
    Cron(Box<Cron>, TimeZone),
    Every(SignedDuration),
    At(Timestamp),
}

/// When a routine runs next, for as long as its timing is the same.
#[derive(Serialize, Deserialize)]
struct Due {
    timing: String,
    next: Option<Timestamp>,
}

impl Default for Heartbeat {
    fn default() -> Self {
        let (active_hours, timezone, session, deliver) = Default::default();
        Self {
            enabled: true,
            every: "30m".into(),
            daily_cap: crate::config::count(48),
            active_hours,
            timezone,
            session,
            deliver,
        }
    }
}

/// TOML has a type of its own for a time without quotes.
fn text_or_time<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<toml::Value>::deserialize(deserializer)?
        .map(|value| value.as_str().map_or(value.to_string(), str::to_owned)))
}

pub fn zone(name: Option<&str>, usual: &TimeZone) -> Result<TimeZone> {
    let unknown =
        |name| problem(format!("there is no time zone `{name}`"), "write one such as Europe/Berlin");
    name.map_or(Ok(usual.clone()), |name| TimeZone::get(name.trim()).map_err(|_| unknown(name)))
}

pub fn check(settings: &Settings) -> Result<()> {
    let (usual, all) = (zone(settings.timezone.as_deref(), &TimeZone::system())?, &settings.cron);
    for (place, routine) in all.iter().enumerate() {
        let is_taken = routine.id == HEARTBEAT || all[..place].iter().any(|other| other.id == routine.id);
        ensure!(!is_taken, "two routines have the id `{}`", routine.id);
        routine
            .check(settings, &usual)
            .with_context(|| format!("the routine `{}` cannot run", routine.id))?;
    }
    let heartbeat = &settings.heartbeat;
    let checked =
        heartbeat.routine().check(settings, &usual).and_then(|()| heartbeat.is_active(Time::midnight()));
    checked.map(drop).context("the heartbeat cannot run")
}

impl Routine {
    pub fn check(&self, settings: &Settings, usual: &TimeZone) -> Result<()> {
        crate::named::check_name(&self.id).map_err(crate::ending::unmarked)?;
        ensure!(!self.prompt.trim().is_empty(), "its prompt is empty");
        if let Some(to) = self.destination(settings) {
            let is_served = to == mail::TERMINAL || settings.service(mail::service_of(&to)).is_some();
            let is_sound = if mail::is_webhook(&to) {
                url::Url::parse(&to).is_ok()
            } else {
                mail::is_chat(&to, true) && is_served
            };
            ensure!(
                is_sound,
                problem(
                    "there is no such place to deliver to",
                    "write owner, none, a webhook's URL, or a chat as /status shows it"
                )
            );
        }
        self.timing(usual).map(drop)
    }

    pub fn timing(&self, usual: &TimeZone) -> Result<Timing> {
        let zone = zone(self.timezone.as_deref(), usual)?;
        Ok(match [&self.schedule, &self.every, &self.at].map(|text| text.as_deref().map(str::trim)) {
            [Some(text), None, None] => {
                ensure!(
                    text.starts_with('@') || text.split_whitespace().count() == 5,
                    "`{text}` does not have a crontab's five fields"
                );
                Timing::Cron(
                    Box::new(text.parse().map_err(|error| anyhow!("`{text}` is no schedule: {error}"))?),
                    zone,
                )
            }
            [None, Some(text), None] => {
                let length = text
                    .to_lowercase()
                    .parse::<Span>()
                    .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
                let length = length.ok().filter(|length| length.as_secs() > 0);
                Timing::Every(
                    length.with_context(|| format!("`{text}` is no interval such as 30m, 2h or 1d"))?,
                )
            }
            [None, None, Some(text)] => {
                let local = || zone.to_timestamp(text.parse::<DateTime>()?);
                Timing::At(
                    text.parse()
                        .or_else(|_| local())
                        .ok()
                        .with_context(|| format!("`{text}` is no time such as 2027-03-01T09:00"))?,
                )
            }
            _ => bail!("it needs exactly one of `schedule`, `every` and `at`"),
        })
    }

    pub fn destination(&self, settings: &Settings) -> Option<String> {
        match self.deliver.as_deref().map(str::trim) {
            Some(url) if mail::is_webhook(url) => Some(url.to_owned()),
            given => match given.unwrap_or("owner").to_lowercase().as_str() {
                "none" => None,
                "owner" => settings.owner_s_chats().into_iter().next(),
                service @ ("telegram" | "discord") => Some(
                    settings
                        .owner_s_chats()
                        .into_iter()
                        .find(|chat| chat.starts_with(service))
                        .unwrap_or(service.into()),
                ),
                chat => Some(chat.to_owned()),
            },
        }
    }

    pub fn own_session(&self) -> String {
        format!("routine:{}", self.id)
    }

    fn describe_in(&self, usual: &TimeZone) -> String {
        format!("{} {}", self.describe(), usual.iana_name().unwrap_or_default())
    }

    pub fn describe(&self) -> String {
        let parts =
            [("", &self.schedule), ("every ", &self.every), ("at ", &self.at), ("in ", &self.timezone)];
        parts
            .iter()
            .filter_map(|(word, text)| Some(format!("{word}{}", text.as_ref()?)))
            .collect::<Vec<_>>()
            .join(" ")
    }
}

impl Timing {
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Cron(cron, zone) => Some(
                cron.find_next_occurrence(&time.to_zoned_datetime(zone.clone()), false).ok()?.timestamp(),
            ),
            Self::Every(length) => time.checked_add(*length).ok(),
            Self::At(at) => (*at > time).then_some(*at),
        }
    }
}

impl Heartbeat {
    fn routine(&self) -> Routine {
        let Self { every, timezone, session, deliver, .. } = self;
        let prompt = format!(
            "Go through this checklist. If nothing needs anybody's attention, reply only {ALL_IS_WELL}."
        );
        let (every, timezone, deliver) = (Some(every.clone()), timezone.clone(), deliver.clone());
        Routine {
            id: HEARTBEAT.into(),
            prompt,
            every,
            timezone,
            session: *session,
            deliver,
            ..Routine::default()
        }
    }

    fn is_active(&self, now: Time) -> Result<bool> {
        let Some(text) = &self.active_hours else { return Ok(true) };
        let time = |text: &str| Time::strptime("%H:%M", text.trim().replace("24:00", "00:00")).ok();
        let hours = text.split_once(['-', '–']).and_then(|(start, end)| time(start).zip(time(end)));
        let (start, end) = hours.with_context(|| format!("`{text}` are no hours such as 08:00-22:00"))?;
        Ok(if start < end { start <= now && now < end } else { start <= now || now < end })
    }

    /// `None` if there is no reason to ask the model now.
    fn checklist(&self, agent: Agent, usual: &TimeZone, now: Timestamp) -> Result<Option<String>> {
        let (now, tasks) =
            (now.to_zoned_datetime(zone(self.timezone.as_deref(), usual)?), agent.folder().join("tasks"));
        let file = tasks
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .find(|entry| entry.file_name().eq_ignore_ascii_case("HEARTBEAT.md"));
        let text = file.map(|file| crate::config::read(&file.path())).transpose()?.unwrap_or_default();
        let (text, account) =
            (text.trim_start_matches('\u{feff}'), agent.mark(HEARTBEAT, &now.date().to_string()));
        if !self.is_active(now.time())?
            || !has_tasks(text)
            || agent.store.spent(&account)?.tokens >= self.daily_cap.get().into()
        {
            return Ok(None);
        }
        agent.store.spend(&account, Spending { tokens: 1, cost: 0.0 })?;
        Ok(Some(format!("{text:.CHECKLIST_CHARACTERS$}")))
    }
}

/// Headings, comments and empty boxes are none.
fn has_tasks(text: &str) -> bool {
    let mut is_heading = false;
    Parser::new_ext(text, Options::ENABLE_TASKLISTS).any(|event| {
        is_heading = matches!(event, Event::Start(Tag::Heading { .. })) || is_heading && !matches!(event, Event::End(TagEnd::Heading(_)));
        matches!(event, Event::Text(text) | Event::Code(text) if !is_heading && text.contains(char::is_alphanumeric))
    })
}

/// Those that the agent has made.
pub fn own(agent: Agent) -> Result<Vec<Routine>> {
    Ok(agent
        .store
        .bookmarks_under(&agent.mark("routine", ""))?
        .into_iter()
        .map(|(_, routine)| routine)
        .collect())
}

/// With its first run, which is then made up however late a service first sees it.
pub fn keep_own(agent: Agent, routine: &Routine, usual: &TimeZone, first: Timestamp) -> Result<()> {
    let due = Due { timing: routine.describe_in(usual), next: Some(first) };
    agent.store.atomically(|| {
        agent.store.set_bookmark(&agent.mark("routine", &routine.id), routine)?;
        agent.store.set_bookmark(&agent.mark("due", &routine.id), &due)
    })
}

/// Queues each that is due, once however many runs were missed. Returns when the next is.
pub fn fire(agent: Agent, settings: &Settings, now: Timestamp) -> Result<Option<Timestamp>> {
    let (usual, store, mut times) = (settings.zone(), agent.store, Vec::new());
    let mut own = own(agent)?;
    own.retain(|routine| settings.cron.iter().all(|other| other.id != routine.id));
    let heartbeat = settings.heartbeat.enabled.then(|| settings.heartbeat.routine());
    let mut dues: std::collections::HashMap<_, Due> =
        store.bookmarks_under(&agent.mark("due", ""))?.into_iter().collect();
    for routine in settings.cron.iter().chain(&own).chain(&heartbeat) {
        let (timing, mark) = (routine.timing(&usual)?, agent.mark("due", &routine.id));
        let described = routine.describe_in(&usual);
        let known = dues.remove(&routine.id).filter(|due| due.timing == described).map(|due| due.next);
        let mut next = known
            .unwrap_or_else(|| timing.after(if matches!(timing, Timing::At(_)) { now - GRACE } else { now }));
        if let Some(due) = next.filter(|due| *due <= now) {
            if let Err(error) = queue(agent, settings, routine, due, now) {
                agent.log(&format!("the routine {} did not run: {error:#}", routine.id));
            }
            next = timing.after(due).filter(|next| *next > now).or_else(|| timing.after(now));
        }
        if known != Some(next) {
            store.set_bookmark(&mark, &Due { timing: described, next })?;
        }
        if next.is_none() {
            store.remove_bookmark(&agent.mark("routine", &routine.id))?;
        }
        times.extend(next);
    }
    dues.keys().try_for_each(|id| store.remove_bookmark(&agent.mark("due", id)).map(drop))?;
    Ok(times.into_iter().min())
}

fn queue(agent: Agent, settings: &Settings, routine: &Routine, due: Timestamp, now: Timestamp) -> Result<()> {
    let to = routine.destination(settings);
    let chat = match routine.session {
        Session::Own => routine.own_session(),
        Session::Main => {
            to.clone().filter(|to| !mail::is_webhook(to)).unwrap_or(settings.owner_s_chats().swap_remove(0))
        }
    };
    let kind = Kind::Routine { id: routine.id.clone(), to };
    // A run that has not begun stands for this one too.
    if agent
        .mailbox()
        .letters::<Letter>(&chat)?
        .iter()
        .any(|(_, letter)| letter.kind == kind && letter.begun.is_none())
    {
        return Ok(());
    }
    let mut text = routine.prompt.clone();
    if routine.id == HEARTBEAT {
        let Some(checklist) = settings.heartbeat.checklist(agent, &settings.zone(), now)? else {
            return Ok(());
        };
        text = format!("{text}\n\n{checklist}");
    }
    agent.mailbox().put_letter(
        &chat,
        &format!("routine {} {due}", routine.id),
        true,
        &Letter { kind, text, time: due, ..Letter::default() },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::home::Home;

    fn at(text: &str) -> Timestamp {
        text.parse().unwrap()
    }

    fn agent(folder: &tempfile::TempDir) -> Agent {
        let place = folder.path().to_owned();
        let home = Box::leak(Box::new(Home {
            account: sandbox::Account::current().unwrap(),
            settings: place.clone(),
            data: place,
        }));
        Agent { store: Box::leak(Box::new(home.store().unwrap())), home, name: "a" }
    }

    /// Fires at each time, and does what is queued. Returns for when each run was due.
    fn runs(
        agent: Agent,
        settings: &str,
        id: &str,
        times: impl IntoIterator<Item = Timestamp>,
    ) -> Vec<String> {
        let (settings, mut runs) = (toml::from_str(settings).unwrap(), Vec::new());
        check(&settings).unwrap();
        for now in times {
            fire(agent, &settings, now).unwrap();
            for (key, letter) in agent.mailbox().letters::<Letter>(&format!("routine:{id}")).unwrap() {
                agent.mailbox().revise_letter::<Letter>(&key, None).unwrap();
                runs.push(letter.time.strftime("%d %R").to_string());
            }
        }
        runs
    }

    fn hours(start: &str, count: i64) -> impl Iterator<Item = Timestamp> {
        let start = at(start);
        (0..count).map(move |hour| start + SignedDuration::from_hours(hour))
    }

    #[test]
    fn a_schedule_keeps_to_its_zone_across_a_change_of_the_clocks() {
        let next = |schedule: &str, after| {
            let routine = Routine {
                schedule: Some(schedule.into()),
                timezone: Some("europe/berlin".into()),
                ..Routine::default()
            };
            routine.timing(&TimeZone::UTC).unwrap().after(at(after)).unwrap()
        };
        assert_eq!(next("0 9 * * 1-5", "2026-10-23T09:00+02:00"), at("2026-10-26T09:00+01:00"));
        assert_eq!(next("30 2 * * *", "2026-10-25T02:30+02:00"), at("2026-10-26T02:30+01:00"));
        assert_eq!(next("30 2 * * *", "2027-03-27T02:30+01:00"), at("2027-03-28T03:00+02:00"));
    }

    #[test]
    fn missed_runs_are_made_up_once_and_a_one_off_runs_late_but_only_once() {
        let folder = tempfile::tempdir().unwrap();
        let (agent, times) = (
            agent(&folder),
            ["01T08:00", "01T09:00", "01T09:01", "05T12:00", "06T09:00"]
                .map(|time| at(&format!("2027-02-{time}Z"))),
        );
        let job = |id, timing| format!("timezone = 'UTC'\n[[cron]]\nid = '{id}'\nprompt = 'Go.'\n{timing}");
        assert_eq!(
            runs(agent, &job("a", "schedule = '0 9 * * *'"), "a", times),
            ["01 09:00", "02 09:00", "06 09:00"]
        );
        assert_eq!(runs(agent, &job("b", "at = 2027-02-03T10:00:00"), "b", times), ["03 10:00"]);
        assert_eq!(runs(agent, &job("c", "every = '1D'"), "c", times), ["02 08:00"]);
        assert!(runs(agent, &job("d", "at = '2027-01-01T10:00'"), "d", times).is_empty());
    }

    #[test]
    fn the_agent_s_own_one_off_runs_however_late_it_is_first_seen() {
        let folder = tempfile::tempdir().unwrap();
        let (agent, time) = (agent(&folder), "2027-02-03T10:00Z");
        let routine =
            Routine { id: "tea".into(), prompt: "Go.".into(), at: Some(time.into()), ..Routine::default() };
        keep_own(agent, &routine, &zone(Some("UTC"), &TimeZone::UTC).unwrap(), at(time)).unwrap();
        assert_eq!(runs(agent, "timezone = 'UTC'", "tea", hours("2027-02-05T00:00Z", 2)), ["03 10:00"]);
    }

    #[test]
    fn a_heartbeat_needs_a_checklist_its_hours_and_room_under_its_cap() {
        let folder = tempfile::tempdir().unwrap();
        let agent = agent(&folder);
        let beats = |checklist: &str, more: &str, day: &str| {
            std::fs::create_dir_all(agent.folder().join("tasks")).unwrap();
            std::fs::write(agent.folder().join("tasks/Heartbeat.md"), checklist).unwrap();
            let settings = format!("timezone = 'UTC'\n[heartbeat]\nevery = '1h'\n{more}");
            agent.store.remove_bookmark(&agent.mark("due", HEARTBEAT)).unwrap();
            runs(agent, &settings, HEARTBEAT, hours(&format!("2027-02-{day}T12:00Z"), 24))
        };
        assert!(beats("\u{feff}# Checklist\r\n\r\n<!-- none yet -->\r\n- [ ]\r\n-\r\n", "", "01").is_empty());
        assert_eq!(
            beats("- mail", "active_hours = '23:00-01:30'", "03"),
            ["03 23:00", "04 00:00", "04 01:00"]
        );
        assert_eq!(beats("- mail", "active_hours = '22:00 - 00:00'", "05"), ["05 22:00", "05 23:00"]);
        assert_eq!(beats("# List\nmail", "daily_cap = 1", "07"), ["07 13:00", "08 00:00"]);
    }

    #[test]
    fn a_wrong_routine_is_named_with_its_cause() {
        for (text, cause) in [
            ("every = '5m'\ntimezone = 'Mars/Olympus'", "no time zone `Mars/Olympus`"),
            ("every = '5m'\nat = '2027-01-01'", "exactly one of"),
            ("every = '0s'", "no interval"),
            ("schedule = '* * * * * *'", "five fields"),
            ("schedule = '61 * * * *'", "no schedule"),
            ("every = '5m'\ndeliver = 'discord:dm:1'", "no such place"),
        ] {
            let error =
                check(&toml::from_str(&format!("[[cron]]\nid = 'a'\nprompt = 'Go.'\n{text}")).unwrap())
                    .unwrap_err();
            assert!(format!("{error:#}").contains(cause), "{error:#}");
        }
    }
}
