//! Collects the counts of the calls that the probes have dropped by their rate limit.
//!
//! The probes only add to those counts. This file remembers how much of each it has passed on.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytemuck::Zeroable;
use foldhash::HashMap;
use mountscope_abi::{Counter, Dropped, DroppedKey};
use mountscope_model::event::{CallError, Process, Syscall};
use mountscope_sys::mapped_memory::Words;

use crate::probes::shared::{object::Object, tasks::Processes};

/// A count that has not grown for this long is removed from the kernel's map.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(10);

/// Calls of one kind that were counted in the kernel instead of being reported.
pub struct DroppedCalls {
    /// The process that made the first of them.
    pub process: Arc<Process>,
    pub syscall: Syscall,
    pub error: Option<CallError>,
    pub count: u64,
    /// How long they took together.
    pub total: Duration,
}

pub struct DroppedCounts {
    counters: Words,
    /// The sum of all counts, as of the previous look.
    total: u64,
    /// Each entry as it was when it had last grown, and when that was.
    passed_on: HashMap<DroppedKey, (Dropped, Instant)>,
}

impl DroppedCounts {
    pub fn new(counters: Words) -> Self {
        Self { counters, total: 0, passed_on: HashMap::default() }
    }

    /// The calls that the rate limit has dropped since this was last called. Without a flood it makes no
    /// syscall.
    pub fn take_new(
        &mut self,
        object: &mut Object,
        tasks: &mut impl Processes,
    ) -> Vec<DroppedCalls> {
        let total = self.counters.get(Counter::Dropped as usize);
        let has_grown = std::mem::replace(&mut self.total, total) != total;
        let entries = if has_grown { object.entries("DROPPED_CALLS") } else { Vec::new() };
        let new = entries
            .into_iter()
            .filter_map(|(key, sums)| self.take_growth(key, sums, tasks))
            .collect();
        for (key, _) in self.passed_on.extract_if(|_, (_, grew)| grew.elapsed() > FORGOTTEN_AFTER) {
            object.remove::<DroppedKey, Dropped>("DROPPED_CALLS", key);
        }
        new
    }

    /// What one entry of the map has gained since it was last passed on.
    fn take_growth(
        &mut self,
        key: DroppedKey,
        sums: Dropped,
        tasks: &mut impl Processes,
    ) -> Option<DroppedCalls> {
        let earlier =
            self.passed_on.get(&key).map_or_else(Dropped::zeroed, |(earlier, _)| *earlier);
        let syscall = Syscall::from_code(key.syscall).filter(|_| sums.count > earlier.count)?;
        self.passed_on.insert(key, (sums, Instant::now()));
        Some(DroppedCalls {
            process: tasks.process(&sums.task),
            syscall,
            error: (key.errno != 0).then(|| CallError::from_kernel(key.errno as i32)),
            count: sums.count - earlier.count,
            total: Duration::from_nanos(sums.total_ns.saturating_sub(earlier.total_ns)),
        })
    }
}
