//! `steading serve`

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use diagnostic::{Report, problem};
use serde::{Deserialize, Serialize};
use store::Store;
use tokio::sync::watch;
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use wire::frame;

use super::keeper::{Keeper, TICK};
use super::reception::Reception;
use super::{Agent, journal, worker};
use crate::background;
use crate::cli::Serve;
use crate::ending::{bad_usage, status, unmarked};
use crate::home::Home;
use crate::screen::{PLAIN, Page, table};
use crate::signals::{STOPPING, Signals};

/// For an agent that could not start.
const RETRY: Duration = Duration::from_secs(3);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Health {
    agent: String,
    channels: Vec<String>,
    waiting: u32,
    troubles: Vec<String>,
}

enum Tenant {
    /// It ends when the sender is dropped.
    Kept(Rc<Reception>, watch::Sender<()>, JoinHandle<()>),
    Failed(Agent, String, Instant),
}

fn folder(home: &Home) -> PathBuf {
    home.data.join("service")
}

pub async fn serve(flags: Serve, json: bool) -> Result<u8> {
    let (home, store) = super::open_for_good()?;
    let folder = folder(home);
    if let Some(name) = flags.worker {
        return LocalSet::new()
            .run_until(worker::run(Agent { home, store, name: name.leak() }))
            .await
            .map(|()| status::DONE);
    } else if flags.status {
        return show_health(home, json).await;
    }
    fs_err::create_dir_all(&folder)?;
    let said = if flags.install {
        install(home)?
    } else if flags.stop {
        if background::stop(&folder).await? {
            "The service has stopped."
        } else {
            "The service is not running."
        }
        .into()
    } else if flags.detach {
        background::start::<()>(
            background::command(home, &["serve", "--supervise"])?.current_dir("/"),
            Some(b""),
        )?;
        format!(
            "Serving. `steading serve --status` shows how, and {} has its log.",
            folder.join("log").display()
        )
    } else {
        return LocalSet::new().run_until(run(home, store, flags.supervise)).await.map(|()| status::DONE);
    };
    Page::progress().line(PLAIN, &said).show().map(|()| status::DONE)
}

async fn run(home: &'static Home, store: &'static Store, is_detached: bool) -> Result<()> {
    let (folder, mut signals, tenants) =
        (folder(home), Signals::catch(STOPPING)?, RefCell::new(BTreeMap::new()));
    let lock = fs_err::File::open(&folder)?.into_file();
    let open = || {
        ensure!(
            lock.try_lock().is_ok(),
            problem("the service is running already", "`steading serve --stop` stops it")
        );
        ensure!(
            !super::names(home).is_empty(),
            bad_usage(problem("there is no agent to serve", "`steading init` makes one"))
        );
        journal::keep_in(folder.join("log"), !is_detached);
        let mut errors = take_in(home, store, &mut tenants.borrow_mut());
        if errors.len() == tenants.borrow().len() {
            return Err(bad_usage(errors.swap_remove(0)));
        }
        background::listen(&folder)
    };
    let mut opened = open();
    if is_detached {
        opened = opened.map_err(unmarked);
        background::announce(opened.as_ref().map(drop))?;
    }
    let listener = opened?;
    journal::write(&format!("ready: {}", Vec::from_iter(tenants.borrow().keys().cloned()).join(", ")));
    let mut ticks = tokio::time::interval(2 * TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            () = signals.stopping() => break,
            _ = ticks.tick() => drop(take_in(home, store, &mut tenants.borrow_mut())),
            Ok((mut caller, _)) = listener.accept() => {
                let health: Vec<_> = tenants.borrow().values().map(Tenant::health).collect();
                spawn_local(async move { frame::send(&mut caller, &health).await });
            }
        }
    }
    let ending = |tenant| if let Tenant::Kept(_, _, task) = tenant { Some(task) } else { None };
    let tasks: Vec<_> = tenants.take().into_values().filter_map(ending).collect();
    futures_util::future::join_all(tasks).await;
    background::stop_listening(&folder);
    journal::write("stopped");
    Ok(())
}

/// Brings the agents into line with their folders. Returns why each that was tried could not start.
fn take_in(
    home: &'static Home,
    store: &'static Store,
    tenants: &mut BTreeMap<String, Tenant>,
) -> Vec<anyhow::Error> {
    let (names, mut errors) = (super::names(home), Vec::new());
    // An editor may move the file aside while it saves.
    tenants.retain(|name, _| home.settings.join("agents").join(name).exists());
    for name in names {
        let (agent, known) = match tenants.get(&name) {
            None => (Agent { home, store, name: name.clone().leak() }, None),
            Some(Tenant::Failed(agent, reason, tried)) if tried.elapsed() > RETRY => {
                (*agent, Some(reason.clone()))
            }
            _ => continue,
        };
        let tenant = match Keeper::open(agent) {
            Ok(keeper) => {
                let (closer, closing) = watch::channel(());
                Tenant::Kept(keeper.reception.clone(), closer, spawn_local(keeper.run(true, closing)))
            }
            Err(error) => {
                let reason = Report::of(&error).summary();
                if known.as_ref() != Some(&reason) {
                    agent.log(&format!("it cannot start: {reason}"));
                }
                errors.push(error);
                Tenant::Failed(agent, reason, Instant::now())
            }
        };
        tenants.insert(name, tenant);
    }
    errors
}

impl Tenant {
    fn health(&self) -> Health {
        let (agent, channels, troubles) = match self {
            Self::Kept(reception, closer, _) => {
                let troubles = reception.troubles.borrow();
                let troubles = troubles.iter().map(|(subject, text)| format!("{subject}: {text}"));
                let mut channels: Vec<_> =
                    reception.courier.channels.borrow().keys().map(|&name| name.to_owned()).collect();
                channels.sort();
                (
                    reception.agent,
                    channels,
                    troubles.chain(closer.is_closed().then(|| "it has ended".into())).collect(),
                )
            }
            Self::Failed(agent, reason, _) => (*agent, Vec::new(), vec![reason.clone()]),
        };
        let waiting = agent.mailbox().waiting().unwrap_or_default().iter().map(|(_, count)| count).sum();
        Health { agent: agent.name.into(), channels, waiting, troubles }
    }
}

async fn show_health(home: &Home, json: bool) -> Result<u8> {
    let absent = || problem("the service is not running", "`steading serve` starts it");
    let mut service = background::connect(&folder(home)).await.ok_or_else(absent)?;
    let all: Vec<Health> = tokio::time::timeout(HEALTH_TIMEOUT, frame::receive(&mut service))
        .await
        .context("the service does not answer")??;
    if json {
        all.iter().try_for_each(|health| Page::result().json(health)?.show())?;
    } else {
        let or = |text: String, usual: &str| if text.is_empty() { usual.into() } else { text };
        let row = |one: &Health| {
            [
                one.agent.clone(),
                or(one.channels.join(", "), "-"),
                one.waiting.to_string(),
                or(one.troubles.join("; "), "well"),
            ]
        };
        table::show(["AGENT", "CHANNELS", "WAITING", "STATE"], all.iter().map(row))?;
    }
    Ok(if all.iter().all(|health| health.troubles.is_empty()) { status::DONE } else { status::FAILED })
}

fn install(home: &Home) -> Result<String> {
    let config = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let (folder, secrets) = (
        config.unwrap_or(home.account.home.join(".config")).join("systemd/user"),
        home.settings.join("environment"),
    );
    let plain = |text: &str| text.replace('%', "%%");
    let quoted = |text: &str| serde_json::Value::from(plain(text)).to_string();
    let passed =
        ["PATH", "STEADING_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"].into_iter().filter_map(|name| {
            let value = std::env::var(name).ok().filter(|value| !value.is_empty())?;
            Some(quoted(&format!(
                "{name}={}",
                if name == "STEADING_HOME" { home.data.display().to_string() } else { value }
            )))
        });
    let (program, passed) =
        (quoted(&std::env::current_exe()?.to_string_lossy()), passed.collect::<Vec<_>>().join(" "));
    // Workers are told to end by the service itself, so that they save their turns first.
    let unit = format!(
        "[Unit]\nDescription=steading's resident agents\n\n[Service]\nType=exec\nExecStart={program} serve\nEnvironment={passed}\n\
         EnvironmentFile=-{}\nRestart=on-failure\nRestartSec=5\nKillMode=mixed\nOOMPolicy=continue\n\n[Install]\nWantedBy=default.target\n",
        plain(&secrets.to_string_lossy())
    );
    fs_err::create_dir_all(&folder)?;
    fs_err::write(folder.join("steading.service"), unit)?;
    Ok(format!(
        "Wrote {}/steading.service. It takes keys and tokens from {}, as NAME=VALUE lines. Then:\n  \
         systemctl --user enable --now steading\n  loginctl enable-linger    # so that it runs while you are logged out",
        folder.display(),
        secrets.display()
    ))
}
