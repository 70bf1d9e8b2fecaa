//! The judges turn the evidence into findings. Each is a function in a file of its own, and a line in [`JUDGES`].
//!
//! A judge says what is wrong now, and keeps nothing. The engine compares that with what was found before, and so
//! gives each fault its id, its start, its delay and its alert. Judges do no I/O, apart from reading the
//! kernel's memory, its log, procfs and sysfs.

pub mod automounts;
mod blocked;
mod call_stuck;
mod errors;
mod filesystems;
mod layers;
mod mount_failing;
mod offers;
mod orphaned;
mod pileup;
mod replaced;
mod servers;
mod slow;
mod source_deleted;
mod sufferers;
mod unbacked;

use mountscope_engine::{Handle, findings::Draft, workload::Cluster};
use mountscope_sys::procfs::Procfs;

pub use self::{errors::is_explained, mount_failing::account_for, sufferers::describe_task};
use crate::{
    evidence::{
        calls::SleepingCalls, containers::Containers, devices::Devices, filesystems::Filesystems,
        fuse_servers::FuseServers, pods::Pods, symptoms::Symptoms,
    },
    health::HealthChecker,
};

/// All that is known of the node.
pub struct Evidence<'a> {
    pub engine: &'a Handle,
    pub checker: &'a HealthChecker,
    pub filesystems: &'a Filesystems,
    pub containers: &'a Containers,
    pub devices: &'a Devices,
    pub fuse_servers: &'a FuseServers,
    pub procfs: &'a Procfs,
    pub pods: &'a Pods,
    pub cluster: &'a Cluster,
    pub sleeping_calls: &'a SleepingCalls,
    pub symptoms: &'a Symptoms,
    /// Whether only the faults that touch the home namespace are reported unasked.
    pub is_home_only: bool,
}

const JUDGES: &[fn(&Evidence<'_>) -> Vec<Draft>] = &[
    filesystems::judge,
    servers::judge,
    unbacked::judge,
    call_stuck::judge,
    mount_failing::judge,
    replaced::judge,
    automounts::judge,
    source_deleted::judge,
    pileup::judge,
    orphaned::judge,
    errors::judge,
    slow::judge,
];

/// All that is wrong, each fault with its cause and the processes that it hurts. A wait that no fault explains is one
/// of its own.
pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    let mut drafts: Vec<Draft> = JUDGES.iter().flat_map(|judge| judge(evidence)).collect();
    drafts.extend(layers::judge(evidence, &drafts));
    drafts.extend(blocked::judge(evidence, &drafts));
    layers::explain(evidence, &mut drafts);
    sufferers::add(evidence, &mut drafts);
    offers::add(evidence, &mut drafts);
    drafts
}
