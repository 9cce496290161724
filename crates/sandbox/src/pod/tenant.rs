//! A pod that runs: its link, which outlasts any one exec stream, and its lease.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use wire::lifeline::Lifeline;
use wire::link::{Incoming, Link, Side};
use wire::pod::PULSE;

use super::cluster::{Cluster, JOB, POD};
use super::status::{self, End, Status};

const RETRY_PAUSE: Duration = Duration::from_millis(250);
const GONE_POLL: Duration = Duration::from_millis(100);
/// A node that is down cannot say that its pod has stopped.
const GONE_TIMEOUT: Duration = Duration::from_secs(20);
/// Beyond the guest's own patience, so that a new host finds it for as long as it waits.
const LEASE_MARGIN: Duration = Duration::from_secs(15);

/// Dropping it leaves the pod to its lease.
pub(crate) struct Tenant {
    address: Address,
    is_lasting: bool,
    tasks: JoinSet<()>,
    end: watch::Sender<Option<End>>,
}

#[derive(Clone)]
pub(super) struct Address {
    pub(super) cluster: Cluster,
    pub(super) name: String,
    pub(super) patience: Duration,
}

impl Address {
    pub(super) async fn status(&self) -> Result<Status> {
        Ok(status::of(self.cluster.get(POD, &self.name).await?.as_ref()))
    }

    /// For a lease that is `age` old.
    pub(super) fn deadline(&self, age: Duration) -> u64 {
        (age + self.patience + self.patience / 4 + LEASE_MARGIN).as_secs()
    }

    /// `waits` until nothing in it can write to its volume any more.
    pub(super) async fn remove(&self, waits: bool) -> Result<()> {
        let (Self { cluster, name, .. }, began) = (self, Instant::now());
        tokio::join!(cluster.delete(POD, name), cluster.delete(JOB, name)).0?;
        while waits && cluster.get(POD, name).await?.is_some_and(|pod| !status::has_stopped(&pod)) {
            anyhow::ensure!(began.elapsed() < GONE_TIMEOUT, "the pod {name} is still being stopped");
            tokio::time::sleep(GONE_POLL).await;
        }
        Ok(())
    }

    async fn keep_lease(self, began: Instant) -> Infallible {
        loop {
            let change = json!({ "spec": { "activeDeadlineSeconds": self.deadline(began.elapsed()) } });
            let pause = if self.cluster.patch(JOB, &self.name, change).await.is_ok() {
                self.patience / 4
            } else {
                PULSE
            };
            tokio::time::sleep(pause).await;
        }
    }

    /// Returns why the pod has ended, or `None` once the link has been closed.
    async fn carry(
        self,
        mut lifeline: Lifeline,
        door: Vec<String>,
        mut open: Option<DuplexStream>,
    ) -> Option<End> {
        let (number, mut heard) = (fastrand::u64(1..), Instant::now());
        loop {
            let began = Instant::now();
            let carrying = async {
                let (output, mut input) = tokio::io::split(match open.take() {
                    Some(stream) => stream,
                    None => self.cluster.exec(&self.name, &door).await?,
                });
                input.write_u64(number).await?;
                let output = tokio_util::io::InspectReader::new(output, |bytes| {
                    heard = if bytes.is_empty() { heard } else { Instant::now() }
                });
                anyhow::Ok(lifeline.carry(tokio::io::join(output, input)).await?)
            };
            let error = carrying.await.err()?;
            if let Ok(Status::Ended(end)) = self.status().await {
                return Some(end);
            } else if heard.elapsed() > self.patience {
                let reason =
                    format!("the pod has been out of reach for {} s: {error:#}", self.patience.as_secs());
                return Some(End { reason, is_eviction: false });
            }
            tokio::time::sleep(RETRY_PAUSE.saturating_sub(began.elapsed())).await;
        }
    }
}

impl Tenant {
    /// Keeps the lease from here on.
    pub(super) fn new(address: Address, age: Duration, is_lasting: bool) -> Self {
        let began = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
        let mut tenant = Self { address, is_lasting, tasks: JoinSet::new(), end: Default::default() };
        let keeping = tenant.address.clone().keep_lease(began);
        tenant.tasks.spawn(async { match keeping.await {} });
        tenant
    }

    /// `door` is the program that leads to the guest, and `open` a stream to it, if there is one already.
    pub(super) async fn link(
        &mut self,
        door: Vec<String>,
        open: Option<DuplexStream>,
    ) -> Result<(Link, Incoming)> {
        let ((mut lifeline, end), ended) = (Lifeline::new(), self.end.clone());
        lifeline.pulse = Some(PULSE);
        let carrying = self.address.clone().carry(lifeline, door, open);
        self.tasks.spawn(async move { drop(ended.send_replace(carrying.await)) });
        match Link::connect(end, Side::Host).await {
            Err(wire::link::HandshakeError::Closed(_)) => Err(anyhow::Error::msg(self.ended().await)),
            connected => Ok(connected?),
        }
    }

    /// Returns why, once it has.
    pub(crate) async fn ended(&self) -> String {
        let mut end = self.end.subscribe();
        let _ = end.wait_for(Option::is_some).await;
        self.end.borrow().clone().map(|end| end.reason).unwrap_or_default()
    }

    pub(crate) fn was_evicted(&self) -> bool {
        self.end.borrow().as_ref().is_some_and(|end| end.is_eviction)
    }

    /// Where the cluster cannot be reached, the lease sees to it.
    pub(crate) async fn leave(&mut self) {
        self.tasks.shutdown().await;
        let _ = self.address.remove(self.is_lasting).await;
    }
}
