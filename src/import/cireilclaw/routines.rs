//! CireilClaw's jobs and heartbeat.

use anyhow::Result;
use jiff::SignedDuration;
use jiff::tz::TimeZone;
use serde_json::{Value, json};

use crate::import::agent;
use crate::import::document::Field;
use crate::import::plan::{Action, Plan, numbered, plain_name};

const HEARTBEAT: &str = "heartbeat";
const HEARTBEAT_SECONDS: u32 = 1800;
const DAY_SECONDS: u32 = 86_400;

pub struct Clock<'a> {
    pub agent: &'a str,
    pub has_discord: bool,
    /// Its schedules went by the machine's zone all the same.
    pub has_own_zone: bool,
}

impl Clock<'_> {
    pub fn heartbeat(&self, plan: &mut Plan<'_>, heartbeat: &Field<'_>) -> Result<Value> {
        let deliver = self.destination(plan, HEARTBEAT, &heartbeat.get("target"))?;
        // With nobody to tell, it did not run.
        let enabled = heartbeat.get("enabled").flag(false)? && deliver != "none";
        let (seconds, hours) =
            (heartbeat.get("interval").count()?.unwrap_or(HEARTBEAT_SECONDS), heartbeat.get("activeHours"));
        let span = || {
            anyhow::Ok(format!("{}-{}", hours.get("start").needed_text()?, hours.get("end").needed_text()?))
        };
        let mut settings = json!({
            "enabled": enabled,
            "every": interval(seconds),
            "active_hours": hours.is_given().then(span).transpose()?,
            "timezone": hours.get("timezone").text()?,
            "daily_cap": DAY_SECONDS.div_ceil(seconds),
        });
        hours.blame(agent::check(&json!({ "heartbeat": settings })))?;
        if enabled {
            plan.say(
                Action::Create,
                "routine",
                &self.title(HEARTBEAT),
                format!("every {}, to {deliver}", interval(seconds)),
            );
        }
        settings["deliver"] = json!(deliver);
        Ok(settings)
    }

    pub fn jobs(&self, plan: &mut Plan<'_>, jobs: &Field<'_>) -> Result<Option<Vec<Value>>> {
        let mut routines: Vec<Value> = Vec::new();
        for job in jobs.list()? {
            let is_free = |id: &str| id != HEARTBEAT && routines.iter().all(|other| other["id"] != id);
            let id = numbered(&plain_name(&job.get("id").needed_text()?), is_free);
            match self.job(plan, &id, &job)? {
                Ok(routine) => routines.push(routine),
                Err(reason) => {
                    job.dismiss();
                    plan.omit("routine", &self.title(&id), reason);
                }
            }
        }
        Ok(Some(routines).filter(|routines| !routines.is_empty()))
    }

    /// The inner error says why a sound job is left out.
    fn job(&self, plan: &mut Plan<'_>, id: &str, job: &Field<'_>) -> Result<Result<Value, &'static str>> {
        if !job.get("enabled").flag(true)? {
            return Ok(Err("it was switched off"));
        }
        let schedule = job.get("schedule");
        let (every, at) = (schedule.get("every").count()?.map(interval), schedule.get("at").text()?);
        let crontab = schedule.get("cron").text()?;
        let crontab =
            match crontab.as_ref().map(|text| text.split_whitespace().collect::<Vec<_>>()).as_deref() {
                Some([second, rest @ ..]) if rest.len() == 5 && second.parse::<u8>().is_ok() => {
                    Some(rest.join(" "))
                }
                Some(fields) if matches!(fields.len(), 6 | 7) => {
                    return Ok(Err("a schedule here has no seconds or years"));
                }
                _ => crontab,
            };
        let session =
            if job.get("execution").choice(&["isolated", "main"])? == "main" { "main" } else { "own" };
        let machine = TimeZone::system();
        let zone = machine.iana_name().filter(|_| self.has_own_zone && every.is_none());
        let mut routine = json!({
            "id": id, "schedule": crontab, "every": every, "at": at, "timezone": zone,
            "prompt": job.get("prompt").needed_text()?, "session": session,
        });
        schedule.blame(agent::check(&json!({ "cron": [routine] })))?;

        let webhook = job.get("webhookUrl").url()?;
        let (deliver, shown) = match (job.get("delivery").choice(&["announce", "webhook", "none"])?, webhook)
        {
            // Such a URL is often a secret.
            ("webhook", Some(url)) => (url, "a webhook".into()),
            ("announce", _) => {
                self.destination(plan, id, &job.get("target")).map(|chat| (chat.clone(), chat))?
            }
            _ => ("none".into(), "nobody".into()),
        };
        routine["deliver"] = json!(deliver);
        let timing = [crontab, every.map(|every| format!("every {every}")), at]
            .into_iter()
            .flatten()
            .collect::<String>();
        plan.say(Action::Create, "routine", &self.title(id), format!("{timing}, to {shown}"));
        Ok(Ok(routine))
    }

    fn destination(&self, plan: &mut Plan<'_>, id: &str, target: &Field<'_>) -> Result<String> {
        let target = target.text()?.unwrap_or("last".into()).to_lowercase();
        let ids = target.strip_prefix("discord:").and_then(|ids| ids.split_once('|'));
        let ids = ids.and_then(|(channel, guild)| channel.parse::<i64>().ok().zip(guild.parse::<i64>().ok()));
        Ok(match (target.as_str(), ids) {
            ("none", _) => target,
            ("owner" | "last", _) => "owner".into(),
            ("tui", _) => "terminal".into(),
            (internal, _) if internal.starts_with("internal:") => "none".into(),
            (_, Some((channel, guild))) if self.has_discord => format!("discord:guild:{guild}:{channel}"),
            _ => {
                plan.narrow(
                    "routine",
                    &self.title(id),
                    format!("`{target}` names no chat here, so its owner is told"),
                );
                "owner".into()
            }
        })
    }

    fn title(&self, id: &str) -> String {
        format!("{id} of {}", self.agent)
    }
}

fn interval(seconds: u32) -> String {
    format!("{:#}", SignedDuration::from_secs(seconds.into()))
}
