//! What every kind of probe may use. Nothing here imports from a kind.
//!
//! - `object` owns the loaded programs and maps.
//! - `attachment` puts a program on a kernel function, through fentry or a kprobe.
//! - `ring` reads the ring buffer through which the probes send their records, and `losses` counts those
//!   that are missing.
//! - `bytes`, `tasks` and `mounts` decode what the records of several kinds have in common.
//! - `arch`, `offsets` and `functions` know what differs between kernels.
//! - `error` says why a probe is not running, and what would help.

pub mod arch;
pub mod attachment;
pub mod bytes;
pub mod change_calls;
pub mod error;
pub mod file_calls;
pub mod functions;
pub mod losses;
pub mod mounts;
pub mod object;
pub mod offsets;
pub mod ring;
pub mod tasks;
