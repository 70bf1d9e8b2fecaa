//! Loads the eBPF programs of `ebpf/probes`, attaches them, and reads what they report.
//!
//! Each kind of probe has a folder here, with the same name as the folder of its programs. That folder
//! attaches them, decodes their records and reads their maps, mostly through methods that it adds to
//! [`Probes`]. A kind that only feeds the detectors is an [`OptionalKind`], and the engine knows it from
//! [`optional_kinds`] alone. A kind that feeds the diagnosis gives it an object of its own, which needs nothing
//! else of the probes.

mod inbox;
mod loaded;
mod optional;
mod reports;
mod shared;

// The kinds of probe.
pub mod blocked;
pub mod calls;
pub mod descendants;
pub mod errors;
pub mod fuse;
pub mod fuse_servers;
pub mod helpers;
pub mod hooks;
pub mod memory;
pub mod nfs;
pub mod sightings;
pub mod steps;
pub mod table_cost;

pub use self::{
    loaded::Probes,
    optional::OptionalKind,
    reports::{Measurement, Record, Report},
    shared::{
        attachment::Mechanism, error::ProbeError, file_calls::FileSyscall, functions::Functions,
        losses::Losses, mounts::MountState, object::ProbeOptions, offsets::kernel_btf,
    },
};

/// The kinds that the engine attaches after those on calls and on the table, in this order.
pub fn optional_kinds() -> Vec<Box<dyn OptionalKind>> {
    vec![
        Box::new(helpers::Helpers),
        Box::new(nfs::Nfs::default()),
        Box::new(steps::Steps::default()),
    ]
}
