//! What the host and the guest of a Kubernetes pod agree on, before and beside the link.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The guest's arguments: be the sandbox, and end after the seconds that follow with no host.
pub const SANDBOX_COMMAND: &str = "pod";
/// In the pod's other container: join the input and output to the sandbox's door.
pub const DOOR_COMMAND: &str = "pod-door";
/// There too: last for as long as the sandbox does.
pub const HOLD_COMMAND: &str = "pod-hold";
/// How often each end of an idle lifeline shows that it is there.
pub const PULSE: Duration = Duration::from_secs(4);

/// What is kept on the pod's volume.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Volume {
    /// They hide what the image has there. Outer ones come first.
    pub folders: Vec<OsString>,
    /// The home folder too, which starts as the image's.
    pub has_home: bool,
}
