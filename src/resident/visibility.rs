//! What a chat may see and change of an agent's home. The chats of one class share a sandbox and a workspace.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use diagnostic::problem;
use serde::Deserialize;
use store::Sight;
use wire::path::RelativePath;
use worktree::Patterns;

use super::mail;
use crate::mount::NamedMount;
use crate::plugins::Share;

pub const PRIVATE: &str = "private";
const PUBLIC: &str = "public";
/// With an id, it names a Discord channel in whichever guild that is.
const CHANNEL: &str = "discord:channel:";
/// In a sandbox these lie in the workspace, and on the host beside it.
pub const PARTS: [&str; 5] = ["blocks", "memories", "skills", "tasks", "history"];
pub const PRIVATE_PATHS: &str = "/memories/\n/tasks/\n/blocks/person.md";
const PUBLIC_PATHS: &str = "/memories/public/";

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    channels: Vec<String>,
    paths: Vec<String>,
    sessions: Option<Sessions>,
    changes_itself: bool,
    /// With the private class.
    shares_workspace: bool,
    pub secrets: Vec<String>,
    pub mounts: Vec<NamedMount>,
    pub plugins: Vec<String>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Sessions {
    Chat,
    Class,
    All,
}

pub struct Class {
    pub name: String,
    pub settings: Settings,
    own: Patterns,
    /// Each of the others'.
    claims: Vec<Patterns>,
}

/// Where a path of the sandbox is on the host, from the agent's folder.
pub struct Place {
    pub file: PathBuf,
    pub is_writable: bool,
    pub has_history: bool,
}

impl Settings {
    pub fn check(&self, name: &str) -> Result<()> {
        crate::named::check_name(name).map_err(crate::ending::unmarked)?;
        let names_chats = |pattern: &str| {
            mail::is_chat(pattern, false)
                || pattern.strip_prefix("routine:").is_some_and(|id| crate::named::check_name(id).is_ok())
                || pattern.strip_prefix(CHANNEL).is_some_and(|id| id.parse::<u64>().is_ok())
        };
        if let Some(wrong) = self.channels.iter().find(|pattern| !names_chats(&pattern.to_lowercase())) {
            let hint = "write one such as telegram:dm:USER, telegram:group:ID or discord:guild:ID[:CHANNEL]; /status there shows it";
            return Err(problem(format!("`{wrong}` names no chat"), hint));
        }
        let is_known = |path: &&String| {
            PARTS.contains(&plain(path).trim_start_matches('!').split('/').next().unwrap_or_default())
        };
        let wrong = self.paths.iter().find(|path| !is_known(path));
        ensure!(
            wrong.is_none(),
            "`{}` is not below blocks/, memories/, skills/ or tasks/",
            wrong.map_or("", String::as_str)
        );
        Ok(())
    }
}

fn plain(path: &str) -> &str {
    path.trim().trim_start_matches("./").trim_start_matches('/')
}

impl Class {
    /// The class with the most exact pattern for it. Failing that, only the owner's own chats are private.
    pub fn of(all: &super::settings::Settings, chat: &str) -> Self {
        let exactness = |pattern: &String| {
            let pattern = pattern.to_lowercase();
            match pattern.strip_prefix(CHANNEL) {
                // Below the chat's whole address, and above its guild's.
                Some(id) => (chat.starts_with("discord:guild:") && chat.rsplit(':').next() == Some(id))
                    .then(|| chat.len() - 1),
                None => chat
                    .strip_prefix(&pattern)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
                    .then_some(pattern.len()),
            }
        };
        let is_owner_s = all.owner_s_chats().iter().any(|own| own == chat);
        let fits = all.visibility.iter().flat_map(|(name, class)| {
            class.channels.iter().filter_map(exactness).map(move |length| (length, name))
        });
        let named = fits
            .filter(|(length, _)| !is_owner_s || *length == chat.len())
            .max()
            .map(|(_, name)| name.as_str());
        Self::named(all, named.unwrap_or(if is_owner_s { PRIVATE } else { PUBLIC }))
    }

    /// For a routine's own session. Unless a class names it, it sees what those see who get its result.
    pub fn of_routine(all: &super::settings::Settings, session: &str, to: Option<&str>) -> Self {
        let names_it =
            |class: &Settings| class.channels.iter().any(|pattern| pattern.eq_ignore_ascii_case(session));
        // The agent chooses the ids of its own routines, and so could choose their class.
        let is_owner_s = all.cron.iter().any(|routine| routine.own_session() == session);
        match (all.visibility.iter().find(|(_, class)| is_owner_s && names_it(class)), to) {
            (Some((name, _)), _) => Self::named(all, name),
            (None, Some(chat)) if !mail::is_webhook(chat) => Self::of(all, chat),
            (None, _) => Self::named(all, PRIVATE),
        }
    }

    pub fn named(all: &super::settings::Settings, name: &str) -> Self {
        let patterns = |name: &str| {
            let usual = [(PRIVATE, PRIVATE_PATHS), (PUBLIC, PUBLIC_PATHS)]
                .into_iter()
                .filter(|(known, _)| *known == name);
            let given =
                all.visibility.get(name).into_iter().flat_map(|class| &class.paths).map(|path| plain(path));
            let lines: Vec<_> = usual.map(|(_, paths)| paths).chain(given).collect();
            Patterns::new(&lines.join("\n").to_lowercase())
        };
        let others =
            all.visibility.keys().map(String::as_str).chain([PRIVATE, PUBLIC]).filter(|other| *other != name);
        let settings = all.visibility.get(name).cloned().unwrap_or_default();
        Self { name: name.into(), settings, own: patterns(name), claims: others.map(patterns).collect() }
    }

    pub fn is_private(&self) -> bool {
        self.name == PRIVATE
    }

    /// Each class has a state of its own in a plugin, so that none can pass on what another has heard.
    pub fn plugin_share(&self, agent: &str, all: &super::settings::Settings) -> Share {
        let inherited = if self.is_private() { all.plugins.clone() } else { Some(Vec::new()) };
        let only = inherited.map(|inherited| [inherited, self.settings.plugins.clone()].concat());
        Share { owner: Some(format!("{agent}+{}", self.name)), only }
    }

    /// Its blocks, skills, heartbeat and routines.
    pub fn changes_itself(&self) -> bool {
        self.is_private() || self.settings.changes_itself
    }

    pub fn workspace(&self) -> PathBuf {
        let is_shared = self.is_private() || self.settings.shares_workspace;
        if is_shared { "workspace".into() } else { Path::new("workspaces").join(&self.name) }
    }

    pub fn sight<'a>(&'a self, chat: &'a str) -> Sight<'a> {
        let usual = match self.name.as_str() {
            PRIVATE => Sessions::All,
            PUBLIC => Sessions::Chat,
            _ => Sessions::Class,
        };
        match self.settings.sessions.unwrap_or(usual) {
            Sessions::All => Sight::default(),
            Sessions::Class => Sight { class: Some(&self.name), chat: None },
            Sessions::Chat => Sight { class: Some(&self.name), chat: Some(chat) },
        }
    }

    /// `None` if it is hidden.
    pub fn place(&self, path: &RelativePath) -> Option<Place> {
        let Some(part) = PARTS.into_iter().find(|part| path.as_path().starts_with(part)) else {
            return Some(Place { file: self.workspace().join(path), is_writable: true, has_history: false });
        };
        // A conflict's copy is as secret as its file.
        let name = path.to_string().to_lowercase();
        let name = RelativePath::new(name.split(super::worker::CONFLICT).next()?).ok()?;
        let is_own = self.own.decide(&name).unwrap_or(self.is_private());
        let is_claimed =
            part == "history" || self.claims.iter().any(|claim| claim.decide(&name) == Some(true));
        let is_writable = match part {
            "history" => false,
            "memories" => is_own,
            _ => self.changes_itself(),
        };
        let is_version_of_hidden = || {
            let file = path
                .parent()
                .and_then(|versions| RelativePath::new(versions.as_bytes().strip_prefix(b"history/")?).ok());
            file.is_some_and(|file| file.parent().is_some() && self.place(&file).is_none())
        };
        let is_seen = path.parent().is_some() && (is_own || !is_claimed) && !is_version_of_hidden();
        is_seen.then(|| Place { file: path.as_path().to_owned(), is_writable, has_history: true })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_channel_s_id_counts_above_its_guild_and_below_its_whole_address() {
        let text = "[visibility]\nwhole.channels = ['discord:guild:1:7']\nchannel.channels = ['discord:channel:7']\nguild.channels = ['discord:guild:2']";
        let all = toml::from_str(text).unwrap();
        let chats = ["discord:guild:1:7", "discord:guild:2:7", "discord:guild:2:77", "discord:dm:7"];
        assert_eq!(chats.map(|chat| Class::of(&all, chat).name), ["whole", "channel", "guild", "public"]);
    }

    #[test]
    fn only_a_routine_of_the_owner_s_takes_the_class_that_names_it() {
        let text = "[[cron]]\nid = 'Set'\nprompt = 'Go.'\n[visibility]\njobs.channels = ['routine:set', 'routine:own']\ndesk.channels = ['terminal']";
        let all = toml::from_str(text).unwrap();
        let runs = [
            ("routine:Set", Some("discord:dm:5")),
            ("routine:own", Some("discord:dm:5")),
            ("routine:own", None),
        ];
        assert_eq!(
            runs.map(|(session, to)| Class::of_routine(&all, session, to).name),
            ["jobs", "public", "private"]
        );
    }

    #[test]
    fn a_hidden_file_s_history_is_hidden() {
        let text = "[visibility]\nprivate.paths = ['!memories/club/']\nclub.paths = ['memories/club/']";
        let private = Class::named(&toml::from_str(text).unwrap(), PRIVATE);
        let is_seen = |path| private.place(&RelativePath::new(path).unwrap()).is_some();
        assert_eq!(
            ["history/memories/club/list.md/1", "history/memories/diary.md/1"].map(is_seen),
            [false, true]
        );
    }

    #[test]
    fn a_class_sees_what_is_its_own_or_nobody_s() {
        let text = "[telegram]\ntoken = { env = 'T' }\nallow = [1, 2]\n[visibility.family]\nchannels = ['Telegram:group:-5', 'telegram:dm']\n\
            paths = ['./memories/Family/', 'blocks/family.md']\n[visibility.public]\nchannels = ['telegram:group:-5:9']";
        let all = toml::from_str(text).unwrap();
        let chats = [
            "terminal",
            "telegram:dm:1",
            "telegram:dm:2",
            "telegram:group:-5:3",
            "telegram:group:-5:9",
            "telegram:group:-55",
            "discord:dm:1",
        ];
        assert_eq!(
            chats.map(|chat| Class::of(&all, chat).name).join(" "),
            "private private family family public public public"
        );
        let access = |class: &str, path: &str| match Class::named(&all, class)
            .place(&RelativePath::new(path).unwrap())
        {
            Some(place) => {
                if place.is_writable {
                    'w'
                } else {
                    'r'
                }
            }
            None => '-',
        };
        for (path, expected) in [
            ("notes.txt", "www"),
            ("blocks/soul.md", "wrr"),
            ("blocks/Person.MD", "w--"),
            ("blocks/person.md.conflict-2027", "w--"),
            ("blocks/family.md", "wr-"),
            ("memories/diary.md", "w--"),
            ("memories/family/list.md", "ww-"),
            ("memories/public/faq.md", "w-w"),
            ("skills/a/SKILL.md", "wrr"),
            ("tasks/HEARTBEAT.md", "w--"),
            ("history/blocks/soul.md/1", "r--"),
            ("blocks", "---"),
        ] {
            assert_eq!(
                String::from_iter(["private", "family", "public"].map(|class| access(class, path))),
                expected,
                "{path}"
            );
        }
    }
}
