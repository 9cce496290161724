//! What a person can type after a slash.

use anyhow::Result;
use clap::{CommandFactory, Parser};
use diagnostic::problem;

use crate::cli::Turns;
use crate::person::Input;
use crate::screen::{BOLD, DIM, PLAIN, Page};

const KEYS: [(&str, &str); 7] = [
    ("Enter", "Send. While the agent works, this steers it at its next step"),
    ("Alt-Enter", "Start a new line; so do Shift-Enter and \\ before Enter"),
    ("Up, Down", "Earlier messages"),
    ("Esc", "Interrupt"),
    ("Ctrl-O", "Show all of the latest folded output"),
    ("Ctrl-C", "Clear the input, or interrupt"),
    ("Ctrl-D", "Leave"),
];

#[derive(Debug, Parser)]
#[command(multicall = true, disable_help_subcommand = true, disable_help_flag = true)]
pub(super) enum Command {
    /// Show the changes; --stat only lists the files
    Diff {
        #[arg(long)]
        stat: bool,
    },
    /// Bring the changes to your folder; --undo takes that back
    Apply {
        #[arg(long)]
        undo: bool,
    },
    /// Go back N turns, files included; --undo takes that back
    Rewind(Turns),
    /// Summarise the conversation; /rewind --summary takes that back
    Compact,
    /// Show the model, or change to PROVIDER/MODEL
    Model { name: Option<String> },
    /// Pick an earlier session of this project, or name its ID
    #[command(alias = "session", alias = "resume")]
    Sessions { id: Option<String> },
    /// Go on in a copy of this session
    Fork,
    /// Start a new session
    #[command(alias = "clear")]
    New,
    /// List the commands and the keys
    Help,
    /// Leave; the session is kept
    #[command(alias = "exit")]
    Quit,
}

pub fn parse<T: Parser>(text: &str) -> Result<T> {
    let mut words: Vec<_> = text.trim_start_matches('/').split_whitespace().map(str::to_owned).collect();
    words.iter_mut().take(1).for_each(|name| *name = name.to_lowercase());
    T::try_parse_from(words).map_err(|error| {
        let what = match error.kind() {
            clap::error::ErrorKind::InvalidSubcommand => format!("there is no command {text}"),
            _ => {
                error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
            }
        };
        problem(what, "/help lists the commands")
    })
}

/// Other commands wait for the turn's end.
pub(super) fn interrupts(input: &Input) -> bool {
    matches!(input, Input::Command(text) if matches!(parse(text), Ok(Command::Rewind(_) | Command::Quit)))
}

pub fn starting_with(menu: &clap::Command, typed: &str) -> Vec<(String, String)> {
    let described = |command: &clap::Command| {
        (format!("/{}", command.get_name()), command.get_about().map(ToString::to_string).unwrap_or_default())
    };
    if !typed.starts_with('/') {
        return Vec::new();
    }
    menu.get_subcommands()
        .filter(|command| !command.is_hide_set())
        .map(described)
        .filter(|(name, _)| name.starts_with(typed))
        .collect()
}

/// For a command that is being typed.
pub(super) fn hint(menu: &clap::Command, typed: &str) -> Option<String> {
    match &starting_with(menu, typed.split(' ').next()?)[..] {
        [] => None,
        [(name, about)] => Some(format!("  {name}  {about}")),
        several => Some(several.iter().fold(" ".to_owned(), |names, (name, _)| format!("{names} {name}"))),
    }
}

pub(super) fn help() -> Result<()> {
    let mut page = Page::progress();
    for (name, about) in starting_with(&Command::command(), "/") {
        page.put(BOLD, &format!("  {name:<11}")).line(PLAIN, &about);
    }
    page.line(PLAIN, "");
    KEYS.iter()
        .fold(&mut page, |page, (key, does)| page.put(BOLD, &format!("  {key:<11}")).line(DIM, does))
        .show()
}
