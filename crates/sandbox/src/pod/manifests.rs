//! The objects that a sandbox has in the cluster. Nothing of the user's is in them.

use serde_json::{Value, json};
use wire::machine::{DISK, TOOLS};
use wire::pod::{HOLD_COMMAND, SANDBOX_COMMAND};

use super::Pod;
use crate::Spec;

pub(super) const SANDBOX: &str = "sandbox";
/// The exec streams end in this container. It has the pod's network, so the sandbox can change nothing that it runs.
pub(super) const DOOR: &str = "door";
pub(super) const POLICY: &str = "steading-sandboxes";
/// The guest holds commands to their limit. Past this much more, the kernel would kill the guest too.
const GUEST_BYTES: u64 = 256 << 20;
const REQUESTED_BYTES: u64 = 128 << 20;

fn labels() -> Value {
    json!({ "app.kubernetes.io/name": "steading", "app.kubernetes.io/component": "sandbox" })
}

pub(super) fn policy() -> Value {
    json!({
        "metadata": { "name": POLICY },
        "spec": { "podSelector": { "matchLabels": labels() }, "policyTypes": ["Ingress", "Egress"] },
    })
}

pub(super) fn claim(name: &str, pod: &Pod) -> Value {
    json!({
        "metadata": { "name": name, "labels": labels() },
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": pod.settings.storage_class,
            "resources": { "requests": { "storage": pod.disk_bytes.to_string() } },
        },
    })
}

/// A job that runs nothing, and owns the pod. Unless its deadline is put off, the cluster removes both.
pub(super) fn lease(name: &str, spec: &Spec, pod: &Pod, seconds: u64) -> Value {
    json!({
        "metadata": { "name": name, "labels": labels() },
        "spec": {
            "parallelism": 0,
            "activeDeadlineSeconds": seconds,
            "ttlSecondsAfterFinished": 0,
            // Never used, but a namespace's rules for pods hold for it too.
            "template": { "spec": pod_spec(spec, pod, None, &[]) },
        },
    })
}

pub(super) fn pod(name: &str, lease: Option<&str>, spec: Value) -> Value {
    let owner = lease.map(|uid| json!({ "apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid }));
    json!({ "metadata": { "name": name, "labels": labels(), "ownerReferences": Vec::from_iter(owner) }, "spec": spec })
}

/// `guest` are the words that run it, once it has been delivered.
pub(super) fn pod_spec(spec: &Spec, pod: &Pod, claim: Option<&str>, guest: &[String]) -> Value {
    let (settings, seconds) = (&pod.settings, pod.settings.patience_seconds.to_string());
    let script = format!(
        r#"n=$(($0 * 50)); until [ -e {TOOLS}/ready ]; do [ $((n -= 1)) -gt 0 ] || exit 0; sleep 0.02; done; exec "$@""#
    );
    let command = |job: &[&str]| {
        let words = ["/bin/sh", "-c", &script, &seconds].into_iter().chain(guest.iter().map(String::as_str));
        json!(words.chain(job.iter().copied()).collect::<Vec<_>>())
    };
    let mut requests = json!({ "cpu": "20m", "memory": REQUESTED_BYTES.to_string() });
    settings.requests.iter().for_each(|(name, amount)| requests[name] = json!(amount));
    let mut limits = json!({ "memory": (spec.limits.memory_bytes + GUEST_BYTES).to_string() });
    pod.cpus.iter().for_each(|cpus| limits["cpu"] = json!(cpus.to_string()));
    let mut nodes = json!({ "kubernetes.io/os": "linux", "kubernetes.io/arch": crate::vm::arch::NAME });
    settings.node_selector.iter().for_each(|(label, value)| nodes[label] = json!(value));
    let disk = match claim {
        Some(claim) => json!({ "name": "disk", "persistentVolumeClaim": { "claimName": claim } }),
        None => json!({ "name": "disk", "emptyDir": { "sizeLimit": pod.disk_bytes.to_string() } }),
    };
    let profile = settings
        .seccomp_profile
        .as_ref()
        .map(|file| json!({ "type": "Localhost", "localhostProfile": file }));

    let door = json!({
        "name": DOOR,
        "image": pod.image,
        "imagePullPolicy": "IfNotPresent",
        "command": command(&[HOLD_COMMAND]),
        "resources": { "requests": { "cpu": "1m", "memory": "8Mi" }, "limits": { "cpu": "1", "memory": "256Mi" } },
        "volumeMounts": [{ "name": "tools", "mountPath": TOOLS }],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsUser": 65532,
            "runAsGroup": 65532,
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"] },
            "seccompProfile": { "type": "RuntimeDefault" },
        },
    });
    let sandbox = json!({
        "name": SANDBOX,
        "image": pod.image,
        "imagePullPolicy": "IfNotPresent",
        "command": command(&[SANDBOX_COMMAND, &seconds]),
        "resources": { "requests": requests, "limits": limits },
        "volumeMounts": [{ "name": "tools", "mountPath": TOOLS, "readOnly": true }, { "name": "disk", "mountPath": DISK }],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            // The image's files are its user's, so that packages can be installed.
            "runAsUser": 0,
            "runAsGroup": 0,
            "allowPrivilegeEscalation": false,
            // Linux asks for it where root makes a user namespace. It is gone once the guest has entered that.
            "capabilities": { "drop": ["ALL"], "add": ["SETFCAP"] },
            "seccompProfile": profile,
        },
    });
    json!({
        "containers": [door, sandbox],
        "volumes": [{ "name": "tools", "emptyDir": {} }, disk],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "dnsPolicy": "None",
        "dnsConfig": { "nameservers": [wire::network::NAME_SERVER.to_string()] },
        "nodeSelector": nodes,
        "tolerations": settings.tolerations,
        "runtimeClassName": settings.runtime_class,
        "imagePullSecrets": settings.image_pull_secrets.iter().map(|name| json!({ "name": name })).collect::<Vec<_>>(),
    })
}
