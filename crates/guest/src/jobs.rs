//! Programs that run with nobody attached. Each has a terminal, whose screen and latest output are kept here,
//! so they outlast any link.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::num::NonZeroU16;
use std::rc::Rc;

use tokio::io::{AsyncWrite, AsyncWriteExt, DuplexStream, WriteHalf};
use tokio::sync::{Mutex, Notify};
use wire::frame::{self, Channel, Frame};
use wire::limits::{CHUNK_BYTES, JOBS};
use wire::link::Stream;
use wire::process::{self, Command, Exit, Id, Terminal, TerminalSize};

use crate::Guest;
use crate::exec::feed;

const RECENT_BYTES: usize = 1 << 20;
const ENDED_JOBS: usize = 16;
const FIRST_SIZE: TerminalSize = TerminalSize { rows: 24, columns: 80 };
const LARGEST_SIDE: u16 = 1000;
const ALTERNATE_SCREEN: &[u8] = b"\x1b[?1049h";
const GAP: &[u8] = b"\r\n[some output is missing here]\r\n";

#[derive(Default)]
pub(crate) struct Jobs(RefCell<BTreeMap<Id, Rc<Job>>>);

struct Job {
    title: String,
    input: Mutex<WriteHalf<DuplexStream>>,
    terminal: RefCell<vt100::Parser>,
    recent: RefCell<VecDeque<u8>>,
    /// How much it has printed.
    length: Cell<u64>,
    exit: Cell<Option<Exit>>,
    changed: Notify,
}

impl Jobs {
    /// Returns its id, which is not the command's.
    pub(crate) fn start(&self, mut command: Command, guest: Rc<Guest>) -> Result<Id, String> {
        let mut jobs = self.0.borrow_mut();
        let id = Id(jobs.last_key_value().map_or(1, |(Id(last), _)| last + 1));
        let ended: Vec<_> =
            jobs.iter().filter(|(_, job)| job.exit.get().is_some()).map(|(id, _)| *id).collect();
        ended.iter().rev().skip(ENDED_JOBS).for_each(|id| drop(jobs.remove(id)));
        if jobs.len() >= JOBS {
            return Err(format!("a sandbox has at most {JOBS} detached programs"));
        }
        let size = bounded(command.terminal.map_or(FIRST_SIZE, |terminal| terminal.size));
        (command.id, command.terminal) = (id, Some(Terminal { size, takes_errors: true }));
        let (ours, theirs) = tokio::io::duplex(CHUNK_BYTES);
        let (mut output, input) = tokio::io::split(ours);
        let job = Rc::new(Job {
            title: command.title(),
            input: input.into(),
            terminal: vt100::Parser::new(side(size.rows), side(size.columns), 0).into(),
            recent: RefCell::default(),
            length: Cell::new(0),
            exit: Cell::new(None),
            changed: Notify::new(),
        });
        let started = crate::exec::start(&command, &guest.processes)
            .map_err(|error| crate::exec::refusal(&command, &error).1)?;
        jobs.insert(id, job.clone());
        tokio::task::spawn_local(async move {
            let hearing = async {
                while let Ok(Some(frame)) = frame::receive_frame(&mut output).await {
                    job.hear(frame);
                }
            };
            let _ = tokio::join!(guest.programs.attend(id, started, theirs, &guest.processes), hearing);
        });
        Ok(id)
    }

    pub(crate) fn list(&self) -> Vec<process::Job> {
        let describe = |(id, job): (&Id, &Rc<Job>)| process::Job {
            id: *id,
            title: job.title.clone(),
            printed: job.length.get(),
            exit: job.exit.get(),
        };
        self.0.borrow().iter().map(describe).collect()
    }

    pub(crate) fn resize(&self, id: Id, size: TerminalSize) {
        if let Some(job) = self.0.borrow().get(&id) {
            job.terminal.borrow_mut().set_size(side(size.rows), side(size.columns));
        }
    }

    pub(crate) async fn watch(&self, id: Id, from: Option<u64>, stream: Stream) -> io::Result<()> {
        let job = self.0.borrow().get(&id).cloned().ok_or(io::ErrorKind::NotFound)?;
        let (mut from_host, mut to_host) = tokio::io::split(stream);
        // A job that has ended takes no keys, but may have more to show.
        let press = async |keys: &[u8]| job.input.lock().await.write_all(keys).await.or(Ok(()));
        tokio::select! {
            shown = job.show(from, &mut to_host) => shown,
            () = feed(&mut from_host, press) => Ok(()),
        }
    }
}

impl Job {
    fn hear(&self, frame: Frame<Exit>) {
        match frame {
            Frame::Message(exit) => self.exit.set(Some(exit)),
            Frame::Data(_, bytes) => {
                self.terminal.borrow_mut().process(&bytes);
                self.length.update(|length| length + bytes.len() as u64);
                let mut recent = self.recent.borrow_mut();
                recent.extend(bytes);
                let surplus = recent.len().saturating_sub(RECENT_BYTES);
                recent.drain(..surplus);
            }
        }
        self.changed.notify_waiters();
    }

    /// The program never waits for a viewer, who may therefore miss something.
    async fn show(&self, from: Option<u64>, host: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let mut next = from;
        loop {
            let (changed, end) = (self.changed.notified(), self.length.get());
            let start = end - self.recent.borrow().len() as u64;
            let (bytes, after) = match (next, self.exit.get()) {
                (Some(next), Some(exit)) if next >= end => return frame::send(host, &exit).await,
                (Some(next), None) if next >= end => {
                    changed.await;
                    continue;
                }
                (Some(next), _) if next >= start => {
                    let after = end.min(next + CHUNK_BYTES as u64);
                    (
                        self.recent
                            .borrow()
                            .range((next - start) as usize..(after - start) as usize)
                            .copied()
                            .collect(),
                        after,
                    )
                }
                _ if from.is_some() => (GAP.to_vec(), start),
                _ => (self.screen(), end),
            };
            next = Some(after);
            for chunk in bytes.chunks(CHUNK_BYTES) {
                frame::send_data(host, Channel::Output, chunk).await?;
            }
        }
    }

    fn screen(&self) -> Vec<u8> {
        let terminal = self.terminal.borrow();
        let screen = terminal.screen();
        [if screen.alternate_screen() { ALTERNATE_SCREEN } else { b"" }, screen.state_formatted().as_bytes()]
            .concat()
    }
}

fn bounded(TerminalSize { rows, columns }: TerminalSize) -> TerminalSize {
    TerminalSize { rows: side(rows).get(), columns: side(columns).get() }
}

fn side(cells: u16) -> NonZeroU16 {
    NonZeroU16::MIN.saturating_add(cells.clamp(2, LARGEST_SIDE) - 1)
}
