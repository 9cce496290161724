//! `steading up`, `down`, `rename`, `copy`, `snapshot` and `ssh-config`

use anyhow::Result;
use diagnostic::problem;
use serde_json::json;

use crate::cli::{Down, Pair, Snapshot, Up};
use crate::ending::bad_usage;
use crate::home::Home;
use crate::named::making::{self, Outcome};
use crate::named::snapshots::BEFORE_RESTORE;
use crate::named::{Named, take_turn};
use crate::provisions::Provisions;
use crate::screen::text::{age, some_of};
use crate::screen::{PLAIN, Page, table};

pub async fn up(home: &Home, flags: Up, json: bool) -> Result<()> {
    let store = home.store()?;
    let (Named { name, .. }, outcome) = making::up(home, &store, flags).await?;
    let text = match outcome {
        Outcome::Made => format!("{name} is up. Use it with `steading ssh {name}`, or with `--in {name}`."),
        Outcome::Started => format!("{name} is up again."),
        Outcome::Restarted => format!("{name} was restarted with its new settings."),
        Outcome::Unchanged => format!("{name} is up."),
    };
    tell(json.then(|| json!({ "name": name, "outcome": outcome })), &text)
}

pub async fn down(home: &Home, Down { names }: Down, json: bool) -> Result<()> {
    names.iter().try_for_each(|name| Named::open(home, name).map(drop))?;
    for name in names {
        let (named, _turn) = Named::take(home, &name)?;
        let was_up = named.stop().await?;
        let text = if was_up {
            format!("{name} is down. Its files stay.")
        } else {
            format!("{name} is down already.")
        };
        tell(json.then(|| json!({ "name": name, "was_up": was_up })), &text)?;
    }
    Ok(())
}

pub fn rename(home: &Home, pair: Pair, json: bool) -> Result<()> {
    let (named, _turns) = take_both(home, &pair)?;
    named.rename(&pair.to)?;
    tell(
        json.then(|| json!({ "name": pair.to, "from": pair.from })),
        &format!("{} is now {}.", pair.from, pair.to),
    )
}

pub async fn copy(home: &Home, pair: Pair, snapshot: Option<String>, json: bool) -> Result<()> {
    let (named, _turns) = take_both(home, &pair)?;
    let copy = named.copy(&home.store()?, &pair.to, snapshot.as_deref()).await?;
    let state = if copy.is_up().await {
        "It is up.".to_owned()
    } else {
        format!("`steading up {}` starts it.", pair.to)
    };
    tell(
        json.then(|| json!({ "name": pair.to, "from": pair.from })),
        &format!("{} is a copy of {}. {state}", pair.to, pair.from),
    )
}

pub async fn snapshot(home: &Home, flags: Snapshot, json: bool) -> Result<()> {
    if flags.list {
        return list(&Named::open(home, &flags.name)?, json);
    }
    let ((named, _turn), name) = (Named::take(home, &flags.name)?, &flags.name);
    let config = home.config()?;
    let provisions = Provisions { home, config: &config };
    let by_time = || jiff::ZonedDateTime::now().strftime("%Y-%m-%d-%H%M%S").to_string();
    let (is_named, label) = (flags.snapshot.is_some(), flags.snapshot.clone().unwrap_or_else(by_time));
    let text = if flags.restore {
        named.restore(&label).await?;
        format!("{name} is as it was at {label}. What it held is now the snapshot {BEFORE_RESTORE}.")
    } else if flags.rm {
        named.remove_snapshot(&label)?;
        provisions.sweep()?;
        format!("Removed the snapshot {label} of {name}.")
    } else if let Some(image_name) = &flags.image {
        images::check_name(image_name).map_err(bad_usage)?;
        if !is_named {
            named.take_snapshot(&label).await?;
        }
        let made = named.make_image(&home.store()?, provisions, &label).await;
        if !is_named {
            named.remove_snapshot(&label)?;
        }
        let (image, removed) = made?;
        provisions.shelf().name(image_name, &image)?;
        let removed: Vec<_> = removed.iter().map(|path| path.to_string_lossy()).collect();
        let left_out = if removed.is_empty() {
            String::new()
        } else {
            format!("\nLeft out as private: {}", some_of(&removed))
        };
        format!(
            "The image {image_name} is ready; `steading image export {image_name} FILE` shares it.{left_out}"
        )
    } else {
        named.take_snapshot(&label).await?;
        if !json {
            Page::result().line(PLAIN, &label).show()?;
        }
        format!("`steading snapshot {name} {label} --restore` goes back to it.")
    };
    tell(json.then(|| json!({ "name": name, "snapshot": label })), &text)
}

pub fn ssh_config(home: &Home, names: &[String]) -> Result<()> {
    let named = names.iter().map(|name| Named::open(home, name)).collect::<Result<Vec<_>>>()?;
    let all = if names.is_empty() { Named::all(home) } else { named };
    let blocks = all.iter().map(Named::ssh_config).collect::<Result<Vec<_>>>()?;
    crate::screen::write_result(blocks.join("\n").as_bytes())
}

fn list(named: &Named<'_>, json: bool) -> Result<()> {
    let snapshots = named.snapshots();
    if json {
        return snapshots.iter().try_for_each(|(taken, name)| {
            Page::result().json(&json!({ "snapshot": name, "taken": taken }))?.show()
        });
    }
    if snapshots.is_empty() {
        return tell(None, &format!("{0} has no snapshots. `steading snapshot {0}` takes one.", named.name));
    }
    table::show(["AGE", "SNAPSHOT"], snapshots.into_iter().map(|(taken, name)| [age(taken), name]))
}

/// In the order of their names, so that two commands cannot each wait for the other.
fn take_both<'a>(home: &'a Home, Pair { from, to }: &Pair) -> Result<(Named<'a>, [std::fs::File; 2])> {
    Named::open(home, from)?;
    if from == to {
        return Err(bad_usage(problem(format!("both names are `{from}`"), "the second is the new one")));
    }
    let turns = [take_turn(home, from.min(to))?, take_turn(home, from.max(to))?];
    Ok((Named::open(home, from)?, turns))
}

fn tell(object: Option<serde_json::Value>, text: &str) -> Result<()> {
    object.map_or(Ok(()), |object| Page::result().json(&object)?.show())?;
    Page::progress().line(PLAIN, text).show()
}
