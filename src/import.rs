//! `steading import`. A reader for each tool fills a plan, which is checked, shown, and then carried out whole.

mod agent;
mod cireilclaw;
mod commit;
mod document;
mod folder;
mod foundry;
mod models;
mod plan;
mod strangeclaw;
mod toml_text;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use diagnostic::{Advise, problem};

use self::plan::{Action, Plan};
use crate::ending::{bad_usage, status, unmarked};
use crate::home::Home;
use crate::screen::{BOLD, DIM, GREEN, PLAIN, Page, ReaderGone, YELLOW};
use crate::terminal;

const FOLDERS_HINT: &str =
    "name ~/.strangeclaw, ~/.cireilclaw or ~/.config/foundry, or one agent's or project's folder there";

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// Such as ~/.strangeclaw, ~/.cireilclaw or ~/.config/foundry; or one agent's or project's folder there
    path: PathBuf,
    /// Only show what it would create
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Ask nothing
    #[arg(long, short)]
    yes: bool,
}

struct Tool {
    name: &'static str,
    recognises: fn(&Path) -> bool,
    read: fn(&mut Plan<'_>, &Path) -> Result<()>,
}

const TOOLS: [Tool; 3] = [
    Tool { name: "CireilClaw", recognises: cireilclaw::recognises, read: cireilclaw::read },
    Tool { name: "Agent Foundry", recognises: foundry::recognises, read: foundry::read },
    Tool { name: "strangeClaw", recognises: strangeclaw::recognises, read: strangeclaw::read },
];

pub async fn run(home: &Home, flags: Flags, json: bool) -> Result<u8> {
    let (tool, plan) = prepare(home, &flags.path).map_err(|error| bad_usage(unmarked(error)))?;
    // Whoever reads only the start of the plan still wants it carried out.
    show(tool, &plan, json).or_else(|error| if error.is::<ReaderGone>() { Ok(()) } else { Err(error) })?;
    let asks = terminal::has_person() && !flags.yes;
    let (word, status) = if plan.is_empty() {
        ("There is nothing new to create.", status::DONE)
    } else if flags.dry_run {
        ("This was a dry run: nothing was created.", status::DONE)
    } else if asks && !terminal::confirm("Create all that?").await? {
        ("Nothing was created.", status::FAILED)
    } else {
        commit::carry_out(&plan).context("nothing was imported")?;
        ("Imported. docs/moving-in.md gives the commands that take the place of the old ones.", status::DONE)
    };
    Page::progress().line(PLAIN, word).show().map(|()| status)
}

fn prepare<'a>(home: &'a Home, path: &Path) -> Result<(&'static str, Plan<'a>)> {
    let source = path
        .canonicalize()
        .and_then(|source| source.read_dir().map(|_| source))
        .with_context(|| format!("could not open the folder {}", path.display()))
        .hint(FOLDERS_HINT)?;
    let tool = TOOLS.iter().find(|tool| (tool.recognises)(&source)).ok_or_else(|| {
        problem(
            format!("{} is not a strangeClaw, CireilClaw or Agent Foundry folder", source.display()),
            FOLDERS_HINT,
        )
    })?;
    let mut plan = Plan::new(home, &source)?;
    (tool.read)(&mut plan, &source)?;
    plan.check()?;
    Ok((tool.name, plan))
}

fn show(tool: &str, plan: &Plan<'_>, json: bool) -> Result<()> {
    let mut page = Page::result();
    if json {
        page.json(
            &serde_json::json!({ "action": "read", "kind": tool, "name": plan.source.to_string_lossy() }),
        )?;
    } else {
        page.line(PLAIN, &format!("From {tool}, in {}", plan.source.display()));
    }
    for (action, heading, style) in [
        (Action::Create, "Creates", GREEN),
        (Action::Keep, "Leaves as it is here", DIM),
        (Action::Narrow, "Closes or narrows", YELLOW),
        (Action::Omit, "Cannot carry over", YELLOW),
    ] {
        for (place, line) in plan.lines.iter().filter(|line| line.action == action).enumerate() {
            if json {
                page.json(line)?;
                continue;
            }
            if place == 0 {
                page.line(PLAIN, "").line(BOLD, heading);
            }
            // No text from a file may pose as a line of the plan.
            let flat = |text: &str| text.replace('\n', "\\n");
            page.put(style, &format!("  {:9}", line.kind)).put(BOLD, &flat(&line.name));
            page.line(PLAIN, &format!(": {}", flat(&line.detail)));
        }
    }
    page.show()
}
