//! Marks the agent and every process that descends from it. `trace -- COMMAND` uses the marks to find the
//! command's calls, and the executor to find those of its helpers.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use mountscope_abi::{Counter, Field};

use crate::shared::{
    kernel::{Address, current_pid},
    output::count,
    task::{DESCENDANTS, is_descendant},
};

/// The agent runs this to mark its own process, so that the processes which it starts are marked too.
#[raw_tracepoint]
fn mark_agent(_: RawTracePointContext) -> i32 {
    let _ = DESCENDANTS.insert(current_pid(), 0, 0);
    0
}

#[raw_tracepoint]
fn mark_child(ctx: RawTracePointContext) -> i32 {
    if is_descendant(Address(ctx.arg(0)))
        && DESCENDANTS.insert(Address(ctx.arg(1)).read::<u32>(Field::TaskGroupId), 0, 0).is_err()
    {
        count(Counter::LostOthers);
    }
    0
}

/// Unmarks a process when the kernel frees it. Its exit would be too early, because the other
/// probes on that exit still ask whether it is a descendant.
#[raw_tracepoint]
fn unmark_process(ctx: RawTracePointContext) -> i32 {
    let task = Address(ctx.arg(0));
    let pid: u32 = task.read(Field::TaskGroupId);
    if task.read::<u32>(Field::TaskId) == pid {
        let _ = DESCENDANTS.remove(pid);
    }
    0
}
