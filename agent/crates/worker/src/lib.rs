//! Workers are disposable child processes that do all work on paths for the daemon. Any path can
//! hang for ever, and a worker that hangs can be killed or abandoned.
//!
//! `pool` and `process` are the daemon's side, and `jobs` runs in the worker. A job must carry all that it needs,
//! since this crate knows neither the daemon's table nor who asked.

pub mod cgroup;
pub mod drain;
pub mod findings;
mod jobs;
mod leftover_workers;
pub mod markers;
mod pool;
mod process;
pub mod protocol;
pub mod spec;
mod wire;

pub use jobs::serve;
pub use leftover_workers::LeftoverWorkers;
pub use pool::{Pool, Supervision, WorkerError, WorkerState};
