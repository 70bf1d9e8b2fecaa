//! Safe access to kernel memory and to the helpers that need `unsafe`.

use core::{
    ffi::c_void,
    intrinsics::{AtomicOrdering, atomic_xadd},
    mem::MaybeUninit,
};

use aya_ebpf::{helpers::generated as helpers, macros::map, maps::Array};
use mountscope_abi::{ABSENT, Family, Field, Offsets, Settings};

#[unsafe(no_mangle)]
// SAFETY: `Settings` is plain data, for which zeroes are valid.
static SETTINGS: Settings = unsafe { core::mem::zeroed() };

/// The offsets of the NFS fields. `SETTINGS` cannot change once the probes are loaded, and the
/// sunrpc module may be loaded later than that, so these offsets are in a map.
#[map]
static LATE_OFFSETS: Array<Offsets> = Array::with_max_entries(1, 0);

/// Reads a setting. The loader overwrites `SETTINGS`, so the read is volatile: otherwise the
/// compiler would assume that they are all zero.
#[inline(always)]
pub fn setting<T: Copy + 'static>(pick: impl FnOnce(&'static Settings) -> &'static T) -> T {
    fresh(pick(&SETTINGS))
}

/// Reads memory again, even if the compiler believes that it knows the value.
#[inline(always)]
pub fn fresh<T: Copy>(place: &T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { core::ptr::read_volatile(place) }
}

#[inline(always)]
pub fn offset(field: Field) -> u64 {
    if Field::ALL[field as usize].1 == Family::Nfs {
        return LATE_OFFSETS.get(0).map_or(0, |offsets| offsets[field as usize].into());
    }
    setting(|settings| &settings.offsets[field as usize]).into()
}

#[inline(always)]
pub fn has(field: Field) -> bool {
    offset(field) != u64::from(ABSENT)
}

/// An address in the kernel. Reading a bad one gives zeroes.
#[derive(Clone, Copy, Eq, PartialEq)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
    pub const NULL: Self = Self(0);

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub fn plus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    #[inline(always)]
    pub fn member(self, field: Field) -> Self {
        self.plus(offset(field))
    }

    /// The address of the struct whose member `field` is at this address, like C's `container_of`.
    #[inline(always)]
    pub fn container(self, field: Field) -> Self {
        Self(self.0.wrapping_sub(offset(field)))
    }

    #[inline(always)]
    pub fn load<T: Integers>(self) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper checks the source and fills all of `value`, with zeroes on failure.
        unsafe {
            helpers::bpf_probe_read_kernel(
                value.as_mut_ptr().cast(),
                size_of::<T>() as u32,
                self.0 as *const c_void,
            );
            value.assume_init()
        }
    }

    #[inline(always)]
    pub fn read<T: Integers>(self, field: Field) -> T {
        self.member(field).load()
    }

    /// Reads the pointer in the member `field`.
    #[inline(always)]
    pub fn follow(self, field: Field) -> Self {
        Self(self.read(field))
    }

    /// Copies the string at this address, and gives its length with the NUL.
    #[inline(always)]
    pub fn copy_string(self, into: &mut [u8]) -> i64 {
        // SAFETY: the helper checks the source, and writes no more than `into` holds.
        unsafe {
            helpers::bpf_probe_read_kernel_str(
                into.as_mut_ptr().cast(),
                into.len() as u32,
                self.0 as *const c_void,
            )
        }
    }
}

/// An address in the calling process.
#[derive(Clone, Copy)]
pub struct UserAddress(pub u64);

impl UserAddress {
    #[inline(always)]
    pub fn load_into<T: Integers>(self, value: &mut T) {
        // SAFETY: the helper checks the source, and any bytes make a valid `T`.
        unsafe {
            helpers::bpf_probe_read_user(
                (&raw mut *value).cast(),
                size_of::<T>() as u32,
                self.0 as *const c_void,
            )
        };
    }

    #[inline(always)]
    pub fn copy_bytes(self, into: &mut [u8]) {
        // SAFETY: the helper checks the source, and writes no more than `into` holds.
        unsafe {
            helpers::bpf_probe_read_user(
                into.as_mut_ptr().cast(),
                into.len() as u32,
                self.0 as *const c_void,
            )
        };
    }

    /// Copies the string at this address, and gives its length with the NUL, or an errno.
    #[inline(always)]
    pub fn copy_string(self, into: &mut [u8]) -> i64 {
        // SAFETY: the helper checks the source, and writes no more than `into` holds.
        unsafe {
            helpers::bpf_probe_read_user_str(
                into.as_mut_ptr().cast(),
                into.len() as u32,
                self.0 as *const c_void,
            )
        }
    }

    /// The first bytes of the string at this address, as words that are filled up with zeroes.
    #[inline(always)]
    pub fn start_of_string<const N: usize>(self) -> Option<[u64; N]> {
        let mut words = [0; N];
        self.copy_words(&mut words).map(|()| words.each_ref().map(fresh))
    }

    /// The same into words that exist already, and are to be read with [`fresh`]. That takes half as much of the
    /// stack, of which a whole chain of calls has 512 bytes.
    #[inline(always)]
    pub fn copy_words(self, words: &mut [u64]) -> Option<()> {
        // SAFETY: any bytes make valid words, and the slice covers exactly these.
        let bytes =
            unsafe { core::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), words.len() * 8) };
        (self.copy_string(bytes) > 0).then_some(())
    }
}

/// Copies a struct a word at a time. The compiler's own copy of a large one goes byte by byte, which is
/// slow to run and to verify.
#[inline(always)]
pub fn copy<T: Copy>(to: &mut T, from: &T) {
    const { assert!(align_of::<T>() == 8) };
    let to = core::ptr::from_mut(to).cast::<u64>();
    let from = core::ptr::from_ref(from).cast::<u64>();
    for word in 0..size_of::<T>() / 8 {
        // SAFETY: both are valid for a whole `T`, which is aligned to words.
        unsafe { to.add(word).write_volatile(from.add(word).read_volatile()) };
    }
}

/// Types for which every bit pattern is a value.
pub trait Integers: Copy {}
impl Integers for u8 {}
impl Integers for u16 {}
impl Integers for u32 {}
impl Integers for u64 {}
impl<T: Integers, const N: usize> Integers for [T; N] {}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn current() -> Address {
    // SAFETY: the helper takes no arguments.
    Address(unsafe { helpers::bpf_get_current_task() })
}

/// The current thread's id in the initial pid namespace.
#[inline(always)]
pub fn current_tid() -> u32 {
    aya_ebpf::helpers::bpf_get_current_pid_tgid() as u32
}

/// The current process's id in the initial pid namespace.
#[inline(always)]
pub fn current_pid() -> u32 {
    (aya_ebpf::helpers::bpf_get_current_pid_tgid() >> 32) as u32
}

#[inline(always)]
pub fn add(counter: &mut u64, amount: i64) {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(counter, amount as u64) };
}

/// Borrows what a map lookup found.
#[inline(always)]
pub fn entry<T>(found: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: the kernel keeps a map's value allocated until the program has returned.
    found.map(|value| unsafe { &mut *value })
}

/// A word with a bit for each of these numbers, modulo 64. Testing it takes no branch for each.
pub const fn bits(numbers: &[u64]) -> u64 {
    match numbers {
        [first, rest @ ..] => 1 << (*first % 64) | bits(rest),
        [] => 0,
    }
}
