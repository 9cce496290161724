//! The tools that only a resident agent has. The host carries them out, within what the chat's class may.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use store::{Saying, Window};
use wire::Open;
use wire::conversation::{Call, ToolSpec};

use super::talk::{Talk, Thread};
use crate::resident::channel::{file_bytes, id, plain_name};
use crate::resident::mail::{self, Act, News, Post};
use crate::resident::routines::{self, HEARTBEAT, Routine, Timing};
use crate::resident::visibility::Class;

const POSTS_IN_A_TURN: u32 = 20;
const FILES_IN_A_POST: usize = 10;
const ROUTINES: usize = 50;
const SHORTEST_INTERVAL_SECONDS: i64 = 60;
const PAGE: u32 = 20;
const SAYING_CHARACTERS: usize = 1500;

#[derive(Deserialize)]
struct Sending {
    text: Option<String>,
    files: Option<Vec<String>>,
    to: Option<String>,
    reply_to: Option<serde_json::Value>,
}

#[derive(Deserialize)]
struct Reacting {
    emoji: String,
    message: Option<serde_json::Value>,
}

#[derive(Deserialize)]
struct Recalling {
    query: Option<String>,
    session: Option<String>,
    page: Option<u32>,
}

#[derive(Deserialize)]
struct Scheduling {
    id: Option<String>,
    cancel: Option<String>,
}

pub fn specs(class: &Class) -> Vec<ToolSpec> {
    let (text, described) =
        (json!({ "type": "string" }), |about: &str| json!({ "type": "string", "description": about }));
    let mut specs = vec![
        ToolSpec::new(
            "send",
            "Send a message or files now, without ending your turn.",
            json!({
                "text": text,
                "files": { "type": "array", "items": text },
                "to": described("`owner`, or a chat from `sessions`. Default: this one"),
                "reply_to": described("A message's id"),
            }),
            &[],
        ),
        ToolSpec::new(
            "react",
            "React to a message.",
            json!({ "emoji": text, "message": described("Its id. Default: the latest") }),
            &["emoji"],
        ),
        ToolSpec::new(
            "sessions",
            "Your past conversations, newest first. Lists them, searches them, or reads one.",
            json!({ "query": described("Words that must all occur"), "session": described("The id of one to read"), "page": { "type": "integer" } }),
            &[],
        ),
    ];
    specs.extend(class.changes_itself().then(|| {
        ToolSpec::new(
            "schedule",
            "Have yourself woken later with a prompt; your answer then goes to this chat. Give `id`, `prompt` and one of `at`, \
             `every` and `schedule`. With no arguments, lists your routines.",
            json!({
                "id": described("A short name. One that exists is replaced"),
                "prompt": described("All that you will need to know"),
                "at": described("Once, as in 2027-03-01T09:00"),
                "every": described("As in 30m, 2h or 1d"),
                "schedule": described("As in a crontab"),
                "timezone": text,
                "session": { "type": "string", "enum": ["own", "main"], "description": "`main` runs it in this conversation" },
                "deliver": described("`none`, `owner`, or another chat"),
                "cancel": described("The id of one to remove"),
            }),
            &[],
        )
    }));
    specs
}

fn arguments<T: serde::de::DeserializeOwned>(call: &Call) -> Result<T> {
    call.parse().map_err(anyhow::Error::msg)
}

impl Talk {
    pub async fn serve(&self, call: &Call, awaits_plan: bool) -> Result<String> {
        match call.name.as_str() {
            "send" => self.send(arguments(call)?, awaits_plan).await,
            "react" => {
                let Reacting { emoji, message } = arguments(call)?;
                let chat = self.chat_named(None).ok().context("there is no chat to react in")?;
                let reply_to = message.as_ref().map(id).or(self.letter.borrow().message.clone());
                ensure!(reply_to.is_some() || chat == mail::TERMINAL, "there is no message to react to");
                self.count_post()?;
                self.worker.post(
                    &chat,
                    &Post { act: Act::React, reply_to, ..Post::of(format!("{:.60}", emoji.trim())) },
                )?;
                Ok("It is on its way.".into())
            }
            "sessions" => self.recall(arguments(call)?),
            "schedule" if self.class.changes_itself() && !awaits_plan => self.schedule(call),
            _ => bail!("that cannot be done from here now"),
        }
    }

    fn count_post(&self) -> Result<()> {
        ensure!(
            self.posts.replace(self.posts.get() + 1) < POSTS_IN_A_TURN,
            "a turn can send {POSTS_IN_A_TURN} messages"
        );
        Ok(())
    }

    /// Another class's chat can be reached only from the private one.
    fn chat_named(&self, name: Option<&str>) -> Result<String> {
        let (agent, own) = (self.worker.agent, self.addressee().filter(|chat| !mail::is_webhook(chat)));
        let chat = match name.map(str::trim).filter(|name| !name.is_empty()) {
            None => return own.context("this session has no chat of its own, so name one"),
            Some("owner") => self.settings.owner_s_chats().swap_remove(0),
            Some(chat) => chat.to_owned(),
        };
        let is_known = self.settings.owner_s_chats().contains(&chat)
            || agent.store.bookmark::<Thread>(&agent.mark("chat", &chat))?.is_some();
        let is_sibling = self.class.sight(&self.chat).chat.is_none()
            && Class::of(&self.settings, &chat).name == self.class.name;
        let is_reached = Some(&chat) == own.as_ref()
            || is_known && mail::is_chat(&chat, true) && (self.class.is_private() || is_sibling);
        ensure!(is_reached, "no such chat can be reached from here");
        Ok(chat)
    }

    async fn send(
        &self,
        Sending { text, files, to, reply_to }: Sending,
        awaits_plan: bool,
    ) -> Result<String> {
        let (chat, text, paths) =
            (self.chat_named(to.as_deref())?, text.unwrap_or_default(), files.unwrap_or_default());
        ensure!(chat == self.chat || !awaits_plan, "nothing goes to another chat until a plan is accepted");
        ensure!(!text.trim().is_empty() || !paths.is_empty(), "there is nothing to send");
        ensure!(paths.len() <= FILES_IN_A_POST, "a message can have {FILES_IN_A_POST} files");
        self.count_post()?;
        let (mut folders, mut files) = (Vec::new(), Vec::new());
        for path in &paths {
            let folder = folders.push_mut(self.parcel()?);
            let file = files.push_mut(folder.path().join(plain_name(path)));
            self.fetch(path, file.clone(), file_bytes(mail::service_of(&chat)))
                .await
                .with_context(|| format!("cannot send {path}"))?;
        }
        self.say(&chat, &Post { files, reply_to: reply_to.as_ref().map(id), ..Post::of(text) })?;
        folders.into_iter().for_each(|folder| drop(folder.keep()));
        Ok("It is on its way.".into())
    }

    /// A folder for one file of a post.
    pub(super) fn parcel(&self) -> Result<tempfile::TempDir> {
        let outbox = self.worker.agent.state().join("outbox");
        Ok(fs_err::create_dir_all(&outbox).and_then(|()| tempfile::tempdir_in(outbox))?)
    }

    async fn fetch(&self, path: &str, target: PathBuf, most: u64) -> Result<()> {
        const HEADERS: u64 = 1 << 16;
        let room = self.room.borrow().clone().context("there is no sandbox")?;
        let (mut stream, file) =
            (room.sandbox.open(&Open::Take(room.setting.root.join(path).into())).await?, target.clone());
        let too_large = format!("it is larger than {} MB", most / 1_000_000);
        match tree::receive(&mut stream, most + HEADERS, move |copy| {
            tree::unpack_copy(copy, &file, tree::Git::LeftOut)
        })
        .await
        {
            Err(error) if error.is::<tree::TooMuch>() => bail!(too_large),
            received => received?,
        };
        let found = target.symlink_metadata()?;
        ensure!(found.is_file() && found.len() > 0, "it is empty, or a folder");
        ensure!(found.len() <= most, too_large);
        Ok(())
    }

    fn recall(&self, Recalling { query, session, page }: Recalling) -> Result<String> {
        let (mailbox, sight, page) =
            (self.worker.agent.mailbox(), self.class.sight(&self.chat), page.unwrap_or(1).max(1));
        let window = Window { skipped: (page - 1).saturating_mul(PAGE), most: PAGE };
        let found =
            match (session.filter(|id| !id.is_empty()), query.filter(|words| !words.trim().is_empty())) {
                (Some(id), _) => mailbox.said_in(sight, id.trim(), window)?,
                (None, Some(words)) => mailbox.search(sight, &words, window)?,
                (None, None) => mailbox.sessions(sight, window)?,
            };
        let entry = |Saying { session, chat, time, text }: &Saying| {
            let text = format!("{text:.SAYING_CHARACTERS$}").replace('\n', "\n  ");
            format!(
                "session {session} · {chat} · {}\n  {text}\n",
                time.to_zoned_datetime(self.settings.zone()).strftime("%F %R")
            )
        };
        let end = match found.len() {
            0 => "Nothing.".into(),
            count if count == PAGE as usize => format!("Page {} has earlier ones.", page.saturating_add(1)),
            _ => String::new(),
        };
        Ok(found.iter().map(entry).chain([end]).collect())
    }

    fn schedule(&self, call: &Call) -> Result<String> {
        let (agent, settings, zone) = (self.worker.agent, &self.settings, self.settings.zone());
        let is_ours = |routine: &Routine| {
            self.class.is_private()
                || routine.destination(settings).is_some_and(|to| self.chat_named(Some(&to)).is_ok())
        };
        let (Scheduling { id, cancel }, own) = (arguments(call)?, routines::own(agent)?);
        let Some(id) = cancel.clone().or(id) else {
            let line = |whose: &str, routine: &Routine| {
                format!("{}{whose}: {} · {:.300}\n", routine.id, routine.describe(), routine.prompt)
            };
            let set = settings
                .cron
                .iter()
                .filter(|_| self.class.is_private())
                .map(|routine| line(" (your owner's)", routine));
            let list: String = set
                .chain(own.iter().filter(|routine| is_ours(routine)).map(|routine| line("", routine)))
                .collect();
            return Ok(if list.is_empty() { "There are none.".into() } else { list });
        };
        let (earlier, mark) = (own.iter().find(|routine| routine.id == id), agent.mark("routine", &id));
        let is_taken = id == HEARTBEAT
            || settings.cron.iter().any(|routine| routine.id == id)
            || earlier.is_some_and(|routine| !is_ours(routine));
        ensure!(!is_taken, "{id} is not yours to change");
        let said = if cancel.is_some() {
            ensure!(agent.store.remove_bookmark(&mark)?, "there is no routine {id}");
            "It is cancelled.".into()
        } else {
            ensure!(earlier.is_some() || own.len() < ROUTINES, "you can have {ROUTINES} routines");
            let mut fields: serde_json::Map<_, _> = arguments(call)?;
            fields.retain(|_, value| !value.is_null() && value != "");
            let mut routine: Routine = serde_json::from_value(fields.into())?;
            // With nobody to get it, it would run as the private class.
            let is_unheard = self.class.is_private()
                && routine.deliver.as_deref().map_or(self.addressee().is_none(), |to| to == "none");
            routine.deliver =
                Some(if is_unheard { "none".into() } else { self.chat_named(routine.deliver.as_deref())? });
            routine.check(settings, &zone)?;
            let timing = routine.timing(&zone)?;
            ensure!(
                !matches!(timing, Timing::Every(length) if length.as_secs() < SHORTEST_INTERVAL_SECONDS),
                "it can run once a minute at most"
            );
            let first = timing.after(Timestamp::now()).context("that time has passed")?;
            routines::keep_own(agent, &routine, &zone, first)?;
            format!("It first runs on {}.", first.to_zoned_datetime(zone).strftime("%a %F at %R"))
        };
        self.worker.tell(News::Rescheduled);
        Ok(said)
    }
}
