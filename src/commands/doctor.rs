//! `steading doctor`: each check does the real thing.

mod machines;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use diagnostic::{Advise, Report, problem};
use sandbox::{Access, Backend, Mount, NoOverlays, Spec};
use serde_json::json;
use store::{Filter, Work};
use wire::process::Exit;
use workspace::{Storage, remove_tree};

use self::machines::Machines;
use crate::cli::Doctor;
use crate::config::Config;
use crate::ending::status;
use crate::home::Home;
use crate::named::{self, Named, State};
use crate::provisions::{Equipment, Provisions};
use crate::resources::Resources;
use crate::screen::text::counted;
use crate::screen::{self, GREEN, PLAIN, Page, RED, YELLOW};
use crate::session::{Berth, Session, is_running};

const COMPLAINT_BYTES: usize = 4096;

/// Prints what is wrong, if anything is. It uses nothing but the shell.
const PROBE: &str = r#"
    while read -r name value; do
        case "$name$value" in Seccomp:[01] | NoNewPrivs:0 | CapEff:*[1-9a-f]*) echo "$name $value" ;; esac
    done < /proc/self/status
    echo written > /probe/file || echo "it cannot write"
"#;

struct Checks {
    json: bool,
    has_failed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Need {
    Required,
    Optional,
}

pub async fn run(home: &Home, flags: Doctor, json: bool) -> Result<u8> {
    let profile = sandbox::apparmor_profile(&std::env::current_exe()?);
    if flags.apparmor_profile {
        return screen::write_result(profile.as_bytes()).map(|()| status::DONE);
    }
    let mut checks = Checks { json, has_failed: false };
    let file = home.config_file();
    let (config, found) = match Config::load(&file) {
        Ok(config) if file.exists() => (config, Ok(file.display().to_string())),
        Ok(config) => (config, Ok(format!("the defaults; there is no {}", file.display()))),
        Err(error) => (Config::default(), Err(error)),
    };
    checks.report("config", Need::Required, found)?;
    checks.report("git", Need::Required, version("git"))?;

    let mut started = probe(home, &config, true).await;
    let mut overlays =
        started.is_ok().then(|| Ok("large ignored folders and caches are copy-on-write".to_owned()));
    if started.as_ref().is_err_and(|error| error.is::<NoOverlays>()) {
        let error = std::mem::replace(&mut started, probe(home, &config, false).await).err();
        let cause = error.map(|error| Report::of(&error).causes.join(": ")).unwrap_or_default();
        overlays =
            Some(Err(problem(format!("{cause}, so large ignored folders are copied"), overlay_remedy(home))));
    }
    let needs_profile = sandbox::apparmor_restricts()
        && (started.is_err() || overlays.as_ref().is_some_and(Result::is_err))
        || started
            .as_ref()
            .is_err_and(|error| Report::of(error).hint.is_some_and(|hint| hint.contains("AppArmor")));
    let is_in_cluster = flags.backend.unwrap_or(config.sandbox.backend) == Backend::Kubernetes;
    let can_confine =
        checks.report("sandbox", if is_in_cluster { Need::Optional } else { Need::Required }, started)?;
    if is_in_cluster {
        checks.report("pod", Need::Required, probe_pod(home, &config).await)?;
    }
    overlays.map_or(Ok(true), |overlays| checks.report("overlays", Need::Optional, overlays))?;
    let model = config
        .model(None, &home.settings)
        .map(|model| format!("{} (set up; no request was made)", model.name()));
    checks.report("model", if config.model.is_some() { Need::Required } else { Need::Optional }, model)?;
    checks.report("sessions", Need::Optional, sessions(home, flags.fix).await)?;

    if !Named::all(home).is_empty() {
        checks.report("named", Need::Optional, sandboxes(home, flags.fix).await)?;
    }

    // A VMM is confined by bubblewrap too.
    if can_confine && flags.backend.is_none_or(Backend::is_vm) && !is_in_cluster {
        let (provisions, chosen) =
            (Provisions { home, config: &config }, flags.backend.unwrap_or(config.sandbox.backend));
        Machines { provisions, chosen, is_only: flags.backend.is_some(), fix: flags.fix }
            .check(&mut checks)
            .await?;
    }

    if flags.fix && needs_profile {
        let commands = "steading doctor --apparmor-profile | sudo tee /etc/apparmor.d/steading\n\
                        sudo apparmor_parser --replace /etc/apparmor.d/steading";
        let advice =
            format!("\nAppArmor needs this profile:\n\n{profile}\nOnly root can install it:\n\n{commands}");
        Page::progress().line(PLAIN, &advice).show()?;
    }
    Ok(if checks.has_failed { status::FAILED } else { status::DONE })
}

impl Checks {
    /// Returns whether the check passed.
    fn report(&mut self, name: &str, need: Need, result: Result<String>) -> Result<bool> {
        let (style, verdict) = match (&result, need) {
            (Ok(_), _) => (GREEN, "ok"),
            (Err(_), Need::Optional) => (YELLOW, "warn"),
            (Err(_), Need::Required) => (RED, "fail"),
        };
        self.has_failed |= verdict == "fail";
        let (mut page, label) = (Page::result(), format!("{verdict:<4} {name:<8}"));
        match (result, self.json) {
            (Ok(detail), true) => page.json(&json!({ "check": name, "status": verdict, "detail": detail }))?,
            (Ok(detail), false) => page.labelled(style, &label, &detail),
            (Err(error), true) => {
                let report = Report::of(&error);
                page.json(&json!({ "check": name, "status": verdict, "detail": report.summary(), "hint": report.hint }))?
            }
            (Err(error), false) => screen::explain(page.labelled(style, &label, &Report::of(&error).what), &error),
        }
        .show().map(|()| verdict == "ok")
    }
}

fn version(program: &str) -> Result<String> {
    let output = std::process::Command::new(program).arg("--version").output();
    let output =
        output.with_context(|| format!("could not run {program}")).hint(sandbox::install_hint(program))?;
    Ok(String::from_utf8_lossy(output.stdout.trim_ascii()).into_owned())
}

fn overlay_remedy(home: &Home) -> String {
    if sandbox::apparmor_restricts() {
        return "AppArmor restricts user namespaces on this system; `steading doctor --fix` shows the profile to install".into();
    }
    format!(
        "overlays need Linux 5.11, and {} on a local file system such as ext4; STEADING_HOME moves it",
        home.data.display()
    )
}

async fn probe(home: &Home, config: &Config, overlays: bool) -> Result<String> {
    let (began, source) = (Instant::now(), tempfile::tempdir_in(&home.data)?);
    let equipment =
        Provisions { home, config }.equip(Backend::Bwrap, None, Resources::of(&config.sandbox)).await?;
    let access = if overlays { Access::CopyOnWrite } else { Access::Writable };
    let adjust = |spec: &mut Spec| {
        (spec.mounts, spec.overlays) = (vec![Mount::new(source.path(), "/probe", access)], overlays)
    };
    trial(home, equipment, PROBE, adjust).await?;
    ensure!(
        source.path().join("file").exists() != overlays,
        "a write in the sandbox went to the wrong place"
    );
    Ok(format!("{} ran a confined command in {} ms", version("bwrap")?, began.elapsed().as_millis()))
}

async fn probe_pod(home: &Home, config: &Config) -> Result<String> {
    const ONLY_LOOPBACK: &str = r#"while read -r device _; do case $device in eth*) echo "it has $device" ;; esac; done < /proc/net/dev"#;
    let (began, image) =
        (Instant::now(), config.kubernetes.image.as_deref().or(config.sandbox.image.as_deref()));
    trial(
        home,
        Provisions { home, config }.equip_pod(image, Resources::of(&config.sandbox)),
        ONLY_LOOPBACK,
        |_| (),
    )
    .await?;
    Ok(format!("a pod ran a command with its network closed, in {:.1} s", began.elapsed().as_secs_f64()))
}

/// Starts a sandbox as a session would, and has it look at itself: `script` must print nothing.
async fn trial(
    home: &Home,
    equipment: Equipment,
    script: &str,
    adjust: impl FnOnce(&mut Spec),
) -> Result<()> {
    let folder = tempfile::Builder::new().prefix("doctor-").tempdir_in(home.session_folder(""))?.keep();
    let trying = async {
        let mut spec = home.bare_sandbox(equipment, &Storage::new(folder.clone()))?;
        adjust(&mut spec);
        let (sandbox, mut said) = (spec.launch()?.connect(&spec).await?, Vec::new());
        let hear = |_, bytes: &[u8]| {
            said.extend(bytes.iter().take(COMPLAINT_BYTES - said.len()));
            Ok(())
        };
        let running = sandbox.run(["/bin/sh", "-c", script].map(str::to_owned).into(), hear);
        let exit = tokio::time::timeout(wire::limits::ACK_TIMEOUT, running).await;
        sandbox.stop().await;
        let is_well = exit.context("the sandbox stopped answering")?? == Exit::Code(0) && said.is_empty();
        ensure!(is_well, "the sandbox is not as it should be: {}", String::from_utf8_lossy(&said));
        Ok(())
    };
    let tried = trying.await;
    remove_tree(&folder).and(tried)
}

async fn sessions(home: &Home, fix: bool) -> Result<String> {
    let store = home.store()?;
    let having = |work| store.sessions(&Filter { work: Some(work), ..Filter::default() });
    let mut crashed = having(Work::Unknown)?;
    crashed.retain(|session| !is_running(home, session));
    if !crashed.is_empty() && !fix {
        let what = format!("{} ended without saving changes", counted(crashed.len(), "session"));
        return Err(problem(
            what,
            "`steading doctor --fix` saves them, and frees the workspaces that have none",
        ));
    }
    Berth::clear_abandoned(home)?;
    for session in crashed {
        Session::claim(home, &store, &session.id)?.settle().await?;
    }
    Ok(format!("{} with unapplied changes, in {}", having(Work::Unapplied)?.len(), home.data.display()))
}

/// A sandbox that crashed keeps its files, so only what is of no use to anyone is cleared away.
async fn sandboxes(home: &Home, fix: bool) -> Result<String> {
    let (store, mut troubled) = (home.store()?, Vec::new());
    for Named { name, .. } in Named::all(home) {
        let _turn = fix.then(|| named::take_turn(home, &name)).transpose()?;
        let Some(named) = Named::find(home, &name) else { continue };
        match named.state_in(&store)? {
            State::Unfinished if fix => named.remove(&store).await?,
            State::Crashed if fix => named.note_stopped(&store).await?,
            State::Unfinished | State::Crashed => troubled.push(name),
            _ if fix => named.clear_draft(),
            _ => {}
        }
    }
    if !troubled.is_empty() {
        let what = format!("crashed, or not finished: {}", screen::text::some_of(&troubled));
        return Err(problem(
            what,
            "`steading up NAME` recovers one, and `steading doctor --fix` clears what is left",
        ));
    }
    Ok(format!("{} in order", Named::all(home).len()))
}
