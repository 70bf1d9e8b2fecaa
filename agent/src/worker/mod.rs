//! Workers are disposable child processes that do all work on paths for the daemon. Any path can
//! hang for ever, and a worker that hangs can be killed or abandoned.
//!
//! `pool` and `process` are the daemon's side. `jobs` runs in the worker.

pub mod findings;
mod jobs;
mod pool;
mod predecessors;
mod process;
pub mod protocol;
pub mod signs;
pub mod spec;
mod wire;

pub use jobs::serve;
pub use pool::{Pool, Supervision, WorkerError};
pub use predecessors::Predecessors;
