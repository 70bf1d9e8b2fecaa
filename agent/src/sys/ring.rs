//! How far a BPF ring buffer has been written and read, which aya does not tell.

use std::{
    num::NonZeroUsize,
    os::fd::BorrowedFd,
    ptr::NonNull,
    sync::atomic::{AtomicUsize, Ordering},
};

use nix::{
    errno::Errno,
    sys::mman::{MapFlags, ProtFlags, mmap, munmap},
    unistd::{SysconfVar, sysconf},
};

const WORD: NonZeroUsize = NonZeroUsize::new(size_of::<usize>()).unwrap();

/// A count of bytes that only grows.
pub struct Position(NonNull<AtomicUsize>);

// SAFETY: the mapping belongs to no thread, and is only read atomically.
unsafe impl Send for Position {}

impl Position {
    pub fn of_consumer(ring: BorrowedFd<'_>) -> Result<Self, Errno> {
        Self::map(ring, 0)
    }

    /// Counts records that are reserved but not yet written, too.
    pub fn of_producer(ring: BorrowedFd<'_>) -> Result<Self, Errno> {
        Self::map(ring, sysconf(SysconfVar::PAGE_SIZE)?.ok_or(Errno::EINVAL)?)
    }

    fn map(ring: BorrowedFd<'_>, offset: libc::off_t) -> Result<Self, Errno> {
        // SAFETY: a new mapping, wherever the kernel likes, disturbs no other.
        let page =
            unsafe { mmap(None, WORD, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, ring, offset) }?;
        Ok(Self(page.cast()))
    }

    pub fn get(&self) -> usize {
        // SAFETY: the page is mapped until drop, and a relaxed load is allowed on read-only memory.
        let position = unsafe { self.0.as_ref() }.load(Ordering::Relaxed);
        std::sync::atomic::fence(Ordering::Acquire);
        position
    }
}

impl Drop for Position {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference into it outlives `self`.
        let _ = unsafe { munmap(self.0.cast(), WORD.get()) };
    }
}
