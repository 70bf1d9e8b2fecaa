//! The settings of an engine. Most of them are flags of `mountscope run`.

use std::{fs::File, path::PathBuf, sync::Arc, time::Duration};

use mountscope_model::event::{CallSource, TableSource};

use crate::workload;

/// The most that the kernel allows, and as many calls as the probes can have in flight.
pub const RETURN_INSTANCES: u32 = 4096;

#[derive(Clone, Copy, Debug, Eq, PartialEq, clap::ValueEnum)]
pub enum Scope {
    /// Trace calls in every mount namespace
    Host,
    /// Trace only calls in the home namespace
    Namespace,
}

/// Probes that can be left out.
#[derive(Clone, Copy, Debug, Eq, PartialEq, clap::ValueEnum)]
pub enum ProbeFamily {
    /// Every probe
    All,
    /// fentry and fexit programs, so that kprobes or tracepoints are used instead
    Fentry,
    /// kprobes and their return probes
    Kprobes,
    /// The one that describes mounts for fanotify
    Sightings,
    /// Those on mount helpers and the waits for them
    Helpers,
    /// Those on NFS RPCs
    Nfs,
    /// The one that lists the threads which wait for a filesystem
    Blocked,
    /// Those that count failed file calls and writebacks
    Errors,
    /// Those that time FUSE requests, and all other measuring of latency
    Latency,
    /// Those that time the set-up of volumes, and see who freezes a filesystem
    Steps,
    /// Those that find the servers of FUSE filesystems, and see how they end
    #[value(name = "fuse_servers")]
    FuseServers,
    /// The test of the hooks at start
    #[value(hide = true)]
    SelfTest,
}

/// Whether the probes mark the processes that descend from this one.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Descendants {
    Ignore,
    /// The executor uses the marks to tell its own helpers' mounts from those of other programs. It
    /// still works if they cannot be had.
    FollowIfPossible,
    Follow,
}

/// The values of `--blocked-after` and `--slow-after`.
#[derive(Clone, Copy, Default)]
pub struct SymptomDelays {
    pub blocked_after: Duration,
    pub slow_after: Duration,
}

#[derive(Clone)]
pub struct Options {
    pub scope: Scope,
    pub slow: Duration,
    pub stuck_after: Duration,
    /// This is `None` if no symptoms are wanted, and their probes are then left out.
    pub symptoms: Option<SymptomDelays>,
    pub pod_logs: PathBuf,
    pub descendants: Descendants,
    /// The way in which the table follows the kernel. `None` picks the best one that works.
    pub table_source: Option<TableSource>,
    /// The way in which calls are traced. `None` picks the best one that works.
    pub call_source: Option<CallSource>,
    /// A kernel function that `hooks` is to leave without its probe, to test that the daemon notices.
    pub broken_hook: Option<String>,
    /// The mount namespace that the process was started in, if it has left that. `hooks` tests itself in a copy of it.
    pub first_namespace: Option<Arc<File>>,
    /// How many calls of one function a return probe can follow at once.
    pub return_instances: u32,
    pub ring_bytes: u32,
    pub without: Vec<ProbeFamily>,
    /// Without this, the probes are loaded only to read the kernel's memory and for the symptoms.
    pub traces: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            scope: Scope::Host,
            slow: Duration::from_millis(10),
            stuck_after: Duration::from_secs(3),
            symptoms: None,
            pod_logs: workload::DEFAULT_POD_LOGS.into(),
            descendants: Descendants::Ignore,
            table_source: None,
            call_source: None,
            broken_hook: None,
            first_namespace: None,
            return_instances: RETURN_INSTANCES,
            ring_bytes: 4 << 20,
            without: Vec::new(),
            traces: true,
        }
    }
}
