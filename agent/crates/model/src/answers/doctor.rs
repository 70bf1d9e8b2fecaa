//! What `doctor` answers.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Finding, Unchecked};
use crate::event::Text;

/// How long `doctor` may take, unless its caller says otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// Whether everything could be checked. If not, `unchecked` says what was left out.
    pub complete: bool,
    pub unchecked: Vec<Unchecked>,
    /// The worst comes first.
    pub findings: Vec<Finding>,
    pub checked: Checked,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Checked {
    /// The mounts in all namespaces together.
    pub mounts: usize,
    pub filesystems: usize,
    pub namespaces: usize,
    /// Whether the namespaces are those of the whole node. From inside a pid namespace they are not.
    pub whole_node: bool,
    /// The root of the kubelet whose pods were checked, if one runs.
    pub kubelet_root: Option<Text>,
    /// Without a daemon, for how long errors and latency were watched. A daemon watches all the time.
    #[serde(default)]
    pub watched_ns: Option<u64>,
}
