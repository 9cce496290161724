//! `steading serve`

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use diagnostic::{Report, problem};
use store::Store;
use tokio::task::{LocalSet, spawn_local};
use wire::frame;

use super::keeper::TICK;
use super::{Agent, Health, Tenants, worker};
use crate::cli::Serve;
use crate::ending::{bad_usage, status, unmarked};
use crate::home::Home;
use crate::journal;
use crate::screen::{PLAIN, Page, table};
use crate::signals::{STOPPING, Signals};
use crate::{background, web};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);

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
        return show_health(&ask(home).await?.0, json);
    } else if flags.link {
        let link = frame::receive::<String>(&mut ask(home).await?.1).await;
        return show_link(&link.context("the service is too old to have a page")?, json)
            .map(|()| status::DONE);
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
        let (_, link) = background::start::<String>(
            background::command(home, &["serve", "--supervise"])?.current_dir("/"),
            Some(b""),
        )?;
        show_link(&link, json)?;
        format!(
            "Serving. `steading serve --status` shows how, and {} has its log.",
            folder.join("log").display()
        )
    } else {
        return LocalSet::new()
            .run_until(run(home, store, flags.supervise, json))
            .await
            .map(|()| status::DONE);
    };
    Page::progress().line(PLAIN, &said).show().map(|()| status::DONE)
}

async fn run(home: &'static Home, store: &'static Store, is_detached: bool, json: bool) -> Result<()> {
    let (folder, mut signals, tenants) = (folder(home), Signals::catch(STOPPING)?, Tenants::new(home, store));
    let lock = fs_err::File::open(&folder)?.into_file();
    let open = || {
        ensure!(
            lock.try_lock().is_ok(),
            problem(
                "the service is running already",
                "`steading serve --link` shows its page, and `--stop` stops it"
            )
        );
        journal::keep_in(folder.join("log"), !is_detached);
        let mut errors = tenants.take_in();
        if !errors.is_empty() && errors.len() == tenants.names().len() {
            return Err(bad_usage(errors.swap_remove(0)));
        }
        Ok((open_page(home, &folder, &tenants)?, background::listen(&folder)?))
    };
    let mut opened = open();
    if is_detached {
        opened = opened.map_err(unmarked);
        background::announce(opened.as_ref().map(|(page, _)| page.link()))?;
    }
    let (page, listener) = opened?;
    let link = page.link();
    // Others can read the system's journal.
    if !is_output_journalled() {
        let _ = show_link(&link, json);
    }
    spawn_local(page.serve());
    let names = tenants.names().join(", ");
    journal::write(&format!("ready: {}", if names.is_empty() { "no agents yet" } else { &names }));
    let mut ticks = tokio::time::interval(2 * TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            () = signals.stopping() => break,
            _ = ticks.tick() => drop(tenants.take_in()),
            Ok((mut caller, _)) = listener.accept() => {
                let (health, link) = (tenants.health(), link.clone());
                spawn_local(async move {
                    frame::send(&mut caller, &health).await?;
                    frame::send(&mut caller, &link).await
                });
            }
        }
    }
    tenants.close().await;
    background::stop_listening(&folder);
    journal::write("stopped");
    Ok(())
}

fn open_page(home: &'static Home, folder: &Path, tenants: &Tenants) -> Result<web::Server> {
    let settings = match home.config() {
        Ok(config) => config.web,
        Err(error) if tenants.names().is_empty() => return Err(error),
        // The agents go on with their earlier settings.
        Err(error) => {
            let reason = Report::of(&unmarked(error)).summary();
            journal::write(&format!("the web page has its default settings: {reason}"));
            web::Settings::default()
        }
    };
    let page = web::Server::open(home, &settings, &folder.join("token"), tenants.clone())?;
    let (wanted, address) = (settings.listen, page.address);
    let excuse = if [0, address.port()].contains(&wanted.port()) {
        "".into()
    } else {
        format!(", because {wanted} is taken")
    };
    journal::write(&format!("the web page listens on {address}{excuse}"));
    Ok(page)
}

fn is_output_journalled() -> bool {
    let stream = rustix::fs::fstat(std::io::stdout()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

fn show_link(link: &str, json: bool) -> Result<()> {
    let mut page = Page::result();
    if json { page.json(&serde_json::json!({ "url": link }))? } else { page.line(PLAIN, link) }.show()
}

/// The link to the page follows on the connection.
async fn ask(home: &Home) -> Result<(Vec<Health>, tokio::net::UnixStream)> {
    let absent = || problem("the service is not running", "`steading serve` starts it");
    let mut service = background::connect(&folder(home)).await.ok_or_else(absent)?;
    let health = tokio::time::timeout(HEALTH_TIMEOUT, frame::receive(&mut service)).await;
    Ok((health.context("the service does not answer")??, service))
}

fn show_health(all: &[Health], json: bool) -> Result<u8> {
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
        "[Unit]\nDescription=steading's resident agents and web page\n\n[Service]\nType=exec\nExecStart={program} serve\nEnvironment={passed}\n\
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
