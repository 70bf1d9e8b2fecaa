//! Lets one piece of code be a probe on a kernel function, whichever way the kernel can attach it.
//!
//! fentry and fexit programs are the cheapest, but not every kernel or host has them. kprobes and their
//! return probes are the alternative. [`on_entry`] and [`on_exit`] make both kinds of program from one
//! function. The agent finds each by its name, which is that function's with the kind appended.

use aya_ebpf::{
    EbpfContext,
    macros::map,
    maps::LruHashMap,
    programs::{FEntryContext, FExitContext, ProbeContext, RetProbeContext},
};
use mountscope_abi::FUNCTION_ARGUMENTS;

use super::kernel::{Address, current_tid, entry, setting};

/// A return probe cannot see its function's arguments, so a kprobe saves them here. The key is the
/// thread's id, with a number that stands for the probe.
#[map]
static SAVED_ARGUMENTS: LruHashMap<u64, [u64; FUNCTION_ARGUMENTS]> =
    LruHashMap::with_max_entries(16_384, 0);

/// The call of a kernel function that a probe is on.
pub trait Arguments {
    fn argument(&self, index: usize) -> Address;

    /// Like [`Self::argument`], and faster under fexit. But the verifier then checks how the value is
    /// used against the function's signature.
    #[inline(always)]
    fn typed_argument(&self, index: usize) -> Address {
        self.argument(index)
    }
}

/// A call of a kernel function that is returning.
pub trait Outcome {
    /// What the function returns. `parameters` is how many it has.
    fn result(&self, parameters: usize) -> u64;
}

/// Reads a word of a program's context in a way that the verifier does not check. So one program can be
/// attached to functions of any signature, on any architecture.
#[inline(always)]
fn word(context: &impl EbpfContext, offset: u64) -> u64 {
    Address(context.as_ptr() as u64).plus(offset).load()
}

impl Arguments for FEntryContext {
    #[inline(always)]
    fn argument(&self, index: usize) -> Address {
        Address(word(self, index as u64 * 8))
    }
}

impl Arguments for FExitContext {
    #[inline(always)]
    fn argument(&self, index: usize) -> Address {
        Address(word(self, index as u64 * 8))
    }

    #[inline(always)]
    fn typed_argument(&self, index: usize) -> Address {
        Address(self.arg(index))
    }
}

impl Outcome for FExitContext {
    #[inline(always)]
    fn result(&self, parameters: usize) -> u64 {
        self.argument(parameters).0
    }
}

impl Arguments for ProbeContext {
    #[inline(always)]
    fn argument(&self, index: usize) -> Address {
        Address(word(self, setting(|settings| &settings.function_registers[index]).into()))
    }
}

impl Outcome for RetProbeContext {
    #[inline(always)]
    fn result(&self, _: usize) -> u64 {
        word(self, setting(|settings| &settings.result_register).into())
    }
}

/// The context of a return probe, with the arguments that were saved for it.
pub struct Resumed {
    context: RetProbeContext,
    arguments: [u64; FUNCTION_ARGUMENTS],
}

impl Resumed {
    #[inline(always)]
    pub fn save(context: &ProbeContext, probe: u32) {
        let arguments: [u64; FUNCTION_ARGUMENTS] =
            core::array::from_fn(|index| context.argument(index).0);
        let _ = SAVED_ARGUMENTS.insert(key(probe), &arguments, 0);
    }

    #[inline(always)]
    pub fn take(context: RetProbeContext, probe: u32) -> Option<Self> {
        let arguments = *entry(SAVED_ARGUMENTS.get_ptr_mut(key(probe)))?;
        let _ = SAVED_ARGUMENTS.remove(key(probe));
        Some(Self { context, arguments })
    }
}

impl Arguments for Resumed {
    #[inline(always)]
    fn argument(&self, index: usize) -> Address {
        Address(self.arguments[index])
    }
}

impl Outcome for Resumed {
    #[inline(always)]
    fn result(&self, parameters: usize) -> u64 {
        self.context.result(parameters)
    }
}

#[inline(always)]
fn key(probe: u32) -> u64 {
    u64::from(probe) << 32 | u64::from(current_tid())
}

/// A number that stands for a probe: a hash of its name.
pub const fn number_of(name: &[u8]) -> u32 {
    match name {
        [first, rest @ ..] => number_of(rest).wrapping_mul(31).wrapping_add(*first as u32),
        [] => 0,
    }
}

/// Defines one program, which runs `$body`.
macro_rules! program {
    ($name:ident, $kind:ident, $suffix:ident, |$context:ident: $type:ident| $body:expr) => {
        #[aya_ebpf::macros::$kind]
        fn ${concat($name, $suffix)}($context: aya_ebpf::programs::$type) -> u32 {
            $body;
            0
        }
    };
}

/// Makes programs that run the function `$name` when a kernel function is entered.
macro_rules! on_entry {
    ($name:ident) => {
        const _: () = {
            use $crate::shared::functions::program;
            program!($name, fentry, _fentry, |call: FEntryContext| $name(&call));
            program!($name, kprobe, _kprobe, |call: ProbeContext| $name(&call));
        };
    };
}

/// Makes programs that run the function `$name` when a kernel function returns. If it reads that
/// function's arguments, name the counter of the reports that are lost when those were not saved.
macro_rules! on_exit {
    ($name:ident) => {
        const _: () = {
            use $crate::shared::functions::program;
            program!($name, fexit, _fexit, |call: FExitContext| $name(&call));
            program!($name, kretprobe, _kretprobe, |call: RetProbeContext| $name(&call));
        };
    };
    ($name:ident, arguments or $counter:ident) => {
        const _: () = {
            use $crate::shared::functions::{Resumed, number_of, program};
            const PROBE: u32 = number_of(stringify!($name).as_bytes());
            program!($name, fexit, _fexit, |call: FExitContext| $name(&call));
            program!($name, kprobe, _kprobe, |call: ProbeContext| Resumed::save(&call, PROBE));
            program!($name, kretprobe, _kretprobe, |call: RetProbeContext| {
                match Resumed::take(call, PROBE) {
                    Some(call) => $name(&call),
                    None => $crate::shared::output::count(mountscope_abi::Counter::$counter),
                }
            });
        };
    };
}

pub(crate) use {on_entry, on_exit, program};
