//! Watches the work that is done on a volume besides mounting it: tools such as fsck, walks that change the owner or
//! the label of every file, and freezes. Only root's work is of interest.

mod freezes;
mod tools;
mod walks;

use aya_ebpf::{helpers::bpf_get_current_uid_gid, macros::map, maps::ProgramArray};
use mountscope_abi::{ChangeCall, SYSCALL_NUMBERS};

use crate::shared::{
    functions::{Arguments, program},
    kernel::{Address, setting},
    syscall, task,
};

/// The agent puts `handle_change` here.
#[map]
static CHANGE_HANDLER: ProgramArray = ProgramArray::with_max_entries(1, 0);

#[inline(always)]
fn is_root() -> bool {
    bpf_get_current_uid_gid() as u32 == 0
}

/// Whether the current process is root's, and in a namespace that is traced.
#[inline(always)]
fn is_wanted() -> bool {
    is_root() && (setting(|settings| &settings.home_only) == 0 || task::is_home(task::mount_ns()))
}

#[inline(always)]
fn call_numbered(number: u32) -> u8 {
    let index = core::hint::black_box(number as usize) % SYSCALL_NUMBERS;
    let code = setting(|settings| &settings.change_calls[index]);
    if (number as usize) < SYSCALL_NUMBERS { code } else { 0 }
}

/// Is called at the start of every syscall, where there is no fentry.
#[inline(always)]
pub fn at_sys_enter(registers: Address, number: u32) {
    let call = call_numbered(number);
    if call == 0 || !is_root() || syscall::is_compat() {
        return;
    }
    if call == ChangeCall::Ioctl as u8 {
        freezes::at_ioctl(registers);
    } else if is_wanted() {
        walks::count(registers.0, call.into());
    }
}

// Runs on the function of each syscall that changes a file. The kernel verifies a copy for each of those, so the
// work is left to one program. These are fexit programs only because the agent sets up tail calls for that kind.
program!(change_in_call, fexit, _fexit, |call: FExitContext| {
    // SAFETY: nothing is left to do or to drop when the call does not return.
    unsafe { CHANGE_HANDLER.tail_call(&call, 0) };
});

program!(handle_change, fexit, _fexit, |call: FExitContext| {
    let registers = call.argument(0);
    if is_wanted() {
        walks::count(registers.0, call_numbered(syscall::number(registers)).into());
    }
});
