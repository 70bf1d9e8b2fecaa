//! Says which calls are retries of each other, and whether their pace makes a storm.

use std::{collections::VecDeque, time::Duration};

use mountscope_model::event::{Call, Caller, Monotonic, Syscall, Text};

/// The pace is judged over this many failures. The last five intervals between them are compared with
/// the five before.
pub const WINDOW: usize = 11;
/// Retries that are further apart than this on average are no storm.
const MAX_INTERVAL: Duration = Duration::from_secs(2);
/// A quick handful of tries is harmless. To be a storm, the failures must last this long.
const MIN_STORM: Duration = Duration::from_secs(1);
/// This many failures are enough for a storm, however quickly they came.
const SURELY_A_STORM: u64 = 50;

/// What is being retried. The caller is no part of it, because each try is often a new `mount` process.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Attempted {
    /// The namespace's number, and the time of its creation.
    namespace: (u32, Option<Monotonic>),
    pub syscall: Syscall,
    /// The call's target. A call that has none is known by its source or its filesystem type.
    what: Option<Text>,
}

impl Attempted {
    pub fn by(call: &Call) -> Self {
        let mut given = [&call.target, &call.source, &call.fstype].into_iter().flatten();
        let what = given.find(|text| !text.is_empty());
        // A descriptor's number says nothing, so its path is used. An absolute path is taken as written,
        // since it is resolved only when the call succeeds.
        let is_indirect =
            what.is_some_and(|path| !path.starts_with(b"/") || path.starts_with(b"/proc/"));
        let what = call.resolved_target.as_ref().filter(|_| is_indirect).or(what).cloned();
        Self { namespace: (call.mnt_ns, call.ns_born), syscall: call.syscall, what }
    }
}

/// The failures of one call, with no success between them.
pub struct Streak {
    /// Who made the first of them.
    pub caller: Caller,
    began: Monotonic,
    pub count: u64,
    /// The times of the latest failures.
    latest: VecDeque<Monotonic>,
}

impl Streak {
    pub fn new(caller: Caller, began: Monotonic) -> Self {
        Self { caller, began, count: 0, latest: VecDeque::new() }
    }

    pub fn add_failure(&mut self, time: Monotonic) {
        self.count += 1;
        self.latest.push_back(time);
        self.latest.drain(..self.latest.len().saturating_sub(WINDOW));
    }

    pub fn last_failure(&self) -> Option<Monotonic> {
        self.latest.back().copied()
    }

    /// The mean interval between the latest failures, if they amount to a storm.
    pub fn steady_interval(&self) -> Option<Duration> {
        let first = *self.latest.front()?;
        let middle = *self.latest.get(WINDOW / 2)?;
        let last = *self.latest.get(WINDOW - 1)?;
        let earlier = middle - first;
        let later = last - middle;
        let interval = (last - first) / (WINDOW as u32 - 1);
        let has_lasted = last - self.began >= MIN_STORM || self.count >= SURELY_A_STORM;
        (has_lasted && later <= earlier * 3 / 2 && interval <= MAX_INTERVAL).then_some(interval)
    }
}
