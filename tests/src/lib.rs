//! What the scenarios share: a private namespace, the real daemon, and a client for its socket.

mod api;
pub mod churn;
mod daemon;
pub mod disk;
pub mod fuse;
pub mod host;
pub mod mounts;
pub mod nfs;
mod sandbox;
pub mod schema;
pub mod sys;

use std::{
    thread,
    time::{Duration, Instant},
};

pub use api::{Api, Reply, encoded};
pub use daemon::{Daemon, binary};
pub use sandbox::Sandbox;

/// Only a failing test waits this long. It is generous, for emulated guests.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until `look` finds something, and gives that.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let (started, mut pause) = (Instant::now(), Duration::from_millis(1));
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()));
}
