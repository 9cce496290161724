//! `steading exec`, `ssh` and `attach`

mod vendors;

use std::ffi::OsString;
use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use diagnostic::problem;
use sandbox::Sandbox;
use wire::Open;
use wire::process::{Census, Command, Id, Terminal};

use crate::asking::Asker;
use crate::attendance::{ALSO_PASSED, Program, attend};
use crate::cli::{Attach, Exec, SandboxFlags, Ssh};
use crate::ending::{Ending, status};
use crate::home::Home;
use crate::named::calls::{Visit, Visiting};
use crate::named::{Named, ssh};
use crate::network::Wiring;
use crate::person::Person;
use crate::provisions::Provisions;
use crate::screen::{DIM, Live, PLAIN, Page};
use crate::session::{Berth, Blueprint, Extensions, Running, Session};
use crate::signals::{STOPPING, Signals};
use crate::terminal;

/// They describe this terminal, which is not the one that the sandbox was started from.
const TERMINAL_VARIABLES: [&str; 2] = ["TERM", "COLORTERM"];

pub async fn run(home: &Home, mut flags: Exec, json: bool) -> Result<u8> {
    if let Some(name) = flags.sandbox.within.clone() {
        return Box::pin(run_within(home, &name, flags, json)).await;
    }
    let config = home.config()?;
    let mut blueprint = Blueprint::new(home, &config, &flags.sandbox, false)?;
    blueprint.wiring.cap(flags.vendors.max_cost);
    let arguments: Vec<_> = flags.command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let hired = vendors::hire(home, &mut flags.command, &flags.vendors, &blueprint.wiring.variables())?;
    hired.iter().for_each(|hired| blueprint.wiring.deny(hired.denials()));
    let equipment = blueprint.equip(Provisions { home, config: &config }).await?;
    let mut signals = Signals::catch(&[STOPPING, ALSO_PASSED].concat())?;
    let berth = Berth::new(home)?;
    let (store, screen) = (blueprint.open_store(home, &equipment, &berth).await?, Live::new(json, true));
    let session = Session::create_at(berth, home, &store, &blueprint.project, &arguments.join(" "), screen)?;
    (blueprint.command, blueprint.is_in_a_hurry) = (Some(arguments), hired.is_empty());
    let started =
        Running::start(session, (blueprint, equipment), None, &mut signals, status::EXEC_FAILED).await?;
    let Some(mut running) = started else { return Ok(status::INTERRUPTED) };

    let work = async {
        tokio::select! {
            biased;
            () = signals.stopping() => return Ok(Ending::Interrupted),
            usable = running.usable() => usable?,
        }
        let mut command = sandbox::command_of(flags.command);
        let _lodging = if hired.is_empty() {
            None
        } else {
            let (setting, extensions) = (running.setting()?, running.extensions(&config).await?);
            Some(
                vendors::lodge(&hired, &mut command, &running.sandbox, &running.gate, &setting, extensions)
                    .await?,
            )
        };
        let (sharing, sandbox) = (running.asker.get_mut().sharing.clone(), &running.sandbox);
        let ending = tokio::select! {
            biased;
            failed = running.attend_questions(&Person::Watching) => failed.map(|never| match never {}),
            Err(error) = running.ready() => Err(error),
            ending = attend(sandbox, Program::New(command), &mut signals, &sharing, json) => ending,
        };
        sharing.raw.take();
        vendors::warn_of_cap(&running.gate, &running.session)?;
        match ending {
            Err(error) if error.is::<io::Error>() => Err(running.lost_guest(error).await),
            ending => ending,
        }
    };
    let ending = work.await.unwrap_or_else(|error| Ending::Failed(error, status::EXEC_FAILED));
    running.finish(ending, &mut signals, status::EXEC_FAILED).await
}

async fn run_within(home: &Home, name: &str, flags: Exec, json: bool) -> Result<u8> {
    let (named, visiting, mut command) = enter(home, name, &flags.sandbox, flags.command).await?;
    if flags.detach {
        vendors::check_detached(&named, &command)?;
        return detach(&named, &visiting, command, json).await;
    }
    let variables: Vec<_> =
        visiting.setting.secrets.iter().map(|(_, variable, _)| variable.clone()).collect();
    let hired = vendors::hire(home, &mut command.arguments, &flags.vendors, &variables)?;
    if hired.is_empty() {
        return attend_inside(&named, visiting, Program::New(command), json).await;
    }
    let (store, config) = (home.store()?, home.config()?);
    let mut wiring = Wiring::for_model(home, &config)?;
    wiring.cap(flags.vendors.max_cost);
    // The sandbox's session lasts for months, and the cap is this command's.
    wiring.budget = Some(format!("{} {}", named.id, command.id.0));
    let session = Session::beside(home, &store, &named.id)?;
    let (gate, _) = wiring.open(home, &session.summary)?;
    let (sandbox, setting) = (Sandbox::elsewhere(visiting.sandbox.link.clone()), &visiting.setting);
    let extensions = Extensions::new(&session, &config, setting, &gate, None)?;
    extensions.start(&sandbox, &session).await?;
    let _lodging = vendors::lodge(&hired, &mut command, &sandbox, &gate, setting, &extensions).await?;
    let status = attend_inside(&named, visiting, Program::New(command), json).await;
    let ending = Ending::Exited(*status.as_ref().unwrap_or(&status::EXEC_FAILED));
    extensions.end(Some(&sandbox), &session, &ending).await?;
    gate.finish_refreshing().await;
    vendors::warn_of_cap(&gate, &session).and(status)
}

pub async fn ssh(home: &Home, Ssh { name, command, proxy }: Ssh, json: bool) -> Result<u8> {
    if proxy {
        return Named::open(home, &name)?.serve_ssh().await.map(|()| status::DONE);
    }
    let line = (!command.is_empty()).then(|| command.join(" ".as_ref()));
    let words = if command.is_empty() { vec!["ssh".into()] } else { command };
    let (named, visiting, command) = enter(home, &name, &SandboxFlags::default(), words).await?;
    attend_inside(&named, visiting, Program::New(Command { arguments: ssh::shell(line), ..command }), json)
        .await
}

pub async fn attach(home: &Home, Attach { name, job }: Attach, json: bool) -> Result<u8> {
    let named = Named::open(home, &name)?;
    let visiting = named.visit(Visit { is_attended: terminal::has_person(), ..Visit::default() }).await?;
    let Census { mut jobs, .. } = visiting.sandbox.ask(&Open::Census).await?;
    jobs.retain(|known| job.is_none_or(|number| known.id == Id(number)));
    let none = || {
        let which = job.map_or("detached program".to_owned(), |number| format!("job {number}"));
        problem(
            format!("{name} has no {which}"),
            format!("`steading exec --in {name} --detach -- COMMAND` starts one"),
        )
    };
    let id = jobs.iter().max_by_key(|job| (job.exit.is_none(), job.id)).ok_or_else(none)?.id;
    attend_inside(&named, visiting, Program::Job(id), json).await
}

async fn enter<'a>(
    home: &'a Home,
    name: &str,
    flags: &SandboxFlags,
    arguments: Vec<OsString>,
) -> Result<(Named<'a>, Visiting, Command)> {
    let (named, allow) = (Named::open(home, name)?, flags.grants.allow.clone());
    crate::network::check_plain_rules(&allow)?;
    let command = Some(arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect());
    let visiting = named
        .visit(Visit { command, is_attended: terminal::has_person(), allow, takes_brief: false })
        .await?;
    visiting.setting.check(flags, name)?;
    let variables = TERMINAL_VARIABLES
        .iter()
        .flat_map(|&name| std::env::var(name).map(|value| (name.to_owned(), value)))
        .collect();
    let directory =
        std::env::current_dir().ok().filter(|here| here.starts_with(&visiting.setting.root)).map(Into::into);
    Ok((named, visiting, Command { variables, directory, ..sandbox::command_of(arguments) }))
}

async fn detach(named: &Named<'_>, visiting: &Visiting, mut command: Command, json: bool) -> Result<u8> {
    command.terminal = Some(Terminal { size: terminal::size(io::stderr()), takes_errors: true });
    let started: Result<Id, String> = visiting.sandbox.ask(&Open::Detach(command)).await?;
    let (Id(job), name, mut page) = (started.map_err(anyhow::Error::msg)?, &named.name, Page::result());
    if json {
        page.json(&serde_json::json!({ "name": name, "job": job }))?
    } else {
        page.line(PLAIN, &job.to_string())
    }
    .show()?;
    let advice = format!(
        "`steading attach {name} {job}` returns to it, and Ctrl-] leaves it. `steading log {name} --follow` shows its output."
    );
    Page::progress().line(DIM, &advice).show().map(|()| status::DONE)
}

async fn attend_inside(
    named: &Named<'_>,
    Visiting { sandbox, notices, .. }: Visiting,
    program: Program,
    json: bool,
) -> Result<u8> {
    let (mut signals, mut asker) =
        (Signals::catch(&[STOPPING, ALSO_PASSED].concat())?, Asker::of_supervisor(notices));
    let (sharing, is_job) = (asker.sharing.clone(), matches!(program, Program::Job(_)));
    let asking = async {
        // Most commands are done without the log ever being opened here.
        asker.until_needed().await;
        let store = named.home.store()?;
        asker.attend(&Session::beside(named.home, &store, &named.id)?, &Person::Watching).await
    };
    let ending = tokio::select! {
        biased;
        ending = attend(&sandbox, program, &mut signals, &sharing, json) => ending,
        failed = asking => failed.map(|never| match never {}),
    };
    if sharing.raw.take().is_some() && is_job && io::stderr().is_terminal() {
        Page::progress().leave_program(sharing.is_owned.get()).show()?;
    }
    match ending {
        Err(error) if error.is::<io::Error>() => {
            Err(error).context(format!("the sandbox {} has stopped", named.name))
        }
        ending => ending?.into_result(),
    }
}
