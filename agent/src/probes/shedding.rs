//! Collects the counts of the calls that the probes have left out of a flood.
//!
//! The probes only add to those counts. This file remembers how much of each it has passed on.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use mountscope_abi::{Counter, Shed, ShedKey};

use super::{decode::tasks::Processes, object::Object};
use crate::{
    event::{CallError, Process, Syscall},
    sys::shared::Words,
};

/// A count that has not grown for this long is removed from the kernel's map.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(10);

/// Calls of one kind that were counted in the kernel instead of being reported.
pub struct ShedCalls {
    /// The process that made the first of them.
    pub process: Arc<Process>,
    pub syscall: Syscall,
    pub error: Option<CallError>,
    pub count: u64,
    pub total_ns: u64,
}

pub struct Shedding {
    counters: Words,
    /// The sum of all counts, as of the previous look.
    total: u64,
    /// Each entry as it was when it had last grown, and when that was.
    passed_on: HashMap<ShedKey, (Shed, Instant)>,
}

impl Shedding {
    pub fn new(counters: Words) -> Self {
        Self { counters, total: 0, passed_on: HashMap::default() }
    }

    /// The calls that were shed since this was last called. Without a flood it makes no syscall.
    pub fn take_new(&mut self, object: &mut Object, tasks: &mut impl Processes) -> Vec<ShedCalls> {
        let (total, mut new) = (self.counters.get(Counter::Shed as usize), Vec::new());
        let has_grown = std::mem::replace(&mut self.total, total) != total;
        for (key, now) in if has_grown { object.entries::<ShedKey, Shed>("SHED") } else { vec![] } {
            let (count, total_ns) =
                self.passed_on.get(&key).map_or((0, 0), |(it, _)| (it.count, it.total_ns));
            let Some(syscall) = Syscall::from_code(key.syscall).filter(|_| now.count > count)
            else {
                continue;
            };
            self.passed_on.insert(key, (now, Instant::now()));
            new.push(ShedCalls {
                process: tasks.process(&now.task),
                syscall,
                error: (key.errno != 0).then(|| CallError::from_kernel(key.errno as i32)),
                count: now.count - count,
                total_ns: now.total_ns.saturating_sub(total_ns),
            });
        }
        for (key, _) in self.passed_on.extract_if(|_, (_, grew)| grew.elapsed() > FORGOTTEN_AFTER) {
            object.remove::<ShedKey, Shed>("SHED", key);
        }
        new
    }
}
