//! Follows what happens to mounts as it happens: it keeps the mount table, turns the probes' records into events,
//! keeps the open findings and hands all of that to the sinks. Other crates reach it through a [`Handle`].
//!
//! The engine must never wait for a filesystem. It therefore knows nothing of workers, and nothing of who asks it.

pub mod detect;
mod event_loop;
pub mod findings;
pub mod metrics;
pub mod publisher;
pub mod set_up;
pub mod sinks;
pub mod sources;
mod table_keeper;
mod tracer;
pub mod workload;

pub use event_loop::{
    Descendants, Fields, Handle, Options, ProbeFamily, RETURN_INSTANCES, Scope, SetupError,
    Subscription, SymptomDelays, SymptomProbes, TableChanges, View,
};
