//! The Kubernetes back end. A sandbox is a pod, and its link an exec stream, so no secret enters the cluster.

mod cluster;
mod manifests;
mod settings;
mod status;
mod tenant;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use diagnostic::{Advise, problem};
use kube::api::AttachedProcess;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use wire::link::{Incoming, Link};
use wire::machine::TOOLS;

use self::cluster::{CLAIM, Cluster, JOB, POD, POLICY, has_code};
pub use self::settings::Settings;
use self::status::Status;
use self::tenant::Address;
pub(crate) use self::tenant::Tenant;
use crate::Spec;
use crate::libraries::{Kit, loaded_length};

pub const DEFAULT_IMAGE: &str = "buildpack-deps:stable";
/// A large image may have to be pulled.
const START_TIMEOUT: Duration = Duration::from_mins(10);
const DELIVERY_TIMEOUT: Duration = Duration::from_mins(5);
const FIRST_POLL: Duration = Duration::from_millis(40);
const LONGEST_POLL: Duration = Duration::from_secs(2);
const COMPLAINT_BYTES: u64 = 2000;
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
    let earlier = Record::read(&pod.record)?;
    if pod.is_taken_over {
        let record = earlier.ok_or(Gone("it never had one".into()))?;
        let address = record.address(&pod.settings).await?;
        if let Status::Ended(end) = address.status().await? {
            let _ = address.remove(false).await;
            return Err(Gone(end.reason).into());
        }
        let mut tenant = Tenant::new(address, record.made.elapsed().unwrap_or_default(), false);
        return tenant.link(kit.command).await.map(|link| (tenant, link));
    }
    let (address, claim) = settle(spec, pod, earlier).await?;
    let (mut tenant, files) = (Tenant::new(address.clone(), Duration::ZERO, spec.is_lasting), kit.files);
    let packing = tokio::task::spawn_blocking(move || pack(&files));
    let starting = async {
        create(&address, spec, pod, claim.as_deref(), &kit.command).await?;
        let archive = packing.await??;
        deliver(until_started(&address, pod, claim.as_deref(), archive.len()).await?, archive).await?;
        tenant.link(kit.command).await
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

/// Returns the program there that takes an archive of this length.
async fn until_started(
    address: &Address,
    pod: &Pod,
    claim: Option<&str>,
    length: usize,
) -> Result<AttachedProcess> {
    let script = format!("cd {TOOLS} && head -c {length} | tar -xf - && : > ready && echo ready");
    let (words, began) = (["/bin/sh", "-c", &script].map(str::to_owned), Instant::now());
    let scheduling = Duration::from_secs(pod.settings.scheduling_seconds.into());
    loop {
        match address.status().await? {
            Status::Ended(end) => bail!("{}", end.reason),
            Status::Unscheduled(reason) if began.elapsed() > scheduling => {
                let of_claim = futures_util::future::OptionFuture::from(
                    claim.map(|claim| address.cluster.warning(claim)),
                );
                let reasons = reason.into_iter().chain(of_claim.await.flatten().as_ref().map(status::words));
                let cause = anyhow!(
                    reasons
                        .reduce(|first, second| format!("{first}\n{second}"))
                        .unwrap_or("no scheduler has answered".into())
                );
                let what = format!("no node has taken it in {} s", scheduling.as_secs());
                return Err(cause.context(what))
                    .hint("where nodes are added on demand, raise `scheduling_seconds` under [kubernetes]");
            }
            Status::Unscheduled(_) => {}
            // The status says that a container runs only up to a second after it does.
            Status::Scheduled => match address.cluster.exec(&address.name, &words).await {
                Err(error) if !has_code(&error, 403) && began.elapsed() < START_TIMEOUT => {}
                Err(error) => {
                    return Err(address
                        .cluster
                        .warning(&address.name)
                        .await
                        .map_or(error, |said| anyhow!(status::words(&said))));
                }
                started => return started,
            },
        }
        tokio::time::sleep((began.elapsed() / 20).clamp(FIRST_POLL, LONGEST_POLL)).await;
    }
}

async fn deliver(mut program: AttachedProcess, archive: Vec<u8>) -> Result<()> {
    let ((mut input, output), errors) =
        program.stdin().zip(program.stdout()).zip(program.stderr()).context("it has no streams")?;
    let (mut said, mut complaint) = (String::new(), String::new());
    let (mut output, mut errors) = (output.take(COMPLAINT_BYTES), errors.take(COMPLAINT_BYTES));
    let delivering = async {
        tokio::select! {
            _ = async { tokio::join!(output.read_to_string(&mut said), errors.read_to_string(&mut complaint)) } => {}
            never = async { drop(input.write_all(&archive).await); std::future::pending().await } => never,
        }
    };
    let _ = tokio::time::timeout(DELIVERY_TIMEOUT, delivering).await;
    let failure = || {
        problem(
            format!("could not deliver the guest: {}", complaint.trim()),
            "the image needs sh, head, sleep and tar",
        )
    };
    if said.trim() == "ready" { Ok(()) } else { Err(failure()) }
}

fn pack(files: &[(PathBuf, PathBuf)]) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (source, target) in files {
        let (mut header, length) = (tar::Header::new_ustar(), loaded_length(source)?);
        header.set_mode(0o755);
        header.set_size(length);
        [tar::Header::set_uid, tar::Header::set_gid, tar::Header::set_mtime]
            .iter()
            .for_each(|set| set(&mut header, 1));
        archive.append_data(
            &mut header,
            target.strip_prefix(TOOLS)?,
            fs_err::File::open(source)?.take(length),
        )?;
    }
    Ok(archive.into_inner()?)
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
        if self.claim.is_some() {
            draft.as_file().sync_data()?;
        }
        Ok(draft.into_temp_path().persist(file)?)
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
