//! Goes over every mount, a slice at a time, to find the changes that no event shows.

use std::time::{Duration, Instant};

use super::Budget;
use crate::table::{Table, Uid};

/// About a millisecond of work.
const SLICE: usize = 256;

pub struct Sweep {
    pending: Vec<Uid>,
    cost: Duration,
    routine: Budget,
    /// A call changed a mount, and it is not known which.
    wanted: bool,
    when_wanted: Budget,
    /// Queries must wait for the sweep that is under way.
    urgent: bool,
}

impl Sweep {
    pub fn new() -> Self {
        Self {
            pending: Vec::new(),
            cost: Duration::ZERO,
            routine: Budget::for_healing(),
            wanted: false,
            when_wanted: Budget::new(20, Duration::ZERO),
            urgent: false,
        }
    }

    /// The whole table has been read at this cost, which puts off the next routine sweep.
    pub fn postpone(&mut self, cost: Duration) {
        self.routine.spend(cost);
    }

    pub fn request(&mut self) {
        self.wanted = true;
    }

    /// The mounts to refresh now: a slice if one is due, or all that a waiting query depends on.
    pub fn next_slice(&mut self, table: &Table, query_waits: bool) -> Vec<Uid> {
        let is_idle = self.pending.is_empty();
        if self.wanted && (query_waits || !self.urgent && self.when_wanted.is_due())
            || is_idle && !query_waits && self.routine.is_due()
        {
            self.pending = table.uids().collect();
            self.cost = Duration::ZERO;
            self.urgent = std::mem::take(&mut self.wanted);
            // An empty table has no slice whose cost would end the sweep.
            self.account(Duration::ZERO);
        }
        if self.pending.is_empty() || query_waits && !self.urgent {
            return Vec::new();
        }
        self.pending.split_off(if query_waits {
            0
        } else {
            self.pending.len().saturating_sub(SLICE)
        })
    }

    /// Books what refreshing that slice cost.
    pub fn account(&mut self, cost: Duration) {
        self.cost += cost;
        if self.pending.is_empty() {
            self.urgent = false;
            self.routine.spend(self.cost);
            self.when_wanted.spend(self.cost);
        }
    }

    pub fn next_turn(&self) -> Instant {
        match (self.pending.is_empty(), self.wanted) {
            (false, _) => Instant::now(),
            (true, true) => self.when_wanted.next(),
            (true, false) => self.routine.next(),
        }
    }
}
