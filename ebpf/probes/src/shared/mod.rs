//! What every kind of probe may use. Nothing here imports from a kind.

pub mod files;
pub mod functions;
pub mod in_flight;
pub mod kernel;
pub mod loops;
pub mod mounts;
pub mod output;
pub mod paths;
mod startup;
pub mod syscall;
pub mod task;
