//! The ring buffer through which all the probes send their records. Needs Linux 5.8.
//!
//! A position in the ring is the number of bytes that have passed through it. A probe first
//! reserves room for a record, which moves the writers' position, and then fills the record in.

use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{MapData, RingBuf};
use mountscope_abi::Counter;
use mountscope_sys::mapped_memory::{Position, Words};

use super::{error::ProbeError, object::Object};

pub struct Ring {
    buffer: RingBuf<MapData>,
    capacity: usize,
    written: Position,
    read: Position,
    /// Holds [`Counter::WakeAt`], from which the probes learn when to signal.
    counters: Words,
}

impl Ring {
    pub fn open(object: &mut Object, capacity: usize) -> Result<Self, ProbeError> {
        let buffer: RingBuf<MapData> = object.take_map("EVENTS")?;
        Ok(Self {
            written: Position::of_producer(buffer.as_fd()).map_err(ProbeError::Shared)?,
            read: Position::of_consumer(buffer.as_fd()).map_err(ProbeError::Shared)?,
            counters: object.shared_array("COUNTERS")?,
            capacity,
            buffer,
        })
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn wake_at(&mut self, bytes: usize) {
        self.counters.set(Counter::WakeAt as usize, bytes as u64);
    }

    pub fn wake_if_urgent(&mut self, is_wanted: bool) {
        self.counters.set(Counter::WakeIfUrgent as usize, is_wanted.into());
    }

    pub fn wake_for_routine(&mut self, is_wanted: bool) {
        self.counters.set(Counter::WakeForRoutine as usize, is_wanted.into());
    }

    pub fn urgent_records(&self) -> u64 {
        self.counters.get(Counter::Urgent as usize)
    }

    pub fn written(&self) -> usize {
        self.written.get()
    }

    pub fn read(&self) -> usize {
        self.read.get()
    }

    pub fn has_read(&self, position: usize) -> bool {
        self.read().wrapping_sub(position) as isize >= 0
    }

    /// Gives `take` each record that was reserved before this call, in order. It stops early at a
    /// record that a probe on another CPU is still filling in.
    pub fn drain(&mut self, mut take: impl FnMut(&[u8])) {
        let end = self.written();
        while !self.has_read(end)
            && let Some(bytes) = self.buffer.next()
        {
            take(&bytes);
        }
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.buffer.as_fd()
    }
}
