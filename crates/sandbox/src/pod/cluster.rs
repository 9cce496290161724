//! The few calls that steading makes to a cluster, in one namespace.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use diagnostic::Advise;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, AttachedProcess, DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::config::KubeConfigOptions;
use kube::core::Request;
use kube::{Api, Client, Config};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::manifests::DOOR;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const BUFFER_BYTES: usize = 4 * wire::limits::CHUNK_BYTES;

#[derive(Clone)]
pub(super) struct Cluster {
    client: Client,
    pub(super) url: String,
    pub(super) namespace: String,
}

#[derive(Clone, Copy)]
pub(super) struct Kind {
    version: &'static str,
    name: &'static str,
    plural: &'static str,
}

pub(super) const POD: Kind = Kind { version: "v1", name: "Pod", plural: "pods" };
pub(super) const CLAIM: Kind =
    Kind { version: "v1", name: "PersistentVolumeClaim", plural: "persistentvolumeclaims" };
pub(super) const JOB: Kind = Kind { version: "batch/v1", name: "Job", plural: "jobs" };
pub(super) const POLICY: Kind =
    Kind { version: "networking.k8s.io/v1", name: "NetworkPolicy", plural: "networkpolicies" };
const EVENT: Kind = Kind { version: "v1", name: "Event", plural: "events" };

/// The cluster has answered, with a no.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct Refusal {
    pub(super) code: u16,
    message: String,
}

pub(super) fn has_code(error: &anyhow::Error, code: u16) -> bool {
    error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.code == code)
}

impl Cluster {
    pub(super) async fn connect(context: Option<&str>, namespace: Option<&str>) -> Result<Self> {
        let config = match context {
            Some(context) => {
                let options = KubeConfigOptions { context: Some(context.into()), ..Default::default() };
                Config::from_kubeconfig(&options).await.map_err(|error| anyhow!("{error}"))
            }
            None => Config::infer().await.map_err(|error| anyhow!("{error}")),
        };
        let config = config
            .context("could not find a cluster")
            .hint("set KUBECONFIG, or make ~/.kube/config, as for kubectl")?;
        let (url, namespace) =
            (config.cluster_url.to_string(), namespace.unwrap_or(&config.default_namespace).to_owned());
        Ok(Self { client: Client::try_from(config).context("could not use the kubeconfig")?, url, namespace })
    }

    pub(super) async fn get(&self, kind: Kind, name: &str) -> Result<Option<Value>> {
        match self.send(self.of(kind).get(name, &Default::default())?).await {
            Err(error) if has_code(&error, 404) => Ok(None),
            found => found.map(Some),
        }
    }

    pub(super) async fn create(&self, kind: Kind, mut object: Value) -> Result<Value> {
        (object["apiVersion"], object["kind"]) = (json!(kind.version), json!(kind.name));
        self.send(self.of(kind).create(&PostParams::default(), object.to_string().into_bytes())?).await
    }

    pub(super) async fn patch(&self, kind: Kind, name: &str, change: Value) -> Result<Value> {
        self.send(self.of(kind).patch(name, &PatchParams::default(), &Patch::Merge(change))?).await
    }

    /// One that is not there counts as deleted. Never by force: that can crash a kubelet (seen with 1.34).
    pub(super) async fn delete(&self, kind: Kind, name: &str) -> Result<()> {
        match self.send(self.of(kind).delete(name, &DeleteParams::background())?).await {
            Err(error) if has_code(&error, 404) => Ok(()),
            deleted => deleted.map(drop),
        }
    }

    /// The latest warning about an object, where we may read those.
    pub(super) async fn warning(&self, name: &str) -> Option<Value> {
        let about = ListParams::default().fields(&format!("involvedObject.name={name},type=Warning"));
        self.send(self.of(EVENT).list(&about).ok()?).await.ok()?["items"].as_array_mut()?.pop()
    }

    pub(super) async fn exec(&self, pod: &str, words: &[String]) -> Result<AttachedProcess> {
        let options = AttachParams::default().container(DOOR).stdin(true);
        let options = options
            .max_stdin_buf_size(BUFFER_BYTES)
            .max_stdout_buf_size(BUFFER_BYTES)
            .max_stderr_buf_size(BUFFER_BYTES);
        self.answer(Api::<Pod>::namespaced(self.client.clone(), &self.namespace).exec(pod, words, &options))
            .await
    }

    fn of(&self, Kind { version, plural, .. }: Kind) -> Request {
        let root = if version.contains('/') { "apis" } else { "api" };
        Request::new(format!("/{root}/{version}/namespaces/{}/{plural}", self.namespace))
    }

    async fn send(&self, request: hyper::Request<Vec<u8>>) -> Result<Value> {
        self.answer(self.client.request(request)).await
    }

    async fn answer<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
        let unreachable = || format!("could not reach the cluster at {}", self.url);
        match timeout(CALL_TIMEOUT, call).await.with_context(unreachable)? {
            Ok(answer) => Ok(answer),
            Err(kube::Error::Api(status)) => {
                Err(Refusal { code: status.code, message: status.message }.into())
            }
            Err(kube::Error::UpgradeConnection(kube::client::UpgradeConnectionError::ProtocolSwitch(
                code,
            ))) => Err(Refusal {
                code: code.as_u16(),
                message: format!("the cluster answered {code} to an exec"),
            }
            .into()),
            Err(error) => Err(anyhow!("{}", anyhow!(error).root_cause()).context(unreachable())),
        }
    }
}
