//! What processes suffer: the answers of `blocked` and of `volumes`, and their parts in a finding.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::Unchecked;
use crate::event::{CallError, Claim, Container, Health, Pod, Process, Text, Volume};

/// A shorter wait is listed only on request.
pub const DEFAULT_LONGER: Duration = Duration::from_secs(1);
pub const DEFAULT_PERIOD: Duration = Duration::from_secs(1);

#[derive(Default, Serialize, Deserialize)]
pub struct Blocked {
    /// Whether every thread could be looked at. If not, `unchecked` says why.
    pub complete: bool,
    pub unchecked: Vec<Unchecked>,
    /// Whether the threads are those of the whole node. From inside a pid namespace they are not.
    pub whole_node: bool,
    /// The longest wait comes first.
    pub tasks: Vec<BlockedTask>,
    /// If the path that was asked about is no mount point, the mount that it lies in, or would if it existed.
    pub around: Option<Text>,
}

/// A thread that waits for a filesystem.
#[derive(Clone, Serialize, Deserialize)]
pub struct BlockedTask {
    pub process: Process,
    /// These are the thread's own. `volume` is what it waits for, which may be another pod's.
    pub pod: Option<Pod>,
    pub container: Option<Container>,
    pub volume: Option<Volume>,
    pub during: During,
    /// This is null in an exit, and in a page fault outside any syscall.
    pub syscall: Option<String>,
    /// The file, as the thread sees it.
    pub path: Option<Text>,
    /// The mount's path in the home namespace, if it has one there.
    pub target: Option<Text>,
    pub dev: String,
    pub fstype: Text,
    pub age_ns: u64,
    /// Whether SIGKILL would end the wait.
    pub killable: bool,
    /// Whether it has been killed or is exiting, and cannot end before this wait does.
    pub dying: bool,
    /// This is false if the mount was inferred from the thread's stack.
    pub certain: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum During {
    PageFault,
    Exit,
    #[serde(other)]
    Syscall,
}

impl BlockedTask {
    /// What it waits in, such as `fsync` or `page fault`.
    pub fn call(&self) -> &str {
        match self.during {
            During::PageFault => "page fault",
            During::Exit => "exit",
            During::Syscall => self.syscall.as_deref().unwrap_or("a call"),
        }
    }
}

/// The errors that one program has lately had from a filesystem. The process and the file are those of the latest.
#[derive(Clone, Serialize, Deserialize)]
pub struct FailingProgram {
    /// This and `syscall` are null for a writeback.
    pub process: Option<Process>,
    pub pod: Option<Pod>,
    pub container: Option<Container>,
    pub error: CallError,
    pub syscall: Option<String>,
    pub path: Option<Text>,
    pub count: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Volumes {
    /// For how long the rates were measured.
    pub period_ns: u64,
    /// The worst comes first, and then the busiest.
    pub volumes: Vec<VolumeUse>,
    /// As in [`Blocked`].
    pub around: Option<Text>,
}

/// One filesystem, or one directory of it that has its own health or quota. What cannot be measured is null.
#[derive(Clone, Serialize, Deserialize)]
pub struct VolumeUse {
    pub targets: Vec<Text>,
    pub dev: String,
    pub fstype: Text,
    pub source: Option<Text>,
    pub pods: Vec<Pod>,
    pub claims: Vec<Claim>,
    /// Whether several volumes have the same counters, so that the rates are those of them all.
    pub shared: bool,
    pub health: Health,
    pub used_bytes: Option<u64>,
    /// What a plain user can still take.
    pub available_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
    /// Whether it is `full` for want of inodes, so that its bytes do not show it.
    #[serde(default)]
    pub lacks_inodes: bool,
    pub ops_per_second: Option<f64>,
    pub bytes_per_second: Option<u64>,
    /// The mean time of the operations that have ended.
    pub latency_ns: Option<u64>,
    /// Whether the operations and their latency are estimated from samples of the waiting threads.
    pub sampled: bool,
    /// The mean number of threads that wait on it.
    pub waiting: Option<f64>,
    /// An operation adds to the latency only when it ends, so a hang shows here.
    pub oldest_wait_ns: Option<u64>,
    /// The errors since it has last had none for a minute, by their names.
    pub errors: Option<BTreeMap<String, u64>>,
}

impl VolumeUse {
    /// The key by which the worst sorts first, and then the busiest.
    pub fn rank(&self) -> impl Ord + use<> {
        let scaled = |rate: Option<f64>| Reverse((rate.unwrap_or(0.0) * 10.0) as u64);
        let is_well = self.health >= Health::Unknown;
        (
            if is_well { Health::Ok } else { self.health },
            scaled(self.waiting),
            scaled(self.ops_per_second),
            self.pods.is_empty(),
            self.targets.first().cloned(),
        )
    }
}
