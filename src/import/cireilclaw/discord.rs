//! CireilClaw's Discord bot. Only people whom it names are heard, and only where they were.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::import::document::{Document, Format};
use crate::import::plan::{Action, Plan};

const FILE: &str = "discord.toml";

pub struct Discord {
    pub settings: Value,
    pub owner: i64,
}

pub fn read(plan: &mut Plan<'_>, agent: &str, channels: &Path) -> Result<Option<Discord>> {
    plan.omit_others(channels, |name| name == FILE)?;
    let file = Document::open(channels, FILE, Format::Toml)?;
    let name = format!("{agent} on discord");
    if !file.root().is_given() {
        return Ok(None);
    }
    let Some(token) =
        plan.key(&file.get("token"), &format!("{agent}-discord"), "a bot's token, which no sandbox gets")?
    else {
        plan.omit("channel", &name, "its token is empty");
        return Ok(None);
    };
    let owner = *file.get("ownerId").ids()?.first().ok_or_else(|| file.get("ownerId").error("is missing"))?;
    let access = file.get("access.mode").choice(&["disabled", "allowlist", "denylist"])?;
    let direct = file.get("directMessages.mode").choice(&["owner", "public", "allowlist", "denylist"])?;
    let (listed, listed_direct) = (file.get("access.users").ids()?, file.get("directMessages.users").ids()?);
    let admits = |mode, list: &[i64], user: &i64| match mode {
        "allowlist" => list.contains(user),
        "denylist" => !list.contains(user),
        open => open != "owner",
    };

    let mut allow = vec![owner];
    let named =
        [(access, &listed), (direct, &listed_direct)].into_iter().filter(|(mode, _)| *mode == "allowlist");
    for user in named.flat_map(|(_, users)| users) {
        if admits(access, &listed, user) && !allow.contains(user) {
            allow.push(*user);
        }
    }
    let groups_only: Vec<_> =
        allow[1..].iter().filter(|user| !admits(direct, &listed_direct, user)).collect();
    if access != "allowlist" {
        let remedy = "add others to `allow` under [discord] in its agent.toml";
        plan.narrow(
            "channel",
            &name,
            format!("anyone could use the bot, and now only {allow:?} can; {remedy}"),
        );
    }
    let limit =
        if groups_only.is_empty() { String::new() } else { format!(", and {groups_only:?} only in servers") };
    plan.say(Action::Create, "channel", &name, format!("it hears the users {allow:?}{limit}"));
    plan.omit_unread(&file);
    let groups_only = Some(groups_only).filter(|users| !users.is_empty());
    let settings = json!({ "token": token, "allow": allow, "owner": owner, "groups_only": groups_only });
    Ok(Some(Discord { settings, owner }))
}
