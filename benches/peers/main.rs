//! Times steading, with its sandbox on, beside other agents, against one instant scripted model.
//! `scripts/bench` installs the peers and runs this. An argument picks sections by name.

mod agents;
mod commands;
mod layout;
mod loops;
mod memory;
mod named;
mod pods;
mod proxy;
mod residents;
mod scene;
mod table;
mod vms;
mod web;

use anyhow::Result;

use crate::scene::Scene;

type Section = fn(&Scene) -> Result<()>;

const SECTIONS: &[(&str, Section)] = &[
    ("agents", agents::compare),
    ("subagents", agents::time_subagents),
    ("plugins", agents::compare_plugins),
    ("long", agents::compare_long),
    ("exec", commands::compare_exec),
    ("large", commands::large_repository),
    ("named", named::compare),
    ("vendors", loops::compare_vendors),
    ("loop", loops::compare_iterations),
    ("residents", residents::compare),
    ("web", web::measure),
    ("proxy", proxy::compare),
];

fn main() -> Result<()> {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let scene = Scene::new()?;
    if wanted == ["vms"] {
        return vms::compare(&scene);
    } else if wanted == ["pods"] {
        return pods::compare(&scene);
    } else if wanted == ["layout"] {
        return layout::record(&scene);
    }
    for (name, section) in SECTIONS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            section(&scene)?;
        }
    }
    Ok(())
}
