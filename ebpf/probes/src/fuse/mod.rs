//! Counts and times the requests that each FUSE server completes. These tracepoints came with Linux 6.12.

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_NOEXIST},
    macros::{map, raw_tracepoint},
    maps::{Array, LruHashMap},
    programs::RawTracePointContext,
};
use mountscope_abi::{FUSE_STATE_SLOTS, FuseCounts, FuseState};

use crate::shared::kernel::{Address, add, bits, entry, now};

#[map]
static FUSE_STATE: Array<u64> = Array::with_max_entries(FUSE_STATE_SLOTS, BPF_F_MMAPABLE);

/// When each request was queued for its server, by its address.
#[map]
static FUSE_SENT: LruHashMap<u64, u64> = LruHashMap::with_max_entries(8192, 0);

#[map]
static FUSE_COUNTS: LruHashMap<u32, FuseCounts> = LruHashMap::with_max_entries(4096, 0);

const READ: u32 = 15;
const WRITE: u32 = 16;
/// The bytes that come before the data, in the reply to a read and in a write.
const READ_HEADER: u32 = 16;
const WRITE_HEADER: u32 = 80;
/// A bit for each opcode that is an operation: lookups, attributes, names, opens, reads, writes and fsync. Most
/// servers answer the others without their storage, which would hide its latency, and a lock may wait for ever.
const OPERATIONS: u64 =
    bits(&[1, 3, 4, 5, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 20, 27, 28, 35, 43, 44, 45, 52]);

#[inline(always)]
fn offset(which: FuseState) -> u64 {
    FUSE_STATE.get(which as u32).map_or(0, |offset| *offset)
}

#[raw_tracepoint]
fn fuse_request_send(ctx: RawTracePointContext) -> i32 {
    let _ = FUSE_SENT.insert(ctx.arg::<u64>(0), now(), 0);
    0
}

#[raw_tracepoint]
fn fuse_request_end(ctx: RawTracePointContext) -> i32 {
    let request = Address(ctx.arg(0));
    let sent = entry(FUSE_SENT.get_ptr_mut(request.0)).map_or(0, |sent| *sent);
    let _ = FUSE_SENT.remove(request.0);
    let owner = Address(request.plus(offset(FuseState::RequestOwner)).load());
    let connection = Address(owner.plus(offset(FuseState::OwnerConnection)).load());
    let dev: u32 = connection.plus(offset(FuseState::ConnectionDev)).load();
    if FUSE_COUNTS.get_ptr(dev).is_none() {
        let _ = FUSE_COUNTS.insert(dev, FuseCounts::default(), BPF_NOEXIST.into());
    }
    let Some(counts) = entry(FUSE_COUNTS.get_ptr_mut(dev)) else { return 0 };
    add(&mut counts.completed, 1);
    let [length, opcode] = request.plus(offset(FuseState::RequestHeader)).load::<[u32; 2]>();
    let [reply_length, error] = request.plus(offset(FuseState::ReplyHeader)).load::<[u32; 2]>();
    if sent != 0 && opcode < 64 && OPERATIONS >> opcode & 1 != 0 {
        add(&mut counts.operations, 1);
        add(&mut counts.nanoseconds, now().saturating_sub(sent) as i64);
    }
    let bytes = match opcode {
        _ if error != 0 => 0,
        READ => reply_length.saturating_sub(READ_HEADER),
        WRITE => length.saturating_sub(WRITE_HEADER),
        _ => 0,
    };
    add(&mut counts.bytes, bytes.into());
    if let Some(has_news @ 0) = entry(FUSE_STATE.get_ptr_mut(FuseState::HasNews as u32)) {
        *has_news = 1;
    }
    0
}
