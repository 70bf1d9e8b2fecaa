//! Disposable processes: the only code that may touch a path, since any path can hang for ever.
//!
//! `pool` and `process` are the daemon's side. `jobs` runs in the worker.

pub mod findings;
mod jobs;
mod pool;
mod predecessors;
mod process;
pub mod protocol;
pub mod spec;
mod wire;

pub use jobs::serve;
pub use pool::{Pool, Supervision, WorkerError};
pub use predecessors::Predecessors;
