//! The few calls that steading makes to a cluster, in one namespace.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use diagnostic::Advise;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::api::{AttachParams, DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::client::ConfigExt;
use kube::client::retry::RetryPolicy;
use kube::config::KubeConfigOptions;
use kube::core::Request;
use kube::{Client, Config};
use serde_json::{Value, json};
use tokio::io::DuplexStream;
use tokio::time::timeout;

use super::manifests::DOOR;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);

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

/// The library's own leaves Nagle's algorithm on, which holds many a command back for 40 ms.
fn client(config: Config) -> kube::Result<Client> {
    if config.proxy_url.is_some() {
        return config.try_into();
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let http = hyper_util::client::legacy::Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .retry(RetryPolicy::server_retry())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(tower::BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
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
        Ok(Self { client: client(config).context("could not use the kubeconfig")?, url, namespace })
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

    /// What the program prints as errors is lost.
    pub(super) async fn exec(&self, pod: &str, words: &[String]) -> Result<DuplexStream> {
        let options = AttachParams::default().container(DOOR).stdin(true).stderr(false);
        self.answer(self.client.connect(self.of(POD).exec(pod, words, &options)?))
            .await
            .map(super::exec::stream)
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
