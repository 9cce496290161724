//! Keeps one agent alive: its settings, its clock, its channels and its worker.

use std::cell::Cell;
use std::convert::Infallible;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use diagnostic::problem;
use jiff::Timestamp;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use wire::frame;

use super::channel::{self, Channel};
use super::courier::Courier;
use super::mail::{News, Order, Post};
use super::reception::Reception;
use super::settings::{self, Settings};
use super::{Agent, routines};
use crate::background;

pub const TICK: Duration = Duration::from_millis(500);
const WORKER_GRACE: Duration = Duration::from_secs(15);
const SETTINGS: &str = "settings";
const WORKER: &str = "worker";

pub struct Keeper {
    pub reception: Rc<Reception>,
    orders: mpsc::UnboundedReceiver<Order>,
    _lock: File,
}

/// Pauses that double, and start short again once things have gone well for a while.
#[derive(Default)]
pub struct Backoff(Option<(Duration, Instant)>);

impl Backoff {
    const FIRST: Duration = Duration::from_millis(500);
    const LAST: Duration = Duration::from_mins(5);

    pub fn next(&mut self) -> Duration {
        let recent = self.0.filter(|(pause, since)| since.elapsed() < *pause + Self::LAST);
        self.0
            .insert((recent.map_or(Self::FIRST, |(pause, _)| (2 * pause).min(Self::LAST)), Instant::now()))
            .0
    }
}

impl Keeper {
    pub fn open(agent: Agent) -> Result<Self> {
        fs_err::create_dir_all(agent.state())?;
        let lock = fs_err::File::open(agent.state())?.into_file();
        lock.try_lock().map_err(|_| problem("another steading has it", "end `steading chat --agent`"))?;
        let adopted = settings::adopt(agent);
        let (settings, adopted) = match Settings::in_force(agent) {
            Ok(settings) => (settings, adopted),
            Err(error) => return Err(adopted.err().unwrap_or(error)),
        };
        let ((sender, orders), (troubles, remarks)) = (mpsc::unbounded_channel(), Default::default());
        let (settings, courier) = (Rc::new(settings).into(), Courier::new(agent)?);
        let reception = Rc::new(Reception { agent, settings, courier, orders: sender, troubles, remarks });
        adopted.err().map_or(Ok(()), |error| report_broken(&reception, &error))?;
        Ok(Self { reception, orders, _lock: lock })
    }

    /// Until `closing` is dropped. Without `serves`, it has only the terminal and no clock.
    pub async fn run(mut self, serves: bool, closing: watch::Receiver<()>) {
        let (reception, is_due) = (&*self.reception, Cell::new(true));
        let outside = async {
            if !serves {
                return std::future::pending().await;
            }
            tokio::join!(connect(reception, "telegram"), connect(reception, "discord")).0
        };
        let terminal = async {
            loop {
                let Err(error) = reception.courier.terminal.listen(reception).await;
                reception.is_cut_off("terminal", &error);
                sleep(TICK).await;
            }
        };
        reception.courier.deliver();
        tokio::select! {
            () = employ(reception, &mut self.orders, &is_due, closing) => {}
            never = keep_time(reception, serves, &is_due) => match never {},
            never = outside => match never {},
            () = terminal => {}
        }
        reception.courier.dismiss();
        background::stop_listening(&reception.agent.state());
    }
}

fn report_broken(reception: &Reception, error: &anyhow::Error) -> Result<()> {
    if reception.is_cut_off(SETTINGS, error) {
        let text = format!(
            "My settings are broken, so the earlier ones stay in force.\n{}",
            crate::screen::text::fenced(&reception.troubles.borrow()[SETTINGS])
        );
        reception
            .agent
            .mailbox()
            .put_post(&reception.settings.borrow().owner_s_chats()[0], &Post::of(text))?;
        reception.courier.deliver();
    }
    Ok(())
}

async fn keep_time(reception: &Reception, serves: bool, is_due: &Cell<bool>) -> Infallible {
    let (agent, mut next) = (reception.agent, None);
    // An edit counts once it has stood for a tick, since a file can be half written.
    let (mut adopted, mut seen) = (None, settings::stamps(agent));
    loop {
        let (stamps, now) = (settings::stamps(agent), Timestamp::now());
        let mut tick = || {
            if std::mem::replace(&mut seen, stamps) == stamps && adopted.replace(stamps) != Some(stamps) {
                match settings::adopt(agent) {
                    Ok(has_changed) => {
                        reception.troubles.borrow_mut().remove(SETTINGS);
                        if has_changed {
                            reception.settings.replace(Settings::in_force(agent)?.into());
                            agent.log("its new settings are in force");
                            is_due.set(true);
                        }
                    }
                    Err(error) => report_broken(reception, &error)?,
                }
            }
            if serves && (is_due.take() || next.is_some_and(|next| next <= now)) {
                next = routines::fire(agent, &reception.settings.borrow(), now)?;
                reception.orders.send(Order::Look)?;
            }
            anyhow::Ok(())
        };
        match tick() {
            Ok(()) => drop(reception.troubles.borrow_mut().remove("routines")),
            Err(error) => {
                reception.is_cut_off("routines", &error);
                is_due.set(true);
            }
        }
        sleep(TICK).await;
    }
}

/// Listens to a service whenever the settings name it.
async fn connect(reception: &Reception, name: &'static str) -> Infallible {
    let service = || reception.settings.borrow().service(name).cloned();
    let access = || service().map(|service| (service.token, service.api_url));
    loop {
        let (first, mut backoff) = (access(), Backoff::default());
        let listening = async {
            while let Some(service) = service() {
                reception.troubles.borrow_mut().entry(name.into()).or_insert("not connected yet".into());
                let trying = async {
                    let channel = channel::open(reception.agent, name, &service)?;
                    reception.courier.channels.borrow_mut().insert(name, channel.clone());
                    channel.listen(reception).await
                };
                let Err(error) = trying.await;
                reception.is_cut_off(name, &error);
                sleep(backoff.next()).await;
            }
            std::future::pending().await
        };
        let changed = async {
            while access() == first {
                sleep(TICK).await;
            }
        };
        tokio::select! { () = listening => {}, () = changed => {} }
        reception.courier.channels.borrow_mut().remove(name);
        reception.troubles.borrow_mut().remove(name);
    }
}

/// Has a worker for as long as letters wait.
async fn employ(
    reception: &Reception,
    orders: &mut mpsc::UnboundedReceiver<Order>,
    is_due: &Cell<bool>,
    mut closing: watch::Receiver<()>,
) {
    let mut backoff = Backoff::default();
    while closing.has_changed().is_ok() {
        if reception.agent.mailbox().waiting().unwrap_or_default().is_empty() {
            tokio::select! { _ = orders.recv() => {}, _ = closing.changed() => {} }
            continue;
        }
        let worked = work(reception, orders, is_due, &mut closing).await;
        reception.courier.show_nothing();
        reception.courier.deliver();
        is_due.set(true);
        if let Err(error) = worked {
            reception.is_cut_off(WORKER, &error);
            tokio::select! { () = sleep(backoff.next()) => {}, _ = closing.changed() => {} }
        }
    }
}

async fn work(
    reception: &Reception,
    orders: &mut mpsc::UnboundedReceiver<Order>,
    is_due: &Cell<bool>,
    closing: &mut watch::Receiver<()>,
) -> Result<()> {
    let (agent, (ours, theirs)) = (reception.agent, std::os::unix::net::UnixStream::pair()?);
    let mut command =
        tokio::process::Command::from(background::command(agent.home, &["serve", "--worker", agent.name])?);
    command
        .current_dir("/")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let mut worker = command.spawn().context("could not start its worker")?;
    drop(command);
    ours.set_nonblocking(true)?;
    let (mut input, mut output) = tokio::net::UnixStream::from_std(ours)?.into_split();
    let mut said = BufReader::new(worker.stderr.take().context("it has no output")?).split(b'\n');
    tokio::task::spawn_local(async move {
        while let Ok(Some(line)) = said.next_segment().await {
            agent.log(&String::from_utf8_lossy(&line));
        }
    });
    let hearing = async {
        while let Ok(news) = frame::receive(&mut input).await {
            if matches!(news, News::Posted | News::Doing(_, None)) {
                reception.troubles.borrow_mut().remove(WORKER);
            }
            match news {
                News::Posted => reception.courier.deliver(),
                News::Rescheduled => is_due.set(true),
                News::Doing(chat, doing) => reception.courier.show_doing(chat, doing),
            }
        }
    };
    let ordering = async {
        while let Some(order) = orders.recv().await {
            let _ = frame::send(&mut output, &order).await;
        }
    };
    tokio::select! { () = hearing => {}, () = ordering => {}, _ = closing.changed() => {} }
    // That tells it to end.
    drop((input, output));
    let status =
        tokio::time::timeout(WORKER_GRACE, worker.wait()).await.context("its worker would not end")??;
    if status.success() { Ok(()) } else { Err(anyhow!("it ended with {status}")) }
}
