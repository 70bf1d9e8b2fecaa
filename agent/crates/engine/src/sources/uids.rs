//! Makes up a uid for a mount when the source does not have the kernel's unique id for it.
//!
//! A *uid* names one mount and is never reused, unlike the id in mountinfo. The kernel's unique ids
//! still name the same mounts after the daemon has restarted. The uids made here do not.

use std::{ops::Range, sync::LazyLock};

use mountscope_model::{event::Time, table::Uid};

/// The kernel counts its unique ids up from the start of this range. Ours lie above it.
const OF_KERNEL: Range<u64> = 1 << 31..1 << 48;

/// The lower bound of the uids that this process makes up.
static FIRST: LazyLock<u64> = LazyLock::new(|| Time::now().as_serial_number());

pub struct Uids(u64);

impl Uids {
    /// Counts up from the current time, so that a uid from before a restart cannot name a different
    /// mount after it.
    pub(super) fn new() -> Self {
        Self(LazyLock::force(&FIRST).to_owned().max(Time::now().as_serial_number()))
    }

    /// Returns the kernel's `unique_id` as a uid. If it is zero, the kernel gave none, and a new
    /// uid is made up.
    pub(super) fn unless_given(&mut self, unique_id: u64) -> Uid {
        if unique_id == 0 { self.next() } else { Uid(unique_id) }
    }

    pub(super) fn next(&mut self) -> Uid {
        self.0 += 1;
        Uid(self.0)
    }

    /// Whether a uid is the kernel's own unique id, and so names the same mount after a restart.
    pub fn survives_restart(uid: Uid) -> bool {
        OF_KERNEL.contains(&uid.0)
    }

    /// Whether `named`, which is not in the table, could be an earlier name of the mount that the
    /// table calls `present`.
    pub fn could_be_the_same(named: Uid, present: Uid) -> bool {
        let are_the_kernels = Self::survives_restart(named) && Self::survives_restart(present);
        let is_of_this_process = (*FIRST..=Time::now().as_serial_number()).contains(&named.0);
        !are_the_kernels && !is_of_this_process
    }
}
