//! `[kubernetes]` in the config.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub image: Option<String>,
    pub image_pull_secrets: Vec<String>,
    pub requests: BTreeMap<String, String>,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<BTreeMap<String, String>>,
    pub storage_class: Option<String>,
    pub runtime_class: Option<String>,
    /// A profile's file on the nodes.
    pub seccomp_profile: Option<String>,
    /// How long a pod may wait for a node.
    pub scheduling_seconds: u32,
    /// How long a pod and its host each wait for the other.
    pub patience_seconds: NonZeroU32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            context: None,
            namespace: None,
            image: None,
            image_pull_secrets: Vec::new(),
            requests: BTreeMap::new(),
            node_selector: BTreeMap::new(),
            tolerations: Vec::new(),
            storage_class: None,
            runtime_class: None,
            seccomp_profile: None,
            scheduling_seconds: 30,
            patience_seconds: NonZeroU32::MIN.saturating_add(59),
        }
    }
}
