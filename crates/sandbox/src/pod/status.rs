//! What a pod's status means for its sandbox.

use serde_json::Value;

/// A container that waits for one of these will not start by waiting longer.
const HOPELESS: [&str; 6] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
];

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Status {
    /// With the scheduler's reason, once it has one.
    Unscheduled(Option<String>),
    Scheduled,
    Ended(End),
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct End {
    pub(super) reason: String,
    /// The cluster has taken it away, for no fault of its own.
    pub(super) is_eviction: bool,
}

/// `None` is a pod that does not exist.
pub(super) fn of(pod: Option<&Value>) -> Status {
    let ended = |reason: String, is_eviction| Status::Ended(End { reason, is_eviction });
    let Some(pod) = pod else { return ended("the pod was deleted".into(), true) };
    let status = &pod["status"];
    let list = |name: &str| status[name].as_array().into_iter().flatten();
    let condition = |kind: &str, holds: &str| {
        list("conditions").find(|found| found["type"] == kind && found["status"] == holds)
    };
    if let Some(disruption) = condition("DisruptionTarget", "True") {
        return ended(words(disruption), true);
    } else if !pod["metadata"]["deletionTimestamp"].is_null() {
        return ended("the pod was deleted".into(), true);
    } else if status["phase"] == "Failed" && status["reason"].is_string() {
        return ended(words(status), false);
    }
    // The sandbox's own end comes first: the door only follows it.
    for container in list("containerStatuses").rev() {
        let (waiting, terminated) = (&container["state"]["waiting"], &container["state"]["terminated"]);
        if HOPELESS.iter().any(|reason| waiting["reason"] == *reason) {
            return ended(words(waiting), false);
        } else if terminated.is_object() {
            return ended(format!("{} (exit code {})", words(terminated), terminated["exitCode"]), false);
        }
    }
    if pod["spec"]["nodeName"].is_string() {
        Status::Scheduled
    } else {
        Status::Unscheduled(condition("PodScheduled", "False").map(words))
    }
}

pub(super) fn has_stopped(pod: &Value) -> bool {
    ["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase)
}

/// Of anything that has a reason and a message.
pub(super) fn words(said: &Value) -> String {
    let parts = ["reason", "message"].into_iter().filter_map(|part| said[part].as_str());
    format!("{:.2000}", parts.map(str::trim).collect::<Vec<_>>().join(": "))
}
