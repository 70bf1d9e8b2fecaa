//! Copies words of the kernel's memory for the agent, which runs these programs itself.
//!
//! The kernel shows some facts nowhere else, such as whether a filesystem is frozen. These programs
//! know no struct. The agent works out the addresses from BTF, so that they serve every filesystem,
//! also one whose module is loaded later.

use aya_ebpf::{
    bindings::BPF_F_MMAPABLE,
    helpers::generated::bpf_map_lookup_percpu_elem,
    macros::{map, raw_tracepoint},
    maps::{Array, PerCpuArray},
    programs::RawTracePointContext,
};
use mountscope_abi::WORDS_AT_ONCE;

use crate::shared::kernel::{Address, current, entry};

/// The agent has this mapped. It puts its question here, and finds the answer here.
#[map]
static WORDS: Array<[u64; WORDS_AT_ONCE]> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// Holds nothing. Where its copies lie tells the agent where each CPU keeps its own variables.
#[map]
static CPU_MARK: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// Replaces each address in `WORDS` with the word at that address. The argument is their number.
#[raw_tracepoint]
fn read_words(ctx: RawTracePointContext) -> i32 {
    let count: u64 = ctx.arg(0);
    let Some(words) = entry(WORDS.get_ptr_mut(0)) else { return 0 };
    for (index, word) in words.iter_mut().enumerate() {
        if index as u64 >= count {
            break;
        }
        *word = Address(*word).load();
    }
    0
}

/// Fills `WORDS` with the nodes of a linked list, up to the first that is null or is the third
/// argument. The first two arguments are a node, and the offset of the link within a node.
#[raw_tracepoint]
fn follow_links(ctx: RawTracePointContext) -> i32 {
    let mut node: u64 = ctx.arg(0);
    let link: u64 = ctx.arg(1);
    let end: u64 = ctx.arg(2);
    let Some(words) = entry(WORDS.get_ptr_mut(0)) else { return 0 };
    for word in words {
        node = Address(node).plus(link).load();
        *word = node;
        if node == 0 || node == end {
            break;
        }
    }
    0
}

/// Gives the two addresses from which the agent finds all others: of its own task, and of `CPU_MARK`.
#[raw_tracepoint]
fn find_anchors(_: RawTracePointContext) -> i32 {
    if let Some(words) = entry(WORDS.get_ptr_mut(0)) {
        words[0] = current().0;
        words[1] = core::ptr::from_ref(&CPU_MARK) as u64;
    }
    0
}

/// Gives the address of one CPU's copy of `CPU_MARK`, or zero if there is no such CPU. The argument is
/// the CPU's number. Needs Linux 5.19.
#[raw_tracepoint]
fn find_cpu_mark(ctx: RawTracePointContext) -> i32 {
    let map = core::ptr::from_ref(&CPU_MARK).cast_mut().cast();
    let key = 0u32;
    // SAFETY: `PerCpuArray` wraps the map's definition, and the key outlives the call.
    let copy = unsafe { bpf_map_lookup_percpu_elem(map, (&raw const key).cast(), ctx.arg(0)) };
    if let Some(words) = entry(WORDS.get_ptr_mut(0)) {
        words[0] = copy as u64;
    }
    0
}
