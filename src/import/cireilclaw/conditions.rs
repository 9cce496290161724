//! CireilClaw's conditions become classes of chats. A class sees a block or a path only where each of its chats
//! surely did.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::discord::Discord;
use crate::import::document::{Document, Field};
use crate::import::folder::Folder;
use crate::import::plan::{Action, Plan};
use crate::resident::{PRIVATE, PRIVATE_PATHS};

/// A class with no chats. What it claims is hidden from all the others.
const WITHHELD: &str = "withheld";
const FORMS: &str =
    "tui, internal, discord:nsfw, discord:dm, or discord:dm, guild, channel or forum with an id";

pub struct Conditions {
    blocks: Vec<Rule>,
    memories: Vec<Rule>,
    workspace: Vec<Rule>,
    /// The private one is first, and each comes after the one that its chats would otherwise be in.
    classes: Vec<Class>,
}

struct Rule {
    /// A block's name, or a path with no slash at its start.
    subject: String,
    /// Each with whether it must hold, or must not.
    when: Vec<(Test, bool)>,
    needs_all: bool,
    denies: bool,
}

#[derive(Clone, Copy)]
enum Test {
    Terminal,
    Internal,
    /// The id may be a channel's, which no address tells.
    Direct(Option<i64>),
    Guild(i64),
    Channel(i64),
    /// Whether a channel is marked NSFW, or is in a forum: no address tells.
    Unknowable,
}

#[derive(Clone, Copy)]
enum Chat {
    Terminal,
    Internal,
    Owner(i64),
    Guest,
    /// `None` stands for any that no rule names.
    Server {
        guild: Option<i64>,
        channel: Option<i64>,
    },
}

struct Class {
    name: String,
    addresses: Vec<String>,
    chat: Chat,
}

impl Test {
    fn parse(text: &str) -> Option<(Self, bool)> {
        let text = text.to_lowercase();
        let test = match text.trim_prefix('!').trim().split(':').collect::<Vec<_>>()[..] {
            ["tui"] => Self::Terminal,
            ["internal"] => Self::Internal,
            ["discord", "dm"] => Self::Direct(None),
            ["discord", "dm", id] => Self::Direct(Some(id.parse().ok()?)),
            ["discord", "guild", id] => Self::Guild(id.parse().ok()?),
            ["discord", "channel", id] => Self::Channel(id.parse().ok()?),
            ["discord", "nsfw"] | ["discord", "forum", _] => Self::Unknowable,
            _ => return None,
        };
        Some((test, !text.starts_with('!')))
    }

    /// `None` where that cannot be known.
    fn holds_in(self, chat: Chat) -> Option<bool> {
        match (self, chat) {
            (Self::Terminal, Chat::Terminal) | (Self::Internal, Chat::Internal) => Some(true),
            (Self::Direct(None), Chat::Owner(_) | Chat::Guest) => Some(true),
            (Self::Direct(Some(wanted)), Chat::Owner(id)) => (id == wanted).then_some(true),
            (Self::Guild(wanted), Chat::Server { guild, .. }) => Some(guild == Some(wanted)),
            (Self::Channel(wanted), Chat::Server { channel, .. }) => Some(channel == Some(wanted)),
            (Self::Direct(_) | Self::Channel(_), Chat::Guest) | (Self::Unknowable, Chat::Server { .. }) => {
                None
            }
            _ => Some(false),
        }
    }
}

impl Rule {
    fn read_all(table: &Field<'_>, actions: &[&'static str]) -> Result<Vec<Self>> {
        let read = |(subject, rule): (&str, Field<'_>)| {
            let tests = rule.get("when").list()?;
            let when: Vec<_> = tests
                .iter()
                .filter_map(|test| test.parsed(FORMS, Test::parse).transpose())
                .collect::<Result<_>>()?;
            if when.is_empty() {
                return Err(rule.get("when").error("is missing"));
            } else if subject.contains(char::is_control) {
                return Err(rule.error("has a control character in its name"));
            } else if actions.len() > 1 {
                rule.get("action").needed_text()?;
            }
            Ok(Self {
                subject: subject.trim().trim_start_matches('/').into(),
                when,
                needs_all: rule.get("mode").choice(&["or", "and"])? == "and",
                denies: rule.get("action").choice(actions)? == "deny",
            })
        };
        table.entries()?.into_iter().map(read).collect()
    }

    fn holds_in(&self, chat: Chat) -> Option<bool> {
        let results: Vec<_> = self
            .when
            .iter()
            .map(|(test, wanted)| test.holds_in(chat).map(|holds| holds == *wanted))
            .collect();
        let decisive = !self.needs_all;
        if results.contains(&Some(decisive)) {
            Some(decisive)
        } else {
            (!results.contains(&None)).then_some(!decisive)
        }
    }

    fn covers(&self, path: &str) -> bool {
        let is_folder = self.subject.is_empty() || self.subject.ends_with('/');
        self.subject == path || is_folder && format!("{path}/").starts_with(&self.subject)
    }
}

impl Class {
    fn is_owner_s(&self) -> bool {
        matches!(self.chat, Chat::Owner(_) | Chat::Terminal | Chat::Internal)
    }

    /// Whether the chats of `inner` would be in this one, were it not for their own.
    fn surrounds(&self, inner: &Self) -> bool {
        match (self.chat, inner.chat) {
            (
                Chat::Server { guild, channel },
                Chat::Server { guild: inner_guild, channel: inner_channel },
            ) => (guild.is_none() || guild == inner_guild) && (channel.is_none() || channel == inner_channel),
            (Chat::Server { guild: None, channel: None }, Chat::Guest) => true,
            _ => self.name == PRIVATE && inner.is_owner_s(),
        }
    }

    /// As in CireilClaw, it takes a rule that allows, and none that denies.
    fn sees(&self, rules: &[&Rule]) -> bool {
        rules.iter().any(|rule| !rule.denies && rule.holds_in(self.chat) == Some(true))
            && !rules.iter().any(|rule| rule.denies && rule.holds_in(self.chat) != Some(false))
    }
}

impl Conditions {
    /// `jobs` are the ids of those that run in sessions of their own.
    pub fn read(document: &Document, discord: Option<&Discord>, jobs: &[&str]) -> Result<Self> {
        let blocks = Rule::read_all(&document.get("blocks"), &["load"])?;
        let memories = Rule::read_all(&document.get("memories"), &["allow", "deny"])?;
        let workspace = Rule::read_all(&document.get("workspace"), &["allow", "deny"])?;
        let class = |name: &str, addresses, chat| Class { name: name.into(), addresses, chat };
        let server = |guild, channel| Chat::Server { guild, channel };
        let mut classes = match discord {
            Some(discord) => vec![
                class(PRIVATE, Vec::new(), Chat::Owner(discord.owner)),
                class("terminal", vec!["terminal".into()], Chat::Terminal),
            ],
            None => vec![class(PRIVATE, Vec::new(), Chat::Terminal)],
        };
        // Without rules, no chat that gets a job's result sees more than the job did.
        if !jobs.is_empty() && [&blocks, &memories, &workspace].iter().any(|rules| !rules.is_empty()) {
            classes.push(class(
                "jobs",
                jobs.iter().map(|id| format!("routine:{id}")).collect(),
                Chat::Internal,
            ));
        }
        classes.push(class("public", Vec::new(), server(None, None)));
        classes.push(class("direct", vec!["discord:dm".into()], Chat::Guest));
        let (mut guilds, mut channels) = (BTreeSet::new(), BTreeSet::new());
        for (test, _) in blocks.iter().chain(&memories).chain(&workspace).flat_map(|rule| &rule.when) {
            match test {
                Test::Guild(id) => guilds.insert(*id),
                Test::Channel(id) => channels.insert(*id),
                _ => false,
            };
        }
        for &id in &guilds {
            classes.push(class(
                &format!("guild-{id}"),
                vec![format!("discord:guild:{id}")],
                server(Some(id), None),
            ));
        }
        for id in channels {
            classes.push(class(
                &format!("channel-{id}"),
                vec![format!("discord:channel:{id}")],
                server(None, Some(id)),
            ));
            // No rule says which guild it is in, so it gets a class in each.
            classes.extend(guilds.iter().map(|&guild| {
                let address = format!("discord:guild:{guild}:{id}");
                class(&format!("channel-{id}-in-{guild}"), vec![address], server(Some(guild), Some(id)))
            }));
        }
        Ok(Self { blocks, memories, workspace, classes })
    }

    /// For a path in the workspace.
    pub fn owner_sees_all_of(&self, path: &str) -> bool {
        let inner = self
            .workspace
            .iter()
            .map(|rule| rule.subject.as_str())
            .filter(|inner| Path::new(inner).starts_with(path));
        inner.chain([path]).all(|path| self.workspace_of(path).is_none())
    }

    /// The class that gets a file of the workspace, unless that is the private one.
    fn workspace_of(&self, path: &str) -> Option<&str> {
        let rules = covering(&self.workspace, path);
        if rules.is_empty() || self.classes[0].sees(&rules) {
            return None;
        }
        Some(self.classes.iter().find(|class| class.sees(&rules)).map_or(WITHHELD, |class| &class.name))
    }

    fn works_as_private(&self, class: &Class) -> bool {
        let rules = self.workspace.iter().map(|rule| covering(&self.workspace, &rule.subject));
        rules.into_iter().all(|rules| class.sees(&rules) == self.classes[0].sees(&rules))
    }

    /// Each class has a workspace of its own here.
    pub fn move_workspace_files(&self, plan: &mut Plan<'_>, agent: &str, folder: &mut Folder) {
        let mut classes = BTreeSet::new();
        let moved = |(path, content): (std::path::PathBuf, _)| {
            let Ok(inner) = path.strip_prefix("workspace") else { return (path, content) };
            let Some(class) = self.workspace_of(&inner.to_string_lossy()) else { return (path, content) };
            classes.insert(class);
            (Path::new("workspaces").join(class).join(inner), content)
        };
        folder.files = std::mem::take(&mut folder.files).into_iter().map(moved).collect();
        for class in classes {
            plan.narrow(
                "class",
                &format!("{class} of {agent}"),
                format!("files that the private class may not reach go to workspaces/{class}/"),
            );
        }
    }

    /// `blocks` are the conditional ones: each one's name, and its path here.
    pub fn visibility(
        &self,
        plan: &mut Plan<'_>,
        agent: &str,
        blocks: &[(String, String)],
        mounts: Option<&[String]>,
    ) -> Value {
        let named =
            |name: &str| self.blocks.iter().filter(|rule| rule.subject.eq_ignore_ascii_case(name)).collect();
        let mut guarded: BTreeMap<String, Vec<&Rule>> =
            blocks.iter().map(|(name, path)| (path.clone(), named(name))).collect();
        // Any chat has `memories/public/` here, unless a rule about a folder above it is repeated for it.
        for path in self.memories.iter().map(|rule| rule.subject.as_str()).chain(["public/"]) {
            let rules = covering(&self.memories, path);
            guarded.extend((!rules.is_empty()).then(|| (format!("memories/{path}"), rules)));
        }
        let pattern = |path: &str| {
            path.chars()
                .flat_map(|c| "*?[\\".contains(c).then_some('\\').into_iter().chain([c]))
                .collect::<String>()
        };
        let view = |class: &Class| -> Vec<String> {
            guarded
                .iter()
                .map(|(path, rules)| format!("{}{}", if class.sees(rules) { "" } else { "!" }, pattern(path)))
                .collect()
        };

        let (mut classes, mut kept) = (json!({}), Vec::<&Class>::new());
        for class in &self.classes {
            // A class that would change nothing is not made.
            let has_files =
                self.workspace.iter().any(|rule| self.workspace_of(&rule.subject) == Some(&class.name));
            let is_apart = class.is_owner_s() && !self.works_as_private(class);
            let outer = kept.iter().rev().find(|outer| outer.surrounds(class));
            if !has_files && !is_apart && outer.is_some_and(|outer| view(outer) == view(class)) {
                if matches!(class.chat, Chat::Internal) {
                    classes[PRIVATE]["channels"] = json!(class.addresses);
                }
                continue;
            }
            let channels = Some(&class.addresses).filter(|addresses| !addresses.is_empty());
            classes[&class.name] = if class.is_owner_s() && class.name != PRIVATE {
                if is_apart {
                    let detail = format!(
                        "its rules for the workspace differ, so it works in workspaces/{}/, without mounts",
                        class.name
                    );
                    plan.narrow("class", &format!("{} of {agent}", class.name), detail);
                }
                // It starts level with the private class.
                let paths: Vec<_> = PRIVATE_PATHS.lines().map(String::from).chain(view(class)).collect();
                json!({
                    "channels": channels, "paths": paths, "sessions": "all", "changes_itself": true,
                    "shares_workspace": !is_apart, "mounts": mounts.filter(|_| !is_apart),
                })
            } else {
                let paths = Some(view(class)).filter(|paths| !paths.is_empty());
                json!({ "channels": channels, "paths": paths, "sessions": channels.map(|_| "chat") })
            };
            kept.push(class);
        }
        let mut withheld = Vec::new();
        for (path, rules) in &guarded {
            let seers: Vec<_> =
                kept.iter().filter(|class| class.sees(rules)).map(|class| class.name.as_str()).collect();
            let title = format!("{path} of {agent}");
            if seers.is_empty() {
                withheld.push(pattern(path));
                plan.narrow("class", &title, "no chat sees it, until [visibility] in its agent.toml says so");
                continue;
            }
            plan.say(Action::Create, "class", &title, format!("for {}", seers.join(", ")));
            let is_unknown = |chat| rules.iter().any(|rule| rule.holds_in(chat).is_none());
            if kept.iter().any(|class| !class.sees(rules) && is_unknown(class.chat)) {
                plan.narrow(
                    "class",
                    &title,
                    "it is hidden wherever a chat's address does not show that its condition holds",
                );
            }
        }
        classes[WITHHELD] = json!({ "paths": Some(withheld).filter(|paths| !paths.is_empty()) });
        classes
    }
}

fn covering<'a>(rules: &'a [Rule], path: &str) -> Vec<&'a Rule> {
    rules.iter().filter(|rule| rule.covers(path)).collect()
}
