//! Mounts, remounts and unmounts on request. `request` checks what is asked, `schedule` decides when it runs,
//! `attempt` carries it out through a worker, and `matching` decides whether a mount is what was asked for.
//! `roots` and `boundary` keep the work inside the allowed directories, `records` remembers what the kernel
//! forgets, and `executor` ties the parts together.
//!
//! This crate touches no path of a request itself, and must not know whether a request came by HTTP or by CSI.

mod attempt;
mod boundary;
mod executor;
mod failure;
mod matching;
mod records;
mod removed_mounts;
mod request;
mod roots;
mod schedule;

pub use executor::{Denial, Executor, KubeletSetup, Turn};
pub use failure::{Failure, FailureKind};
pub use request::{Action, Request, Timing, publish::Publish};
pub use roots::{OLD_KERNEL, Roots};
