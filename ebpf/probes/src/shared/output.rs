//! Sends records to the agent through the ring buffer, and counts those that are lost.
//!
//! A program's stack is too small for a record with paths, so records are built in a [`Buffer`].

use aya_ebpf::{
    bindings::{
        BPF_F_MMAPABLE, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, BPF_RB_RING_SIZE,
    },
    helpers::generated::bpf_ringbuf_output,
    macros::map,
    maps::{Array, PerCpuArray, RingBuf},
};
use mountscope_abi::{BATCHES_IN_RING, COUNTER_SLOTS, Counter, InFlight, RECORD_BYTES};

use super::kernel::{Address, add, entry, fresh};

/// All of the probes share this ring, so that records keep their order. The agent sets its size.
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(4096, 0);

/// The programs that the agent runs itself leave their answers in this ring.
#[map]
pub static REPLIES: RingBuf = RingBuf::with_byte_size(1 << 16, 0);

#[map]
static COUNTERS: Array<u64> = Array::with_max_entries(COUNTER_SLOTS, BPF_F_MMAPABLE);

/// Each CPU has two buffers, because a program that is using one can be preempted or interrupted by
/// another program.
#[map]
static BUFFERS: PerCpuArray<Buffer> = PerCpuArray::with_max_entries(2, 0);

pub const PATH_BYTES: usize = 4096;
pub const NAME_BYTES: usize = 256;

/// How soon the agent should see a record.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Urgency {
    /// It wakes the agent only as part of a full batch.
    Routine,
    /// It wakes an idle agent.
    Normal,
    /// It tells of a change about which the agent must ask the kernel before that is undone.
    Urgent,
}

impl Urgency {
    /// That of a record which belongs to this call.
    #[inline(always)]
    pub fn of(call: &InFlight) -> Self {
        if call.may_wait != 0 { Self::Routine } else { Self::Normal }
    }
}

#[inline(always)]
pub fn value_of(counter: Counter) -> u64 {
    entry(COUNTERS.get_ptr_mut(counter as u32)).map_or(0, |value| *value)
}

#[inline(always)]
pub fn count(counter: Counter) {
    if let Some(value) = entry(COUNTERS.get_ptr_mut(counter as u32)) {
        add(value, 1);
    }
}

/// The flags with which to send the next record to `EVENTS`. They say whether to wake the agent.
///
/// A wakeup costs the traced process an interrupt, so there is one only when the agent has asked for it
/// through [`Counter::WakeAt`] or [`Counter::WakeIfUrgent`]. If the agent asks just after this check, it
/// finds the record at its next tick.
#[inline(always)]
pub fn signal_flags(urgency: Urgency) -> u64 {
    if urgency == Urgency::Routine
        && EVENTS.query(BPF_RB_AVAIL_DATA.into())
            < EVENTS.query(BPF_RB_RING_SIZE.into()) / BATCHES_IN_RING
    {
        return BPF_RB_NO_WAKEUP.into();
    }
    if urgency == Urgency::Urgent {
        count(Counter::Urgent);
        if let Some(wanted @ 1..) = entry(COUNTERS.get_ptr_mut(Counter::WakeIfUrgent as u32)) {
            *wanted = 0;
            return BPF_RB_FORCE_WAKEUP.into();
        }
    }
    match entry(COUNTERS.get_ptr_mut(Counter::WakeAt as u32)) {
        Some(bytes) if *bytes != u64::MAX && EVENTS.query(BPF_RB_AVAIL_DATA.into()) >= *bytes => {
            *bytes = u64::MAX;
            BPF_RB_FORCE_WAKEUP.into()
        }
        _ => BPF_RB_NO_WAKEUP.into(),
    }
}

/// Sends a record of fixed size that is neither a call nor a change, or counts its loss.
#[inline(always)]
pub fn send_other<T>(fill: impl FnOnce(&mut T)) {
    let sent = Buffer::with(|buffer| {
        fill(buffer.start());
        buffer.send()
    });
    if !sent {
        count(Counter::LostOthers);
    }
}

/// Scratch space in which one record is built.
///
/// [Loops](crate::shared::loops) keep their state in `cursor`, `goal` and `root`.
#[repr(C)]
pub struct Buffer {
    users: u64,
    length: u64,
    pub cursor: Address,
    pub goal: Address,
    /// The dentry and the mount of the caller's root, for a loop that climbs up to it.
    pub root: [Address; 2],
    slot: u64,
    /// The record. There are `PATH_BYTES` to spare at the end, so that only the start of a write
    /// needs a bounds check.
    bytes: [u8; RECORD_BYTES + PATH_BYTES],
}

impl Buffer {
    /// Lends a buffer to `work` and returns its result. Returns false if no buffer is free.
    #[inline(always)]
    pub fn with(work: impl FnOnce(&mut Self) -> bool) -> bool {
        let Some(buffer) = Self::claim(0).or_else(|| Self::claim(1)) else {
            return false;
        };
        let done = work(buffer);
        add(&mut buffer.users, -1);
        done
    }

    #[inline(always)]
    fn claim(index: u32) -> Option<&'static mut Self> {
        let buffer = entry(BUFFERS.get_ptr_mut(index))?;
        add(&mut buffer.users, 1);
        if fresh(&buffer.users) == 1 {
            buffer.slot = index.into();
            return Some(buffer);
        }
        add(&mut buffer.users, -1);
        None
    }

    /// The number by which a global function can find this buffer.
    #[inline(always)]
    pub fn slot(&mut self) -> u64 {
        // This tells the compiler that from here on, a call may read or change the buffer.
        core::hint::black_box(self).slot
    }

    /// The buffer that a caller has lent through [`Self::slot`].
    #[inline(always)]
    pub fn in_slot(slot: u64) -> Option<&'static mut Self> {
        entry(BUFFERS.get_ptr_mut(slot as u32))
    }

    /// Starts a record with a zeroed `T`.
    #[inline(always)]
    pub fn start<T>(&mut self) -> &mut T {
        self.length = size_of::<T>() as u64;
        let words = self.bytes.as_mut_ptr().cast::<u64>();
        for word in 0..size_of::<T>() / 8 {
            // SAFETY: records are far smaller than `bytes`. The write is volatile because the
            // compiler would otherwise turn this loop into a memset that writes a byte at a time.
            unsafe { words.add(word).write_volatile(0) };
        }
        self.head()
    }

    #[inline(always)]
    pub fn head<T>(&mut self) -> &mut T {
        // SAFETY: `bytes` is aligned to eight, and records are plain data smaller than it.
        unsafe { &mut *self.bytes.as_mut_ptr().cast() }
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.length = 0;
    }

    #[inline(always)]
    pub fn length(&self) -> usize {
        fresh(&self.length) as usize
    }

    /// Appends up to `N` bytes. `write` fills them in, and returns how many it used. The result is
    /// false if `write` returns zero or an error, or if the buffer is full.
    #[inline(always)]
    pub fn push<const N: usize>(&mut self, write: impl FnOnce(&mut [u8; N]) -> i64) -> bool {
        const { assert!(N <= PATH_BYTES) };
        let at = self.length();
        if at >= RECORD_BYTES {
            return false;
        }
        // SAFETY: `at` is below `RECORD_BYTES`, and `bytes` has at least `N` more than that.
        let written = write(unsafe { &mut *self.bytes.as_mut_ptr().add(at).cast() });
        if written <= 0 {
            return false;
        }
        self.length = at as u64 + written as u64;
        true
    }

    /// Appends a kernel string, which is empty if it cannot be read.
    #[inline(always)]
    pub fn push_string<const N: usize>(&mut self, string: Address) -> bool {
        self.push::<N>(|room| {
            room[0] = 0;
            // Reading from a null pointer would do no harm, but the fault that it causes is slow.
            if string.is_null() { 1 } else { string.copy_string(room).max(1) }
        })
    }

    #[inline(always)]
    pub fn push_word(&mut self, word: u64) -> bool {
        self.push::<8>(|room| {
            *room = word.to_ne_bytes();
            8
        })
    }

    /// Sends the record to the agent. Returns false if the ring is full.
    #[inline(always)]
    pub fn send(&mut self) -> bool {
        self.send_as(Urgency::Normal)
    }

    #[inline(always)]
    pub fn send_as(&mut self, urgency: Urgency) -> bool {
        self.send_to(&EVENTS, signal_flags(urgency))
    }

    #[inline(always)]
    pub fn send_to(&mut self, ring: &RingBuf, flags: u64) -> bool {
        let length = self.length();
        if length > RECORD_BYTES + PATH_BYTES {
            return false;
        }
        let ring = core::ptr::from_ref(ring).cast_mut().cast();
        // SAFETY: `RingBuf` wraps the map's definition, and `length` is within `bytes`.
        unsafe {
            bpf_ringbuf_output(ring, self.bytes.as_mut_ptr().cast(), length as u64, flags) == 0
        }
    }
}
