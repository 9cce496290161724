//! What `exec` does for a command that is a vendor's agent, or starts one.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};
use broker::{Gate, Setback};
use diagnostic::{Report, problem};
use sandbox::Sandbox;
use wire::process::Command;

use crate::cli::VendorFlags;
use crate::ending::{bad_usage, unmarked};
use crate::home::Home;
use crate::named::Named;
use crate::screen::Page;
use crate::session::{Extensions, Session, Setting};
use crate::vendor::{Hired, Lodging, Vendor};

/// `granted` are the variables of the sandbox's secrets. An agent that finds its key there is left as it is.
pub fn hire(
    home: &Home,
    words: &mut [OsString],
    flags: &VendorFlags,
    granted: &[String],
) -> Result<Vec<Hired>> {
    let hire = |vendor: Vendor| {
        let hired = vendor.hire(home, &home.config()?, flags.model.as_deref())?;
        flags.max_steps.iter().for_each(|most| hired.endpoint.limit_steps(most.get()));
        anyhow::Ok(hired)
    };
    let mut all =
        flags.names.iter().map(|name| hire(Vendor::open(home, name)?)).collect::<Result<Vec<_>>>()?;
    let is_left_alone = |vendor: &Vendor| granted.iter().any(|variable| vendor.sets(variable));
    if let Some(vendor) = named_by(home, words)?.filter(|vendor| !is_left_alone(vendor)) {
        all.retain(|hired| hired.vendor.name != vendor.name);
        match hire(vendor) {
            Ok(hired) => {
                let program = std::mem::replace(&mut words[0], hired.vendor.name.clone().into());
                all.push(Hired { program: program.to_string_lossy().into_owned(), ..hired });
            }
            Err(error) if flags.model.is_some() => return Err(error),
            // It may be run only for its version, or its help.
            Err(error) => {
                let report = Report::of(&unmarked(error));
                Page::progress()
                    .warning(&format!("{}\n{}", report.summary(), report.hint.clone().unwrap_or_default()))
                    .show()?
            }
        }
    }
    let needless = problem(
        "--model and --max-steps are for a vendor's agent",
        "name the one that is started, with --with",
    );
    ensure!(!all.is_empty() || flags.model.is_none() && flags.max_steps.is_none(), bad_usage(needless));
    Ok(all)
}

pub async fn lodge(
    all: &[Hired],
    command: &mut Command,
    sandbox: &Sandbox,
    gate: &Gate,
    setting: &Setting,
    extensions: &Extensions,
) -> Result<Lodging> {
    let mut lodging = Lodging::default();
    for hired in all {
        lodging.take_in(hired, sandbox, gate, setting, extensions).await?;
    }
    lodging.furnish(command);
    Ok(lodging)
}

/// Its door must outlast us, so only the sandbox's supervisor can keep it.
pub fn check_detached(named: &Named<'_>, command: &Command) -> Result<()> {
    match named_by(named.home, &command.arguments)? {
        Some(Vendor { name, .. }) if !named.record()?.launch.vendors.contains(&name) => Err(problem(
            format!("{name} would have no model once it is detached"),
            format!("`steading up {} --with {name}` gives it one", named.name),
        )),
        _ => Ok(()),
    }
}

/// The agent itself shows only that a request was refused.
pub fn warn_of_cap(gate: &Gate, session: &Session<'_>) -> Result<()> {
    match gate.setbacks().borrow().clone() {
        Some(Setback::OverBudget(reason)) => session.warn(format!("the model was not asked: {reason}")),
        _ => Ok(()),
    }
}

fn named_by(home: &Home, words: &[OsString]) -> Result<Option<Vendor>> {
    let name = words.first().and_then(|program| Path::new(program).file_name()?.to_str());
    name.map_or(Ok(None), |name| Vendor::find(home, name))
}
