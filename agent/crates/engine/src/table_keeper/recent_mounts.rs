//! Remembers the latest mounts and unmounts, to tell whether a path still leads where it did a moment ago.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use mountscope_model::{
    event::Time,
    table::{Cause, Change, Mount},
};
use mountscope_sys::clock::{Monotonic, Now};

const MAX_KEPT: usize = 1024;

#[derive(Default)]
pub struct RecentMounts(VecDeque<(Arc<Mount>, Monotonic)>);

impl RecentMounts {
    pub fn note_change(&mut self, change: &Change, cause: &Cause, now: Now) {
        let age = match (change, cause.time) {
            // A new mount of unknown age may have been in use for a while, so it must not count as a later change.
            (Change::Changed { .. }, _) | (Change::Added(_), None) => return,
            (Change::Removed(_), None) => 0,
            (_, Some(time)) => Time::from(now.wall).0.saturating_sub(time.0),
        };
        if self.0.len() == MAX_KEPT {
            self.0.pop_front();
        }
        let time = now.monotonic - Duration::from_nanos(age.try_into().unwrap_or(0));
        self.0.push_back((change.entry().mount.clone(), time));
    }

    /// The mounts that have come or gone after this time.
    pub fn since(&self, since: Monotonic) -> Vec<Arc<Mount>> {
        self.0.iter().filter(|(_, time)| *time > since).map(|(mount, _)| mount.clone()).collect()
    }
}
