//! Counts the reports that never reached the agent, so that no loss is silent.
//!
//! The probes count what they could not send, as when the ring is full. The kernel counts how
//! often it skipped a probe. The agent counts the records that it could not decode. This file
//! adds those up.

use std::time::{Duration, Instant};

use mountscope_abi::Counter;
use mountscope_sys::mapped_memory::Words;

/// How often to ask the kernel about skipped probes, which takes a syscall for each program.
const SKIP_CHECK_PERIOD: Duration = Duration::from_secs(2);

/// How many reports of each kind were lost.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Losses {
    pub calls: u64,
    /// Reports of changes to mounts. After losing one, the table cannot be trusted.
    pub changes: u64,
    /// Reports that have no bearing on the table, such as of helpers and NFS timeouts.
    pub others: u64,
}

/// The counts that the probes keep. This is a trait so that tests need no kernel map.
pub trait ProbeCounters {
    fn count(&self, counter: Counter) -> u64;
}

impl ProbeCounters for Words {
    fn count(&self, counter: Counter) -> u64 {
        self.get(counter as usize)
    }
}

pub struct LossCounters<C = Words> {
    by_probes: C,
    /// How often the kernel had skipped a probe on a call, as of `skips_checked`.
    skipped_calls: u64,
    /// The kernel's count when the probes were attached. Daemons share their kprobes, and so that count.
    skipped_before: u64,
    skips_checked: Instant,
    /// Whether a probe has sent a record since then. The kernel skips a probe only while another is at work.
    has_been_busy: bool,
    malformed: u64,
    /// The total at the previous [`Self::take_new`].
    reported: Losses,
}

impl<C: ProbeCounters> LossCounters<C> {
    pub fn new(by_probes: C) -> Self {
        Self {
            by_probes,
            skipped_calls: 0,
            skipped_before: 0,
            skips_checked: Instant::now(),
            has_been_busy: false,
            malformed: 0,
            reported: Losses::default(),
        }
    }

    pub fn note_record(&mut self) {
        self.has_been_busy = true;
    }

    /// Updates the number of skipped probes on calls from `ask_kernel`, unless it is recent. A query cannot wait for
    /// that, since a skipped call may have changed a mount's flags.
    pub fn check_skipped_calls(&mut self, is_for_query: bool, ask_kernel: impl FnOnce() -> u64) {
        if is_for_query && self.has_been_busy || self.skips_checked.elapsed() >= SKIP_CHECK_PERIOD {
            self.has_been_busy = false;
            self.skipped_calls =
                self.skipped_calls.max(ask_kernel().saturating_sub(self.skipped_before));
            self.skips_checked = Instant::now();
        }
    }

    /// Leaves out the first `count` skipped probes, which were not ours.
    pub fn ignore_skipped_calls(&mut self, count: u64) {
        self.skipped_before = count;
    }

    /// Counts a record that could not be decoded. It may have told of a change, so it counts as one.
    pub fn count_malformed(&mut self) {
        self.malformed += 1;
    }

    /// All that was lost since the probes were loaded.
    pub fn total(&self) -> Losses {
        Losses {
            calls: self.by_probes.count(Counter::LostCalls) + self.skipped_calls,
            changes: self.by_probes.count(Counter::LostChanges) + self.malformed,
            others: self.by_probes.count(Counter::LostOthers),
        }
    }

    /// What was lost since this method was last called.
    pub fn take_new(&mut self) -> Losses {
        let total = self.total();
        let before = std::mem::replace(&mut self.reported, total);
        Losses {
            calls: total.calls.saturating_sub(before.calls),
            changes: total.changes - before.changes,
            others: total.others - before.others,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Counter, LossCounters, ProbeCounters};

    struct NothingLost;

    impl ProbeCounters for NothingLost {
        fn count(&self, _: Counter) -> u64 {
            0
        }
    }

    #[test]
    fn a_query_learns_at_once_of_probes_that_were_skipped_beside_a_record() {
        let mut losses = LossCounters::new(NothingLost);
        losses.note_record();
        losses.check_skipped_calls(true, || 3);
        assert_eq!(losses.take_new().calls, 3);
    }
}
