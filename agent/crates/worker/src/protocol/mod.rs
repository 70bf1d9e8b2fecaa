//! What the daemon and a worker say to each other.
//!
//! The daemon plans from its table, which can be wrong. So a job names the [`Location`] that the
//! table gives for each path, and the worker does nothing unless the kernel gives the same.

mod errors;
mod identity;
mod jobs;
mod location;
mod messages;

pub use self::{
    errors::{JobError, Reason, ReplanReason},
    identity::{FileId, Found, Superblock},
    jobs::*,
    location::{ExpectedTarget, Location},
    messages::{Message, ProgressMessage},
};
pub use mountscope_model::event::WORKER_NAME;
