//! Finds the threads that wait for a filesystem, and says for which, in what call and since when.
//!
//! The task iterator lists the sleepers. A lookup or a descriptor names most of their mounts at once. `stack` finds
//! the others among the pointers on a thread's stack, and `frames` keeps an idle thread from being blamed.

pub(super) mod clock;
mod frames;
mod paths;
mod stack;
mod verdict;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use mountscope_abi::{Sleeper, SleeperDetails, task_bits};
use mountscope_model::{
    event::{Process, Text},
    table::Dev,
};
use mountscope_sys::clock::{Monotonic, monotonic};

use self::{frames::Frames, verdict::Look};
use super::Kernel;
use crate::probes::{FileSyscall, ProbeError, blocked::TaskIterator};

/// A scan leaves the rest of its new sleeps for the next one after this long. The next one must list the threads
/// again, so where that is slow, the limit is a multiple of the time that it has taken.
const MAX_SCAN_TIME: Duration = Duration::from_millis(40);
const SCAN_TIME_PER_LISTING: u32 = 8;
/// A sleep that names no mount is not searched for one before it has lasted this long.
const MIN_SEARCHED_AGE: Duration = Duration::from_millis(5);

/// One sleep of a thread, in which it waits for a filesystem.
#[derive(Clone, Debug)]
pub struct Wait {
    /// The thread's id in the initial pid namespace, and how often it has gone to sleep.
    pub thread: u32,
    pub sleeps: u64,
    /// This stays the same while the thread is in one call, and mostly differs for its next.
    pub call: u64,
    /// The CPU time that the thread had used when it went to sleep.
    pub runtime: Duration,
    pub since: Monotonic,
    pub process: Arc<Process>,
    pub syscall: Option<&'static str>,
    pub activity: Activity,
    /// Whether SIGKILL would end the wait.
    pub is_killable: bool,
    /// Whether the thread has been killed or is exiting, and has only this to finish.
    pub is_dying: bool,
    /// Where it may be waiting, the likeliest first. There is at least one.
    pub places: Vec<Place>,
    pub basis: Basis,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Activity {
    Call,
    PageFault,
    Exit,
}

/// How well the place of a wait is known, the best first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Basis {
    Certain,
    /// Its call names the mount. The wait is too young to have been confirmed, and has no path yet.
    Unconfirmed,
    /// Its stack points to a filesystem of the type in whose code it sleeps, or to the mapping on which it faults.
    Likely,
    /// Its stack points there, but that may be left from an earlier call.
    Possible,
}

#[derive(Clone, Debug)]
pub struct Place {
    pub dev: Dev,
    pub fstype: Text,
    /// The id of the mount, which may be in another namespace or in none.
    pub mount: Option<u32>,
    /// The file, as the thread sees it. In a detached mount, this starts from that mount's root.
    pub path: Option<Text>,
}

pub struct Scan {
    pub waits: Vec<Arc<Wait>>,
    /// If there was no time for some sleeps, the next scan goes on with them.
    pub is_complete: bool,
}

/// A sleep that the iterator has reported, be it a wait for a filesystem or not.
struct Sleep {
    sleeper: Sleeper,
    /// This is dropped once the sleep has been examined.
    details: Option<Box<SleeperDetails>>,
    /// It had not begun at this time.
    not_before: Monotonic,
    since: Option<Monotonic>,
    wait: Option<Arc<Wait>>,
}

pub struct WaitFinder {
    iterator: TaskIterator,
    kernel: Kernel,
    sleeps: HashMap<u32, Sleep>,
    previous_scan: Monotonic,
}

impl WaitFinder {
    pub fn new(iterator: TaskIterator, kernel: Kernel) -> Result<Self, ProbeError> {
        kernel
            .lock()
            .layouts
            .sleeps
            .get()
            .ok_or(ProbeError::Missing("task_struct that we can read"))?;
        Ok(Self { iterator, kernel, sleeps: HashMap::default(), previous_scan: Monotonic::ZERO })
    }

    /// The waits that have lasted for `confirm_from` get their paths, and a confirmation of their mounts.
    pub fn scan(&mut self, confirm_from: Duration) -> Result<Scan, ProbeError> {
        let began = monotonic();
        let listed = self.iterator.list()?;
        let not_before = std::mem::replace(&mut self.previous_scan, began);
        let mut before = std::mem::take(&mut self.sleeps);
        let mut is_complete = true;
        for (sleeper, details) in listed {
            let thread = sleeper.global_tid;
            let known =
                before.remove(&thread).filter(|known| known.sleeper.sleeps == sleeper.sleeps);
            let sleep = match (known, details) {
                (Some(known), _) => Sleep { sleeper, ..known },
                (None, details @ Some(_)) => {
                    Sleep { sleeper, details, not_before, since: None, wait: None }
                }
                (None, None) => {
                    self.iterator.forget(thread);
                    self.previous_scan = Monotonic::ZERO;
                    is_complete = false;
                    continue;
                }
            };
            self.sleeps.insert(thread, sleep);
        }
        let limit = ((monotonic() - began) * SCAN_TIME_PER_LISTING)
            .clamp(MAX_SCAN_TIME, 10 * MAX_SCAN_TIME);
        is_complete &= self.examine_new(confirm_from, Instant::now() + limit).is_some();
        for sleep in self.sleeps.values_mut() {
            let is_dying = is_dying(&sleep.sleeper);
            if let Some(wait) = sleep.wait.as_mut().filter(|wait| wait.is_dying != is_dying) {
                Arc::make_mut(wait).is_dying = is_dying;
            }
        }
        let waits = self.sleeps.values().filter_map(|sleep| sleep.wait.clone()).collect();
        Ok(Scan { waits, is_complete })
    }

    /// Gives `None` if some are left.
    fn examine_new(&mut self, confirm_from: Duration, deadline: Instant) -> Option<()> {
        let mut new = self.sleeps.values_mut().filter(|sleep| sleep.details.is_some()).peekable();
        if new.peek().is_none() {
            return Some(());
        }
        let iterator = &mut self.iterator;
        self.kernel.look(|layouts, superblocks, reading, _| {
            let mut look = Look::new(layouts, superblocks, reading, iterator)?;
            for sleep in new {
                if Instant::now() >= deadline {
                    return None;
                }
                look.examine(sleep, confirm_from);
            }
            Some(())
        })
    }
}

fn is_dying(sleeper: &Sleeper) -> bool {
    sleeper.is_killed != 0 || sleeper.flags & task_bits::EXITING != 0
}

/// What a thread is doing, and in which syscall. The registers of one that exits still show its last.
fn activity(sleeper: &Sleeper, frames: &Frames) -> (Activity, Option<FileSyscall>) {
    if sleeper.flags & task_bits::EXITING != 0 {
        return (Activity::Exit, None);
    }
    let is_own = sleeper.flags & task_bits::IO_WORKER == 0;
    let syscall = FileSyscall::numbered(sleeper.syscall).filter(|_| is_own);
    (if frames.is_in_page_fault { Activity::PageFault } else { Activity::Call }, syscall)
}
