//! The alerts: observations and a clock go in, alerts come out. No I/O happens here.
//!
//! Times are nanoseconds on the monotonic clock.

mod board;
pub mod fuse;
mod helpers;
pub mod nfs;
mod pileup;
mod storm;
mod stuck;
mod timeouts;

pub use board::{Board, Finding, Subject};
pub use helpers::Helpers;
pub use pileup::Pileups;
pub use storm::Storms;
pub use stuck::check_calls;
pub use timeouts::Timeouts;

const SECOND: u64 = 1_000_000_000;
