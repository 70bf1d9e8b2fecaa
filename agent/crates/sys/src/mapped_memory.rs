//! Memory of BPF maps that is mapped into this process, and so is read and written without a
//! syscall: the positions of a ring buffer, which aya does not expose, and the values of an array.

use std::{
    num::NonZeroUsize,
    os::fd::BorrowedFd,
    ptr::NonNull,
    sync::atomic::{AtomicU64, Ordering, fence},
};

use nix::{
    errno::Errno,
    sys::mman::{MapFlags, ProtFlags, mmap, munmap},
};

/// How many 64-bit words are mapped. They fit in the smallest page of any architecture.
const WORDS: usize = 512;
const BYTES: NonZeroUsize = NonZeroUsize::new(WORDS * size_of::<u64>()).unwrap();

struct Page(NonNull<[AtomicU64; WORDS]>);

// SAFETY: the mapping belongs to no thread, and is only used atomically.
unsafe impl Send for Page {}

impl Page {
    fn map(map: BorrowedFd<'_>, offset: usize, protection: ProtFlags) -> Result<Self, Errno> {
        let offset = offset as libc::off_t;
        // SAFETY: a new mapping, wherever the kernel likes, disturbs no other.
        let page = unsafe { mmap(None, BYTES, protection, MapFlags::MAP_SHARED, map, offset) }?;
        Ok(Self(page.cast()))
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: the page is mapped until drop.
        &(unsafe { self.0.as_ref() })[index]
    }

    fn get(&self, index: usize) -> u64 {
        // Rust allows only relaxed atomic loads on read-only memory, so a fence gives the ordering.
        let value = self.word(index).load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        value
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference into it outlives `self`.
        let _ = unsafe { munmap(self.0.cast(), BYTES.get()) };
    }
}

/// How many bytes have ever been read from a ring buffer, or been reserved in it. It only grows.
pub struct Position(Page);

impl Position {
    pub fn of_consumer(ring: BorrowedFd<'_>) -> Result<Self, Errno> {
        Page::map(ring, 0, ProtFlags::PROT_READ).map(Self)
    }

    /// The producers' position. It includes records that are reserved but not yet written.
    pub fn of_producer(ring: BorrowedFd<'_>) -> Result<Self, Errno> {
        Page::map(ring, rustix::param::page_size(), ProtFlags::PROT_READ).map(Self)
    }

    pub fn get(&self) -> usize {
        self.0.get(0) as usize
    }
}

/// The first values of an array of `u64` that was made with `BPF_F_MMAPABLE`.
pub struct Words(Page);

impl Words {
    pub fn of(array: BorrowedFd<'_>) -> Result<Self, Errno> {
        Page::map(array, 0, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE).map(Self)
    }

    pub fn get(&self, index: usize) -> u64 {
        self.0.get(index)
    }

    pub fn set(&self, index: usize, value: u64) {
        self.0.word(index).store(value, Ordering::SeqCst);
    }
}
