//! Takes the person's input to the desk, whatever else goes on: key by key at a terminal, or else line by line.

use std::convert::Infallible;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use crossterm::event::{Event, EventStream, KeyCode, KeyEvent, KeyModifiers};
use futures_util::StreamExt;
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::commands;
use super::composer::Composer;
use crate::person::{Desk, Input};
use crate::screen::text::uncoloured;
use crate::screen::{DIM, PLAIN, Page, footer};
use crate::terminal::RawMode;

const SPINNER_STEP: Duration = Duration::from_millis(100);
/// Pastes come marked, and Shift-Enter can be told from Enter. A terminal ignores what it does not know.
const ENTER_MODES: &str = "\x1b[?2004h\x1b[>1u";
const LEAVE_MODES: &str = "\x1b[<u\x1b[?2004l";
const LEAVING_HINT: &str = "  Ctrl-C again leaves.";

pub struct Console<'a> {
    desk: &'a Desk,
    composer: Composer,
    menu: clap::Command,
    /// The desk's count when the message was begun.
    showings: u64,
    is_leaving: bool,
    _footer: footer::Shown,
    modes: Option<Modes>,
}

struct Modes {
    _raw: RawMode,
}

impl<'a> Console<'a> {
    pub fn open(desk: &'a Desk, menu: clap::Command, history: Vec<String>) -> io::Result<Self> {
        let (modes, composer) = (Some(Modes::enter()?), Composer::new(history));
        let console =
            Self { desk, composer, menu, showings: 0, is_leaving: false, _footer: footer::show(), modes };
        console.show();
        Ok(console)
    }

    pub async fn attend(&mut self) -> Result<Infallible> {
        let mut events = EventStream::new();
        loop {
            tokio::select! {
                biased;
                event = events.next() => match event {
                    Some(Ok(event)) => self.take(event)?,
                    _ => break,
                },
                () = tokio::time::sleep(SPINNER_STEP), if is_busy() => {}
                () = self.desk.until_busy() => {}
            }
            self.show();
        }
        self.desk.hang_up();
        std::future::pending().await
    }

    fn take(&mut self, event: Event) -> Result<()> {
        if self.composer.is_empty() {
            self.showings = self.desk.showings();
        }
        match event {
            Event::Key(key) => return self.press(key),
            Event::Paste(text) => self.composer.paste(&text),
            _ => {}
        }
        Ok(())
    }

    fn press(&mut self, key: KeyEvent) -> Result<()> {
        let (was_leaving, is_empty) = (std::mem::take(&mut self.is_leaving), self.composer.is_empty());
        let control = (key.modifiers == KeyModifiers::CONTROL).then(|| key.code.as_char()).flatten();
        match (key.code, control) {
            (KeyCode::Esc, _) => self.desk.interrupt(),
            (_, Some('c')) if !is_empty => drop(self.composer.take()),
            (_, Some('c')) if was_leaving => self.desk.hang_up(),
            (_, Some('c')) => {
                self.is_leaving = true;
                self.desk.interrupt();
            }
            (_, Some('d')) if is_empty => self.desk.hang_up(),
            (_, Some('o')) => unfold()?,
            (_, Some('z')) => self.suspend()?,
            (KeyCode::Up, _) if is_empty && let Some(input) = self.desk.take_back() => {
                self.composer.replace(input.text());
            }
            (KeyCode::Tab, _)
                if let [(name, _)] = &commands::starting_with(&self.menu, &self.composer.text())[..] =>
            {
                self.composer.replace(&format!("{name} "));
            }
            _ => {
                if let Some(input) = self.composer.press(key).as_deref().and_then(Input::of) {
                    if commands::interrupts(&input) {
                        self.desk.interrupt();
                    }
                    self.desk.send(input, self.showings);
                }
            }
        }
        Ok(())
    }

    fn suspend(&mut self) -> io::Result<()> {
        let _room = footer::hide();
        self.modes = None;
        rustix::process::kill_current_process_group(Signal::TSTP)?;
        self.modes = Some(Modes::enter()?);
        Ok(())
    }

    fn show(&self) {
        let hint = if self.is_leaving {
            Some(LEAVING_HINT.into())
        } else {
            commands::hint(&self.menu, &self.composer.text())
        };
        footer::set(|panel| {
            (panel.input, panel.cursor, panel.hint) =
                (self.composer.lines().to_vec(), self.composer.cursor(), hint);
        });
        footer::redraw();
    }
}

impl Modes {
    fn enter() -> io::Result<Self> {
        let modes = Self { _raw: RawMode::for_keys()? };
        io::stderr().write_all(ENTER_MODES.as_bytes()).map(|()| modes)
    }
}

impl Drop for Modes {
    fn drop(&mut self) {
        let _ = io::stderr().write_all(LEAVE_MODES.as_bytes());
    }
}

pub async fn read_script(desk: &Desk) -> Result<Infallible> {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    loop {
        desk.until_wanted().await;
        let input = loop {
            match lines.next_line().await.context("could not read the input as text")? {
                Some(line) if let Some(input) = Input::of(line.trim_start_matches('\u{feff}')) => {
                    break input;
                }
                Some(_) => {}
                None => {
                    desk.leave();
                    return std::future::pending().await;
                }
            }
        };
        // A command is no answer, and nothing else will come until the question has one.
        desk.send(input, desk.showings());
        desk.give_up_questions();
    }
}

fn is_busy() -> bool {
    footer::set(|panel| panel.busy_since.is_some()) == Some(true)
}

fn unfold() -> Result<()> {
    let Some(text) = footer::set(|panel| panel.folded.take()).flatten() else { return Ok(()) };
    let mut page = Page::progress();
    uncoloured(&text)
        .lines()
        .fold(page.line(PLAIN, ""), |page, line| page.put(DIM, "  │ ").line(PLAIN, line))
        .show()
}
