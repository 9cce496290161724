//! The named sandboxes, as their supervisors say they are.

use anyhow::Result;
use futures_util::future::join_all;
use sandbox::Backend;
use serde::Serialize;
use store::Store;
use wire::process::Census;

use crate::home::Home;
use crate::named::{Named, Port, State};
use crate::screen::text::dollars;
use crate::screen::{Page, table};

const HEADINGS: [&str; 7] = ["SANDBOX", "STATE", "ON", "LIMITS", "PORTS", "COST", "RUNNING"];
/// A supervisor that does not answer by then is listed without its details.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);

#[derive(Serialize)]
pub struct Listing {
    name: String,
    id: String,
    pub state: State,
    project: String,
    #[serde(rename = "sandbox")]
    backend: Option<Backend>,
    image: Option<String>,
    /// Only a VM has a number of its own.
    cpus: Option<u32>,
    memory_bytes: Option<u64>,
    disk_bytes: Option<u64>,
    ports: Vec<Port>,
    cost: Option<f64>,
    #[serde(flatten)]
    census: Census,
}

/// Returns whether there are any.
pub(super) async fn list(home: &Home, store: &Store, json: bool) -> Result<bool> {
    let listings = all(home, store).await?;
    if json {
        listings.iter().try_for_each(|listing| Page::result().json(listing)?.show())?;
    } else if !listings.is_empty() {
        table::show(HEADINGS, listings.iter().map(row))?;
    }
    Ok(!listings.is_empty())
}

pub async fn all(home: &Home, store: &Store) -> Result<Vec<Listing>> {
    join_all(Named::all(home).iter().map(|named| describe(named, store))).await.into_iter().collect()
}

async fn describe(named: &Named<'_>, store: &Store) -> Result<Listing> {
    let (state, launch) = (named.state_in(store)?, named.record().ok().map(|record| record.launch));
    let status = tokio::time::timeout(PATIENCE, named.status()).await.ok().and_then(Result::ok);
    let machine = launch.as_ref().filter(|launch| launch.backend.is_vm()).map(|launch| launch.resources);
    Ok(Listing {
        name: named.name.clone(),
        id: named.id.clone(),
        state: if status.as_ref().is_some_and(|status| status.is_parked) { State::Parked } else { state },
        project: named.session(store)?.project,
        backend: launch.as_ref().map(|launch| launch.backend),
        cpus: machine.map(|resources| resources.cpus()),
        memory_bytes: launch.as_ref().map(|launch| launch.resources.confinement(launch.backend).memory_bytes),
        disk_bytes: machine.map(|resources| resources.disk_bytes(&named.home.data)),
        image: launch.and_then(|launch| launch.image).map(|(name, _)| name),
        ports: status.as_ref().map(|status| status.ports.clone()).unwrap_or_default(),
        cost: store.cost_within(&named.id)?,
        census: status.map(|status| status.census).unwrap_or_default(),
    })
}

fn row(listing: &Listing) -> [String; 7] {
    let joined = |items: Vec<String>, gap| if items.is_empty() { "-".to_owned() } else { items.join(gap) };
    let size = |bytes: u64| {
        if bytes >> 30 > 0 {
            format!("{:.0}G", bytes as f64 / f64::from(1 << 30))
        } else {
            format!("{}M", bytes >> 20)
        }
    };
    let limits = [
        listing.cpus.map(|cpus| format!("{cpus} cpu")),
        listing.memory_bytes.map(size),
        listing.disk_bytes.map(|bytes| size(bytes) + " disk"),
    ];
    let jobs = listing
        .census
        .jobs
        .iter()
        .filter(|job| job.exit.is_none())
        .map(|job| format!("[{}] {}", job.id.0, job.title));
    let jobs: Vec<_> = jobs.collect();
    [
        listing.name.clone(),
        format!("{:?}", listing.state).to_lowercase(),
        joined(
            listing
                .backend
                .map(|backend| backend.name().to_owned())
                .into_iter()
                .chain(listing.image.clone())
                .collect(),
            " ",
        ),
        joined(limits.into_iter().flatten().collect(), ", "),
        joined(listing.ports.iter().map(Port::to_string).collect(), ","),
        listing.cost.map_or("-".to_owned(), dollars),
        joined(if jobs.is_empty() { listing.census.programs.clone() } else { jobs }, ", "),
    ]
}
