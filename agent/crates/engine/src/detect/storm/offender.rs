//! Counts one caller's failures in all places, and sets them off against its successes.

use foldhash::HashMap;
use mountscope_bpf::probes::calls::DroppedCalls;
use mountscope_model::event::{Monotonic, Syscall};

use super::streak::WINDOW;

/// What is known of a caller that has been failing.
#[derive(Default)]
pub struct Offender {
    /// How many streaks it has, and how often it has failed in all.
    pub places: usize,
    pub count: u64,
    /// When it last failed, and when it was last seen in a storm.
    pub latest: Monotonic,
    pub latest_storm: Monotonic,
    /// For each syscall, how many failures its recent successes still explain. The order of the calls
    /// in a flood is not known, so only this tells busy work from retries that get nowhere.
    explained: HashMap<Syscall, u64>,
}

impl Offender {
    pub fn add_success(&mut self, syscall: Syscall) {
        // This many failures between two successes are one too few for a storm.
        *self.explained.entry(syscall).or_default() += WINDOW as u64 - 1;
    }

    /// Sets the failures off against the recent successes, and says whether those sufficed.
    pub fn explain(&mut self, dropped: &DroppedCalls) -> bool {
        let Some(explained) = self.explained.get_mut(&dropped.syscall) else { return false };
        let suffices = *explained >= dropped.count;
        *explained = explained.saturating_sub(dropped.count);
        suffices
    }

    pub fn halve_successes(&mut self) {
        self.explained.values_mut().for_each(|explained| *explained /= 2);
    }
}
