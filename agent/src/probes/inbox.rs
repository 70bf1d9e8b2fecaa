//! Receives the probes' records: decodes each one, and keeps the count of those that were lost.

use super::{
    decode::{
        MountState, Record, decode,
        tasks::{Processes, Tasks},
    },
    losses::{LossCounters, ProbeCounters},
};
use crate::sys::{clock::Now, shared::Words};

pub struct Inbox<P = Tasks, C = Words> {
    pub tasks: P,
    pub losses: LossCounters<C>,
    /// The records that are decoded and not yet handed out, oldest first.
    waiting: Vec<Record>,
}

impl<P: Processes, C: ProbeCounters> Inbox<P, C> {
    pub fn new(tasks: P, counters: C) -> Self {
        Self { tasks, losses: LossCounters::new(counters), waiting: Vec::new() }
    }

    /// Decodes a record from the ring, and queues it for [`Self::take_records`].
    pub fn receive(&mut self, bytes: &[u8], now: Now) {
        match decode(bytes, &mut self.tasks, now) {
            Some(record) => self.waiting.push(record),
            None => tracing::error!("a probe sent a malformed record of {} bytes", bytes.len()),
        }
    }

    /// Decodes the reply of a program that was asked to describe a mount.
    pub fn receive_mount_reply(&mut self, bytes: &[u8], now: Now) -> Option<Box<MountState>> {
        match decode(bytes, &mut self.tasks, now) {
            Some(Record::Mount(state)) => Some(state),
            _ => None,
        }
    }

    pub fn take_records(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.waiting)
    }

    /// Undoes the latest [`Self::take_records`] for these records.
    pub fn put_back(&mut self, records: Vec<Record>) {
        self.waiting = records;
    }
}
