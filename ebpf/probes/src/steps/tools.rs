//! Follows the programs that prepare a device, and `mount`, from their exec to their exit. The agent finds the device
//! and the target among their arguments.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::HashMap,
    programs::RawTracePointContext,
};
use mountscope_abi::{Counter, Field, RecordKind, RunningTool, TOOL_ARGUMENT_BYTES, ToolRecord};

use crate::shared::{
    kernel::{UserAddress, copy, current, current_pid, entry, now},
    output::{Buffer, count, send_other},
    task,
};

#[map]
static TOOLS: HashMap<u32, RunningTool> = HashMap::with_max_entries(256, 0);

/// `comm` holds the first eight bytes of a program's name. The agent's `tools.rs` says what each of these does.
#[inline(always)]
fn is_tool(comm: u64) -> bool {
    let starts_with = |prefix, length| task::name_starts_with(comm, prefix, length);
    starts_with(b"mount\0\0\0", 6)
        || starts_with(b"mount.\0\0", 6)
        || starts_with(b"blkid\0\0\0", 6)
        || starts_with(b"dumpe2fs", 8)
        || starts_with(b"mkfs\0\0\0\0", 4)
        || starts_with(b"mke2fs\0\0", 7)
        || starts_with(b"fsck\0\0\0\0", 4)
        || starts_with(b"e2fsck\0\0", 7)
        || starts_with(b"xfs_repa", 8)
        || starts_with(b"resize2f", 8)
        || starts_with(b"xfs_grow", 8)
        || starts_with(b"btrfs\0\0\0", 6)
}

/// A tool that another has started, as `fsck` starts `fsck.ext4`, is part of that one's work.
#[raw_tracepoint]
fn tool_exec(_: RawTracePointContext) -> i32 {
    let parent = || current().follow(Field::TaskParent).read::<u32>(Field::TaskGroupId);
    if !is_tool(current().read(Field::TaskComm))
        || !super::is_wanted()
        || TOOLS.get_ptr(current_pid()).is_some()
        || TOOLS.get_ptr(parent()).is_some()
    {
        return 0;
    }
    let is_stored = Buffer::with(|buffer| {
        let tool = buffer.start::<RunningTool>();
        tool.started = now();
        task::describe_current(&mut tool.task);
        tool.mount_ns = task::mount_ns().read(Field::MountNsInode);
        let memory = current().follow(Field::TaskMemory);
        let end: u64 = memory.read(Field::MemoryArgumentsEnd);
        let length = end.wrapping_sub(memory.read(Field::MemoryArgumentsStart));
        let length = core::hint::black_box(length).min(TOOL_ARGUMENT_BYTES as u64);
        UserAddress(end - length).copy_bytes(&mut tool.arguments[..length as usize]);
        TOOLS.insert(current_pid(), &*tool, 0).is_ok()
    });
    if !is_stored {
        count(Counter::LostOthers);
    }
    0
}

#[raw_tracepoint]
fn tool_exit(_: RawTracePointContext) -> i32 {
    if let Some(tool) = entry(TOOLS.get_ptr_mut(current_pid())).filter(|_| task::is_last_thread()) {
        send_other(|record: &mut ToolRecord| {
            record.kind = RecordKind::ToolExited as u32;
            record.status = task::exit_status();
            record.exited = now();
            copy(&mut record.tool, tool);
        });
        let _ = TOOLS.remove(current_pid());
    }
    0
}
