//! `steading watch`: permitted people give work on GitHub. The host alone has the token: it reads, pushes and
//! replies, and the agent only works on a copy of the repository.

mod checkout;
mod feeds;
mod github;
mod posts;
mod request;
mod settings;
mod status;
mod task;
mod trigger;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use diagnostic::{Report, problem};
use store::Store;
use tokio::sync::Notify;

use self::github::GitHub;
use self::request::Request;
pub use self::settings::Settings;
use crate::background;
use crate::cli::Watch;
use crate::ending::{Interrupted, bad_usage, status as exit, unmarked};
use crate::home::Home;
use crate::journal;
use crate::screen::text::clock;
use crate::screen::{DIM, PLAIN, Page};
use crate::signals::{STOPPING, Signals};

/// The bookmark that holds what has gone wrong in the latest poll.
const TROUBLE: &str = "trouble";

struct Watcher<'a> {
    home: &'a Home,
    store: &'a Store,
    settings: Settings,
    github: GitHub,
    queued: Notify,
}

pub fn folder(home: &Home) -> PathBuf {
    home.data.join("watch")
}

fn log(home: &Home) -> PathBuf {
    folder(home).join("log")
}

pub async fn run(home: &Home, flags: Watch, json: bool) -> Result<u8> {
    let (store, folder) = (home.store()?, folder(home));
    if flags.status {
        return status::show(&store, background::connect(&folder).await.is_some(), json);
    } else if flags.stop {
        let text = if background::stop(&folder).await? {
            "The watcher has stopped."
        } else {
            "No watcher is running."
        };
        return Page::progress().line(PLAIN, text).show().map(|()| exit::DONE);
    }
    fs_err::create_dir_all(&folder)?;
    if flags.detach {
        return detach(home, &flags);
    }
    let opening = async {
        flags.supervise.then(|| journal::send_errors_to(&log(home))).transpose()?;
        let lock = fs_err::File::open(&folder)?.into_file();
        let busy = problem("a watcher is running already", "`steading watch --stop` stops it");
        ensure!(flags.dry_run || lock.try_lock().is_ok(), busy);
        let watcher = Watcher::open(home, &store, &flags).await?;
        Ok((watcher, lock, (!flags.dry_run).then(|| background::listen(&folder)).transpose()?))
    };
    let mut opened = opening.await;
    if flags.supervise {
        opened = opened.map_err(unmarked);
        background::announce(opened.as_ref().map(drop))?;
    }
    let (watcher, _lock, _listener) = opened?;
    if flags.dry_run {
        let mut found = store.requests(true)?;
        for repository in &watcher.settings.repositories {
            found.extend(feeds::look(&watcher, repository).await?.requests);
        }
        return status::list(&found, json).map(|()| exit::DONE);
    }
    watcher.watch(&flags).await
}

fn detach(home: &Home, flags: &Watch) -> Result<u8> {
    let mut command = background::command(home, &["watch", "--supervise"])?;
    command.args(flags.skip_backlog.then_some("--skip-backlog")).arg("--").args(&flags.repositories);
    background::start::<()>(command.current_dir("/"), Some(b""))?;
    let text = format!(
        "Watching. `steading watch --status` shows its work, and {} has its output.",
        log(home).display()
    );
    Page::progress().line(PLAIN, &text).show().map(|()| exit::DONE)
}

fn tell(text: &str) {
    let _ = Page::progress().labelled(DIM, &clock(jiff::Timestamp::now()), text).show();
}

impl<'a> Watcher<'a> {
    async fn open(home: &'a Home, store: &'a Store, flags: &Watch) -> Result<Self> {
        let config = home.config()?;
        let settings = config.watch.clone().checked(&flags.repositories).map_err(bad_usage)?;
        let token = settings.token(home, &config).map_err(bad_usage)?;
        if !flags.dry_run {
            crate::loops::check_agent(home, settings.order(String::new(), true), &settings.flags(true))?;
        }
        let github = GitHub::new(&settings.api_url, token, &config.upstream(&home.settings))?;
        let watcher = Self { home, store, settings, github, queued: Notify::new() };
        for repository in &watcher.settings.repositories {
            let found = watcher.github.get::<github::Repository>(&format!("repos/{repository}")).await;
            let (_, now) = found.with_context(|| format!("cannot watch {repository}"))?;
            if flags.skip_backlog {
                feeds::skip_until(&watcher, repository, now)?;
            }
        }
        Ok(watcher)
    }

    async fn watch(&self, flags: &Watch) -> Result<u8> {
        let (mut signals, repositories) = (Signals::catch(STOPPING)?, self.settings.repositories.join(", "));
        tell(&format!("watching {repositories} for {}", self.settings.trigger));
        if flags.once {
            let is_read = tokio::select! {
                is_read = self.poll() => is_read?,
                () = signals.stopping() => return Err(Interrupted.into()),
            };
            return Ok(if self.work(&mut signals).await? && is_read { exit::DONE } else { exit::FAILED });
        }
        let polling = async {
            loop {
                self.poll().await?;
                tokio::time::sleep(self.period()).await;
                // On a full disk, it goes on with the file that it has.
                let _ = flags.supervise.then(|| journal::send_errors_to(&log(self.home)));
            }
        };
        let working = async {
            loop {
                self.work(&mut signals).await?;
                tokio::select! {
                    () = self.queued.notified() => {}
                    () = tokio::time::sleep(self.period()) => {}
                    () = signals.stopping() => return Err(Interrupted.into()),
                }
            }
        };
        tokio::select! { biased; failed = working => failed, failed = polling => failed }
    }

    fn period(&self) -> Duration {
        Duration::from_secs(self.settings.poll_seconds.get().into()).max(self.github.least_period())
    }

    /// Returns whether every repository could be read.
    async fn poll(&self) -> Result<bool> {
        let mut troubles = Vec::new();
        for repository in &self.settings.repositories {
            match feeds::look(self, repository).await {
                Ok(found) => {
                    found.keep(self.store)?;
                    for request in &found.requests {
                        tell(&format!("{}: {} asks it to {}", request.place(), request.author, request.mode));
                        // It only shows that the request was seen.
                        let _ = posts::react(&self.github, request).await;
                        self.queued.notify_one();
                    }
                }
                Err(error) => {
                    troubles.push(format!("could not read {repository}: {}", Report::of(&error).summary()))
                }
            }
        }
        if self.store.bookmark::<Vec<String>>(TROUBLE)?.unwrap_or_default() != troubles {
            troubles.iter().for_each(|trouble| tell(trouble));
            self.store.set_bookmark(TROUBLE, &troubles)?;
        }
        Ok(troubles.is_empty())
    }

    /// One request at a time. Returns whether all went well.
    async fn work(&self, signals: &mut Signals) -> Result<bool> {
        let (mut held_up, mut went_well) = (Vec::new(), true);
        for mut request in self.store.requests::<Request>(true)? {
            // One that is to be tried again still needs its repository's checkout.
            if self.settings.repositories.contains(&request.repository)
                && !held_up.contains(&request.repository)
            {
                went_well &= task::carry_out(self, &mut request, signals).await?;
                held_up.extend(request.outcome.is_none().then_some(request.repository));
            }
        }
        Ok(went_well)
    }
}
