//! The judges turn the evidence into findings. Each is a function in a file of its own, and a line in [`JUDGES`].
//!
//! A judge says what is wrong now, and keeps nothing. The engine compares that with what was found before, and so
//! gives each fault its id, its start, its delay and its alert. Judges do no I/O, apart from reading the
//! kernel's memory.

mod call_stuck;
mod filesystems;
mod orphaned;
mod pileup;
mod replaced;
mod servers;
mod source_deleted;
mod unbacked;

use mountscope_engine::{Handle, findings::Draft, workload::Cluster};

use crate::{
    evidence::{
        calls::SleepingCalls, containers::Containers, filesystems::Filesystems, pods::Pods,
    },
    health::HealthChecker,
};

/// All that is known of the node.
pub struct Evidence<'a> {
    pub engine: &'a Handle,
    pub checker: &'a HealthChecker,
    pub filesystems: &'a Filesystems,
    pub containers: &'a Containers,
    pub pods: &'a Pods,
    pub cluster: &'a Cluster,
    pub sleeping_calls: &'a SleepingCalls,
    /// Whether only the faults that touch the home namespace are reported unasked.
    pub is_home_only: bool,
}

pub const JUDGES: &[fn(&Evidence<'_>) -> Vec<Draft>] = &[
    filesystems::judge,
    servers::judge,
    unbacked::judge,
    call_stuck::judge,
    replaced::judge,
    source_deleted::judge,
    pileup::judge,
    orphaned::judge,
];
