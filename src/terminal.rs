//! The user's terminal as a device: its size, its modes, and lines typed into it.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{self, LocalModes, OptionalActions, QueueSelector, Termios};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use wire::process::TerminalSize;

use crate::screen::{BOLD, Page};
use crate::signals::{STOPPING, Signals};

/// The longest line that a terminal holds.
const KEYS_AT_ONCE: usize = 4096;
const FALLBACK_SIZE: TerminalSize = TerminalSize { rows: 24, columns: 80 };

pub fn size(terminal: impl AsFd) -> TerminalSize {
    let size = termios::tcgetwinsize(terminal).ok().filter(|size| size.ws_col > 0);
    size.map_or(FALLBACK_SIZE, |size| TerminalSize { rows: size.ws_row, columns: size.ws_col })
}

pub fn has_person() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Standard input, where it is a terminal. Waiting for it can be given up without losing a key.
pub struct Keyboard(AsyncFd<OwnedFd>);

impl Keyboard {
    pub fn new() -> io::Result<Self> {
        // It stays blocking: that mode is shared with the user's shell.
        let input = io::stdin().as_fd().try_clone_to_owned()?;
        // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
        Ok(Self(unsafe { AsyncFd::register_with_interest(input, Interest::READABLE) }?))
    }

    pub fn discard(&self) {
        let _ = termios::tcflush(&self.0, QueueSelector::IFlush);
    }

    pub async fn pressed(&self) -> io::Result<()> {
        while poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())).unwrap_or(0) == 0 {
            self.0.readable().await?.clear_ready();
        }
        Ok(())
    }

    /// Empty at the end of the input. Call it straight after [`Self::pressed`].
    pub fn take(&self) -> Vec<u8> {
        let mut keys = vec![0; KEYS_AT_ONCE];
        let length = rustix::io::read(&self.0, &mut keys[..]).unwrap_or(0);
        keys.truncate(length);
        keys
    }

    /// `None` at the end of the input.
    pub async fn line(&mut self) -> Option<String> {
        self.pressed().await.ok()?;
        Some(self.take())
            .filter(|line| !line.is_empty())
            .map(|line| String::from_utf8_lossy(&line).trim().to_owned())
    }
}

pub async fn confirm(question: &str) -> anyhow::Result<bool> {
    Page::progress().put(BOLD, &format!("{question} [y/N] ")).show()?;
    Ok(Keyboard::new()?
        .line()
        .await
        .is_some_and(|answer| matches!(answer.to_lowercase().as_str(), "y" | "yes")))
}

pub async fn read_hidden(prompt: &str) -> anyhow::Result<String> {
    let mut signals = Signals::catch(STOPPING)?;
    let _hidden = Restore::after(|modes| {
        modes.local_modes = (modes.local_modes - LocalModes::ECHO) | LocalModes::ECHONL
    })?;
    Page::progress().put(BOLD, prompt).show()?;
    let mut keyboard = Keyboard::new()?;
    tokio::select! {
        line = keyboard.line() => Ok(line.unwrap_or_default()),
        () = signals.stopping() => anyhow::bail!("interrupted"),
    }
}

/// Puts the terminal's modes back when it is dropped.
pub struct Restore(Termios);

impl Restore {
    fn after(change: impl FnOnce(&mut Termios)) -> io::Result<Self> {
        let earlier = termios::tcgetattr(io::stdin())?;
        let mut modes = earlier.clone();
        change(&mut modes);
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &modes)?;
        Ok(Self(earlier))
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}

/// While it lives, every key goes to the program that is attached.
pub struct RawMode(Restore);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        Restore::after(Termios::make_raw).map(Self)
    }

    /// The same for our own use of the keys. A line's end still moves the cursor to the margin.
    pub fn for_keys() -> io::Result<Self> {
        let change = |modes: &mut Termios| {
            let output = modes.output_modes;
            modes.make_raw();
            modes.output_modes = output;
        };
        Restore::after(change).map(Self)
    }

    /// The usual modes, until the result is dropped.
    pub fn pause(&self) -> Option<Restore> {
        Restore::after(|modes| *modes = self.0.0.clone()).ok()
    }
}
