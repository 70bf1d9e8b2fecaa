//! Marks a process and all that descends from it, for `trace -- COMMAND`.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::HashMap,
    programs::RawTracePointContext,
};
use mountscope_abi::{Counter, Field};

use crate::{
    kernel::{Address, current_pid, setting},
    output::count,
};

/// The processes that are followed, by global pid. The agent sets the map's size.
#[map]
static FOLLOWED: HashMap<u32, u8> = HashMap::with_max_entries(1, 0);

#[inline(always)]
pub fn is_followed(task: Address) -> bool {
    setting(|s| &s.follow) != 0 && FOLLOWED.get_ptr(task.read::<u32>(Field::TaskGroupId)).is_some()
}

/// The agent runs this to mark its own process, so that the command which it starts is followed.
#[raw_tracepoint]
fn follow_caller(_: RawTracePointContext) -> i32 {
    let _ = FOLLOWED.insert(current_pid(), 0, 0);
    0
}

#[raw_tracepoint]
fn follow_fork(ctx: RawTracePointContext) -> i32 {
    if is_followed(Address(ctx.arg(0)))
        && FOLLOWED.insert(Address(ctx.arg(1)).read::<u32>(Field::TaskGroupId), 0, 0).is_err()
    {
        count(Counter::LostOthers);
    }
    0
}

/// Unmarks a process when the kernel frees it. Its exit would be too early, because the other
/// probes on that exit still ask whether it is followed.
#[raw_tracepoint]
fn follow_free(ctx: RawTracePointContext) -> i32 {
    let task = Address(ctx.arg(0));
    let pid: u32 = task.read(Field::TaskGroupId);
    if task.read::<u32>(Field::TaskId) == pid {
        let _ = FOLLOWED.remove(pid);
    }
    0
}
