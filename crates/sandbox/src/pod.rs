//! The Kubernetes back end. A sandbox is a pod, and its link an exec stream, so no secret enters the cluster.

mod cluster;
mod delivery;
mod exec;
mod manifests;
mod settings;
mod status;
mod tenant;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use diagnostic::{Advise, problem};
use serde::{Deserialize, Serialize};
use tokio::io::DuplexStream;
use wire::link::{Incoming, Link};

use self::cluster::{CLAIM, Cluster, JOB, POD, POLICY, has_code};
pub use self::settings::Settings;
use self::status::Status;
use self::tenant::Address;
pub(crate) use self::tenant::Tenant;
use crate::Spec;
use crate::libraries::Kit;

pub const DEFAULT_IMAGE: &str = "buildpack-deps:stable";
/// A large image may have to be pulled.
const START_TIMEOUT: Duration = Duration::from_mins(10);
const FIRST_POLL: Duration = Duration::from_millis(40);
const LONGEST_POLL: Duration = Duration::from_secs(2);
const RBAC_HINT: &str = "deploy/rbac.yaml has all that steading must be allowed; see docs/scaling.md";

/// What a pod needs beyond a [`Spec`].
#[derive(Debug, Clone)]
pub struct Pod {
    pub settings: Settings,
    pub image: String,
    pub cpus: Option<u32>,
    pub disk_bytes: u64,
    /// The file that says where in a cluster the sandbox's files are.
    pub record: PathBuf,
    /// The sandbox is the pod that an earlier host has left. Where that is gone, its start fails with [`Gone`].
    pub is_taken_over: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Gone(String);

/// It is stored, so this shape may only grow.
#[derive(Serialize, Deserialize)]
struct Record {
    context: Option<String>,
    cluster: String,
    namespace: String,
    pod: String,
    made: SystemTime,
    claim: Option<String>,
}

pub(crate) async fn start(spec: &Spec) -> Result<(Tenant, (Link, Incoming))> {
    let (pod, kit) = (spec.pod.as_ref().context("a pod needs its settings")?, Kit::new(&spec.guest));
    let door = [&kit.command[..], &[wire::pod::DOOR_COMMAND.into()]].concat();
    let earlier = Record::read(&pod.record)?;
    if pod.is_taken_over {
        let record = earlier.ok_or(Gone("it never had one".into()))?;
        let address = record.address(&pod.settings).await?;
        if let Status::Ended(end) = address.status().await? {
            let _ = address.remove(false).await;
            return Err(Gone(end.reason).into());
        }
        let mut tenant = Tenant::new(address, record.made.elapsed().unwrap_or_default(), false);
        return tenant.link(door, None).await.map(|link| (tenant, link));
    }
    let (address, claim) = settle(spec, pod, earlier).await?;
    let (mut tenant, files) = (Tenant::new(address.clone(), Duration::ZERO, spec.is_lasting), kit.files);
    let packing = tokio::task::spawn_blocking(move || delivery::pack(&files));
    let starting = async {
        create(&address, spec, pod, claim.as_deref(), &kit.command).await?;
        let archive = packing.await??;
        let deliver = async || delivery::attempt(&address, &archive, &door).await;
        let stream = until_started(&address, pod, claim.as_deref(), deliver).await?;
        tenant.link(door.clone(), Some(stream)).await
    };
    match starting.await {
        Ok(link) => Ok((tenant, link)),
        Err(error) => {
            tenant.leave().await;
            Err(advised(error))
        }
    }
}

/// Deletes what the sandbox with this record has in a cluster, its files too.
pub async fn remove(record: &Path, settings: &Settings) -> Result<()> {
    let Some(record) = Record::read(record)? else { return Ok(()) };
    let address = record.address(settings).await?;
    address.remove(false).await?;
    match &record.claim {
        Some(claim) => address.cluster.delete(CLAIM, claim).await,
        None => Ok(()),
    }
}

/// Names the new pod, and the claim of one that lasts. Both are recorded before they exist, so neither is lost.
async fn settle(spec: &Spec, pod: &Pod, earlier: Option<Record>) -> Result<(Address, Option<String>)> {
    let (settings, name) = (&pod.settings, format!("steading-{:012x}", fastrand::u64(..1 << 48)));
    let (cluster, context, kept) = match earlier.filter(|record| record.claim.is_some()) {
        Some(record) => {
            let address = record.address(settings).await?;
            address.remove(true).await?;
            (address.cluster, record.context, record.claim)
        }
        None => {
            let cluster =
                Cluster::connect(settings.context.as_deref(), settings.namespace.as_deref()).await?;
            (cluster, settings.context.clone(), None)
        }
    };
    if let Some(claim) = &kept {
        // A blank one would make every file look deleted.
        let gone = problem(
            format!("its volume claim, {claim}, is gone"),
            "`steading rm --force` removes the rest of it",
        );
        ensure!(cluster.get(CLAIM, claim).await?.is_some(), gone);
    }
    let claim = kept.clone().or(spec.is_lasting.then(|| name.clone()));
    let (url, namespace) = (cluster.url.clone(), cluster.namespace.clone());
    Record {
        context,
        cluster: url,
        namespace,
        pod: name.clone(),
        made: SystemTime::now(),
        claim: claim.clone(),
    }
    .write(&pod.record)?;
    if spec.is_lasting && kept.is_none() {
        let made = cluster.create(CLAIM, manifests::claim(&name, pod)).await;
        made.inspect_err(|_| drop(std::fs::remove_file(&pod.record))).map_err(advised)?;
    }
    Ok((Address { cluster, name, patience: patience(settings) }, claim))
}

async fn create(
    address: &Address,
    spec: &Spec,
    pod: &Pod,
    claim: Option<&str>,
    guest: &[String],
) -> Result<()> {
    let Address { cluster, name, .. } = address;
    let policy = async {
        if cluster.get(POLICY, manifests::POLICY).await?.is_some() {
            return Ok(());
        }
        cluster
            .create(POLICY, manifests::policy())
            .await
            .map(drop)
            .or_else(|error| if has_code(&error, 409) { Ok(()) } else { Err(error) })
    };
    let lease = cluster.create(JOB, manifests::lease(name, spec, pod, address.deadline(Duration::ZERO)));
    let (policy, lease) = tokio::join!(policy, lease);
    policy?;
    // Without a lease, a forsaken pod still ends. Only its object then stays.
    let lease = lease.map(Some).or_else(|error| if has_code(&error, 403) { Ok(None) } else { Err(error) })?;
    let owner = lease.as_ref().and_then(|lease| lease["metadata"]["uid"].as_str());
    cluster
        .create(POD, manifests::pod(name, owner, manifests::pod_spec(spec, pod, claim, guest)))
        .await
        .map(drop)
}

async fn until_started(
    address: &Address,
    pod: &Pod,
    claim: Option<&str>,
    deliver: impl AsyncFn() -> Result<Option<DuplexStream>>,
) -> Result<DuplexStream> {
    let (scheduling, began) = (Duration::from_secs(pod.settings.scheduling_seconds.into()), Instant::now());
    let warning = async |name: &str| address.cluster.warning(name).await.as_ref().map(status::words);
    loop {
        match address.status().await? {
            Status::Ended(end) => bail!("{}", end.reason),
            Status::Unscheduled(reason) if began.elapsed() > scheduling => {
                let of_claim = if let Some(claim) = claim { warning(claim).await } else { None };
                let cause =
                    reason.into_iter().chain(of_claim).reduce(|first, second| format!("{first}\n{second}"));
                let cause = anyhow!(cause.unwrap_or("no scheduler has answered".into()));
                return Err(cause.context(format!("no node has taken it in {} s", scheduling.as_secs())))
                    .hint("where nodes are added on demand, raise `scheduling_seconds` under [kubernetes]");
            }
            Status::Unscheduled(_) => {}
            // The status says that a container runs only up to a second after it does.
            Status::Scheduled if let Some(stream) = deliver().await? => return Ok(stream),
            Status::Scheduled if began.elapsed() > START_TIMEOUT => {
                bail!("{}", warning(&address.name).await.unwrap_or("its containers never started".into()))
            }
            Status::Scheduled => {}
        }
        tokio::time::sleep((began.elapsed() / 20).clamp(FIRST_POLL, LONGEST_POLL)).await;
    }
}

fn advised(error: anyhow::Error) -> anyhow::Error {
    let said = format!("{error:#}");
    let hint = if said.contains("close the pod's network") || said.contains("violates PodSecurity") {
        "a sandbox needs the baseline level of pod security, and nodes that allow user namespaces; see docs/scaling.md"
    } else if has_code(&error, 403) && !said.contains("quota") {
        RBAC_HINT
    } else {
        return error;
    };
    error.context(diagnostic::Hint(hint.into()))
}

fn patience(settings: &Settings) -> Duration {
    Duration::from_secs(settings.patience_seconds.get().into())
}

impl Record {
    fn read(file: &Path) -> Result<Option<Self>> {
        let text = file.exists().then(|| fs_err::read(file)).transpose()?;
        text.map(|text| {
            serde_json::from_slice(&text).with_context(|| format!("{} is damaged", file.display()))
        })
        .transpose()
    }

    fn write(&self, file: &Path) -> Result<()> {
        let folder = file.parent().context("it has no folder")?;
        fs_err::create_dir_all(folder)?;
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        serde_json::to_writer(std::io::BufWriter::new(draft.as_file()), self)?;
        // Without it, a claim would stay in the cluster for ever.
        let sync = |file: &std::fs::File| if self.claim.is_some() { file.sync_all() } else { Ok(()) };
        sync(draft.as_file())?;
        draft.into_temp_path().persist(file)?;
        Ok(sync(fs_err::File::open(folder)?.file())?)
    }

    /// In another cluster, the pod would be taken for gone.
    async fn address(&self, settings: &Settings) -> Result<Address> {
        let cluster = Cluster::connect(self.context.as_deref(), Some(&self.namespace)).await?;
        let elsewhere = problem(
            format!(
                "the sandbox is in the cluster at {}, and the kubeconfig names {}",
                self.cluster, cluster.url
            ),
            "go back to that context",
        );
        ensure!(cluster.url == self.cluster, elsewhere);
        Ok(Address { cluster, name: self.pod.clone(), patience: patience(settings) })
    }
}
